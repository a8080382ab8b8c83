"""Sums and products that keep their digits, on one device or across several."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

SHORT = 1024  # so few terms can be added one by one: that loses no time, and no digits that matter


def epsilon(x: jax.Array) -> float:
    """The machine epsilon of x's dtype."""
    return float(jnp.finfo(x.dtype).eps)


def everywhere(x: jax.Array) -> NamedSharding | None:
    """The `out_sharding` of a result that all the devices of x hold. Only a mesh with Explicit axes wants one."""
    mesh = jax.typeof(x).sharding.mesh
    return NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None


def replicated(x: jax.Array) -> jax.Array:
    """x, whole on each of its devices."""
    sharding = everywhere(x)
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def pick(x: jax.Array, index: Any) -> jax.Array:
    """x[index], for an index known to be in range."""
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=everywhere(x))


def full_precision() -> str:
    """Accelerators multiply float32 coarsely unless asked. A CPU never does, and asking selects a slower kernel."""
    return "default" if jax.default_backend() == "cpu" else "highest"


def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An `einsum` at full precision, whose sum may run across devices."""
    return jnp.einsum(subscripts, a, b, precision=full_precision(), out_sharding=everywhere(b) or everywhere(a))


def sums(*terms: jax.Array, axis: int | None = None) -> list[jax.Array]:
    """The sum of each of several arrays of one shape.

    Short ones share a single loop. XLA would compile three kernels for each, and kernels are what a first call costs.
    """
    first = terms[0]
    if first.size > SHORT or not jax.typeof(first).sharding.mesh.empty:
        return [jnp.sum(x, axis) for x in terms]
    if len(terms) == 1:  # XLA would split up the loop of a lone sum
        return [jnp.add(*sums(first * 0.25, first * 0.75, axis=axis))]
    zeros = [np.zeros((), x.dtype) for x in terms]
    axes = range(first.ndim) if axis is None else [axis % first.ndim]
    return jax.lax.reduce(list(terms), zeros, lambda xs, ys: list(map(jax.lax.add, xs, ys, strict=False)), tuple(axes))


@jax.custom_jvp
@jax.jit
def exact_sum(x: jax.Array) -> jax.Array:
    """The sum along the last axis, right to its last digit (Rump, Ogita and Oishi, 2008).

    Each term is split into a multiple of a coarse power of 2 and a remainder. The multiples add up without rounding,
    and the remainders are too small for their rounding to show.
    """
    (size,) = sums(jnp.abs(x), axis=-1)
    mantissa = jnp.finfo(x.dtype).nmant
    exponent = _bits(epsilon(x) * size[..., None]) >> mantissa
    unit = jax.lax.bitcast_convert_type((exponent + 2) << mantissa, x.dtype)
    multiples = jnp.round(x / unit) * unit
    coarse, fine = sums(multiples, x - multiples, axis=-1)
    return coarse + fine


@exact_sum.defjvp
def _exact_sum_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return exact_sum(*primals), jnp.sum(*tangents, axis=-1)


def exact_products(a: jax.Array, b: jax.Array) -> list[jax.Array]:
    """Four arrays that add up to a b, none of them rounded (Dekker, 1971)."""
    return [x * y for x in _halves(a) for y in _halves(b)]


def _halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leading half of x's digits, and the rest."""
    dropped = jnp.finfo(x.dtype).nmant // 2 + 1
    leading = jax.lax.bitcast_convert_type(_bits(x) >> dropped << dropped, x.dtype)
    return leading, x - leading


def _bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
