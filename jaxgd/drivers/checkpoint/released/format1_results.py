"""The result that a checkpoint of format 1 had reached."""

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd._user_code import reveal
from jaxgd.drivers.checkpoint.released import format1
from jaxgd.drivers.result import Result
from jaxgd.drivers.rows import Row
from jaxgd.drivers.start import read_start
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.drivers.sweep.axes import family_record, on_device, stacked
from jaxgd.drivers.sweep.result import Sweep
from jaxgd.solvers.objective import View
from jaxgd.storage.saves import Save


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


def result_of(save: Save, like: Tree) -> Result:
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
