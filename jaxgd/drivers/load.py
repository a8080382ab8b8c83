"""Opening a saved result, or the result that a checkpoint holds."""

import os
from typing import Any

import jax
import numpy as np

from jaxgd import _checks
from jaxgd._tree import Tree
from jaxgd.batches.arrays import is_number_list
from jaxgd.drivers.checkpoint.released import format1_results, format2
from jaxgd.drivers.result import Result
from jaxgd.drivers.start import is_function, settings_named_by
from jaxgd.drivers.stopping import Status
from jaxgd.drivers.sweep.axes import on_device, stacked
from jaxgd.drivers.sweep.result import Sweep
from jaxgd.storage.folder import Folder
from jaxgd.storage.names import has_records, shaped_like
from jaxgd.tracing.functions import pick


def load(path: str | os.PathLike[str], like: Tree = None, *, step: int | None = None) -> Result:
    """The `Result` or `Sweep` that `save` wrote to a folder, or that a run's `checkpoint` had reached.

    It needs no objective and no data, and runs no stored code. A loaded `Result` may be the `x0` of a new run.

    Args:
        path: the folder.
        like: an `x0` of the same structure, which is needed if the parameters hold anything but dicts, lists, tuples
            and arrays, and for a checkpoint of release 0.1.0. If the model's state needs one too, pass the pair
            `(x0, model_state)`. For a sweep it may be a function of a key and of settings, which gets a setting
            that was an object as its name.
        step: that of one of the saves which a `Checkpoint` has kept. Left out, the latest.
    """
    save = Folder(path).open(None if step is None else _checks.count("step", step))
    if isinstance(like, Result):
        like = like.params if like.model_state is None else (like.params, like.model_state)
    if save.format == 1:
        return format1_results.result_of(save, _made(like, {}))

    fields = save.tree()["result"]
    if "_families" in fields:
        if save.format == 2:
            fields |= format2.in_order_of_axes(fields["grid"], fields["settings"], fields["status"].shape)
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
