"""Lanes that run as one program, and the program that advances them."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.batches.arrays import size_in_bytes
from jaxgd.drivers import loop
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.host import devices
from jaxgd.drivers.job import Job
from jaxgd.drivers.loop import Span
from jaxgd.drivers.rows import ROWS, Row, blank_rows
from jaxgd.drivers.stopping import RUNNING
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.compile import Compiler

ROW_BYTES = 2**22  # of history for each lane in one chunk
SMALL_FIT_BYTES = 2**20  # of a Problem's data, below which its own method gains nothing from thorough compiling

type Places = tuple[np.ndarray, ...]  # of some lanes in the history, along each of its leading axes


class Group(NamedTuple):
    lanes: Any  # a `Packed`; None for lanes that take no more steps
    places: Places
    carry: Carry
    is_running: bool = True  # whether any of its lanes is

    def holding(self, carry: Carry) -> Group:
        return self._replace(carry=carry, is_running=self.lanes is not None and RUNNING in np.array(carry.status))

    def with_status(self, status: np.ndarray) -> Group:
        old = self.carry.status
        status = status.astype(old.dtype)
        return self.holding(self.carry._replace(status=status if self.lanes is None else devices.beside(status, old)))

    def copied(self) -> Group:
        """A group whose carry may be donated, while this one's stays."""
        return self._replace(carry=devices.copied(self.carry)) if self.is_running else self


class Layout(Protocol):
    """How the lanes of a call are dealt into groups. A list of trees has one for each family of lanes."""

    shape: tuple[int, ...]  # of the lanes, in the history
    job: Job  # the one whose checks are furthest apart
    is_sharded: bool

    def split(self, trees: list[Tree], chosen: Any = None) -> Iterator[tuple[Packed, Places, Tree]]:
        """Each group of the `chosen` variants, by default of all, with its part of the trees."""

    def join(self, parts: list[tuple[Places, Tree]]) -> list[Tree]:
        """The inverse of `split`. Of parts that share a lane, the last one counts."""

    def restored(self, carries: list[Carry], position: dict[str, Any]) -> list[Group]:
        """The groups that go on from a checkpoint."""

    def by_family(self, table: Tree) -> list[Tree]:
        """From arrays with the leading axes of the history."""

    def from_result(self, fields: Tree) -> Tree:
        """Arrays of a result, with the leading axes of the history."""

    def labels(self, lane: tuple[int, ...]) -> dict[str, Any]:
        """What tells a callback which lane a row is from."""


def room_for(row: Row) -> int:
    """The rows of history that one chunk may hold."""
    return max(min(ROW_BYTES // size_in_bytes(row), ROWS + 2), 3)


def _chunk(lanes: Any, carry: Carry, span: Span, fetched: Tree, no_rows: Row) -> tuple[Carry, Row]:
    """Each column of `no_rows` has the shape of its entries, after an axis of length 0."""
    row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), no_rows)
    rows = lanes.map(lambda *_: blank_rows(row, room_for(row)), carry.status)
    return loop.advance(lanes, carry, rows, span, fetched)


class CompiledLoop:
    """`loop.advance`, compiled for one group. A call donates the carry that it is given."""

    def __init__(self, compiler: Compiler, group: Group, fetched: Tree, row: Row) -> None:
        """Start to compile. `fetched` holds an iterator's batches, and `row` has the shapes of a row of history."""
        self.lanes: Packed = group.lanes
        self.fetched = fetched
        self.no_rows = jax.tree.map(lambda x: np.empty((0, *x.shape), x.dtype), row)
        job = self.lanes.job.first
        is_alone = group.carry.status.size == 1  # the products of several lanes are of matrices
        is_fit = job.method.optimizer is None and job.objective.problem is not None
        is_thorough = is_alone and not (is_fit and size_in_bytes(self.lanes.arrays) < SMALL_FIT_BYTES)
        arguments = group.carry, Span(*np.zeros(len(Span._fields), np.int32)), fetched, self.no_rows
        self.program = compiler.compile(_chunk, self.lanes, *arguments, donate=True, thorough=is_thorough)

    def __call__(self, carry: Carry, span: Span) -> tuple[Carry, Row]:
        return self.program(self.lanes, carry, Span(*np.array(span, np.int32)), self.fetched, self.no_rows)
