"""An objective and its separable prox, as a function of one real vector."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxgd import _internals
from jaxgd._internals import is_tracer
from jaxgd._tree import Tree, precision, real_dtype
from jaxgd.prox import Box, ElasticNet, ProxFn
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.vectors import sums


class Point(NamedTuple):
    x: jax.Array
    value: jax.Array  # with the whole penalty
    grad: jax.Array  # of all but the l1 penalty


class ActiveSet(NamedTuple):
    """The variables that are held at a point, and a box on which the objective is smooth: bounds, or an orthant."""

    slope: jax.Array  # the gradient on this box; 0 for a variable that is held
    free: jax.Array  # False for a variable that is held, as the gradient presses it against a side
    lower: jax.Array
    upper: jax.Array

    def clip(self, x: jax.Array) -> jax.Array:
        return jnp.where(x < self.lower, self.lower, jnp.where(x > self.upper, self.upper, x))


def is_separable(prox: ProxFn | None, dtypes: Iterable[Any]) -> bool:
    """Whether `prox` treats each real number apart, so that each may have a scale of its own."""
    if prox is None:
        return True
    return type(prox) in (Box, ElasticNet) and not any(np.dtype(dtype).kind == "c" for dtype in dtypes)


def ravel(tree: Tree) -> jax.Array:
    """The entries as one real vector, in the widest of their dtypes. On an Explicit mesh each device holds it all."""
    parts = []
    for leaf in map(jnp.asarray, jax.tree.leaves(tree)):
        whole = _placed(leaf, PartitionSpec(), like=leaf).ravel()
        parts += [whole.real, whole.imag] if jnp.iscomplexobj(leaf) else [whole]
    return jnp.concatenate([part.astype(real_dtype(tree)) for part in parts])


def unravel(x: jax.Array, like: Tree) -> Tree:
    """The inverse of `ravel`, for a tree with the shapes, dtypes and shardings of `like`."""
    leaves, structure = jax.tree.flatten(like)
    kinds = [jax.typeof(leaf) for leaf in leaves]
    sizes = [kind.size * (2 if kind.dtype.kind == "c" else 1) for kind in kinds]
    rebuilt = []
    for kind, leaf, part in zip(kinds, leaves, jnp.split(x, np.cumsum(sizes)[:-1]), strict=True):
        entries = jax.lax.complex(*jnp.split(part, 2)) if kind.dtype.kind == "c" else part
        rebuilt.append(_placed(entries.astype(kind.dtype).reshape(kind.shape), kind.sharding.spec, like=leaf))
    return structure.unflatten(rebuilt)


def name_of_entry(tree: Tree, index: int) -> str:
    """How to reach the entry at this index of `ravel(tree)`, such as "['w'][2]"."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        size = leaf.size * (2 if jnp.iscomplexobj(leaf) else 1)
        if index < size:
            place = [int(i) for i in np.unravel_index(index % leaf.size, leaf.shape)]
            return jax.tree_util.keystr(path) + str(place or "")
        index -= size
    return ""


def _placed(x: jax.Array, spec: PartitionSpec, like: jax.Array) -> jax.Array:
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(x, sharding.update(spec=spec)) if any(sharding.spec) else x


def on_mesh_of(tree: Tree) -> contextlib.AbstractContextManager[Any]:
    """Outside a trace, the Explicit mesh that holds any of the arrays. JAX takes no gradient of them without it."""
    arrays: list[Any] = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    placed = [leaf for leaf in arrays if jax.typeof(leaf).sharding.mesh.explicit_axes]
    if not placed or any(map(is_tracer, arrays)) or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(placed[0].sharding.mesh)


