"""Running programs on cores, devices and processes."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgd import _internals
from jaxgd._tree import Tree
from jaxgd.tracing import threads


def local_devices() -> list[Any]:
    """The devices among which a sweep shares its lanes: all of this process's, unless a default one has been set."""
    chosen = _internals.setting("default_device")
    if chosen is None or isinstance(chosen, str):  # the name of a platform
        return jax.local_devices(backend=chosen)
    return [chosen]


def workers() -> int:
    """How many programs can usefully run at once."""
    devices = local_devices()
    return max(len(devices), (os.process_cpu_count() or 1) if devices[0].platform == "cpu" else 1)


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
    """`tree` in new buffers on the same devices, which may be donated."""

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


def run_all(
    calls: Sequence[Callable[[], Tree]], in_order: bool, meanwhile: Callable[[], None] | None = None
) -> list[Tree]:
    """The results of `calls`, made from host threads, since XLA leaves cores idle on small operations.

    Programs that are shared among devices must go `in_order`, so that every device sees them in the same one.
    """
    if in_order or (len(calls) == 1 and meanwhile is None):
        results = [call() for call in calls]
        if meanwhile is not None:
            meanwhile()
        return results

    def finished(call: Callable[[], Tree]) -> Callable[[], Tree]:
        return lambda: jax.block_until_ready(call())

    with contextlib.ExitStack() as scope:
        futures = threads.start(scope, [finished(call) for call in calls], workers())
        for future in futures:
            scope.callback(future.cancel)
        if meanwhile is not None:
            meanwhile()
        return [future.result() for future in futures]
