"""The group lasso, whose groups are leaves, slices of leaves, or entries that share a label."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks
from jaxgd._tree import Scalar, Tree, norm, real_dtype, root, static, total
from jaxgd.prox.base import (
    Prox,
    WeightedProx,
    array_module,
    cast_like,
    check_axis,
    check_broadcast,
    lists_as_arrays,
    map_leaves,
    spread,
    standard_promotion,
    widen,
)
from jaxgd.prox.secular import OverGroups, secular_root


def _kept_share(length: jax.Array, threshold: jax.Array) -> jax.Array:
    """max(1 - threshold / length, 0): the prox multiplies a group of this length by it."""
    vanishes = (length <= threshold) & (threshold > 0)
    divisor = jnp.where(vanishes | (length == 0), 1, length)
    return jnp.where(vanishes, 0, 1 - threshold / divisor)


def _scale(z: jax.Array, share: jax.Array) -> jax.Array:
    return jnp.where(share == 0, 0, z * share)  # the product alone would leave -0.0


def _shrink_with_weights(z: Tree, thresholds: Tree, over_groups: OverGroups) -> Tree:
    """x = z length / (length + thresholds), where `length` is that of x over each group."""

    def shrink(z: jax.Array, threshold: jax.Array, length: jax.Array) -> jax.Array:
        return _scale(z, jnp.where(threshold > 0, length / jnp.where(threshold > 0, length + threshold, 1), 1))

    return jax.tree.map(shrink, z, thresholds, secular_root(z, thresholds, over_groups))


class GroupLasso(WeightedProx):
    """h(x) = sum_g strength_g |x_g|, where a group is a leaf, or a slice of one along `axis`."""

    strength: Tree
    axis: int | None = static()
    is_constraint = False

    def _lengths(self, x: jax.Array, strength: jax.Array) -> jax.Array:
        if self.axis is None or x.ndim == 0:
            lengths = norm(x).reshape((1,) * x.ndim)
        else:
            lengths = root(jnp.sum(jnp.abs(x) ** 2, self.axis, keepdims=True))
        check_broadcast("group_lasso's strength", strength.shape, "one number for each group,", lengths.shape)
        return lengths

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        def shrink(z: jax.Array, strength: jax.Array) -> jax.Array:
            return _scale(z, _kept_share(self._lengths(z, strength), step * strength))

        return cast_like(map_leaves(shrink, params, self.strength), params)

    def weighted(self, z: Tree, step: Scalar, weights: Tree) -> Tree:
        def over_groups(tree: Tree, reduction: str) -> Tree:
            def reduce(x: jax.Array) -> jax.Array:
                reduced = getattr(jnp, reduction)(x, self.axis if x.ndim else None, keepdims=True, initial=0)
                return jnp.broadcast_to(reduced, x.shape)

            return jax.tree.map(reduce, tree)

        thresholds = map_leaves(lambda w, strength: (step * strength * w).astype(w.dtype), weights, self.strength)
        return _shrink_with_weights(z, thresholds, over_groups)

    @standard_promotion
    def penalty(self, params: Tree) -> Scalar:
        return total(map_leaves(lambda x, strength: strength * self._lengths(x, strength), params, self.strength))


class LabelledGroupLasso(WeightedProx):
    """h(x) = sum_g strength_g |x_g|, where `groups` gives each entry its g, from 0 to `count` - 1."""

    strength: Scalar
    groups: Tree
    count: int = static()
    is_constraint = False

    def _labels(self, params: Tree) -> Tree:
        """The g of every entry of `params`."""
        try:
            labels = spread(self.groups, params)
        except TypeError, ValueError:
            wanted = jax.tree.map(np.shape, params)
            got = jax.tree.map(np.shape, self.groups)
            raise ValueError(f"groups must have a label for each weight, in the shape {wanted}; got {got}") from None
        return jax.tree.map(lambda g, x: jnp.broadcast_to(g, np.shape(x)).astype(jnp.int32), labels, params)

    def _reduced(self, x: Tree, labels: Tree, reduction: str) -> jax.Array:
        """The "sum" or the "max" of each group's entries, none of which is negative."""
        reduced = jnp.zeros(self.count, real_dtype(x))
        for leaf, g in zip(jax.tree.leaves(x), jax.tree.leaves(labels), strict=True):
            reduced = reduced.at[g].add(leaf) if reduction == "sum" else reduced.at[g].max(leaf)
        return reduced

    def _lengths(self, x: Tree, labels: Tree) -> jax.Array:
        return root(self._reduced(jax.tree.map(lambda leaf: jnp.abs(leaf) ** 2, x), labels, "sum"))

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        z = widen(params)
        labels = self._labels(z)
        lengths = self._lengths(z, labels)
        shares = _kept_share(lengths, step * jnp.asarray(self.strength, lengths.dtype))
        return cast_like(jax.tree.map(lambda z, g: _scale(z, shares[g]), z, labels), params)

    def weighted(self, z: Tree, step: Scalar, weights: Tree) -> Tree:
        labels = self._labels(z)

        def over_groups(tree: Tree, reduction: str) -> Tree:
            reduced = self._reduced(tree, labels, reduction)
            return jax.tree.map(lambda x, g: reduced[g].astype(x.dtype), tree, labels)

        strengths = jnp.broadcast_to(jnp.asarray(self.strength, real_dtype(z)), self.count)
        thresholds = jax.tree.map(lambda w, g: (step * strengths[g] * w).astype(w.dtype), weights, labels)
        return _shrink_with_weights(z, thresholds, over_groups)

    @standard_promotion
    def penalty(self, params: Tree) -> Scalar:
        x = widen(params)
        lengths = self._lengths(x, self._labels(x))
        return jnp.sum(jnp.asarray(self.strength, lengths.dtype) * lengths)


