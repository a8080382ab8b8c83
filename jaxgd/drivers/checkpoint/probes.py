"""What a run's code does at fixed points, up to rounding.

These figures see other operations on the same numbers, and they survive an upgrade of any library.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from jaxgd._tree import Scalar, Tree, dot, like, load_keys, real_dtype, store_keys, take_rows, where
from jaxgd.batches.sources import Minibatches
from jaxgd.drivers.carry import Snapshot
from jaxgd.drivers.checkpoint.call import Specimen
from jaxgd.drivers.job import Job
from jaxgd.optimizers import eval_params
from jaxgd.optimizers.rule import at
from jaxgd.prox import penalty
from jaxgd.solvers.base import Report
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.optax import OptaxSolver
from jaxgd.solvers.svrg import SvrgSolver
from jaxgd.tracing import jaxprs
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.compile import Compiler

DISTANCES = (0.0, 0.03, 1.0, 8.0)  # from x0, of the points at which the objective is evaluated
# The sizes of the gradients that an optimizer is fed, and whether it starts afresh for each. No gradient shows a weight
# decay, a tiny one an epsilon, and a large one clipping. Several in a row show the momenta.
GRADIENTS = ((0.0, True), (1e-8, True), (1.0, True), (100.0, False), (0.01, False))
EARLY_COUNTS = 16  # the most steps of a run, on a logarithmic scale, at which its optimizer is tried,
EVEN_COUNTS = 32  # and the most of those that are evenly spaced
SAMPLE_ROWS = 64  # of a table that a run draws its batches from, on which its objective is tried
ULPS = 64  # by which a figure may differ on another machine or release
MOST_ROUNDING = 0.02  # and the most that it may, where the objective computes in half precision


type Figures = dict[str, list[Any]]


def counts_over(steps: int, params: Tree) -> list[int]:
    """Step counts that see a schedule's warm-up as well as its decay. A small model can afford more of them."""
    leaves = jax.tree.leaves(params)
    affordable = min(500 // len(leaves), 10**7 // sum(leaf.size for leaf in leaves))
    last = max(steps - len(GRADIENTS), 0)
    early = np.geomspace(1, last + 1, np.clip(affordable, 1, EARLY_COUNTS)) - 1
    even = np.linspace(last, 0, min(affordable, EVEN_COUNTS))
    return np.concatenate([early, even]).astype(int).tolist()


class Probes:
    """They compile on other threads, while the run begins."""

    def __init__(
        self, scope: contextlib.ExitStack, specimens: list[Specimen], counts: list[int], view: Callable[..., Objective]
    ) -> None:
        """`view(job, model_state)` is the objective with the rows that it is tried on. `scope` awaits the threads."""
        self.methods = [_method_name(specimen.lanes.first) for specimen in specimens]
        self.tries: list[tuple[Callable[[], dict[str, jax.Array]], float]] = []  # each with its code's precision
        with jax.default_matmul_precision("highest"):
            compiler = scope.enter_context(Compiler(order=1))
            for lanes, params, model_state in specimens:
                packed = Packed(lanes)
                self._add(compiler, _evaluations, packed, Partial(view), params, model_state)
                self._add(compiler, updates, packed, params, np.array(counts, np.int32))

    def _add(self, compiler: Compiler, f: Callable[..., Tree], packed: Packed, *arguments: Tree) -> None:
        program = compiler.compile(f, packed, *arguments)
        traces = [compiler.traces.of(call, packed) for call in program.entry.computations]
        precision = max((jaxprs.precision(trace.jaxpr) for trace in traces), default=0.0)
        self.tries.append((functools.partial(program, packed, *arguments), precision))

    def figures(self) -> Figures:
        """For each piece of code, what it does in each specimen: a string, or a relative error and rows of figures."""
        found: Figures = {"method": self.methods}
        for run, precision in self.tries:
            for name, values in run().items():
                error = ULPS * float(jnp.finfo(values.dtype).eps)
                if name not in ("x0", "optimizer"):
                    error = max(error, min(ULPS * precision, MOST_ROUNDING))
                rows = np.asarray(values, float).reshape(-1, values.shape[-1])
                found.setdefault(name, []).append([error, rows.tolist()])
        return found


def on_some_rows(job: Job, model_state: Tree) -> Objective:
    """The objective on a few rows from all over its table, so that trying it costs no pass over the data."""
    objective = job.objective_with(model_state)
    if not isinstance(job.source, Minibatches) or job.observers.has_batch_means:
        return objective
    count = SAMPLE_ROWS + -SAMPLE_ROWS % job.source.sizes[0][1]  # whole batches, which an objective may count on
    places = jnp.asarray(np.linspace(0, job.source.n - 1, min(job.source.n, count)).astype(np.int32))
    rows = jax.tree.map(lambda x: take_rows(x, places), job.source.rows)
    return objective.replace(reporting=objective.reporting._replace(data=rows))


def differences(stored: Figures, now: Figures) -> list[str]:
    """The names of the pieces of code that behave differently."""

    def same(name: str, old: Any, new: Any) -> bool:
        if isinstance(old, str):
            return old == new
        before = np.array(old[1])
        after = np.array(new[1])
        if before.shape != after.shape:
            return False
        if name == "x0":  # each leaf's two figures by themselves, so that a large leaf cannot hide a small one
            before, after = (x[:, :-1].reshape(-1, 2) for x in (before, after))
        size = np.max(np.abs(before), -1, keepdims=True, initial=0, where=np.isfinite(before))
        if name == "objective's gradient":  # near a minimum it is small, and its rounding is not
            size = np.maximum(size, size.max() / 100)
        return bool(np.isclose(before, after, rtol=0, atol=max(old[0], new[0]) * size, equal_nan=True).all())

    return [
        name
        for name, old in stored.items()
        if len(old) != len(now[name]) or not all(map(functools.partial(same, name), old, now[name], strict=False))
    ]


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


def _evaluations(lanes: Any, view: Callable[..., Objective], params: Tree, model_state: Tree) -> dict[str, jax.Array]:
    return lanes.map(functools.partial(_evaluate_lane, view), params, model_state)


def _evaluate_lane(view: Callable[..., Objective], job: Job, x0: Tree, model_state: Tree) -> dict[str, jax.Array]:
    dtype = real_dtype(x0)
    summary = functools.partial(_summary, dtype=dtype)

    def figures_at(distance: jax.Array) -> dict[str, jax.Array]:
        x = jax.tree.map(lambda x, away: x + distance.astype(away.dtype) * away, x0, _pattern(x0))
        objective = view(job, model_state)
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


def updates(lanes: Any, params: Tree, counts: jax.Array) -> dict[str, jax.Array]:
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
