"""The host's table of recorded rows, for one lane or for all of a sweep's."""

import copy
import math
from typing import Any

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.batches.arrays import size_in_bytes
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

    def __init__(self, row: Row, lanes: tuple[int, ...], every: int, means: list[str]) -> None:
        self.row = row  # its shapes
        self.lanes = lanes
        self.every = every
        self.before: Row | None = None  # rows of an earlier run that do not fit this table's spacing
        self.table = self._blank(0)
        self.means = means  # the columns that are means over the steps since the row before
        self.told = np.full(lanes, -1)  # the step of each lane's last row that the callback has had

    def __len__(self) -> int:
        return self.table["step"].shape[-1]

    def _blank(self, rows: int) -> Row:
        return jax.tree.map(lambda x: np.full((*self.lanes, rows, *x.shape), blank(x.dtype), x.dtype), self.row)

    def copy(self) -> History:
        other = copy.copy(self)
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
        has_wider_mean = self.means and np.any(np.diff(rows["step"][-2:]) > self.every)
        if has_wider_mean or np.any(rows["step"][:-1] % self.every):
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
        if self.before is not None:  # the checkpoint has those rows too
            columns["step"] = np.where(columns["step"] < self.before["step"][-1], -1, columns["step"])
        self.write(columns)

    def widen(self, every: int) -> None:
        """Keep only the rows at multiples of `every`, and each lane's last, if they are closer than that now."""
        if every > self.every:
            old = self.table
            self.every = every
            self.table = self._blank(0)
            self.write(old | {name: _merged(old[name], old["step"], every) for name in self.means})

    def row_before(self, t: Any) -> Any:
        """The step of the last row that is due up to step t, or at which an earlier run's rows end."""
        return np.maximum(t - t % self.every, 0 if self.before is None else self.before["step"][-1])

    def has_row(self, lane: tuple[int, ...], t: int) -> bool:
        return slot(t, self.every) < len(self) and self.table["step"][*lane, slot(t, self.every)] == t

    def rows_at(self, t: int) -> Row:
        """Each lane's row in the slot of step t."""
        self.resize(max(len(self), slot(t, self.every) + 1))
        return jax.tree.map(lambda x: x.take(slot(t, self.every), len(self.lanes)), self.table)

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


def _merged(means: Tree, steps: np.ndarray, every: int) -> Tree:
    """`means`, with each row's taken over all the rows that share its slot at a spacing of `every`."""
    reached = np.nonzero(steps > 0)
    covered = np.diff(np.maximum.accumulate(np.maximum(steps, 0), -1), prepend=0)[reached]
    slots = np.ravel_multi_index((*reached[:-1], slot(steps[reached], every)), (*steps.shape[:-1], 2**31 // every + 2))
    _, firsts, which = np.unique(slots, return_index=True, return_inverse=True)

    def merge(column: np.ndarray) -> np.ndarray:
        weights = covered.reshape(-1, *[1] * (column.ndim - steps.ndim)).astype(float)
        merged = column.copy()
        merged[reached] = (np.add.reduceat(weights * column[reached], firsts) / np.add.reduceat(weights, firsts))[which]
        return merged

    return jax.tree.map(merge, means) if covered.size else means
