"""Running means of what the steps say of their own batches. They take no pass over the objective.

A step only writes down its loss and its metrics, as a scan that logs its loss would. These entries are added up
once a block, and in an order that depends on the step count alone. So the means are the same to the bit however the
run is cut into chunks, or stopped and resumed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._checks import same_shapes
from jaxgd._tree import Scalar, Tree, like, where, wide
from jaxgd.drivers.rows import Row
from jaxgd.solvers.base import Info
from jaxgd.storage.names import fitted

# `Result.batch_values` has a mean between each two of these steps: 8 apart at first, and then 8 to each doubling.
EDGES = np.array([*range(0, 64, 8), *(k << shift for shift in range(3, 28) for k in range(8, 16)), 2**31 - 1], np.int32)


class Means(NamedTuple):
    row: Row | None  # of the loss and the metrics since the last row of history, if the history holds such means
    counts: Row | None  # of the batches in each of those,
    since: Scalar  # which came after this step
    curve: Any  # of the loss between each two `EDGES`, if the result has `batch_values`


class Log(NamedTuple):
    """A lane's account of its batches."""

    entries: Row  # "value" and the metrics, for each step of a block
    settled: Means  # up to the last end of a block or of a row,
    settled_at: Scalar  # which was at this step
    means: Means  # up to the latest step,
    step: Scalar  # which is this one
    grad_norm: Scalar  # of the latest batch


def first_log(first: Row, grad_norm: Scalar, block: int, has_rows: bool, has_curve: bool) -> Log:
    """Until there are steps to average, the `first` batch's loss and metrics stand for their means."""
    first = jax.tree.map(lambda x: jnp.asarray(x, wide(x)), first)
    curve = jnp.zeros(len(EDGES) - 1, first["value"].dtype)
    zero = jnp.int32(0)
    row = first if has_rows else None
    means = Means(row, jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.int32), row), zero, curve if has_curve else None)
    entries = jax.tree.map(lambda x: jnp.zeros((block, *x.shape), x.dtype), first)
    return Log(entries, means, zero, means, zero, grad_norm)


def entry(info: Info, entries: Row) -> Row:
    """What a step writes down."""
    said = (info.metrics or {}) | {"value": info.loss}
    said = {name: jax.tree.map(jnp.asarray, said[name]) for name in entries}
    first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), entries)
    if not same_shapes(said, first):
        raise ValueError(
            "the objective's metrics are averaged over the batches, so their shapes cannot depend on the batch's; got "
            f"{jax.tree.map(np.shape, first)} and {jax.tree.map(np.shape, said)}. Pass report_on=data to keep them"
        )
    return like(said, first)


