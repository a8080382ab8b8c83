"""From a user's l1 and l2 to the penalties of a `Risk`."""

from typing import Any

import numpy as np

from jaxgd import _checks
from jaxgd._internals import is_tracer
from jaxgd._tree import Scalar
from jaxgd.problems.linear import frames
from jaxgd.problems.linear.data import USE_X64, numbers
from jaxgd.problems.linear.matrix import Matrix
from jaxgd.problems.linear.risk import Risk


def with_penalties(risk: Risk, names: frames.Names, **given: Any) -> Risk:
    """`risk` with the user's values for l1, l2 or both."""
    penalties = {"l1": risk.l1, "l2": risk.l2}
    for name, value in given.items():
        penalties[name] = strength(name, frames.by_feature(name, value, names), risk.X)
    if not is_tracer(penalties["l1"]) and not np.any(penalties["l1"]):
        penalties["l1"] = None
    strengths = [value for value in penalties.values() if value is not None]
    known = [value for value in strengths if not is_tracer(value)]
    penalises_all = bool(np.all(sum(known)))
    undecided = not penalises_all and len(known) < len(strengths)
    return risk.replace(**penalties, penalises_all=None if undecided else penalises_all)


def strength(name: str, value: Any, X: Matrix) -> Scalar:
    """A penalty's strength: a float, or an array with an entry for each feature."""
    dtype = X.values.dtype
    if type(value) is not float:
        value = numbers(name, value)
        if value.shape not in ((), X.shape[1:]):
            raise ValueError(
                f"{name} must be one number, or one for each of the {X.shape[1]} features; got shape {value.shape}. "
                "To try several use jaxgd.sweep"
            )
    if is_tracer(value):
        return value.astype(dtype)
    _checks.nonnegative(name, value)
    limits = np.finfo(dtype)
    for entry in [value] if type(value) is float else np.unique(np.asarray(value, float)).tolist():
        if entry and not float(limits.tiny) <= entry <= float(limits.max):
            raise ValueError(f"{name} is {entry:.3g}, which {dtype} cannot hold: rescale it, or {USE_X64}")
    return np.array(value, dtype) if np.ndim(value) else float(value)
