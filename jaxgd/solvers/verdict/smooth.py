"""Whether a point is a minimiser of an objective that is smooth, but for bounds or an l1 penalty.

It is one if the decrease that Newton's step predicts is mere rounding, if trials find no lower value, and if neither a
plateau nor terms that cancel can hide one.
"""

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, where
from jaxgd.solvers.curvature import NewtonStep
from jaxgd.solvers.descent import fades
from jaxgd.solvers.digits import CANCELLATION, MAX_EXCUSED
from jaxgd.solvers.flattened import ActiveSet, Flattened, Point
from jaxgd.solvers.spectrum import FINEST
from jaxgd.solvers.vectors import sums
from jaxgd.solvers.verdict import model as models
from jaxgd.solvers.verdict import noise as noises
from jaxgd.solvers.verdict.base import VANISHED_ULPS, Known, Obstacle, Past, Verdict
from jaxgd.solvers.verdict.model import Model
from jaxgd.solvers.verdict.noise import JITTER_ULPS, Noise
from jaxgd.solvers.verdict.trials import Directions, Trials, search

MOST_OF_IT = 0.1  # of the value. Toward a minimum of 0 Newton's step gains half of it or more.


def examine(flattened: Flattened, point: Point, past: Past, max_products: Scalar, known: Known | None) -> Verdict:
    eps = flattened.eps
    active = flattened.active_set(point)
    to_sides: Scalar = 0
    if known is None:
        active, to_sides = _settled_on_sides(point, active, eps)
    model = models.build(flattened, point, active, past.height(point), max_products, known)
    newton = model.newton._replace(gain=model.newton.gain + to_sides)
    noise = noises.measure(flattened, point, active, newton.size, model.spectrum)
    sure_step, sure_gains = _beyond_rounding(point, active, model, noise, eps)
    directions = Directions(sure_step, _visible_bend(point, newton, past, eps), _seems_flat(point, noise, eps))
    trials = search(flattened, point, active, directions)

    has_lower = trials.lowest.value < point.value - noise.of_value
    at_rounding = (newton.gain <= noise.of_x) & (jnp.sum(sure_gains) <= noise.of_value) & ~has_lower
    has_vanished = past.has_vanished(point, newton.gain, eps) & (trials.lowest.value >= -past.nothing(eps))
    is_idle = _lie_on_plateau(point, directions, trials, noise, eps) | _bend_in_vain(point, active, model, eps)
    on_plateau = jnp.any(is_idle) & ~has_lower & (jnp.abs(point.value) > past.nothing(eps))
    has_lost_digits = _rounding_costs_much(point, model, eps) | _may_hide_a_direction(model, eps)
    has_lost_digits &= ~_is_scale_free(point, trials, eps)
    is_confirmed = (at_rounding | (has_vanished & _is_still(point, newton, eps))) & ~on_plateau & ~has_lost_digits
    at_minimum = is_confirmed | (has_vanished & past.is_at_origin(point, trials.at_origin, eps))

    is_unresolved, most_involved = _unresolved(point, model, sure_gains > noise.of_value, eps)
    obstacle = jnp.where((has_lost_digits | is_unresolved) & ~has_lower, Obstacle.COLLINEAR, Obstacle.UNKNOWN)
    return Verdict(
        at_minimum,
        newton.gain,
        newton.size,
        evaluations=(known is None) + model.evaluations + noises.JITTERS + trials.evaluations,
        obstacle=jnp.where(on_plateau, Obstacle.PLATEAU, obstacle),
        culprit=jnp.where(on_plateau, jnp.argmax(is_idle), most_involved),
        lower=where(has_lower & ~at_minimum & ~fades(trials.lowest.value), trials.lowest, point),
    )


def _settled_on_sides(point: Point, active: ActiveSet, eps: float) -> tuple[ActiveSet, jax.Array]:
    """Hold the variables that are all but on a side, as an average is. Also the gain of going there."""
    distance = jnp.where(active.slope > 0, point.x - active.lower, active.upper - point.x)
    gains = jnp.abs(active.slope * jnp.where(active.slope == 0, 0, distance))
    near = (active.slope != 0) & (gains <= eps * jnp.abs(point.value))
    settled = active._replace(slope=jnp.where(near, 0, active.slope), free=active.free & ~near)
    return settled, jnp.sum(jnp.where(near, gains, 0))


