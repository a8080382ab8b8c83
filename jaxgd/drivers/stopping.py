"""How a run can end, and the judgement made at each check."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Node, Scalar, Tree, largest, like, norm, precision, static, where
from jaxgd.prox import ProxFn, penalty
from jaxgd.solvers.base import Report, Solver, default_gaps, gradient_shrink
from jaxgd.solvers.control import rarely, when
from jaxgd.solvers.diagnosis import Cause, find_cause
from jaxgd.solvers.landscape import on_mesh_of
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.optax import OptaxSolver
from jaxgd.solvers.proximal import ProximalSolver
from jaxgd.solvers.verdict import Past, Verdict, examine

RUNNING = -1
PATIENCE = 8  # checks without progress, on top of a quarter of the run so far, before a run has stalled
WARM_UP = 32  # times that patience, for a run that has yet to move: its schedule may start with steps of zero
VALUE_ULPS = 16  # a change in the value beyond this is not rounding
MOVE_ULPS = 64  # nor is a move beyond this
RECORD_IN_MOTION = 0.9999  # a residual sets a record below this share of the best, if x has moved;
RECORD_AT_REST = 0.99  # and below this one if x only jitters
STILL_SHRINKS = 0.9  # a predicted gain has shrunk if it is below this share of the last
MIN_PRODUCTS = 1000  # that a Newton system may take, on top of four for each step so far
DIVERGENCE = 1000  # a run has diverged if it ends this many times its first value above that value


class Status(enum.IntEnum):
    """How a run ended."""

    CONVERGED = 0  # it met `tol`
    FINISHED = 1  # it ran the `steps` asked for, with no `tol`
    OUT_OF_STEPS = 2  # it ran out of steps before `tol`, or was interrupted
    STALLED = 3  # the precision allows no more progress
    DIVERGED = 4  # it turned non-finite, or ended far above its start
    PRUNED = 5  # a sweep dropped it
    STOPPED = 6  # its `patience` ran out, or a `callback` ended it


class Goal(Node):
    """What a run was asked for."""

    tol: Scalar  # None for the default, and for a fixed number of steps
    to_minimum: bool = static()  # False for a fixed number of steps
    spacing: int = static(default=1)  # the steps between the first checks


class Check(NamedTuple):
    """A look at a run."""

    step: Scalar
    before: Report  # at the check before this one
    now: Report
    decisive: Scalar  # False for a check that only fills the history, and so must not change the run
    last: Scalar  # whether the steps have run out


class Watch(NamedTuple):
    """What a judgement needs to remember. Each field is a real scalar."""

    value0: Scalar  # inf until the first check
    grad_norm0: Scalar
    feasible_value0: Scalar  # the value at this call's start, projected under a constraint; -inf if that is value0
    best_value: Scalar
    best_residual: Scalar
    active_at: Scalar  # the last step that showed progress or lively motion
    largest_x: Scalar = 0  # over all checks
    examine_at: Scalar = 0  # the first step at which the curvature may be examined again
    gain: Scalar = np.inf  # what it promised when it last was
    evaluations: Scalar = 0  # that examining has taken


class Trend(NamedTuple):
    """What the reports show of a run's progress."""

    moved: jax.Array  # since the last check, by more than rounding
    closer: jax.Array  # whether the residual has set a record
    stalled: jax.Array


def first_watch(objective: Objective, prox: ProxFn | None, x0: Tree, earlier: tuple[Scalar, Scalar] | None) -> Watch:
    """The watch before the first check. `earlier` is the first value and gradient norm of a run that goes on."""
    value0, norm0 = earlier or (jnp.inf, jnp.inf)
    feasible: Scalar = -jnp.inf
    with on_mesh_of(x0):
        if prox is not None and getattr(prox, "is_constraint", True):  # an infeasible x0 says nothing of f's scale
            x = prox(x0, 1.0)
            value, grad = objective.value_and_grad(x)
            feasible = value + penalty(prox, x)
            norm0 = norm0 if earlier else jnp.nan_to_num(norm(grad), nan=jnp.inf)
        elif earlier is not None:  # the objective may hold other numbers now
            feasible = objective.whole(x0) + penalty(prox, x0)
    return Watch(value0, norm0, jnp.where(jnp.isfinite(feasible), feasible, -jnp.inf), jnp.inf, jnp.inf, 0)


def judge(solver: Solver, state: Tree, watch: Watch, check: Check, goal: Goal) -> tuple[Watch, jax.Array]:
    """The next watch, and the run's status after this check: `RUNNING` if it goes on."""
    now = check.now
    first = jnp.isinf(watch.value0)
    watch = watch._replace(
        value0=jnp.where(first, now.value, watch.value0),
        grad_norm0=jnp.where(first, jnp.minimum(now.grad_norm, watch.grad_norm0), watch.grad_norm0),
    )
    status = jnp.where(check.last, Status.OUT_OF_STEPS if goal.to_minimum else Status.FINISHED, RUNNING)
    if goal.to_minimum:
        watch, verdict = where(check.decisive, _decide(solver, state, watch, check, goal), (watch, RUNNING))
        status = jnp.where(verdict == RUNNING, status, verdict)
    diverged = ~is_finite(now) | ((status > Status.CONVERGED) & _is_far_above_start(watch, now.value))
    return watch, jnp.where(diverged, Status.DIVERGED, status)


