"""Control flow that stays cheap under `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree


def when(condition: Scalar, update: Callable[[Tree], Tree], value: Tree) -> Tree:
    """`update(value)` if `condition`, else `value`. Unlike `lax.cond`, it is skipped when no lane wants it."""
    return jax.lax.while_loop(lambda c: c[0], lambda c: (jnp.zeros_like(c[0]), update(c[1])), (condition, value))[1]


def each(f: Callable[..., Tree], *trees: Tree) -> Tree:
    """f along the first axis, one at a time to spare memory."""
    if len(jax.tree.leaves(trees)[0]) == 1:
        return jax.tree.map(lambda x: x[None], f(*jax.tree.map(lambda x: x[0], trees)))
    return jax.lax.map(lambda row: f(*row), trees)
