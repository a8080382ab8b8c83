"""Projections on linear constraints: the affine set A x = b, and the halfspace <a, x> <= b.

Here x is all the leaves as one vector. The constraints are made orthonormal once, so that a projection is two products.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxgd import _checks
from jaxgd._tree import Scalar, Tree, static
from jaxgd.prox.base import Prox, array_module, cast_like, is_leaf, lists_as_arrays, standard_promotion, widen

type Array = Any  # NumPy's, in float64, where the values are known; else JAX's
type Layout = tuple[tuple[str, tuple[int, ...]], ...]  # the path and the shape of each leaf


def _layout(tree: Tree, skipped_axes: int = 0) -> Layout:
    leaves = jax.tree.leaves_with_path(tree)
    return tuple((jax.tree_util.keystr(path), np.shape(leaf)[skipped_axes:]) for path, leaf in leaves)


class LinearConstraints(Prox):
    """Constraints on `normals @ x - offsets`. The rows of `normals` are orthonormal, or 0."""

    normals: Array
    offsets: Array
    layout: Layout | None = static()  # the leaves that the coefficients were given for; None for any of their size

    def _flat(self, params: Tree, name: str) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
        """The parameters as one vector, and the way back. `name` is the user's for the coefficients."""
        z, unravel = ravel_pytree(widen(params))
        if self.layout is not None and _layout(params) != self.layout:
            raise ValueError(f"{name} must match the parameters {dict(_layout(params))}; got {dict(self.layout)}")
        if z.size != self.normals.shape[1]:
            raise ValueError(
                f"{name} must have a coefficient for each of the {z.size} parameters; got {self.normals.shape[1]}"
            )
        return z, unravel

    def _scaled_rows(self, scale: Tree, name: str) -> tuple[jax.Array, jax.Array]:
        """The constraints on u = x / scale."""
        flat, _ = self._flat(scale, name)
        return jnp.asarray(self.normals, flat.dtype) * flat, jnp.asarray(self.offsets, flat.dtype)

    def _project(self, params: Tree, name: str, violation: Callable[[jax.Array], jax.Array]) -> Tree:
        """z - normals' violation(normals z - offsets)."""
        z, unravel = self._flat(params, name)
        normals = jnp.asarray(self.normals, z.dtype)
        residual = jnp.matmul(normals, z, precision="highest") - jnp.asarray(self.offsets, z.dtype)
        x = z - jnp.matmul(violation(residual), normals, precision="highest")
        return cast_like(unravel(x), params)


class Affine(LinearConstraints):
    """The set normals @ x = offsets."""

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        return self._project(params, "each row of A", lambda residual: residual)

    @standard_promotion
    def scaled(self, scale: Tree) -> Prox:
        """The scaled rows may be all but parallel. A rotation parts them first, since it loses no digits."""
        rows, offsets = self._scaled_rows(scale, "each row of A")
        is_constraint = jnp.arange(len(rows)) < jnp.sum(jnp.any(rows != 0, axis=1))
        with jax.default_matmul_precision("highest"):
            rotation = jnp.linalg.svd(jax.lax.stop_gradient(rows), full_matrices=False)[0].T * is_constraint[:, None]
            normals, offsets = _orthonormal(rotation @ rows, rotation @ offsets, float(jnp.finfo(rows.dtype).eps))
        return self.replace(normals=normals, offsets=offsets)


class Halfspace(LinearConstraints):
    """The set normals @ x <= offsets, for one row."""

    @standard_promotion
    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        return self._project(params, "a", lambda residual: jnp.where(residual <= 0, 0, residual))

    @standard_promotion
    def scaled(self, scale: Tree) -> Prox:
        row, offset = self._scaled_rows(scale, "a")
        length = _row_lengths(row)
        return self.replace(normals=row / length, offsets=offset / length)


def _real_arrays(name: str, values: Tree) -> Tree:
    arrays = lists_as_arrays(values)
    numeric = jax.tree.map(lambda x: x.astype(np.int8) if x.dtype == bool else x, arrays)
    _checks.require(name, numeric, np.isfinite, "finite real numbers")
    if not sum(leaf.size for leaf in jax.tree.leaves(arrays)):
        raise ValueError(f"{name} must hold at least one number; got {values!r}")
    return numeric


def _rounding(tree: Tree) -> float:
    """The relative error that the numbers in `tree` may carry: that of float32 or of float64."""
    floating = [leaf.dtype for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    is_narrow = any(dtype.itemsize < 8 for dtype in floating)
    return float(np.finfo(np.float32 if is_narrow else np.float64).eps)


def _as_matrix(blocks: Tree) -> tuple[Array, Layout | None]:
    """One row for each constraint, from leaves whose first axis counts the constraints."""
    leaves = jax.tree.leaves(blocks)
    xp = array_module(leaves)
    matrix = xp.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1).astype(float)
    is_flat = is_leaf(blocks) and blocks.ndim == 2
    return matrix, None if is_flat else _layout(blocks, skipped_axes=1)