def _number_groups(groups: Tree) -> tuple[Tree, int]:
    """Each label replaced by its place among the sorted labels, and how many places there are."""
    leaves, structure = jax.tree.flatten(lists_as_arrays(groups))
    if not sum(leaf.size for leaf in leaves):
        raise ValueError(f"groups must have a label for each weight; got {groups!r}")
    xp = array_module(leaves)
    labels = xp.concatenate([leaf.ravel() for leaf in leaves])
    if xp is np:
        if labels.dtype.kind == "f":
            _checks.require("groups", labels, lambda g: g == np.floor(g), "whole numbers or strings")
        distinct, places = np.unique(labels, return_inverse=True)
    else:  # traced labels may all differ
        distinct, places = jnp.unique(labels, return_inverse=True, size=labels.size)
    ends = np.cumsum([leaf.size for leaf in leaves])
    pieces = xp.split(places.astype(np.int32), ends[:-1])
    numbered = [piece.reshape(leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True)]
    return structure.unflatten(numbered), len(distinct)


def group_lasso(strength: Tree, *, axis: int | None = None, groups: Tree = None) -> Prox:
    """The penalty strength sum_g |x_g|, which sets whole groups of weights to 0. By default each leaf is a group.

    Args:
        strength: a number >= 0, or one for each group. With `groups`, they follow the sorted labels; without, they
            are a prefix of the parameters.
        axis: make a group of each slice along this axis. With `axis=-1`, each row of a matrix is one.
        groups: a label for each weight, integer or string, in the shape of the parameters or of a prefix of them.
            Weights that share a label are a group, in whichever leaves they lie.

    >>> group_lasso(2.5, groups=["a", "a", "b"])(jnp.array([3.0, 4.0, 1.0]), 1.0).tolist()
    [1.5, 2.0, 0.0]
    """
    _checks.nonnegative("strength", strength)
    check_axis(axis)
    if groups is None:
        return GroupLasso(strength, axis)
    if axis is not None:
        raise ValueError(f"group_lasso takes axis or groups, not both; got axis={axis}")

    numbered, count = _number_groups(groups)
    strengths = lists_as_arrays(strength)
    if not hasattr(strengths, "shape") or strengths.shape not in ((), (count,)):
        got = jax.tree.map(np.shape, strengths)
        if array_module(numbered) is jnp:
            raise ValueError(f"strength must be one number where groups is traced; got shape {got}")
        raise ValueError(f"strength must be one number, or one for each of the {count} groups; got shape {got}")
    return LabelledGroupLasso(strengths if strengths.ndim else strength, numbered, count)
