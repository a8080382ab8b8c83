"""What a prox is, and how its constants meet the leaves of the parameters."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._internals import is_tracer
from jaxgd._tree import Node, Scalar, Tree, wide
from jaxgd._user_code import is_ours

type ProxFn = Callable[[Tree, Scalar], Tree]


def standard_promotion[**Arguments, Output](method: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
    """Let `method` broadcast and mix precisions where the caller has told JAX to refuse that.

    A prox or a rule does both on purpose, and casts its results back to the dtypes that it was given.
    """

    @functools.wraps(method)
    def promoting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return method(*args, **kwargs)

    return promoting


class Prox(Node):
    """A prox that knows its penalty h. It is a pytree, so a new strength or bound compiles nothing."""

    is_constraint: ClassVar[bool] = True

    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        """The x that minimises h(x) + |x - params|^2 / (2 step), in the dtypes of `params`."""
        raise NotImplementedError

    def penalty(self, params: Tree) -> Scalar:
        """h(params). A constraint's is 0, at an infeasible point too."""
        return 0.0

    def scaled(self, scale: Tree) -> Prox | None:
        """The prox of u -> h(scale u), which takes a step for each variable; None if this one cannot."""
        return None


class WeightedProx(Prox):
    """A prox that couples variables, and yet can weigh each one's distance by itself."""

    def weighted(self, z: Tree, step: Scalar, weights: Tree) -> Tree:
        """The x that minimises h(x) + sum_i (x_i - z_i)^2 / (2 step weights_i), for real z."""
        raise NotImplementedError

    def scaled(self, scale: Tree) -> Prox:
        return Scaled(self, scale)


class Scaled(Prox):
    """h(scale u), as a function of u."""

    inner: WeightedProx
    scale: Tree

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        z = jax.tree.map(jnp.multiply, self.scale, params)
        x = self.inner.weighted(z, step, jax.tree.map(jnp.square, self.scale))
        return cast_like(jax.tree.map(jnp.divide, x, self.scale), params)

    def penalty(self, params: Tree) -> Scalar:
        return self.inner.penalty(jax.tree.map(jnp.multiply, self.scale, params))


def scaled(prox: Any, scale: Tree) -> Any:
    """`Prox.scaled`. It is None for complex variables, and for a user's prox, which may override any of ours."""
    can_scale = (
        is_ours(type(prox)) and hasattr(prox, "scaled") and not any(map(jnp.iscomplexobj, jax.tree.leaves(scale)))
    )
    return prox.scaled(scale) if can_scale else None


def penalty(prox: ProxFn | None, params: Tree) -> Scalar:
    """h(params), or 0 for a prox that does not know its own."""
    own_penalty = getattr(prox, "penalty", None)
    return 0.0 if own_penalty is None else own_penalty(params)


def check_prox(prox: Any) -> None:
    """Refuse anything but a prox or None."""
    if prox is not None and not callable(prox):
        raise TypeError(f"prox must be a function prox(params, step), such as jaxgd.prox.l1(0.1); got {prox!r}")


def widen(params: Tree) -> Tree:
    """`params` as arrays to compute with: float32 at least."""
    return jax.tree.map(lambda x: jnp.asarray(x, wide(x)), params)


def cast_like(values: Tree, params: Tree) -> Tree:
    """`values` in the dtypes of `params`. Integers give floats."""
    return jax.tree.map(lambda value, x: value.astype(jnp.result_type(x, 1.0)), values, params)


def map_leaves(f: Callable[..., jax.Array], params: Tree, *constants: Tree) -> Tree:
    """f(leaf, *its constants) for each leaf of `params`, computed in float32 at least."""

    def apply(x: jax.Array, *values: Any) -> jax.Array:
        real = jnp.finfo(x.dtype).dtype
        return f(x, *(jnp.asarray(value, real) for value in values))

    return jax.tree.map(apply, widen(params), *(spread(constant, params) for constant in constants))


def is_leaf(tree: Tree) -> bool:
    return jax.tree_util.all_leaves([tree])


def spread(constant: Tree, params: Tree) -> Tree:
    """A prefix of `params`, repeated down to its leaves. Beside a leaf, a list is an array."""
    if not jax.tree.leaves(params):
        return params
    if is_leaf(params):
        array = jnp.asarray(constant)
        check_broadcast("a prox's strength or bound", array.shape, "the parameters' shape", np.shape(params))
        return array
    if is_leaf(constant):
        return jax.tree.map(lambda leaf: spread(constant, leaf), params)
    return jax.tree.map(lambda child, part: spread(part, child), params, constant, is_leaf=lambda x: x is not params)


def lists_as_arrays(tree: Tree) -> Tree:
    """`tree` with an array for each leaf, where a list of scalars, or a list of such lists, counts as one leaf."""

    def is_table(node: Any) -> bool:
        if not isinstance(node, list | tuple):
            return False
        return all(np.isscalar(entry) or _is_traced_scalar(entry) or is_table(entry) for entry in node)

    def to_array(node: Any) -> Any:
        return array_module(node).asarray(node)

    return jax.tree.map(to_array, tree, is_leaf=is_table)


def _is_traced_scalar(value: Any) -> bool:
    return is_tracer(value) and value.ndim == 0


def array_module(*trees: Tree) -> Any:
    """NumPy where every value is known, so that it can be checked and used in float64; else `jax.numpy`."""
    is_traced = any(map(is_tracer, jax.tree.leaves(trees)))
    return jnp if is_traced else np


def check_broadcast(name: str, shape: tuple[int, ...], target: str, wanted: tuple[int, ...]) -> None:
    """Refuse a `shape` that does not broadcast to `wanted`."""
    last_axes = zip(reversed(shape), reversed(wanted), strict=False)
    if len(shape) > len(wanted) or any(size not in (1, full) for size, full in last_axes):
        raise ValueError(f"{name} must broadcast to {target} {wanted}; got {shape}")


def check_axis(axis: int | None) -> None:
    """Refuse anything but None or one axis."""
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral | None):
        raise TypeError(f"axis must be None or a whole number known before the run; got {axis!r}")
