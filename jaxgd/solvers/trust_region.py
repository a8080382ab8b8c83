"""The step that a quadratic model recommends within a radius, and within bounds.

With the variables scaled, and |H| the Hessian with its eigenvalues' absolute values, it is

    p = -(|H| + damping I)^-1 g,      with the least damping >= 0 for which |p| <= radius

(More and Sorensen, 1983). Variables that would leave their bounds stop there, and the others are solved for again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.solvers.flattened import ActiveSet, Flattened
from jaxgd.solvers.spectrum import Spectrum
from jaxgd.solvers.vectors import matmul, norm, ratio

DAMPING_ITERATIONS = 3  # the step's length need only be near the radius
BOUND_ITERATIONS = 3  # a later step finds any bound that these miss
SADDLE = 1e6  # the step follows negative curvature where that promises this many times more than the gradient


class Proposal(NamedTuple):
    x: jax.Array
    predicted: jax.Array  # the decrease there
    length: jax.Array  # of the scaled step, before any bound cut it short


def propose(
    flattened: Flattened, start: jax.Array, active: ActiveSet, spectrum: Spectrum, radius: jax.Array, count: jax.Array
) -> Proposal:
    """Where to go from `start`, at step `count`."""
    eps = flattened.eps
    damping = _damping(spectrum, radius, eps)
    q = -spectrum.slopes / (spectrum.curvatures(eps) + damping)
    q = _leave_saddle(spectrum, q, radius, count, eps)
    move = jnp.where(active.free, spectrum.move(q), 0)
    x = start + move
    if flattened.has_sides:
        x = _within_bounds(spectrum, damping, active, start, x, eps)
    withheld = jnp.where((x == start) | (x != start + move), move - (x - start), 0)  # by a bound, or lost in rounding
    return Proposal(x, spectrum.decrease(q - spectrum.coordinates(withheld)), norm(q))


def _damping(spectrum: Spectrum, radius: jax.Array, eps: float) -> jax.Array:
    """The damping at which |p| = radius, or 0. Newton's iteration on 1 / |p| rises to it from a lower bound."""
    curvatures = spectrum.curvatures(eps)
    slopes = spectrum.slopes / radius

    def improve(_: int, damping: jax.Array) -> jax.Array:
        q = slopes / (curvatures + damping)
        square = jnp.maximum(jnp.sum(q * q), 1)
        return damping + ratio((jnp.sqrt(square) - 1) * square, jnp.sum(q * q / (curvatures + damping)))

    least = jnp.maximum(jnp.max(jnp.abs(slopes) - curvatures), 0)
    return jax.lax.fori_loop(0, DAMPING_ITERATIONS, improve, least)


def _leave_saddle(spectrum: Spectrum, q: jax.Array, radius: jax.Array, count: jax.Array, eps: float) -> jax.Array:
    """The step q, turned along the most negative curvature where the gradient has no part in that, as by a symmetry."""
    lowest = spectrum.values[-1]
    by_slopes = -jnp.sum(spectrum.slopes * q)
    stuck = (lowest < -(eps**0.5)) & (-lowest * radius**2 > SADDLE * by_slopes)
    either_way = jnp.where(count % 2 == 0, radius, -radius)  # a bound may block one
    return jnp.where(stuck & (jnp.arange(q.size) == q.size - 1), either_way, q)


def _within_bounds(
    spectrum: Spectrum, damping: jax.Array, active: ActiveSet, start: jax.Array, x: jax.Array, eps: float
) -> jax.Array:
    """A point within the bounds, near the least of the damped model, from its unconstrained minimiser `x`."""
    identity = jnp.eye(x.size, dtype=x.dtype)
    ridge = x.size * eps * jnp.max(jnp.abs(spectrum.values))  # keeps the rounded matrix positive definite

    def solve_again(x: jax.Array) -> jax.Array:
        weights = spectrum.curvatures(eps) + damping + ridge
        matrix = matmul(spectrum.vectors * weights[None], spectrum.vectors.T)
        x = active.clip(x)
        inside = active.free & (x > active.lower) & (x < active.upper)
        slopes = spectrum.scale * active.slope + matmul(matrix, (x - start) / spectrum.scale)
        reduced = jnp.where(inside[:, None] & inside[None], matrix, identity)
        factor = jax.scipy.linalg.cho_factor(reduced, lower=True)
        return x - spectrum.scale * jax.scipy.linalg.cho_solve(factor, jnp.where(inside, slopes, 0))

    def improve(_: int, x: jax.Array) -> jax.Array:
        return jax.lax.cond(jnp.any((x < active.lower) | (x > active.upper)), solve_again, lambda x: x, x)

    return active.clip(jax.lax.fori_loop(0, BOUND_ITERATIONS, improve, x))
