"""How many lanes run as one program.

Mapped lanes share their batch and the cost of each kernel's call. On a CPU that pays only while a lane's own arrays
are small: beyond that, one lane at a time stays in the cache, and its matrix products are plain ones.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxgd import _internals
from jaxgd.batches.arrays import size_in_bytes
from jaxgd.drivers.host import devices
from jaxgd.drivers.sweep.families import Family

HOST_BYTES = 4 * 2**30  # for all the groups that run at once on a CPU, or on a device that does not tell its memory
CACHE_BYTES = 2**23
CPU_LANES = (32, 1024)  # fewer waste the matrix products; more leave the cache
MAPPED_BYTES = 2**16  # of a lane's state: measured on networks, mapping gains at half of this and loses at twice
LEAST_SHARE = 8  # lanes, below which another thread costs more than it gains
CARRY_COPIES = 3  # a lane's carry, the next one, and the one that is held for a lane that has ended
# A group whose carries take less than this is bound by the cost of its calls, so a narrower one would run no sooner.
BUSY_BYTES = {"cpu": 2**16, "accelerator": 2**27}


class Shape(NamedTuple):
    """Of each group of a family."""

    seeds: int
    settings: int
    turn: int | None = None  # how many of its settings are checked at once, if not all


def _carry_bytes(family: Family) -> int:
    return size_in_bytes(family.lane.shapes[0])


def lane_bytes(family: Family) -> int:
    """An estimate of one lane's working memory, on the high side."""
    return family.lane.footprint + CARRY_COPIES * _carry_bytes(family)


def most_lanes(bytes_of_lane: int, workers: int) -> int:
    """The lanes of a group that fit in memory."""
    if jax.default_backend() == "cpu":
        for_cache = int(np.clip(CACHE_BYTES // bytes_of_lane, *CPU_LANES))
        return max(min(for_cache, HOST_BYTES // workers // bytes_of_lane), 1)
    statistics = jax.local_devices()[0].memory_stats() or {}
    return max(statistics.get("bytes_limit", 2 * HOST_BYTES) // 2 // bytes_of_lane, 1)


def shape_of(family: Family, surviving: float) -> Shape:
    """The shape of a family's groups, where pruning leaves the share `surviving` of the settings.

    Groups keep that shape to the end, so a pruned sweep compiles once and drops whole groups.
    """
    on_cpu = jax.default_backend() == "cpu"
    if on_cpu and not _gains_from_mapping(family):
        return Shape(1, 1)
    workers = 1 if devices.is_sharded(family.lanes.job) else devices.workers()
    seeds = len(family.lanes.job.seed)
    busy = BUSY_BYTES["cpu" if on_cpu else "accelerator"] // _carry_bytes(family) // (1 if on_cpu else seeds)
    settings = min(len(family.variants), max(math.ceil(surviving * len(family.variants)), busy))

    share = math.ceil(seeds * settings / workers)
    most = min(
        most_lanes(lane_bytes(family), workers), share if len(devices.local_devices()) > 1 else max(share, LEAST_SHARE)
    )
    width = _even_part(settings, most)
    # Seeds share nothing, and together they make the products batched ones. Only threefry keys can be mapped: another
    # generator draws a whole batch from the first key.
    is_threefry = str(_internals.setting("default_prng_impl")) == "threefry2x32"
    seeds_apart = (on_cpu and width >= CPU_LANES[0]) or not is_threefry
    height = 1 if seeds_apart else _even_part(seeds, max(most // width, 1))
    return Shape(height, width, _turn(width, family) if on_cpu else None)


def _gains_from_mapping(family: Family) -> bool:
    """On a CPU."""
    if family.lane.has_convolutions:  # mapped, they become grouped ones, for which XLA has no fast kernel
        return False
    job = family.lanes.job
    shared_bytes = size_in_bytes((job.source.data, job.objective.f))
    if job.objective.batch_size and job.objective.rows:
        shared_bytes = shared_bytes * job.objective.batch_size // job.objective.rows
    return size_in_bytes(family.lane.shapes[0].state) <= max(MAPPED_BYTES, shared_bytes)


def _even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    return math.ceil(total / math.ceil(total / most))


def _turn(width: int, family: Family) -> int | None:
    """How many of a group's settings to check at once on a CPU. A turn's work must outweigh reading the data."""
    most = max(CACHE_BYTES, 16 * size_in_bytes(family.lanes.job)) // lane_bytes(family)
    if 2 * most >= width:  # two turns would gain less than their loop takes to compile
        return None
    return max(size for size in range(1, max(most, 1) + 1) if width % size == 0)


def cut(ids: np.ndarray, size: int) -> np.ndarray:
    """Rows of `size` ids. The last is padded with repeats, so that all groups share one program."""
    return np.concatenate([ids, ids[-1:].repeat(-len(ids) % size)]).reshape(-1, size)
