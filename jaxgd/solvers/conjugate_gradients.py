"""Linear systems that are known only by their products."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, dot, where

type Linear = Callable[[Tree], Tree]


class Solution(NamedTuple):
    x: Tree
    gain: jax.Array  # <b, x> / 2: how far the quadratic <x, A x> / 2 - <b, x> has fallen from x = 0
    solved: jax.Array  # whether the residual met its tolerance, with positive curvature all the way
    products: jax.Array  # with A
    direction: Tree  # the last p, if its curvature was not positive;
    curvature: jax.Array  # and the last <p, A p>


class _Iterate(NamedTuple):
    x: Tree
    residual: Tree
    direction: Tree
    square: jax.Array  # <r, M r>
    gain: jax.Array
    curvature: jax.Array
    products: jax.Array


def conjugate_gradients(
    apply: Linear, b: Tree, *, rtol: Scalar, max_products: Scalar, precondition: Linear = lambda r: r
) -> Solution:
    """Solve A x = b for a symmetric A, from x = 0 (Hestenes and Stiefel, 1952). M, which is near 1 / A, preconditions.

        alpha = <r, M r> / <p, A p>       x' = x + alpha p       r' = r - alpha A p
        beta  = <r', M r'> / <r, M r>     p' = M r' + beta p

    It ends once <r, M r> has fallen by rtol^2, or before a direction whose curvature is not positive. Unlike
    `jax.scipy.sparse.linalg.cg`, it says which, and it compiles A once.
    """
    direction = precondition(b)
    square = dot(b, direction)
    target = rtol**2 * square

    def going(it: _Iterate) -> jax.Array:
        return (it.curvature > 0) & (it.square > target) & (it.products < max_products)

    def advance(it: _Iterate) -> _Iterate:
        product = apply(it.direction)
        curvature = dot(it.direction, product)
        convex = curvature > 0
        alpha = jnp.where(convex, it.square / jnp.where(convex, curvature, 1), 0)
        x = _add(it.x, alpha, it.direction)
        residual = where(convex, _add(it.residual, -alpha, product), it.residual)
        preconditioned = precondition(residual)
        square = dot(residual, preconditioned)
        direction = where(convex, _add(preconditioned, square / it.square, it.direction), it.direction)
        return _Iterate(x, residual, direction, square, it.gain + alpha * it.square / 2, curvature, it.products + 1)

    zeros = jax.tree.map(jnp.zeros_like, b)
    first = _Iterate(zeros, b, direction, square, jnp.zeros_like(square), jnp.ones_like(square), jnp.int32(0))
    last = jax.lax.while_loop(going, advance, first)
    solved = (last.curvature > 0) & (last.square <= target)
    return Solution(last.x, last.gain, solved, last.products, last.direction, last.curvature)


def _add(x: Tree, factor: jax.Array, y: Tree) -> Tree:
    return jax.tree.map(lambda x, y: (x + factor.astype(x.dtype) * y).astype(x.dtype), x, y)
