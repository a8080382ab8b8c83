"""Batches from a Python iterator, stacked for compiled chunks."""

import itertools
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Tree

STACK_BYTES = 2**22
MAX_STACK = 256
FETCH_SECONDS = 0.25  # a slow iterator gives short stacks, so that progress and Ctrl-C stay prompt


class Stack(NamedTuple):
    batches: Tree  # each leaf has a leading axis of fixed length, so that one program serves; its end may be unused
    first: int  # the step of the first batch
    stop: int


class Feeder:
    """Holds the stack that is running and, once `prefetch` is called, the next. It reads no batch past `end`."""

    def __init__(self, batches: Iterable[Tree]) -> None:
        self.batches = iter(batches)
        self.held = next(self.batches, None)  # taken from the iterator, and not yet in a stack
        if self.held is None or not jax.tree.leaves(self.held):
            raise ValueError("data is an iterator with no batches; if it was used before, make a new one")
        self.first = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.array(x), self.held)
        self.stacks: list[Stack] = []
        self.taken = self.end = 0
        self.failure: BaseException | None = None  # what reading raised

    def begin(self, t: int, end: int, skip: int = 0) -> None:
        """Start at step t, after passing over `skip` batches that an earlier process has used."""
        if skip:
            self.held = next(itertools.islice(self.batches, skip - 1, None), None) if t < end else None
        self.taken, self.end = t, end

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
        batch = jax.tree.leaves(self.first)
        return self._close([self._column(x, self._length(batch)) for x in batch], 0)

    def prefetch(self) -> None:
        """Fetch a stack. An exception waits for `at`, so that the steps that can be taken still count."""
        try:
            if self.failure is None:
                self._fetch()
        except (Exception, KeyboardInterrupt) as failure:
            self.failure = failure

    def _fetch(self) -> None:
        """Stack the next batches. One of another shape, such as a short last one, starts a stack of its own."""
        if len(self.stacks) > 1 or self.taken >= self.end:
            return
        structure, deadline = jax.tree.structure(self.first), time.perf_counter() + FETCH_SECONDS
        columns: list[Any] = []
        count, length, kinds = 0, 1, None
        while count < min(length, self.end - self.taken) and (count == 0 or time.perf_counter() < deadline):
            batch, self.held = next(self.batches, None) if self.held is None else self.held, None
            if batch is None:
                break
            leaves, found = jax.tree.flatten(batch)
            if found != structure:
                raise ValueError(f"data gave a batch {found} at step {self.taken + count}; the first was {structure}")
            leaves = [x if isinstance(x, np.ndarray | jax.Array) else np.asarray(x) for x in leaves]
            kind = [(x.shape, x.dtype) for x in leaves]
            if kinds is None:
                kinds, length = kind, self._length(leaves)
                columns = [self._column(x, length) for x in leaves]
            elif kind != kinds:
                self.held = batch
                break
            for column, x in zip(columns, leaves, strict=True):
                column[count] = x  # a copy, now: the iterator may reuse its buffer
            count += 1
        if count:
            self.stacks.append(self._close(columns, count))
            self.taken += count

    @staticmethod
    def _length(leaves: list[Any]) -> int:
        return max(min(STACK_BYTES // max(sum(x.nbytes for x in leaves), 1), MAX_STACK), 1)

    @staticmethod
    def _column(x: Any, length: int) -> Any:
        on_host = isinstance(x, np.ndarray) or [d.platform for d in x.sharding.device_set] == ["cpu"]
        return np.zeros((length, *x.shape), jax.dtypes.canonicalize_dtype(x.dtype)) if on_host else [x] * length

    def _close(self, columns: list[Any], count: int) -> Stack:
        leaves = [jnp.stack(column) if isinstance(column, list) else column for column in columns]
        return Stack(jax.tree.structure(self.first).unflatten(leaves), self.taken, self.taken + count)
