"""A few figures of an array, from which a later reader can tell how it has changed.

Two sums of its words, a plain one and one weighted by place, locate a single changed entry and give back its old
value, as the syndromes of an error-correcting code do.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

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
    if not is_on_host(x):
        return figures
    x = np.asarray(x)
    plain = weighted = np.zeros(words_of(x).shape[-1], np.uint64)
    total = 0.0
    for first, piece in _pieces(x):
        words = words_of(piece).astype(np.uint64)
        plain = plain + words.sum(0)
        weighted = weighted + np.arange(first, first + len(piece), dtype=np.uint64) @ words
        with np.errstate(all="ignore"):
            total += float(piece.real.astype(float).sum())
    return figures | {"sums": [plain.tolist(), weighted.tolist()], "mean": f"{total / max(x.size, 1):.7g}"}


def _pieces(x: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    flat = x.reshape(-1) if x.flags.c_contiguous else x.flat
    return ((first, flat[first : first + PIECE]) for first in range(0, x.size, PIECE))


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
