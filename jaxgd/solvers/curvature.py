"""Products with the Hessian, and the scale that they give each variable.

A variable's `scale` is about 1 / sqrt|H_ii|. A move of one scale changes the objective by about 1, whatever the units.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar
from jaxgd.solvers.conjugate_gradients import conjugate_gradients
from jaxgd.solvers.flattened import Flattened, Point
from jaxgd.solvers.vectors import finite, norm, random_signs, ratio

PROBES = 4  # random products for one estimate of the rows' sizes, which is then good to a factor of about 2
MAX_ROUNDS = 12  # each halves the logarithm of the imbalance, so these undo any that a float can hold
IMBALANCE = 4.0  # a row within this factor of the typical one keeps its scale, as the estimate is no better
RESIDUAL = 0.03  # the least that conjugate gradients must shrink a residual by, which shows them the curvature
SHIFT_GROWTH = 4.0  # over the negative curvature that was met, which may not be the lowest
VALLEY = 32  # a valley may turn so many times more tightly than the size of x
MOST_AT_ONCE = 16  # products that are mapped together: each holds its own copy of what the gradient computes


class Hessian(NamedTuple):
    """The Hessian at a point."""

    times: Callable[[jax.Array], jax.Array]  # H v
    times_rows: Callable[[jax.Array], jax.Array]  # the same for each row of a matrix
    cost: int  # the evaluations in one product


class NewtonStep(NamedTuple):
    """What the quadratic model at a point predicts."""

    step: jax.Array
    gain: jax.Array  # the decrease that it predicts; inf if its system was not solved
    bend: jax.Array  # a direction of curvature -1, or zeros if none was found
    size: jax.Array  # the norm of x / scale: one ulp of x is worth about (eps size)^2 of the objective


def hessian(flattened: Flattened, point: Point, scale: jax.Array) -> Hessian:
    """The Hessian by autodiff; or, where the objective has no second derivative, by differences that suit `scale`."""
    if flattened.has_second_derivative:
        times = jax.linearize(flattened.gradient, point.x)[1]
        return Hessian(times, functools.partial(_in_batches, times), cost=1)

    def difference(v: jax.Array) -> jax.Array:
        """(g(x + h v) - g(x - h v)) / 2h, where h v is far above the rounding of g and stays within the bounds."""
        reach = jnp.abs(point.x) / scale + jnp.sqrt(jnp.abs(point.value))
        unit = v / scale
        h = 4 * flattened.eps**0.5 * ratio(norm(jnp.where(v != 0, reach, 0)), norm(unit))
        h = jnp.where(h > 0, h, flattened.eps**0.5)
        ends = jax.vmap(flattened.feasible)(jnp.stack([point.x + h * v, point.x - h * v]))
        grads = jax.lax.map(flattened.gradient, ends)
        taken = ratio(jnp.sum((ends[0] - ends[1]) / scale * unit), jnp.sum(unit * unit))
        return ratio(grads[0] - grads[1], taken)

    return Hessian(difference, lambda rows: jax.lax.map(difference, rows), cost=2)


def _in_batches(f: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    """f of each row. The batches are padded to one size, or `lax.map` would compile f twice."""
    if len(rows) <= MOST_AT_ONCE:
        return jax.vmap(f)(rows)
    padded = jnp.pad(rows, ((0, -len(rows) % MOST_AT_ONCE), (0, 0)))
    return jax.lax.map(f, padded, batch_size=MOST_AT_ONCE)[: len(rows)]


class Solved(NamedTuple):
    """Newton's system, in scaled variables."""

    step: jax.Array
    gain: jax.Array  # inf if it was not solved
    bend: jax.Array  # as in `NewtonStep`
    shift: jax.Array  # that was added to the Hessian's diagonal
    products: jax.Array


