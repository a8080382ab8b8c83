"""Whether a point is a minimiser under a prox that couples variables.

A proximal step shows whether the point lies on the right piece of the penalty or the constraint. It cannot show a gain
in a flat direction, as its length suits the stiffest one. Newton's step on that piece does. With P the Jacobian of the
prox, which projects on the piece's tangents, and r a subgradient of the objective, its system is

    (I - P + P H P) d = -P r

All of it is in the variables u = x / scale, as far as the prox can take a step for each.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar
from jaxgd.prox import ProxFn, penalty
from jaxgd.prox.base import scaled
from jaxgd.prox.spectral import Nuclear
from jaxgd.solvers.conjugate_gradients import Linear
from jaxgd.solvers.curvature import Solved, equilibrate, hessian, newton_by_products
from jaxgd.solvers.digits import MAX_EXCUSED
from jaxgd.solvers.flattened import Flattened, Point, has_derivative, ravel
from jaxgd.solvers.vectors import finite, norm, power_of_two, random_signs, ratio, sums
from jaxgd.solvers.verdict.base import Past, Verdict

RUNG = 8.0  # between the lengths of trial steps: the best of them has a third of the best gain at least
ULPS = 16  # the rounding of a value, of a prox, and of an iterate that has come to rest
PIECE_SHIFT = 32  # in eps, added to Newton's system: it covers the rounding of P, which may come from an SVD
NOISE_PROBES = 3  # of random signs, so that the terms of a gradient's rounding error cannot cancel in them all
EXACT_ULPS = 32  # of x: a fit to within so many is exact


class _Scaled:
    """The objective and its prox, as functions of u = x / metric."""

    def __init__(self, smooth: Flattened, prox: ProxFn, scale: jax.Array) -> None:
        self.smooth = smooth
        self.given = prox
        self.own = scaled(prox, smooth.params(scale))
        self.metric = jnp.full_like(scale, jnp.min(scale)) if self.own is None else scale

    def prox(self, z: jax.Array, eta: Scalar) -> jax.Array:
        if self.own is not None:
            return ravel(self.own(self.smooth.params(z), eta))
        return ravel(self.given(self.smooth.params(self.metric * z), eta * self.metric[0] ** 2)) / self.metric

    def gradient(self, u: jax.Array) -> jax.Array:
        return self.metric * self.smooth.gradient(self.metric * u)

    def penalty(self, u: jax.Array) -> jax.Array:
        return jnp.asarray(penalty(self.given, self.smooth.params(self.metric * u)), u.dtype)

    @property
    def knows_penalty(self) -> bool:
        """A user's prox need not come with all of its penalty."""
        return self.own is not None or type(self.given) is Nuclear


class _Piece(NamedTuple):
    """The piece of the penalty or the constraint on which a point lies."""

    tangent: Linear  # P
    slope: jax.Array  # P r
    is_exact: bool  # False if P is a difference
    eta: jax.Array  # the step of the prox at which it was found


def examine(smooth: Flattened, prox: ProxFn, point: Point, past: Past, max_products: Scalar) -> Verdict:
    """`smooth` is the objective without its prox."""
    eps = smooth.eps
    scale, _, balancing = equilibrate(smooth, point, jnp.ones_like(point.x), past.height(point))
    scale = power_of_two(scale)
    problem = _Scaled(smooth, prox, scale)
    u = point.x / problem.metric
    g = problem.metric * point.grad
    value = jnp.abs(point.value) + problem.penalty(u)

    # A scale can also hide a gain, where a huge curvature soon fades. So the steps are tried without it too.
    metrics = jnp.stack([scale] if problem.own is None else [scale, jnp.ones_like(scale)])
    steps = jax.lax.map(lambda metric: _try_proximal_steps(_Scaled(smooth, prox, metric), point, value), metrics)
    # At a longer step, a prox that is not convex may jump to another piece.
    piece = _piece_at(problem, u, g, eta=jnp.minimum(steps.eta[0] / RUNG**2, 1))
    # Where the gradient presses against a constraint, the rounding of u off it changes the value too.
    magnitude = value + jnp.sum(jnp.abs((g - piece.tangent(g)) * u))

    size = norm(point.x / scale)
    newton, is_rounding = _newton_on_piece(problem, piece, point, scale, magnitude, max_products)
    at_rounding = is_rounding & (jnp.max(steps.gain) <= ULPS * eps * magnitude)
    gain = jnp.maximum(newton.gain, jnp.max(steps.gain))
    at_zero = past.has_vanished(point, gain, eps) & past.is_at_origin(point, smooth.value(0 * point.x), eps)
    evaluations = balancing + jnp.sum(steps.trials, dtype=jnp.int32) + newton.products + 1
    return Verdict(at_rounding | at_zero, gain, size, evaluations)


