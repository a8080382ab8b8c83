"""Where each step's batch comes from."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxgd._tree import Node, Scalar, Tree, static
from jaxgd.drivers import sampling

BLOCK_BYTES = 2**18  # of rows gathered at once: enough to hide the cost of a gather, and few enough for the cache
MAX_BLOCK = 256

# feed(i, use) is use(the batch of step t + i). The batch is handed on, and not returned, as its shape may depend on i.
Feed: TypeAlias = Callable[[Scalar, Callable[[Tree], Tree]], Tree]


def key_for(seed: jax.Array, purpose: str, t: Scalar = 0) -> jax.Array:
    """A key of its own for each purpose and step. None of them is one that `jax.random.key(seed)` splits into."""
    stream = 2**32 - 1 - ("batch", "objective", "reporting batch", "reporting").index(purpose)
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), jnp.uint32(stream)), t)


class Source(Node):
    """All the data at every step. The subclasses draw batches."""

    data: Tree  # what reports are made on; None if there is none, or if a Problem holds it

    @property
    def random(self) -> bool:
        return type(self) is not Source

    @property
    def block(self) -> int | None:
        """The most steps that one `feed` serves."""
        return None

    def steps_worth(self, passes: int) -> int:
        """The number of steps that cost as much as `passes` over the reporting data."""
        return passes

    def whole(self, seed: jax.Array) -> Tree:
        return self.data

    def feed(self, seed: jax.Array, t: jax.Array, fetched: Any) -> Feed:
        return lambda i, use: use(self.data)


class Minibatches(Source):
    """Rows of arrays. Batches of one size are gathered a block at a time."""

    rows: Tree  # `data`, or a Problem's rows
    sizes: tuple[tuple[int, int], ...] = static()  # (first step, batch size), in order
    by_epoch: bool = static()
    max_block: int = static()

    @property
    def n(self) -> int:
        return jax.tree.leaves(self.rows)[0].shape[0]

    @property
    def block(self) -> int:
        batch_bytes = self.sizes[0][1] * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.rows)) // self.n
        return min(self.max_block, 1 << max((BLOCK_BYTES // max(batch_bytes, 1)).bit_length() - 1, 0))

    def steps_worth(self, passes: int) -> int:
        passes = min(passes, 10)  # a row costs less in a pass than in a batch, so ten keep the reports under a tenth
        steps = -(-passes * self.n // min(self.n, *(size for _, size in self.sizes)))
        unit = min(MAX_BLOCK, 1 << max(steps.bit_length() - 3, 0))  # mostly whole blocks, whatever their size
        return min(-(-steps // unit) * unit, 2**30)

    def _gather(self, seed: jax.Array, t: jax.Array, steps: int, phase: int) -> Tree:
        first, size = self.sizes[phase]
        if self.by_epoch:
            spans = zip(self.sizes[:phase], self.sizes[1:], strict=False)
            before = sum((end - start) * old for (start, old), (end, _) in spans)
            index = sampling.epochs(seed, t - first, steps, size, self.n, before)
        else:
            index = sampling.uniform(seed, t, steps, size, self.n)
        return jax.tree.map(lambda x: _take(x, index), self.rows)

    def feed(self, seed: jax.Array, t: jax.Array, fetched: Any) -> Feed:
        if len(self.sizes) == 1:
            batches = self._gather(seed, t, self.block, 0)
            return lambda i, use: use(_nth(batches, i))

        def feed(i: Scalar, use: Callable[[Tree], Tree]) -> Tree:
            phases = [lambda k=k: use(_nth(self._gather(seed, t + i, 1, k), 0)) for k in range(len(self.sizes))]
            return jax.lax.switch(sum(jnp.int32(t + i >= first) for first, _ in self.sizes[1:]), phases)

        return feed


class Samples(Source):
    """Fresh samples: `data` is a function key -> batch."""

    def whole(self, seed: jax.Array) -> Tree:
        return self.data(key_for(seed, "reporting batch"))

    def feed(self, seed: jax.Array, t: jax.Array, fetched: Any) -> Feed:
        return lambda i, use: use(self.data(key_for(seed, "batch", t + i)))


class Stream(Source):
    """Batches that the host takes from an iterator. `data` is the first; `fetched` is a stack, and its first step."""

    def feed(self, seed: jax.Array, t: jax.Array, fetched: Any) -> Feed:
        stack, first = fetched
        return lambda i, use: use(_nth(stack, t - first + i))


def _nth(stack: Tree, i: Scalar) -> Tree:
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False), stack
    )


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    """x[index]. On a mesh with Explicit axes the result must say how it is sharded: each batch, as the rows are."""
    take = functools.partial(x.at[index].get, mode="promise_in_bounds", wrap_negative_indices=False)
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return take()
    rows, *rest = sharding.spec
    # Asked for sharded batches at once, XLA would copy all of x to every device.
    batches = take(out_sharding=NamedSharding(sharding.mesh, PartitionSpec(None, None, *rest)))
    if index.shape[1] % (x.shape[0] // sharding.shard_shape(x.shape)[0]):
        return batches
    return jax.sharding.reshard(batches, NamedSharding(sharding.mesh, PartitionSpec(None, rows, *rest)))
