"""Saves of format 2, which release 0.2.0 wrote.

They are laid out as those of format 3, but know their run by digests of its arguments and by probes on all its rows.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxgd import _internals
from jaxgd._tree import Tree
from jaxgd.drivers.checkpoint import probes
from jaxgd.drivers.checkpoint.call import Call
from jaxgd.drivers.checkpoint.saved_run import SavedRun, from_tree
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.job import Job
from jaxgd.drivers.options import Options
from jaxgd.drivers.start import is_function
from jaxgd.solvers.objective import Objective
from jaxgd.storage import names
from jaxgd.storage.digests import digest
from jaxgd.storage.saves import Save
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.functions import pick
from jaxgd.tracing.jaxprs import SMALL_BYTES

ARRAYS = "arrays that the objective reads"


def reports(about: dict[str, Any], options: Options) -> dict[str, bool]:
    """How a run of format 1 or 2 filled its history. None had means over its batches."""
    if "run" not in about.get("tree", ()) or options.feeder is not None or is_function(options.data):
        return {}
    facts = names.decode({"facts": dict(about["tree"]["run"]["dict"])["facts"]}, {})["facts"]
    return {"on_data": facts["report_on"] == digest(options.data)}


def migrate(save: Save, call: Call, runner: Runner) -> SavedRun:
    """What the checkpoint holds in today's terms, unless it is another run's."""
    tree = save.tree()
    run = tree["run"]
    facts = _facts(call)
    differing = [name for name, value in run["facts"].items() if facts[name] != value]
    if not any(name.startswith(("setting of", "grid", "report_on")) for name in differing):  # the rest can be compared
        now = probes.Probes(runner.compiler, call.specimens, run["counts"], _on_all_rows).figures()
        now[ARRAYS] = [_digest_of_arrays(runner, *specimen) for specimen in call.specimens]
        differing += probes.differences(run["behaviour"], now)
    for carry in run["carries"]:
        carry._children["stopping"] = carry._children.pop("watch")
    return from_tree(tree, {name: [] for name in differing}, runner)


def _facts(call: Call) -> dict[str, str]:
    options = call.options
    batch_size = sorted(options.batch_size.items()) if isinstance(options.batch_size, dict) else options.batch_size
    inputs = {
        "setting of jax_enable_x64": bool(_internals.setting("enable_x64")),
        "setting of jax_default_prng_impl": str(_internals.setting("default_prng_impl")),
        "setting of jax_threefry_partitionable": bool(_internals.setting("threefry_partitionable")),
        "data": call.data,
        "report_on": options.report_on,
        "args": options.args,
        "batch_size or sampling": batch_size and (np.array(batch_size, np.int64), options.sampling),
        "tol": (options.to_minimum, options.tol),
        "record_every": options.record_every,
        "patience": options.patience,
        "seed": call.seed,
        "grid": call.space and [list(setting.items()) for setting in call.space.settings],
        "folds": call.folds,
        "pruning (which depends on steps)": call.rungs,
    }
    return {name: digest(value) for name, value in inputs.items()}


def _on_all_rows(job: Job, model_state: Tree) -> Objective:
    """That release's pieces of a table were rows that lie together."""
    return job.objective_with(model_state).replace(interleaves=False)


def _values(lanes: Any, params: Tree, model_state: Tree) -> jax.Array:
    return lanes.map(Job.value, params, model_state)


def _digest_of_arrays(runner: Runner, lanes: Any, params: Tree, model_state: Tree) -> str:
    """Of the large arrays that the objective captures, in any order."""
    traces = runner.compiler.traces_in(_values, Packed(lanes), params, model_state)
    nested = (
        inner
        for trace in traces
        for each in _internals.equations(trace.jaxpr)
        for inner in _internals.inner_jaxprs(each)
    )
    arrays = [*(x for trace in traces for x in trace.captured), *(x for inner in nested for x in inner.consts)]
    large = [x[...] if isinstance(x, jax.Ref) else x for x in arrays if x.size * x.dtype.itemsize > SMALL_BYTES]
    return digest(sorted({digest(x if isinstance(x, jax.Array) else np.asarray(x)) for x in large}))


def in_order_of_axes(grid: Any, settings: list[dict[str, Any]], shape: tuple[int, ...]) -> dict[str, Any]:
    """A sweep's `grid` and `settings`, whose names that release sorted. The settings tell which name each axis has."""
    if not isinstance(grid, dict):
        return {}
    order: list[str] = []
    for axis in range(len(grid)):
        along_axis = settings[:: math.prod(shape[axis + 1 : len(grid)])][: shape[axis]]
        fits = (name for name in grid if repr(grid[name]) == repr([setting[name] for setting in along_axis]))
        order.append(next(name for name in fits if name not in order))
    return {"grid": pick(grid, order), "settings": [pick(setting, order) for setting in settings]}
