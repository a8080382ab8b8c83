"""The schedules that optax lacks. Each maps the step count t = 0, 1, ... to a number.

They are pytrees, so a new `scale` compiles nothing.
"""

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jaxgd import _checks
from jaxgd._internals import is_tracer
from jaxgd._tree import Scalar

__all__ = ["chebyshev", "inverse_sqrt", "inverse_time", "nesterov_momentum", "polynomial_weights", "silver"]

SILVER_RATIO = 1 + 2**0.5


def _floats(*numbers: Scalar) -> list[Scalar]:
    """The numbers in one floating dtype, so that they mix under strict promotion. A Python float mixes with any."""
    return [number if type(number) is float else jnp.asarray(number, float) for number in numbers]


def _power_law(scale: Scalar, offset: Scalar, power: Scalar, t: Scalar) -> jax.Array:
    scale, offset, power, t = _floats(scale, offset, power, t)
    return scale * (t + offset) ** power


def inverse_sqrt(scale: Scalar) -> optax.Schedule:
    """The step for subgradient descent and SGD on a convex function: scale / sqrt(t + 1).

    >>> float(inverse_sqrt(1.0)(3))
    0.5
    """
    _checks.nonnegative("scale", scale)
    return Partial(_power_law, scale, 1.0, -0.5)


def inverse_time(scale: Scalar, offset: Scalar = 1.0) -> optax.Schedule:
    """The step for SGD on a strongly convex function: scale / (t + offset). `theory.sgd` takes 2 / (mu (t + 2)).

    >>> float(inverse_time(1.0, offset=2)(2))
    0.25
    """
    _checks.nonnegative("scale", scale)
    _checks.positive("offset", offset)
    return Partial(_power_law, scale, offset, -1.0)


def polynomial_weights(power: Scalar = 1.0) -> optax.Schedule:
    """Weights for `averaged` that forget the early iterates: (t + 1)^power.

    >>> float(polynomial_weights(2)(3))
    16.0
    """
    _checks.nonnegative("power", power)
    return Partial(_power_law, 1.0, 1.0, power)


def _nesterov_momentum(t: Scalar) -> jax.Array:
    t = jnp.asarray(t, float)
    return jnp.maximum(t - 1, 0) / (t + 2)


def nesterov_momentum() -> optax.Schedule:
    """A momentum for `nag` on a convex function, in closed form: max(t - 1, 0) / (t + 2).

    >>> float(nesterov_momentum()(2))
    0.25
    """
    return Partial(_nesterov_momentum)


def check_curvature(L: Scalar, mu: Scalar) -> None:
    """Refuse anything but 0 < mu <= L."""
    _checks.positive("L", L)
    _checks.positive("mu", mu)
    if not is_tracer(L):
        _checks.require("mu", mu, lambda x: x <= float(L), f"at most L = {L}")


def chebyshev_rate(L: Scalar, mu: Scalar) -> Scalar:
    """q = (sqrt kappa - 1) / (sqrt kappa + 1), where kappa = L / mu."""
    return (L**0.5 - mu**0.5) / (L**0.5 + mu**0.5)


def _chebyshev_momentum(q: Scalar, t: Scalar) -> jax.Array:
    q, t = _floats(q, t)
    return jnp.where(t == 0, 0, (q**2 + q ** (2 * t)) / (1 + q ** (2 * t + 2)))


def _chebyshev_step(eta: Scalar, q: Scalar, t: Scalar) -> jax.Array:
    eta, q = _floats(eta, q)
    return eta * (1 + _chebyshev_momentum(q, t))


def chebyshev(L: Scalar, mu: Scalar) -> tuple[optax.Schedule, optax.Schedule]:
    """The best steps and momenta for `heavy_ball` on a quadratic with spectrum [mu, L]: the Chebyshev iteration.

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
    L, nu = _floats(L, _ruler(t))
    return (1 + SILVER_RATIO ** (nu - 1)) / L


def _by_ruler(steps: tuple[Scalar, ...], t: Scalar) -> jax.Array:
    return jnp.asarray(steps, float)[jnp.minimum(_ruler(t), len(steps) - 1)]


def _silver_period(L: Scalar, mu: Scalar, period: int) -> tuple[Scalar, ...]:
    """The strongly convex steps for nu = 0, 1, ..., log2(period). Each doubling of the period adds one."""

    def psi(u: Scalar) -> Scalar:
        return (1 + u * L / mu) / (1 + u) / L

    z = mu / L
    steps = []
    for _ in range(period.bit_length() - 1):
        c = 1 - z + (1 + (1 - z) ** 2) ** 0.5
        steps.append(psi(z / c))
        z = c * z
    return (*steps, psi(z))


def silver(L: Scalar, mu: Scalar = None, period: int | None = None) -> optax.Schedule:
    """Steps that speed up `gd` with no momentum (Altschuler and Parrilo, 2023): mostly short, now and then very long.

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
    return Partial(_by_ruler, _silver_period(L, mu, period))
