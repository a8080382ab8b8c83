"""The Hessian of a linear model, H = sum_i c_i x_i x_i' + diag(l2), where c_i is a row's share of the curvature.

With an intercept the features are centred under c, which uncouples them from it. A step p in the centred coordinates
(w, b + centre w) is its `uncentred_step` in the model's own.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar
from jaxgd._user_code import jit
from jaxgd.problems.linear.arithmetic import epsilon, pick, product, replicated, sums
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.solvers.control import when

GOLDEN = 0.6180339887  # its multiples, modulo 1, are evenly spread and in step with no period of the rows
ERROR_ULPS = 8  # the rounding of an entry of H
MAX_JITTER = 100  # a factorisation that still fails with this many times its diagonal added holds a NaN


@jit
def curvatures(risk: Risk, at: Point) -> jax.Array:
    """c, of shape (outputs, rows)."""
    return risk.weighted(risk.loss.working_curvature(at.z, at.theta, risk.y)) / risk.X.shape[0]


def mass(c: jax.Array) -> jax.Array:
    """The sum of the curvatures along the last axis, fit to divide by."""
    return sums(c, axis=-1)[0][..., None] + _tiny(c)


def rounding_error(squares: jax.Array) -> jax.Array:
    """The error of the curvature along features with these sums of c_i x_ij^2."""
    return ERROR_ULPS * epsilon(squares) * squares + _tiny(squares)


def _tiny(x: jax.Array) -> float:
    return float(jnp.finfo(x.dtype).tiny) ** 0.75


def product_with(risk: Risk, theta: jax.Array, p: jax.Array) -> jax.Array:
    """The Hessian-vector product of the mean loss, through X and in the model's own coordinates."""
    return risk.correlations(risk.loss.hessian_product(theta, risk.y, risk.margins(p)))


# Centred coordinates


def centred_gradient(risk: Risk, centre: jax.Array, g: jax.Array) -> jax.Array:
    """`centre` has an entry for each feature, and that of the intercept is 0."""
    return g - centre * g[:, -1:] if risk.intercept else g


def uncentred_step(risk: Risk, centre: jax.Array, p: jax.Array) -> jax.Array:
    if not risk.intercept:
        return p
    (shift,) = sums(centre * p, axis=-1)
    return p - shift[:, None] * risk.extended(0, 1)


# The diagonal


class Diagonal(NamedTuple):
    """Of the mean loss's Hessian in centred coordinates, with one entry for each feature."""

    centre: jax.Array
    spread: jax.Array  # sum_i c_i (x_ij - centre_j)^2
    rounding_error: jax.Array


def diagonal(risk: Risk, c: jax.Array) -> Diagonal:
    """On all the rows, for c of shape (rows,)."""
    total = mass(c)[0]
    centre = risk.X.transposed(c[None])[0] / total if risk.intercept else None
    spread = risk.extended(risk.X.squares(c, centre), total)
    centre = risk.extended(0 if centre is None else centre, 0)
    return Diagonal(centre, spread, rounding_error(spread + total * centre**2))


# The matrix


class Hessian(NamedTuple):
    """H in centred coordinates, in some entries of w."""

    matrix: jax.Array
    centre: jax.Array  # for each of those entries


class Sample(NamedTuple):
    """Some of the rows."""

    rows: jax.Array | None  # None for all of them
    boost: Scalar  # 1 / the chance that each had

    def take(self, x: jax.Array) -> jax.Array:
        return x if self.rows is None else pick(x.T, self.rows).T

    def weigh(self, c: jax.Array) -> jax.Array:
        """Weights for the sample, whose sums estimate those under the weights c of all the rows."""
        return self.boost * self.take(c)


