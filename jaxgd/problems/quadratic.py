"""The convex quadratic x'Ax / 2 - b'x."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks
from jaxgd._internals import is_tracer
from jaxgd._tree import Tree, norm
from jaxgd.problems.base import Problem
from jaxgd.problems.linear.arithmetic import full_precision
from jaxgd.prox.base import standard_promotion


def _rounding(eigenvalues: jax.Array) -> jax.Array:
    return 4 * jnp.finfo(eigenvalues.dtype).eps * eigenvalues[-1]


class Quadratic(Problem):
    """f(x) = x'Ax / 2 - b'x, with A symmetric and positive semidefinite."""

    A: jax.Array
    b: jax.Array

    @property
    def x0(self) -> jax.Array:
        return jnp.zeros_like(self.b)

    @property
    def L(self) -> jax.Array:
        """The largest eigenvalue of A, rounded up."""
        return self._spectrum()[1]

    @property
    def mu(self) -> jax.Array:
        """The smallest eigenvalue of A, rounded down."""
        return self._spectrum()[0]

    @property
    def R(self) -> jax.Array:
        """The distance from `x0` to the nearest minimiser, rounded up; inf if there may be none."""
        values, vectors = jnp.linalg.eigh(self.A)
        b = jnp.matmul(self.b, vectors, precision=full_precision())
        rounding = _rounding(values)
        resolved = values > 2 * rounding
        distance = norm(jnp.where(resolved, b, 0) / jnp.where(resolved, values - rounding, 1))
        return jnp.where(norm(jnp.where(resolved, 0, b)) > 2 * rounding * distance, jnp.inf, distance)

    def _spectrum(self) -> tuple[jax.Array, jax.Array]:
        values = jnp.linalg.eigvalsh(self.A)
        return jnp.maximum(values[0] - _rounding(values), 0), values[-1] + _rounding(values)

    def smooth(self, params: jax.Array, batch: Tree = None) -> jax.Array:
        return jnp.sum(params * (jnp.matmul(self.A, params, precision=full_precision()) / 2 - self.b))


@standard_promotion
def quadratic(A: Any, b: Any) -> Quadratic:
    """The problem of minimising x'Ax / 2 - b'x. Only the symmetric part of A counts, and it must be semidefinite.

    >>> float(quadratic([[2, 0], [0, 1]], [2, 0])(jnp.array([1.0, 0.0])))
    -1.0
    """
    A, b = (x if isinstance(x, jax.Array) else np.asarray(x) for x in (A, b))
    _checks.require("A", A, np.isfinite, "a matrix of finite numbers")
    _checks.require("b", b, np.isfinite, "a vector of finite numbers")
    if b.ndim != 1 or not b.size or A.shape != 2 * b.shape:
        raise ValueError(f"A must have shape (d, d) and b shape (d,); got {A.shape} and {b.shape}")
    dtype = jnp.result_type(jnp.result_type(A, b, float), jnp.float32)
    A = A / 2 + A.T / 2
    if not is_tracer(A):
        values = np.linalg.eigvalsh(np.asarray(A, float))
        if values[0] < -1e-5 * abs(values[-1]):
            raise ValueError(f"A must be positive semidefinite, or there is no minimum; got eigenvalue {values[0]:.3g}")
    return Quadratic(jnp.asarray(A, dtype), jnp.asarray(b, dtype))
