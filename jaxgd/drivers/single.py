"""The one lane of `minimize`: where it starts, and what it returns."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._internals import is_tracer
from jaxgd._tree import Scalar, Tree, like, load_keys
from jaxgd._user_code import reveal
from jaxgd.drivers import losses, stopping
from jaxgd.drivers.carry import Carry, Snapshot
from jaxgd.drivers.host import devices
from jaxgd.drivers.host import runner as runners
from jaxgd.drivers.host.groups import Group, Places
from jaxgd.drivers.host.history import History
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.job import Job
from jaxgd.drivers.options import Options
from jaxgd.drivers.result import Result
from jaxgd.drivers.rows import Row
from jaxgd.drivers.start import Start
from jaxgd.drivers.stopping import Status
from jaxgd.solvers.base import Report
from jaxgd.solvers.default import DefaultState
from jaxgd.storage.names import Record, by_name, carried_over, fitted
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.compile import Compiler


class OneLane:
    """The `Layout` of a single run: one group, whose arrays have no axes for lanes."""

    shape: tuple[int, ...] = ()

    def __init__(self, job: Job, params: Tree) -> None:
        self.job = job
        self.packed = Packed(job)
        self.is_sharded = devices.is_sharded((self.packed.arrays, params))

    def split(self, trees: list[Tree], chosen: Any = None) -> Iterator[tuple[Packed, Places, Tree]]:
        yield self.packed, (), trees[0]

    def join(self, parts: list[tuple[Places, Tree]]) -> list[Tree]:
        return [parts[-1][1]]

    def restored(self, carries: list[Carry], position: dict[str, Any]) -> list[Group]:
        return [Group(self.packed, (), carries[0]).holding(carries[0])]

    def by_family(self, table: Tree) -> list[Tree]:
        return [table]

    def from_result(self, fields: Tree) -> Tree:
        return fields

    def labels(self, lane: tuple[int, ...]) -> dict[str, Any]:
        return {}


def runner_for(compiler: Compiler, options: Options, job: Job, start: Start, earlier: Result | None) -> Runner:
    """A runner whose lane stands at `start`, or where the `earlier` run ended."""
    layout = OneLane(job, start.params)
    outline = compiler.describe(Job.outline, layout.packed, start.params, start.model_state).shapes
    runner = Runner(compiler, options, layout, outline, 0 if earlier is None else int(earlier.steps))
    begin: Any = runners.start
    arguments = start.params, start.model_state
    if earlier is not None:
        begin, arguments = continued, continuation(compiler, layout.packed, earlier, start, outline.row)
    if devices.is_sharded(start.params):
        # Run op by op, `init` gives its zeros the sharding of the parameters. Compiled, it would replicate them.
        carry = devices.copied(jax.tree.map(jnp.asarray, begin(job, *arguments)))
        runner.groups = [Group(layout.packed, (), carry)]
    else:
        runner.groups = runner.started([arguments], begin=begin)
    if earlier is not None:
        _inherit(runner, earlier)
    return runner


def _inherit(runner: Runner, earlier: Result) -> None:
    """Take over the earlier run's history, and its means so far."""
    history = runner.history
    history.told[()] = runner.t
    history.widen(runner.every(min(runner.t + 1, runner.end)))
    history.inherit(earlier.history)
    (group,) = runner.groups
    if (template := group.carry.log) is None:
        return
    last = np.flatnonzero(np.asarray(earlier.history["step"]) >= 0)[-1]
    last_row = jax.tree.map(lambda x: np.asarray(x)[last], earlier.history)
    since = history.row_before(runner.t)
    log = losses.resumed(earlier._log, template, runner.t, since, last_row, earlier.batch_steps, earlier.batch_values)
    runner.groups = [group._replace(carry=group.carry._replace(log=jax.tree.map(devices.beside, log, template)))]


def continued(job: Job, state: Tree, params: Tree, first_row: Any, best: Snapshot | None) -> Carry:
    """The carry that goes on from an earlier run's state."""
    carry = job.resume(state, params, first_row)
    if best is None:
        return carry
    return carry._replace(best=jax.tree.map(lambda x, old: x.astype(old.dtype), best, carry.best))


