"""The schedules that optax lacks. Each maps the step count t = 0, 1, ... to a number.

They are pytrees, so a new `scale` compiles nothing.
"""

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jaxgd import _checks
from jaxgd._tree import Scalar

__all__ = ["chebyshev", "inverse_sqrt", "inverse_time", "nesterov_momentum", "polynomial_weights", "silver"]

SILVER_RATIO = 1 + 2**0.5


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


def check_curvature(L: Scalar, mu: Scalar) -> None:
    """Refuse anything but 0 < mu <= L."""
    _checks.positive("L", L)
    _checks.positive("mu", mu)
    if not _checks.is_tracer(L):
        _checks.require("mu", mu, lambda x: x <= float(L), f"at most L = {L}")


def chebyshev_rate(L: Scalar, mu: Scalar) -> Scalar:
    """q = (sqrt kappa - 1) / (sqrt kappa + 1), where kappa = L / mu."""
    return (L**0.5 - mu**0.5) / (L**0.5 + mu**0.5)


def _chebyshev_momentum(q: Scalar, t: Scalar) -> jax.Array:
    t = jnp.asarray(t, float)
    return jnp.where(t == 0, 0, (q**2 + q ** (2 * t)) / (1 + q ** (2 * t + 2)))


def _chebyshev_step(eta: Scalar, q: Scalar, t: Scalar) -> jax.Array:
    return eta * (1 + _chebyshev_momentum(q, t))


def chebyshev(L: Scalar, mu: Scalar) -> tuple[optax.Schedule, optax.Schedule]:
    """The step and the momentum that make `heavy_ball` the Chebyshev iteration, for a quadratic with spectrum [mu, L].

        beta_0 = 0,   beta_t = (q^2 + q^(2t)) / (1 + q^(2t+2)),   eta_t = 2 (1 + beta_t) / (L + mu)

    where q = (sqrt L - sqrt mu) / (sqrt L + sqrt mu). Use it as `heavy_ball(*chebyshev(L, mu))`.

    >>> learning_rate, momentum = chebyshev(L=25.0, mu=1.0)
    >>> print(f"{learning_rate(100):.4f} {momentum(100):.4f}")  # Polyak's 1/9 and 4/9
    0.1111 0.4444
    """
    check_curvature(L, mu)
    q = chebyshev_rate(L, mu)
    return Partial(_chebyshev_step, 2 / (L + mu), q), Partial(_chebyshev_momentum, q)


def _ruler(t: Scalar) -> jax.Array:
    """nu(t + 1), the exponent of 2 in t + 1: the number of ones that end t in binary."""
    t = jnp.asarray(t).astype(jnp.uint32)
    return jax.lax.population_count(t & ~(t + 1)).astype(int)


def _silver(L: Scalar, t: Scalar) -> jax.Array:
    return (1 + SILVER_RATIO ** (_ruler(t) - 1.0)) / L


def _by_ruler(steps: tuple[Scalar, ...], t: Scalar) -> jax.Array:
    return jnp.asarray(steps)[jnp.minimum(_ruler(t), len(steps) - 1)]


def silver(L: Scalar, mu: Scalar = None, period: int | None = None) -> optax.Schedule:
    """Silver steps for `gd` (Altschuler and Parrilo, 2023): mostly short, and now and then far beyond 2 / L.

        L eta_t = 1 + (1 + sqrt 2)^(nu(t+1) - 1),      nu(i) = the exponent of 2 in i

    Stop after 2^k - 1 steps: the value may rise in between. For a mu-strongly convex function give `mu` and a
    `period`, a power of 2. The steps then repeat, and each whole period brings x closer to the minimiser.

    >>> [round(float(silver(L=1.0)(t)), 2) for t in range(8)]
    [1.41, 2.0, 1.41, 3.41, 1.41, 2.0, 1.41, 6.83]
    """
    if mu is None and period is None:
        _checks.positive("L", L)
        return Partial(_silver, L)
    check_curvature(L, mu)
    period = _checks.count("period", period, least=1)
    if period.bit_count() != 1:
        raise ValueError(f"period must be a power of 2; got {period}")

    def psi(u: Scalar) -> Scalar:
        return (1 + u * L / mu) / (1 + u) / L

    z, steps = mu / L, []
    for _ in range(period.bit_length() - 1):
        c = 1 - z + (1 + (1 - z) ** 2) ** 0.5
        steps.append(psi(z / c))
        z = c * z
    return Partial(_by_ruler, (*steps, psi(z)))
