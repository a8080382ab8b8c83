"""Why a run found no minimiser, from a few more evaluations on the host. A run that succeeds never compiles them."""

import enum
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _internals
from jaxgd._tree import Tree
from jaxgd.prox import ProxFn, penalty
from jaxgd.solvers.flattened import Flattened, on_mesh_of, ravel, unravel
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.verdict.base import HUGE

FAR = (2.0, 8.0, 64.0)  # multiples of x at which an objective without a minimiser is no higher
WIDEN = 4.0  # the factor by which an interval grows until the slope turns in it,
MAX_WIDENINGS = 30  # often enough to get from an ulp of a float64 to all of x
NARROWINGS = 10  # halvings of the interval in which the slope turns
JUMP = 0.1  # a slope that keeps this share of its change over an interval 2^NARROWINGS times narrower has jumped
SMOOTH_ULPS = 16  # an interval narrower than this shows only rounding

Evaluate = Callable[[np.ndarray], tuple[np.ndarray, float, np.ndarray]]


class Cause(enum.Enum):
    KINK = enum.auto()
    NO_MINIMISER = enum.auto()


def find_cause(objective: Objective, prox: ProxFn | None, params: Tree) -> Cause | None:
    """What in the objective itself, if anything, keeps a run at `params` from converging."""
    arrays = [leaf for leaf in jax.tree.leaves((objective, params)) if isinstance(leaf, jax.Array)]
    if not all(array.is_fully_addressable for array in arrays):
        return None
    with on_mesh_of(arrays), np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False):
        start = np.asarray(ravel(params))
        evaluate = _compile(objective, prox, params, start)
        x = start.astype(float)
        if _falls_forever(evaluate, x, float(jnp.finfo(start.dtype).max)):
            return Cause.NO_MINIMISER
        return Cause.KINK if _slope_jumps(evaluate, x, Flattened(objective, None, params).eps) else None


def _compile(objective: Objective, prox: ProxFn | None, params: Tree, start: np.ndarray) -> Evaluate:
    """x -> the nearest feasible point, its value and its gradient. The data are arguments, and not compiled in."""

    def at(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        tree = unravel(x, params)
        if prox is not None:
            tree = prox(tree, jnp.finfo(x.dtype).tiny)  # a projection, or the identity for a penalty
        value, grad = objective.value_and_grad(tree)
        return ravel(tree), value + penalty(prox, tree), ravel(grad)

    jaxpr, captured, _ = _internals.stage(at, start)
    compiled = jax.jit(functools.partial(_internals.evaluate, jaxpr))
    data = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in captured]

    def evaluate(x: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        feasible, value, grad = jax.device_get(compiled(data, x.astype(start.dtype)))
        return feasible.astype(float), float(value), grad.astype(float)

    return evaluate


def _falls_forever(evaluate: Evaluate, x: np.ndarray, limit: float) -> bool:
    """Whether x or the value is near overflow, or falls or stays all along the ray through x."""
    _, value, grad = evaluate(x)
    if value < -(limit**HUGE) or np.abs(x).max() > limit**HUGE:
        return True
    far = [evaluate(factor * x) for factor in FAR]
    feasible = all(
        np.allclose(point, factor * x, rtol=1e-3, atol=0) for factor, (point, _, _) in zip(FAR, far, strict=True)
    )
    values = [value] + [value for _, value, _ in far]
    return bool(feasible and grad @ x < 0 and all(b <= a for a, b in itertools.pairwise(values)))


def _slope_jumps(evaluate: Evaluate, x: np.ndarray, eps: float) -> bool:
    """Whether the slope down the gradient turns by a jump: narrowing the interval then leaves its change as large."""
    direction = -evaluate(x)[2]
    direction /= np.linalg.norm(direction)
    ulp = eps * (np.abs(direction) @ np.abs(x) or 1.0)
    if not np.isfinite(ulp):
        return False

    def slope(t: float) -> float:
        return float(evaluate(x + t * direction)[2] @ direction)

    width = SMOOTH_ULPS * ulp * 2**NARROWINGS / 2
    for _ in range(MAX_WIDENINGS):
        if not slope(width) < 0:
            break
        width *= WIDEN
    low, high = -width, width
    change = slope(high) - slope(low)
    for _ in range(NARROWINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if slope(middle) < 0 else (low, middle)
    return change > 0 and slope(high) - slope(low) > JUMP * change
