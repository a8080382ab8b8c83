"""A subspace Newton method for a linear model with a smooth loss (after Narkiss and Zibulevsky's SESOP, 2005).

    p  = -M^-1 grad f(w) for a preconditioner M, or under l1 the proximal Newton direction
    w+ = w + t (a p + b (w - w_before))

(a, b) is Newton's step in that plane, and t comes from a line search. The margins of w and of the last move are kept,
so neither takes a product with X. A step takes two: X p, and the correlations of the new slopes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, where
from jaxgd.problems.linear import certificate
from jaxgd.problems.linear.arithmetic import epsilon, sums
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.solvers.control import when
from jaxgd.solvers.linear import hessian, preconditioner, rounding, working_set
from jaxgd.solvers.linear.hessian import Hessian
from jaxgd.solvers.linear.preconditioner import Preconditioner
from jaxgd.solvers.linear.search import Move, line_search, plane_step

MAX_MARGIN_ERROR = 16  # the margins are computed afresh once they may be this many times less accurate than X w


class Iterate(NamedTuple):
    """What one step hands to the next."""

    at: Point  # its margins are measured from an anchor: see `point`
    last: Move
    curvature: Preconditioner | Hessian | None  # None where each step forms its own
    drift: jax.Array  # the change of the rows' curvatures since that was built, as a fraction of them
    margin_error: jax.Array  # bounds the rounding that the cached margins have gathered, in units of eps
    steps: jax.Array


class Work(NamedTuple):
    """What a step did."""

    gain: jax.Array  # the decrease of F that its slope predicted
    passes: jax.Array  # over the data


def start(risk: Risk, w: jax.Array) -> Iterate:
    risk, anchor = _anchored(risk)
    zeros = jnp.broadcast_to(0 * risk.y, (risk.outputs, len(risk.y)))  # sharded as the rows are
    at = risk.point(w, when(jnp.any(w != 0), lambda _: risk.margins(w), zeros) - anchor)
    curvature = preconditioner.blank(risk) if risk.l1 is None else working_set.blank(risk)
    zero = jnp.zeros((), w.dtype)
    return Iterate(at, Move(jnp.zeros_like(w), zeros), curvature, zero + jnp.inf, zero, jnp.int32(0))


def _anchored(risk: Risk) -> tuple[Risk, Scalar]:
    """The risk for margins that are measured from an anchor; and the anchor.

    For a loss of the residual it is y. A small residual has finer digits than its margin, and the slopes need them.
    """
    if risk.loss.of_residual:
        return risk.replace(y=0 * risk.y), risk.y
    return risk, 0


def point(risk: Risk, it: Iterate) -> Point:
    """The iterate's point, with margins measured from 0."""
    return it.at._replace(z=it.at.z + _anchored(risk)[1])


def step(given: Risk, it: Iterate) -> tuple[Iterate, Work]:
    risk, _ = _anchored(given)
    it, p, passes = _direction(risk, it)
    p = jnp.where(jnp.isfinite(p), p, 0)
    g = risk.gradient(it.at)
    move = _with_momentum(risk, it, g, Move(p, risk.margins(p)))
    t, slope = line_search(risk, it.at, g, _damped_ridge(risk, it.at, move.w), move)
    it = moved(given, it._replace(steps=it.steps + 1), move.times(t))
    return it, Work(jnp.where(t > 0, -t * slope / 2, 0), passes + 1)


def _direction(risk: Risk, it: Iterate) -> tuple[Iterate, jax.Array, jax.Array]:
    """The iterate with its curvature brought up to date, the direction p, and the passes over the data for both."""
    curvature = it.curvature
    is_new = jnp.array(False)
    if isinstance(curvature, Preconditioner):
        curvature, is_new = preconditioner.renewed(risk, curvature, it.drift, it.at, it.steps)
        p = preconditioner.direction(risk, curvature, it.at.w, risk.gradient(it.at))
        passes = preconditioner.passes(risk, curvature)
    else:
        if curvature is not None:
            curvature, is_new = working_set.renewed(risk, curvature, it.drift, it.at, it.steps)
        p, passes = working_set.direction(risk, curvature, it.at, it.steps)
    return it._replace(curvature=curvature, drift=jnp.where(is_new, 0, it.drift)), p, passes + is_new


def _with_momentum(risk: Risk, it: Iterate, g: jax.Array, p: Move) -> Move:
    """The move in the plane of p and the last one. Under l1 that helps only once the signs have settled."""
    w = it.at.w
    ridge = _damped_ridge(risk, it.at, p.w)
    if risk.l1 is None:
        return plane_step(risk, it.at, g, ridge, p, it.last)
    keeps_sign = (jnp.sign(w + p.w) == jnp.sign(w)) & ((w != 0) | (it.last.w == 0))
    settled = jnp.all(keeps_sign | (risk.lasso == 0))
    return where(settled, plane_step(risk, it.at, g + risk.lasso * jnp.sign(w), ridge, p, it.last), p)


def _damped_ridge(risk: Risk, at: Point, p: jax.Array) -> jax.Array:
    """l2, and a trace more to search along p with.

    Along collinear columns X p is mere rounding, which the trace keeps the search from fitting. Without a penalty it
    would also hold back real progress along columns that are only nearly so, so it goes where the slope is no rounding.
    """
    trace = rounding.damping(risk, at)
    if risk.penalises_all is not True:
        slope, noise = sums(risk.least_subgradient(at) * p, rounding.of_gradient(risk, at) * jnp.abs(p))
        trace = jnp.where((-slope > noise) & jnp.logical_not(risk.certified), epsilon(p) * trace, trace)
    return risk.ridge + trace


def moved(risk: Risk, it: Iterate, move: Move) -> Iterate:
    """The iterate after `move`, with the slopes of this risk's loss."""
    risk, anchor = _anchored(risk)
    w = it.at.w + move.w
    size, length = map(jnp.sqrt, sums((w * risk.feature_sizes) ** 2, (move.w * risk.feature_sizes) ** 2))
    margin_error = it.margin_error + (size + length) / 2
    stale = margin_error > MAX_MARGIN_ERROR * size
    z = when(stale, lambda _: risk.margins(w) - anchor, it.at.z + move.z)
    at = _with_balanced_slopes(risk, w, z) if risk.intercept else risk.point(w, z)
    drift = it.drift
    if it.curvature is not None:
        now = hessian.curvatures(risk, at)
        change, total = sums(jnp.abs(now - hessian.curvatures(risk, it.at)), now)
        drift += jnp.where(total > 0, change / total, 0)
        if risk.loss.levels_off and not risk.penalises_all:  # a few flat rows may hold all the curvature of a feature
            drift += jnp.where(risk.certified, 0, risk.loss.trust_radius * jnp.max(jnp.abs(move.z)))
    return Iterate(at, move, it.curvature, drift, jnp.where(stale, 0, margin_error), it.steps)


def _with_balanced_slopes(risk: Risk, w: jax.Array, z: jax.Array) -> Point:
    """The point after a small Newton step of the intercept, which gives the slopes the mean 0 that certifies."""
    theta = risk.loss.slope(z, risk.y)
    shift = certificate.intercept_step(risk, theta)
    shift = jnp.where(jnp.max(jnp.abs(shift)) < risk.loss.trust_radius, shift, 0)
    theta += risk.loss.hessian_product(theta, risk.y, shift)
    return Point(w + shift * risk.extended(0, 1), z + shift, theta, risk.correlations(theta))
