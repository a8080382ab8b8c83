"""One lane of a run: how it starts, takes its steps, and is checked."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._tree import Node, Scalar, Tree, like, real_dtype, static, where, wide
from jaxgd.drivers import stopping
from jaxgd.drivers.data.sources import Source, key_for
from jaxgd.drivers.rows import Row, join_columns, remainder, slot
from jaxgd.drivers.stopping import RUNNING, Check, Goal, Status, Watch
from jaxgd.prox import ProxFn, penalty
from jaxgd.solvers.base import Batch, Report, Solver
from jaxgd.solvers.control import when
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.select import make_solver


class Point(NamedTuple):
    """A lane as one check found it."""

    step: Scalar  # -1 before the first check
    report: Report
    model_state: Tree
    score: Scalar


class Recent(NamedTuple):
    """Sums over a lane's recent iterates, by whose mean a sweep ranks it."""

    iterates: Scalar
    params: Tree
    model_state: Tree


class Run(NamedTuple):
    """A lane's carry. Once the lane has ended, nothing in it changes."""

    state: Tree
    status: Scalar
    last: Point  # the last finite check
    watch: Any  # the fields of a `Watch`, in one buffer: each buffer adds to the cost of a call
    evaluations: Scalar
    best: Point | None  # with `patience`, the row with the best score
    batch_values: Any  # the objective on the training batch, at `Job.sampled_steps`
    recent: Recent | None

    @property
    def shown(self) -> Point:
        """The point that the result reports."""
        return self.last if self.best is None else self.best


