"""The host's table of recorded rows, for one lane or for all of a sweep's."""

import math
from typing import Any

import jax
import numpy as np

from jaxgd.drivers.job import Row
from jaxgd.drivers.loop import blank, row_bytes, slot

LIMIT = 8 * 2**30  # bytes


def check_size(row: Row, rows: int, lanes: int, every: int) -> None:
    size = row_bytes(row) * rows * lanes
    if size > LIMIT:
        raise ValueError(
            f"history would take {size / 2**30:,.1f} GiB ({rows:,} rows of {row_bytes(row) * lanes:,} bytes), over the "
            f"limit of {LIMIT // 2**30} GiB: raise record_every (now {every}), lower steps, or record less"
        )


class History:
    """Arrays of shape (*lanes, rows, ...). Row k holds a lane's last check in the steps ((k - 1) every, k every]."""

    def __init__(self, row: Row, lanes: tuple[int, ...], every: int) -> None:
        self.lanes, self.every = lanes, every
        self.before: Row | None = None  # rows of an earlier run that do not fit this table's spacing
        self.table = jax.tree.map(lambda x: np.empty((*lanes, 0, *x.shape), x.dtype), row)

    def __len__(self) -> int:
        return self.table["step"].shape[-1]

    def _rows(self, index: Any) -> tuple[Any, ...]:
        return *(slice(None) for _ in self.lanes), index

    def resize(self, rows: int) -> None:
        def resized(x: np.ndarray) -> np.ndarray:
            new = np.full((*self.lanes, rows, *x.shape[len(self.lanes) + 1 :]), blank(x.dtype), x.dtype)
            new[self._rows(slice(len(self)))] = x[self._rows(slice(rows))]
            return new

        if rows != len(self):
            self.table = jax.tree.map(resized, self.table)

    def write(self, rows: Row, lanes: tuple[np.ndarray, ...] = ()) -> None:
        """Enter the rows that were reached. `lanes` gives, for each leading axis of `rows`, its lanes in the table."""
        rows = jax.tree.map(np.asarray, rows)
        source = np.nonzero(rows["step"] >= 0)
        slots = slot(rows["step"][source], self.every)
        if not self.lanes and not len(self) and slots.tolist() == list(range(slots.size)):  # a short run's one chunk
            self.table = jax.tree.map(lambda x: x[source], rows)
            return
        if slots.size and (top := int(slots.max())) >= len(self):
            self.resize(max(top + 1, math.ceil(1.5 * len(self))))
        target = *(ids[i] for ids, i in zip(lanes, source, strict=False)), slots
        for column, new in zip(jax.tree.leaves(self.table), jax.tree.leaves(rows), strict=True):
            column[target] = new[source]  # of rows that share a slot, the last one stays

    def inherit(self, rows: Row) -> None:
        """Start from an earlier run's rows. At this table's spacing they become part of it, as if nothing had ended."""
        rows = jax.tree.map(lambda x: np.asarray(x)[np.asarray(rows["step"]) >= 0], rows)
        if np.any(rows["step"][:-1] % self.every):
            self.before = rows
        else:
            self.write(rows)

    def respace(self, every: int) -> None:
        """Keep the rows at multiples of `every`, and each lane's last."""
        if every != self.every:
            old, self.every = self.table, every
            self.table = jax.tree.map(lambda x: x[self._rows(slice(0))], old)
            self.write(old, tuple(np.arange(n) for n in self.lanes))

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