def is_finite(report: Report) -> jax.Array:
    return jnp.isfinite(report.value) & jnp.isfinite(report.grad_norm) & jnp.isfinite(largest(report.params))


def evaluations(watch: Watch) -> Scalar:
    """The passes over the objective that judging has taken, beyond the reports themselves."""
    return watch.evaluations


def _is_far_above_start(watch: Watch, value: jax.Array) -> jax.Array:
    value0 = jnp.maximum(watch.value0, watch.feasible_value0)
    return value > value0 + DIVERGENCE * jnp.maximum(jnp.abs(value0), 1)


def _decide(solver: Solver, state: Tree, watch: Watch, check: Check, goal: Goal) -> tuple[Watch, jax.Array]:
    """CONVERGED, STALLED or RUNNING, for a run to a minimum."""
    now = check.now
    residual = jnp.where(solver.certified, now.gap, now.grad_norm)
    if (rest := solver.rest(state)) is None:
        watch, trend = _follow(watch, check, residual, goal.spacing)
    else:
        trend = Trend(moved=jnp.array(True), closer=jnp.array(True), stalled=rest.stuck)
    if goal.tol is not None:
        converged = (residual <= goal.tol) & ((check.step > 0) | (not solver.blind_start))
    else:
        watch, converged = _meets_default(solver, state, watch, check, trend)
    converged &= ~_is_above_start(solver, watch, now)
    return watch, jnp.where(converged, Status.CONVERGED, jnp.where(trend.stalled, Status.STALLED, RUNNING))


def _follow(watch: Watch, check: Check, residual: jax.Array, spacing: int) -> tuple[Watch, Trend]:
    """Keep the records. A run has stalled when it has long set none and only jitters.

    One that still moves, as in a cycle or a noise ball, goes on to OUT_OF_STEPS.
    """
    now = check.now
    eps = precision(now.params)
    noise = VALUE_ULPS * eps * jnp.abs(now.value)
    move = largest(jax.tree.map(jnp.subtract, now.params, check.before.params))
    moved = move > MOVE_ULPS * eps * largest(now.params)
    lower = now.value < watch.best_value - noise
    closer = residual < jnp.where(moved, RECORD_IN_MOTION, RECORD_AT_REST) * watch.best_residual
    lively = moved & (jnp.abs(now.value - check.before.value) > noise)
    watch = watch._replace(
        best_value=jnp.where(lower, now.value, watch.best_value),
        best_residual=jnp.where(closer, residual, watch.best_residual),
        active_at=jnp.where(lower | closer | lively, check.step, watch.active_at),
    )
    patience = jnp.where(watch.active_at > 0, 1.0, WARM_UP) * PATIENCE * spacing
    step = jnp.asarray(check.step, now.value.dtype)
    return watch, Trend(moved, closer, stalled=step - watch.active_at > patience + step / 4)


def _is_above_start(solver: Solver, watch: Watch, now: Report) -> Scalar:
    """Whether the value is above the first feasible one, by more than the rounding of the value or of x explains."""
    prox = getattr(solver, "prox", None)
    if prox is not None and not hasattr(prox, "penalty"):
        return jnp.array(False)  # the value lacks a penalty that may have fallen by more
    start = jnp.where(jnp.isfinite(watch.feasible_value0), watch.feasible_value0, watch.value0)
    eps = precision(now.params)
    by_x = MOVE_ULPS * eps * jnp.minimum(now.grad_norm, watch.grad_norm0) * largest(now.params)
    return now.value > start + eps**0.5 * jnp.abs(start) + by_x


def _meets_default(solver: Solver, state: Tree, watch: Watch, check: Check, trend: Trend) -> tuple[Watch, jax.Array]:
    """With no `tol`: whether the gap is small, where there is one; else whether the curvature promises no more."""
    proven = jnp.array(False)
    if solver.certified is not False:
        aim, enough = default_gaps(check.now, watch.value0)
        excused = when(trend.stalled, lambda _: jnp.asarray(solver.at_rounding(state)), jnp.array(False))
        proven = excused | (check.now.gap <= jnp.where(trend.stalled, enough, aim))
    if solver.certified is True:
        return watch, proven
    at_minimum = solver.at_minimum(state)
    if at_minimum is None and hasattr(solver, "objective"):
        watch, at_minimum = _examine_if_due(solver, state, watch, check, trend)
    return watch, jnp.where(solver.certified, proven, False if at_minimum is None else at_minimum)