class Job(Node):
    """All that a lane needs besides its carry."""

    objective: Objective
    optimizer: optax.GradientTransformation | None
    prox: ProxFn | None
    source: Source
    seed: Scalar
    goal: Goal
    record: Callable[..., Row] | None = None
    score: Callable[..., Scalar] | None = None
    patience: Scalar = None
    report_on: Tree = None
    held_out: Tree = None  # a fold's own rows; for a Problem with no `score`, the Problem on them
    rungs: Any = None  # the steps at which a sweep ranks its lanes
    searches: bool = static(default=False)  # whether the optimizer has a line search
    block: int = static(default=1)  # the length of the inner loop of steps
    stretch_bytes: int = static(default=0)  # of the arrays that the objective makes between two checks, if known
    sampled_steps: tuple[int, ...] = static(default=())  # whose batch values are kept, for a plot

    def map(self, f: Callable[..., Tree], *trees: Tree, in_turns: bool = False) -> Tree:
        """f(job, *trees) for each lane. Here there is one; a sweep's `Lanes` has this method too, and `first`."""
        return f(self, *trees)

    @property
    def first(self) -> Job:
        """The first lane's job, which has the structure of them all."""
        return self

    @property
    def is_random(self) -> bool:
        """Whether the gradients are noisy."""
        return self.source.random or self.objective.takes_key

    def bound(self, model_state: Tree) -> Objective:
        """The objective with this state of the model, knowing the rows and the key to report on."""
        key = key_for(self.seed, "reporting") if self.objective.takes_key else None
        training = Batch(self.source.whole(self.seed), key)
        reporting = training if self.report_on is None else Batch(self.report_on, key)
        return self.objective.replace(model_state=model_state, reporting=reporting, training=training)

    def solver(self, objective: Objective) -> Solver:
        return make_solver(objective, self.optimizer, self.prox, self.is_random, self.searches)

    def model_state(self, state: Tree) -> Tree:
        return self.solver(self.objective).model_state(state)

    def solver_at(self, state: Tree) -> Solver:
        """The solver whose objective has the model's state that `state` carries."""
        return self.solver(self.bound(self.model_state(state)))

    def value(self, params: Tree, model_state: Tree) -> jax.Array:
        """The objective with its penalty, on the reporting rows."""
        return self.bound(model_state).whole(params) + penalty(self.prox, params)

    def start(self, x0: Tree, model_state: Tree) -> Run:
        """The carry before the first check."""
        objective = self.bound(model_state)
        return self._carry(self.solver(objective).init(x0), x0, None)

    def go_on(self, state: Tree, x0: Tree, first_row: tuple[Scalar, Scalar]) -> Run:
        """The carry that continues a run from its state, its point, and its first value and gradient norm."""
        return self._carry(self.solver_at(state).resume(state), x0, first_row)

    def _carry(self, state: Tree, x0: Tree, first_row: tuple[Scalar, Scalar] | None) -> Run:
        model_state = self.model_state(state)
        dtype = real_dtype(x0)
        unknown = jnp.full((), jnp.inf, dtype)
        unchecked = Point(jnp.int32(-1), Report(x0, unknown, unknown, unknown), model_state, unknown)
        watch = stopping.first_watch(self.bound(model_state), self.prox, x0, first_row)
        nothing_yet = jax.tree.map(lambda x: jnp.zeros_like(x, wide(x)), Recent(unknown, x0, model_state))
        run = Run(
            state=state,
            status=jnp.int32(RUNNING),
            last=unchecked,
            watch=jnp.array(watch, dtype),
            evaluations=jnp.uint32(0),
            best=None if self.patience is None else unchecked,
            batch_values=jnp.zeros(len(self.sampled_steps), dtype) if self.sampled_steps else None,
            recent=None if self.rungs is None else nothing_yet,
        )
        return like(run, run)

    def block_from(self, t: jax.Array) -> jax.Array:
        """The length of the block that starts at step t. It ends at a multiple of `block`, or at a sampled step."""
        length = self.block - remainder(t, self.block)
        if not self.sampled_steps:
            return length
        ahead = jnp.array(self.sampled_steps, jnp.int32) - t
        return jnp.minimum(jnp.min(jnp.where(ahead > 0, ahead, length)), length)

    def steps(self, run: Run, t: jax.Array, count: Scalar, fetched: Any) -> Run:
        """`count` steps from step t: one `block` at most.

        A whole block is a loop of known length, which an accelerator runs without waiting for the host.
        """
        solver = self.solver_at(run.state)
        feed = self.source.feed(self.seed, t, self.block, fetched)
        fixed_cost = 0

        def on_batch(i: Scalar, use: Callable[[Batch], Tree]) -> Tree:
            key = key_for(self.seed, "objective", t + i) if self.objective.takes_key else None
            return feed(i, lambda data, rows: use(Batch(data, key, t + i, rows)))

        def step(solver: Solver, i: jax.Array, carry: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
            state, evaluations = carry

            def use(batch: Batch) -> tuple[Tree, jax.Array]:
                nonlocal fixed_cost
                new, info = solver.step(state, batch)
                if isinstance(info.evaluations, int):  # it is counted outside the loop, where it costs no kernel
                    fixed_cost = info.evaluations
                    return like(new, state), evaluations
                return like((new, evaluations + info.evaluations), carry)

            return on_batch(i, use)

        @functools.cache
        def loop_of(solver: Solver) -> Callable[..., tuple[Tree, jax.Array]]:
            traced_once = jax.jit(functools.partial(step, solver))
            return lambda length, carry: jax.lax.fori_loop(0, length, lambda i, c: traced_once(jnp.int32(i), c), carry)

        run = self._with_batch_value(run, t, on_batch)
        carry = run.state, run.evaluations
        if isinstance(count, int):
            carry = loop_of(solver)(count, carry)
        elif self.block == 1:
            carry = loop_of(solver)(1, carry)
        else:
            plain, suits = solver.for_block(t, self.block)
            is_whole = (count == self.block) & suits
            carry = when(is_whole, functools.partial(loop_of(plain), self.block), carry)
            carry = loop_of(solver)(jnp.where(is_whole, 0, count), carry)
        state, evaluations = carry
        run = run._replace(state=state, evaluations=evaluations + jnp.uint32(count * fixed_cost))
        return self._add_to_recent(run, t + count)

    def _with_batch_value(self, run: Run, t: jax.Array, on_batch: Callable[..., Tree]) -> Run:
        """Keep the objective's value on the batch of step t, if that is one of the `sampled_steps`."""
        if run.batch_values is None:
            return run
        is_now = jnp.array(self.sampled_steps, jnp.int32) == t

        def keep(values: jax.Array) -> jax.Array:
            solver = self.solver_at(run.state)
            objective = self.bound(solver.model_state(run.state))
            params = solver.point(run.state)
            value = on_batch(0, functools.partial(objective.smooth, params)) + penalty(self.prox, params)
            return jnp.where(is_now, value, values).astype(values.dtype)

        return run._replace(batch_values=when(is_now.any(), keep, run.batch_values))

    def _add_to_recent(self, run: Run, t: jax.Array) -> Run:
        """Count the iterate at the end of each block in the last quarter of the steps before a rung."""
        if run.recent is None:
            return run
        counts = (remainder(t, self.block) == 0) & jnp.any((t <= self.rungs) & (self.rungs - t < self.rungs // 4))
        now = Recent(jnp.ones(()), self.solver_at(run.state).point(run.state), self.model_state(run.state))
        return run._replace(recent=like(where(counts, jax.tree.map(jnp.add, run.recent, now), run.recent), run.recent))

    def score_at(self, params: Tree, model_state: Tree, value: Scalar = None) -> jax.Array:
        """The user's score; else the loss on a fold's own rows; else the objective's `value`."""
        objective = self.bound(model_state)
        if self.score is not None:
            score = self.score(objective.view(params), held_out=self.held_out, **objective.keywords())
            if not jax.tree_util.all_leaves([score]) or jnp.shape(score):
                raise ValueError(f"score must return one number; got shape {jax.tree.map(jnp.shape, score)}")
        elif self.held_out is None:
            score = self.value(params, model_state) if value is None else value
        elif objective.problem is not None:
            score = self.held_out.loss_term(params)
        else:
            score = objective.smooth(params, Batch(self.held_out))
        return jnp.asarray(score).astype(real_dtype(params))

    def row(self, point: Point) -> Row:
        """A row of history."""
        objective = self.bound(point.model_state)
        report = point.report
        row = {"step": point.step, "value": report.value, "grad_norm": report.grad_norm}
        is_scored = self.score is not None or self.held_out is not None
        scored = {"score": point.score} if is_scored else {}
        row = join_columns(row | scored, objective.metrics(report.params), "the objective's metrics must be")
        if self.record is not None:
            recorded = self.record(objective.view(report.params), **objective.keywords())
            others = {name: column for name, column in row.items() if name not in scored}  # it may give its own score
            row |= join_columns(others, recorded, "record must return")
        return row

    def check(self, run: Run, t: jax.Array, every: Scalar, scheduled: Scalar, last: Scalar) -> tuple[Run, Row]:
        """Report at step t, in a run that has a row of history at each multiple of `every`.

        Only a `scheduled` or `last` check may meet `tol`, so that recording changes no run. The row has step -1 if the
        lane has ended or is not finite.
        """
        solver = self.solver_at(run.state)
        model_state = self.model_state(run.state)
        report = like(solver.report(run.state), run.last.report)
        report = report._replace(gap=jax.lax.stop_gradient(report.gap))
        now = Point(jnp.int32(t), report, model_state, self.score_at(report.params, model_state, report.value))

        is_new = t > run.last.step  # a run may end at a step that has had its check
        decisive = jnp.where(scheduled, is_new, last)
        check = Check(t, run.last.report, report, decisive, last)
        watch, status = stopping.judge(solver, run.state, Watch(*run.watch), check, self.goal)
        checked = run._replace(last=now, watch=jnp.array(watch, run.watch.dtype), status=status)
        if self.goal.to_minimum:
            checked = checked._replace(evaluations=run.evaluations + decisive * solver.report_evaluations)
        if run.best is not None:
            checked = self._with_patience(checked, every)

        running = run.status == RUNNING
        accepted = running & stopping.is_finite(report)
        old = run._replace(state=None)
        new = where(accepted, like(checked._replace(state=None), old), old)
        status = jnp.where(running, checked.status, run.status).astype(jnp.int32)
        new = new._replace(state=run.state, status=status, last=_blanked(new.last, status == Status.DIVERGED))
        return new, self.row(now._replace(step=jnp.where(accepted, now.step, -1)))

    def _with_patience(self, run: Run, every: Scalar) -> Run:
        """Keep the row with the best score, and stop once `patience` rows have brought no better one."""
        assert run.best is not None
        now = run.last
        is_due = remainder(now.step, every) == 0
        is_row = is_due | (run.status != RUNNING)
        is_better = (now.score < run.best.score) | (run.best.step < 0) | jnp.isnan(run.best.score)
        best = where(is_row & is_better, now, run.best)
        impatient = is_due & (slot(now.step, every) - slot(best.step, every) >= self.patience)
        return run._replace(best=best, status=jnp.where(impatient & can_stop(run.status), Status.STOPPED, run.status))


def can_stop(status: Any) -> Any:
    """Whether `patience` or a `callback` may make this status `STOPPED`."""
    return (status == RUNNING) | (status == Status.FINISHED) | (status == Status.OUT_OF_STEPS)


def _blanked(point: Point, diverged: jax.Array) -> Point:
    """A lane that diverged keeps its last finite parameters, but has no value to compare."""
    value, gap, score = (jnp.where(diverged, jnp.inf, x) for x in (point.report.value, point.report.gap, point.score))
    return point._replace(report=point.report._replace(value=value, gap=gap), score=score)
