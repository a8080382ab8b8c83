"""How a run can end, and the judgement made at each check."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, largest, precision
from jaxgd.solvers.base import Report, Solver, default_tolerances
from jaxgd.solvers.control import when

RUNNING = -1
PATIENCE = 8  # checks without progress, on top of a quarter of the run so far, before a run has stalled


class Status(enum.IntEnum):
    """How a run ended."""

    CONVERGED = 0  # it met `tol`
    FINISHED = 1  # it ran the `steps` asked for, with no `tol`
    OUT_OF_STEPS = 2  # it ran out of steps before `tol`, or was interrupted
    STALLED = 3  # the precision allows no more progress
    DIVERGED = 4  # it turned non-finite, or ended far above its start
    PRUNED = 5  # a sweep dropped it


class Watch(NamedTuple):
    """What a judgement needs to remember. Each field is a real scalar."""

    value0: Scalar  # inf until the first check
    grad_norm0: Scalar
    feasible_value0: Scalar  # the value at this call's start, projected under a constraint; -inf if that is value0
    best_value: Scalar
    best_residual: Scalar
    active_at: Scalar  # the last step that showed progress or lively motion


def is_finite(report: Report) -> jax.Array:
    return jnp.isfinite(report.value) & jnp.isfinite(report.grad_norm) & jnp.isfinite(largest(report.params))


def far_above_start(watch: Watch, value: jax.Array) -> jax.Array:
    value0 = jnp.maximum(watch.value0, watch.feasible_value0)
    return value > value0 + 1000 * jnp.maximum(jnp.abs(value0), 1)


def residual_and_targets(solver: Solver, now: Report, watch: Watch, tol: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """What `tol` bounds; the bound (NaN asks for the default); and the one that will do once a run has stalled."""
    aim, enough = default_tolerances(solver.certified, now, watch.value0, watch.grad_norm0)
    if not solver.adapts:  # its step may just be too small, so a gradient that was small from the start proves nothing
        enough = jnp.where(solver.certified, enough, jnp.minimum(enough, 100 * aim))
    residual = jnp.where(solver.certified, now.gap, now.grad_norm)
    return residual, jnp.where(jnp.isnan(tol), aim, tol), jnp.where(jnp.isnan(tol), enough, tol)


def judge(
    solver: Solver, state: Tree, watch: Watch, before: Report, now: Report, t: jax.Array, spacing: int, tol: Scalar
) -> tuple[Watch, jax.Array]:
    """CONVERGED, STALLED or RUNNING, for a run to `tol` checked every `spacing` steps.

    A run has stalled when it has long set no record and only jitters. One that still moves, as in a cycle or a noise
    ball, goes on to OUT_OF_STEPS.
    """
    (residual, aim, enough), eps = residual_and_targets(solver, now, watch, tol), precision(now.params)
    noise = 16 * eps * jnp.abs(now.value)
    moved = largest(jax.tree.map(jnp.subtract, now.params, before.params)) > 64 * eps * largest(now.params)
    lower, closer = (
        now.value < watch.best_value - noise,
        residual < jnp.where(moved, 0.9999, 0.99) * watch.best_residual,
    )
    active = lower | closer | (moved & (jnp.abs(now.value - before.value) > noise))
    watch = watch._replace(
        best_value=jnp.where(lower, now.value, watch.best_value),
        best_residual=jnp.where(closer, residual, watch.best_residual),
        active_at=jnp.where(active, t, watch.active_at),
    )
    patience = jnp.where(watch.active_at > 0, 1, 32) * float(PATIENCE * spacing)  # a warm-up may start with zero steps
    stalled = t - watch.active_at > patience + t / 4
    excused = when(stalled & jnp.isnan(tol), lambda _: jnp.asarray(solver.at_rounding(state)), jnp.array(False))
    converged = (excused | (residual <= jnp.where(stalled, enough, aim))) & ((t > 0) | (not solver.blind_start))
    return watch, jnp.where(converged, Status.CONVERGED, jnp.where(stalled, Status.STALLED, RUNNING))
