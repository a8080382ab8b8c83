"""Pytree plumbing and arithmetic that the whole package shares."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgd._user_code import is_ours, trace_afresh

type Tree = Any  # a pytree of arrays
type Scalar = Any  # a Python number, or an array or tracer with no axes


def static(**options: Any) -> Any:
    """Declare a field of a `Node` as part of its structure: a new value compiles again."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A frozen dataclass that is a pytree. JAX rebuilds it from tracers, so its factory checks the input."""

    def __init_subclass__(cls) -> None:
        # Not `register_dataclass`: there, two classes with like fields have equal structures, and so share programs.
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(node, name) for name in traced], tuple(getattr(node, name) for name in fixed)

        def flatten_with_keys(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return list(zip(map(jax.tree_util.GetAttrKey, traced), children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Any) -> Node:
            return cls(**dict(zip(fixed + traced, (*structure, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        if not is_ours(cls):
            trace_afresh(cls)

    def __repr__(self) -> str:
        fields = ", ".join(f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self))
        return f"{type(self).__name__}({fields})"

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def is_none(leaf: Any) -> bool:
    return leaf is None


def map_present(f: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """`jax.tree.map` that keeps a `None` of `tree`, whatever the other trees hold there."""
    return jax.tree.map(lambda x, *others: None if x is None else f(x, *others), tree, *rest, is_leaf=is_none)


def where(condition: Scalar, yes: Tree, no: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def held_constant[T](tree: T) -> T:
    """`jax.lax.stop_gradient` for a tree that may hold Python objects, as a user's node may."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, tree)


def wide(x: Any) -> jnp.dtype:
    """The dtype to compute with for `x`: its own, and float32 at least."""
    dtype = jnp.result_type(x)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4 else jnp.dtype("float32")


def real_dtype(tree: Tree) -> jnp.dtype:
    """The dtype for scalars that go with `tree`: that of its widest leaf, and float32 at least."""
    return jnp.finfo(jnp.result_type(jnp.float32, *{wide(x) for x in jax.tree.leaves(tree)})).dtype


def precision(tree: Tree) -> float:
    """The machine epsilon of the narrowest leaf."""
    return max(float(jnp.finfo(wide(x)).eps) for x in jax.tree.leaves(tree))


def _pieces(tree: Tree) -> list[jax.Array]:
    """The entries in few arrays. Many small leaves are joined, since XLA compiles and calls a kernel for each."""
    leaves = [jnp.asarray(x) for x in jax.tree.leaves(tree)]
    small = [x.size <= 4096 and not any(jax.typeof(x).sharding.spec) for x in leaves]
    if sum(small) <= 2:
        return leaves
    joined = jnp.concatenate([x.ravel() for x in itertools.compress(leaves, small)])
    return [joined, *(x for x, is_small in zip(leaves, small, strict=True) if not is_small)]


def total(tree: Tree) -> jax.Array:
    """The sum of every entry."""
    sums = [jnp.sum(x, dtype=wide(x)) for x in _pieces(tree)]
    return sum(sums[1:], sums[0]) if sums else jnp.zeros(())


def dot(a: Tree, b: Tree) -> jax.Array:
    """The real inner product <a, b>."""
    return total(map_present(lambda x, y: jnp.real(jnp.conj(x) * y), a, b))


def largest(tree: Tree) -> jax.Array:
    """The max norm."""
    return optax.tree.max([jnp.max(jnp.abs(x), initial=0) for x in _pieces(tree)])


def take_rows(x: jax.Array, index: jax.Array) -> jax.Array:
    """x[index]. On a mesh with Explicit axes the result must say how it is sharded: each batch, as the rows are."""
    # No index is negative. Allowing for one slows a CPU's gather, and has a GPU fuse the loss with its gradient.
    wraps = jax.default_backend() != "cpu"
    take = functools.partial(x.at[index].get, mode="promise_in_bounds", wrap_negative_indices=wraps)
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return take()
    rows, *rest = sharding.spec
    batches = [None] * (index.ndim - 1)
    # Asked for sharded batches at once, XLA would copy all of x to every device.
    taken = take(out_sharding=NamedSharding(sharding.mesh, PartitionSpec(*batches, None, *rest)))
    shards = x.shape[0] // sharding.shard_shape(x.shape)[0]
    if index.shape[-1] % shards:
        return taken
    return jax.sharding.reshard(taken, NamedSharding(sharding.mesh, PartitionSpec(*batches, rows, *rest)))


def absolute(x: jax.Array) -> jax.Array:
    """|x|, with subgradient 0 at 0."""
    return jnp.where(x == 0, 0, jnp.abs(x))


def root(square: jax.Array) -> jax.Array:
    """The square root of a sum of squares, with subgradient 0 at 0."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def norm(tree: Tree) -> jax.Array:
    """The Euclidean norm, with subgradient 0 at 0. Scaling keeps the squares from overflowing or vanishing."""
    info = jnp.finfo(real_dtype(tree))
    tree = _pieces(tree)
    size = largest(jax.lax.stop_gradient(tree))
    far = 2.0 ** (5 * info.maxexp // 16)  # a power of 2, by which scaling is exact
    scale = jnp.where(size > far, far**-2, jnp.where(size < 1 / far, far**2, 1)).astype(info.dtype)
    scaled = [x * scale for x in tree]
    return root(dot(scaled, scaled)) / scale


class StoredKey(Node):
    """A random key as plain integers, which NumPy and orbax can hold."""

    data: jax.Array
    impl: Any = static()


def store_keys(state: Tree) -> Tree:
    """`state` with each random key as a `StoredKey`."""

    def store(x: Any) -> Any:
        is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
        return StoredKey(jax.random.key_data(x), jax.random.key_impl(x)) if is_key else x

    return jax.tree.map(store, state)


def load_keys(state: Tree) -> Tree:
    """The inverse of `store_keys`."""

    def load(x: Any) -> Any:
        return jax.random.wrap_key_data(x.data, impl=x.impl) if isinstance(x, StoredKey) else x

    return jax.tree.map(load, state, is_leaf=lambda x: isinstance(x, StoredKey))


def like(tree: Tree, template: Tree) -> Tree:
    """`tree` in the dtypes of `template`, none of them weak: a loop's carry may not change type."""

    def cast(x: Any, old: Any) -> jax.Array:
        now = jax.typeof(x)
        wanted = jax.typeof(old).dtype
        if now.dtype == wanted and not now.weak_type:
            return x
        return jax.lax.convert_element_type(x, wanted)

    return jax.tree.map(cast, tree, template)
