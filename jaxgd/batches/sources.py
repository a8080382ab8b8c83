"""Where each step's batch comes from."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._tree import Node, Scalar, Tree, static, take_rows
from jaxgd.batches import sampling
from jaxgd.batches.arrays import row_count, size_in_bytes
from jaxgd.batches.streams import stack_length

# Steps. An accelerator takes those after the last whole block one at a time, so there a block is shorter.
MAX_BLOCK = {"cpu": 1024, "accelerator": 256}
GATHER_BYTES = 2**18  # of rows that a CPU gathers at once: enough to hide the cost of a gather, and few for the cache
MIN_GATHER = 64  # batches: if fewer fit, each is so large that it may have a gather of its own
ROUND_STEPS = 256  # the default spacing of reports is a multiple of up to so many steps, and so of a block
PASSES_FOR_A_REPORT = 10  # a row costs less in a report than in a batch, so this keeps reports under a tenth

# feed(i, use) is use(data) for the batch of step t + i. It is handed on, as its shape may depend on i.
type Feed = Callable[[Scalar, Callable[[Tree], Tree]], Tree]


def key_for(seed: jax.Array, purpose: str, t: Scalar = 0) -> jax.Array:
    """A key of its own for each purpose and step. None of them is one that `jax.random.key(seed)` splits into."""
    stream = 2**32 - 1 - ("batch", "objective", "reporting batch", "reporting").index(purpose)
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), jnp.uint32(stream)), t)


class Source(Node):
    """All the data at every step. The subclasses draw batches."""

    data: Tree  # None if there is none, or if a Problem holds it

    @property
    def random(self) -> bool:
        return type(self) is not Source

    @property
    def longest_block(self) -> int:
        """The most steps that one `feed` should serve."""
        return MAX_BLOCK["cpu" if jax.default_backend() == "cpu" else "accelerator"]

    def steps_worth(self, passes: int) -> int:
        """The number of steps that cost as much as `passes` over the reporting data."""
        return passes

    def whole(self, seed: jax.Array) -> Tree:
        """The data that stands for all of it in a report."""
        return self.data

    def first_batch(self, seed: jax.Array) -> Tree:
        return self.data

    def feed(self, seed: jax.Array, t: jax.Array, steps: int, fetched: Any) -> Feed:
        """The batches of so many steps from step t."""
        return lambda i, use: use(self.data)


class Minibatches(Source):
    """Rows of arrays."""

    rows: Tree  # `data`, or a Problem's rows
    sizes: tuple[tuple[int, int], ...] = static()  # (first step, batch size), in order
    by_epoch: bool = static()

    @property
    def n(self) -> int:
        return row_count(self.rows)

    @property
    def longest_block(self) -> int:
        batches = self._batches_per_gather()
        return min(batches, super().longest_block) if batches >= MIN_GATHER else super().longest_block

    def steps_worth(self, passes: int) -> int:
        smallest = min(self.n, *(size for _, size in self.sizes))
        steps = _round_up(min(passes, PASSES_FOR_A_REPORT) * self.n, smallest) // smallest
        unit = min(ROUND_STEPS, 1 << max(steps.bit_length() - 3, 0))
        return min(_round_up(steps, unit), 2**30)

    def first_batch(self, seed: jax.Array) -> Tree:
        return self._gather(self._draw(seed, jnp.int32(0), 1, 0)[0])

    def feed(self, seed: jax.Array, t: jax.Array, steps: int, fetched: Any) -> Feed:
        if len(self.sizes) > 1:
            return functools.partial(self._feed_growing, seed, t)
        indices = self._draw(seed, t, steps, 0)
        if steps > self._batches_per_gather():
            return lambda i, use: use(self._gather(_nth(indices, i)))
        batches = self._gather(indices)
        return lambda i, use: use(_nth(batches, i))

    def _feed_growing(self, seed: jax.Array, t: jax.Array, i: Scalar, use: Callable[[Tree], Tree]) -> Tree:
        def in_phase(phase: int) -> Tree:
            return use(self._gather(self._draw(seed, t + i, 1, phase)[0]))

        phase = sum(jnp.int32(t + i >= first) for first, _ in self.sizes[1:])
        return jax.lax.switch(phase, [functools.partial(in_phase, k) for k in range(len(self.sizes))])

    def _batches_per_gather(self) -> int:
        """An accelerator gathers each batch within the kernels that read it."""
        batch_bytes = self.sizes[0][1] * size_in_bytes(self.rows) // self.n
        return GATHER_BYTES // max(batch_bytes, 1) if jax.default_backend() == "cpu" else 0

    def _draw(self, seed: jax.Array, t: jax.Array, steps: int, phase: int) -> jax.Array:
        """The row indices of some steps, of shape (steps, batch size)."""
        first, size = self.sizes[phase]
        if not self.by_epoch:
            return sampling.uniform(seed, t, steps, size, self.n)
        earlier_phases = itertools.pairwise(self.sizes[: phase + 1])
        rows_before = sum((end - start) * old_size for (start, old_size), (end, _) in earlier_phases)
        return sampling.epochs(seed, t - first, steps, size, self.n, rows_before)

    def _gather(self, indices: jax.Array) -> Tree:
        return jax.tree.map(lambda x: take_rows(x, indices), self.rows)


class Samples(Source):
    """Fresh samples: `data` is a function key -> batch."""

    def whole(self, seed: jax.Array) -> Tree:
        return self.data(key_for(seed, "reporting batch"))

    def first_batch(self, seed: jax.Array) -> Tree:
        return self.data(key_for(seed, "batch"))

    def feed(self, seed: jax.Array, t: jax.Array, steps: int, fetched: Any) -> Feed:
        return lambda i, use: use(self.data(key_for(seed, "batch", t + i)))


class Stream(Source):
    """Batches that the host takes from an iterator. `data` is the first; `fetched` is a stack, and its first step."""

    @property
    def longest_block(self) -> int:
        return stack_length(self.data)

    def feed(self, seed: jax.Array, t: jax.Array, steps: int, fetched: Any) -> Feed:
        stack, first = fetched
        return lambda i, use: use(_nth(stack, t - first + i))


def _round_up(number: int, unit: int) -> int:
    return number + -number % unit


def _nth(stack: Tree, i: Scalar) -> Tree:
    nth = functools.partial(jax.lax.dynamic_index_in_dim, index=i, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(nth, stack)