def logging_loop(
    step: Callable[..., Tree], carry: Tree, count: Scalar, entries: Tree, offset: Scalar
) -> tuple[Tree, Tree]:
    """`carry, entry = step(carry, i)` for each i below `count`, with each written into `entries` from `offset` on."""

    def written(entries: Tree, new: Tree, index: Scalar) -> Tree:
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda column, x: put(column, x, index, 0), entries, new)

    def step_and_write(i: jax.Array, both: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        carry, new = step(both[0], jnp.int32(i))
        return carry, written(both[1], jax.tree.map(lambda x: x[None], new), offset + jnp.int32(i))

    if type(count) is not int:
        return jax.lax.fori_loop(0, count, step_and_write, (carry, entries))
    # Under `vmap` a scan stacks its outputs in one kernel, where a write of one's own takes three.
    carry, new = jax.lax.scan(step, carry, jnp.arange(count, dtype=jnp.int32))
    return carry, written(entries, new, offset)


def add_up(log: Log, block_start: Scalar, t: Scalar, ends_block: Scalar, ends_row: Scalar) -> Log:
    """The log with its means brought up to step t. Its entries start at the step `block_start`."""
    means = log.settled
    if means.curve is not None:
        means = means._replace(curve=_longer_curve(means.curve, log.entries["value"], block_start, log.settled_at, t))
    if means.row is None:
        ends_row = False
    else:
        steps = block_start + jnp.arange(len(log.entries["value"]), dtype=jnp.int32)
        means = _longer_row(means, log.entries, (steps >= log.settled_at) & (steps < t))
    count = jax.tree.map(lambda count: jnp.where(ends_row, 0, count), means.counts)
    restarted = means._replace(counts=count, since=jnp.where(ends_row, t, means.since))
    settled, settled_at = where(ends_block | ends_row, (restarted, t), (log.settled, log.settled_at))
    return Log(log.entries, settled, settled_at, means, t, log.grad_norm)


def _longer_row(means: Means, entries: Row, is_new: jax.Array) -> Means:
    """An entry that is not finite is left out: a batch that the optimizer skips, or a ratio of no cases.

    A mean that has no other entries is NaN.
    """

    def counted(column: jax.Array) -> jax.Array:
        return jnp.expand_dims(is_new, tuple(range(1, column.ndim))) & jnp.isfinite(column)

    def mean(old: jax.Array, old_count: jax.Array, column: jax.Array, count: jax.Array) -> jax.Array:
        return (jnp.where(old_count > 0, old * old_count, 0) + jnp.sum(column, 0, where=counted(column))) / count

    count = jax.tree.map(lambda old, column: old + counted(column).sum(0, jnp.int32), means.counts, entries)
    return means._replace(row=jax.tree.map(mean, means.row, means.counts, entries, count), counts=count)


def _longer_curve(curve: jax.Array, losses: jax.Array, block_start: Scalar, since: Scalar, t: Scalar) -> jax.Array:
    """The curve with the losses from step `since` to t. Only the few means that one block can reach are touched."""
    reach = int(np.searchsorted(EDGES, len(losses))) + 1
    first = jax.lax.min(_interval_of(block_start), np.int32(len(curve) - reach))
    starts, ends, old = (
        jax.lax.dynamic_slice_in_dim(x, first, reach, allow_negative_indices=False)
        for x in (EDGES[:-1], EDGES[1:], curve)
    )
    steps = block_start + jnp.arange(len(losses), dtype=jnp.int32)
    together = math.gcd(len(losses), EDGES[1])  # steps that no edge can part
    sums = jnp.where((steps >= since) & (steps < t), losses, 0).reshape(-1, together).sum(1)
    belongs = (steps[::together] >= starts[:, None]) & (steps[::together] < ends[:, None])
    new_from, new_to = jnp.clip(since, starts, ends), jnp.clip(t, starts, ends)
    total = old * (new_from - starts) + jnp.where(belongs, sums, 0).sum(1)
    new = jnp.where(new_to > new_from, total / (new_to - starts), old)
    return jax.lax.dynamic_update_slice_in_dim(curve, new, first, 0, allow_negative_indices=False)


def _interval_of(t: jax.Array) -> jax.Array:
    """The k with EDGES[k] <= t < EDGES[k + 1]. It is read off the leading four bits of t, as a search costs kernels."""
    shift = jax.lax.max(28 - jax.lax.clz(t), np.int32(3))
    return 8 * (shift - 3) + (t >> shift)


def first_not_finite(log: Log | None) -> int | None:
    """The first step of the latest block whose loss was not finite, if there was one."""
    if log is None or log.step == 0:
        return None
    entries = np.asarray(log.entries["value"])
    count = (int(log.step) - 1) % len(entries) + 1
    (bad,) = np.nonzero(~np.isfinite(entries[:count]))
    return int(log.step) - count + int(bad[0]) if bad.size else None


def batch_values(logs: list[Any], join: Callable[[list[Tree]], Tree]) -> dict[str, Any]:
    """Those fields of a result. `join` makes one array of the lanes of all the `logs`."""
    if any(log is None or log.means.curve is None for log in logs):
        return {}
    curve, steps = join([(np.asarray(log.means.curve), np.asarray(log.step)) for log in logs])
    starts = EDGES[steps.max() > EDGES]
    values = np.where(starts < steps[..., None], curve[..., : len(starts)], np.nan)
    return {"batch_values": values, "batch_steps": tuple(starts.tolist())}


def resumed(stored: Tree, template: Log, step: Any, since: Any, last_row: Row, curve_steps: Any, curve: Tree) -> Log:
    """The log of lanes that go on from `step`, and whose next row will be a mean over the steps after `since`.

    That is the `stored` one, if it has this run's blocks and rows. Else it is made from what their result shows.
    """
    log = fitted(stored, template)
    if log is not None and (log.means.row is None or np.array_equal(log.settled.since, since)):
        return log

    def filled(like: Any, values: Any) -> np.ndarray:
        return np.broadcast_to(values, like.shape).astype(like.dtype)

    def open_steps(like: Any) -> np.ndarray:
        return filled(like.T, np.transpose(step - since)).T  # the lanes' axes come first

    means = template.means._replace(since=filled(template.step, since))
    means = means._replace(counts=jax.tree.map(open_steps, jax.tree.map(np.asarray, means.counts)))
    if means.row is not None:
        means = means._replace(row=jax.tree.map(filled, means.row, {name: last_row[name] for name in means.row}))
    if means.curve is not None:
        values = filled(means.curve, np.where(EDGES[:-1] < np.asarray(step)[..., None], np.nan, 0))
        for k, start in reversed(list(enumerate(curve_steps))):
            if start < np.max(step):
                values[..., np.searchsorted(EDGES, start, "right") - 1] = curve[..., k]
        means = means._replace(curve=values)
    step = filled(template.step, step)
    return Log(template.entries, means, step, means, step, filled(template.grad_norm, last_row["grad_norm"]))