class Flattened:
    """F(x) = f(x) + l1 |x| + l2 x^2 / 2 on lower <= x <= upper, for parameters like `like`. It lives in one trace."""

    def __init__(self, objective: Objective, prox: ProxFn | None, like: Tree) -> None:
        self.objective = objective
        self.like = like
        self.bounds = self._spread(prox.lower, prox.upper) if isinstance(prox, Box) else None
        self.strengths = self._spread(prox.l1, prox.l2) if isinstance(prox, ElasticNet) else None

    def _spread(self, *constants: Tree) -> list[jax.Array]:
        """Each constant of a prox, with an entry for each variable: the only point of the box [c, c]."""
        zeros = jax.tree.map(jnp.zeros_like, self.like)
        return [ravel(Box(constant, constant)(zeros)) for constant in constants]

    @functools.cached_property
    def eps(self) -> float:
        """The machine epsilon of the narrowest parameter, or of the value if that is narrower."""
        return max(precision(self.like), precision(jax.eval_shape(self.objective.value_and_grad, self.like)[0]))

    @property
    def has_sides(self) -> bool:
        """Whether any variable can be held."""
        return self.bounds is not None or self.strengths is not None

    def params(self, x: jax.Array) -> Tree:
        return unravel(x, self.like)

    def feasible(self, x: jax.Array) -> jax.Array:
        return x if self.bounds is None else ActiveSet(x, x, *self.bounds).clip(x)

    def _penalty(self, x: jax.Array) -> jax.Array | float:
        if self.strengths is None:
            return 0.0
        l1, l2 = self.strengths
        return sum(sums(l1 * jnp.sign(x) * x, l2 / 2 * x * x))

    def value(self, x: jax.Array) -> jax.Array:
        return self.objective.whole(self.params(x)).astype(x.dtype) + self._penalty(x)

    def point(self, x: jax.Array) -> Point:
        params = self.params(x)
        if len({real_dtype(leaf) for leaf in jax.tree.leaves(params)}) > 1:  # the narrower leaves have rounded x
            x = ravel(params)
        value, grad = self.objective.value_and_grad(params)
        grad = ravel(grad).astype(x.dtype)
        if self.strengths is not None:
            grad += self.strengths[1] * x
        return Point(x, value.astype(x.dtype) + self._penalty(x), grad)

    def active_set(self, point: Point) -> ActiveSet:
        """The active set with which to go downhill from `point`. For l1 it is the orthant of Andrew and Gao (2007)."""
        x = point.x
        slope = point.grad
        everywhere = jnp.full_like(x, jnp.inf)
        if not self.has_sides:
            return ActiveSet(slope, jnp.ones_like(x, bool), -everywhere, everywhere)
        lower, upper = self.bounds or (-everywhere, everywhere)
        if self.strengths is not None:
            l1 = self.strengths[0]
            positive = (x > 0) | ((x == 0) & (slope < 0))
            slope += jnp.where(positive, l1, -l1)
            lower = jnp.where((l1 > 0) & positive, 0, lower)
            upper = jnp.where((l1 > 0) & ~positive, 0, upper)
        held = ((x <= lower) & (slope > 0)) | ((x >= upper) & (slope < 0)) | (lower == upper)
        return ActiveSet(jnp.where(held, 0, slope), ~held, lower, upper)

    def gradient(self, x: jax.Array) -> jax.Array:
        return self.point(x).grad

    @functools.cached_property
    def has_second_derivative(self) -> bool:
        return has_derivative(self.gradient, jax.eval_shape(ravel, self.like))


def has_derivative(f: Callable[[jax.Array], jax.Array], x: Any) -> bool:
    """Whether JAX can push a batch of tangents through f, at a vector like x."""

    def products(x: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.vmap(lambda v: jax.jvp(f, (x,), (v,))[1])(rows)

    try:
        traced = jax.make_jaxpr(products)(*(jax.ShapeDtypeStruct(shape, x.dtype) for shape in (x.shape, (2, x.size))))
    except TypeError, ValueError, NotImplementedError:
        return False
    return not _internals.has_tangent_of_custom_vjp(traced)
