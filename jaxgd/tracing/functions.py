"""A user's function in a job, and the keywords that it takes."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable
from typing import Any

from jaxgd._tree import Node, Tree, static
from jaxgd._user_code import afresh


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
        bound = _bound_by_partial(f)
        self.defaults = {p.name: p.default for p in left if p.default is not p.empty and p.name not in bound}
        self.unbound = [name for name in self.names if name not in bound]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)


def _bound_by_partial(f: Any) -> set[str]:
    """The keywords that `functools.partial` fills, also behind a wrapper such as `jax.jit`."""
    f = inspect.unwrap(f, stop=lambda f: isinstance(f, functools.partial))
    return {*f.keywords, *_bound_by_partial(f.func)} if isinstance(f, functools.partial) else set()


def pick(values: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The entries of `values` that have these names."""
    return {name: values[name] for name in names if name in values}