def _examine_if_due(solver: Solver, state: Tree, watch: Watch, check: Check, trend: Trend) -> tuple[Watch, jax.Array]:
    """Examine the curvature, which is costly, when the run looks done. The gradient's size only chooses the moment.

    A minimum to within rounding is accepted once further steps cannot make it more accurate.
    """
    now = check.now
    eps = precision(now.params)
    shrink = gradient_shrink(eps)
    watch = watch._replace(largest_x=jnp.maximum(watch.largest_x, largest(now.params)))
    small = now.grad_norm <= shrink * jnp.minimum(watch.grad_norm0, 1)
    slowed = ~trend.closer & (~trend.moved | (now.grad_norm <= shrink * watch.grad_norm0))
    ending = trend.stalled | check.last
    rest = solver.rest(state)
    looks_done = (small | slowed | ending) if rest is None else rest.resting
    due = check.decisive & ~jnp.asarray(solver.certified) & looks_done & (ending | (check.step >= watch.examine_at))

    verdict = _examine(solver, state, watch, now, due, check.step)
    vanished = jnp.abs(now.value) <= eps**2 * jnp.abs(watch.value0)
    accurate = small & (vanished | (verdict.gain <= (shrink * verdict.size) ** 2))
    no_closer = verdict.gain >= STILL_SHRINKS * watch.gain
    settled = (ending | accurate | no_closer) if rest is None else rest.resting
    watch = watch._replace(
        examine_at=jnp.where(due, check.step + check.step // 4, watch.examine_at),
        gain=jnp.where(due, verdict.gain, watch.gain),
        evaluations=watch.evaluations + verdict.evaluations.astype(now.value.dtype),
    )
    return watch, verdict.at_minimum & settled


def _examine(solver: Any, state: Tree, watch: Watch, now: Report, due: Scalar, steps: Scalar) -> Verdict:
    """The verdict on the point of `now`; or, at no cost, a negative one if it is not `due`."""
    past = Past(jnp.maximum(watch.value0, watch.feasible_value0), watch.largest_x)
    max_products = MIN_PRODUCTS + 4 * jnp.minimum(steps, solver.budget)
    zero = jnp.zeros_like(now.value)
    skipped = Verdict(jnp.array(False), zero + jnp.inf, zero, jnp.int32(0))

    def run(_: Verdict) -> Verdict:
        return like(examine(solver.objective, solver.prox, now.params, past, max_products, solver.rest(state)), skipped)

    return rarely(due, run, skipped)


def has_arrived(solver: Any, state: Tree, watch: Watch, now: Report) -> jax.Array:
    """Whether a run of fixed steps has reached a minimiser, and so may take the minimiser's derivative."""
    proven = jnp.array(False)
    if solver.certified is not False:
        proven = (now.gap <= default_gaps(now, watch.value0)[1]) | solver.at_rounding(state)
    if solver.certified is True:
        return proven
    at_minimum = solver.at_minimum(state)
    if at_minimum is None and hasattr(solver, "objective"):
        past = Past(jnp.maximum(watch.value0, watch.feasible_value0), jnp.maximum(largest(now.params), 1))
        at_minimum = examine(solver.objective, solver.prox, now.params, past, MIN_PRODUCTS).at_minimum
    return jnp.where(solver.certified, proven, False if at_minimum is None else at_minimum)


def explain(status: Status, steps: int, report: Report, watch: Watch, goal: Goal, solver: Solver) -> str:
    """The warning for a run that missed its goal, with the likeliest cause first. It is called on the host."""
    name = "gap" if np.isfinite(float(report.gap)) else "grad_norm"
    ending = "stalled" if status == Status.STALLED else "out of steps"
    target = "the default tol" if goal.tol is None else f"tol={goal.tol:g}"
    place = f"{ending} after {steps} steps at {name} {float(getattr(report, name)):.3g}, short of {target}"
    return f"{place}: {solver.diagnose(report) or _cause(status, report, watch, goal, solver)}"


def _cause(status: Status, report: Report, watch: Watch, goal: Goal, solver: Any) -> str:
    cause = find_cause(solver.objective, solver.prox, report.params) if hasattr(solver, "objective") else None
    eps = precision(report.params)
    if cause is Cause.NO_MINIMISER:
        return "the objective seems to have no minimiser, as it falls on while x grows. Add a penalty or bounds"
    if goal.tol is None and report.grad_norm <= eps**2 * watch.grad_norm0:
        return "the gradient is 0 at what may be a saddle or a plateau. Start elsewhere, as at small random values"
    if cause is Cause.KINK:
        return (
            "the objective has a kink there, as of abs or max, where its gradient never vanishes. Move the kink into "
            "a prox, smooth it, or run fixed steps of averaged(gd(schedules.inverse_sqrt(c)))"
        )
    if status == Status.OUT_OF_STEPS:
        return "the budget is spent. Raise steps or tol, or pass this result as x0 to go on"
    cures = ["Pass a tol" if goal.tol is None else "Raise tol"]
    if isinstance(solver, OptaxSolver) and not isinstance(solver, ProximalSolver):
        cures.append("leave optimizer out, as its steps may suit the scale of only some variables")
    if isinstance(solver, ProximalSolver):
        cures.append("bring the variables to one scale, which this prox needs")
    if eps > np.finfo(float).eps:
        cures.append('turn on x64 with jax.config.update("jax_enable_x64", True) and pass float64 arrays')
    return f"at this precision, rounding lets the steps gain no more. {'; or '.join(cures)}"
