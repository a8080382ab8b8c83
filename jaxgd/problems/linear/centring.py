"""Columns that lie far from 0, such as years and Unix times.

Rounding such a column to float32 loses the digits that tell its rows apart, and a product x w loses more. So where a
model has an intercept, an offset m is taken off the column first, in float64, and the intercept makes up for it:

    x w + b - y = (x - m) w + (b + m w - t) - (y - t)

The offset t of the targets serves losses of the residual alone. The user's parameters stay (w, b).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._internals import is_tracer
from jaxgd._tree import Node
from jaxgd.problems.linear import data, sparse
from jaxgd.problems.linear.arithmetic import exact_products, exact_sum
from jaxgd.problems.linear.host import sample_rows
from jaxgd.problems.linear.matrix import Matrix

SAMPLE = 64  # rows are enough to see where a column lies: any offset is valid, and a rough one saves the digits
# A column is far once its middle is so many times its range from 0, by the bytes of a float. Float64 has more to spare.
FAR = {4: 4, 8: 32}


class Origin(Node):
    """What was taken off the data, and the data as it was."""

    features: Any  # m, which is 0 for a column that stayed
    target: Any  # t
    X: Matrix
    y: jax.Array

    def centred(self, w: jax.Array) -> jax.Array:
        """The user's parameters, for the centred data."""
        return _moved(w, self.features, self.target)

    def uncentred(self, w: jax.Array) -> jax.Array:
        """Parameters for the centred data, as the user has them."""
        return _moved(w, -self.features, -self.target)


def _moved(w: jax.Array, m: jax.Array, t: jax.Array) -> jax.Array:
    """(w, b + m w - t). The terms nearly cancel, so they are multiplied and added without rounding."""
    weights = w[:, :-1]
    b = w[:, -1:]
    terms = jnp.concatenate([*exact_products(m.astype(w.dtype), weights), b, jnp.full_like(b, -t)], 1)
    return jnp.concatenate([weights, exact_sum(terms)[:, None]], 1)


def centre(source: Any, targets: Any, X: Matrix, y: jax.Array) -> tuple[Matrix, jax.Array, Origin | None]:
    """X and y less their offsets, and the way back; or X, y and None if nothing is far from 0.

    `source` and `targets` are X and y before rounding. With `targets` None, y stays as it is.
    """
    m = _offsets(source, y.dtype)
    t = np.zeros((), y.dtype) if targets is None else _offsets(targets[:, None], y.dtype).reshape(())
    if not m.any() and not t:
        return X, y, None
    origin = Origin(m, t, X, y)
    if m.any():
        X = centred_matrix(source, m)
    if t:
        y = data.beside(X, "y", targets.astype(float) - t)
    return X, y, origin


def _offsets(source: Any, dtype: np.dtype) -> np.ndarray:
    """The middle of each column that is far from 0, and 0 for the others. Traced data has none."""
    offsets = np.zeros(source.shape[1:], dtype)
    candidates = _full_columns(source) if sparse.is_compressed(source) else slice(None)
    sample = sample_rows(source, SAMPLE, candidates)
    if sample is None:
        return offsets
    low = sample.min(0)
    high = sample.max(0)
    with np.errstate(all="ignore"):  # what is not finite is refused later
        middle = (low + high) / 2
        ranges = np.abs(middle) / (high - low)
        is_constant = ranges > 1 / np.finfo(dtype).eps  # to magnify what is left of it would fit mere rounding
        offsets[candidates] = np.where((ranges > FAR[dtype.itemsize]) & ~is_constant, middle, 0)
    return offsets


def _full_columns(source: Any) -> np.ndarray:
    """Those with an entry in nearly every row. Only they can be far from 0, so centring keeps a matrix sparse."""
    sample = source[:: max(source.shape[0] // SAMPLE, 1)]
    return np.flatnonzero(np.bincount(sample.indices) == sample.shape[0])


def can_centre(source: Any, m: Any) -> bool:
    """Whether `centred_matrix` can. A sparse matrix gains entries, which takes concrete numbers."""
    is_dense = isinstance(source, np.ndarray | jax.Array)
    return is_dense or (sparse.is_compressed(source) and not is_tracer(m))


def centred_matrix(source: Any, m: Any) -> Matrix:
    """A `data.source` less the offsets m, rounded only afterwards."""
    dtype = data.working_dtype(source.dtype)
    if isinstance(source, jax.Array) or is_tracer(m):
        return data.matrix(jnp.asarray(source, dtype) - m)
    m = np.asarray(m, float)
    with np.errstate(all="ignore"):  # what is not finite is refused later
        if sparse.is_compressed(source):
            shift = type(source)(np.ones((source.shape[0], 1))) @ type(source)(m[None])
            return data.matrix(sparse.compressed_rows((source - shift).astype(dtype)))
        return data.matrix(np.subtract(source, m, out=np.empty(source.shape, dtype), dtype=float, casting="unsafe"))
