"""Duality gaps of linear models.

Write F(w) = mean_i l(z_i) + h(w) with z = X w. Take any slopes theta, one for each row, and v = mean_i theta_i x_i.
With an intercept theta must have mean 0. Then Fenchel's inequality, applied to l and to h, gives

    F(w) - min F <= mean_i [l(z_i) + l*(theta_i) - theta_i z_i] + [h(w) + h*(-v) + <v, w>].

Both brackets, the slacks, are sums of terms >= 0. They vanish at the minimiser when theta = l'(z).
"""

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar
from jaxgd._user_code import jit
from jaxgd.problems.linear.arithmetic import epsilon, product, sums
from jaxgd.problems.linear.risk import Point, Risk

CORRELATION_ULPS = 4  # the rounding of an entry of v, in units of eps times the size of its terms


def duality_gap(risk: Risk, at: Point, value: jax.Array) -> jax.Array:
    """F(w) less the dual's value, given value = F(w). With the `allowance` added it bounds F(w) - min F.

    It is inf unless every feature has a penalty.
    """
    if risk.penalises_all is False:
        return jnp.full_like(value, jnp.inf)
    of_penalty, shrinkage = penalty_slack(risk, at)
    gap = loss_slack(risk, at.z, shrinkage * at.theta) + of_penalty
    gap = jnp.maximum(gap, 0) * (1 + 8 * epsilon(gap) ** 0.5)  # the slacks' own sums are rounded too
    if risk.intercept:
        gap = jnp.where(_has_mean_zero(risk, at), gap, jnp.inf)
    gap = jnp.fmin(gap, value - risk.floor)  # theta = 0 is always allowed
    return jnp.where(risk.certified & ~jnp.isnan(gap), jnp.maximum(gap, 0), jnp.inf)


def loss_slack(risk: Risk, z: jax.Array, theta: jax.Array) -> jax.Array:
    """mean_i l(z_i) + l*(theta_i) - theta_i z_i."""
    (slack,) = risk.means(risk.loss.value(z, risk.y) + risk.loss.conjugate(theta, risk.y) - jnp.sum(theta * z, 0))
    return slack


@jit
def penalty_slack(risk: Risk, at: Point) -> tuple[jax.Array, Scalar]:
    """h(w) + h*(-c v) + <c v, w>, and the factor c <= 1 by which the slopes are shrunk for it.

    For one weight, h*(-v) = max(|v| - l1, 0)^2 / (2 l2). So where l2 is 0, c must bring |c v| down to l1. Where l2 is
    merely small, that can be the better choice too.
    """
    d = risk.X.shape[1]
    (mean_square,) = risk.means(at.theta**2)
    rounding = CORRELATION_ULPS * epsilon(at.v) * jnp.sqrt(mean_square)[:, None] * risk.sizes
    w = at.w[:, :d]
    v = at.v[:, :d]
    l1 = risk.lasso[:d]
    l2 = risk.ridge[:d]
    # In a large column the rounding of v can dwarf the penalty. Slopes within rounding of these would cancel it.
    optimal = jnp.where(w == 0, jnp.clip(v, -l1, l1), -l2 * w - l1 * jnp.sign(w))
    v = jnp.where(risk.self_certifying & (jnp.abs(v - optimal) <= rounding), optimal, v)
    if risk.l1 is None:
        return sums((l2 * w + v) ** 2 / (2 * l2))[0], 1.0

    overshoot = (jnp.abs(v) - jnp.minimum(rounding, l1 / 10)) / l1

    def shrunk_for(features: jax.Array) -> tuple[jax.Array, jax.Array]:
        c = 1 / jnp.max(jnp.where(features, overshoot, 1), initial=1)
        absorbed = jnp.clip(c * v, -l1, l1)  # by the subgradient of the l1 term
        of_l2 = jnp.where(features, l2 / 2 * w**2, (l2 * w + c * v - absorbed) ** 2 / (2 * l2))
        return l1 * jnp.abs(w) + absorbed * w + of_l2, c

    terms_least, c_least = shrunk_for(l2 == 0)
    terms_most, c_most = shrunk_for(l1 > 0)
    least, most = sums(terms_least, terms_most)
    return jnp.minimum(least, most), jnp.where(most < least, c_most, c_least)


def _has_mean_zero(risk: Risk, at: Point) -> jax.Array:
    (sizes,) = risk.means(jnp.abs(at.theta))
    return jnp.all(jnp.abs(at.v[:, -1]) <= CORRELATION_ULPS * epsilon(at.v) * jnp.max(sizes))


def intercept_step(risk: Risk, theta: jax.Array) -> jax.Array:
    """Newton's step s for the intercepts, of shape (outputs, 1). It gives the slopes theta + l'' s the mean 0."""
    gradient = risk.exact_mean(theta)
    (diagonal,) = risk.means(risk.loss.curvature(theta, risk.y))
    q = risk.loss.coupling(theta, risk.y)
    if q is None:
        return jnp.where(diagonal > 0, -gradient / diagonal, 0)[:, None]
    across = -product("kn,mn->km", risk.weighted(q), q) / risk.X.shape[0]
    hessian = jnp.where(jnp.eye(len(q), dtype=bool), diagonal, across)
    hessian += jnp.outer(diagonal, diagonal) / jnp.sum(diagonal)  # moving all the intercepts together changes nothing
    return -jax.scipy.linalg.solve(hessian, gradient, assume_a="pos")[:, None]


@jit
def allowance(risk: Risk, w: jax.Array, z: jax.Array) -> jax.Array:
    """What rounding can do to F, to first order. It is a model of the errors, and no worst case.

    The loss and the penalty are each rounded once. A margin errs in proportion to its terms x_ij w_j and to itself,
    and the slope carries that into the loss. Half an ulp of this may be common to all rows; the rest averages out.
    """
    eps = epsilon(z)
    n, d = risk.X.shape
    steepness = risk.loss.steepness(z, risk.y)
    magnitudes = jnp.broadcast_to(risk.loss.magnitude(z, risk.y), z.shape)
    row_weights = risk.weighted(jnp.ones_like(z))
    terms = risk.term_sizes(w)
    unit = jnp.maximum(terms, 1)  # of the margins, lest the square of a slope times a Unix time overflow
    magnitude, slope_square, product_square, weight_square = risk.means(
        magnitudes, steepness**2, (steepness * (z / unit[:, None])) ** 2, row_weights
    )
    of_margins = (jnp.sqrt(slope_square) + 4 * eps * terms) * terms + jnp.sqrt(product_square) * unit
    effective_rows = n / weight_square[0]
    ulps = 0.5 + (2 + d**0.5 / 8) / jnp.sqrt(effective_rows)
    return eps * (2 * (magnitude[0] + jnp.sum(risk.penalty_terms(w))) + ulps * jnp.sum(of_margins))
