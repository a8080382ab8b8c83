"""Between a sweep's two layouts: (seed, variant) in families while it runs, and the user's axes in its result.

A variant is a setting with one of the folds. The user's axes are those of the settings, the seed, and the fold.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Tree, load_keys
from jaxgd._user_code import reveal
from jaxgd.solvers.objective import View
from jaxgd.storage.names import by_name

FamilyRecord = dict[str, Any]


def in_order(variants: list[np.ndarray], parts: list[Tree]) -> Tree:
    """One tree over all the variants, from one over the `variants` of each family."""
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate(variants))

    def join(*leaves: Any) -> Any:
        xp: Any = np if isinstance(leaves[0], np.ndarray) else jnp  # NumPy cannot hold random keys
        return xp.concatenate(leaves, 1)[:, order]

    return jax.tree.map(join, *parts)


def to_axes(x: Any, shape: tuple[int, ...], folds: int) -> Any:
    """From the axes (seed, variant, ...) to the user's, whose lengths are `shape`."""
    by_fold = x.reshape(len(x), x.shape[1] // max(folds, 1), max(folds, 1), *x.shape[2:])
    return by_fold.swapaxes(0, 1).reshape(*shape, *x.shape[2:])


def from_axes(x: np.ndarray, setting_axes: int, folds: int) -> np.ndarray:
    """The inverse of `to_axes`."""
    by_seed = np.moveaxis(x, setting_axes, 0)
    lane_axes = 1 + setting_axes + bool(folds)
    return by_seed.reshape(len(by_seed), int(np.prod(by_seed.shape[1:lane_axes])), *x.shape[lane_axes:])


def family_record(variants: np.ndarray, view: View, params: Tree, model_state: Tree, state: Tree) -> FamilyRecord:
    """A family's trees, with the axes (seed, variant) on each leaf but those of `params` that are no parameters."""
    return {
        "variants": variants,
        "params": reveal(view(params)),
        "parameters": list(by_name(params)),  # the paths of the leaves that do have the axes
        "model_state": load_keys(model_state),
        "state": state,
    }


def _split(family: FamilyRecord) -> tuple[dict[Any, Any], Any]:
    """A family's parameters by their paths, and the way to put others in their place."""
    leaves = by_name(family["params"])
    structure = jax.tree.structure(family["params"])
    parameters = {path: leaves[path] for path in family["parameters"]}
    return parameters, lambda new: structure.unflatten((leaves | new).values())


def stacked(families: list[FamilyRecord], shape: tuple[int, ...], folds: int) -> dict[str, Tree]:
    """The `params`, `model_state` and `state` of all the lanes; None for one that differs in shape among them."""

    def kind(tree: Tree) -> Any:
        return jax.tree.structure(tree), [(x.shape[2:], x.dtype) for x in jax.tree.leaves(tree)]

    def stack(parts: list[Tree]) -> Tree:
        if any(kind(part) != kind(parts[0]) for part in parts[1:]):
            return None
        whole = in_order([family["variants"] for family in families], parts)
        return jax.tree.map(lambda x: to_axes(x, shape, folds), whole)

    parameters = stack([_split(family)[0] for family in families])
    return {
        "params": parameters and _split(families[0])[1](parameters),
        "model_state": stack([family["model_state"] for family in families]),
        "state": stack([family["state"] for family in families]),
    }


def lane_of_family(families: list[FamilyRecord], seed: Any, variant: Any) -> dict[str, Tree]:
    """The `params`, `model_state` and `state` of one lane."""
    family = next(family for family in families if variant in family["variants"])
    place = list(family["variants"]).index(variant)

    def lane(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: on_device(x[seed, place]), tree)

    parameters, put = _split(family)
    return {"params": put(lane(parameters)), "model_state": lane(family["model_state"]), "state": lane(family["state"])}


def on_device(leaf: Any) -> Any:
    """A JAX array for a NumPy one, unless JAX is set to round it."""
    fits = isinstance(leaf, np.ndarray | np.generic) and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
    return jax.device_put(np.array(leaf)) if fits else leaf
