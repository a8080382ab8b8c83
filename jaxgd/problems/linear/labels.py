"""From a user's class labels to the targets of a classifier."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._internals import is_tracer
from jaxgd.problems.linear import data
from jaxgd.problems.linear.host import on_host
from jaxgd.problems.linear.matrix import Matrix

MANY_CLASSES = 50  # more different numbers than this, in over a third of the rows, are a measurement


class Classes(NamedTuple):
    """The user's labels in sorted order, in a form that can be hashed."""

    labels: tuple[Any, ...]
    dtype: np.dtype


def encode(y: Any, X: Matrix, weights: jax.Array | None, listed: Any) -> tuple[Any, Classes | jax.Array]:
    """-1 or +1 for each row if there are two classes, else the index of its class; and the classes.

    `listed` is the user's own list of the classes, or None.
    """
    y = data.per_row("y", data.as_array("y", y), X.shape[0])
    listed = None if listed is None else np.unique(listed)
    index, found = _traced_indices(y, listed) if is_tracer(y) else _indices(y, weights, listed)
    if len(found) < 2:
        only = found.tolist()[0]
        raise ValueError(f"y must hold at least two classes, on rows of positive weight; got only {only!r}")
    index = index.astype(X.values.dtype)
    classes = found if isinstance(found, jax.Array) else Classes(tuple(found.tolist()), found.dtype)
    return 2 * index - 1 if len(found) == 2 else index, classes


def _traced_indices(y: jax.Array, listed: np.ndarray | None) -> tuple[jax.Array, Any]:
    """Traced labels cannot be counted. Unless they are listed there must be two, and a third one gives NaN."""
    found: Any = jnp.stack([y.min(), y.max()]) if listed is None else listed
    matches = y[:, None] == found
    known = matches.any(1) & (found[0] != found[-1])
    return jnp.where(known, jnp.argmax(matches, 1), jnp.nan), found


def _indices(y: np.ndarray, weights: jax.Array | None, listed: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    _check_present(y, listed)
    found = _sorted_labels(y)
    _check_discrete(y, found)
    counted = np.True_ if weights is None or is_tracer(weights) else on_host(weights) > 0
    if listed is not None:
        found = listed
    else:
        _check_few(y, found)
        found = found if counted.all() else _sorted_labels(y[counted])
    index = y == found[1] if len(found) == 2 else np.searchsorted(found, y).clip(0, len(found) - 1)
    if listed is not None:
        data.check_each("y", y, (found[index.astype(int)] == y) | ~counted, f"hold only the classes {found.tolist()}")
    return index, found


def _sorted_labels(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind == "O":
        distinct = {_plain(label) for label in y}
        try:
            return np.array(sorted(distinct), object)
        except TypeError:
            kinds = " and ".join(sorted({type(label).__name__ for label in distinct}))
            raise TypeError(f"y must hold labels of one kind, which can be sorted; got {kinds}") from None
    if y.dtype.kind in "biu":  # two classes need no sort
        low = y.min()
        high = y.max()
        if ((y == low) | (y == high)).all():
            return np.array([low, high] if low < high else [low])
    return np.unique(y)


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, np.generic) else label


def _check_present(y: np.ndarray, listed: np.ndarray | None) -> None:
    """Refuse missing labels. Among strings, NumPy has by now turned a NaN into the text "nan"."""
    requirement = "have no missing labels"
    if y.dtype.kind in "OT":  # pandas' NA is neither equal nor unequal to itself
        present = [label is not None and (label == label) is True for label in map(_plain, y)]
        data.check_each("y", y, np.array(present), requirement)
    elif y.dtype.kind in "mM":
        data.check_each("y", y, ~np.isnat(y), requirement)
    elif y.dtype.kind in "SU" and listed is None:
        hint = ' (if "nan" is a class, list them all with classes=)'
        data.check_each("y", y, y != np.array("nan", y.dtype.kind), requirement + hint)


def _check_discrete(y: np.ndarray, labels: np.ndarray) -> None:
    if labels.dtype.kind == "O" and all(isinstance(label, int | float) for label in labels):
        y = y.astype(float)
        labels = labels.astype(float)
    if labels.dtype.kind == "c":
        raise TypeError(f"y must hold class labels; got an array of {labels.dtype}")
    if jnp.issubdtype(labels.dtype, jnp.floating):
        data.check_finite("y", y, np.dtype(float))
        if (labels % 1).any():
            first = np.flatnonzero(y % 1)[0]
            raise ValueError(f"y must hold class labels; y[{first}] is {y[first]}. For continuous y use least_squares")


def _check_few(y: np.ndarray, labels: np.ndarray) -> None:
    if labels.dtype.kind in "iuf" and len(labels) > max(MANY_CLASSES, len(y) / 3):
        raise ValueError(
            f"y must hold class labels; got {len(labels)} different numbers in {len(y)} rows. "
            "For continuous y use least_squares; if they are classes, list them with classes="
        )
