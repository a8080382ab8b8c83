"""A theorem's constants, checked and made Python floats: bounds are computed in float64 whatever JAX is set to."""

from typing import Any

import numpy as np

from jaxgd import _checks
from jaxgd._internals import is_tracer
from jaxgd.schedules import check_curvature


def number(name: str, value: Any) -> float:
    if is_tracer(value) or np.ndim(value):
        raise TypeError(f"{name} must be one number, known outside jit and vmap; got {value!r}")
    _checks.require(name, value, np.isfinite, "a finite number")
    return float(value)


def starting_gap(gap0: Any, L: float, R: float) -> float:
    """gap0, or where it is not given, the most that an L-smooth function rises within R of its minimiser."""
    return L * R**2 / 2 if gap0 is None else nonnegative("gap0", gap0)


def positive(name: str, value: Any) -> float:
    _checks.positive(name, value)
    return number(name, value)


def nonnegative(name: str, value: Any) -> float:
    _checks.nonnegative(name, value)
    return number(name, value)


def curvature(L: Any, mu: Any, *, strong: bool = False) -> tuple[float, float]:
    """L and mu, with 0 <= mu <= L. A `strong` theorem needs mu > 0."""
    L = positive("L", L)
    mu = nonnegative("mu", mu)
    if strong or mu > 0:
        check_curvature(L, mu)
    return L, mu
