"""What rounding does to the gradient, the curvature and the parameters of a linear model, in the units of its data."""

import jax
import jax.numpy as jnp

from jaxgd._user_code import jit
from jaxgd.problems.linear.arithmetic import epsilon, sums
from jaxgd.problems.linear.model import LinearModel
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.solvers.linear import hessian


def of_gradient(risk: Risk, at: Point) -> jax.Array:
    """The error of each entry of v = mean_i theta_i x_i, as a sum of so many rounded terms."""
    (mean_square,) = risk.means(at.theta**2)
    ulps = 4 + risk.X.shape[0] ** 0.5 / 16
    return ulps * epsilon(at.v) * jnp.sqrt(jnp.max(mean_square)) * risk.feature_sizes


def of_value(risk: Risk, at: Point) -> jax.Array:
    """What rounding each margin can do to F. The second-order term is all there is at a perfect fit."""
    eps = epsilon(at.z)
    c = hessian.curvatures(risk, at)
    first, second = sums(jnp.abs(risk.weighted(at.theta) * at.z) / risk.X.shape[0], c * at.z**2)
    return eps * first + (64 * eps) ** 2 * second


def mean_curvature(risk: Risk, at: Point) -> jax.Array:
    """For each output, of shape (outputs, 1)."""
    return hessian.mass(hessian.curvatures(risk, at))


@jit
def damping(risk: Risk, at: Point) -> jax.Array:
    """A curvature for each weight that is well below the rounding of the Hessian, and well above that of X p."""
    return hessian.rounding_error(mean_curvature(risk, at) * risk.extended(risk.sizes, 0) ** 2) / 64


def of_parameters(model: LinearModel, at: Point) -> jax.Array:
    """What it can cost F to round the user's parameters: the more, the more their terms x_ij w_j cancel."""
    terms = model.uncentred.term_sizes(at.w)
    if model.origin is not None:
        terms += jnp.abs(model.origin.target)
    return jnp.sum(mean_curvature(model.risk, at)[:, 0] * (2 * epsilon(at.w) * terms) ** 2)
