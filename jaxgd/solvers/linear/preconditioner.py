"""The direction of a linear model without an l1 term: p = -M^-1 g, for an approximation M of the Hessian.

M starts as a diagonal. Once a fair share of the time that a factorisation takes has gone into steps, it becomes the
Hessian of a sample of the rows, with one block for each output (Byrd, Chin, Neveitt and Nocedal, 2011). With fewer rows
than columns it is inverted through their kernel, by Woodbury's identity:

    (D + B'B)^-1 = D^-1 - D^-1 B' (I + B D^-1 B')^-1 B D^-1,        B = sqrt(c) (X - centre)
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.problems.linear.arithmetic import product, replicated
from jaxgd.problems.linear.matrix import Dense
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.solvers.control import each, when
from jaxgd.solvers.linear import costs, hessian

DIAGONAL_DRIFT = 0.5  # the relative change of the curvatures at which a diagonal is computed again,
DIAGONAL_PERIOD = 4  # at most once in so many steps
WIDE_SHARE = 0.01  # a wide dense X leaves most eigenvalues at l2, and all of its diagonal would scatter them
KERNEL_ERRORS = 32  # D is at least so many times the rounding of H, or Woodbury's identity would cancel


class Preconditioner(NamedTuple):
    """M, in centred coordinates. The first axis of each array is that of the blocks."""

    centre: jax.Array
    diagonal: jax.Array  # M until it is factorised; then a kernel's D
    factor: jax.Array
    roots: jax.Array  # sqrt(c), for a kernel
    factorised_at: jax.Array  # the step; -1 before the first time


def blank(risk: Risk) -> Preconditioner:
    """One that is yet to be built."""
    plan = costs.factorisation(risk)
    blocks = risk.outputs if plan else 1
    order = plan.order if plan else 0

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros((blocks, *shape), risk.y.dtype)

    roots = zeros(order if plan and plan.of_kernel else 0)
    return Preconditioner(zeros(risk.width), zeros(risk.width), zeros(order, order), roots, jnp.int32(-1))


def renewed(
    risk: Risk, M: Preconditioner, drift: jax.Array, at: Point, steps: jax.Array
) -> tuple[Preconditioner, jax.Array]:
    """M for the next step, and whether it is new: it is, once the curvatures have drifted and steps paid for it."""
    plan = costs.factorisation(risk)
    due = jnp.array(False)
    if plan:
        patience = costs.patience(risk, plan.rows, plan.order)
        exact = steps >= patience
        cost = jnp.where(exact, plan.cost * len(risk.y) // plan.rows, plan.cost)
        paid = steps - M.factorised_at >= cost // 2
        again = (paid & (drift > costs.tolerated_drift(plan.cost))) | (steps == patience)
        due = jnp.where(M.factorised_at < 0, steps >= plan.wait, again)
        M = when(due, lambda M: _factorised(risk, M, plan, at, exact)._replace(factorised_at=steps), M)
    if not plan or plan.wait:
        stale = (M.factorised_at < 0) & (drift > DIAGONAL_DRIFT) & (steps % DIAGONAL_PERIOD == 0)
        M = when(stale, lambda M: _diagonal(risk, M, at), M)
        due |= stale
    return M, due


def at_once(risk: Risk, at: Point) -> Preconditioner:
    """The best M that fits in memory, whatever it costs."""
    if plan := costs.factorisation(risk):
        return _factorised(risk, blank(risk), plan, at, jnp.array(False))._replace(factorised_at=jnp.int32(0))
    return _diagonal(risk, blank(risk), at)


def _diagonal(risk: Risk, M: Preconditioner, at: Point) -> Preconditioner:
    n, d = risk.X.shape
    H = hessian.diagonal(risk, jnp.mean(hessian.curvatures(risk, at), 0))
    share = risk.extended(WIDE_SHARE if n < d and isinstance(risk.X, Dense) else 1, 1)
    diagonal = share * H.spread + risk.ridge + H.rounding_error
    shape = M.centre.shape
    return M._replace(centre=jnp.broadcast_to(H.centre, shape), diagonal=jnp.broadcast_to(diagonal, shape))


def _factorised(
    risk: Risk, M: Preconditioner, plan: costs.Factorisation, at: Point, exact: jax.Array
) -> Preconditioner:
    def of_gram(c: jax.Array) -> tuple[jax.Array, jax.Array]:
        H = hessian.form(risk, c[None], plan.rows, exact)
        return H.centre, hessian.cholesky(H.matrix)

    def of_kernel(c: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        n, d = risk.X.shape
        H = hessian.diagonal(risk, c)
        D = risk.extended((risk.ridge + KERNEL_ERRORS * H.rounding_error)[:d], H.spread[-1])
        B = jnp.sqrt(c)[:, None] * (risk.X.block() - H.centre[:d]) * D[:d] ** -0.5
        return H.centre, D, hessian.cholesky(jnp.eye(n, dtype=c.dtype) + product("nd,md->nm", B, B))

    c = hessian.curvatures(risk, at)
    if plan.of_kernel:
        centre, D, factor = each(of_kernel, c)
        return M._replace(centre=centre, diagonal=D, factor=factor, roots=jnp.sqrt(replicated(c)))
    centre, factor = each(of_gram, c)
    return M._replace(centre=centre, factor=factor)


def solve(risk: Risk, M: Preconditioner, g: jax.Array) -> jax.Array:
    """M^-1 g, in the model's own coordinates."""
    plan = costs.factorisation(risk)
    g = hessian.centred_gradient(risk, M.centre, g)

    def by_factor(p: jax.Array) -> jax.Array:
        return _woodbury(risk, M, p) if plan and plan.of_kernel else each(hessian.solve, M.factor, g)

    p = g / M.diagonal
    if plan:
        p = when(M.factorised_at >= 0, by_factor, p) if plan.wait else by_factor(p)
    return hessian.uncentred_step(risk, M.centre, p)


def _woodbury(risk: Risk, M: Preconditioner, p: jax.Array) -> jax.Array:
    """(D + B'B)^-1 g, given p = D^-1 g."""
    d = risk.X.shape[1]
    centre = M.centre[:, :d]
    Bp = M.roots * (risk.X.times(p[:, :d]) - jnp.sum(centre * p[:, :d], 1, keepdims=True))
    r = M.roots * each(hessian.solve, M.factor, Bp)
    return p - risk.extended(risk.X.transposed(r) - centre * jnp.sum(r, 1, keepdims=True), 0) / M.diagonal


def passes(risk: Risk, M: Preconditioner) -> jax.Array:
    """Over the data, in one `solve`."""
    plan = costs.factorisation(risk)
    return jnp.int32(M.factorised_at >= 0 if plan and plan.of_kernel else 0)


def direction(risk: Risk, M: Preconditioner, w: jax.Array, g: jax.Array) -> jax.Array:
    if risk.outputs == 1:
        return -solve(risk, M, g)
    # The softmax ignores what all classes share, which blocks do not know. There l2 alone decides, and wants 0.
    p = -solve(risk, M, g - jnp.mean(g, 0))
    return p - jnp.mean(p, 0) - jnp.where(risk.ridge > 0, jnp.mean(w, 0), 0)
