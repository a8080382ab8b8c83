"""Where a run starts: which leaves of the user's `x0` are parameters, and the model's first state."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._checks import count
from jaxgd._internals import is_tracer
from jaxgd._tree import Tree, store_keys, wide
from jaxgd._user_code import Opaque, is_array
from jaxgd.batches.arrays import as_array, is_number_list, on_device
from jaxgd.problems import Problem
from jaxgd.solvers.objective import View
from jaxgd.tracing.functions import Signature, pick


class Start(NamedTuple):
    params: Tree  # floating arrays of float32 at least, with None for each leaf that is no parameter
    view: View
    model_state: Tree


def is_function(value: Any) -> bool:
    """Whether `value` is to be called. A model that is a callable pytree is not."""
    return isinstance(value, functools.partial) or (callable(value) and jax.tree_util.all_leaves([value]))


def read_seed(name: str, seed: Any) -> Any:
    if isinstance(seed, jax.Array) and (seed.shape or not jnp.issubdtype(seed.dtype, jnp.integer)):
        raise TypeError(f"{name} must be an integer, not a key or an array; got {jax.typeof(seed).str_short()}")
    if is_tracer(seed):
        return seed.astype(jnp.uint32)
    return np.uint32(count(name, seed, 0, 2**32 - 1))


def settings_named_by(x0: Any) -> list[str]:
    """The settings that an `x0` or a `model_state` asks for, if it is a function of a key."""
    return Signature(x0, positional=1).required if is_function(x0) else []


def read_start(objective: Any, x0: Any, model_state: Any, seed: Any, settings: dict[str, Any]) -> Start:
    """The start of the lane with this seed and these settings."""

    def made(value: Any) -> Tree:
        if not is_function(value):
            return value
        return value(jax.random.key(seed), **pick(settings, settings_named_by(value)))

    if x0 is None and not isinstance(objective, Problem):
        raise TypeError("x0 is required unless objective is a Problem, which brings its own start")
    params, view = _parameters(objective.x0 if x0 is None else made(x0))
    if x0 is not None and isinstance(objective, Problem):
        _check_shape(objective, params)
    return Start(params, view, _model_state(made(model_state)))


def _model_state(tree: Tree) -> Tree:
    def array(leaf: Any) -> Any:
        leaf = on_device("model_state", leaf)
        if not is_array(leaf) and not isinstance(leaf, int | float):
            raise TypeError(f"model_state must be a pytree of arrays, or a function of a key; it holds {leaf!r}")
        return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf, jax.typeof(leaf).dtype)

    return store_keys(jax.tree.map(array, tree))


def _check_shape(problem: Problem, params: Tree) -> None:
    got = jax.tree.map(jnp.shape, params)
    wanted = jax.tree.map(jnp.shape, problem.x0)
    if got != wanted and wanted != ():  # a function of one number takes any array, entry by entry
        raise ValueError(f"x0 must have the shape {wanted} of this problem's parameters; got {got}")


def _is_module(node: Any) -> bool:
    """Whether `node` is a model or a layer, such as one of Equinox's, whose Python numbers configure it."""
    return callable(node) or any(base.__name__ == "Module" for base in type(node).__mro__)


def _parameters(x0: Tree) -> tuple[Tree, View]:
    """The parameters of `x0`, and the view that turns them back into its like.

    In a module they are the floating arrays. Elsewhere they are all the numbers, and a list of numbers is an array.
    """

    def converted(part: Any) -> Any:
        return part if _is_module(part) else as_array("x0", part)

    def is_part(node: Any) -> bool:
        return node is None or is_number_list(node) or _is_module(node)

    parts, outline = jax.tree.flatten(x0, is_leaf=is_part)
    parts = [converted(part) for part in parts]
    leaves, structure = jax.tree.flatten(outline.unflatten(parts), is_leaf=lambda node: node is None)
    dtypes = tuple(
        _parameter_dtype(leaf, _is_module(part))
        for part in parts
        for leaf in jax.tree.leaves(part, is_leaf=lambda node: node is None)
    )
    params = [None if dtype is None else _widened(leaf, dtype) for leaf, dtype in zip(leaves, dtypes, strict=True)]
    if not sum(leaf.size for leaf in params if leaf is not None):
        raise ValueError(f"x0 must hold at least one number to optimise; got {x0!r}")
    others = [leaf for leaf, dtype in zip(leaves, dtypes, strict=True) if dtype is None]
    return structure.unflatten(params), View(dtypes, tuple(map(_other, others)))


def _other(leaf: Any) -> Any:
    if leaf is None:
        return None
    return on_device("x0", leaf) if is_array(leaf) else Opaque(leaf)


def _parameter_dtype(leaf: Any, in_module: bool) -> np.dtype | None:
    """The floating dtype in which the objective sees this leaf; None if it is no parameter."""
    default = jax.dtypes.canonicalize_dtype(float)
    if is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact):
        return jax.dtypes.canonicalize_dtype(leaf.dtype)
    if in_module:
        return None
    if type(leaf) is complex:
        return jax.dtypes.canonicalize_dtype(complex)
    is_number = type(leaf) in (int, float) or (is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer))
    return default if is_number else None


def _widened(leaf: Any, dtype: np.dtype) -> Any:
    wanted = dtype if dtype.itemsize >= 4 else wide(dtype)
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf, wanted)
    return leaf if leaf.dtype == wanted else leaf.astype(wanted)
