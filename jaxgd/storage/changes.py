"""A few figures of an array, from which a later reader can tell how it has changed.

Two sums of its words, a plain one and one weighted by place, locate a single changed entry and give back its old
value, as the syndromes of an error-correcting code do.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.storage.digests import PIECE, digest, is_on_host, words_of

type Summary = dict[str, Any]


class Change(NamedTuple):
    """Of one entry."""

    place: tuple[int, ...]
    old: Any
    new: Any


def summary(x: Any) -> Summary:
    """What JSON can hold of an array of numbers."""
    figures = {"shape": list(x.shape), "dtype": x.dtype.name, "digest": digest(x)}
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return figures
    plain = weighted = np.zeros(words_of(np.zeros(1, x.dtype)).shape[-1], np.uint64)
    total = 0.0
    for places, piece in _pieces(x):
        words = words_of(piece).astype(np.uint64)
        plain = plain + words.sum(0)
        weighted = weighted + places @ words
        with np.errstate(all="ignore"):
            total += float(piece.real.astype(float).sum())
    return figures | {"sums": [plain.tolist(), weighted.tolist()], "mean": f"{total / max(x.size, 1):.7g}"}


def _pieces(x: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The entries, a few at a time, with their places in the flattened array. No shard is copied whole."""
    shards = {(0,) * x.ndim: x}
    if isinstance(x, jax.Array):
        shards = {tuple(span.start or 0 for span in shard.index): shard.data for shard in x.addressable_shards}
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    for corner, shard in shards.items():
        shard = np.asarray(shard) if is_on_host(shard) else shard
        for tile in _tiles(shard.shape):
            indices = [first + np.arange(span.start, span.stop) for first, span in zip(corner, tile, strict=True)]
            places = sum(index * stride for index, stride in zip(np.ix_(*indices), strides, strict=True))
            yield np.ravel(places).astype(np.uint64), np.ravel(np.asarray(shard[tile]))


def _tiles(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Slices of at most `PIECE` entries that cover an array."""
    along_axes = []
    for axis, length in enumerate(shape):
        step = max(PIECE // max(math.prod(shape[axis + 1 :]), 1), 1)
        along_axes.append([slice(first, min(first + step, length)) for first in range(0, length, step)])
    return itertools.product(*along_axes)


def one_change(old: Summary, new: Summary, x: Any) -> Change | None:
    """How the array x, whose summary is `new`, differs from the one of `old`; None unless it is in one entry."""
    if "sums" not in old or "sums" not in new or (old["shape"], old["dtype"]) != (new["shape"], new["dtype"]):
        return None
    rise, weighted_rise = (np.array(new["sums"], np.uint64) - np.array(old["sums"], np.uint64)).astype(np.int64)
    word = np.argmax(rise != 0)
    if rise[word] == 0 or not 0 <= (place := weighted_rise[word] // rise[word]) < x.size:
        return None
    now = np.asarray(x)
    before = np.array(now, order="C")
    words = words_of(before.reshape(-1))
    words[place] = (words[place] - rise).astype(words.dtype)
    index = tuple(map(int, np.unravel_index(place, x.shape)))
    return Change(index, before[index], now[index]) if digest(before) == old["digest"] else None


def describe(old: Summary, new: Summary, x: Any) -> str:
    """In words, how an array has changed. It follows the array's name."""
    if change := one_change(old, new, x):
        return f"had {change.old!s} at {list(change.place)}, and has {change.new!s}"
    if (old["shape"], old["dtype"]) != (new["shape"], new["dtype"]):
        return f"was {old['dtype']}{old['shape']}, and is {new['dtype']}{new['shape']}"
    if "mean" in old and "mean" in new and old["mean"] != new["mean"] and jnp.issubdtype(x.dtype, jnp.number):
        return f"had a mean of {old['mean']}, and has one of {new['mean']}"
    return "has other entries, or another order of them"
