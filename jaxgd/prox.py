"""Proximal operators over pytrees: prox(z, step) = argmin_x h(x) + |x - z|^2 / (2 step).

Any function `prox(params, step) -> params` is a prox. If it has a method `penalty(params)`, as those made here do, the
drivers add that h to the reported value. A strength or a bound is a number, an array, or a pytree that is a prefix of
the parameters; a ball or the simplex holds all the leaves together.
"""

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd import _checks
from jaxgd._tree import Node, Scalar, Tree, absolute, norm, root, static, total, wide

__all__ = ["box", "elastic_net", "group_lasso", "l1", "l1_ball", "l2", "l2_ball", "nonnegative", "simplex"]

ProxFn: TypeAlias = Callable[[Tree, Scalar], Tree]


class Prox(Node):
    """A prox that knows its penalty. A constraint's is 0, at an infeasible point too."""

    is_constraint: ClassVar[bool] = True

    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        raise NotImplementedError

    def penalty(self, params: Tree) -> Scalar:
        return 0.0


def penalty(prox: ProxFn | None, params: Tree) -> Scalar:
    """h(params), or 0 for a prox that does not know its own."""
    return getattr(prox, "penalty", lambda _: 0.0)(params)


def _entrywise(f: Callable[..., jax.Array], params: Tree, *constants: Tree, keep_dtype: bool = True) -> Tree:
    """Map f(leaf, *its constants) over `params`, in float32 at least."""

    def apply(x: Any, *values: Any) -> jax.Array:
        out = f(jnp.asarray(x, wide(x)), *(jnp.asarray(c, jnp.finfo(wide(x)).dtype) for c in values))
        return _like(out, x) if keep_dtype else out

    return jax.tree.map(apply, params, *(_spread(c, params) for c in constants))


def _spread(constant: Tree, params: Tree) -> Tree:
    """A prefix of `params`, repeated down to its leaves. Beside a leaf, a list is an array."""
    if not jax.tree.leaves(params):
        return params
    if jax.tree_util.all_leaves([params]):
        constant = jnp.asarray(constant)
        _check_shape(constant.shape, np.shape(params))
        return constant
    if jax.tree_util.all_leaves([constant]):
        return jax.tree.map(lambda leaf: _spread(constant, leaf), params)
    return jax.tree.map(lambda part, c: _spread(c, part), params, constant, is_leaf=lambda node: node is not params)


