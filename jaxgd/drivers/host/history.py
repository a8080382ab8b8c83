"""The host's table of recorded rows, for one lane or for all of a sweep's."""

import math
from typing import Any

import jax
import numpy as np

from jaxgd.drivers.data.arrays import size_in_bytes
from jaxgd.drivers.rows import Row, blank, slot

LIMIT = 8 * 2**30  # bytes


def check_size(row: Row, rows: int, lanes: int, every: int) -> None:
    row_bytes = size_in_bytes(row) * lanes
    if row_bytes * rows > LIMIT:
        raise ValueError(
            f"history would take {row_bytes * rows / 2**30:,.1f} GiB ({rows:,} rows of {row_bytes:,} bytes), over the "
            f"limit of {LIMIT // 2**30} GiB: raise record_every (now {every}), lower steps, or record less"
        )


class History:
    """Arrays of shape (*lanes, rows, ...). Row k holds a lane's last check in the steps ((k - 1) every, k every]."""

    def __init__(self, row: Row, lanes: tuple[int, ...], every: int) -> None:
        self.row = row  # its shapes
        self.lanes = lanes
        self.every = every
        self.before: Row | None = None  # rows of an earlier run that do not fit this table's spacing
        self.table = self._blank(0)

    def __len__(self) -> int:
        return self.table["step"].shape[-1]

    def _blank(self, rows: int) -> Row:
        return jax.tree.map(lambda x: np.full((*self.lanes, rows, *x.shape), blank(x.dtype), x.dtype), self.row)

    def copy(self) -> History:
        other = History(self.row, self.lanes, self.every)
        other.table = jax.tree.map(np.copy, self.table)
        return other

    def resize(self, rows: int) -> None:
        if rows == len(self):
            return
        kept: Any = *(slice(None) for _ in self.lanes), slice(min(rows, len(self)))
        resized = self._blank(rows)
        for new, old in zip(jax.tree.leaves(resized), jax.tree.leaves(self.table), strict=True):
            new[kept] = old[kept]
        self.table = resized

    def write(self, rows: Row, lanes: tuple[np.ndarray, ...] | None = None) -> None:
        """Enter the rows that were reached. `lanes` gives, for each leading axis of `rows`, its lanes in the table."""
        rows = jax.tree.map(np.asarray, rows)
        reached = np.nonzero(rows["step"] >= 0)
        slots = slot(rows["step"][reached], self.every)
        if slots.size and (needed := int(slots.max()) + 1) > len(self):
            self.resize(max(needed, math.ceil(1.5 * len(self))))
        places = reached[:-1] if lanes is None else [ids[at] for ids, at in zip(lanes, reached, strict=False)]
        for column, new in zip(jax.tree.leaves(self.table), jax.tree.leaves(rows), strict=True):
            column[*places, slots] = new[reached]  # of rows that share a slot, the last one stays

    def inherit(self, rows: Row) -> None:
        """Start from an earlier run's rows. At this table's spacing they become part of it, as if nothing had ended."""
        rows = jax.tree.map(lambda x: np.asarray(x)[np.asarray(rows["step"]) >= 0], rows)
        if np.any(rows["step"][:-1] % self.every):
            self.before = rows
        else:
            self.write(rows)

    def load(self, table: Row, every: int) -> None:
        """Take a checkpoint's rows. A column that they lack stays blank."""
        self.every = every
        self.table = self._blank(0)
        columns = self._blank(table["step"].shape[-1])
        for name in columns.keys() & table.keys():
            columns[name] = jax.tree.structure(columns[name]).unflatten(jax.tree.leaves(table[name]))
        self.write(columns)

    def widen(self, every: int) -> None:
        """Keep only the rows at multiples of `every`, and each lane's last, if they are closer than that now."""
        if every > self.every:
            old = self.table
            self.every = every
            self.table = self._blank(0)
            self.write(old)

    def final(self, steps: np.ndarray) -> Row:
        """The table up to each lane's `steps`. A single run's has only the rows that it reached."""
        reached = (self.table["step"] >= 0) & (self.table["step"] <= steps[..., None])
        if self.before is not None:
            reached &= self.table["step"] > self.before["step"][-1]
            return jax.tree.map(lambda old, new: np.concatenate([old, new[reached]]), self.before, self.table)
        if not self.lanes:
            return self.table if reached.all() else jax.tree.map(lambda x: x[reached], self.table)
        for column in jax.tree.leaves(self.table):
            column[~reached] = blank(column.dtype)
        return self.table
