"""The constants L, mu, R and G of a linear model. Each errs on the side that keeps a theorem true."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._user_code import jit
from jaxgd.problems.linear import losses
from jaxgd.problems.linear.arithmetic import epsilon, product
from jaxgd.problems.linear.risk import Risk

EXACT_LIMIT = 1024  # the most features whose Gram matrix is formed and factorised
LANCZOS_STEPS = 128
LANCZOS_FAILURE = 1e-9  # the probability that its bound is too low


@jit
def smoothness(risk: Risk) -> jax.Array:
    """L."""
    return risk.loss.smoothness * _top_eigenvalue(risk) + jnp.max(risk.l2)


@jit
def row_smoothness(risk: Risk) -> jax.Array:
    """The largest L of any one row's weighted loss, with the l2 term."""
    return risk.loss.smoothness * jnp.max(risk.weighted(_row_norms(risk) ** 2)) + jnp.max(risk.l2)


@jit
def strong_convexity(risk: Risk) -> jax.Array:
    """mu: what the penalty gives; for least squares, the least eigenvalue of the Hessian."""
    of_penalty = jnp.min(risk.ridge)
    if not isinstance(risk.loss, losses.Square) or not _has_gram(risk):
        return of_penalty
    gram = _gram(risk)
    # Rounding errs in proportion to each entry, so it is bounded by a multiple of the diagonal.
    hessian = gram + jnp.diag(risk.ridge - _rounding(risk) * jnp.diag(gram))
    inverse = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(hessian), True), jnp.eye(len(gram), dtype=gram.dtype))
    return jnp.fmax(1 / ((1 + _rounding(risk)) * jnp.linalg.eigvalsh(inverse)[-1]), of_penalty)


@jit
def radius(risk: Risk) -> jax.Array:
    """R: what F(minimiser) <= F(0) says of the minimiser's norm."""
    at_zero = risk.mean_loss(risk.margins(_zeros(risk)))
    drop = jnp.nan_to_num(at_zero - risk.floor, nan=jnp.inf, posinf=jnp.inf)  # F can fall no further
    size = jnp.sqrt(drop / jnp.min(risk.l2))  # strong convexity gives F(0) >= loss + l2 |w|^2 at the minimiser
    if risk.l1 is not None:
        size = jnp.minimum(size, drop / jnp.min(risk.l1))
    if risk.intercept:
        size = jnp.hypot(size, _intercept_bound(risk, size, drop))
    if isinstance(risk.loss, losses.Square):
        size = jnp.fmin(size, jnp.sqrt(2 * drop / strong_convexity(risk)))
    return jnp.where(drop <= 0, 0, jnp.nan_to_num(size, nan=jnp.inf, posinf=jnp.inf))


def _intercept_bound(risk: Risk, size: jax.Array, drop: jax.Array) -> jax.Array:
    """A bound on the best intercepts for weights of norm at most `size`."""
    typical = size * jnp.linalg.norm(risk.sizes)  # mean_i |x_i w| is no more,
    largest = size * jnp.max(_row_norms(risk))  # and nor is any |x_i w| more than this
    match risk.loss:
        case losses.Square():
            return jnp.abs(risk.exact_mean(risk.y)) + typical
        case losses.Huber():  # the residuals cannot all have one sign
            return jnp.max(jnp.abs(risk.y)) + largest
        case losses.Poisson():  # the fitted counts have the mean of y
            return jnp.abs(jnp.log(risk.exact_mean(risk.y))) + largest
        case losses.Logistic() | losses.Softmax() | losses.Hinge():
            # A row of class k loses at least z_m - z_k, so share_k (b_m - b_k) <= F(0) + mean_i |x_i (w_m - w_k)|.
            classes = jnp.array([-1, 1]) if risk.outputs == 1 else jnp.arange(risk.outputs)
            shares = risk.exact_mean((risk.y == classes[:, None]).astype(risk.y.dtype))
            return risk.outputs**0.5 * (drop + risk.loss.lipschitz * typical) / jnp.min(shares)
    return jnp.full_like(size, jnp.inf)


