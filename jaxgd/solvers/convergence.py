"""When a run has reached a minimum, or has stalled: the tests that all the solvers share."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Scalar, Tree, largest, precision
from jaxgd.solvers.base import Check, Finding, Report, Solver, StoppingState
from jaxgd.solvers.control import when

PATIENCE = 8  # checks without progress, on top of a quarter of the run so far, before a run has stalled
WARM_UP = 32  # times that patience, for a run that has yet to move: its schedule may start with steps of zero
VALUE_ULPS = 16  # a change in the value beyond this is not rounding
MOVE_ULPS = 64  # nor is a move beyond this
RECORD_IN_MOTION = 0.9999  # a residual sets a record below this share of the best, if x has moved;
RECORD_AT_REST = 0.99  # and below this one if x only jitters


class Trend(NamedTuple):
    """A run's progress since the last check."""

    moved: Scalar  # by more than rounding
    closer: Scalar  # whether the residual has set a record
    stalled: Scalar


class ConvergingSolver(Solver):
    """A solver that stops at `tol`; without one, at a small gap where it can prove one, and else by its own test.

    A subclass answers the questions below where it knows better.
    """

    cure: ClassVar[str | None] = None  # for a stall, besides another `tol` or precision

    @property
    def certified(self) -> Scalar:
        """Whether `tol` bounds `Report.gap`, and not `Report.grad_norm`. It may be a traced boolean."""
        raise NotImplementedError

    def residual(self, check: Check) -> jax.Array:
        """What `tol` bounds."""
        return jnp.where(self.certified, check.now.gap, check.now.grad_norm)

    def trend(self, state: Tree, memory: StoppingState, check: Check) -> tuple[StoppingState, Trend]:
        return _trend_of_reports(memory, check, self.residual(check))

    def meets_tol(self, check: Check) -> jax.Array:
        return self.residual(check) <= check.tol

    def gap_is_rounding(self, state: Tree) -> Scalar:
        """Whether all that is left of the gap is explained by rounding, in the units of the data."""
        return False

    def is_minimum(self, state: Tree, memory: StoppingState, now: Report) -> Scalar:
        """Without a certificate: whether the curvature predicts no further decrease."""
        raise NotImplementedError

    def ends_at_minimum(
        self, state: Tree, memory: StoppingState, check: Check, trend: Trend
    ) -> tuple[StoppingState, Finding]:
        """`is_minimum` at a check. A solver for which that is costly chooses its moments."""
        return memory, Finding(self.is_minimum(state, memory, check.now), trend.stalled)

    def diagnose(self, state: Tree, memory: StoppingState, now: Report, gradient_vanished: bool) -> str | None:
        """What in the objective itself, if anything, keeps a run from converging. It is called on the host."""
        raise NotImplementedError

    def examine(self, state: Tree, memory: StoppingState, check: Check) -> tuple[StoppingState, Finding]:
        memory, trend = self.trend(state, memory, check)
        if check.tol is not None:
            return memory, Finding(self.meets_tol(check) & ~_is_above_start(memory, check.now), trend.stalled)

        def is_proven() -> jax.Array:
            aim, enough = default_gaps(check.now, memory.value0)
            is_excused = when(trend.stalled, lambda _: jnp.asarray(self.gap_is_rounding(state)), jnp.array(False))
            return is_excused | (check.now.gap <= jnp.where(trend.stalled, enough, aim))

        finding = Finding(False, trend.stalled)
        if self.certified is not True:
            memory, finding = self.ends_at_minimum(state, memory, check, trend)
        converged = self._by_proof_or(is_proven, finding.converged)
        return memory, finding._replace(converged=converged & ~_is_above_start(memory, check.now))

    def has_arrived(self, state: Tree, memory: StoppingState, now: Report) -> jax.Array:
        def is_proven() -> jax.Array:
            return (now.gap <= default_gaps(now, memory.value0)[1]) | self.gap_is_rounding(state)

        return self._by_proof_or(is_proven, self.certified is not True and self.is_minimum(state, memory, now))

    def _by_proof_or(self, is_proven: Callable[[], jax.Array], at_minimum: Scalar) -> jax.Array:
        """The proof decides where there is one. It is not compiled where there surely is none."""
        return jnp.where(self.certified, self.certified is not False and is_proven(), at_minimum)

    def explain(self, state: Tree, memory: StoppingState, now: Report, tol: Scalar, stalled: bool) -> str:
        eps = precision(now.params)
        gradient_vanished = tol is None and bool(now.grad_norm <= eps**2 * memory.grad_norm0)
        if cause := self.diagnose(state, memory, now, gradient_vanished):
            return cause
        if gradient_vanished:
            return "the gradient is 0 at what may be a saddle or a plateau. Start elsewhere, as at small random values"
        if not stalled:
            return "the budget is spent. Raise steps or tol, or pass this result as x0 to go on"
        cures = ["Pass a tol" if tol is None else "Raise tol", self.cure]
        if eps > np.finfo(float).eps:
            cures.append('turn on x64 with jax.config.update("jax_enable_x64", True) and pass float64 arrays')
        return f"at this precision, rounding lets the steps gain no more. {'; or '.join(filter(None, cures))}"


