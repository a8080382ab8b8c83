"""Newton's method in a trust region, for few variables. It takes the same steps in any units.

Each step forms the Hessian, scales each variable by it (More, 1978), and tries the step of `trust_region`. The radius
follows the ratio of the actual to the predicted decrease. A long, curved valley needs more, so there are three phases:

    descent    An ordinary step.
    detour     A straight step climbs the valley's wall. So a trial that failed may be followed by short steps back to
               the floor (the watchdog of Chamberlain, Powell, Lemarechal and Pedersen, 1982).
    survey     The curvature along the floor may be lost in rounding while the slope is not. So before the method
               rests, it tries long steps in such directions, first down their slope and then against it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import where
from jaxgd.solvers import descent
from jaxgd.solvers.curvature import NewtonStep
from jaxgd.solvers.descent import Progress, Trial
from jaxgd.solvers.flattened import ActiveSet, Flattened, Point
from jaxgd.solvers.spectrum import FINEST, Spectrum, decompose, newton_step, unmeasured
from jaxgd.solvers.trust_region import Proposal, propose
from jaxgd.solvers.vectors import norm, ratio

MOST_VARIABLES = 12  # a step takes a Hessian-vector product for each. With more, L-BFGS is done sooner.

# The radius follows Algorithm 4.1 of Nocedal and Wright (2006).
POOR = 0.25  # below this ratio of actual to predicted decrease it shrinks by the same factor,
GOOD = 0.75  # and above this one it doubles

# The rest were chosen on the problems of `benchmarks/robustness.py`.
EXACT = 0.02  # at a ratio this near to 1 the radius leaps,
LEAP = 8.0  # by this factor
FIRST_RADIUS = 0.1  # of |x|: a long first step may land on a plateau
WIDEST = 0.5  # of |x|, for the same reason, unless the model has just been exact
NARROWEST = 0.01  # in ulps of |x|: a shorter radius moves nothing, and starts afresh
SCALE_GROWTH = 1.1  # the most in one step, lest a variable whose curvature fades run off

CRAWL = 0.02  # a detour is worth its steps where a trial promises less than this share of the value
DETOUR_STEPS = 8  # the most
DETOUR_RADIUS = 0.03  # of the trial that started it
RECOVERY = 0.5  # the share of its excess value that each step of a detour may leave
SURVEY_RADIUS = 1e-3  # of |x|: a survey ends once its steps are this short

REST_AFTER = 12  # idle steps, in which the radius can shrink through the digits of a float32
GIVE_UP_AFTER = 60  # and through those of a float64, twice


class Detour(NamedTuple):
    """A trial that went uphill, from which the next steps may yet get below the last accepted point."""

    point: Point  # where the next step starts: the last accepted point if there is no detour
    steps: jax.Array  # since that point
    predicted: jax.Array  # by the first of them
    length: jax.Array  # of the first of them
    surveys: jax.Array  # whether that was a step of a survey


class NewtonState(NamedTuple):
    point: Point
    detour: Detour
    progress: Progress
    scale: jax.Array
    radius: jax.Array
    count: jax.Array  # type: ignore[assignment]  # of the steps
    spectrum: Spectrum  # before the latest step
    turns_back: jax.Array  # whether a survey goes against its slope, whose sign may be rounding
    rescales: jax.Array  # whether the scale may grow freely: at the start, and near the end, for a true model
    resting: jax.Array  # whether the latest step was too short to matter, or failed after many that gained nothing

    def moved_to(self, point: Point) -> NewtonState:
        """It starts afresh there."""
        fresh = _at(point, self.progress.after_leap(self.point, point))
        return fresh._replace(scale=self.scale, count=self.count, spectrum=self.spectrum)


class Phase(NamedTuple):
    """Of one step."""

    is_detour: jax.Array
    surveyed: jax.Array  # for each eigenvector, whether the step surveys it

    @property
    def is_descent(self) -> jax.Array:
        return ~self.is_detour & ~jnp.any(self.surveyed)


def init(point: Point, active: ActiveSet) -> NewtonState:
    return _at(point, descent.no_progress(point, active))


def _at(point: Point, progress: Progress) -> NewtonState:
    zero = jnp.zeros_like(point.value)
    return NewtonState(
        point=point,
        detour=Detour(point, jnp.int32(0), zero, zero, jnp.array(False)),
        progress=progress,
        scale=jnp.ones_like(point.x),
        radius=zero,
        count=jnp.int32(0),
        spectrum=unmeasured(jnp.ones_like(point.x)),
        turns_back=jnp.array(False),
        rescales=jnp.array(True),
        resting=jnp.array(False),
    )


def step(flattened: Flattened, state: NewtonState) -> tuple[NewtonState, jax.Array]:
    """One trial, and the evaluations that it took."""
    eps = flattened.eps
    here = state.detour.point
    active = flattened.active_set(here)
    height = descent.height(here, state.progress)
    longest = jnp.where(state.rescales, jnp.inf, SCALE_GROWTH * state.scale)
    spectrum = decompose(flattened, here, active, state.scale, longest, height)
    newton, phase = _plan(state, spectrum, eps)

    model = _model_to_follow(spectrum, phase, state.turns_back)
    radius = _usable_radius(state.radius, here, active, model, height, eps)
    proposal = _proposal(flattened, state, active, model, phase, radius)

    # Outside a descent the move is long and bent, and only values can weigh it.
    noise = jnp.where(phase.is_descent, descent.value_noise(eps, here, state.progress, newton.size, proposal.length), 0)
    is_last = phase.is_descent & descent.is_last_step(newton, spectrum.scale, here, active, state.progress, eps)
    may_rise = jnp.where(is_last, -jnp.inf, _allowed_rise(state, proposal))
    trial = descent.attempt(flattened, state.point, proposal.x, proposal.predicted, noise, may_rise)

    progress = descent.advance(state.progress, trial, newton.gain, eps)
    detour = _next_detour(state.detour, phase, proposal, trial)
    turns_back = detour.surveys & _turns_back(state.turns_back, trial)
    keeps_radius = (detour.steps > 0) | turns_back
    next_radius = _next_radius(radius, proposal, trial, norm(trial.point.x / spectrum.scale))
    is_spent = is_last | (phase.is_descent & ~trial.accepted & (progress.idle >= REST_AFTER))
    has_true_scale = jnp.all(spectrum.scale < (1 - descent.STEP_ULPS * eps) * longest)
    new = NewtonState(
        point=where(trial.accepted, trial.point, state.point),
        detour=detour,
        progress=progress,
        scale=jnp.where(phase.is_detour & ~trial.accepted, state.scale, spectrum.scale),
        radius=jnp.where(keeps_radius, radius, next_radius),
        count=state.count + 1,
        spectrum=jax.lax.stop_gradient(spectrum),
        turns_back=turns_back,
        rescales=is_spent | (newton.gain <= descent.VALUE_ULPS * eps * jnp.abs(here.value)),
        resting=is_spent & has_true_scale,
    )
    return new, spectrum.evaluations + 1


def _plan(state: NewtonState, spectrum: Spectrum, eps: float) -> tuple[NewtonStep, Phase]:
    """Newton's step, and the phase. A survey waits until the directions of sure curvature have no more to give."""
    is_detour = state.detour.steps > 0
    newton = jax.lax.stop_gradient(newton_step(spectrum, state.detour.point.x, eps))
    newton = newton._replace(gain=jnp.where(is_detour, jnp.inf, newton.gain))

    is_faint = (jnp.abs(spectrum.values) < FINEST * eps) & (spectrum.slopes != 0)
    noise = descent.value_noise(eps, state.point, state.progress, newton.size, length=newton.size)
    has_room = state.radius > SURVEY_RADIUS * newton.size
    return newton, Phase(is_detour, is_faint & (newton.gain <= noise) & has_room)


