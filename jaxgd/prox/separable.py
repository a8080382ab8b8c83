"""Proxes that treat each entry on its own: the elastic net and the box."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks
from jaxgd._tree import Scalar, Tree, absolute, total
from jaxgd.prox.base import Prox, array_module, cast_like, map_leaves, standard_promotion


def soft_threshold(z: jax.Array, threshold: Scalar) -> jax.Array:
    """sign(z) max(|z| - threshold, 0). With a threshold of 0 it is z, and has slope 1 at z = 0 too."""
    dead_zone = jnp.where(threshold > 0, threshold, -1)
    return jnp.where(jnp.abs(z) <= dead_zone, 0, z - threshold * jnp.sign(z))


class ElasticNet(Prox):
    """h(x) = l1 |x|_1 + (l2 / 2) |x|^2."""

    l1: Tree
    l2: Tree
    is_constraint = False

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        def shrink(z: jax.Array, l1: jax.Array, l2: jax.Array) -> jax.Array:
            return soft_threshold(z, step * l1) / (1 + step * l2)

        return cast_like(map_leaves(shrink, params, self.l1, self.l2), params)

    @standard_promotion
    def penalty(self, params: Tree) -> Scalar:
        def terms(x: jax.Array, l1: jax.Array, l2: jax.Array) -> jax.Array:
            return l1 * absolute(x) + jnp.real(l2 / 2 * x * jnp.conj(x))

        return total(map_leaves(terms, params, self.l1, self.l2))


def elastic_net(l1: Tree, l2: Tree) -> Prox:
    """The penalty l1 |x|_1 + (l2 / 2) |x|^2, which makes weights sparse and shrinks the rest.

    Args:
        l1: a number >= 0, an array of them, or a prefix of the parameters.
        l2: likewise.

    >>> elastic_net(1.0, 1.0)(jnp.array([3.0, -0.5]), 1.0).tolist()
    [1.0, 0.0]
    """
    _checks.nonnegative("l1", l1)
    _checks.nonnegative("l2", l2)
    return ElasticNet(l1, l2)


def l1(strength: Tree) -> Prox:
    """The lasso penalty strength |x|_1, which sets small weights to exactly 0. Its prox is soft thresholding.

    Args:
        strength: a number >= 0, an array of them, or a prefix of the parameters such as `{"w": 0.1, "b": 0.0}`.

    >>> l1(1.0)(jnp.array([3.0, -0.5]), 1.0).tolist()
    [2.0, 0.0]
    """
    _checks.nonnegative("strength", strength)
    return ElasticNet(strength, 0.0)


def l2(strength: Tree) -> Prox:
    """The ridge penalty (strength / 2) |x|^2. Its prox divides by 1 + step strength.

    Args:
        strength: as in `l1`.

    >>> l2(1.0)(jnp.array([3.0, -0.5]), 1.0).tolist()
    [1.5, -0.25]
    """
    _checks.nonnegative("strength", strength)
    return ElasticNet(0.0, strength)


class Box(Prox):
    """The set lower <= x <= upper."""

    lower: Tree
    upper: Tree

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        def clip(z: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
            capped = jnp.where(z > upper, upper, z)  # jnp.clip would halve the derivative at a tie
            return jnp.where(z < lower, lower, capped)

        return cast_like(map_leaves(clip, params, self.lower, self.upper), params)


def _check_order(lower: Tree, upper: Tree) -> None:
    """Refuse an empty box. Either bound may be a prefix of the other, so leaves are paired by their paths."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list | tuple) and all(map(np.isscalar, node))

    lows = jax.tree.leaves_with_path(lower, is_leaf=is_numbers)
    highs = jax.tree.leaves_with_path(upper, is_leaf=is_numbers)
    for low_path, low in lows:
        for high_path, high in highs:
            same_leaf = all(a == b for a, b in zip(low_path, high_path, strict=False))
            if same_leaf and array_module(low, high) is np and np.any(np.greater(low, high)):
                raise ValueError(f"lower must not exceed upper; got lower={low} and upper={high}")


def _with_open_ends(bound: Tree, far: float) -> Tree:
    """A bound with `far` for each None that stands alone or among numbers, as SciPy writes it."""

    def is_row(node: Any) -> bool:
        return type(node) in (list, tuple) and all(x is None or np.isscalar(x) for x in node)

    def filled(node: Any) -> Any:
        return type(node)(far if x is None else x for x in node) if is_row(node) else node

    return far if bound is None else jax.tree.map(filled, bound, is_leaf=is_row)


def box(lower: Tree, upper: Tree) -> Prox:
    """The constraint lower <= x <= upper, entry by entry.

    Args:
        lower: a number, an array, or a prefix of the parameters. Where it is -inf or None there is no bound.
        upper: likewise, with inf or None.

    >>> box(0.0, 1.0)(jnp.array([3.0, -0.5, 0.25])).tolist()
    [1.0, 0.0, 0.25]
    """
    lower = _with_open_ends(lower, -np.inf)
    upper = _with_open_ends(upper, np.inf)
    _checks.require("lower", lower, lambda x: x < np.inf, "a number or -inf")
    _checks.require("upper", upper, lambda x: x > -np.inf, "a number or inf")
    _check_order(lower, upper)
    return Box(lower, upper)


def nonnegative() -> Prox:
    """The constraint x >= 0, entry by entry.

    >>> nonnegative()(jnp.array([3.0, -0.5])).tolist()
    [3.0, 0.0]
    """
    return Box(0.0, np.inf)
