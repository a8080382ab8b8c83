"""Checkpoints of format 1, which release 0.1.0 wrote.

Their arrays are numbered in the order of that release's pytrees. A lane's carry is the leaves of the solver's state,
then its status, its step, the leaves of its parameters, its value, gradient norm and gap, and six numbers that watch
for a stall. A sweep has a mask of its active settings, its count of rungs, one such carry for each family, with the
axes (seed, setting), and its last scores. The columns of history follow, in the order of their names.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.batches.sources import Minibatches
from jaxgd.drivers.carry import Carry, Snapshot
from jaxgd.drivers.checkpoint.call import Call
from jaxgd.drivers.checkpoint.saved_run import AnotherRunError, SavedRun
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.method import plain
from jaxgd.drivers.rows import Row
from jaxgd.drivers.stopping import RUNNING
from jaxgd.optimizers.rule import rule_of
from jaxgd.problems import Problem
from jaxgd.solvers.base import Report
from jaxgd.storage.digests import digest
from jaxgd.storage.saves import Save
from jaxgd.tracing.functions import Signature, pick

WATCH = ("value0", "grad_norm0", "feasible_value0", "best_value", "best_residual", "active_at")
VALUE_TOLERANCE = 1e-3  # by which a stored value may differ from today's, as a share of the run's values


class Lanes(NamedTuple):
    """The numbered arrays of one carry."""

    state: list[np.ndarray]
    status: np.ndarray
    step: np.ndarray
    params: list[np.ndarray]
    value: Any
    grad_norm: Any
    gap: Any
    watch: np.ndarray


def is_sweep(save: Save) -> bool:
    return "grid" in save.about["facts"]


def read(save: Save) -> tuple[list[Lanes], list[np.ndarray]]:
    """The carry of each family, and the columns of history."""
    arrays = list(save.arrays.values())
    count = len(save.about["carry"])
    if not is_sweep(save):
        return [_lanes(arrays[:count], ())], arrays[count:]
    seeds, settings = arrays[count - 1].shape
    lead = arrays[count - 2].shape[:2]
    ends = [end for end in range(3, count) if _ends_a_carry(arrays[2:end], lead)]
    assert len(ends) * lead[1] == settings and lead[0] == seeds
    return [_lanes(arrays[start:end], lead) for start, end in itertools.pairwise([2, *ends])], arrays[count:]


def _ends_a_carry(arrays: list[np.ndarray], lead: tuple[int, ...]) -> bool:
    tail = [(x.shape, x.dtype.kind) for x in arrays[-4:]]
    if tail != [(lead, "f")] * 3 + [((*lead, len(WATCH)), "f")]:
        return False
    integers = [i for i, x in enumerate(arrays[:-4]) if x.dtype.kind not in "fc"]
    has_params = bool(integers) and integers[-1] < len(arrays) - 5
    return has_params and integers[-1] - 1 in integers and np.isin(arrays[integers[-1] - 1], range(-1, 6)).all().item()


def _lanes(arrays: list[np.ndarray], lead: tuple[int, ...]) -> Lanes:
    *rest, value, grad_norm, gap, watch = arrays
    step = max(i for i, x in enumerate(rest) if x.dtype.kind == "i")  # parameters are never integers
    return Lanes(rest[: step - 1], rest[step - 1], rest[step], rest[step + 1 :], value, grad_norm, gap, watch)


def named_columns(columns: list[np.ndarray], families: list[Lanes]) -> Row:
    """The history, where the names of what `record` returned are not known. Those become "record_0", "record_1"..."""
    rank = families[0].step.ndim + 1

    def find(field: str, after: int) -> int:
        values = np.concatenate([getattr(lanes, field).ravel() for lanes in families])
        values = values[np.isfinite(values)]
        fits = (i for i, x in enumerate(columns) if i > after and (x.ndim, x.dtype) == (rank, values.dtype))
        candidates = list(fits)
        return next((i for i in candidates if np.isin(values, columns[i]).all()), candidates[0])

    places = {"grad_norm": find("grad_norm", -1)}
    places["step"] = find("step", places["grad_norm"])
    places["value"] = find("value", places["step"])
    recorded = [x for i, x in enumerate(columns) if i not in places.values()]
    return {name: columns[i] for name, i in places.items()} | {f"record_{i}": x for i, x in enumerate(recorded)}


def matches(lanes: Lanes, place: int, history: Row, setting: int) -> bool:
    """Whether this setting's history can be that of a family's lanes at `place`.

    It has a row for each lane's last check, unless a check at a rung of pruning has taken that row's slot.
    """
    step = lanes.step[:, place, None]
    steps = history["step"][:, setting]
    is_last_check = steps == step
    has_its_norm = (is_last_check & (history["grad_norm"][:, setting] == lanes.grad_norm[:, place, None])).any(-1)
    was_replaced = ~is_last_check.any(-1) & (steps > step).any(-1) & (lanes.status[:, place] == RUNNING)
    return bool(np.all(has_its_norm | was_replaced | (steps < 0).all(-1)))


def at_saved_step(lanes: Lanes, save: Save) -> Lanes:
    """The lanes with the point that their state holds, where they ran on after their last check. Its value is NaN."""
    step = save.about["step"]
    ran_on = (lanes.status == RUNNING) & (lanes.step < step)
    if not ran_on.any():
        return lanes

    def latest(new: Any, old: np.ndarray) -> np.ndarray:
        return np.where(_aligned(ran_on, old), new, old).astype(old.dtype)

    is_rule = save.about["facts"]["optimizer's hyperparameters"] != digest([])
    return lanes._replace(
        params=list(map(latest, _shipped(lanes, is_rule), lanes.params, strict=False)),
        step=latest(step, lanes.step),
        value=latest(np.nan, lanes.value),
        grad_norm=latest(np.nan, lanes.grad_norm),
        gap=latest(np.inf, lanes.gap),
    )


def _aligned(per_lane: np.ndarray, x: np.ndarray) -> np.ndarray:
    return per_lane.reshape(per_lane.shape + (1,) * (x.ndim - per_lane.ndim))


def _shipped(lanes: Lanes, is_rule: bool) -> list[np.ndarray]:
    """`eval_params` of a state without names. It starts with the point where the next gradient is taken.

    The rest is spelled with "i" for an integer, "f" for a float, and "P" for the arrays of a tree like the parameters.
    The states of that release's rules each have a spelling of their own.
    """
    shapes = [x.shape for x in lanes.params]
    y = lanes.state[: len(shapes)]
    if shapes == [lanes.step.shape]:  # one number cannot be told from a rule's own
        return y
    rest = lanes.state[len(shapes) :]
    spelling = ""
    parts = []
    while rest:
        is_tree = [x.shape for x in rest[: len(shapes)]] == shapes and rest[0].dtype.kind != "i"
        spelling += "P" if is_tree else rest[0].dtype.kind[0]
        parts.append(rest[: len(shapes) if is_tree else 1])
        rest = rest[len(parts[-1]) :]

    is_wrapper = re.match(r"if(P)fPi", spelling) or (is_rule and re.match(r"if(P)i", spelling))  # averaged, or best
    has_prox = re.search(r"ifPf{0,2}(P)(ff)?$", spelling)
    if held := is_wrapper or has_prox:
        return parts[held.start(1)]
    if nesterov := re.search(r"if(P)(f)f{0,3}$", spelling):
        (lead,) = parts[nesterov.start(2)]
        return [x - _aligned(lead, x) * v for x, v in zip(y, parts[nesterov.start(1)], strict=True)]
    return y


def migrate(save: Save, call: Call, runner: Runner) -> SavedRun:
    """What the checkpoint holds in today's terms, unless it is another run's."""

    def another(cause: str) -> AnotherRunError:
        return AnotherRunError({cause: []})

    stored = save.about["facts"]
    if differing := [name for name, digests in _facts(call, runner).items() if stored[name] not in digests]:
        raise another(", ".join(differing))
    families, columns = read(save)
    templates = runner.carries()
    if families[0].value.dtype != templates[0].last.score.dtype:
        raise another("dtype or its setting of jax_enable_x64")

    history = _history(columns, runner)
    if history is None:
        raise another("record")
    position = {}
    if call.families is not None:
        position = {"active": next(iter(save.arrays.values())), "passed": save.about["step"]}
        families = _regrouped(families, history, call, stored)
    elif stored["optimizer's hyperparameters"] != digest(_released(call.optimizer)):
        families = []
    if not families:
        raise another("optimizer's hyperparameters")

    # The method for noisy gradients is the only default that is as it was.
    keeps_state = call.job.method.optimizer is not None or call.job.is_random
    carries = [_carry(lanes, template, keeps_state) for lanes, template in zip(families, templates, strict=True)]
    if any(carry is None for carry in carries):
        raise another("shapes of the parameters or of the optimizer's state")
    if cause := _other_objective(runner, families, carries, templates):
        raise another(cause)
    return SavedRun(save.about["step"], save.about["every"], carries, history, position, needs_scores=True)


def _released(optimizer: Any) -> Any:
    """An optimizer that was no factory, with its numbers as that release held them."""
    is_rule = isinstance(optimizer, tuple) and rule_of(optimizer) is not None
    return jax.tree.map(plain, optimizer) if is_rule else optimizer


def _facts(call: Call, runner: Runner) -> dict[str, list[str]]:
    """For each input, the digests that it may have had. An integer in `args` was a float if it could be traced."""
    options = runner.options
    source = call.job.source
    is_problem = isinstance(call.objective, Problem)
    as_floats = jax.tree.map(lambda x: float(x) if type(x) is int else x, options.args)
    inputs = {
        "seed": [call.seed],
        "data": [call.objective.rows if is_problem else source.data],
        "args": [options.args, as_floats],
        "prox": [jax.tree.map(plain, options.prox)],
        "batch_size or sampling": [(source.sizes, source.by_epoch) if isinstance(source, Minibatches) else None],
        "tol": [math.nan if options.to_minimum and options.tol is None else options.tol],
        "record_every": [options.record_every],
    }
    if call.families is not None:
        is_released = isinstance(call.space.grid, dict) and sum(map(len, call.families)) == _size(call.space.grid)
        inputs["grid"] = [list(call.space.grid.items())] if is_released else []
        inputs["pruning (which depends on steps)"] = [_rungs(sum(map(len, call.families)), runner.end) * call.prunes]
    elif is_problem:
        inputs["penalties"] = [[getattr(call.objective, name) for name in call.objective.keywords]]
    return {name: [digest(value) for value in values] for name, values in inputs.items()}


def _size(grid: dict[str, list[Any]]) -> int:
    return math.prod(map(len, grid.values()))


def _rungs(settings: int, steps: int) -> list[int]:
    if settings <= 2:
        return []
    halvings = min(max(math.ceil(math.log2(settings / 4)), 1), 6)
    return sorted({steps >> k for k in range(1, halvings + 2)} - {0})


def _history(columns: list[np.ndarray], runner: Runner) -> Row | None:
    """The columns under their names; None if they are not this run's."""
    row = runner.history.row
    for names in ([name for name in row if name != "score"], list(row)):
        leaves, structure = jax.tree.flatten(pick(row, names))
        if [x.dtype for x in leaves] == [x.dtype for x in columns]:
            return structure.unflatten(columns)
    return None


