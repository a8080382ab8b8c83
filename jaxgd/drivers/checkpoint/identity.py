"""What tells one run from another, so that a checkpoint is never continued by the wrong one.

Data and settings are known by their digests. Code is known by what it does at fixed points, up to rounding, which
survives an upgrade of any library.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from jaxgd import _internals
from jaxgd._tree import Scalar, Tree, dot, like, load_keys, real_dtype, store_keys, where
from jaxgd.drivers.carry import Snapshot
from jaxgd.drivers.job import Job
from jaxgd.drivers.options import Options
from jaxgd.optimizers import eval_params
from jaxgd.optimizers.rule import at
from jaxgd.problems import Problem
from jaxgd.prox import penalty
from jaxgd.solvers.base import Report
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.optax import OptaxSolver
from jaxgd.solvers.svrg import SvrgSolver
from jaxgd.storage.digests import digest
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.compile import Compiler
from jaxgd.tracing.jaxprs import SMALL_BYTES

BATCH_MEANS = "means over the batches"  # in the place of `report_on`, for a run that makes no reports
DISTANCES = (0.0, 0.03, 1.0, 8.0)  # from x0, of the points at which the objective is evaluated
# The sizes of the gradients that an optimizer is fed, and whether it starts afresh for each. No gradient shows a weight
# decay, a tiny one an epsilon, and a large one clipping. Several in a row show the momenta.
GRADIENTS = ((0.0, True), (1e-8, True), (1.0, True), (100.0, False), (0.01, False))
EARLY_COUNTS = 16  # the steps of a run, on a logarithmic scale, at which its optimizer is tried
EVEN_COUNTS = (16, 240)  # and the least and the most of those that are evenly spaced
ULPS = 64  # by which a figure may differ on another machine or release
MOST_ROUNDING = 0.02  # and the most that it may, where the objective computes in half precision


class Specimen(NamedTuple):
    """One lane, or a few of one family of a sweep, with their starts."""

    lanes: Any
    params: Tree
    model_state: Tree


def facts(objective: Any, options: Options, job: Job) -> dict[str, str]:
    """A digest of each input that is the same to the bit whenever the run is."""
    data = options.data if options.feeder is None else options.feeder.first
    if isinstance(objective, Problem):
        data = objective.rows, getattr(getattr(objective, "X", None), "values", None)  # sparse rows hold no entries
    batch_size = sorted(options.batch_size.items()) if isinstance(options.batch_size, dict) else options.batch_size
    inputs = {
        "setting of jax_enable_x64": bool(_internals.setting("enable_x64")),
        "setting of jax_default_prng_impl": str(_internals.setting("default_prng_impl")),
        "setting of jax_threefry_partitionable": bool(_internals.setting("threefry_partitionable")),
        "data": data,
        "report_on": BATCH_MEANS if job.observers.has_batch_means else options.report_on,
        "args": options.args,
        "batch_size or sampling": batch_size and (np.array(batch_size, np.int64), options.sampling),
        "tol": (options.to_minimum, options.tol),
        "record_every": options.record_every,
        "patience": options.patience,
    }
    return {name: digest(value) for name, value in inputs.items()}


def counts_over(steps: int, params: Tree) -> list[int]:
    """Step counts that see a schedule's warm-up as well as its decay. A small model can afford more of them."""
    leaves = jax.tree.leaves(params)
    affordable = min(500 // len(leaves), 10**7 // sum(leaf.size for leaf in leaves))
    last = max(steps - len(GRADIENTS), 0)
    early = np.geomspace(1, last + 1, EARLY_COUNTS) - 1
    even = np.linspace(0, last, np.clip(affordable, *EVEN_COUNTS))
    return np.concatenate([early, even]).astype(int).tolist()


def behaviour(compiler: Compiler, specimens: list[Specimen], counts: list[int]) -> dict[str, list[Any]]:
    """For each piece of code, what it does in each specimen: a string, or a relative error and rows of figures."""
    found: dict[str, list[Any]] = {}
    for lanes, params, model_state in specimens:
        packed = Packed(lanes)
        error = min(ULPS * compiler.describe(_evaluations, packed, params, model_state).precision, MOST_ROUNDING)
        with jax.default_matmul_precision("highest"), jax.debug_nans(False), Compiler(order=1) as exact:
            evaluations = exact.compile(_evaluations, packed, params, model_state)
            figures = exact.run(_updates, packed, params, np.array(counts, np.int32))
            figures |= evaluations(packed, params, model_state)
        for name, values in figures.items():
            rows = np.asarray(values, float)
            allowed = ULPS * float(jnp.finfo(values.dtype).eps) if name in ("x0", "optimizer") else error
            found.setdefault(name, []).append([allowed, rows.reshape(-1, rows.shape[-1]).tolist()])
        captured = compiler.captured_by(_objective, packed, params, model_state)
        found.setdefault("arrays that the objective reads", []).append(_digest_of_large(captured))
        found.setdefault("method", []).append(_method_name(lanes.first))
    return found


def differences(stored: dict[str, list[Any]], now: dict[str, list[Any]]) -> list[str]:
    """The names of the pieces of code that behave differently."""

    def same(name: str, old: Any, new: Any) -> bool:
        if isinstance(old, str):
            return old == new
        before = np.array(old[1])
        after = np.array(new[1])
        if before.shape != after.shape:
            return False
        size = np.max(np.abs(before), -1, keepdims=True, initial=0, where=np.isfinite(before))
        if name == "objective's gradient":  # near a minimum it is small, and its rounding is not
            size = np.maximum(size, size.max() / 100)
        return bool(np.isclose(before, after, rtol=0, atol=max(old[0], new[0]) * size, equal_nan=True).all())

    return [
        name
        for name, old in stored.items()
        if len(old) != len(now[name]) or not all(map(functools.partial(same, name), old, now[name], strict=False))
    ]


def _digest_of_large(arrays: list[Any]) -> str:
    """Of the data among some arrays, in any order. Small ones may be a library's own, and show in the figures."""
    large = [x[...] if isinstance(x, jax.Ref) else x for x in arrays if x.size * x.dtype.itemsize > SMALL_BYTES]
    return digest(sorted({digest(x if isinstance(x, jax.Array) else np.asarray(x)) for x in large}))


def _method_name(job: Job) -> str:
    """Tells apart the methods that are no optax transformation, and so have no updates to try."""
    if job.method.optimizer is None:
        return "default"
    solver = job.solver(job.objective)
    return f"svrg with a period of {solver.period}" if isinstance(solver, SvrgSolver) else "optax"


def _pattern(tree: Tree, phase: Scalar = 0) -> Tree:
    """Numbers in [0, 1) that look random, and are the same on every machine."""

    def fill(x: jax.Array) -> jax.Array:
        index = jnp.arange(1, x.size + 1, dtype=jnp.uint32).reshape(x.shape) + jnp.uint32(phase)
        return jnp.zeros_like(x) + ((index * index * jnp.uint32(0x9E3779B9)) >> 16).astype(x.dtype) / 2**16

    return jax.tree.map(fill, tree)


def _summary(tree: Tree, dtype: Any) -> jax.Array:
    """Two figures for each leaf: its size, and its product with a fixed pattern."""
    leaves = [jnp.asarray(x) for x in jax.tree.leaves(store_keys(tree))]
    leaves = [(x.real + x.imag if jnp.iscomplexobj(x) else x).astype(dtype) for x in leaves]
    figures = [figure for x in leaves for figure in (jnp.sum(jnp.abs(x)), jnp.sum(x * (2 * _pattern(x) - 1)))]
    return jnp.array([*figures, 0], dtype)


def _objective(lanes: Any, params: Tree, model_state: Tree) -> jax.Array:
    return lanes.map(Job.value, params, model_state)


def _evaluations(lanes: Any, params: Tree, model_state: Tree) -> dict[str, jax.Array]:
    return lanes.map(_evaluate_lane, params, model_state)


def _evaluate_lane(job: Job, x0: Tree, model_state: Tree) -> dict[str, jax.Array]:
    job = job.replace(objective=job.objective.replace(interleaves=False))  # as in the figures that folders hold
    dtype = real_dtype(x0)
    summary = functools.partial(_summary, dtype=dtype)

    def figures_at(distance: jax.Array) -> dict[str, jax.Array]:
        x = jax.tree.map(lambda x, away: x + distance.astype(away.dtype) * away, x0, _pattern(x0))
        objective = job.objective_with(model_state)
        value, grad = objective.value_and_grad(x)
        zero = jnp.zeros((), dtype)
        row = job.row(Snapshot(jnp.int32(0), Report(x, zero, zero, zero), model_state, zero), objective.metrics(x))
        recorded = {name: column for name, column in row.items() if name not in ("score", "step")}
        either_sign = jax.tree.map(lambda x: x - distance.astype(x.dtype) / 2, x)
        return {
            "objective": summary(value),
            "objective's gradient": summary(grad),
            "update of model_state": summary(None if model_state is None else _next_state(objective, x)),
            "record or metrics": summary(recorded),
            "score": summary(job.observers.score and job.score(x, model_state)),
            "prox": summary(job.method.prox and job.method.prox(either_sign, 0.5)),
            "prox's penalty": summary(penalty(job.method.prox, x)),
        }

    others = [x for x in job.objective.view.others if isinstance(x, jax.Array)]
    return jax.lax.map(figures_at, jnp.array(DISTANCES, dtype)) | {"x0": summary((x0, others, load_keys(model_state)))}


def _next_state(objective: Objective, params: Tree) -> Tree:
    """The model's state after one step on the first rows."""
    rows = objective.batch_size
    batch = objective.reporting
    first_rows = jax.tree.map(lambda x: x[:rows], batch.data) if rows else batch.data
    return objective.step_on(params, batch._replace(data=first_rows))[0].model_state


def _updates(lanes: Any, params: Tree, counts: jax.Array) -> dict[str, jax.Array]:
    return lanes.map(lambda job, params: _update_lane(job, params, counts), params)


def _tilted_bowl(centre: Tree, slope: Tree, params: Tree) -> jax.Array:
    """A function for a line search to try, whose gradient at `centre` is `slope`."""
    offset = optax.tree.sub(params, centre)
    return 1 + dot(slope, offset) + dot(offset, offset) / 2


def _update_lane(job: Job, x0: Tree, counts: jax.Array) -> dict[str, jax.Array]:
    solver = job.solver(job.objective)
    if job.method.optimizer is None:
        return {"optimizer": jnp.zeros(1, real_dtype(x0))}
    if isinstance(solver, SvrgSolver):  # it has no update without the rows
        rates = jax.vmap(lambda count: at(solver.rule.learning_rate, count, real_dtype(x0)))(counts)
        return {"optimizer": rates[:, None]}
    assert isinstance(solver, OptaxSolver)
    optimizer = optax.with_extra_args_support(solver.optimizer)
    dtype = real_dtype(x0)
    params = jax.tree.map(lambda x: x + 0.5, _pattern(x0))
    first_state = store_keys(optimizer.init(params))
    first_state = like(first_state, first_state)

    def from_count(count: jax.Array) -> jax.Array:
        def counted(x: jax.Array) -> jax.Array:
            return count.astype(x.dtype) if x.shape == () and jnp.issubdtype(x.dtype, jnp.integer) else x

        def update(state: Tree, turn: tuple[jax.Array, ...]) -> tuple[Tree, jax.Array]:
            phase, size, afresh = turn
            state = where(afresh, jax.tree.map(counted, first_state), state)
            grad = jax.tree.map(lambda x: size.astype(x.dtype) * (x - 0.4), _pattern(x0, phase))
            extras = {"value": jnp.ones((), dtype), "grad": grad, "value_fn": Partial(_tilted_bowl, params, grad)}
            updates, new = optimizer.update(grad, load_keys(state), params, **extras)
            shipped = eval_params(new, optax.apply_updates(params, updates))
            return like(store_keys(new), state), jnp.stack([_summary(updates, dtype), _summary(shipped, dtype)])

        sizes, afresh = zip(*GRADIENTS, strict=True)
        return jax.lax.scan(update, first_state, (jnp.arange(len(sizes)), jnp.array(sizes), jnp.array(afresh)))[1]

    return {"optimizer": jax.lax.map(from_count, counts)}
