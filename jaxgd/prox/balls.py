"""Projections on the l2 ball, the simplex and the l1 ball."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd import _checks
from jaxgd._tree import Scalar, Tree, norm, real_dtype, static, total
from jaxgd.prox.base import Prox, WeightedProx, cast_like, check_axis, is_leaf, map_leaves, standard_promotion, widen
from jaxgd.prox.secular import secular_root

HUGE = 4  # an entry this many times the simplex's radius starts to swallow its digits


def _check_radius(radius: Scalar) -> None:
    _checks.nonnegative("radius", radius)
    if not is_leaf(radius) or np.ndim(radius):
        raise ValueError(f"radius must be one number, for all the leaves together; got {radius!r}")


class L2Ball(WeightedProx):
    """The set |x| <= radius."""

    radius: Scalar

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        length = norm(params)
        inside = length <= self.radius
        divisor = jnp.where(inside, 1, length)
        return cast_like(map_leaves(lambda z: jnp.where(inside, z, z / divisor * self.radius), params), params)

    def weighted(self, z: Tree, step: Scalar, weights: Tree) -> Tree:
        """x = z / (1 + weights t), with the multiplier t that brings it to the sphere."""
        radius = jnp.where(self.radius > 0, self.radius, 1)
        pulls = jax.tree.map(lambda z, w: (z / w / radius).astype(z.dtype), z, weights)
        t = secular_root(pulls, jax.tree.map(jnp.reciprocal, weights), _over_all)
        return jax.tree.map(lambda z, w, t: jnp.where(self.radius > 0, z / (1 + w * t), 0), z, weights, t)


def _over_all(tree: Tree, reduction: str) -> Tree:
    whole = total(tree) if reduction == "sum" else optax.tree.max(tree)
    return jax.tree.map(lambda x: jnp.full_like(x, whole), tree)


def l2_ball(radius: Scalar) -> Prox:
    """The constraint |x| <= radius, on the Euclidean norm of all the leaves together.

    >>> l2_ball(2.0)(jnp.array([0.0, -4.0])).tolist()
    [0.0, -2.0]
    """
    _check_radius(radius)
    return L2Ball(radius)


def _level(z: Tree, weights: Tree, radius: Scalar, floor: jax.Array) -> jax.Array:
    """The tau for which z - tau weights sums to `radius` over the entries whose z / weights is `floor` or more."""
    kept_sum = total(jax.tree.map(lambda x, w: jnp.where(x / w >= floor, x, 0), z, weights))
    kept_weight = total(jax.tree.map(lambda x, w: jnp.where(x / w >= floor, w, 0).astype(x.dtype), z, weights))
    return (kept_sum - radius) / kept_weight


def _support_floor(z: Tree, weights: Tree, radius: Scalar) -> jax.Array:
    """A floor above which lie just the entries that the projection keeps. It has no derivative.

    Michelot (1986): set tau from the entries still in play, drop those below it, and repeat. It ends after a few
    passes over z, where a sort takes log(size) slower ones.
    """
    z, weights, radius = jax.lax.stop_gradient((z, weights, radius))
    top = optax.tree.max(jax.tree.map(jnp.divide, z, weights))
    least = optax.tree.max(jax.tree.map(lambda x, w: (x - radius) / w, z, weights))  # one entry alone sums to radius

    def is_rising(taus: tuple[jax.Array, jax.Array]) -> jax.Array:
        floor, tau = taus
        return tau > floor

    def drop_entries(taus: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        _, tau = taus
        return tau, jnp.minimum(_level(z, weights, radius, tau), top)

    return jax.lax.while_loop(is_rising, drop_entries, drop_entries((top, least.astype(top.dtype))))[0]


def _project_on_simplex(z: Tree, radius: Scalar) -> Tree:
    """max(z - tau, 0), with the tau that makes it sum to `radius`."""
    top = jax.lax.stop_gradient(optax.tree.max(z))
    shift = jnp.where(jnp.abs(top) > HUGE * radius, top, 0)
    z = jax.tree.map(lambda x: x - shift, z)
    ones = jax.tree.map(lambda _: 1.0, z)
    tau = _level(z, ones, radius, _support_floor(z, ones, radius))
    return jax.tree.map(lambda x: jnp.where(x <= tau, 0, x - tau), z)


def _project_with_weights(z: Tree, weights: Tree, radius: Scalar) -> Tree:
    """max(z - tau weights, 0), which sums to `radius`. A second pass undoes the rounding of the first."""
    floor = _support_floor(z, weights, radius)
    kept = jax.tree.map(lambda x, w: jnp.where(x / w >= floor, w, 0), z, weights)
    x = jax.tree.map(lambda x, w: jnp.where(w > 0, x, 0), z, kept)
    for _ in range(2):
        x = optax.tree.add_scale(x, (radius - total(x)) / total(kept), kept)
    return jax.tree.map(lambda x: jnp.where(x < 0, 0, x), x)


class Simplex(WeightedProx):
    """The set x >= 0 with sum(x) = radius, over all the leaves or along `axis` of each."""

    radius: Scalar = None  # None for the unit simplex, which has no number to trace
    axis: int | None = static(default=None)

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        return cast_like(self._on_each(_project_on_simplex, widen(params)), params)

    def weighted(self, z: Tree, step: Scalar, weights: Tree) -> Tree:
        return self._on_each(_project_with_weights, z, weights)

    def _on_each(self, project: Callable[..., Tree], *trees: Tree) -> Tree:
        """project(*parts, radius) for the parts of the trees that are on each simplex."""

        def on_one(*parts: Tree) -> Tree:
            return project(*parts, 1.0 if self.radius is None else jnp.asarray(self.radius, real_dtype(parts)))

        axis = self.axis
        if axis is None:
            return on_one(*trees)

        def on_slices(z: jax.Array, *others: jax.Array) -> jax.Array:
            if not -z.ndim <= axis < z.ndim:
                raise ValueError(f"simplex(axis={axis}) needs that axis in every leaf; got a leaf of shape {z.shape}")
            signature = ",".join(["(n)"] * len(trees)) + "->(n)"
            rows = (jnp.moveaxis(x, axis, -1) for x in (z, *others))
            return jnp.moveaxis(jnp.vectorize(on_one, signature=signature)(*rows), -1, axis)

        return jax.tree.map(on_slices, *trees)


def simplex(radius: Scalar = 1, axis: int | None = None) -> Prox:
    """The constraint x >= 0 with sum(x) = radius: probabilities, or the shares of a budget.

    Args:
        radius: what the entries sum to.
        axis: None puts all the leaves together on one simplex. Otherwise each slice along this axis, of each leaf, is
            on its own: with `axis=-1`, every row of a matrix sums to `radius`.

    >>> simplex(axis=-1)(jnp.array([[1.0, 0.5], [-1.0, 3.0]])).tolist()
    [[0.75, 0.25], [0.0, 1.0]]
    """
    _check_radius(radius)
    check_axis(axis)
    is_unit = isinstance(radius, int | float) and radius == 1
    return Simplex(None if is_unit else radius, axis)


class L1Ball(WeightedProx):
    """The set |x|_1 <= radius. From outside it, the sizes of the entries are projected on a simplex."""

    radius: Scalar

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        sizes = map_leaves(jnp.abs, params)
        length = total(sizes)
        inside = length <= self.radius
        shrunk = _project_on_simplex(sizes, jnp.asarray(self.radius, length.dtype))
        x = jax.tree.map(lambda z, size: jnp.where(inside, z, jnp.sign(z) * size), params, shrunk)
        return cast_like(x, params)

    def weighted(self, z: Tree, step: Scalar, weights: Tree) -> Tree:
        sizes = jax.tree.map(jnp.abs, z)
        length = total(sizes)
        shrunk = _project_with_weights(sizes, weights, jnp.asarray(self.radius, length.dtype))
        return jax.tree.map(lambda z, size: jnp.where(length <= self.radius, z, jnp.sign(z) * size), z, shrunk)


def l1_ball(radius: Scalar) -> Prox:
    """The constraint |x|_1 <= radius, on all the leaves together. Like the lasso, it sets small weights to 0.

    >>> l1_ball(1.0)(jnp.array([3.0, 1.0])).tolist()
    [1.0, 0.0]
    """
    _check_radius(radius)
    return L1Ball(radius)