def form(
    risk: Risk,
    c: jax.Array,
    rows: int,
    exact: jax.Array,
    chosen: jax.Array | None = None,
    coupling: jax.Array | None = None,
) -> Hessian:
    """H from a sample of so many `rows`, or from all if `exact`.

    `chosen` lists entries of the flattened w; left out, all of them. `c` may be the curvatures of one output alone,
    for its block. With several outputs, `coupling` is that of the loss.
    """
    entries = jnp.arange(len(c) * risk.width) if chosen is None else chosen
    outputs, features = jnp.divmod(entries, risk.width) if len(c) > 1 else (0 * entries, entries)
    is_column = features < risk.X.shape[1]

    def block(sample: Sample) -> jax.Array:
        if chosen is None and len(c) == 1:
            return risk.extended(risk.X.block(sample.rows), 1)
        return jnp.where(is_column, risk.X.block(sample.rows, features), 1)

    def by_entry(x: jax.Array) -> jax.Array:
        return (x if len(c) == 1 else x[outputs]).T

    drawn = draw(jnp.sum(c, 0), rows)
    weights = drawn.weigh(c)
    A = block(drawn)
    total = by_entry(mass(weights))[0]
    centre = jnp.zeros(len(entries), A.dtype)
    if risk.intercept:
        moments = product("kn,nd->kd", weights, A)
        centre = is_column * (moments[0] if len(c) == 1 else moments[outputs, jnp.arange(len(entries))]) / total

    def on(sample: Sample) -> jax.Array:
        centred = block(sample) - centre
        within = gram(by_entry(jnp.sqrt(sample.weigh(c))) * centred)
        if coupling is None:
            return within
        shares = sample.weigh(risk.weighted(jnp.ones_like(risk.y)) / len(risk.y))
        across = gram(by_entry(sample.take(coupling) * jnp.sqrt(shares)) * centred)
        return jnp.where(outputs[:, None] == outputs, within, -across)

    H = estimate(risk.X.shape[0], drawn, exact, on)
    squares = jnp.diag(H) + total * centre**2
    extra = rounding_error(squares) + (risk.ridge if chosen is None and len(c) == 1 else risk.ridge[features])
    if drawn.rows is not None:
        seen = squares if len(c) == 1 else product("n,nd->d", jnp.mean(weights, 0), A**2)
        extra += _missed(risk, jnp.mean(c, 0), jnp.where(is_column & ~exact, seen, jnp.inf), features)
    return Hessian(H + jnp.diag(extra), centre)


def draw(importance: jax.Array, size: int) -> Sample:
    """One row from each of `size` strata, drawn in proportion to its importance."""
    n = len(importance)
    if size == n:
        return Sample(None, 1.0)
    strata = jnp.pad(replicated(importance), (0, -n % size)).reshape(-1, size)
    below = jnp.cumsum(strata, 0)
    draws = (jnp.arange(size, dtype=strata.dtype) * GOLDEN) % 1
    places = jnp.sum(below[:-1] <= draws * below[-1], 0, dtype=jnp.int32)
    rows = places * size + jnp.arange(size, dtype=jnp.int32)
    rows = jnp.where(rows < n, rows, rows - size)
    drawn = pick(importance, rows)
    return Sample(rows, jnp.where(drawn > 0, below[-1] / drawn, 0))


def estimate(n: int, drawn: Sample, exact: jax.Array, f: Callable[[Sample], jax.Array]) -> jax.Array:
    """f(drawn); or, if `exact`, the sum of f over all n rows, taken as many at a time."""
    if drawn.rows is None:
        return f(drawn)
    sampled = drawn.rows
    size = len(sampled)

    def add(i: jax.Array, total: jax.Array) -> jax.Array:
        in_order = i * size + jnp.arange(size, dtype=jnp.int32)
        rows = jnp.where(exact, in_order % n, sampled)
        return total + f(Sample(rows, jnp.where(exact, in_order < n, drawn.boost)))

    shape = jax.eval_shape(f, drawn)
    return jax.lax.fori_loop(0, jnp.where(exact, -(-n // size), 1), add, jnp.zeros(shape.shape, shape.dtype))


def gram(B: jax.Array) -> jax.Array:
    """B'B. XLA multiplies faster from a copy of the transpose, which it would not make by itself."""
    flipped = jax.lax.optimization_barrier(B.T)
    return product("dn,en->de", flipped, flipped)


def _missed(risk: Risk, c: jax.Array, seen: jax.Array, features: jax.Array) -> jax.Array:
    """The curvature to put back where a sample, which has `seen` these squares, missed the rows of a rare feature."""
    features = jnp.minimum(features, risk.X.shape[1] - 1)
    suspect = jnp.any(4 * seen < jnp.sum(c) * risk.sizes[features] ** 2)
    return when(suspect, lambda _: jnp.maximum(risk.X.squares(c)[features] - 2 * seen, 0), jnp.zeros_like(seen))


# Its factor


def cholesky(matrix: jax.Array) -> jax.Array:
    """The factor of a semidefinite matrix, whose diagonal is raised by as little as rounding needs."""
    on_diagonal = jnp.eye(len(matrix), dtype=bool)

    def failed(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        jitter, factor = carry
        return ~jnp.isfinite(factor[-1, -1]) & (jitter < MAX_JITTER)

    def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        jitter, _ = carry
        raised = jnp.where(on_diagonal, matrix + jitter * matrix, matrix)
        # Transposed both ways, since LAPACK stores by columns and XLA would copy.
        return 32 * jitter, jax.lax.linalg.cholesky(raised.T, symmetrize_input=False).T

    least = jnp.asarray(2 * len(matrix) ** 0.5 * epsilon(matrix), matrix.dtype)
    return jax.lax.while_loop(failed, attempt, (least, jnp.full_like(matrix, jnp.nan)))[1]


def solve(factor: jax.Array, b: jax.Array) -> jax.Array:
    """The solution for a factor from `cholesky`."""
    return jax.scipy.linalg.cho_solve((factor.T, True), b)
