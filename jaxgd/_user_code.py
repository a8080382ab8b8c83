"""How compiled code calls code that jaxgd did not write.

A Python function may compute something else each time that it is called, so no compiled program may be found by it.
The function is instead hidden in an `Opaque` leaf, and called through `afresh`. The compiler hears of each such call.
Before it reuses a program it traces those calls again, which is far cheaper than tracing the program.

The same holds for what a user's subclass of a `Node` defines: its methods, its properties and its class attributes.
"""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxgd._internals import is_tracer

type Tree = Any

# While a program is traced, this makes its calls to the user's code.
caller: ContextVar[Callable[[Callable[..., Tree], Tree], Tree] | None] = ContextVar("caller", default=None)


class Opaque:
    """A Python object as one leaf of a pytree. Only code that runs through `afresh` may look inside."""

    def __init__(self, value: Any) -> None:
        self.value = value


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Fixed:
    """A Python value as part of a tree's structure, so that a program is reused only for an equal one."""

    value: Any


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def hide(tree: Tree, floats: bool = False) -> Tree:
    """`tree` with its Python objects `Opaque`, so that each keeps its type. Floats are traced, unless `floats`."""
    traced = () if floats else (float, complex)
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) or type(leaf) in traced else Opaque(leaf), tree)


def reveal(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.value if _is_hidden(leaf) else leaf, tree, is_leaf=_is_hidden)


def _is_hidden(node: Any) -> bool:
    return type(node) in (Opaque, Fixed)


def afresh(f: Callable[..., Tree], *args: Tree) -> Tree:
    """`f(*reveal(args))`, for an `f` of jaxgd's that runs the user's code. It must return a pytree of arrays."""
    call = caller.get()
    if call is None:
        return f(*reveal(args))
    return call(f, args)


def is_ours(definition: Any) -> bool:
    """Whether jaxgd defines this class or function."""
    return getattr(definition, "__module__", "").startswith("jaxgd.")


# Subclasses


def trace_afresh(cls: Any) -> None:
    """Have programs reach what a user's class of nodes defines through `afresh` alone."""
    cls.__getattribute__ = _get_attribute
    if "__call__" in dir(cls) and not is_ours(own_call := cls.__call__):  # Python looks that up by itself

        @functools.wraps(own_call)
        def call(node: Any, *args: Tree, **keywords: Tree) -> Tree:
            if caller.get() is None:
                return own_call(_revealed(node), *args, **keywords)
            return afresh(_call, node, _Function("__call__", 0), args, keywords)

        cls.__call__ = call


def is_users_node(node: Any) -> bool:
    return type(node).__getattribute__ is _get_attribute


def hide_in_users_nodes(tree: Tree) -> Tree:
    """`tree`, in whose nodes of the user's classes the fields may hold any Python objects."""
    return jax.tree.map(lambda node: hide(node) if is_users_node(node) else node, tree, is_leaf=is_users_node)


def jit[**Arguments, Output](f: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
    """`jax.jit`, except for a call with a user's node: JAX would keep the trace, and answer for its old code."""
    jitted = jax.jit(f)

    @functools.wraps(f)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Output:
        has_users_code = any(map(is_users_node, jax.tree.leaves((args, keywords), is_leaf=is_users_node)))
        return (f if has_users_code else jitted)(*args, **keywords)

    return call


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Function:
    """Where a function stands among the leaves of an attribute. A method is its attribute's only leaf."""

    name: str
    place: int


def _get_attribute(node: Any, name: str) -> Any:
    if not _is_users_attribute(node, name):
        return object.__getattribute__(node, name)
    if caller.get() is None:
        return object.__getattribute__(_revealed(node), name)

    def restored(leaf: Any) -> Any:
        if isinstance(leaf, _Function):
            return lambda *args, **keywords: afresh(_call, node, leaf, args, keywords)
        return leaf.value if isinstance(leaf, Fixed) else leaf

    return jax.tree.map(restored, afresh(_read, node, Fixed(name)), is_leaf=lambda x: type(x) in (Fixed, _Function))


def _is_users_attribute(node: Any, name: str) -> bool:
    """A method `with_...` only makes another node, whose hidden fields must stay as they are."""
    if name.startswith(("__", "with_")) or name in object.__getattribute__(node, "__dict__"):
        return False
    owner = next((base for base in type(node).__mro__ if name in vars(base)), None)
    return owner is not None and not is_ours(owner)


def _revealed(node: Any) -> Any:
    return reveal(node) if any(map(_is_hidden, jax.tree.leaves(node, is_leaf=_is_hidden))) else node


def _parts(node: Any, name: str) -> tuple[list[Any], Any]:
    return jax.tree.flatten(getattr(node, name), is_leaf=lambda x: isinstance(x, Partial))


def _read(node: Any, name: str) -> Tree:
    def traceable(place: int, leaf: Any) -> Any:
        if is_tracer(leaf) or (is_array(leaf) and leaf.ndim):
            return leaf
        if callable(leaf):
            return _Function(name, place)
        return Fixed(np.asarray(leaf)[()] if is_array(leaf) else leaf)

    leaves, structure = _parts(node, name)
    return structure.unflatten(traceable(place, leaf) for place, leaf in enumerate(leaves))


def _call(node: Any, function: _Function, args: tuple[Tree, ...], keywords: dict[str, Tree]) -> Tree:
    return _parts(node, function.name)[0][function.place](*args, **keywords)
