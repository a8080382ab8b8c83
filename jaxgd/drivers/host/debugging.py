"""`jax.debug_nans` and `jax.debug_infs`, as they work on a hand-written loop.

A carry rightly holds inf and NaN, so JAX cannot watch a chunk's outputs. The chunks are kept short instead, and one
that breaks a lane is taken again outside any program, where JAX names the operation.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.host import devices
from jaxgd.drivers.host.groups import CompiledLoop
from jaxgd.drivers.job import Job
from jaxgd.drivers.loop import Span
from jaxgd.drivers.rows import Row
from jaxgd.drivers.stopping import Status

MOST_STEPS = 128  # of a chunk, since each step that is taken again costs some milliseconds


def is_watching(switches: dict[str, bool]) -> bool:
    return switches["debug_nans"] or switches["debug_infs"]


def watch(loop: CompiledLoop, switches: dict[str, bool], end: int, carry: Carry, span: Span) -> tuple[Carry, Row]:
    """`loop(carry, span)`, or JAX's `FloatingPointError` if it makes a number that the `switches` forbid."""
    after, rows = loop(devices.copied(carry), span)
    closed, last_rows = loop(devices.copied(after), span._replace(t=span.stop, opens=False, ending=Status.OUT_OF_STEPS))
    if not all(map(_is_finite, (rows, last_rows))) or _is_broken(closed, span.stop):
        # A run ends at its first inf, where a hand-written loop would go on to the NaN that follows.
        steps = range(span.t, min(span.stop + MOST_STEPS, end))
        with jax.debug_nans(switches["debug_nans"]), jax.debug_infs(switches["debug_infs"]):
            loop.lanes.job.map(functools.partial(_take_again, steps, loop.fetched), carry.state)
    return after, rows


def _is_finite(rows: Row) -> bool:
    reached = np.array(rows["step"]) >= 0
    return all(np.isfinite(np.array(column)[reached]).all() for column in jax.tree.leaves(rows))


def _is_broken(closed: Carry, t: int) -> bool:
    """Whether a lane has no finite check at step t, or has logged a loss that is not finite."""
    lacks_check = (np.array(closed.status) == Status.DIVERGED) & (np.array(closed.last.step) < t)
    return lacks_check.any() or (closed.log is not None and not np.isfinite(closed.log.entries["value"]).all())


def _take_again(steps: range, fetched: Tree, job: Job, state: Tree) -> None:
    """Each step; and before and after it, what a check would evaluate."""
    for t in [None, *steps]:
        if t is not None:
            state = job.step(state, jnp.int32(t), fetched)
        params, model_state = job.solver().point(state)
        job.objective_with(model_state).value_and_grad(params)
        job.outline(params, model_state)