def _groupings(grid: dict[str, list[Any]]) -> Iterator[tuple[list[str], list[np.ndarray]]]:
    """Each choice of the names that were mapped, with the settings of each of its families."""
    numeric = [name for name, values in grid.items() if all(type(value) in (int, float) for value in values)]
    places = np.arange(_size(grid)).reshape([len(values) for values in grid.values()])
    for count in range(len(numeric), -1, -1):
        for mapped in itertools.combinations(numeric, count):
            looped = [axis for axis, name in enumerate(grid) if name not in mapped]
            families = math.prod(places.shape[axis] for axis in looped)
            yield list(mapped), list(np.moveaxis(places, looped, range(len(looped))).reshape(families, -1))


def _regrouped(old: list[Lanes], history: Row, call: Call, stored: dict[str, str]) -> list[Lanes]:
    """The lanes in today's families; none if the optimizer is another. The history tells which lane is which."""
    assert call.families is not None
    for mapped, grouping in _groupings(call.space.grid):
        fits = len(grouping) == len(old) and all(
            matches(lanes, place, history, setting)
            for lanes, ids in zip(old, grouping, strict=True)
            for place, setting in enumerate(ids)
        )
        optimizers = (_optimizer_of(call, mapped, ids[0]) for ids in grouping)
        if fits and digest(list(optimizers)) == stored["optimizer's hyperparameters"]:
            break
    else:
        return []
    by_setting = {
        setting: jax.tree.map(lambda x, place=place: x[:, place], lanes)
        for lanes, ids in zip(old, grouping, strict=True)
        for place, setting in enumerate(ids)
    }
    return [jax.tree.map(lambda *x: np.stack(x, 1), *(by_setting[i] for i in ids)) for ids in call.families]


