"""The last finite state of a lane that diverges.

The loop copies a lane's state after each finite check. On batches the checks may be far apart, so it also looks at the
lane after each block. These moments depend on the step count alone, so a diverged run has one answer.
"""

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, largest, total, where
from jaxgd.drivers.carry import Carry, Look
from jaxgd.drivers.stopping import DIVERGENCE, RUNNING, Status
from jaxgd.solvers.base import Solver


def look(carry: Carry, is_time: Scalar, t: Scalar, point: tuple[Tree, Tree], last_loss: Scalar) -> Carry:
    """Look for a blow-up in a lane that has these parameters and this model's state at step t, if it `is_time`."""
    params, model_state = point
    size = largest(params).astype(carry.look.size.dtype)
    # A loss overflows long before its parameters do. Below this size, one of up to the fourth degree cannot.
    is_moderate = size < jnp.finfo(size.dtype).max ** (1 / 4)
    is_steady = size < DIVERGENCE * carry.look.size
    is_sound = (is_moderate | is_steady) & jnp.isfinite(last_loss) & _is_finite(carry.state, params, model_state)

    status = jnp.where(jnp.isfinite(size), carry.status, jnp.int32(Status.DIVERGED))
    seen = Look(size, jnp.where(is_sound, t, carry.look.sound_at))
    status, seen = where(is_time, (status, seen), (carry.status, carry.look))
    return carry._replace(status=status, look=seen)


def _is_finite(state: Tree, params: Tree, model_state: Tree) -> jax.Array:
    """Of all but the parameters. An optimizer's scalars are left out, as a best value may rightly be inf."""
    known = set(map(id, jax.tree.leaves((params, model_state))))
    arrays = [x for x in jax.tree.leaves(state) if x.ndim and id(x) not in known] + jax.tree.leaves(model_state)
    return jnp.isfinite(total([x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]))


def is_due(carry: Carry) -> Scalar:
    """Whether a lane has been found sound since its state was copied."""
    if carry.fallback is None:
        return False
    return (carry.status == RUNNING) & (jnp.maximum(carry.last.step, carry.look.sound_at) > carry.fallback.step)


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
