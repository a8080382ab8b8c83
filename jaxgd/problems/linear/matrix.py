"""The data matrix X, dense or sparse. Weights have shape (outputs, columns), and margins (outputs, rows)."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Node, Tree, static
from jaxgd.problems.linear.arithmetic import everywhere, full_precision, pick, product

BLOCK_LIMIT = 2**22  # the most entries of a sparse matrix that are ever laid out densely


class Dense(Node):
    """A matrix that stores every entry."""

    values: jax.Array
    sharded: bool = static(default=False)  # whether the rows lie on several devices

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def size(self) -> int:
        """The number of entries stored."""
        return math.prod(self.shape)

    @property
    def rows(self) -> Tree:
        """Arrays with one entry for each row, from which a batch is drawn."""
        return self.values

    def select(self, rows: Tree) -> Self:
        """The matrix of a batch of `rows`."""
        return self.replace(values=rows)

    def subset(self, mask: np.ndarray) -> Any:
        """The rows where `mask` is true, in a form for the user."""
        return pick(self.values, np.flatnonzero(mask))

    def times(self, w: jax.Array) -> jax.Array:
        """w X'."""
        if (sharding := everywhere(self.values)) is not None:  # or the derivative's sum over devices has no place to go
            w = jax.sharding.reshard(w, sharding)
        if self.shape[0] == 1:  # XLA fuses this with its neighbours, and a matrix product with nothing
            return jnp.sum(self.values * w, 1, keepdims=True)
        if len(w) == 1:
            return jnp.matmul(self.values, w[0], precision=full_precision())[None]
        return jnp.einsum("kd,nd->kn", w, self.values, precision=full_precision())

    def transposed(self, r: jax.Array) -> jax.Array:
        """r X."""
        if len(r) == 1:
            return product("n,nd->d", r[0], self.values)[None]
        return product("kn,nd->kd", r, self.values)

    def squares(self, c: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        """sum_i c_i (X_ij - centre_j)^2 for each column j. A `centre` is the mean of the rows under c."""
        deviations = self.values if centre is None else self.values - centre
        return jnp.sum(c[:, None] * deviations**2, 0)

    def row_squares(self) -> jax.Array:
        """|x_i|^2 for each row i."""
        return jnp.sum(self.values**2, 1)

    def has_room_for(self, rows: int) -> bool:
        """Whether a `block` may hold so many rows."""
        return True

    def block(self, rows: jax.Array | None = None, columns: jax.Array | None = None) -> jax.Array:
        """Some distinct rows and some columns as a dense array. None stands for all."""
        values = self.values if rows is None else pick(self.values, rows)
        return values if columns is None else jnp.take(values, columns, 1, mode="clip")


class Sparse(Node):
    """A matrix that stores each row's nonzeros in pieces of equal length, so that XLA can vectorise.

    Zeros pad the last piece of a row. The methods are those of `Dense`.
    """

    values: jax.Array  # (pieces, length)
    columns: jax.Array  # (pieces, length)
    owners: jax.Array  # (pieces,): the row of each piece, in order
    starts: jax.Array | None  # (rows + 1,): the first piece of each row; None in a batch
    flipped: Sparse | None  # the transpose, where there is one: to gather is faster than to scatter
    shape: tuple[int, int] = static()
    longest: int = static()  # no row has more pieces
    sharded = False

    @property
    def size(self) -> int:
        return math.prod(self.values.shape)

    @property
    def rows(self) -> Tree:
        assert self.starts is not None
        return self.starts[:-1], self.starts[1:]

    def select(self, rows: Tree) -> Self:
        first, end = rows
        pieces = first[:, None] + jnp.arange(self.longest, dtype=first.dtype)
        present = (pieces < end[:, None]).ravel()
        pieces = jnp.minimum(pieces.ravel(), len(self.values) - 1)
        return self.replace(
            values=jnp.where(present[:, None], pick(self.values, pieces), 0),
            columns=pick(self.columns, pieces),
            owners=jnp.repeat(jnp.arange(len(first)), self.longest),
            starts=None,
            flipped=None,
            shape=(len(first), self.shape[1]),
        )

    def subset(self, mask: np.ndarray) -> Any:
        from jax.experimental.sparse import BCOO  # here, since it is slow to import

        values = np.asarray(self.values)
        owners = np.broadcast_to(np.asarray(self.owners)[:, None], values.shape)
        kept = mask[owners] & (values != 0)
        new_row = np.cumsum(mask, dtype=np.int32) - 1
        indices = np.stack([new_row[owners[kept]], np.asarray(self.columns)[kept]], 1)
        return BCOO((jnp.asarray(values[kept]), jnp.asarray(indices)), shape=(int(mask.sum()), self.shape[1]))

    def times(self, w: jax.Array) -> jax.Array:
        values, w = self._paired_with(w)
        terms = [values[:, i] * pick(w, self.columns[:, i]) for i in range(values.shape[1])]
        return jnp.atleast_2d(_add_up(self.shape[0], self.owners, sum(terms[1:], terms[0])).T)

    def transposed(self, r: jax.Array) -> jax.Array:
        if self.flipped is not None:
            return self.flipped.times(r)
        values, r = self._paired_with(r)
        return jnp.atleast_2d(_add_up(self.shape[1], self.columns, values * pick(r, self.owners)[:, None]).T)

    def _paired_with(self, factors: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The values and the factors, with the outputs on a last axis; or with no such axis, if there is one output."""
        if len(factors) == 1:
            return self.values, factors[0]
        return self.values[..., None], factors.T

    def squares(self, c: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        flipped = self.flipped and self.flipped.replace(values=self.flipped.values**2)
        about_zero = self.replace(values=self.values**2, flipped=flipped).transposed(c[None])[0]
        return about_zero if centre is None else jnp.maximum(about_zero - jnp.sum(c) * centre**2, 0)

    def row_squares(self) -> jax.Array:
        return _add_up(self.shape[0], self.owners, jnp.sum(self.values**2, 1))

    def has_room_for(self, rows: int) -> bool:
        return rows * self.shape[1] <= BLOCK_LIMIT

    def block(self, rows: jax.Array | None = None, columns: jax.Array | None = None) -> jax.Array:
        count = self.shape[0] if rows is None else len(rows)
        places = self.owners
        if rows is not None:  # the other rows go out of range, and are dropped
            places = jnp.full(self.shape[0], count).at[rows].set(jnp.arange(count))[self.owners]
        zeros = jnp.zeros((count, self.shape[1]), self.values.dtype)
        return Dense(zeros.at[places[:, None], self.columns].add(self.values, mode="drop")).block(None, columns)


def _add_up(size: int, index: jax.Array, terms: jax.Array) -> jax.Array:
    """For each i below `size`, the sum of the terms whose index is i."""
    zeros = jnp.zeros((size, *terms.shape[index.ndim :]), terms.dtype)
    return zeros.at[index].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


type Matrix = Dense | Sparse
