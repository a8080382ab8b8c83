"""One lane of a run: how it starts, takes a block of steps, and is checked."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._tree import Node, Scalar, Tree, largest, like, norm, real_dtype, static, where, wide
from jaxgd.batches.arrays import check_like_data
from jaxgd.batches.sources import Source, key_for
from jaxgd.drivers import fallback, losses, stopping
from jaxgd.drivers.carry import Carry, Fallback, Look, Recent, Snapshot
from jaxgd.drivers.method import Method
from jaxgd.drivers.observers import Observers
from jaxgd.drivers.rows import Row, remainder, slot
from jaxgd.drivers.stopping import RUNNING, Goal, Status
from jaxgd.prox import penalty
from jaxgd.solvers.base import Batch, Check, Finding, Report, Solver, StoppingState
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.select import make_solver


class Block(NamedTuple):
    """Some steps in a row: at most `Job.block` of them, and with no check among them."""

    t: Scalar  # the steps before it
    count: Scalar  # a Python integer makes a loop of known length, which an accelerator runs without waiting
    offset: Scalar = 0  # of its first step among the entries of the log
    is_complete: Scalar = True  # False if the next steps will write the next entries
    ends_row: Scalar = False  # of history
    is_looked_at: Scalar = True  # whether it ends with a look for a blow-up


class Moment(NamedTuple):
    """When a check is made, and why."""

    t: Scalar
    every: Scalar  # the history has a row at each multiple of this
    is_scheduled: Scalar  # whether the step count calls for a check, however the run is recorded
    ending: Scalar  # the status of a lane that is ended here; RUNNING if the run goes on


class Outline(NamedTuple):
    """A row of history, for its shapes, and the part of it that is the objective's metrics."""

    row: Row
    metrics: Row


class _Stepping(NamedTuple):
    """What goes from step to step within a block."""

    state: Tree
    evaluations: Scalar
    grad: Tree  # of the latest batch, if the history shows its norm


