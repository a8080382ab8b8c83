"""From data as users hold it to arrays, and refusal of what would lose something on the way."""

import contextlib
import numbers
from typing import Any

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.problems.linear.frames import check_same_order


def is_number_list(node: Any) -> bool:
    """Whether `node` is a list, maybe nested, of plain numbers: that is an array, and not a pytree."""

    def holds_numbers(x: Any) -> bool:
        if isinstance(x, list | tuple):
            return bool(x) and all(map(holds_numbers, x))
        return isinstance(x, numbers.Number)

    return isinstance(node, list) and holds_numbers(node)


def as_array(name: str, leaf: Any) -> Any:
    """A NumPy array for a list of numbers, a data frame or the like. Other leaves stay."""
    if np.ma.is_masked(leaf):
        raise ValueError(
            f"{name} holds a masked array, whose mask JAX would drop: "
            "leave the masked rows out, or pass its .filled() values and its .mask as two arrays"
        )
    if isinstance(leaf, jax.Array | np.generic) or not (isinstance(leaf, list) or hasattr(leaf, "__array__")):
        return leaf
    array = np.asarray(leaf)
    if array.dtype == object:  # as from a frame that mixes floats with booleans
        with contextlib.suppress(TypeError, ValueError):
            return array.astype(float)
    return array


def check_values(name: str, array: np.ndarray) -> None:
    """Refuse an array that JAX cannot hold."""
    if array.dtype.kind in "OSUMmT":
        raise TypeError(f"{name} must hold numbers; got an array of {array.dtype}")
    held = jax.dtypes.canonicalize_dtype(array.dtype)
    if held != array.dtype and held.kind in "iu" and (array.astype(held) != array).any():
        raise ValueError(f"{name} holds integers too large for {held}: pass them as floats, or turn on jax_enable_x64")


def on_device(name: str, leaf: Any) -> Any:
    """A JAX array for anything that is an array, so that it is copied once and not for each chunk."""
    leaf = as_array(name, leaf)
    if not isinstance(leaf, np.ndarray):
        return leaf
    check_values(name, leaf)
    return jax.device_put(leaf)


def is_sparse(node: Any) -> bool:
    """Whether `node` is a sparse matrix of JAX's or SciPy's."""
    return hasattr(node, "todense")


def refuse_sparse(name: str, tree: Tree, because: str) -> None:
    if any(map(is_sparse, jax.tree.leaves(tree, is_leaf=is_sparse))):
        raise ValueError(
            f"{name} holds a sparse matrix, and sparse data cannot {because}: "
            "pass its .todense(), or use a linear model of jaxgd.problems, which takes sparse data"
        )


def table(name: str, data: Tree) -> Tree:
    """`data` as JAX arrays with the same number of rows. A sparse matrix of JAX's stays as it is."""
    paths, structure = jax.tree.flatten_with_path(data, is_leaf=lambda node: is_number_list(node) or is_sparse(node))
    names = [name + jax.tree_util.keystr(path) for path, _ in paths]
    check_same_order(**{name: leaf for name, (_, leaf) in zip(names, paths, strict=True)})
    columns = [on_device(name, leaf) for _, leaf in paths]
    refuse_sparse(name, [x for x in columns if jax.tree_util.all_leaves([x])], "be traced in SciPy's form")
    lengths = {x.shape[0] if (isinstance(x, jax.Array) or is_sparse(x)) and x.ndim else 0 for x in columns}
    if len(lengths) != 1 or lengths == {0}:
        shapes = [getattr(x, "shape", type(x).__name__) for x in columns]
        got = ", ".join(f"{name}: {shape}" for name, shape in zip(names, shapes, strict=True))
        raise ValueError(f"{name} must be arrays with the same number of rows, at least one; got {got or data!r}")
    return structure.unflatten(columns)


def check_like_data(name: str, rows: Tree, data: Tree) -> None:
    """Refuse rows that the objective would take apart as it does `data`, and so misread."""

    def ranks(tree: Tree) -> dict[str, int]:
        return {jax.tree_util.keystr(path): x.ndim for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_sparse)}

    given, wanted = ranks(rows), ranks(data)
    shared = given.keys() & wanted.keys()
    if ("" in given) != ("" in wanted) or any(given[path] != wanted[path] for path in shared):
        shapes = [jax.tree.map(np.shape, tree, is_leaf=is_sparse) for tree in (data, rows)]
        raise ValueError(f"{name} must be laid out as data is, with other rows: {shapes[0]}; got {shapes[1]}")


def row_count(table: Tree) -> int:
    return jax.tree.leaves(table, is_leaf=is_sparse)[0].shape[0]


def size_in_bytes(tree: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