def _newton_on_piece(
    problem: _Scaled, piece: _Piece, point: Point, scale: jax.Array, magnitude: jax.Array, max_products: Scalar
) -> tuple[Solved, jax.Array]:
    """Newton's step, and whether rounding explains its gain: that of a value of this `magnitude`, or of the slope."""
    eps = problem.smooth.eps
    H = hessian(problem.smooth, point, scale)
    units = scale / problem.metric  # that are left in u
    size = norm(point.x / scale)

    def times_H(v: jax.Array) -> jax.Array:
        return problem.metric * finite(H.times(problem.metric * v))

    def times_system(w: jax.Array) -> jax.Array:
        along = piece.tangent(units * w)
        return units * (units * w - along + piece.tangent(times_H(along)))

    shift = PIECE_SHIFT * (eps if piece.is_exact and problem.smooth.has_second_derivative else eps**0.5)
    everywhere = jnp.ones_like(point.x, bool)
    newton = newton_by_products(
        times_system, units * piece.slope, everywhere, magnitude, size, shift, eps, max_products
    )
    noise = units * _noise_of_slope(problem, piece, point, times_H)
    rounding = ULPS * eps * magnitude

    def beyond_noise(slope: jax.Array) -> jax.Array:
        return norm(jnp.maximum(jnp.abs(slope) - noise, 0)) ** 2

    flat_slope = newton.shift * newton.step  # where the slope meets no curvature, the step is slope / shift
    is_noise = (beyond_noise(units * piece.slope) <= rounding) & (beyond_noise(flat_slope) <= newton.shift * rounding)
    is_excused = is_noise & (newton.gain <= MAX_EXCUSED * magnitude + (EXACT_ULPS * eps * size) ** 2)
    return newton._replace(products=H.cost * (newton.products + NOISE_PROBES)), (newton.gain <= rounding) | is_excused


def _noise_of_slope(problem: _Scaled, piece: _Piece, point: Point, times_H: Linear) -> jax.Array:
    """What the rounding of u, and of the gradient itself, can do to each entry of P r."""
    u = point.x / problem.metric
    g = problem.metric * point.grad

    def probe(seed: jax.Array) -> jax.Array:
        signs = random_signs(seed, u)
        return jnp.abs(piece.tangent(times_H(signs * u) + signs * g))

    terms = jnp.max(jax.lax.map(probe, jnp.arange(NOISE_PROBES, dtype=jnp.int32)), axis=0)
    if not problem.knows_penalty:  # then the slope is a difference of points
        terms += jnp.abs(u) / piece.eta
    return ULPS * problem.smooth.eps * terms


def _piece_at(problem: _Scaled, u: jax.Array, g: jax.Array, eta: jax.Array) -> _Piece:
    z = u - eta * g
    prox = functools.partial(problem.prox, eta=eta)
    if is_exact := has_derivative(prox, z):
        nearest, tangent = jax.linearize(prox, z)
    else:
        nearest = prox(z)

        def tangent(v: jax.Array) -> jax.Array:
            h = problem.smooth.eps**0.5 * ratio(norm(z), norm(v))
            return ratio(prox(z + h * v) - nearest, h)

    if problem.knows_penalty:  # then even one that is lost in the rounding of z counts
        return _Piece(tangent, tangent(g + finite(jax.grad(problem.penalty)(u))), is_exact, eta)
    lost = (u - z) - eta * g
    return _Piece(tangent, tangent((u - nearest) - tangent(lost)) / eta, is_exact, eta)


class _Rung(NamedTuple):
    eta: jax.Array  # of the next trial
    climbs: jax.Array  # whether a longer step is worth a trial
    gain: jax.Array  # the largest so far
    trials: jax.Array


def _try_proximal_steps(problem: _Scaled, point: Point, value: jax.Array) -> _Rung:
    """The last rung of a ladder of proximal steps, with the most that any of them surely gains.

    By the definition of a prox, the move d = prox(u - eta g, eta) - u gains at least

        (|d|^2 / eta - <g(u + d) - g(u), d>) / 2

    on a quadratic. That needs neither the penalty nor a derivative of the prox. eta climbs from the shortest step that
    could gain more than rounding, up to 1 / curvature.
    """
    eps = problem.smooth.eps
    u = point.x / problem.metric
    g = problem.metric * point.grad
    least = eps * (value + jnp.sum(jnp.abs(g * u)))
    size = norm(u)
    slope = norm(g)
    shortest = finite(ratio(ratio(least, slope), slope))
    shortest = jnp.where(shortest > 0, shortest, eps)

    def climb(old: _Rung) -> _Rung:
        eta = old.eta
        move = problem.prox(u - eta * g, eta) - u
        length = norm(move)
        change = problem.gradient(u + move) - g
        curvature = ratio(sums(change * ratio(move, length))[0], length)
        is_visible = length > ULPS * eps * (size + eta * slope)
        gain = jnp.where(is_visible, length * (length / eta - curvature * length) / 2, 0)
        overshot = is_visible & (eta * curvature >= 1)
        climbs = ~overshot & (eta * eps**2 < shortest) & jnp.isfinite(eta * slope)
        return _Rung(RUNG * eta, climbs, jnp.fmax(gain, old.gain), old.trials + 1)

    first = _Rung(shortest, jnp.array(True), jnp.zeros_like(shortest), jnp.int32(1))
    return jax.lax.while_loop(lambda rung: rung.climbs, climb, first)
