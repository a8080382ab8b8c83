"""Limited-memory BFGS in the scale of the Hessian's rows, for many variables. It needs O(d) memory.

With the latest moves s and changes of gradient y as the rows of S and Y, R the upper triangle of S Y^T, and
H_0 = gamma diag(scale)^2, the compact form of Byrd, Nocedal and Schnabel (1994) applies the inverse Hessian as

    a = R^-1 S g          r = H_0 (g - Y^T a)          H g = r + S^T R^-T (diag(R) a - Y r).

A step is one trial of x - length H g, projected on the bounds; variables that are held take no part. The scale is
measured only once a run is long or has come to rest, so that an easy problem never pays for it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.solvers import descent
from jaxgd.solvers.control import rarely
from jaxgd.solvers.curvature import Balance, NewtonStep, equilibrate
from jaxgd.solvers.descent import Progress, Trial
from jaxgd.solvers.flattened import ActiveSet, Flattened, Point
from jaxgd.solvers.vectors import combine, norm, project, ratio, sums

MEMORY = 10  # pairs (s, y)
SMALL = 256  # up to this many variables, twice the memory costs next to nothing
ASYMMETRY = 0.1  # two pairs that agree on the Hessian to this share are made conjugate,
NOVELTY = 1e-3  # unless that would leave less than this share of the newer one's curvature
FIRST_LENGTH = 0.1  # of |x|, and 1 at least
LENGTHEN = 4.0  # after a move along which nothing curved upwards
SHORTEN = (0.05, 0.5)  # the range of the factor after a failed trial
FIRST_RESCALE = 64  # steps
RESCALE_SPACING = 3  # the next comes at this many times the steps, so that they stay a small share of the work
REST_AFTER = 16  # idle steps, on top of a tenth of the run so far
GIVE_UP_AFTER = 100  # idle steps, on top of a quarter


class Memory(NamedTuple):
    """The pairs, in a ring. A slot that is empty has zeros in `inverse`."""

    moves: jax.Array  # S
    changes: jax.Array  # Y
    inverse: jax.Array  # R^-1, with its rows and columns in the order of the slots
    curvatures: jax.Array  # diag(R)
    gamma: jax.Array
    slot: jax.Array  # the oldest


class LbfgsState(NamedTuple):
    point: Point
    progress: Progress
    scale: jax.Array
    memory: Memory
    length: jax.Array  # of the next trial
    count: jax.Array  # type: ignore[assignment]  # of the steps
    rescale_at: jax.Array
    scale_is_fresh: jax.Array  # whether the value has stayed within its rounding since the scale was measured
    resting: jax.Array

    def moved_to(self, point: Point) -> LbfgsState:
        no = jnp.array(False)
        progress = self.progress.after_leap(self.point, point)
        return self._replace(point=point, progress=progress, scale_is_fresh=no, resting=no)


def init(point: Point, active: ActiveSet) -> LbfgsState:
    slots = 2 * MEMORY if point.x.size <= SMALL else MEMORY
    pairs = jnp.zeros((slots, point.x.size), point.x.dtype)
    square = jnp.zeros((slots, slots), point.x.dtype)
    gamma = ratio(jnp.maximum(FIRST_LENGTH * norm(point.x), 1), norm(active.slope))
    return LbfgsState(
        point=point,
        progress=descent.no_progress(point, active),
        scale=jnp.ones_like(point.x),
        memory=Memory(pairs, pairs, square, square[0], gamma, jnp.int32(0)),
        length=jnp.ones_like(gamma),
        count=jnp.int32(0),
        rescale_at=jnp.int32(FIRST_RESCALE),
        scale_is_fresh=jnp.array(False),
        resting=jnp.array(False),
    )


def step(flattened: Flattened, state: LbfgsState) -> tuple[LbfgsState, jax.Array]:
    """One trial, and the evaluations that it took."""
    point = state.point
    eps = flattened.eps
    active = flattened.active_set(point)
    direction = -jnp.where(active.free, _apply_inverse(state.memory, state.scale, active.slope), 0)
    x = point.x + state.length * direction
    if flattened.has_sides:
        x = active.clip(x)

    gain, predicted, square = sums(
        -active.slope * direction / 2, active.slope * (point.x - x), (point.x / state.scale) ** 2
    )
    size = jax.lax.stop_gradient(jnp.sqrt(ratio(square, state.memory.gamma)))
    noise = descent.value_noise(eps, point, state.progress, size, jnp.sqrt(jnp.abs(predicted)))
    trial = descent.attempt(flattened, point, x, predicted, noise)

    progress = descent.advance(state.progress, trial, gain, eps)
    newton = NewtonStep(direction, gain, jnp.zeros_like(x), size)
    last = descent.is_last_step(newton, jnp.sqrt(state.memory.gamma) * state.scale, point, active, progress, eps)
    state = state._replace(
        point=trial.point,
        progress=progress,
        memory=_remember(state.memory, state.scale, *_pair(flattened, active, point, trial.point)),
        length=_next_length(state.length, trial, predicted),
        count=state.count + 1,
        scale_is_fresh=state.scale_is_fresh & (point.value - trial.point.value <= noise),
        resting=last | (progress.idle >= REST_AFTER + state.count // 10),
    )
    return _rescale_if_due(flattened, state)


def _apply_inverse(memory: Memory, scale: jax.Array, g: jax.Array) -> jax.Array:
    a = project(memory.inverse, project(memory.moves, g))
    r = memory.gamma * scale * (scale * (g - combine(a, memory.changes)))
    b = combine(memory.curvatures * a - project(memory.changes, r), memory.inverse)
    return r + combine(b, memory.moves)


def _pair(flattened: Flattened, active: ActiveSet, old: Point, new: Point) -> tuple[jax.Array, jax.Array]:
    """s, and y in the variables that took part in it."""
    s = new.x - old.x
    y = new.grad - old.grad
    if not flattened.has_sides:
        return s, y
    stayed_on_side = (s == 0) & ((old.x == active.lower) | (old.x == active.upper))
    return s, jnp.where(stayed_on_side, 0, y)


def _made_conjugate(memory: Memory, s: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The pair, less its part along the one before (Vlcek and Luksan, 2012).

    On a quadratic that gives the steps of conjugate gradients, as an exact line search would, with no more evaluations.
    """
    latest = (memory.slot - 1) % len(memory.curvatures)
    s0 = jax.lax.dynamic_index_in_dim(memory.moves, latest, keepdims=False)
    y0 = jax.lax.dynamic_index_in_dim(memory.changes, latest, keepdims=False)
    curvature0 = memory.curvatures[latest]
    curvature, s_y0, s0_y = sums(s * y, s * y0, s0 * y)
    along_s = ratio(s_y0, curvature0)
    along_y = ratio(s0_y, curvature0)
    symmetric = (along_s - along_y) ** 2 * curvature0 <= ASYMMETRY**2 * curvature
    novel = along_s * along_y * curvature0 < (1 - NOVELTY) * curvature
    return s - jnp.where(symmetric & novel, along_s, 0) * s0, y - jnp.where(symmetric & novel, along_y, 0) * y0


