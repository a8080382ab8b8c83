"""How a run can end, and the judgement made at each check."""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Node, Scalar, Tree, norm, static
from jaxgd.prox import ProxFn, penalty
from jaxgd.solvers.base import Finding, Report, StoppingState
from jaxgd.solvers.flattened import on_mesh_of
from jaxgd.solvers.objective import Objective

RUNNING = -1
DIVERGENCE = 1000  # a run has diverged if it ends this many times its first value above that value


class Status(enum.IntEnum):
    """How a run ended."""

    CONVERGED = 0  # it met `tol`
    FINISHED = 1  # it ran the `steps` asked for, with no `tol`
    OUT_OF_STEPS = 2  # it ran out of steps before `tol`, or was interrupted
    STALLED = 3  # the precision allows no more progress
    DIVERGED = 4  # it turned non-finite, or ended far above its start
    PRUNED = 5  # a sweep dropped it
    STOPPED = 6  # its `patience` ran out, or a `callback` ended it


class Goal(Node):
    """What a run was asked for."""

    tol: Scalar  # None for the default, and for a fixed number of steps
    to_minimum: bool = static()  # False for a fixed number of steps
    patience: Scalar = None
    spacing: Scalar = 1  # the steps between the first checks

    @property
    def at_the_end(self) -> Status:
        """The status of a run that has taken all its steps."""
        return Status.OUT_OF_STEPS if self.to_minimum else Status.FINISHED


def first_state(
    objective: Objective, prox: ProxFn | None, x0: Tree, earlier: tuple[Scalar, Scalar] | None
) -> StoppingState:
    """The state before the first check. `earlier` is the first value and gradient norm of a run that goes on."""
    value0, norm0 = earlier or (jnp.inf, jnp.inf)
    feasible: Scalar = -jnp.inf
    with on_mesh_of(x0):
        if prox is not None and getattr(prox, "is_constraint", True):  # an infeasible x0 says nothing of f's scale
            x = prox(x0, 1.0)
            value, grad = objective.value_and_grad(x)
            feasible = value + penalty(prox, x)
            norm0 = norm0 if earlier else jnp.nan_to_num(norm(grad), nan=jnp.inf)
        elif earlier is not None:  # the objective may hold other numbers now
            feasible = objective.whole(x0) + penalty(prox, x0)
    return StoppingState(value0, norm0, jnp.where(jnp.isfinite(feasible), feasible, -jnp.inf))


def with_start(memory: StoppingState, now: Report) -> StoppingState:
    """The state with this report as the run's start, if it is the first that has a value."""
    is_first = ~jnp.isfinite(memory.value0)
    return memory._replace(
        value0=jnp.where(is_first, now.value, memory.value0),
        grad_norm0=jnp.where(is_first, jnp.minimum(now.grad_norm, memory.grad_norm0), memory.grad_norm0),
    )


def judge(memory: StoppingState, value: Scalar, is_finite: Scalar, finding: Finding, ending: Scalar) -> jax.Array:
    """The run's status after a check, from scalars alone. `ending` is its status if nothing here ends it."""
    status = jnp.where(finding.stalled, Status.STALLED, ending)
    status = jnp.where(finding.converged, Status.CONVERGED, status)
    ends_unsolved = (status != RUNNING) & (status != Status.CONVERGED)
    start = jnp.maximum(memory.value0, memory.feasible_value0)
    is_far_above_start = value > start + DIVERGENCE * jnp.maximum(jnp.abs(start), 1)
    return jnp.where(~is_finite | (ends_unsolved & is_far_above_start), Status.DIVERGED, status)


def can_stop(status: Scalar) -> Scalar:
    """Whether `patience` or a `callback` may make this status `STOPPED`."""
    return (status == RUNNING) | (status == Status.FINISHED) | (status == Status.OUT_OF_STEPS)


def on_host(buffer: jax.Array) -> StoppingState:
    """The stopping states of some lanes, from the buffer in which a carry holds them."""
    return StoppingState(*np.moveaxis(np.array(buffer), -1, 0))
