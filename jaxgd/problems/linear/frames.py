"""The labels of data frames: columns are matched by name, and rows must come in one order."""

import itertools
from typing import Any

from jaxgd.problems.linear.data import is_instance

type Names = tuple[Any, ...] | None  # of the columns; None where X was no frame


def column_names(X: Any) -> Names:
    return tuple(X.columns) if hasattr(X, "columns") else None


def in_order(X: Any, names: Names) -> Any:
    """The columns of X that are called `names`, in that order. Without names on both sides, X as it is."""
    found = column_names(X)
    if names is None or found is None or found == names:
        return X
    _check_matches("X", "column", found, names)
    return X[list(names)]


def by_feature(name: str, strengths: Any, names: Names) -> Any:
    """A penalty's strengths in the order of the columns, if they are a Series whose index names any of them."""
    if names is None or not is_instance(strengths, "pandas", "Series"):
        return strengths
    found = tuple(strengths.index)
    if found == names or set(found).isdisjoint(names):
        return strengths
    _check_matches(name, "entry", found, names)
    return strengths.loc[list(names)]


def _check_matches(name: str, part: str, found: tuple[Any, ...], names: tuple[Any, ...]) -> None:
    present = set(found)
    if missing := [feature for feature in names if feature not in present]:
        raise ValueError(
            f"{name} has no {part} {missing[0]!r}, which is a feature of the problem. "
            "To match by position and not by name, pass an array"
        )
    if len(present) < len(found) or len(set(names)) < len(names):
        raise ValueError(f"{name} cannot be matched to the features by name, since a name occurs twice: pass an array")


def check_same_order(**tables: Any) -> None:
    """Refuse pandas objects that hold the same rows in different orders, since rows are paired by position."""
    indexes = {name: x.index for name, x in tables.items() if is_instance(x, "pandas", "Series", "DataFrame")}
    for (first, a), (second, b) in itertools.combinations(indexes.items(), 2):
        if len(a) == len(b) and not a.equals(b) and set(a) == set(b) and list(a) != list(b):
            raise ValueError(
                f"the index of {second} holds the labels of the index of {first} in another order. To pair the rows "
                f"by label pass {second}.loc[{first}.index]; to pair them by position, {second}.to_numpy()"
            )
