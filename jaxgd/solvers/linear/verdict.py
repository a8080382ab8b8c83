"""Whether a linear model that has no certificate is at its minimum.

A small gradient proves nothing along columns that are nearly collinear. So Newton's system H p = -g is solved, until
each entry of g + H p is mere rounding. The slopes theta + l'' X p are then orthogonal to the columns of a matrix within
rounding of X, and no point can gain more than the -g p / 2 that the step predicts.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.problems.linear.arithmetic import epsilon
from jaxgd.problems.linear.model import LinearModel
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.solvers.conjugate_gradients import Linear, conjugate_gradients
from jaxgd.solvers.digits import MAX_EXCUSED
from jaxgd.solvers.linear import hessian, preconditioner, rounding, separation
from jaxgd.solvers.linear.preconditioner import Preconditioner

MAX_PRODUCTS = 500  # with the Hessian, for one system
VALUE_ULPS = 4  # the rounding of F
EXACT_FIT = 2e-13  # of the margins' squares: a fit to over six digits has a minimum of 0


class Verdict(enum.IntEnum):
    OPEN = 0
    MINIMUM = 1
    NO_MINIMISER = 2


class NewtonStep(NamedTuple):
    p: jax.Array
    gain: jax.Array  # the decrease of F that it predicts
    solved: jax.Array
    products: jax.Array  # with the Hessian


def negligible_gain(model: LinearModel, at: Point) -> jax.Array:
    """The largest decrease of F that rounding explains."""
    risk = model.risk
    z = at.z if model.origin is None else at.z + model.origin.target
    (magnitude,) = risk.means(risk.loss.magnitude(at.z, risk.y))
    magnitude += jnp.sum(risk.penalty_terms(at.w))
    excusable = MAX_EXCUSED * magnitude + EXACT_FIT * jnp.sum(hessian.curvatures(risk, at) * z**2)
    return VALUE_ULPS * epsilon(z) * magnitude + jnp.minimum(rounding.of_parameters(model, at), excusable)


def judge(model: LinearModel, at: Point, curvature: object) -> tuple[jax.Array, jax.Array]:
    """The `Verdict` on a point with fresh margins and the loss's own slopes; and the Hessian-vector products it took.

    `curvature` is that of the iteration.
    """
    risk = model.risk
    precondition = preconditioning(risk, at, curvature)
    negligible = negligible_gain(model, at)
    step = newton_step(risk, at, precondition)
    at_floor = risk.value(at.w, at.z) - risk.floor <= negligible
    no_gain = step.solved & (step.gain <= negligible) & (model.unresolved is None)
    found = jnp.where(at_floor | no_gain, Verdict.MINIMUM, Verdict.OPEN)
    if not risk.loss.levels_off:
        return jnp.int32(found), step.products
    ray = separation.find(risk, at)
    found = jnp.where(ray.is_suspected, Verdict.OPEN, found)
    return jnp.int32(jnp.where(ray.is_proven, Verdict.NO_MINIMISER, found)), step.products + ray.products


def preconditioning(risk: Risk, at: Point, curvature: object) -> Linear:
    """The iteration's preconditioner if it has one, else the Hessian's diagonal."""
    if isinstance(curvature, Preconditioner):
        return lambda g: preconditioner.solve(risk, curvature, g)
    H = hessian.diagonal(risk, jnp.mean(hessian.curvatures(risk, at), 0))
    diagonal = H.spread + risk.ridge + H.rounding_error
    return lambda g: hessian.uncentred_step(risk, H.centre, hessian.centred_gradient(risk, H.centre, g) / diagonal)


def newton_step(risk: Risk, at: Point, precondition: Linear) -> NewtonStep:
    """In the weights that are free to move: all but the zeros that l1 holds."""
    g = risk.least_subgradient(at)
    free = (at.w != 0) | (g != 0) | (risk.lasso == 0)
    noise = rounding.of_gradient(risk, at)
    damping = rounding.damping(risk, at)

    def times_H(p: jax.Array) -> jax.Array:
        return free * (hessian.product_with(risk, at.theta, p) + risk.ridge * p)

    excess = jnp.max(jnp.where(g == 0, 0, jnp.abs(g) / noise))
    found = conjugate_gradients(
        lambda p: times_H(p) + damping * p,
        -g,
        rtol=jnp.where(excess <= 1, 1, jnp.maximum(0.1 / excess, epsilon(g))),
        max_products=MAX_PRODUCTS,
        precondition=lambda r: free * precondition(r),
    )
    solved = jnp.all(jnp.abs(g + times_H(found.x)) <= noise)
    return NewtonStep(found.x, found.gain, solved, found.products + 1)
