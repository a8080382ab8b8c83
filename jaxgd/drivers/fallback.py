"""The last finite state of a lane that diverges.

The loop copies a lane's state after each finite check. On batches the checks may be far apart, so it also looks at the
lane after each block. These moments depend on the step count alone, so a diverged run has one answer.
"""

import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, largest, where
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.solvers.base import Solver


def look(carry: Carry, is_time: Scalar, t: Scalar, params: Tree, last_loss: Scalar) -> Carry:
    """Look for a blow-up in a lane that has these parameters at step t, if it `is_time`."""
    size = largest(params)
    # A loss overflows long before its parameters do. Below this size, one of up to the fourth degree cannot.
    is_sound = (size < jnp.finfo(size.dtype).max ** (1 / 4)) & jnp.isfinite(last_loss)
    status = jnp.where(is_time & ~jnp.isfinite(size), jnp.int32(Status.DIVERGED), carry.status)
    return carry._replace(status=status, sound_at=jnp.where(is_time & is_sound, t, carry.sound_at))


def is_due(carry: Carry) -> Scalar:
    """Whether a lane has been found sound since its state was copied."""
    if carry.fallback is None:
        return False
    return (carry.status == RUNNING) & (jnp.maximum(carry.last.step, carry.sound_at) > carry.fallback.step)


def fallen_back(solver: Solver, carry: Carry) -> Carry:
    """The carry with its last finite state, if it has diverged since. One that ended far above its start is finite."""
    assert carry.fallback is not None
    step, state = carry.fallback
    params, model_state = solver.point(state)
    grad_norm = jnp.where(step == carry.last.step, carry.last.report.grad_norm, jnp.inf)
    report = carry.last.report._replace(params=params, grad_norm=grad_norm)
    last = carry.last._replace(step=step, report=report, model_state=model_state)

    is_broken = (carry.status == Status.DIVERGED) & (carry.last.step >= 0) & (carry.last.step <= step)
    state, last = where(is_broken, (state, last), (carry.state, carry.last))
    return carry._replace(state=state, last=last)
