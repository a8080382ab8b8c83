"""Rows of history: when they are due, and where they go in a table."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar

Row = dict[str, Any]

ROWS = 128  # a default history has up to this many intervals
CURVE_ROWS = 32  # a history with so many rows is a curve by itself
LEAST_ROWS = 8  # the intervals, at least, of a default history that has means over the batches


def spacing_at(t: Scalar, first: Scalar) -> Scalar:
    """The steps between checks on the way to step t: `first`, doubled whenever there would be over `ROWS` of them."""
    if isinstance(t, int):
        return first << (max(t - 1, 0) // first // ROWS).bit_length()
    full_histories = _quotient(_quotient(jnp.maximum(t - 1, 0), first), ROWS)
    bit_length = 32 - jax.lax.clz(full_histories)
    return first << bit_length


def spacing_of_means(spacing: int, steps: int) -> int:
    """The first rows' `spacing`, or a power of two that gives `LEAST_ROWS` of them. So longer runs share those rows."""
    return min(spacing, 1 << max((steps // LEAST_ROWS).bit_length() - 1, 0))


def slot(t: Scalar, every: Scalar) -> Scalar:
    """The row of history for a check at step t. The check at a multiple of `every` is the last to write its row."""
    return _quotient(t - 1 + every, every) if isinstance(t, jax.Array) else -(-t // every)


def remainder(t: jax.Array, every: Scalar) -> jax.Array:
    """t % every for a t >= 0, without the several kernels that JAX spends on the signs."""
    return jax.lax.rem(t, jnp.asarray(every, t.dtype))


def _quotient(t: jax.Array, every: Scalar) -> jax.Array:
    """t // every for a t in [0, 2^32), which may have wrapped around."""
    return jax.lax.div(t.astype(jnp.uint32), jnp.asarray(every, jnp.uint32)).astype(jnp.int32)


def join_columns(row: Row, more: Any, who: str) -> Row:
    if not isinstance(more, dict) or more.keys() & row.keys():
        got = list(more) if isinstance(more, dict) else type(more).__name__
        raise ValueError(f"{who} a dict, with keys other than {list(row)}; got {got}")
    return row | jax.tree.map(jnp.asarray, more)


def blank(dtype: Any) -> Scalar:
    """What a row that was never reached holds."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.nan
    return -1 if jnp.issubdtype(dtype, jnp.signedinteger) else 0


def blank_rows(row: Row, count: int) -> Row:
    """`count` empty rows like `row`."""
    return jax.tree.map(lambda x: jnp.full((count, *x.shape), blank(x.dtype), x.dtype), row)


def write_row(rows: Row, row: Row, index: Scalar) -> Row:
    """`rows` with `row` at this index, unless its step is -1."""

    def write(column: jax.Array, entry: jax.Array) -> jax.Array:
        old = jax.lax.dynamic_index_in_dim(column, index, keepdims=False, allow_negative_indices=False)
        new = jnp.where(row["step"] >= 0, entry, old)
        return jax.lax.dynamic_update_index_in_dim(column, new, index, 0, allow_negative_indices=False)

    return jax.tree.map(write, rows, row)