def _optimizer_of(call: Call, mapped: list[str], setting: int) -> Any:
    if not callable(call.optimizer):
        return _released(call.optimizer)
    index = np.unravel_index(setting, [len(values) for values in call.space.grid.values()])
    values = {name: values[i] for (name, values), i in zip(call.space.grid.items(), index, strict=True)}
    values |= {name: jax.dtypes.canonicalize_dtype(float).type(values[name]) for name in mapped}
    signature = Signature(call.optimizer)
    return call.optimizer(**pick(values, signature.names or values))


def _carry(lanes: Lanes, template: Carry, keeps_state: bool) -> Any:
    """The fields of a `Carry`; None if the arrays do not fit."""

    def filled(arrays: list[np.ndarray], like: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(like)
        return structure.unflatten(arrays) if [x.shape for x in leaves] == [x.shape for x in arrays] else None

    params = filled(lanes.params, template.last.report.params)
    state = filled(lanes.state, template.state) if keeps_state else None
    if params is None or (keeps_state and state is None) or template.last.model_state is not None:
        return None
    return {
        "state": state,
        "status": lanes.status,
        "last": Snapshot(lanes.step, Report(params, lanes.value, lanes.grad_norm, lanes.gap), None, lanes.value),
        "stopping": dict(zip(WATCH, np.moveaxis(lanes.watch, -1, 0), strict=True)),
        "evaluations": np.maximum(lanes.step, 0),
    }


def _values(lanes: Any, params: Tree) -> jax.Array:
    return lanes.map(lambda job, params: job.value(params, None), params)


def _other_objective(runner: Runner, families: list[Lanes], carries: list[Any], templates: list[Carry]) -> str | None:
    """Whether today's objective gives the stored values, at the stored parameters and at the start."""
    now = runner.each_lane(_values, [(carry["last"].report.params,) for carry in carries])
    at_start = runner.each_lane(_values, [(template.last.report.params,) for template in templates])
    for lanes, value, value0 in zip(families, now, at_start, strict=True):
        stored0 = lanes.watch[..., 0]
        known = np.isfinite(lanes.value)
        allowed = VALUE_TOLERANCE * (np.abs(lanes.value) + VALUE_TOLERANCE * np.abs(stored0))
        if not np.all(np.abs(np.asarray(value)[known] - lanes.value[known]) <= allowed[known]):
            return "objective"
        if not np.allclose(np.asarray(value0)[known], stored0[known], rtol=VALUE_TOLERANCE):
            return "x0 or objective"
    return None