@jit
def gradient_bound(risk: Risk) -> jax.Array:
    """G: everywhere for a Lipschitz loss; else the gradient at 0, and what it can gain within R."""
    top = _top_eigenvalue(risk)
    R = radius(risk)
    w = _zeros(risk)
    by_lipschitz = risk.loss.lipschitz * jnp.minimum(risk.exact_mean(_row_norms(risk)), jnp.sqrt(top))
    growth = jnp.where(R > 0, risk.loss.smoothness * top * R, 0)
    by_smoothness = jnp.linalg.norm(risk.point(w, risk.margins(w)).v) + growth
    of_loss = jnp.where(risk.loss.lipschitz < jnp.inf, by_lipschitz, by_smoothness)
    of_l1 = jnp.linalg.norm(risk.lasso) * risk.outputs**0.5
    of_l2 = jnp.where(jnp.max(risk.l2) > 0, jnp.max(risk.l2) * R, 0)
    return of_loss + of_l1 + of_l2


def _zeros(risk: Risk) -> jax.Array:
    return jnp.zeros((risk.outputs, risk.width), risk.y.dtype)


def _row_norms(risk: Risk) -> jax.Array:
    return jnp.sqrt(risk.X.row_squares() + risk.intercept)


def _rounding(risk: Risk) -> float:
    """The relative error of a sum over the rows."""
    return epsilon(risk.y) * (8 + risk.X.shape[0] ** 0.5)


def _has_gram(risk: Risk) -> bool:
    n, d = risk.X.shape
    return d <= EXACT_LIMIT and risk.X.has_room_for(n)


def _gram(risk: Risk) -> jax.Array:
    """mean_i x_i x_i'."""
    n, d = risk.X.shape
    A = risk.X.block()
    gram = product("nd,ne->de", risk.weighted(A.T).T, A) / n
    if not risk.intercept:
        return gram
    means = risk.correlations(jnp.ones_like(risk.y)[None])
    return jnp.block([[gram, means[:, :d].T], [means]])


def _top_eigenvalue(risk: Risk) -> jax.Array:
    """A bound above the eigenvalues of mean_i x_i x_i'.

    Lanczos's k steps from a random start fall short by more than a fraction e with probability below
    1.648 sqrt(width) exp(-(2k - 1) sqrt(e)), whatever the spectrum (Kuczynski and Wozniakowski, 1992). Here e is 1%.
    """
    if _has_gram(risk):
        return (1 + _rounding(risk)) * jnp.linalg.eigvalsh(_gram(risk))[-1]
    tridiagonal = _lanczos(lambda w: risk.correlations(risk.margins(w[None]))[0], risk.width, risk.y.dtype)
    shortfall = (math.log(1.648 * risk.width**0.5 / LANCZOS_FAILURE) / (2 * LANCZOS_STEPS - 1)) ** 2
    return jnp.linalg.eigvalsh(tridiagonal)[-1] / (1 - shortfall)


def _lanczos(apply: Callable[[jax.Array], jax.Array], size: int, dtype: Any) -> jax.Array:
    """The tridiagonal matrix that stands for a symmetric one on a Krylov space."""

    def step(carry: Any, _: None) -> tuple[Any, Any]:
        before, q, beta = carry
        r = apply(q) - beta * before
        alpha = jnp.sum(q * r)
        r = r - alpha * q
        beta = jnp.linalg.norm(r)
        return (q, jnp.where(beta > 0, r / beta, 0), beta), (alpha, beta)

    q = jax.random.normal(jax.random.key(0), (size,), dtype)
    start = (jnp.zeros_like(q), q / jnp.linalg.norm(q), jnp.zeros((), dtype))
    _, (alpha, beta) = jax.lax.scan(step, start, length=LANCZOS_STEPS)
    return jnp.diag(alpha) + jnp.diag(beta[:-1], 1) + jnp.diag(beta[:-1], -1)
