"""A pytree as JSON and named arrays, and back. Reading one runs no stored code.

Dicts, lists and tuples come back as they were. Any other pytree comes back as a `Record` of its fields, and
`fitted` or `shaped_like` gives it its type again from a template.
"""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Tree
from jaxgd._user_code import is_array


@jax.tree_util.register_pytree_with_keys_class
class Record:
    """The fields of a stored pytree whose type is not at hand. They are reached by name or by position."""

    def __init__(self, type_name: str, fields: dict[str, Tree]) -> None:
        self._type_name = type_name
        self._children = fields

    def __getattr__(self, name: str) -> Tree:
        try:
            return self.__dict__["_children"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __getitem__(self, key: int | str) -> Tree:
        return list(self._children.values())[key] if isinstance(key, int) else self._children[key]

    def __repr__(self) -> str:
        return f"{self._type_name}({', '.join(f'{name}={child!r}' for name, child in self._children.items())})"

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children = [(jax.tree_util.GetAttrKey(name), child) for name, child in self._children.items()]
        return children, (self._type_name, tuple(self._children))

    @classmethod
    def tree_unflatten(cls, structure: Any, children: Any) -> Record:
        type_name, names = structure
        return cls(type_name, dict(zip(names, children, strict=True)))


class Unstored(str):
    """The name of a Python object, such as a function, that a folder cannot hold."""


def name_of(value: Any) -> str:
    """What a person would call a setting's value."""
    if isinstance(value, float):
        return f"{value:.4g}"
    function = getattr(value, "func", value)  # of a partial
    return re.sub(r" at 0x[0-9a-f]+", "", getattr(function, "__name__", None) or str(value))


def _key_name(key: Any) -> str:
    return next((str(getattr(key, field)) for field in ("key", "name", "idx") if hasattr(key, field)), str(key))


def encode(tree: Tree) -> tuple[Any, dict[str, Any]]:
    """The outline of a tree, which JSON can hold, and the arrays that it refers to by name."""
    arrays: dict[str, Any] = {}
    names: dict[int, str] = {}

    def outline(node: Any, path: str) -> Any:
        if node is None or type(node) in (bool, int, float, str, np.str_):
            return node
        if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
            return {"key": outline(jax.random.key_data(node), path), "impl": str(jax.random.key_impl(node))}
        if is_array(node) and np.dtype(node.dtype).kind not in "OSUMm":
            if id(node) not in names:
                name = re.sub(r"[^\w-]", "_", path, flags=re.ASCII)[-150:]
                names[id(node)] = f"{name}-{len(arrays)}" if name in arrays else name
                arrays[names[id(node)]] = node
            return {"array": names[id(node)]}
        if type(node) is dict:
            return {"dict": [[outline(key, path), outline(child, f"{path}-{key}")] for key, child in node.items()]}
        if type(node) in (list, tuple):
            return {type(node).__name__: [outline(child, f"{path}-{i}") for i, child in enumerate(node)]}
        if jax.tree_util.all_leaves([node]):
            return {"object": name_of(node)}
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        fields = {_key_name(key): child for (key,), child in children}
        return {
            "record": [[name, outline(child, f"{path}-{name}")] for name, child in fields.items()],
            "type": getattr(node, "_type_name", None) if isinstance(node, Record) else type(node).__name__,
        }

    return {name: outline(part, name) for name, part in tree.items()}, arrays


def decode(outline: Any, arrays: dict[str, np.ndarray]) -> Tree:
    """The inverse of `encode`."""

    def hashable(key: Tree) -> Tree:
        """A NumPy scalar is stored as an array of no axes."""
        return jax.tree.map(lambda x: x[()] if isinstance(x, np.ndarray) else x, key)

    def tree(node: Any) -> Tree:
        match node:
            case {"array": name}:
                return arrays[name]
            case {"key": data, "impl": impl}:
                return jax.random.wrap_key_data(tree(data), impl=impl)
            case {"dict": items}:
                return {hashable(tree(key)): tree(child) for key, child in items}
            case {"list": children}:
                return [tree(child) for child in children]
            case {"tuple": children}:
                return tuple(tree(child) for child in children)
            case {"object": name}:
                return Unstored(name)
            case {"record": fields, "type": type_name}:
                return Record(type_name, {name: tree(child) for name, child in fields})
        return node

    return {name: tree(part) for name, part in outline.items()}


def by_name(tree: Tree, is_leaf: Any = None) -> dict[tuple[str, ...], Any]:
    """The leaves of a tree under their paths, which are the same for a `Record` as for what it was made from."""
    return {tuple(map(_key_name, path)): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)}


def shaped_like(stored: Tree, like: Tree, is_leaf: Any = None) -> Tree | None:
    """`stored` in the structure of `like`, which also supplies what could not be stored; None if their names differ."""
    leaves = by_name(stored)
    wanted = by_name(like, is_leaf)
    if leaves.keys() != wanted.keys():
        return None
    for name, leaf in leaves.items():
        if isinstance(leaf, Unstored) and hasattr(wanted[name], "__name__") and name_of(wanted[name]) != leaf:
            raise ValueError(
                f"like has {name_of(wanted[name])} at {'.'.join(name)}, where the stored model had {leaf}. If that "
                "is a sweep's setting, pass a function like(key, setting), which is given the setting's name"
            )
    filled = [wanted[name] if isinstance(leaves[name], Unstored) else leaves[name] for name in wanted]
    return jax.tree.structure(like, is_leaf=is_leaf).unflatten(filled)


def fitted(stored: Tree, template: Tree) -> Tree | None:
    """`stored` in the structure and the dtypes of `template`; None if their names or their shapes differ."""
    tree = shaped_like(stored, template)
    if tree is None or jax.tree.map(np.shape, jax.tree.leaves(tree)) != [x.shape for x in jax.tree.leaves(template)]:
        return None
    return jax.tree.map(lambda x, wanted: x if x.dtype == wanted.dtype else x.astype(wanted.dtype), tree, template)


def carried_over(stored: Tree, fresh: Tree) -> Tree | None:
    """`fresh`, with each array that `stored` has under the same name; None if that is of another type or shape."""
    if not isinstance(stored, Record) or stored._type_name != type(fresh).__name__:
        return None
    known = by_name(stored)
    leaves = [known.get(name, leaf) for name, leaf in by_name(fresh).items()]
    return fitted(jax.tree.structure(fresh).unflatten(leaves), fresh)


def has_records(tree: Tree) -> bool:
    return any(isinstance(node, Record) for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Record)))
