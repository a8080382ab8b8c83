"""The one lane of `minimize`, driven from the host."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._internals import is_tracer
from jaxgd._tree import Scalar, Tree, load_keys, real_dtype
from jaxgd.drivers import stopping
from jaxgd.drivers.arguments import Options
from jaxgd.drivers.checkpoint.names import fitted
from jaxgd.drivers.compile import Compiler
from jaxgd.drivers.host import devices, runner
from jaxgd.drivers.host.history import History, check_size
from jaxgd.drivers.host.runner import Group, Runner
from jaxgd.drivers.job import Job, Point, Run
from jaxgd.drivers.result import Result
from jaxgd.drivers.rows import Row, slot
from jaxgd.drivers.start import Start
from jaxgd.drivers.stopping import Status, Watch
from jaxgd.solvers.base import Report
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.functions import reveal


def result_of(job: Job, run: Run, history: Row, steps: Scalar, status: Scalar, evaluations: Scalar) -> Result:
    shown = run.shown
    return Result(
        params=reveal(job.objective.view(shown.report.params)),
        value=shown.report.value,
        grad_norm=shown.report.grad_norm,
        gap=shown.report.gap,
        steps=steps,
        status=status,
        history=history,
        state=run.state,
        model_state=load_keys(shown.model_state),
        score=shown.score,
        evaluations=evaluations,
    )


def with_batch_values(result: Result, job: Job, run: Run) -> Result:
    """`result` with the values of the training batches that each lane reached."""
    if run.batch_values is None:
        return result
    reached = np.array(job.sampled_steps) < np.array(run.last.step)[..., None]
    return result.replace(batch_values=np.where(reached, run.batch_values, np.nan), batch_steps=job.sampled_steps)


def row_outline(job: Job, params: Tree, model_state: Tree) -> Row:
    """A row of a lane's history, for its shapes."""
    value = jnp.zeros((), real_dtype(params))
    score = job.score_at(params, model_state, value)
    return job.row(Point(jnp.int32(0), Report(params, value, value, value), model_state, score))


def continued(job: Job, state: Tree, params: Tree, first_row: Any, best: Point | None) -> Run:
    """The carry that goes on from an earlier run's state."""
    run = job.go_on(state, params, first_row)
    return run if best is None else run._replace(best=jax.tree.map(lambda x, old: x.astype(old.dtype), best, run.best))


def continuation(compiler: Compiler, job: Packed, earlier: Result, start: Start, row: Row) -> tuple[Any, ...]:
    """The arguments of `continued` that take over from `earlier`, or a refusal."""
    if np.ndim(earlier.value) or (not is_tracer(earlier.status) and earlier.status == Status.DIVERGED):
        raise ValueError("x0 is a Result that cannot go on, as it diverged or holds many runs: start from its params")
    if jax.tree.structure(row) != jax.tree.structure(earlier.history):
        raise ValueError(f"record must keep the columns {list(earlier.history)} of the Result x0; got {list(row)}")
    template = compiler.describe(runner.start, job, start.params, start.model_state).shapes
    state = fitted(earlier.state, template.state)
    if state is None:
        raise ValueError(
            "x0 is a Result of another optimizer, prox or shape of problem, so its run cannot go on: "
            "pass the same ones, or start afresh from x0.params"
        )
    first_row = earlier.history["value"][0], earlier.history["grad_norm"][0]
    return state, start.params, first_row, None if template.best is None else _best_of(earlier, start)


def _best_of(earlier: Result, start: Start) -> Point:
    """The earlier run's point, as the row to beat. A run that had stopped gets its whole patience again."""
    steps = jnp.asarray(earlier.history["step"])
    its_row = steps[jnp.argmax(earlier.history["score"] == earlier.score)]
    step = jnp.where(earlier.status == Status.STOPPED, earlier.steps, its_row)
    report = Report(start.params, earlier.value, earlier.grad_norm, earlier.gap)
    return Point(step, report, start.model_state, earlier.score)


class Single(Runner):
    def __init__(self, compiler: Compiler, options: Options, job: Job, start: Start, earlier: Result | None) -> None:
        self.job = job
        self.packed = Packed(job)
        row = compiler.describe(row_outline, self.packed, start.params, start.model_state).shapes
        super().__init__(compiler, options, job, row, ())
        self.sharded = devices.is_sharded((self.packed.arrays, start.params))
        self.earlier_evaluations = 0
        begin: Callable[..., Run] = runner.start
        arguments = start.params, start.model_state
        if earlier is not None:
            begin = continued
            arguments = continuation(compiler, self.packed, earlier, start, row)
            self._inherit(earlier)
        check_size(row, slot(self.end, self.every(self.end)) + 1, 1, self.every(self.end))

        if devices.is_sharded(start.params):
            # Run op by op, `init` gives its zeros the sharding of the parameters. Compiled, it would replicate them.
            run = devices.copied(jax.tree.map(jnp.asarray, begin(job, *arguments)))
        else:
            program = compiler.compile(begin, self.packed, *arguments)
            if not self.sharded:
                self.prepare(Group(self.packed, program.shapes), program)
            run = program(self.packed, *arguments)
        if earlier is not None and run.batch_values is not None:
            known = earlier.batch_values if earlier.batch_steps == job.sampled_steps else np.nan
            values = np.broadcast_to(known, run.batch_values.shape).astype(run.batch_values.dtype)
            run = run._replace(batch_values=devices.beside(values, run.batch_values))
        self.groups = [Group(self.packed, run)]

    def _inherit(self, earlier: Result) -> None:
        self.t = int(earlier.steps)
        self.end += self.t
        self.told[()] = self.t
        self.earlier_evaluations = int(earlier.evaluations)
        self.history.widen(self.every(self.t))
        self.history.inherit(earlier.history)

    def watch(self) -> Watch:
        return Watch(*np.array(self.groups[0].run.watch))

    def result(self, groups: list[Group], history: History) -> Result:
        run = groups[0].run
        steps = max(int(run.last.step), 0)
        status = Status(int(self.final_status(run)))
        if status == Status.DIVERGED and not self.options.to_minimum:
            history.widen(self.every(self.end))  # so that its rows do not depend on where the chunks ended
        judging = stopping.evaluations(Watch(*np.array(run.watch)))
        evaluations = self.earlier_evaluations + int(run.evaluations) + int(judging)
        result = result_of(self.job, run, history.final(np.asarray(steps)), steps, status, evaluations)
        return with_batch_values(result, self.job, run)

    def carries(self) -> list[Run]:
        return [self.groups[0].run]

    def restore(self, carries: list[Run], position: dict[str, Any]) -> None:
        (group,) = self.groups
        self.told[()] = carries[0].last.step
        self.groups = [group.holding(jax.tree.map(devices.beside, carries[0], group.run))]

    def each_lane(self, f: Callable[..., Tree], trees: list[tuple[Tree, ...]]) -> list[Tree]:
        return [self.compiler.run(f, self.packed, *trees[0])]