def continuation(compiler: Compiler, job: Packed, earlier: Result, start: Start, row: Row) -> tuple[Any, ...]:
    """The arguments of `continued` that take over from `earlier`, or a refusal."""
    if np.ndim(earlier.value):
        raise ValueError("x0 is a Result that cannot go on, as it holds many runs: take one of them, or its params")
    has_diverged = not is_tracer(earlier.status) and earlier.status == Status.DIVERGED
    if has_diverged and any(jnp.isnan(x).any() for x in jax.tree.leaves(earlier.state)):  # as from under a trace
        raise ValueError(
            "x0 is a Result that cannot go on, as it diverged with NaN in its state: start from its params"
        )
    if jax.tree.structure(row) != jax.tree.structure(earlier.history):
        raise ValueError(
            f"score, the metrics and record must keep the columns {list(earlier.history)} of the Result x0; "
            f"got {list(row)}"
        )
    for (path, now), old in zip(jax.tree.leaves_with_path(row), jax.tree.leaves(earlier.history), strict=True):
        if now.shape != old.shape[1:]:
            column = f"history{jax.tree_util.keystr(path)}"
            raise ValueError(f"{column} must keep its shape {old.shape[1:]} of the Result x0; got {now.shape}")
    template = compiler.describe(runners.start, job, start.params, start.model_state).shapes
    state = fitted(earlier.state, template.state)
    if state is None and job.job.method.optimizer is None and _is_of_stored_default(earlier.state):
        state = compiler.run(runners.start, job, start.params, start.model_state).state
        if isinstance(state, DefaultState):
            state = carried_over(earlier.state, state) or state
    if state is None:
        raise ValueError(
            "x0 is a Result of another optimizer, prox or shape of problem, so its run cannot go on: "
            "pass the same ones, or start afresh from x0.params"
        )
    first_row = earlier.history["value"][0], earlier.history["grad_norm"][0]
    return state, start.params, first_row, None if template.best is None else _best_of(earlier, start)


def _is_of_stored_default(state: Tree) -> bool:
    """Whether a default method stored this state. One that has changed since starts again from its parameters."""
    if not isinstance(state, Record):
        return False
    is_fista = {("opt_state", "theta"), ("opt_state", "search", "trial")} <= by_name(state).keys()  # as in 0.2.0
    return is_fista or state._type_name not in ("OptaxState", "SvrgState")


def _best_of(earlier: Result, start: Start) -> Snapshot:
    """The earlier run's point, as the row to beat. A run that had stopped gets its whole patience again."""
    steps = jnp.asarray(earlier.history["step"])
    its_row = steps[jnp.argmax(earlier.history["score"] == earlier.score)]
    step = jnp.where(earlier.status == Status.STOPPED, earlier.steps, its_row)
    report = Report(start.params, earlier.value, earlier.grad_norm, earlier.gap)
    return Snapshot(step, report, start.model_state, earlier.score)


def result_of(job: Job, carry: Carry, history: Row, steps: Scalar, status: Scalar, evaluations: Scalar) -> Result:
    shown = carry.shown
    figures = {"value": shown.report.value, "gap": shown.report.gap, "score": shown.score}
    if carry.best is None and (is_tracer(status) or status == Status.DIVERGED):  # it has no value to compare
        figures = {name: jnp.where(status == Status.DIVERGED, jnp.inf, x) for name, x in figures.items()}
    return Result(
        params=reveal(job.objective.view(shown.report.params)),
        grad_norm=shown.report.grad_norm,
        steps=steps,
        status=status,
        history=history,
        state=carry.state,
        model_state=load_keys(shown.model_state),
        evaluations=evaluations,
        _has_batch_means=job.observers.has_batch_means,
        **figures,
    )


def eager_result(job: Job, earlier: Result | None, groups: list[Group], history: History) -> Result:
    carry = groups[0].carry
    steps = max(int(carry.last.step), 0)
    evaluations = int(carry.evaluations) + int(stopping.on_host(carry.stopping).evaluations)
    evaluations += 0 if earlier is None else int(earlier.evaluations)
    result = result_of(job, carry, history.final(np.asarray(steps)), steps, Status(int(carry.status)), evaluations)
    log = None if result.status == Status.DIVERGED else carry.log  # which would hold the losses of the blow-up
    return result.replace(_log=log, **losses.batch_values([carry.log], lambda parts: parts[0]))


def first_bad_step(runner: Runner, result: Result) -> int | None:
    """The first step of a diverged run whose loss was not finite, if there was one."""
    job = runner.layout.job
    (group,) = runner.groups
    if job.source.random or not job.has_fallback:
        return losses.first_not_finite(group.carry.log)
    step = int(runner.compiler.run(_replay, group.lanes, result.state, np.int32(result.steps), np.int32(runner.end)))
    return step if step <= runner.end else None


def _replay(job: Job, state: Tree, t: jax.Array, stop: jax.Array) -> jax.Array:
    """A run on all its rows logs no losses. So take its steps again, until one is not finite or is past `stop`."""

    def goes_on(now: tuple[Tree, jax.Array]) -> jax.Array:
        return (now[1] <= stop) & jnp.isfinite(job.value(*job.solver().point(now[0])))

    def step(now: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
        return like(job.step(*now, None), state), now[1] + 1

    return jax.lax.while_loop(goes_on, step, (state, t))[1]
