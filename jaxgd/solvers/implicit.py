"""The derivative of a minimiser, from the equation that it satisfies and not from the steps that found it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxgd import _internals
from jaxgd._tree import Scalar, Tree, norm, precision
from jaxgd.prox import ProxFn, penalty
from jaxgd.solvers.objective import Objective

DENSE_LIMIT = 512  # up to this many parameters the Jacobian is formed and factorised; beyond it, only applied
Linear = Callable[[jax.Array], jax.Array]


def differentiable(
    objective: Objective, prox: ProxFn | None, x: Tree, value: jax.Array, solved: Scalar
) -> tuple[Tree, jax.Array]:
    """The minimiser `x` and its `value`, unchanged, with their derivatives attached: NaN unless `solved`."""
    flat, unflatten = _ravel(x)
    own = getattr(objective.problem, "stationarity", None) if objective.is_problem_with(prox) else None

    def equation(flat: jax.Array, eta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The gradient g, and the gradient mapping g + (z - prox(z)) / eta at z = x - eta g."""
        x = unflatten(flat)
        if own is not None:
            return _ravel(own(x))[0], _ravel(own(x))[0]
        g = _ravel(jax.tree.map(jnp.conj, jax.grad(objective.whole)(x)))[0]
        z = flat - eta * g
        return g, g if prox is None else g + (z - _ravel(prox(unflatten(z), eta))[0]) / eta

    jaxpr, theta, _ = _internals.stage(equation, flat, jnp.ones((), flat.dtype))  # theta is all that x depends on
    symmetric = prox is None and own is None
    root = unflatten(_root(partial(_internals.evaluate, jaxpr), symmetric, flat, theta))
    at_root = (objective.whole(root) + penalty(prox, root)).astype(value.dtype)
    return with_derivative((x, value), (root, at_root), jnp.where(solved, 1.0, jnp.nan))


def _ravel(tree: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
    """A tree as one real vector, and the way back."""
    flat, unflatten = ravel_pytree(jax.tree.map(lambda x: (x.real, x.imag) if jnp.iscomplexobj(x) else x, tree))

    def join(like: jax.Array, parts: Any) -> jax.Array:
        return jax.lax.complex(*parts) if jnp.iscomplexobj(like) else parts

    return flat, lambda flat: jax.tree.map(join, tree, unflatten(flat))


@jax.custom_jvp
def with_derivative(value: Tree, of: Tree, factor: jax.Array) -> Tree:
    """`value`, with `factor` times the derivative of `of`. Where nothing is differentiated, `of` costs nothing."""
    return value


@with_derivative.defjvp
def _with_derivative_jvp(primals: Any, tangents: Any) -> tuple[Tree, Tree]:
    return with_derivative(*primals), jax.tree.map(lambda d: d * primals[2].astype(d.dtype), tangents[1])


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _root(equation: Callable[..., Any], symmetric: bool, x: jax.Array, theta: list[Any]) -> jax.Array:
    """x, as the function of theta that keeps F(theta, x) = 0: dx = -(dF/dx)^-1 (dF/dtheta) dtheta."""
    return x


@partial(_root.defjvp, symbolic_zeros=True)
def _root_jvp(
    equation: Callable[..., Any], symmetric: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    theta = primals[1]
    x = _root(equation, symmetric, *primals)
    fixed_x, fixed_theta = jax.lax.stop_gradient((x, theta))
    eta = _step_for(jax.linearize(lambda x: equation(fixed_theta, x, jnp.ones((), x.dtype))[0], fixed_x)[1], fixed_x)
    moving = {i: d for i, d in enumerate(tangents[1]) if not isinstance(d, SymbolicZero)}

    def in_theta(moved: dict[int, jax.Array]) -> jax.Array:
        return equation([moved.get(i, value) for i, value in enumerate(theta)], x, eta)[1]

    _, change = jax.jvp(in_theta, ({i: theta[i] for i in moving},), (moving,))
    _, jacobian = jax.linearize(lambda x: equation(theta, x, eta)[1], x)
    solve = partial(_solve, symmetric=symmetric)
    return x, jax.lax.custom_linear_solve(jacobian, -change, solve, solve)


def _step_for(hessian: Linear, x: jax.Array) -> jax.Array:
    """About 1 / L. Any step gives the same equation; this one keeps it well scaled."""
    v = jnp.cos(jnp.arange(x.size, dtype=x.dtype))
    size = norm(jax.lax.fori_loop(0, 4, lambda _, v: hessian(v / norm(v)), v))
    return jnp.where(size > 0, 1 / size, 1).astype(x.dtype)


def _solve(apply: Linear, b: jax.Array, symmetric: bool) -> jax.Array:
    """v with apply(v) = b: a short one if there are many, and NaN if none is found."""
    eps = precision(b)
    if b.size <= DENSE_LIMIT:
        matrix = jax.lax.map(apply, jnp.eye(b.size, dtype=b.dtype), batch_size=32).T
        diagonal = jnp.abs(jnp.diagonal(matrix))
        scale = jnp.where(diagonal > 0, diagonal, 1) ** -0.5  # takes out the units of the parameters
        v = scale * jnp.linalg.lstsq(scale[:, None] * matrix * scale, scale * b, rcond=8 * eps)[0]
    else:
        scale = jnp.ones_like(b)
        krylov = jax.scipy.sparse.linalg.cg if symmetric else partial(jax.scipy.sparse.linalg.gmres, restart=50)
        v, _ = krylov(apply, b, tol=10 * eps, maxiter=20_000 if symmetric else 400)
    return jnp.where(norm(scale * (apply(v) - b)) <= eps ** (1 / 3) * norm(scale * b), v, jnp.nan)
