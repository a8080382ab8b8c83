"""Row indices as a pure function of the seed and the step.

Nothing is carried from step to step, so any step's batch can be drawn anywhere: in a block, a chunk or a resumed run.
The bits come from an integer hash (the finaliser of MurmurHash3), since `jax.random` costs more than a small step.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Scalar

U32 = np.uint32
ROUNDS = 8


def _hash(*words: Scalar) -> jax.Array:
    h: Scalar = U32(0x9E3779B9)
    for word in words:
        h = (h ^ jnp.asarray(word, U32)) + U32(0x7F4A7C15)
        h = (h ^ (h >> 16)) * U32(0x85EBCA6B)
        h = (h ^ (h >> 13)) * U32(0xC2B2AE35)
        h = h ^ (h >> 16)
    return h


def uniform(seed: jax.Array, t: jax.Array, steps: int, size: int, n: int) -> jax.Array:
    """Batches t .. t + steps - 1, each of `size` independent rows out of n."""
    bits = _hash(seed, t + jnp.arange(steps, dtype=t.dtype)[:, None], jnp.arange(size)[None])
    fair = bits <= U32(2**32 - 1 - 2**32 % n)  # above this, the remainder would favour the first rows
    return (jnp.where(fair, bits, _hash(bits)) % U32(n)).astype(jnp.int32)


def epochs(seed: jax.Array, t: jax.Array, steps: int, size: int, n: int, before: int = 0) -> jax.Array:
    """Batches t .. t + steps - 1 of an endless line of shuffled passes over n rows, which starts `before` rows in."""
    epoch, row = _divmod_product(t.astype(U32), size, n)
    row = row + U32(before % n) + jnp.arange(steps * size, dtype=U32).reshape(steps, size)
    return _shuffle(_hash(seed, epoch + U32(before // n % 2**32) + row // U32(n)), row % U32(n), n)


def _divmod_product(t: jax.Array, size: int, n: int) -> tuple[jax.Array, jax.Array]:
    """divmod(t * size, n) by long multiplication, because t * size may not fit in 32 bits."""
    bits = max(32 - n.bit_length() - 1, 1)  # of `size`, that one pass can take without overflow
    quotient = remainder = jnp.zeros_like(t)
    for shift in reversed(range(0, size.bit_length(), bits)):
        digit = U32((size >> shift) % 2**bits)
        carry, remainder = jnp.divmod((remainder << bits) + t % U32(n) * digit, U32(n))
        quotient = (quotient << bits) + t // U32(n) * digit + carry
    return quotient, remainder


def _shuffle(key: jax.Array, index: jax.Array, n: int) -> jax.Array:
    """Where the permutation named by `key` takes `index`.

    A Feistel network permutes a table a little larger than n; an index that lands outside goes round again.
    """
    height = max(math.isqrt(n), 4)
    width = max(-(-n // height), 4)

    def permute(index: jax.Array) -> jax.Array:
        def mix(r: jax.Array, cell: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            row, column = cell
            row = (row + _hash(key + (r.astype(U32) << 20) + column) % U32(height)) % U32(height)
            return row, (column + _hash(~key + (r.astype(U32) << 20) + row) % U32(width)) % U32(width)

        row, column = jax.lax.fori_loop(0, ROUNDS // 2, mix, jnp.divmod(index, U32(width)))
        return row * U32(width) + column

    def again(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index = jnp.where(carry[1], permute(carry[0]), carry[0])
        return index, index >= n

    start = jnp.broadcast_to(index, key.shape), jnp.ones(key.shape, bool)
    return jax.lax.while_loop(lambda carry: carry[1].any(), again, start)[0].astype(jnp.int32)
