"""Whether a point is a minimiser under a prox that couples variables.

A proximal step shows whether the point lies on the right piece of the penalty or the constraint. It cannot show a gain
in a flat direction, as its length suits the stiffest one. Newton's step on that piece does. With P the Jacobian of the
prox, which projects on the piece's tangents, and r a subgradient of the objective, its system is

    (I - P + P H P) d = -P r

All of it is in the variables u = x / scale, as far as the prox can take a step for each.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar
from jaxgd.prox import ProxFn, penalty
from jaxgd.prox.base import scaled
from jaxgd.prox.spectral import Nuclear
from jaxgd.solvers.curvature import Outlook, equilibrate, hessian, newton_by_products
from jaxgd.solvers.landscape import Landscape, Point, has_derivative, ravel
from jaxgd.solvers.vectors import finite, norm, power_of_two, random_signs, ratio, sums

RUNG = 8.0  # between the lengths of trial steps: the best of them has a third of the best gain at least
ULPS = 16  # the rounding of a value, of a prox, and of an iterate that has come to rest
SHIFT = 32  # in eps, added to Newton's system: it covers the rounding of P, which may come from an SVD
NOISE_PROBES = 3  # of random signs, so that the terms of a gradient's rounding error cannot cancel in them all
MAX_EXCUSED = 1e-4  # of the value: the most gain that the rounding of x may excuse, unless the fit is exact,
EXACT_ULPS = 32  # which it is to within so many of x

type Linear = Callable[[jax.Array], jax.Array]


class Prospect(NamedTuple):
    outlook: Outlook
    is_rounding: jax.Array  # whether that explains all its gain
    evaluations: jax.Array


class _Scaled:
    """The objective and its prox, as functions of u = x / metric."""

    def __init__(self, smooth: Landscape, prox: ProxFn, scale: jax.Array) -> None:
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


def examine(smooth: Landscape, prox: ProxFn, point: Point, height: Scalar, max_products: Scalar) -> Prospect:
    """`smooth` is the objective without its prox, and `height` a decrease that is large for it."""
    eps = smooth.eps
    scale, _, balancing = equilibrate(smooth, point, jnp.ones_like(point.x), height)
    scale = power_of_two(scale)
    problem = _Scaled(smooth, prox, scale)
    u = point.x / problem.metric
    g = problem.metric * point.grad
    value = jnp.abs(point.value) + problem.penalty(u)

    # A scale can also hide a gain, where a huge curvature soon fades. So the steps are tried without it too.
    metrics = jnp.stack([scale] if problem.own is None else [scale, jnp.ones_like(scale)])
    steps = jax.lax.map(lambda metric: _try_proximal_steps(_Scaled(smooth, prox, metric), point, value), metrics)
    by_steps = jnp.max(steps.gain)
    eta = jnp.minimum(
        steps.eta[0] / RUNG**2, 1
    )  # at a longer step, a prox that is not convex may jump to another piece
    tangent, slope, is_exact = _on_piece(problem, u, g, eta)
    # Where the gradient presses against a constraint, the rounding of u off it changes the value too.
    magnitude = value + jnp.sum(jnp.abs((g - tangent(g)) * u))
    rounding = ULPS * eps * magnitude

    H = hessian(smooth, point, scale)
    units = scale / problem.metric  # that are left in u

    def times_H(v: jax.Array) -> jax.Array:
        return problem.metric * finite(H.times(problem.metric * v))

    def times_system(w: jax.Array) -> jax.Array:
        along = tangent(units * w)
        return units * (units * w - along + tangent(times_H(along)))

    size = norm(point.x / scale)
    shift = SHIFT * (eps if is_exact and smooth.has_second_derivative else eps**0.5)
    everywhere = jnp.ones_like(u, bool)
    step, gain, products = newton_by_products(
        times_system, units * slope, everywhere, magnitude, size, shift, eps, max_products
    )

    def noise_of_slope(seed: jax.Array) -> jax.Array:
        signs = random_signs(seed, u)
        return ULPS * eps * jnp.abs(tangent(times_H(signs * u) + signs * g))

    noise = jnp.max(jax.lax.map(noise_of_slope, jnp.arange(NOISE_PROBES, dtype=jnp.int32)), axis=0)
    if not problem.knows_penalty:
        noise += ULPS * eps * jnp.abs(u) / eta

    def beyond_noise(slope: jax.Array) -> jax.Array:
        return norm(jnp.maximum(jnp.abs(slope) - units * noise, 0)) ** 2

    # Where the slope meets no curvature, the step is slope / shift.
    is_noise = (beyond_noise(units * slope) <= rounding) & (beyond_noise(shift * step) <= shift * rounding)
    is_excused = is_noise & (gain <= MAX_EXCUSED * magnitude + (EXACT_ULPS * eps * size) ** 2)
    is_rounding = (by_steps <= rounding) & ((gain <= rounding) | is_excused)

    outlook = Outlook(scale * step, jnp.maximum(gain, by_steps), jnp.zeros_like(u), size)
    return Prospect(
        outlook, is_rounding, balancing + jnp.sum(steps.trials, dtype=jnp.int32) + H.cost * (products + NOISE_PROBES)
    )


def _on_piece(problem: _Scaled, u: jax.Array, g: jax.Array, eta: jax.Array) -> tuple[Linear, jax.Array, bool]:
    """Products with P; the slope P r; and whether P is exact, and no difference."""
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
        return tangent, tangent(g + finite(jax.grad(problem.penalty)(u))), is_exact
    lost = (u - z) - eta * g
    return tangent, tangent((u - nearest) - tangent(lost)) / eta, is_exact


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
