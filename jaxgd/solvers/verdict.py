"""Whether a point is a minimiser, as far as rounding can tell. The answer is the same in any units.

It is one if the decrease that Newton's step predicts is within the rounding of the value, and if trials along that
step, and along any negative curvature, find no lower value. The rounding is measured, by moving x a few ulps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, largest
from jaxgd.prox import ProxFn
from jaxgd.solvers import proximal, spectrum
from jaxgd.solvers.curvature import Outlook, equilibrate, hessian, newton_by_products
from jaxgd.solvers.landscape import Face, Landscape, Point, is_separable, ravel
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.vectors import finite, norm, random_signs

JITTERS = 6  # values that measure the noise
JITTER_ULPS = 2
JUMP_ULPS = 1000  # a jitter that changes the value by this much has crossed a jump, and shows no rounding
NOISE_MARGIN = 8  # a gain within this many times the measured noise is rounding
NEWTON_LENGTHS = (1.0, 8.0)  # the curvature may fade along the step
BEND_GAINS = (1e3, 1e6)  # trials along negative curvature are long enough to gain these multiples of rounding
VANISHED_ULPS = 256  # a value has vanished below (this eps)^2 of the first
VANISHED_X = 10  # and x below this many sqrt(eps) of the largest so far
MOST_OF_IT = 0.1  # a gain of this share of the value points to a minimum of 0
HUGE = 0.8  # beyond this power of the largest float, a gradient may have underflowed
SHIFT = 4  # in eps, added to the scaled Hessian so that a redundant variable leaves it positive definite


class Verdict(NamedTuple):
    at_minimum: jax.Array
    gain: jax.Array  # what the curvature still promises
    size: jax.Array  # as in `Outlook`
    evaluations: jax.Array


class Past(NamedTuple):
    """What a run has seen, by which to tell a minimum of exactly 0, whose rounding shrinks without end."""

    first_value: Scalar
    largest_x: Scalar

    def nothing(self, eps: float) -> jax.Array:
        """A value that has vanished beside the first."""
        return (VANISHED_ULPS * eps) ** 2 * jnp.abs(self.first_value)


class Known(NamedTuple):
    """What a method has already learnt of the point that it reports."""

    point: Point
    scale: jax.Array  # of each variable, from the curvature
    outlook: Outlook | None  # None if it has not solved Newton's system


class Trials(NamedTuple):
    noise: jax.Array  # of the value
    lowest: jax.Array  # of the values along the outlook's directions
    at_origin: jax.Array  # the value at x = 0
    evaluations: int


def examine(
    objective: Objective,
    prox: ProxFn | None,
    params: Tree,
    past: Past,
    max_products: Scalar,
    known: Known | None = None,
) -> Verdict:
    """The verdict on `params`. `known` is what the solver already knows there."""
    separable = is_separable(prox, [leaf.dtype for leaf in jax.tree.leaves(params)])
    landscape = Landscape(objective, prox if separable else None, params)
    point = landscape.point(ravel(params)) if known is None else known.point
    if prox is None or separable:
        verdict = _by_curvature(landscape, point, past, max_products, known)
    else:
        verdict = _by_proximal_steps(landscape, prox, point, past, max_products)
    huge = float(jnp.finfo(point.x.dtype).max) ** HUGE
    in_range = (jnp.abs(point.value) < huge) & (norm(point.x) < huge)
    return verdict._replace(at_minimum=verdict.at_minimum & in_range)


def _by_curvature(landscape: Landscape, point: Point, past: Past, max_products: Scalar, known: Known | None) -> Verdict:
    face = landscape.face(point)
    outlook, evaluations = _outlook(landscape, point, face, past, max_products, known)
    trials = _try_values(landscape, point, face, outlook, past)
    rounding = NOISE_MARGIN * trials.noise
    at_rounding = (outlook.gain <= rounding) & (trials.lowest >= point.value - rounding)
    has_arrived = _is_still(point, outlook, landscape.eps) | _is_at_origin(point, trials.at_origin, past, landscape.eps)
    at_zero = (
        _has_vanished(point, outlook, past, landscape.eps)
        & has_arrived
        & (trials.lowest >= -past.nothing(landscape.eps))
    )
    return Verdict(at_rounding | at_zero, outlook.gain, outlook.size, evaluations + trials.evaluations)


def _by_proximal_steps(smooth: Landscape, prox: ProxFn, point: Point, past: Past, max_products: Scalar) -> Verdict:
    """The verdict under a prox that couples variables."""
    height = jnp.abs(point.value) + jnp.abs(past.first_value)
    outlook, is_rounding, evaluations = proximal.examine(smooth, prox, point, height, max_products)
    at_origin = smooth.value(jnp.zeros_like(point.x))
    at_zero = _has_vanished(point, outlook, past, smooth.eps) & _is_at_origin(point, at_origin, past, smooth.eps)
    return Verdict(is_rounding | at_zero, outlook.gain, outlook.size, evaluations + 1)


def _has_vanished(point: Point, outlook: Outlook, past: Past, eps: float) -> jax.Array:
    """Whether the value is nothing beside the first, on its way to a minimum of exactly 0.

    A poor start makes any value look small. So x must also be all but still, or all but at an origin where f is 0.
    """
    return (jnp.abs(point.value) <= past.nothing(eps)) & (outlook.gain <= past.nothing(eps))


def _is_still(point: Point, outlook: Outlook, eps: float) -> jax.Array:
    points_to_zero = outlook.gain >= MOST_OF_IT * jnp.abs(point.value)
    return points_to_zero & (outlook.gain <= (VANISHED_ULPS * eps * outlook.size) ** 2)


def _is_at_origin(point: Point, at_origin: jax.Array, past: Past, eps: float) -> jax.Array:
    is_near = largest(point.x) <= VANISHED_X * eps**0.5 * past.largest_x
    return is_near & (jnp.abs(at_origin) <= eps * jnp.abs(point.value))


def _outlook(
    landscape: Landscape, point: Point, face: Face, past: Past, max_products: Scalar, known: Known | None
) -> tuple[Outlook, jax.Array]:
    """What the curvature promises, and the evaluations that it took to learn that."""
    if known is not None and known.outlook is not None:
        return known.outlook, jnp.int32(0)
    if known is not None:
        return _by_conjugate_gradients(landscape, point, face, known.scale, max_products)
    face, settling = _settle_on_sides(point, face, landscape.eps)
    height = jnp.abs(point.value) + jnp.abs(past.first_value)
    scale = jnp.ones_like(point.x)
    balancing = jnp.int32(0)
    is_dense = point.x.size <= spectrum.DENSE_LIMIT
    if not (is_dense and landscape.has_second_derivative):  # an exact, dense Hessian shows its own scale
        scale, _, balancing = equilibrate(landscape, point, scale, height)
    if is_dense:
        model = spectrum.decompose(landscape, point, face, scale, jnp.inf, height)
        outlook = spectrum.outlook(model, point.x, landscape.eps)
        products = model.evaluations
    else:
        outlook, products = _by_conjugate_gradients(landscape, point, face, scale, max_products)
    return outlook._replace(gain=outlook.gain + settling), 1 + balancing + products


def _settle_on_sides(point: Point, face: Face, eps: float) -> tuple[Face, jax.Array]:
    """The face with the variables held that are all but on a side, as an average is; and the gain of going there."""
    distance = jnp.where(face.slope > 0, point.x - face.lower, face.upper - point.x)
    gains = jnp.abs(face.slope * jnp.where(face.slope == 0, 0, distance))
    near = (face.slope != 0) & (gains <= eps * jnp.abs(point.value))
    settled = face._replace(slope=jnp.where(near, 0, face.slope), free=face.free & ~near)
    return settled, jnp.sum(jnp.where(near, gains, 0))


def _by_conjugate_gradients(
    landscape: Landscape, point: Point, face: Face, scale: jax.Array, max_products: Scalar
) -> tuple[Outlook, jax.Array]:
    """The outlook from products alone."""
    eps = landscape.eps
    H = hessian(landscape, point, scale)
    size = norm(point.x / scale)
    shift = SHIFT * (eps if landscape.has_second_derivative else eps**0.5)
    free_scale = jnp.where(face.free, scale, 0)

    def times(v: jax.Array) -> jax.Array:
        return free_scale * finite(H.times(free_scale * v))

    slope = free_scale * face.slope
    step, gain, products = newton_by_products(times, slope, face.free, point.value, size, shift, eps, max_products)
    return Outlook(free_scale * step, gain, jnp.zeros_like(scale), size), H.cost * products


def _try_values(landscape: Landscape, point: Point, face: Face, outlook: Outlook, past: Past) -> Trials:
    """The values at a few points near x, and at the origin. One loop takes them, so the objective compiles once."""
    eps = landscape.eps
    value = jnp.abs(point.value)
    floor = jnp.where(value <= past.nothing(eps), past.nothing(eps), 0) + jnp.finfo(value.dtype).tiny / eps
    bend = outlook.bend * jnp.sqrt(eps * value + (eps * outlook.size) ** 2 + floor)

    # Each row weighs x, a jitter, Newton's step and the bend.
    jitters = [(1, (-1) ** k * JITTER_ULPS * eps * (1 + k / JITTERS), 0, 0) for k in range(JITTERS)]
    descents: list[tuple[float, ...]] = [(1, 0, length, 0) for length in NEWTON_LENGTHS]
    if point.x.size <= spectrum.DENSE_LIMIT:
        descents += [(1, 0, 0, sign * gain**0.5) for gain in BEND_GAINS for sign in (1, -1)]
    weights = jnp.array([*jitters, *descents, (0, 0, 0, 0)], point.x.dtype)

    def value_at(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        seed, (of_x, of_jitter, of_step, of_bend) = row
        jitter = jnp.where(face.free, point.x * random_signs(seed, point.x), 0)
        move = of_jitter * jitter + of_step * finite(outlook.step) + of_bend * finite(bend)
        return landscape.value(face.clip(of_x * point.x + move))

    values = jax.lax.map(value_at, (jnp.arange(len(weights), dtype=jnp.int32), weights))
    values = jnp.where(jnp.isnan(values), jnp.inf, values)
    changes = jnp.abs(values[:JITTERS] - point.value)
    jump = JUMP_ULPS * eps * (value + outlook.size**2)
    noise = jnp.maximum(jnp.max(jnp.where(changes < jump, changes, 0)), eps * value)
    return Trials(noise, jnp.min(values[JITTERS:-1]), values[-1], len(weights))
