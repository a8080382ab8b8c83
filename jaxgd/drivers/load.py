"""Opening a saved result, or the result that a checkpoint holds."""

import os
from typing import Any

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd._user_code import reveal
from jaxgd.batches.arrays import is_number_list
from jaxgd.drivers.checkpoint import format1
from jaxgd.drivers.result import Result
from jaxgd.drivers.rows import Row
from jaxgd.drivers.start import is_function, read_start, settings_named_by
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.drivers.sweep.axes import family_record, on_device, stacked
from jaxgd.drivers.sweep.result import Sweep
from jaxgd.solvers.objective import View
from jaxgd.storage.folder import Folder, Save
from jaxgd.storage.names import has_records, shaped_like
from jaxgd.tracing.functions import pick


def load(path: str | os.PathLike[str], like: Tree = None) -> Result:
    """The `Result` or `Sweep` that `save` wrote to a folder, or that a run's `checkpoint` had reached.

    It needs no objective and no data, and runs no stored code. A loaded `Result` may be the `x0` of a new run.

    Args:
        path: the folder.
        like: an `x0` of the same structure, which is needed if the parameters hold anything but dicts, lists, tuples
            and arrays, and for a checkpoint of release 0.1.0. If the model's state needs one too, pass the pair
            `(x0, model_state)`. For a sweep it may be a function of a key and of settings, which gets a setting
            that was an object as its name.
    """
    folder = Folder(path)
    number = folder.latest()
    if number is None:
        raise FileNotFoundError(f"{folder.path} holds no saved result and no checkpoint")
    save = folder.read(number)
    if isinstance(like, Result):
        like = like.params if like.model_state is None else (like.params, like.model_state)
    if save.format == 1:
        return _from_format_1(save, _made(like, {}))

    fields = save.tree()["result"]
    if "_families" in fields:
        families = fields["_families"]
        for family in families:
            setting = fields["settings"][family["variants"][0] // max(fields["folds"], 1)]
            family.update(_typed(family, _made(like, setting)))
        return Sweep(**fields | stacked(families, fields["status"].shape, fields["folds"]) | {"_families": families})
    arrays = ("params", "model_state", "state", "value", "grad_norm", "gap", "score")
    fields |= {name: jax.tree.map(on_device, fields[name]) for name in arrays}
    if fields["status"].shape == ():
        fields["status"] = Status(int(fields["status"]))
    return Result(**fields | _typed(fields, _made(like, {})))


def _made(like: Any, setting: dict[str, Any]) -> Tree:
    """`like`, or what it returns if it is a function of a key and of a sweep's settings."""
    return like(jax.random.key(0), **pick(setting, settings_named_by(like))) if is_function(like) else like


def _typed(fields: dict[str, Tree], like: Tree) -> dict[str, Tree]:
    """The parameters and the model's state in the structure of `like`."""
    params = fields["params"]
    model_state = fields["model_state"]
    if like is None:
        if has_records(params):
            raise ValueError(f"like is needed to rebuild the stored parameters, a {_type(params)}: pass such an x0")
        return {}
    for is_leaf in (None, is_number_list):
        if (shaped := shaped_like(params, like, is_leaf)) is not None:
            return {"params": shaped}
        if (pair := shaped_like((params, model_state), like, is_leaf)) is not None:
            return {"params": pair[0], "model_state": pair[1]}
    raise ValueError(f"like must have the structure of the stored parameters, a {_type(params)}; got {_type(like)}")


def _type(tree: Tree) -> str:
    return f"pytree {jax.tree.map(np.shape, tree)}"[:300]


def _joined(families: list[format1.Lanes], history: Row, save: Save) -> format1.Lanes:
    """One carry over all the settings, in their order. Only the history tells that of several families."""
    latest = [format1.at_saved_step(lanes, save)._replace(state=[]) for lanes in families]
    if len(families) == 1:
        return latest[0]
    places = [(lanes, place) for lanes in families for place in range(lanes.step.shape[1])]
    unplaced = list(range(len(places)))
    order = []
    for setting in range(len(places)):
        order.append(next((i for i in unplaced if format1.matches(*places[i], history, setting)), unplaced[0]))
        unplaced.remove(order[-1])
    return jax.tree.map(lambda *x: np.concatenate(x, 1)[:, order], *latest)


def _from_format_1(save: Save, like: Tree) -> Result:
    """Neither the solver's state nor a sweep's settings have names in that format, so they are left out."""
    families, columns = format1.read(save)
    history = format1.named_columns(columns, families)
    lanes = _joined(families, history, save)
    params, view = _numbered_params(lanes, like)
    steps = np.maximum(lanes.step, 0)
    status = np.where(lanes.status == RUNNING, Status.OUT_OF_STEPS, lanes.status).astype(np.int32)
    fields = {"value": lanes.value, "grad_norm": lanes.grad_norm, "gap": lanes.gap, "score": lanes.value}
    if not format1.is_sweep(save):
        history = {name: column[history["step"] >= 0] for name, column in history.items()}
        params = reveal(view(jax.tree.map(on_device, params)))
        return Result(
            params,
            steps=int(steps),
            status=Status(int(status)),
            history=history,
            state=None,
            evaluations=int(steps),
            **fields,
        )

    seeds, settings = status.shape
    rows = int((history["step"] >= 0).any((0, 1)).nonzero()[0].max(initial=0)) + 1
    history = {name: column[:, :, :rows] for name, column in history.items()}
    fields |= {"steps": steps, "status": status, "history": history, "evaluations": steps, "_shown_steps": steps}
    records = [family_record(np.arange(settings), view, params, None, None)]
    return Sweep(
        **jax.tree.map(lambda x: x.swapaxes(0, 1), fields),
        **stacked(records, (settings, seeds), 0),
        grid={"setting": list(range(settings))},
        settings=[{"setting": i} for i in range(settings)],
        seeds=list(range(seeds)),
        _families=records,
    )


def _numbered_params(lanes: format1.Lanes, like: Tree) -> tuple[Tree, View]:
    if like is None and len(lanes.params) > 1:
        raise ValueError("like is needed, as a checkpoint of release 0.1.0 holds no names: pass the run's x0")
    shapes = [x.shape[lanes.step.ndim :] for x in lanes.params]
    template, view, _ = read_start(
        None, np.zeros(shapes[0], lanes.params[0].dtype) if like is None else like, None, 0, {}
    )
    leaves, structure = jax.tree.flatten(template)
    if [x.shape for x in leaves] != shapes:
        raise ValueError(f"like must have parameters of the shapes {shapes}; got {[x.shape for x in leaves]}")
    stored = (x.dtype for x in lanes.params)

    def dtype_to_show(of_like: np.dtype | None) -> np.dtype | None:
        """The stored one, unless that is the float32 copy of a narrower leaf."""
        if of_like is None:
            return None
        of_array = next(stored)
        return of_like if of_like.itemsize < 4 else of_array

    return structure.unflatten(lanes.params), view.replace(dtypes=tuple(map(dtype_to_show, view.dtypes)))
