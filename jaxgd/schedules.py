"""The schedules that optax lacks. Each maps the step count t = 0, 1, ... to a number.

They are pytrees, so a new `scale` compiles nothing.
"""

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jaxgd import _checks
from jaxgd._tree import Scalar

__all__ = ["inverse_sqrt", "inverse_time", "nesterov_momentum", "polynomial_weights"]


def _power_law(scale: Scalar, offset: Scalar, power: Scalar, t: Scalar) -> jax.Array:
    return scale * (jnp.asarray(t, float) + offset) ** power


def inverse_sqrt(scale: Scalar) -> optax.Schedule:
    """scale / sqrt(t + 1), the step for subgradient descent and SGD on a convex function.

    >>> float(inverse_sqrt(1.0)(3))
    0.5
    """
    _checks.nonnegative("scale", scale)
    return Partial(_power_law, scale, 1.0, -0.5)


def inverse_time(scale: Scalar, offset: Scalar = 1.0) -> optax.Schedule:
    """scale / (t + offset). `inverse_time(2 / mu, 2)` is the step for a mu-strongly convex function."""
    _checks.nonnegative("scale", scale)
    _checks.positive("offset", offset)
    return Partial(_power_law, scale, offset, -1.0)


def polynomial_weights(power: Scalar = 1.0) -> optax.Schedule:
    """(t + 1)^power: weights for `averaged` that forget the early iterates."""
    _checks.nonnegative("power", power)
    return Partial(_power_law, 1.0, 1.0, power)


def _nesterov_momentum(t: Scalar) -> jax.Array:
    t = jnp.asarray(t, float)
    return jnp.maximum(t - 1, 0) / (t + 2)


def nesterov_momentum() -> optax.Schedule:
    """max(t - 1, 0) / (t + 2), the closed-form momentum for `nag` on a convex function."""
    return Partial(_nesterov_momentum)
