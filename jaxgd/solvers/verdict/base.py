"""What a verdict is given and what it says; and how it tells a minimum of exactly 0."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, largest
from jaxgd.solvers.flattened import Point
from jaxgd.solvers.spectrum import Spectrum

VANISHED_ULPS = 256  # a residual of so many ulps of its first size is left by a fit to all but the last two digits
VANISHED_X = 10  # in sqrt(eps) of the largest x so far: a quartic's value has vanished at about this distance
HUGE = 0.8  # beyond this power of the largest float, a gradient may have underflowed


class Obstacle(enum.IntEnum):
    """Why a point that the steps cannot improve is no minimum."""

    UNKNOWN = 0
    PLATEAU = 1  # a variable has no effect here, though it has elsewhere
    COLLINEAR = 2  # the precision cannot tell the effect of a variable from that of others


class Verdict(NamedTuple):
    at_minimum: Scalar
    gain: Scalar  # the decrease that the curvature predicts
    size: Scalar  # as in `NewtonStep`
    evaluations: Scalar
    obstacle: Scalar = Obstacle.UNKNOWN.value
    culprit: Scalar = 0  # the variable that the obstacle concerns
    lower: Point | None = None  # a point that is lower by more than rounding; failing that, the same one


class Known(NamedTuple):
    """What a method has already learnt of the point that it reports."""

    point: Point
    scale: jax.Array  # of each variable, from the curvature
    spectrum: Spectrum | None  # None if it has not formed the Hessian


class Past(NamedTuple):
    """What a run has seen, by which to tell a minimum of exactly 0, whose rounding shrinks without end."""

    first_value: Scalar
    largest_x: Scalar

    def height(self, point: Point) -> jax.Array:
        """A decrease that is large for this objective."""
        return jnp.abs(point.value) + jnp.abs(self.first_value)

    def nothing(self, eps: float) -> jax.Array:
        """A value that has vanished beside the first."""
        return (VANISHED_ULPS * eps) ** 2 * jnp.abs(self.first_value)

    def has_vanished(self, point: Point, gain: jax.Array, eps: float) -> jax.Array:
        """Whether the value is nothing beside the first. A poor start makes any value look so, so this is no proof."""
        return (jnp.abs(point.value) <= self.nothing(eps)) & (gain <= self.nothing(eps))

    def is_at_origin(self, point: Point, value_there: jax.Array, eps: float) -> jax.Array:
        """Whether x is all but at an origin where the objective is 0."""
        is_near = largest(point.x) <= VANISHED_X * eps**0.5 * self.largest_x
        return is_near & (jnp.abs(value_there) <= eps * jnp.abs(point.value))
