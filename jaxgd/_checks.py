"""Refusals of bad input. They look at concrete values only: a tracer passes."""

import numbers
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np

from jaxgd._internals import is_tracer


def same_shapes(tree: Any, other: Any) -> bool:
    """Whether two pytrees of arrays have the same structure and shapes."""
    try:
        chex.assert_trees_all_equal_shapes(tree, other)
    except AssertionError, ValueError:
        return False
    return True


def require(name: str, value: Any, holds: Callable[[Any], Any], wanted: str) -> None:
    """Refuse `value`, a number or a pytree of them, unless `holds` is true of every entry."""
    if value is None:
        raise TypeError(f"{name} must be {wanted}; got None")
    for leaf in jax.tree.leaves(value):
        if is_tracer(leaf) or (type(leaf) is float and holds(leaf)):
            continue
        entries = np.asarray(leaf)
        if not jax.dtypes.issubdtype(entries.dtype, np.number) or entries.dtype.kind == "c":
            raise TypeError(f"{name} must be {wanted}; got {leaf!r}")
        good = np.asarray(holds(entries.astype(float)))
        if not good.all():
            raise ValueError(f"{name} must be {wanted}; got {entries[~good].flat[0]}")


def nonnegative(name: str, value: Any) -> None:
    require(name, value, lambda x: (x >= 0) & (x < np.inf), "a finite number >= 0")


def positive(name: str, value: Any) -> None:
    require(name, value, lambda x: (x > 0) & (x < np.inf), "a finite number > 0")


def count(name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> int:
    """`value` as an int. It must be concrete, and whole: 1e4 will do."""
    number = value.item() if getattr(value, "shape", None) == () and not is_tracer(value) else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a whole number known before the run; got {value!r}")
    if not least <= float(number) <= most or number % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {most}; got {value!r}")
    return int(float(number))
