"""What a function reads from outside itself, so that a program traced for old values is not used for new ones."""

import contextlib
import dis
import functools
from collections.abc import Hashable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

DEPTH = 5  # of functions, containers and attributes
WIDTH = 64  # entries of a container, or samples of an array
STEADY = ("jax", "jaxgd", "jaxlib", "numpy", "optax", "flax", "equinox", "chex")


class Same:
    """A key that equals only a key of the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


class Usage(NamedTuple):
    """What some code does with outer names. What it changes itself, such as a count of calls, is its own affair."""

    names: frozenset[str]  # globals and attributes that it reads
    assigned: frozenset[str]
    mutates: bool  # whether it writes into a container


@functools.lru_cache(1024)
def _usage(code: CodeType) -> Usage:
    inner, steps = [_usage(c) for c in code.co_consts if isinstance(c, CodeType)], list(dis.get_instructions(code))
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    mutates = any(step.opname == "STORE_SUBSCR" for step in steps) or not {"append", "update"}.isdisjoint(code.co_names)
    return Usage(
        frozenset(code.co_names).union(*(usage.names for usage in inner)),
        frozenset(assigned).union(*(usage.assigned for usage in inner)),
        mutates or any(usage.mutates for usage in inner),
    )


def captured(value: Any, usage: Usage | None = None, depth: int = DEPTH) -> Hashable:
    """A key that changes with the numbers and arrays that `value` holds or, if it can be called, reads."""
    if value is None or isinstance(value, int | float | complex | str | np.generic):
        return value
    if isinstance(value, jax.Array):
        return Same(value)
    if isinstance(value, np.ndarray):
        return Same(value), value.flat[:: max(value.size // WIDTH, 1)].tobytes()
    if depth == 0 or isinstance(value, ModuleType | type):
        return None
    if isinstance(value, FunctionType):
        return _of_function(value, depth)
    if isinstance(value, functools.partial):
        return captured(value.func, None, depth), captured((value.args, value.keywords), None, depth)
    if isinstance(value, tuple | list | dict):
        own = usage is not None and usage.mutates and not isinstance(value, tuple)
        parts = () if own or len(value) > WIDTH else value.values() if isinstance(value, dict) else value
        return tuple(captured(part, usage, depth - 1) for part in parts)
    if isinstance(value, MethodType):
        return _of_function(value.__func__, depth, value.__self__)
    if hasattr(value, "__wrapped__"):  # such as a jitted function, which JAX has its own cache for
        return None
    return callable(value) and _of_function(type(value).__call__, depth, value), _attributes(value, usage, depth)


def _attributes(value: Any, usage: Usage | None, depth: int) -> Hashable:
    if usage is None or _is_steady(type(value)):
        return None
    held = vars(type(value)) | getattr(value, "__dict__", {})
    parts = (held[name] for name in usage.names - usage.assigned if name in held)
    bound = (MethodType(part, value) if isinstance(part, FunctionType) else part for part in parts)
    return tuple(captured(part, usage, depth - 1) for part in bound)


def _is_steady(value: Any) -> bool:
    return (value.__module__ or "").partition(".")[0] in STEADY


def _of_function(f: Any, depth: int, owner: Any = None) -> Hashable:
    if not isinstance(f, FunctionType) or _is_steady(f):
        return None
    usage = _usage(f.__code__)
    seen = {name: f.__globals__[name] for name in usage.names if name in f.__globals__}
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a name that is not bound yet
            seen[name] = cell.cell_contents
    read = (captured(value, usage, depth - 1) for name, value in seen.items() if name not in usage.assigned)
    return Same(f), owner is None or _attributes(owner, usage, depth), *read