def _module_of(*arrays: Array) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def _row_lengths(A: Array) -> Array:
    """The length of each row, with no overflow; 1 for a row of zeros."""
    xp = _module_of(A)
    largest = xp.max(xp.abs(A), axis=1)
    scaled = xp.where(largest[:, None] > 0, A, 1) / xp.where(largest > 0, largest, 1)[:, None]
    return xp.where(largest > 0, largest * xp.linalg.norm(scaled, axis=1), 1)


def _orthonormal(A: Array, b: Array, rounding: float) -> tuple[Array, Array]:
    """The constraints A x = b with orthonormal rows, but for a row of zeros for each redundant one.

    For A = U diag(s) V' they are multiplied by W = diag(1 / s) U'. Any invertible W leaves the set the same, so the SVD
    need not be differentiated, which it cannot be where singular values repeat. A Cholesky factor, near I, carries the
    derivative, and undoes the rounding of W A.
    """
    xp = _module_of(A)
    lengths = _row_lengths(A)
    A = A / lengths[:, None]  # so that a constraint in small units is not taken for a redundant one
    U, s, _ = xp.linalg.svd(A if xp is np else jax.lax.stop_gradient(A), full_matrices=False)
    independent = s > 4 * sum(A.shape) ** 0.5 * rounding * s[0]
    W = xp.where(independent, 1 / xp.where(independent, s, 1), 0)[:, None] * U.T
    Q = W @ A
    factor = xp.linalg.cholesky(Q @ Q.T + xp.diag(~independent))
    return xp.linalg.solve(factor, Q), _module_of(A, b).linalg.solve(factor, W @ (b / lengths))


@standard_promotion
def affine(A: Tree, b: Any) -> Prox:
    """The constraint A x = b, such as weights that sum to 1 or flows that balance.

    Constraints may repeat or follow from each other, but must have a solution. Where A or b is traced that cannot be
    checked, and the projection on an empty set is NaN. It costs one SVD of A, and then two products a step.

    Args:
        A: a dense matrix with a row for each constraint. Its columns follow the entries of the parameters, in the order
            of `jax.flatten_util.ravel_pytree`. Or a pytree like the parameters, with one more axis in front of each
            leaf to count the constraints.
        b: a number for each constraint, or one for them all.

    >>> x = affine([[1, 1], [2, 2]], [1, 2])(jnp.array([8.0, 4.0]))
    >>> print(f"{x[0]:.3f} {x[1]:.3f}")
    2.500 -1.500
    """
    blocks = _real_arrays("A", A)
    b = _real_arrays("b", b)
    if is_leaf(blocks) and blocks.ndim == 1:
        blocks = blocks[None]
    counts = {leaf.shape[:1] for leaf in jax.tree.leaves(blocks)}
    if len(counts) > 1 or () in counts:
        raise ValueError(f"the first axis of A must count the constraints; got shape {jax.tree.map(np.shape, blocks)}")
    A, layout = _as_matrix(blocks)
    if not is_leaf(b) or b.shape not in ((), (len(A),)):
        got = jax.tree.map(np.shape, b)
        raise ValueError(f"b must be one number, or one for each of the {len(A)} rows of A; got shape {got}")

    xp = array_module(A, b)
    rounding = _rounding((blocks, b, A))
    lengths = _row_lengths(A)
    with jax.default_matmul_precision("highest"):
        normals, offsets = _orthonormal(A, b, _rounding((blocks, A)))
        shortest = offsets @ normals  # the solution nearest 0, if there is one
        miss = xp.max(xp.abs(A @ shortest - b) / lengths)
    consistent = miss <= rounding ** (2 / 3) * (xp.max(xp.abs(b / lengths)) + xp.sum(xp.abs(shortest)))
    if xp is np and not consistent:
        raise ValueError(f"A x = b has no solution: its rows contradict each other, by a distance of {miss:.3g}")
    return Affine(normals, xp.where(consistent, offsets, np.nan), layout)


@standard_promotion
def halfspace(a: Tree, b: Scalar) -> Prox:
    """The constraint <a, x> <= b, such as a budget.

    Args:
        a: a pytree like the parameters, or one vector for all their entries, as a row of `affine`'s A. It must not be
            0. Where it is traced that cannot be checked, and the projection on an empty set is NaN.
        b: one number.

    >>> halfspace([0, 2], 2)(jnp.array([3.0, 5.0])).tolist()
    [3.0, 1.0]
    """
    row, layout = _as_matrix(jax.tree.map(lambda leaf: leaf[None], _real_arrays("a", a)))
    b = _real_arrays("b", b)
    if not is_leaf(b) or b.ndim:
        raise ValueError(f"b must be one number; got shape {jax.tree.map(np.shape, b)}")
    if array_module(row) is np and not row.any():
        raise ValueError("a must have an entry other than 0: <0, x> <= b holds for every x or for none")
    length = _row_lengths(row)
    is_empty = (row == 0).all() & (b < 0)
    return Halfspace(row / length, array_module(row, b).where(is_empty, np.nan, b / length), layout)
