"""Digests of arrays and numbers, which are the same in every release and on every machine."""

import hashlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Tree
from jaxgd._user_code import is_array

PIECE = 2**16  # numbers that NumPy works on at once: they stay in the cache, and no array is copied whole


def _array_digest(x: Any) -> int:
    """32 bits of an array's bytes and their order. A sharded array gives the same ones, without being gathered."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return int(_hash_in_pieces(words_of(np.asarray(x))) if is_on_host(x) else _hash_in_place(x))


def is_on_host(x: Any) -> bool:
    """Whether NumPy can read an array without a copy that matters."""
    if not isinstance(x, jax.Array):
        return True
    return x.is_fully_replicated and (x.size <= PIECE or all(device.platform == "cpu" for device in x.devices()))


def words_of(x: Any) -> Any:
    """The bytes of each number as integers of up to 32 bits, along one more axis."""
    return x[..., None].view(f"uint{8 * min(x.dtype.itemsize, 4)}")


def _hash_last_axis(words: Any, first: int = 0) -> Any:
    """The hash of an axis is a sum over its places, so that its pieces add up. This piece starts at `first`."""
    places = np.arange(first + 1, first + words.shape[-1] + 1, dtype=np.uint32)
    words = words + places * np.uint32(0x9E3779B9)
    words *= np.uint32(0x85EBCA6B)
    words ^= words >> 15
    words *= np.uint32(0xC2B2AE35)
    return words[..., 0] if words.shape[-1] == 1 else words.sum(-1, dtype=np.uint32)


def _hash_down_to(axes: int, words: Any) -> Any:
    while words.ndim > axes:
        words = _hash_last_axis(words)
    return words


@jax.jit
def _hash_in_place(x: jax.Array) -> jax.Array:
    return _hash_down_to(0, words_of(x).astype(jnp.uint32))


def _hash_in_pieces(words: np.ndarray) -> int:
    if words.size <= PIECE:
        return int(_hash_down_to(0, words))
    if words[0].size > PIECE:
        return int(_hash_last_axis(np.array([_hash_in_pieces(row) for row in words], np.uint32)))
    rows = PIECE // words[0].size
    pieces = (_hash_last_axis(_hash_down_to(1, words[at : at + rows]), at) for at in range(0, len(words), rows))
    return sum(map(int, pieces)) % 2**32


def digest(tree: Tree) -> str:
    """Of the numbers, strings and arrays in `tree`, in order."""
    leaves = [x for x in jax.tree.leaves(tree) if is_array(x) or isinstance(x, int | float | complex | str)]
    text = repr([(x.shape, x.dtype.name, _array_digest(x)) if is_array(x) else x for x in leaves])
    return hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", text).encode()).hexdigest()[:16]
