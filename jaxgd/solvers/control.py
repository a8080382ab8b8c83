"""Control flow that stays cheap under `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgd._internals import with_vmap_rule
from jaxgd._tree import Scalar, Tree, where


def when(condition: Scalar, update: Callable[[Tree], Tree], value: Tree) -> Tree:
    """`update(value)` if `condition`, else `value`. Unlike `lax.cond`, it is skipped when no lane wants it."""
    return jax.lax.while_loop(lambda c: c[0], lambda c: (jnp.zeros_like(c[0]), update(c[1])), (condition, value))[1]


def rarely(condition: Scalar, update: Callable[[Tree], Tree], value: Tree) -> Tree:
    """As `when`, for an update that is costly and seldom due. It has a derivative, too.

    XLA lifts what does not depend on `value` out of the loop of `when`, and so runs it every time. Out of a branch it
    lifts nothing.
    """
    return jax.lax.cond(in_any_lane(condition), lambda old: where(condition, update(old), old), lambda old: old, value)


def _any_over_lanes(size: int, are_mapped: list[bool], condition: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(jnp.any(condition)), False


# A condition as it is; under `vmap`, whether it holds in any lane. So a branch or a loop on it stays one for them all.
in_any_lane = with_vmap_rule(lambda condition: condition, _any_over_lanes)


def each(f: Callable[..., Tree], *trees: Tree) -> Tree:
    """f along the first axis, one at a time to spare memory."""
    if len(jax.tree.leaves(trees)[0]) == 1:
        return jax.tree.map(lambda x: x[None], f(*jax.tree.map(lambda x: x[0], trees)))
    return jax.lax.map(lambda row: f(*row), trees)
