"""Running programs on cores, devices and processes."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxgd._tree import Tree


def workers() -> int:
    """How many programs can usefully run at once."""
    if jax.default_backend() != "cpu":
        return jax.local_device_count()
    return max(os.process_cpu_count() or 1, jax.local_device_count())


def is_sharded(tree: Tree) -> bool:
    """Whether any array lies on more than one device, or a mesh is in force so that every result will."""
    if jax.device_count() == 1:
        return False
    spread = (isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 for x in jax.tree.leaves(tree))
    return any(spread) or not jax.sharding.get_abstract_mesh().empty


def agreed[T: (bool, int)](value: T, shared: bool) -> T:
    """The first process's `value`, for a decision from the clock that all processes of a `shared` run must follow."""
    if not shared or jax.process_count() == 1:
        return value
    from jax.experimental import multihost_utils

    return type(value)(multihost_utils.broadcast_one_to_all(np.int32(min(value, 2**31 - 1))))


def place(tree: Tree, device: Any) -> Tree:
    """`tree` with its JAX arrays on `device`, if there is one."""
    if device is None:
        return tree
    return jax.tree.map(lambda x: jax.device_put(x, device) if isinstance(x, jax.Array) else x, tree)


def copied(tree: Tree) -> Tree:
    """`tree` in new buffers on the same devices, so that a program may use it up."""

    def copy(x: jax.Array) -> jax.Array:
        is_spread = len(x.sharding.device_set) > 1
        return x.copy() if is_spread else jax.device_put(x, may_alias=False)

    return jax.tree.map(copy, tree)


def beside(values: Any, template: Any) -> jax.Array:
    """A new array with these values, on the devices of `template`."""
    if isinstance(values, jax.Array):
        return jax.device_put(values, template.sharding, may_alias=False)
    values = np.asarray(values)
    if len(template.sharding.device_set) > 1:
        return jax.make_array_from_callback(values.shape, template.sharding, lambda index: values[index].copy())
    return jax.device_put(values.copy(), template.sharding if template.committed else None)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers(), thread_name_prefix="jaxgd")


def run_all(
    calls: Sequence[Callable[[], Tree]], shared: bool, meanwhile: Callable[[], None] | None = None
) -> list[Tree]:
    """The results of `calls`, made from host threads, since XLA leaves cores idle on small operations.

    Programs that are `shared` among devices go one by one, so that every device sees them in the same order.
    """
    if shared or (len(calls) == 1 and meanwhile is None):
        results = [call() for call in calls]
        if meanwhile is not None:
            meanwhile()
        return results
    config: Any = jax.config
    x64 = config.jax_enable_x64
    device = config.jax_default_device

    def work(call: Callable[[], Tree]) -> Tree:
        with jax.enable_x64(x64), jax.default_device(device):  # these settings belong to a thread
            return jax.block_until_ready(call())

    futures = [_pool().submit(work, call) for call in calls]
    try:
        if meanwhile is not None:
            meanwhile()
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