def newton_by_products(
    times: Callable[[jax.Array], jax.Array],
    slope: jax.Array,
    free: jax.Array,
    value: Scalar,
    size: Scalar,
    shift: float,
    eps: float,
    max_products: Scalar,
) -> Solved:
    """Newton's step by conjugate gradients, for the Hessian plus `shift`.

    The residual must be so small that even the flattest curvature, `shift`, could hide no more than rounding in it.
    A trace of noise joins the gradient, which a symmetry may otherwise keep clear of all negative curvature.

    Beside a curved valley of minima, as of a factorisation, the curvature is slightly negative: about the slope over
    the size of x. The shift grows to cover that much.
    """
    hidden = (shift * eps) ** 0.5 * (jnp.sqrt(jnp.abs(value)) + eps**0.5 * size)
    trace = jnp.where(free, random_signs(0, slope), 0) * hidden / slope.size**0.5
    b = trace - slope
    length = norm(b)
    rtol = jnp.minimum(RESIDUAL, ratio(hidden, length))

    deepest = jnp.minimum(VALLEY * (shift + ratio(length, size)), eps**0.5)

    def solve(carry: tuple[Solved, jax.Array]) -> tuple[Solved, jax.Array]:
        old, _ = carry
        found = conjugate_gradients(
            lambda v: times(v) + old.shift * v, ratio(b, length), rtol=rtol, max_products=max_products
        )
        is_bent = found.curvature <= 0
        reach = norm(found.direction)
        depth = jnp.where(is_bent, old.shift - ratio(found.curvature, reach**2), 0)  # of the curvature below 0
        new = Solved(
            step=found.x * length,
            gain=jnp.where(found.solved, found.gain * length**2, jnp.inf),
            bend=jnp.where(is_bent, ratio(found.direction, reach * jnp.sqrt(depth)), old.bend),
            shift=jnp.maximum(old.shift, SHIFT_GROWTH * depth),
            products=old.products + found.products,
        )
        return new, is_bent & (depth < deepest)

    zeros = jnp.zeros_like(slope)
    first = Solved(zeros, jnp.zeros_like(length), zeros, jnp.full_like(length, shift), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[1], solve, (first, jnp.array(True)))[0]


class Balance(NamedTuple):
    scale: jax.Array
    changed: jax.Array  # whether any variable's scale moved against the others'
    evaluations: jax.Array


def equilibrate(flattened: Flattened, point: Point, scale: jax.Array, height: Scalar) -> Balance:
    """The scale s for which the rows of diag(s) H diag(s) have norms near 1, from a guess and in O(d) memory.

        r_i = mean |s_i (H (s z))_i| over random signs z          s_i' = s_i / sqrt(r_i)

    This is Ruiz's iteration (2001), with the norms estimated as by Bradley and Murray (2011). A variable without
    curvature gets the scale at which its slope gains `height`.
    """
    slope = flattened.active_set(point).slope

    def advance(carry: tuple[Balance, jax.Array, jax.Array]) -> tuple[Balance, jax.Array, jax.Array]:
        (scale, changed, evaluations), _, rounds = carry
        H = hessian(flattened, point, scale)

        def add_probe(k: jax.Array, rows: jax.Array) -> jax.Array:
            return rows + jnp.abs(scale * H.times(scale * random_signs(rounds * PROBES + k, scale))) / PROBES

        rows = finite(jax.lax.fori_loop(jnp.int32(0), jnp.int32(PROBES), add_probe, jnp.zeros_like(scale)))
        rows = jnp.maximum(rows, finite(ratio((scale * slope) ** 2, 2 * height)))
        known = rows > 0
        typical = jnp.exp(ratio(jnp.sum(jnp.log(jnp.where(known, rows, 1))), jnp.sum(known, dtype=rows.dtype)))
        astray = known & ((rows > IMBALANCE * typical) | (rows < typical / IMBALANCE))
        far_astray = known & ((rows > IMBALANCE**2 * typical) | (rows < typical / IMBALANCE**3))
        again = jnp.any(far_astray)
        scale /= jnp.sqrt(jnp.where(astray & (again | changed), rows, typical))
        return Balance(scale, changed | again, evaluations + PROBES * H.cost), again, rounds + 1

    first = Balance(scale, jnp.array(False), jnp.int32(0)), jnp.array(True), jnp.int32(0)
    return jax.lax.while_loop(lambda carry: carry[1] & (carry[2] < MAX_ROUNDS), advance, first)[0]