def _check_shape(shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if len(shape) > len(wanted) or any(a not in (1, b) for a, b in zip(shape[::-1], wanted[::-1], strict=False)):
        raise ValueError(f"a prox's strength or bound must broadcast to the parameters' shape {wanted}; got {shape}")


def _like(value: jax.Array, x: Any) -> jax.Array:
    return value.astype(jnp.result_type(x, 1.0))


def _soft_threshold(z: jax.Array, threshold: Scalar) -> jax.Array:
    return jnp.where(jnp.abs(z) <= jnp.where(threshold > 0, threshold, -1), 0, z - threshold * jnp.sign(z))


class ElasticNet(Prox):
    l1: Tree
    l2: Tree
    is_constraint = False

    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        return _entrywise(lambda z, a, b: _soft_threshold(z, step * a) / (1 + step * b), params, self.l1, self.l2)

    def penalty(self, params: Tree) -> Scalar:
        def term(x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
            return a * absolute(x) + jnp.real(b / 2 * x * jnp.conj(x))

        return total(_entrywise(term, params, self.l1, self.l2, keep_dtype=False))


def elastic_net(l1: Tree, l2: Tree) -> Prox:
    """The prox of l1 |x|_1 + (l2 / 2) |x|^2."""
    _checks.nonnegative("l1", l1)
    _checks.nonnegative("l2", l2)
    return ElasticNet(l1, l2)


def l1(strength: Tree) -> Prox:
    """The prox of strength |x|_1: soft thresholding.

    >>> l1(1.0)(jnp.array([3.0, -0.5]), 1.0).tolist()
    [2.0, 0.0]
    """
    _checks.nonnegative("strength", strength)
    return ElasticNet(strength, 0.0)


def l2(strength: Tree) -> Prox:
    """The prox of (strength / 2) |x|^2."""
    _checks.nonnegative("strength", strength)
    return ElasticNet(0.0, strength)


class GroupLasso(Prox):
    strength: Tree
    axis: int | None = static()
    is_constraint = False

    def _length(self, x: jax.Array) -> jax.Array:
        if self.axis is None or x.ndim == 0:
            return norm(x)
        return root(jnp.sum(jnp.abs(x) ** 2, self.axis, keepdims=True))

    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        def shrink(z: jax.Array, strength: jax.Array) -> jax.Array:
            length, threshold = self._length(z), step * strength
            shrunk = z * (1 - threshold / jnp.where(length > 0, length, 1))
            return jnp.where((length <= threshold) & (threshold > 0), 0, shrunk)

        return _entrywise(shrink, params, self.strength)

    def penalty(self, params: Tree) -> Scalar:
        return total(_entrywise(lambda x, a: a * self._length(x), params, self.strength, keep_dtype=False))


def group_lasso(strength: Tree, *, axis: int | None = None) -> Prox:
    """The prox of strength sum_g |x_g|. Each leaf is a group; with `axis=-1`, each of its rows is."""
    _checks.nonnegative("strength", strength)
    return GroupLasso(strength, axis)


class Box(Prox):
    lower: Tree
    upper: Tree

    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        def clip(z: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
            return jnp.where(z < lower, lower, jnp.where(z > upper, upper, z))  # jnp.clip halves a derivative at a tie

        return _entrywise(clip, params, self.lower, self.upper)


def box(lower: Tree, upper: Tree) -> Prox:
    """The projection on lower <= x <= upper. A bound may be infinite."""
    _checks.require("lower", lower, lambda x: x < np.inf, "a number or -inf")
    _checks.require("upper", upper, lambda x: x > -np.inf, "a number or inf")

    def check(low: Any, high: Any) -> None:
        if not any(map(_checks.is_tracer, jax.tree.leaves((low, high)))) and np.any(np.greater(low, high)):
            raise ValueError(f"lower must not exceed upper; got lower={low} and upper={high}")

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list | tuple) and all(map(np.isscalar, node))

    # Either bound may be a prefix of the other, so pair the leaves whose paths agree as far as both go.
    lows, highs = (jax.tree.leaves_with_path(bound, is_leaf=is_numbers) for bound in (lower, upper))
    for low_path, low in lows:
        for high_path, high in highs:
            if all(a == b for a, b in zip(low_path, high_path, strict=False)):
                check(low, high)
    return Box(lower, upper)


def nonnegative() -> Prox:
    """The projection on x >= 0."""
    return Box(0.0, np.inf)


def _check_radius(radius: Scalar) -> None:
    _checks.nonnegative("radius", radius)
    if not jax.tree_util.all_leaves([radius]) or np.ndim(radius):
        raise ValueError(f"radius must be one number, for all the leaves together; got {radius!r}")


class L2Ball(Prox):
    radius: Scalar

    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        length = norm(params)
        inside = length <= self.radius
        divisor = jnp.where(inside, 1, length)
        return _entrywise(lambda z: jnp.where(inside, z, z / divisor * self.radius), params)


def l2_ball(radius: Scalar) -> Prox:
    """The projection on |x| <= radius."""
    _check_radius(radius)
    return L2Ball(radius)


def _project_on_simplex(z: Tree, mass: Scalar) -> Tree:
    """max(z - tau, 0), with the tau that makes it sum to `mass`.

    Michelot (1986): set tau from the entries still in play, drop those below it, and repeat. It ends after a few
    passes over z, where a sort takes log(size) slower ones.
    """
    top = jax.lax.stop_gradient(optax.tree.max(z))
    shift = jnp.where(jnp.abs(top) > 4 * jax.lax.stop_gradient(mass), top, 0)  # a huge entry would swallow `mass`
    z = jax.tree.map(lambda x: x - shift, z)

    def level(z: Tree, mass: Scalar, floor: jax.Array) -> jax.Array:
        kept = total(jax.tree.map(lambda x: jnp.where(x >= floor, x, 0), z))
        return (kept - mass) / total(jax.tree.map(lambda x: (x >= floor).astype(x.dtype), z))

    fixed = jax.lax.stop_gradient((z, mass))  # the search finds the support; the last `level` is differentiated
    first = top - shift - jnp.asarray(fixed[1], top.dtype)
    floor, _ = jax.lax.while_loop(
        lambda taus: taus[1] > taus[0], lambda taus: (taus[1], level(*fixed, taus[1])), (first, level(*fixed, first))
    )
    tau = level(z, mass, floor)
    return jax.tree.map(lambda x: jnp.where(x <= tau, 0, x - tau), z)


class Simplex(Prox):
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        widened = _entrywise(lambda z: z, params, keep_dtype=False)
        return jax.tree.map(_like, _project_on_simplex(widened, 1.0), params)


def simplex() -> Prox:
    """The projection on x >= 0 with sum(x) = 1."""
    return Simplex()


class L1Ball(Prox):
    radius: Scalar

    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        sizes = _entrywise(jnp.abs, params, keep_dtype=False)
        inside = total(sizes) <= self.radius
        shrunk = _project_on_simplex(sizes, jnp.asarray(self.radius, total(sizes).dtype))
        return jax.tree.map(lambda z, size: _like(jnp.where(inside, z, jnp.sign(z) * size), z), params, shrunk)


def l1_ball(radius: Scalar) -> Prox:
    """The projection on |x|_1 <= radius."""
    _check_radius(radius)
    return L1Ball(radius)