def _model_to_follow(spectrum: Spectrum, phase: Phase, turns_back: jax.Array) -> Spectrum:
    """A surveyed direction has no curvature, so that the step goes as far along it as the radius allows."""
    slopes = jnp.where(phase.surveyed & turns_back, -spectrum.slopes, spectrum.slopes)
    return spectrum._replace(values=jnp.where(phase.surveyed, 0, spectrum.values), slopes=slopes)


def _usable_radius(
    radius: jax.Array, point: Point, active: ActiveSet, spectrum: Spectrum, height: jax.Array, eps: float
) -> jax.Array:
    """`radius`; or a fresh one at the start, and whenever it has become too short to move x."""
    size = norm(jnp.where(active.free, point.x / spectrum.scale, 0))
    fresh = FIRST_RADIUS * jnp.maximum(size, norm(spectrum.slopes))
    fresh = jnp.where(fresh > 0, fresh, jnp.sqrt(jnp.where(height > 0, height, 1)))  # at a stationary origin
    return jnp.where(radius > NARROWEST * eps * size, radius, fresh)


def _proposal(
    flattened: Flattened, state: NewtonState, active: ActiveSet, model: Spectrum, phase: Phase, radius: jax.Array
) -> Proposal:
    """The steps of a detour are short, and are judged by what the trial that started it had predicted."""
    detour = state.detour
    reach = jnp.where(phase.is_detour, DETOUR_RADIUS * detour.length, radius)
    proposal = propose(flattened, detour.point.x, active, model, reach, state.count)
    return where(phase.is_detour, Proposal(proposal.x, detour.predicted, detour.length), proposal)


def _allowed_rise(state: NewtonState, proposal: Proposal) -> jax.Array:
    """How far above the last accepted value a trial may end, and still start a detour or go on with one."""
    crawls = (proposal.predicted > 0) & (proposal.predicted < CRAWL * jnp.abs(state.point.value))
    to_start = jnp.where(crawls, jnp.inf, -jnp.inf)
    excess = state.detour.point.value - state.point.value
    to_go_on = jnp.where(state.detour.steps < DETOUR_STEPS, RECOVERY * excess, -jnp.inf)
    return jnp.where(state.detour.steps == 0, to_start, to_go_on)


def _next_detour(old: Detour, phase: Phase, proposal: Proposal, trial: Trial) -> Detour:
    went_uphill = trial.moved & ~trial.accepted
    surveys = jnp.where(phase.is_detour, old.surveys, jnp.any(phase.surveyed))
    return Detour(trial.point, jnp.where(went_uphill, old.steps + 1, 0), proposal.predicted, proposal.length, surveys)


def _turns_back(went_back: jax.Array, trial: Trial) -> jax.Array:
    """Whether the next step of a survey goes against its slope. It keeps its way on a detour, and else changes it."""
    return ~trial.accepted & jnp.where(trial.moved, went_back, ~went_back)


def _next_radius(radius: jax.Array, proposal: Proposal, trial: Trial, size: jax.Array) -> jax.Array:
    quality = jnp.where(trial.accepted, ratio(trial.decrease, proposal.predicted), 0)
    grown = jnp.where(quality > GOOD, jnp.maximum(radius, 2 * proposal.length), radius)
    leapt = jnp.maximum(radius, LEAP * proposal.length)
    longer = jnp.where(jnp.abs(quality - 1) < EXACT, leapt, jnp.minimum(grown, WIDEST * size))
    return jnp.where(quality < POOR, POOR * proposal.length, longer)
