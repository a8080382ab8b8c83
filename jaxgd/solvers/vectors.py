"""Arithmetic on the flat real vectors of the default methods, in forms that compile to few kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Scalar, root

FUSED_SUM = 32  # XLA's CPU backend fuses a sum of up to this many terms, and splits a longer one into three kernels
JOINT_SUM = 4096  # up to this many terms, several sums in one pass are as fast and as exact as each by itself


@jax.custom_jvp
def sums(*terms: jax.Array) -> tuple[jax.Array, ...]:
    """The sum of each vector, all in one kernel."""
    if terms[0].size > JOINT_SUM:
        return tuple(map(jnp.sum, terms))
    zeros = (np.zeros((), terms[0].dtype),) * len(terms)
    return tuple(jax.lax.reduce(terms, zeros, lambda a, b: tuple(map(jax.lax.add, a, b, strict=False)), (0,)))


@sums.defjvp
def _sums_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> Any:
    """JAX's own rule for a joint reduction fails where a term is constant."""
    return sums(*primals), tuple(map(jnp.sum, tangents))


def norm(v: jax.Array) -> jax.Array:
    """|v|, with subgradient 0 at 0. Of three scalings, one keeps the squares from overflowing or vanishing."""
    far = 2.0 ** (5 * jnp.finfo(v.dtype).maxexp // 8)
    # The clip of the small one changes nothing. It keeps XLA on a GPU from squaring before it scales.
    small = jnp.clip(v / far, -far, far)
    large = jnp.clip(v * far, -(far**0.6), far**0.6)
    plain, shrunk, grown = sums(v * v, small * small, large * large)
    square = jnp.where(plain > far, shrunk, jnp.where(plain < 1 / far, grown, plain))
    return root(square) * jnp.where(plain > far, far, jnp.where(plain < 1 / far, 1 / far, 1)).astype(v.dtype)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """a @ b in full precision. An accelerator must be asked for that; a CPU that is asked takes a slower kernel."""
    return jnp.matmul(a, b, precision=None if jax.default_backend() == "cpu" else "highest")


def combine(weights: jax.Array, rows: jax.Array) -> jax.Array:
    """weights @ rows."""
    return jnp.sum(weights[:, None] * rows, axis=0) if rows.size <= FUSED_SUM**2 else matmul(weights, rows)


def project(rows: jax.Array, v: jax.Array) -> jax.Array:
    """rows @ v."""
    return jnp.sum(rows * v[None], axis=1) if v.size <= FUSED_SUM else matmul(rows, v)


def ratio(a: Scalar, b: Scalar) -> jax.Array:
    """a / b, and 0 where b is 0. Its derivative is finite there too."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def power_of_two(x: jax.Array) -> jax.Array:
    """The least one above x, or 1 for an x of 0. It has no derivative."""
    return jnp.ldexp(jnp.ones_like(x), jnp.frexp(jax.lax.stop_gradient(x))[1])


def finite(x: jax.Array) -> jax.Array:
    """x, with 0 for each entry that is not finite."""
    return jnp.where(jnp.isfinite(x), x, 0)


def random_signs(seed: Scalar, like: jax.Array) -> jax.Array:
    """Numbers near 1 or -1, from a multiplicative hash. `jax.random` would take longer to compile than their use."""
    bits = jnp.arange(like.size, dtype=jnp.uint32) + jnp.uint32(seed + 1) * jnp.uint32(2654435761)
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(2246822519)
    uniform = (bits >> 8).astype(like.dtype) / 2**24 - 0.5
    return uniform + jnp.where(uniform < 0, -0.75, 0.75)  # unequal sizes, lest the entries of a row cancel exactly