def _remember(memory: Memory, scale: jax.Array, s: jax.Array, y: jax.Array) -> Memory:
    """The memory with a new pair in its oldest slot, which stays empty unless <s, y> > 0.

    R loses its first row and column, and so does R^-1. R gains the column S y, and R^-1 gains -R^-1 S y / <s, y>.
    """
    s, y = _made_conjugate(memory, s, y)
    moves = jax.lax.dynamic_update_index_in_dim(memory.moves, s, memory.slot, 0)
    changes = jax.lax.dynamic_update_index_in_dim(memory.changes, y, memory.slot, 0)
    products = project(moves, y)
    curvature, square = sums(s * y, (scale * y) ** 2)
    gamma = ratio(curvature, square)
    convex = (gamma > 0) & jnp.isfinite(gamma) & jnp.isfinite(1 / curvature)
    slots = len(memory.curvatures)
    here = jnp.arange(slots) == memory.slot
    kept = jnp.where(here[:, None] | here[None], 0, memory.inverse)
    column = jnp.where(here, 1, -project(kept, products)) / jnp.where(convex, curvature, 1)
    return Memory(
        moves,
        changes,
        inverse=jnp.where(here[None] & convex, column[:, None], kept),
        curvatures=jnp.where(here, curvature, memory.curvatures),
        gamma=jnp.where(convex, gamma, memory.gamma),
        slot=jnp.where(convex, (memory.slot + 1) % slots, memory.slot),
    )


def _next_length(old: jax.Array, trial: Trial, predicted: jax.Array) -> jax.Array:
    """1 after a good trial, and longer if nothing curved upwards. After a failure, the least of a parabola."""
    usable = jnp.isfinite(trial.decrease)
    parabola = ratio(predicted, 2 * (predicted - jnp.where(usable, trial.decrease, 0)))
    shorter = old * jnp.clip(jnp.where(usable, parabola, 0), *SHORTEN)
    longer = jnp.where(-trial.end_slope >= predicted, LENGTHEN * old, 1)
    after_failure = jnp.where(predicted == 0, 1, shorter)  # a trial too short to move x starts afresh
    return jnp.where(trial.accepted, longer, after_failure)


def _rescale_if_due(flattened: Flattened, state: LbfgsState) -> tuple[LbfgsState, jax.Array]:
    """Measure the scale on schedule, and before a rest. Where it has changed, the method starts afresh in it."""
    scheduled = state.count >= state.rescale_at
    due = scheduled | (state.resting & ~state.scale_is_fresh)

    def measure(old: Balance) -> Balance:
        point, scale, progress = jax.lax.stop_gradient((state.point, old.scale, state.progress))
        return jax.lax.stop_gradient(equilibrate(flattened, point, scale, descent.height(point, progress)))

    scale, changed, evaluations = rarely(due, measure, Balance(state.scale, jnp.array(False), jnp.int32(0)))
    same_gamma = state.memory.gamma * (state.scale[0] / scale[0]) ** 2
    memory = state.memory._replace(
        inverse=jnp.where(changed, 0, state.memory.inverse),
        gamma=jnp.where(changed | (same_gamma == 0), 1, same_gamma),
    )
    progress = state.progress._replace(
        least_gain=jnp.where(changed, jnp.inf, state.progress.least_gain),
        idle=jnp.where(changed, 0, state.progress.idle),
    )
    state = state._replace(
        progress=progress,
        scale=scale,
        memory=memory,
        length=jnp.where(changed, 1, state.length),
        rescale_at=jnp.where(scheduled, RESCALE_SPACING * state.count, state.rescale_at),
        scale_is_fresh=state.scale_is_fresh | due,
        resting=state.resting & ~changed,
    )
    return state, evaluations + 1
