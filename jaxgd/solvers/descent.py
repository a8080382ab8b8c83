"""What the two default methods share: how a trial point is weighed, and when there is nothing left to try."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, where
from jaxgd.solvers.convergence import gradient_shrink
from jaxgd.solvers.curvature import NewtonStep
from jaxgd.solvers.flattened import ActiveSet, Flattened, Point
from jaxgd.solvers.implicit import with_derivative
from jaxgd.solvers.vectors import norm, sums

SUFFICIENT = 1e-4  # the share of its predicted decrease that a trial must deliver (Armijo)
VALUE_ULPS = 16  # a generous bound on the rounding error of a value
STEP_ULPS = 4  # a step this short is the last that can matter
LAST_IDLE = 4  # steps without a record, where such a step still moves a small variable
RECORD = 0.7  # a predicted gain is a record below this share of the least so far


class Progress(NamedTuple):
    """How a descent has gone."""

    first_slope: jax.Array  # the norm of the gradient at the start
    fall: jax.Array  # the sum of the decreases so far
    least_value: jax.Array
    least_gain: jax.Array  # of those predicted since the value last fell
    idle: jax.Array  # the steps since either set a record

    def after_leap(self, old: Point, new: Point) -> Progress:
        """After a move to a lower point that the method did not find itself."""
        no_gain_yet = jnp.full_like(self.least_gain, jnp.inf)
        fall = self.fall + (old.value - new.value)
        return Progress(self.first_slope, fall, new.value, no_gain_yet, jnp.zeros_like(self.idle))


class Trial(NamedTuple):
    point: Point  # the new point if it `moved`, else the old
    accepted: jax.Array
    moved: jax.Array
    decrease: jax.Array  # -inf if the trial was not finite
    end_slope: jax.Array  # the derivative along the move, at its end


def no_progress(point: Point, active: ActiveSet) -> Progress:
    zero = jnp.zeros_like(point.value)
    return Progress(
        norm(active.slope), fall=zero, least_value=point.value, least_gain=zero + jnp.inf, idle=jnp.int32(0)
    )


def height(point: Point, progress: Progress) -> jax.Array:
    """A decrease that is large for this objective."""
    return jnp.abs(point.value) + progress.fall


def value_noise(eps: float, point: Point, progress: Progress, size: jax.Array, length: jax.Array) -> jax.Array:
    """A bound on the rounding in the change of the value over a move of scaled `length`.

    It is that of the sum, and of residuals whose terms have norm `size`. A constant that cancels may hide more, up to
    the rounding of the fall so far. That is allowed for only on a move so short that the objective is surely quadratic.
    """
    value = jnp.abs(point.value)
    offset = jnp.where(length**2 <= VALUE_ULPS * eps * size**2, progress.fall, 0)
    return VALUE_ULPS * eps * (value + jnp.sqrt(value) * size + jnp.minimum(offset, size**2))


def attempt(
    flattened: Flattened, old: Point, x: jax.Array, predicted: Scalar, noise: Scalar, may_rise: Scalar = -jnp.inf
) -> Trial:
    """Move to `x` if the objective falls by enough of what was `predicted`; or rises by less than `may_rise`.

    Where the two values differ by no more than `noise`, the slopes at both ends give the decrease. That is exact on a
    quadratic, and lets a descent go on long after the values have lost their last digit.
    """
    new = jax.lax.stop_gradient(flattened.point(x))
    move = new.x - old.x
    start_slope, bend = sums(flattened.active_set(old).slope * move, (new.grad - old.grad) * move)
    end_slope = start_slope + bend  # not finite unless all of the new gradient is
    measured = old.value - new.value
    decrease = jnp.where(jnp.abs(measured) <= noise, -(start_slope + end_slope) / 2, measured)
    usable = jnp.isfinite(new.value) & jnp.isfinite(end_slope) & ~_underflows(new.value, old.value)
    decrease = jnp.where(usable, decrease, -jnp.inf)
    accepted = (predicted > 0) & (decrease >= SUFFICIENT * predicted)
    moved = accepted | (-decrease < may_rise)
    # A derivative must not go through a rejected point, where it may be NaN. Without one, this evaluation is dropped.
    point = with_derivative(where(moved, new, old), flattened.point(jnp.where(moved, x, old.x)), jnp.ones(()))
    return Trial(point, accepted, moved, *jax.lax.stop_gradient((decrease, end_slope)))


def fades(value: jax.Array) -> jax.Array:
    """Whether a value is about to underflow. A tail such as exp(-x) is then exactly flat, and passes for a minimum."""
    info = jnp.finfo(value.dtype)
    return jnp.abs(value) < info.tiny / info.eps


def _underflows(new: jax.Array, old: jax.Array) -> jax.Array:
    """Whether a value has faded by degrees, as a tail does and an exact fit does not."""
    return (new > 0) & fades(new) & ~fades(old) & fades(jnp.finfo(old.dtype).eps * old)


def advance(progress: Progress, trial: Trial, gain: jax.Array, eps: float) -> Progress:
    """The progress after a trial, before which a full step promised `gain`."""
    value = trial.point.value
    fell = trial.accepted & (value < progress.least_value - STEP_ULPS * eps * jnp.abs(value))
    record = fell | (gain < RECORD * progress.least_gain)
    return progress._replace(
        fall=progress.fall + jnp.where(trial.accepted, trial.decrease, 0),
        least_value=jnp.where(fell, value, progress.least_value),
        least_gain=jnp.where(record, gain, progress.least_gain),
        idle=jnp.where(record, 0, progress.idle + 1),
    )


def is_last_step(
    newton: NewtonStep, scale: jax.Array, point: Point, active: ActiveSet, progress: Progress, eps: float
) -> jax.Array:
    """Whether the step of `newton` gains no more than the rounding of x, or of the gradient, is worth.

    One large variable can make that much, so the others must be still too, or have stopped gaining. On the way to a
    minimum of 0 at the origin none of this ever holds, and it is enough that the value and the slope have vanished.
    """
    value = jnp.abs(point.value)
    shrink = gradient_shrink(eps)
    depth = jnp.minimum(value, progress.fall)
    at_rounding = newton.gain <= (STEP_ULPS * eps * newton.size) ** 2 + eps**2 * depth
    moves = jnp.abs(newton.step) > shrink * (jnp.abs(point.x) + jnp.sqrt(depth) * scale)
    moving, square = sums(moves.astype(value.dtype), active.slope**2)
    flat = square <= (shrink * jnp.minimum(progress.first_slope, 1)) ** 2
    return (at_rounding & ((moving == 0) | (progress.idle >= LAST_IDLE))) | (flat & (value <= eps**2 * progress.fall))
