"""`jax.debug_nans` and `jax.debug_infs`, as they work on a hand-written loop.

A carry rightly holds inf and NaN, so JAX cannot watch a chunk's outputs. A chunk that breaks a lane is bisected
instead, and the step that does it is taken again outside any program, where JAX names the operation.
"""

import bisect
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.host import devices
from jaxgd.drivers.host.groups import Chunk
from jaxgd.drivers.job import Job
from jaxgd.drivers.loop import Span
from jaxgd.drivers.rows import Row
from jaxgd.drivers.stopping import RUNNING, Status


def watched(advance: Chunk, switches: dict[str, bool]) -> Callable[[Carry, Span], tuple[Carry, Row]]:
    """The chunk, which raises JAX's `FloatingPointError` if it makes a number that the `switches` forbid."""
    if not (switches["debug_nans"] or switches["debug_infs"]):
        return advance

    def breaks(carry: Carry, span: Span) -> bool:
        return _is_broken(*advance(devices.copied(carry), span._replace(ending=Status.OUT_OF_STEPS)))

    def watching(carry: Carry, span: Span) -> tuple[Carry, Row]:
        after, rows = advance(devices.copied(carry), span)
        if _is_broken(after, rows) or breaks(after, span._replace(t=span.stop, opens=False)):
            stops = range(span.t, span.stop)
            first_broken = span.t + bisect.bisect_left(stops, True, key=lambda t: breaks(carry, span._replace(stop=t)))
            t = max(first_broken - 1, span.t)
            before, _ = advance(devices.copied(carry), span._replace(stop=t, ending=RUNNING))
            with jax.debug_nans(switches["debug_nans"]), jax.debug_infs(switches["debug_infs"]):
                again = functools.partial(_step_again, t=t, takes_step=t < first_broken, fetched=advance.fetched)
                advance.lanes.job.map(again, before.state)
        return after, rows

    return watching


def _is_broken(carry: Carry, rows: Row) -> bool:
    reached = np.array(rows["step"]) >= 0
    is_finite = all(np.isfinite(np.array(column)[reached]).all() for column in jax.tree.leaves(rows))
    return Status.DIVERGED in np.array(carry.status) or not is_finite


def _step_again(job: Job, state: Tree, t: int, takes_step: bool, fetched: Tree) -> None:
    """Step t, and what a check then evaluates."""
    if takes_step:
        state = job.step(state, jnp.int32(t), fetched)
    params, model_state = job.solver().point(state)
    job.objective_with(model_state).value_and_grad(params)
    job.outline(params, model_state)