def _beyond_rounding(
    point: Point, active: ActiveSet, model: Model, noise: Noise, eps: float
) -> tuple[jax.Array, jax.Array]:
    """Newton's step without what rounding explains, lest a stiff direction hide a flat one; and the parts of its gain.

    Without a spectrum, the step leaves out the variables that it would only jitter.
    """
    if model.spectrum is None or noise.sure_slopes is None:
        step = model.newton.step
        step = jnp.where(jnp.abs(step) > 2 * JITTER_ULPS * eps * jnp.abs(point.x), step, 0)
        return step, -sums(active.slope * step)[0][None] / 2
    along_vectors = -noise.sure_slopes / model.spectrum.curvatures(eps)
    return jnp.where(active.free, model.spectrum.move(along_vectors), 0), -noise.sure_slopes * along_vectors / 2


def _visible_bend(point: Point, newton: NewtonStep, past: Past, eps: float) -> jax.Array:
    """The move along negative curvature that gains about as much as rounding."""
    value = jnp.abs(point.value)
    floor = jnp.where(value <= past.nothing(eps), past.nothing(eps), 0) + jnp.finfo(value.dtype).tiny / eps
    return newton.bend * jnp.sqrt(eps * value + (eps * newton.size) ** 2 + floor)


def _seems_flat(point: Point, noise: Noise, eps: float) -> jax.Array:
    """For each variable. A jitter brings a slope of eps H x, so one with H x^2 above sqrt(eps) f does not."""
    return (point.x != 0) & (noise.steepest * jnp.abs(point.x) <= eps**1.5 * jnp.abs(point.value))


def _is_still(point: Point, newton: NewtonStep, eps: float) -> jax.Array:
    """Whether Newton's step heads for a value of 0, and yet all but leaves x where it is."""
    heads_for_zero = newton.gain >= MOST_OF_IT * jnp.abs(point.value)
    return heads_for_zero & (newton.gain <= (VANISHED_ULPS * eps * newton.size) ** 2)


def _lie_on_plateau(point: Point, directions: Directions, trials: Trials, noise: Noise, eps: float) -> jax.Array:
    """The variables that have no effect here, but have one nearer to 0. Derivatives say nothing of them."""
    beyond_curvature = eps**0.25 * jnp.abs(point.value) + noise.of_x  # of which a flat variable has sqrt(eps) at most
    by_group = (trials.near <= noise.of_value) & (trials.shrunk > beyond_curvature)
    return directions.is_flat & by_group[directions.groups]


def _bend_in_vain(point: Point, active: ActiveSet, model: Model, eps: float) -> Scalar:
    """The variable that leads a clearly negative curvature, which no bound blocks.

    If the trials found nothing along it, that variable's whole effect is below rounding, as in the tail of a peak.
    """
    if (spectrum := model.spectrum) is None:
        return False
    is_blocked = jnp.any(active.free & ((point.x <= active.lower) | (point.x >= active.upper)))
    shares = jnp.abs(spectrum.vectors[:, -1])
    return (shares == jnp.max(shares)) & (spectrum.values[-1] < -(eps**0.5)) & ~is_blocked


def _is_scale_free(point: Point, trials: Trials, eps: float) -> jax.Array:
    """Whether the length of x has no effect, as in a Rayleigh quotient. Then x'Hx is 0, and no digits are lost."""
    return jnp.abs(trials.at_quarter - point.value) <= eps**0.5 * jnp.abs(point.value)


def _rounding_costs_much(point: Point, model: Model, eps: float) -> jax.Array:
    """Whether terms cancel, and the gain that their rounding would excuse is a share of the value that matters."""
    cancels = model.gross_size > CANCELLATION * model.net_size
    excusable = MAX_EXCUSED * jnp.abs(point.value) + (VANISHED_ULPS * eps * model.net_size) ** 2
    return cancels & (model.newton.gain > excusable)


def _may_hide_a_direction(model: Model, eps: float) -> jax.Array:
    """Whether terms cancel in half their digits, beside a direction in which no curvature can be seen.

    Each power of a column that lies far from 0 is nearer to the lower ones than the last. So that may be the next.
    """
    cancels = model.gross_size * eps**0.5 > model.net_size
    return cancels & (model.spectrum is None or jnp.any(jnp.abs(model.spectrum.values) <= (FINEST * eps) ** 2))


def _unresolved(point: Point, model: Model, would_gain: jax.Array, eps: float) -> tuple[Scalar, jax.Array]:
    """Whether a direction would gain whose curvature is lost in rounding; and the variable most involved."""
    if (spectrum := model.spectrum) is None:
        return False, jnp.argmax(jnp.abs(point.x * model.newton.step))
    curvatures = spectrum.curvatures(eps)
    is_unresolved = would_gain & (curvatures < eps)
    flattest = jnp.argmin(jnp.where(is_unresolved, 0, curvatures))
    return jnp.any(is_unresolved), jnp.argmax(jnp.abs(spectrum.vectors[:, flattest]))
