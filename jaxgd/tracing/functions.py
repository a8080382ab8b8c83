"""How compiled code calls a user's function.

A Python function may compute something else each time that it is called, so no compiled program may be found by it.
The function is instead hidden in an `Opaque` leaf, and called through `afresh`. The compiler hears of each such call.
Before it reuses a program it traces those calls again, which is far cheaper than tracing the program.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from jaxgd._tree import Node, Tree, static

# While a program is traced, this makes its calls to the user's code.
caller: ContextVar[Callable[[Callable[..., Tree], Tree], Tree] | None] = ContextVar("caller", default=None)


class Opaque:
    """A Python object as one leaf of a pytree. Only code that runs through `afresh` may look inside."""

    def __init__(self, value: Any) -> None:
        self.value = value


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def hide(tree: Tree, floats: bool = False) -> Tree:
    """`tree` with its Python objects `Opaque`, so that each keeps its type. Floats are traced, unless `floats`."""
    traced = () if floats else (float, complex)
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) or type(leaf) in traced else Opaque(leaf), tree)


def reveal(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.value if isinstance(leaf, Opaque) else leaf, tree)


def afresh(f: Callable[..., Tree], *args: Tree) -> Tree:
    """`f(*reveal(args))`, for an `f` of jaxgd's that runs the user's code. It must return a pytree of arrays."""
    call = caller.get()
    if call is None:
        return f(*reveal(args))
    return call(f, args)


class UserFunction(Node):
    """A user's function as a pytree. Of the keywords that it is offered, it is given those in `names`."""

    f: Any
    shared: dict[str, Any] | None = None  # keywords that it is always given
    names: frozenset[str] = static(default=frozenset())

    def __call__(self, *args: Tree, **offered: Tree) -> Tree:
        keywords = pick(offered, sorted(self.names)) | (self.shared or {})
        return afresh(_apply, self.f, args, keywords)


def _apply(f: Callable[..., Tree], args: tuple[Tree, ...], keywords: dict[str, Tree]) -> Tree:
    return f(*args, **keywords)


class Signature:
    """The parameters of a function that can be given by keyword, once `positional` arguments have been passed."""

    def __init__(self, f: Callable[..., Any], positional: int = 0) -> None:
        try:
            parameters = list(inspect.signature(f, annotation_format=Format.FORWARDREF).parameters.values())
        except ValueError:  # a builtin
            parameters = []
        taken = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:positional]
        left = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p not in taken]
        self.names = [p.name for p in left]
        self.required = [p.name for p in left if p.default is p.empty]
        self.keyword_only = [p.name for p in left if p.kind is p.KEYWORD_ONLY]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)


def pick(values: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The entries of `values` that have these names."""
    return {name: values[name] for name in names if name in values}
