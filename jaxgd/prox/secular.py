"""The one equation behind a ball and a group lasso whose variables each have their own weight."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgd._tree import Tree

MAX_ITERATIONS = 40  # Newton's method takes a handful, and some more where the poles span many orders of magnitude

# over_groups(tree, reduction) gives each entry the "sum" or the "max" of its group.
type OverGroups = Callable[[Tree, str], Tree]


def secular_root(a: Tree, b: Tree, over_groups: OverGroups) -> Tree:
    """For each entry, the least t >= 0 at which |a / (b + t)| <= 1 over its group, where b >= 0.

    1 / |a / (b + t)| is concave and almost linear in t, so Newton's method rises to the root from a lower bound (More
    and Sorensen, 1983). Only its last step is differentiated.
    """

    def newton_step(a: Tree, b: Tree, t: Tree) -> Tree:
        poles = jax.tree.map(lambda b, t: jnp.where(b + t > 0, b + t, 1), b, t)
        squares = jax.tree.map(lambda a, pole: (a / pole) ** 2, a, poles)
        falls = jax.tree.map(jnp.divide, squares, poles)
        return jax.tree.map(_improved, t, over_groups(squares, "sum"), over_groups(falls, "sum"))

    fixed_a, fixed_b = jax.lax.stop_gradient((a, b))

    def rise(carry: tuple[Tree, jax.Array, jax.Array]) -> tuple[Tree, jax.Array, jax.Array]:
        t, _, count = carry
        new = newton_step(fixed_a, fixed_b, t)
        rises = jax.tree.map(lambda new, t: jnp.any(new > t * (1 + jnp.finfo(t.dtype).eps ** 0.5)), new, t)
        return new, jnp.any(jnp.array(jax.tree.leaves(rises))), count + 1

    by_one_entry = jax.tree.map(lambda a, b: jnp.maximum(jnp.abs(a) - b, 0), fixed_a, fixed_b)
    first = over_groups(by_one_entry, "max"), jnp.array(True), jnp.int32(0)
    t, _, _ = jax.lax.while_loop(lambda carry: carry[1] & (carry[2] < MAX_ITERATIONS), rise, first)
    return newton_step(a, b, t)


def _improved(t: jax.Array, square: jax.Array, fall: jax.Array) -> jax.Array:
    """`square` is |a / (b + t)|^2, and `fall` half the rate at which it falls."""
    is_at_zero = (t == 0) & (square <= 1)
    square, fall = (jnp.where(is_at_zero, 1, x) for x in (square, fall))
    return jnp.where(is_at_zero, 0, jnp.maximum(t + (jnp.sqrt(square) - 1) * square / fall, 0))