def _trend_of_reports(memory: StoppingState, check: Check, residual: jax.Array) -> tuple[StoppingState, Trend]:
    """Keep the records. A run has stalled when it has long set none and only jitters.

    One that still moves, as in a cycle or a noise ball, goes on until its steps run out.
    """
    now = check.now
    eps = precision(now.params)
    rounding_error = VALUE_ULPS * eps * jnp.abs(now.value)
    move = largest(jax.tree.map(jnp.subtract, now.params, check.before.params))
    moved = move > MOVE_ULPS * eps * largest(now.params)
    lower = now.value < memory.best_value - rounding_error
    closer = residual < jnp.where(moved, RECORD_IN_MOTION, RECORD_AT_REST) * memory.best_residual
    still_moves = moved & (jnp.abs(now.value - check.before.value) > rounding_error)
    memory = memory._replace(
        best_value=jnp.where(lower, now.value, memory.best_value),
        best_residual=jnp.where(closer, residual, memory.best_residual),
        active_at=jnp.where(lower | closer | still_moves, check.step, memory.active_at),
    )
    patience = jnp.where(memory.active_at > 0, 1.0, WARM_UP) * PATIENCE * check.spacing
    step = jnp.asarray(check.step, now.value.dtype)
    return memory, Trend(moved, closer, stalled=step - memory.active_at > patience + step / 4)


def _is_above_start(memory: StoppingState, now: Report) -> jax.Array:
    """Whether the value is above the first feasible one, by more than the rounding of the value or of x explains."""
    start = jnp.where(jnp.isfinite(memory.feasible_value0), memory.feasible_value0, memory.value0)
    eps = precision(now.params)
    by_x = MOVE_ULPS * eps * jnp.minimum(now.grad_norm, memory.grad_norm0) * largest(now.params)
    return now.value > start + eps**0.5 * jnp.abs(start) + by_x


def default_gaps(now: Report, value0: Scalar) -> tuple[jax.Array, jax.Array]:
    """With `tol` left out: the gap to aim for, and the looser one that counts once the precision allows no more."""
    eps = precision(now.params)
    relative = 4e-6 if eps > 1e-10 else 1e-11
    start = jnp.minimum(jnp.abs(value0), 1)
    floor = eps * (start + 100 * eps * jnp.abs(value0))  # for a minimum near 0
    aim = jnp.maximum(relative * jnp.abs(now.value), floor)
    return aim, 25 * relative * jnp.maximum(jnp.abs(now.value), start / 100)


def gradient_shrink(eps: float) -> float:
    """The factor by which a gradient, or a step against x, has shrunk when a run looks done."""
    return 1e-5 if eps > 1e-10 else 1e-9
