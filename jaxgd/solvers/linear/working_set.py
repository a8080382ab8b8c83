"""The direction of a linear model with an l1 term: the proximal Newton step (Lee, Sun and Saunders, 2014).

    p = argmin g p + p'H p / 2 + sum(l1 |w + p|)

While few weights are nonzero, H is formed on a working set: those weights, and the zeros with the largest KKT
violations. Otherwise it is only applied, through X. All of it happens in the centred coordinates of `hessian`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.problems.linear.fista import fista
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.solvers.control import when
from jaxgd.solvers.linear import costs, hessian
from jaxgd.solvers.linear.hessian import Hessian
from jaxgd.solvers.linear.lasso import Lasso, solve_formed

GROWTH = 1.25  # a working set has room for so many times the nonzero weights,
SPARE = 4  # and for so many more
ACCURACY_THROUGH_X = 0.25  # the residual to reach without H at hand, as a fraction of the first
MAX_PRODUCTS = 200  # through X, for one direction


class Direction(NamedTuple):
    p: jax.Array
    passes: jax.Array  # over the data


def blank(risk: Risk) -> Hessian | None:
    """A Hessian that is yet to be formed, if one is to be kept."""
    if not costs.keeps_hessian(risk):
        return None
    size = risk.outputs * risk.width
    return Hessian(jnp.zeros((size, size), risk.y.dtype), jnp.zeros(size, risk.y.dtype))


def renewed(risk: Risk, kept: Hessian, drift: jax.Array, at: Point, steps: jax.Array) -> tuple[Hessian, jax.Array]:
    """The kept Hessian for the next step, and whether it is new."""
    size = len(kept.matrix)
    cost = costs.gram_in_steps(risk, costs.working_set_rows(risk, size), size)
    due = (drift > costs.tolerated_drift(cost)) | (steps == costs.MIN_PATIENCE)
    return when(due, lambda _: _form(risk, at, None, steps), kept), due


def direction(risk: Risk, kept: Hessian | None, at: Point, steps: jax.Array) -> Direction:
    """By the smallest working set that leaves the nonzero weights room to grow."""
    if kept is not None:
        return Direction(_solve(risk, at, None, kept), jnp.int32(0))
    sizes = costs.working_set_sizes(risk)
    ways = [functools.partial(_on_working_set, risk, at, size, steps) for size in sizes]
    if at.w.size not in sizes:
        ways.append(functools.partial(_through_X, risk, at))
    if len(ways) == 1:
        return ways[0]()
    needed = GROWTH * jnp.count_nonzero(at.w) + risk.outputs + SPARE
    too_small = sum(needed > size for size in sizes[: len(ways) - 1])
    found = Direction(jnp.zeros_like(at.w), jnp.int32(0))
    for index, way in enumerate(ways):
        found = when(too_small == index, lambda _, way=way: way(), found)  # type: ignore[misc]
    return found


def _on_working_set(risk: Risk, at: Point, size: int, steps: jax.Array) -> Direction:
    chosen = None
    if size < at.w.size:
        violation = jnp.nan_to_num((jnp.abs(risk.gradient(at)) - risk.lasso) / risk.feature_sizes, nan=-jnp.inf)
        priority = jnp.where((at.w != 0) | (risk.extended(0, 1) > 0), jnp.inf, violation)
        chosen = jax.lax.top_k(priority.ravel().astype(jnp.float32), size)[1]
    return Direction(_solve(risk, at, chosen, _form(risk, at, chosen, steps)), jnp.int32(1))


def _form(risk: Risk, at: Point, chosen: jax.Array | None, steps: jax.Array) -> Hessian:
    """The Hessian in the `chosen` entries of w, from a sample of the rows until that has failed."""
    rows = costs.working_set_rows(risk, at.w.size if chosen is None else len(chosen))
    coupling = risk.loss.coupling(at.theta, risk.y)
    return hessian.form(risk, hessian.curvatures(risk, at), rows, steps >= costs.MIN_PATIENCE, chosen, coupling)


def _solve(risk: Risk, at: Point, chosen: jax.Array | None, H: Hessian) -> jax.Array:
    def gathered(x: jax.Array) -> jax.Array:
        flat = jnp.broadcast_to(x, at.w.shape).ravel()
        return flat if chosen is None else flat[chosen]

    def scattered(x: jax.Array) -> jax.Array:
        flat = x if chosen is None else jnp.zeros(at.w.size, x.dtype).at[chosen].set(x)
        return flat.reshape(at.w.shape)

    centre = scattered(H.centre)
    g = hessian.centred_gradient(risk, centre, risk.gradient(at))
    p = solve_formed(gathered(at.w), gathered(g), gathered(risk.lasso), H.matrix)
    return hessian.uncentred_step(risk, centre, scattered(p))


def _through_X(risk: Risk, at: Point) -> Direction:
    H = hessian.diagonal(risk, jnp.mean(hessian.curvatures(risk, at), 0))
    ridge = risk.ridge + H.rounding_error

    def times_H(p: jax.Array) -> jax.Array:
        of_loss = hessian.product_with(risk, at.theta, hessian.uncentred_step(risk, H.centre, p))
        return hessian.centred_gradient(risk, H.centre, of_loss) + ridge * p

    g = hessian.centred_gradient(risk, H.centre, risk.gradient(at))
    lasso = Lasso(at.w, g, risk.lasso, H.spread + ridge, times_H)
    zeros = jnp.zeros_like(at.w)
    found = fista(lasso, zeros, zeros, ACCURACY_THROUGH_X**2 * lasso.residual(zeros, zeros), MAX_PRODUCTS)
    return Direction(hessian.uncentred_step(risk, H.centre, found.x), found.steps + 1)
