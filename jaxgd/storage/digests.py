"""Digests of arrays and numbers, which are the same in every release and on every machine."""

import hashlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Tree
from jaxgd._user_code import is_array


def _array_digest(x: Any) -> int:
    """32 bits of an array's bytes and their order. A sharded array gives the same ones, without being gathered."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    xp: Any = jnp if isinstance(x, jax.Array) and not x.is_fully_replicated else np
    words = xp.asarray(x)[..., None].view(f"uint{8 * min(x.dtype.itemsize, 4)}").astype(np.uint32)
    while words.ndim:
        places = np.arange(1, words.shape[-1] + 1, dtype=np.uint32)
        words = (words + places * np.uint32(0x9E3779B9)) * np.uint32(0x85EBCA6B)
        words = ((words ^ (words >> 15)) * np.uint32(0xC2B2AE35)).sum(-1, dtype=np.uint32)
    return int(words)


def digest(tree: Tree) -> str:
    """Of the numbers, strings and arrays in `tree`, in order."""
    leaves = [x for x in jax.tree.leaves(tree) if is_array(x) or isinstance(x, int | float | complex | str)]
    text = repr([(x.shape, x.dtype.name, _array_digest(x)) if is_array(x) else x for x in leaves])
    return hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", text).encode()).hexdigest()[:16]