class Job(Node):
    """All that a lane needs besides its carry."""

    objective: Objective
    method: Method
    source: Source
    seed: Scalar
    goal: Goal
    observers: Observers
    block: int = static(default=1)  # the most steps of one inner loop
    first_look: int = static(default=8)  # the least steps between two looks for a blow-up: a power of two
    has_fallback: bool = static(default=False)  # whether a lane that diverges goes back to its last finite state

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

    def solver(self, objective: Objective | None = None) -> Solver:
        """The method on `objective`, by default with all this lane's rows at hand."""
        method = self.method
        objective = objective or self._with_rows()
        return make_solver(objective, method.optimizer, method.prox, self.is_random, method.searches)

    def _with_rows(self) -> Objective:
        key = key_for(self.seed, "reporting") if self.objective.takes_key else None
        training = Batch(self.source.whole(self.seed), key)
        if (rows := self.observers.report_on) is None:
            return self.objective.replace(reporting=training, training=training)
        check_like_data("report_on", rows, training.data)
        return self.objective.replace(reporting=Batch(rows, key), training=training)

    def objective_with(self, model_state: Tree) -> Objective:
        """The objective outside the steps. Where the history has means over the batches, it sees the first alone."""
        objective = self._with_rows().replace(model_state=model_state)
        if not self.observers.has_batch_means:
            return objective
        return objective.replace(reporting=self._batch(self.source.first_batch(self.seed), 0))

    def _batch(self, data: Tree, t: Scalar) -> Batch:
        """What step t sees."""
        return Batch(data, key_for(self.seed, "objective", t) if self.objective.takes_key else None, t)

    def value(self, params: Tree, model_state: Tree) -> jax.Array:
        """The objective with its penalty, outside the steps."""
        return self.objective_with(model_state).whole(params) + penalty(self.method.prox, params)

    def score(self, params: Tree, model_state: Tree, value: Scalar = None) -> jax.Array:
        def own_value() -> Scalar:
            return self.value(params, model_state) if value is None else value

        return self.observers.score_at(self.objective.replace(model_state=model_state), params, own_value)

    # The start

    def start(self, x0: Tree, model_state: Tree) -> Carry:
        """The carry before the first check."""
        return self._carry(self.solver().init(x0, model_state), x0, model_state, None)

    def resume(self, state: Tree, x0: Tree, first_row: tuple[Scalar, Scalar]) -> Carry:
        """The carry that continues a run from its state, its point, and its first value and gradient norm."""
        solver = self.solver()
        return self._carry(solver.resume(state), x0, solver.point(state)[1], first_row)

    def _carry(self, state: Tree, x0: Tree, model_state: Tree, first_row: tuple[Scalar, Scalar] | None) -> Carry:
        objective = self.objective_with(model_state)
        unknown = jnp.full((), jnp.inf, real_dtype(x0))
        unchecked = Snapshot(jnp.int32(-1), Report(x0, unknown, unknown, unknown), model_state, unknown)
        nothing_yet = jax.tree.map(lambda x: jnp.zeros_like(x, wide(x)), Recent(unknown, x0, model_state))
        carry = Carry(
            state=state,
            status=jnp.int32(RUNNING),
            last=unchecked,
            stopping=jnp.array(stopping.first_state(objective, self.method.prox, x0, first_row), unknown.dtype),
            evaluations=jnp.uint32(0),
            best=None if self.goal.patience is None else unchecked,
            log=self._first_log(objective, x0),
            recent=None if self.observers.rungs is None else nothing_yet,
            fallback=Fallback(jnp.int32(0), state) if self.has_fallback else None,
            look=Look(jnp.zeros_like(unknown), jnp.int32(0)),
        )
        return like(carry, carry)

    def _first_log(self, objective: Objective, x0: Tree) -> losses.Log | None:
        has_means, has_values = self.observers.has_batch_means, self.observers.has_batch_values
        zero = jnp.zeros((), real_dtype(x0))
        if not has_means:
            is_wanted = has_values or (self.source.random and self.has_fallback)  # which needs to see the losses
            return losses.first_log({"value": zero}, zero, self.block, False, has_values) if is_wanted else None
        outputs, grad = objective.step_on(x0, objective.reporting)
        first = outputs.metrics | {"value": like(outputs.value + penalty(self.method.prox, x0), zero)}
        return losses.first_log(first, like(norm(grad), zero), self.block, True, has_values)

    # The steps

    def step(self, state: Tree, t: jax.Array, fetched: Tree) -> Tree:
        """The solver's state after step t alone, outside any loop."""
        feed = self.source.feed(self.seed, t, 1, fetched)
        return feed(0, lambda data: self.solver().step(state, self._batch(data, t))[0])

    def take_steps(self, carry: Carry, block: Block, fetched: Tree, is_plain: bool = False) -> Carry:
        """`is_plain` says that `Solver.for_block` has found no rare branch among these steps."""
        solver = self.solver().for_block(block.t, self.block)[0] if is_plain else self.solver()
        feed = self.source.feed(self.seed, block.t, block.count if type(block.count) is int else self.block, fetched)
        entries = None if carry.log is None else carry.log.entries

        def step(old: _Stepping, i: jax.Array) -> tuple[_Stepping, Row | None]:
            def on(data: Tree) -> tuple[_Stepping, Row | None]:
                state, info = solver.step(old.state, self._batch(data, block.t + i))
                grad = None if old.grad is None else info.grad
                new = _Stepping(state, old.evaluations + (info.evaluations - 1), grad)
                return like(new, old), None if entries is None else losses.entry(info, entries)

            return feed(i, on)

        # Each step's first evaluation is counted here, so that a plain step spends no kernel on counting.
        no_grad = optax.tree.zeros_like(solver.point(carry.state)[0]) if self.observers.has_batch_means else None
        before = _Stepping(carry.state, carry.evaluations + jnp.uint32(block.count), no_grad)
        after, entries = losses.logging_loop(step, before, block.count, entries, block.offset)
        carry = carry._replace(state=after.state, evaluations=after.evaluations)
        return self._after_steps(carry, block, entries, after.grad)

    def _after_steps(self, carry: Carry, block: Block, entries: Row, last_grad: Tree) -> Carry:
        """The carry with what is done once a block: the look for a blow-up, and the sums."""
        params, model_state = self.solver(self.objective).point(carry.state)
        if self.source.random:  # its checks may be far apart
            last_loss = 0.0 if entries is None else entries["value"][block.offset + block.count - 1]
            carry = fallback.look(carry, block.is_looked_at, block.t + block.count, params, last_loss)
        if (log := carry.log) is not None:
            log = log._replace(entries=entries, grad_norm=log.grad_norm if last_grad is None else norm(last_grad))
            log = losses.add_up(log, block.t - block.offset, block.t + block.count, block.is_complete, block.ends_row)
            carry = carry._replace(log=like(log, carry.log))
        if carry.recent is not None:
            carry = carry._replace(recent=self._with_iterate(carry.recent, block, params, model_state))
        return carry

    def _with_iterate(self, recent: Recent, block: Block, params: Tree, model_state: Tree) -> Recent:
        """The sums take the iterate at the end of each block in the last quarter of the steps before a rung."""
        rungs = self.observers.rungs
        t = block.t + block.count
        counts = block.is_complete & jnp.any((t <= rungs) & (rungs - t < rungs // 4))
        starts_afresh = jnp.any(block.t == rungs)

        def add(so_far: jax.Array, x: jax.Array) -> jax.Array:
            return (jnp.where(starts_afresh, 0, so_far) + jnp.where(counts, x, 0)).astype(so_far.dtype)

        return jax.tree.map(add, recent, Recent(1, params, model_state))

    # The checks

    def check(self, carry: Carry, moment: Moment) -> tuple[Carry, Row]:
        """The lane's new status, and its row of history. That has step -1 if the lane has ended or is not finite."""
        solver = self.solver()
        now, metrics = self._snapshot(solver, carry, moment.t)
        judged = now.report
        if self.observers.has_batch_means:  # a mean lags behind the parameters, and one odd batch can swamp it
            judged = judged._replace(value=like(self.value(judged.params, now.model_state), judged.value))
        memory = stopping.with_start(StoppingState(*carry.stopping), judged)
        old = checked = carry._replace(state=None, log=None, recent=None, fallback=None)
        finding = Finding(converged=False, stalled=False)
        better_state = None
        if self.goal.to_minimum:
            # Only these checks may meet the goal, so that recording changes no run.
            is_last = moment.ending != RUNNING
            is_decisive = jnp.where(moment.is_scheduled, moment.t > carry.last.step, is_last)
            goal = self.goal
            check = Check(moment.t, carry.last.report, now.report, is_decisive, is_last, goal.tol, goal.spacing)
            examined, found = solver.examine(carry.state, memory, check)
            memory, finding = where(is_decisive, (examined, found._replace(state=None)), (memory, finding))
            better_state = found.state
            checked = checked._replace(evaluations=carry.evaluations + is_decisive * solver.traits.report_evaluations)

        is_finite = jnp.isfinite(largest(judged.params)) & self._has_value(judged, now.report.value, memory, moment)
        status = stopping.judge(memory, judged.value, is_finite, finding, moment.ending)
        checked = checked._replace(last=now, stopping=jnp.array(memory, carry.stopping.dtype), status=status)
        checked = checked._replace(look=carry.look._replace(sound_at=moment.t))
        if carry.best is not None:
            checked = self._with_patience(checked, moment.every)

        is_running = carry.status == RUNNING
        is_accepted = is_running & is_finite
        new = where(is_accepted, like(checked, old), old)
        status = like(jnp.where(is_running, checked.status, carry.status), carry.status)
        row = self.row(now._replace(step=jnp.where(is_accepted, now.step, -1)), metrics)
        state = carry.state if better_state is None else where(is_accepted, better_state, carry.state)
        untouched = {"log": carry.log, "recent": carry.recent, "fallback": carry.fallback}
        return new._replace(state=state, status=status, **untouched), row

    def _snapshot(self, solver: Solver, carry: Carry, t: Scalar) -> tuple[Snapshot, Row]:
        """The lane now, and its metrics."""
        params, model_state = solver.point(carry.state)
        if self.observers.has_batch_means:
            assert carry.log is not None and carry.log.means.row is not None
            metrics = dict(carry.log.means.row)
            report = Report(params, metrics.pop("value"), carry.log.grad_norm, carry.last.report.gap)
        else:
            report = solver.report(carry.state)
            if self.goal.to_minimum:  # a check that ends the run shows what the one before it did, at the same step
                report = where(t == carry.last.step, carry.last.report, report)
            metrics = self.objective_with(model_state).metrics(report.params)
        report = like(report._replace(gap=jax.lax.stop_gradient(report.gap)), carry.last.report)
        score = self.score(report.params, model_state, report.value)
        return Snapshot(jnp.int32(t), report, model_state, score), metrics

    def _has_value(self, judged: Report, shown_value: Scalar, memory: StoppingState, moment: Moment) -> jax.Array:
        if self.observers.has_batch_means:
            # The first batch may be one that the optimizer skips. If it never had a value, the means must stand in.
            may_be_skipped = (moment.t == 0) & (moment.ending == RUNNING)
            by_means = may_be_skipped | jnp.isfinite(shown_value)
            return jnp.where(jnp.isfinite(memory.value0), jnp.isfinite(judged.value), by_means)
        return jnp.isfinite(judged.value) & jnp.isfinite(judged.grad_norm)

    def _with_patience(self, carry: Carry, every: Scalar) -> Carry:
        """Keep the row with the best score, and stop once `patience` rows have brought no better one."""
        assert carry.best is not None
        now = carry.last
        is_due = remainder(now.step, every) == 0
        is_row = is_due | (carry.status != RUNNING)
        is_better = (now.score < carry.best.score) | (carry.best.step < 0) | jnp.isnan(carry.best.score)
        best = where(is_row & is_better, now, carry.best)
        is_impatient = is_due & (slot(now.step, every) - slot(best.step, every) >= self.goal.patience)
        status = jnp.where(is_impatient & stopping.can_stop(carry.status), Status.STOPPED, carry.status)
        return carry._replace(best=best, status=status)

    def row(self, now: Snapshot, metrics: Row) -> Row:
        params, value, grad_norm, _ = now.report
        own = {"step": now.step, "value": value, "grad_norm": grad_norm}
        objective = self.objective.replace(model_state=now.model_state)
        return self.observers.columns(objective, params, own, now.score, metrics)

    def outline(self, params: Tree, model_state: Tree) -> Outline:
        zero = jnp.zeros((), real_dtype(params))
        now = Snapshot(
            jnp.int32(0), Report(params, zero, zero, zero), model_state, self.score(params, model_state, zero)
        )
        metrics = self.objective_with(model_state).metrics(params)
        if self.observers.has_batch_means:
            metrics = jax.tree.map(lambda x: jnp.asarray(x, wide(x)), metrics)
        return Outline(self.row(now, metrics), metrics)
