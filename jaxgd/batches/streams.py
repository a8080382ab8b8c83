"""Batches from a Python iterator, stacked for compiled chunks."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Tree
from jaxgd.batches import arrays

STACK_BYTES = 2**22
MAX_STACK = 256  # batches
FETCH_SECONDS = 0.25  # a slow iterator gives short stacks, so that progress and Ctrl-C stay prompt


class Stack(NamedTuple):
    batches: Tree  # each leaf has a leading axis of fixed length, so that one program serves; its end may be unused
    first: int  # the step of the first batch
    stop: int


class Feeder:
    """Holds the stack that is running and, once `prefetch` is called, the next. It reads no batch past `end`."""

    def __init__(self, batches: Iterable[Tree]) -> None:
        self.batches = _passes(batches)
        self.held = next(self.batches, None)  # taken from the iterator, and not yet in a stack
        if self.held is None or not jax.tree.leaves(self.held):
            raise ValueError("data is an iterator with no batches; if it was used before, make a new one")
        arrays.refuse_sparse("data", self.held, "be stacked")
        self.first = jax.tree.map(lambda x: _leaf(x).copy(), self.held)
        self.stacks: list[Stack] = []
        self.taken = 0
        self.end = 0
        self.failure: BaseException | None = None  # what reading raised

    def begin(self, t: int, end: int, skip: int = 0) -> None:
        """Start at step t, after passing over `skip` batches that an earlier process has used."""
        if skip:
            self.held = next(itertools.islice(self.batches, skip - 1, None), None) if t < end else None
        self.taken = t
        self.end = end

    def at(self, t: int) -> Stack | None:
        """The stack that holds step t; None if the iterator has ended."""
        self.stacks = [stack for stack in self.stacks if stack.stop > t]
        if not self.stacks:
            self.prefetch()
        if self.failure is not None and (isinstance(self.failure, KeyboardInterrupt) or not self.stacks):
            raise self.failure
        return self.stacks[0] if self.stacks else None

    def idle(self) -> Stack:
        """A stack for a chunk that takes no step."""
        return self._stack(_columns(jax.tree.leaves(self.first)), 0)

    def prefetch(self) -> None:
        """Fetch a stack. An exception waits for `at`, so that the steps that can be taken still count."""
        try:
            if self.failure is None and len(self.stacks) < 2 and self.taken < self.end:
                self._fetch()
        except (Exception, KeyboardInterrupt) as failure:
            self.failure = failure

    def _fetch(self) -> None:
        """Stack the next batches. One of another shape, such as a short last one, starts a stack of its own."""
        deadline = time.perf_counter() + FETCH_SECONDS
        leaves = self._next(0)
        if leaves is None:
            return
        columns = _columns(leaves)
        kind = _kind(leaves)
        room = min(len(columns[0]) - self.taken % len(columns[0]), self.end - self.taken)  # it ends where a block does
        count = 0
        try:
            while leaves is not None and _kind(leaves) == kind:
                for column, leaf in zip(columns, leaves, strict=True):
                    column[count] = leaf  # a copy, now: the iterator may reuse its buffer
                self.held = None
                count += 1
                leaves = self._next(count) if count < room and time.perf_counter() < deadline else None
        finally:  # the batches that came before an exception are still trained on
            self.stacks.append(self._stack(columns, count))
            self.taken += count

    def _next(self, offset: int) -> list[Any] | None:
        """The arrays of the next batch, which stays `held`; None at the iterator's end."""
        if self.held is None:
            self.held = next(self.batches, None)
        if self.held is None:
            return None
        leaves, structure = jax.tree.flatten(self.held)
        wanted = jax.tree.structure(self.first)
        if structure != wanted:
            raise ValueError(f"data gave a batch {structure} at step {self.taken + offset}; the first was {wanted}")
        return [_leaf(leaf) for leaf in leaves]

    def _stack(self, columns: list[Any], count: int) -> Stack:
        def stacked(column: Any) -> Any:
            if isinstance(column, list):
                return jnp.stack(column)
            arrays.check_values("data", column)
            return column.astype(jax.dtypes.canonicalize_dtype(column.dtype), copy=False)

        batches = jax.tree.structure(self.first).unflatten(map(stacked, columns))
        return Stack(batches, self.taken, self.taken + count)


def _passes(loader: Iterable[Tree]) -> Iterator[Tree]:
    """A loader's batches, pass after pass, until one is empty. An iterator's second pass is."""
    is_empty = False
    while not is_empty:
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch


def _leaf(leaf: Any) -> Any:
    if type(leaf) is np.ndarray or isinstance(leaf, jax.Array):
        return leaf
    return np.asarray(arrays.as_array("data", leaf))


def _kind(leaves: list[Any]) -> list[Any]:
    return [(leaf.shape, leaf.dtype) for leaf in leaves]


def stack_length(batch: Tree) -> int:
    """How many batches like this one a stack holds: a power of two."""
    most = min(STACK_BYTES // max(arrays.size_in_bytes(batch), 1), MAX_STACK)
    return 1 << max(most.bit_length() - 1, 0)


def _columns(leaves: list[Any]) -> list[Any]:
    """Room for a stack of batches like this one: a NumPy array for each leaf, or a list for one that is no such."""
    length = stack_length(leaves)

    def column(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            on_host = jax.default_backend() == "cpu" and len(leaf.sharding.device_set) == 1
            if not on_host or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return [leaf] * length
        # Integers keep their width until the stack is full, so that one test finds any that are too large.
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype) if leaf.dtype.kind == "f" else leaf.dtype
        return np.zeros((length, *leaf.shape), dtype)

    return [column(leaf) for leaf in leaves]
