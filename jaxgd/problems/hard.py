"""Two functions that mark the limits of first-order methods. Both know their `solution` and `minimum` exactly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks
from jaxgd._internals import is_tracer
from jaxgd._tree import Scalar, Tree, norm, static
from jaxgd.problems.base import Problem
from jaxgd.schedules import chebyshev_rate, check_curvature


class Solved(Problem):
    """A problem whose solution is known, so its gap is too."""

    @property
    def solution(self) -> jax.Array:
        raise NotImplementedError

    def gap(self, params: jax.Array) -> jax.Array:
        """f(params) - f*, without the cancellation of that subtraction."""
        raise NotImplementedError

    @property
    def minimum(self) -> jax.Array:
        return self.smooth(self.solution)

    @property
    def R(self) -> jax.Array:
        """The distance from `x0` to the solution."""
        return norm(self.x0 - self.solution)

    @property
    def certified(self) -> bool:
        return True

    def evaluate(self, params: Tree) -> tuple[jax.Array, Tree, jax.Array]:
        return *self.value_and_grad(params), self.gap(params)


class Lessard(Solved):
    curvature: Scalar
    width: Scalar

    @property
    def x0(self) -> jax.Array:
        return jnp.asarray(3.3, float)

    @property
    def solution(self) -> jax.Array:
        return jnp.zeros(())

    @property
    def L(self) -> float:
        return 25.0

    @property
    def mu(self) -> jax.Array:
        return jnp.where(self.width > 0, self.curvature, self.L)

    @property
    def keywords(self) -> tuple[str, ...]:
        return ("curvature", "width")

    def with_keywords(self, **values: Any) -> Lessard:
        return lessard(**{"curvature": self.curvature, "width": self.width} | values)

    def smooth(self, params: jax.Array, batch: Tree = None) -> jax.Array:
        x = jnp.asarray(params)
        window = jax.nn.relu(x - 1) ** 2 - jax.nn.relu(x - 1 - self.width) ** 2
        return jnp.sum(self.L * x**2 - (self.L - self.curvature) * window) / 2

    def gap(self, params: jax.Array) -> jax.Array:
        return self.smooth(params)


def _number(name: str, value: Scalar) -> Scalar:
    if np.ndim(value):
        raise ValueError(f"{name} must be one number; got shape {np.shape(value)}. jax.vmap runs several.")
    return value * 1.0


def lessard(curvature: Scalar = 1, width: Scalar = 1) -> Lessard:
    """The function on which heavy ball, tuned as for a quadratic, cycles for ever (Lessard, Recht and Packard, 2016).

        f''(x) = `curvature` for 1 < x < 1 + `width`, and 25 elsewhere;      f(0) = f'(0) = 0

    It is 25-smooth and `curvature`-strongly convex. With the defaults, from x0 = 3.3, `heavy_ball(1 / 9, 4 / 9)` tends
    to the cycle (792, -2208, 2592) / 1225. Of an array, f is the sum over the entries.

    >>> lessard()(jnp.array(2.0)).item()
    38.0
    """
    _checks.require("curvature", curvature, lambda x: (x > 0) & (x <= 25), "a number in (0, 25]")
    _checks.nonnegative("width", width)
    return Lessard(_number("curvature", curvature), _number("width", width))


class WorstCase(Solved):
    dim: int = static()
    L: Scalar
    mu: Scalar

    @property
    def x0(self) -> jax.Array:
        return jnp.zeros(self.dim)

    @property
    def solution(self) -> jax.Array:
        i = jnp.arange(1.0, self.dim + 1)
        return jnp.where(self.mu > 0, chebyshev_rate(self.L, self.mu) ** i, 1 - i / (self.dim + 1))

    def _quadratic_part(self, x: jax.Array) -> jax.Array:
        if jnp.shape(x) != (self.dim,):
            raise ValueError(f"params must have shape ({self.dim},); got {jnp.shape(x)}")
        end = jnp.where(self.mu > 0, 1 - chebyshev_rate(self.L, self.mu), 1)
        chain = x[0] ** 2 + jnp.sum(jnp.diff(x) ** 2) + end * x[-1] ** 2  # x'Kx
        return (self.L - self.mu) / 8 * chain + self.mu / 2 * jnp.sum(x**2)

    def smooth(self, params: jax.Array, batch: Tree = None) -> jax.Array:
        return self._quadratic_part(params) - (self.L - self.mu) / 4 * params[0]

    def gap(self, params: jax.Array) -> jax.Array:
        return self._quadratic_part(params - self.solution)

    def lower_bound(self, t: Any) -> jax.Array:
        """The gap that t gradients must leave, for any method that stays in their span from `x0`.

        mu = 0:   (L / 8) (1 / (t + 1) - 1 / (dim + 1))
        mu > 0:   (mu / 2) R^2 (q^(2t) - q^(2 dim)) / (1 - q^(2 dim))
        """
        _checks.nonnegative("t", t)
        d = self.dim
        t = jnp.ceil(jnp.minimum(jnp.asarray(t), d)).astype(int)
        q = chebyshev_rate(self.L, self.mu)
        tail = jnp.append(jnp.cumsum(q ** (2.0 * jnp.arange(d, 0, -1)))[::-1], 0)  # sum of x*[i]^2 over i > t
        return jnp.where(self.mu > 0, self.mu / 2 * tail[t], self.L / 8 * (d - t) / (t + 1) / (d + 1))


def worst_case(dim: int, L: Scalar = 1.0, mu: Scalar = 0.0) -> WorstCase:
    """Nesterov's worst-case quadratic. From 0, each gradient reaches only one more coordinate of the solution.

        f(x) = ((L - mu) / 8) (x'Kx - 2 x[0]) + (mu / 2) |x|^2,      K = tridiagonal(-1, 2, -1)

    With dim = 2t + 1 and mu = 0, t gradients leave a gap of at least 3 L R^2 / (32 (t + 1)^2): see `lower_bound`. For
    mu > 0 the last diagonal entry of K is 2 - q, with q = (sqrt L - sqrt mu) / (sqrt L + sqrt mu), and the solution is
    q, q^2, ...

    >>> worst_case(3, L=1).solution.tolist()
    [0.75, 0.5, 0.25]
    """
    _checks.positive("L", L)
    _checks.nonnegative("mu", mu)
    L = _number("L", L)
    mu = _number("mu", mu)
    if not is_tracer(mu) and mu > 0:
        check_curvature(L, mu)
    return WorstCase(_checks.count("dim", dim, least=1), L, mu)
