"""The last finite state of a lane that diverges.

The loop copies a lane's state after each finite check. On batches the checks may be far apart, so it also looks at the
lane after each block. These moments depend on the step count alone, so a diverged run has one answer.
"""

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, largest, total, where
from jaxgd.drivers.carry import Carry, Fallback, Look
from jaxgd.drivers.stopping import DIVERGENCE, RUNNING, Status
from jaxgd.solvers.base import Solver

MOST_APART = 1024  # steps, between two looks


def look(carry: Carry, is_time: Scalar, t: Scalar, params: Tree, last_loss: Scalar) -> Carry:
    """Look for a blow-up in a lane that has these parameters at step t, if it `is_time`."""
    size = largest(params).astype(carry.look.size.dtype)
    # A loss overflows long before its parameters do. Below this size, one of up to the fourth degree cannot.
    is_moderate = size < jnp.finfo(size.dtype).max ** (1 / 4)
    is_steady = size < DIVERGENCE * carry.look.size
    is_sound = (is_moderate | is_steady) & jnp.isfinite(last_loss)

    status = jnp.where(jnp.isfinite(size), carry.status, jnp.int32(Status.DIVERGED))
    seen = Look(size, jnp.where(is_sound, t, carry.look.sound_at))
    status, seen = where(is_time, (status, seen), (carry.status, carry.look))
    return carry._replace(status=status, look=seen)


def is_due(carry: Carry) -> Scalar:
    """Whether a lane has been found sound since its state was copied."""
    if carry.fallback is None:
        return False
    return (carry.status == RUNNING) & (carry.look.sound_at > carry.fallback.step)


def renewed(solver: Solver, carry: Carry) -> tuple[Fallback, Look]:
    """The copy of a lane that `is_due` for one, and its look, after which none is due. A spoilt state is not copied."""
    assert carry.fallback is not None
    is_kept = is_due(carry) & ~_is_spoilt(solver, carry)
    copy = where(is_kept, Fallback(carry.look.sound_at, carry.state), carry.fallback)
    return copy, carry.look._replace(sound_at=jnp.where(is_due(carry), copy.step, carry.look.sound_at))


def _is_spoilt(solver: Solver, carry: Carry) -> jax.Array:
    """Whether a moment of the optimizer, or the model's state, is no longer finite where its copy is."""
    assert carry.fallback is not None

    def watched(state: Tree) -> list[jax.Array]:
        """An optimizer's scalars are left out, as a line search may rightly set one to inf."""
        arrays = [x for x in jax.tree.leaves(state) if x.ndim] + jax.tree.leaves(solver.point(state)[1])
        return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]

    pairs = zip(watched(carry.state), watched(carry.fallback.state), strict=True)
    return total([jnp.float32(jnp.isfinite(old) & ~jnp.isfinite(new)) for new, old in pairs]) > 0


def fallen_back(solver: Solver, carry: Carry) -> Carry:
    """The carry with its last finite state, if it has diverged since. One that ended far above its start is finite."""
    assert carry.fallback is not None
    step, state = carry.fallback
    params, model_state = solver.point(state)
    grad_norm = jnp.where(step == carry.last.step, carry.last.report.grad_norm, jnp.inf)
    report = carry.last.report._replace(params=params, grad_norm=grad_norm)
    last = carry.last._replace(step=step, report=report, model_state=model_state)

    ends_at_check = (carry.last.step > step) & (carry.last.step == carry.look.sound_at)
    is_finite = ends_at_check & ~_is_spoilt(solver, carry)
    is_broken = (carry.status == Status.DIVERGED) & (carry.last.step >= 0) & ~is_finite
    state, last = where(is_broken, (state, last), (carry.state, carry.last))
    return carry._replace(state=state, last=last)
