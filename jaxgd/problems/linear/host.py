"""Arrays on their way between the host and the device."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxgd._internals import is_tracer
from jaxgd.problems.linear.arithmetic import pick

ALIGNMENT = 64  # bytes, as XLA wants on a CPU
BYTES_PER_THREAD = 2**23  # a smaller copy is over before a thread has started
MAX_THREADS = 8  # more would only wait for memory


def on_host(x: Any) -> np.ndarray:
    """All of x, gathered if it lies across several processes."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def sample_rows(source: Any, count: int, columns: Any = slice(None)) -> np.ndarray | None:
    """At least `count` evenly spaced rows of a dense or sparse array, or all, in float64. None if it is traced."""
    stride = max(source.shape[0] // count, 1)
    if isinstance(source, np.ndarray):
        rows = source[::stride]
    elif hasattr(source, "toarray"):
        return source[::stride][:, columns].toarray().astype(float)
    elif any(map(is_tracer, jax.tree.leaves(source))):
        return None
    else:
        with jax.ensure_compile_time_eval():
            rows = on_host(_pick(source, np.arange(0, source.shape[0], stride)))
    return rows[..., columns].astype(float, copy=False)


_pick = jax.jit(pick)


def aligned(shape: tuple[int, ...], dtype: np.dtype, allocate: Callable[..., np.ndarray] = np.zeros) -> np.ndarray:
    """An array in memory that JAX on a CPU takes as it is, without another copy."""
    raw = allocate(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def copy_and_underflow(target: np.ndarray, source: np.ndarray) -> bool:
    """Copy `source` into `target`, and say whether an entry was too small for it."""
    threads = min(source.nbytes // BYTES_PER_THREAD, os.cpu_count() or 1, MAX_THREADS)
    if threads < 2:
        return _copy(target, source)
    with ThreadPoolExecutor(threads) as pool:
        return any(list(pool.map(_copy, np.array_split(target, threads), np.array_split(source, threads))))


def _copy(target: np.ndarray, source: np.ndarray) -> bool:
    events: list[str] = []
    with np.errstate(over="ignore", invalid="ignore", under="call", call=lambda kind, _: events.append(kind)):
        np.copyto(target, source, casting="unsafe")
    return bool(events)
