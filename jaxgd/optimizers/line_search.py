"""Backtracking: a step-size rule that needs no smoothness constant."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgd import _checks
from jaxgd._tree import Node, Scalar, Tree, dot, is_none, largest, map_present, precision

MAX_TRIALS = 100


class SearchState(NamedTuple):
    trial: jax.Array  # the first step to try
    scale: jax.Array  # a fading maximum of |f|, which sets the size of f's rounding error


class Backtracking(Node):
    initial: Scalar
    shrink: Scalar
    grow: Scalar

    def init(self, dtype: DTypeLike) -> SearchState:
        return SearchState(jnp.array(self.initial, dtype), jnp.zeros((), dtype))

    def search(
        self,
        state: SearchState,
        y: Tree,
        g: Tree,
        descend: Callable[[jax.Array], tuple[Tree, Tree]],
        *,
        value: Scalar = None,
        value_fn: Callable[[Tree], jax.Array] | None = None,
        grad: Tree = None,
        **ignored: Any,
    ) -> tuple[jax.Array, SearchState, jax.Array]:
        """The step, the next state, and whether a step was found.

        `descend(eta)` gives the trial point (None if it is just y + d) and the move d from y to it.
        """
        if value is None or value_fn is None:
            raise TypeError("backtracking() needs update(grads, state, params, value=f(params), value_fn=f)")
        dtype = state.trial.dtype
        g = g if grad is None else map_present(lambda _, true: true, g, grad)  # as it was before any clipping
        usable = jnp.isfinite(value) & jnp.isfinite(largest(g))
        scale = jnp.where(usable, jnp.maximum(0.99 * state.scale, jnp.abs(value)), state.scale).astype(dtype)
        noise = 16 * max(precision(g), float(jnp.finfo(jnp.result_type(value)).eps)) * scale

        def f(z: Tree) -> jax.Array:
            return value_fn(
                jax.tree.map(lambda a, b: b if a is None else a.astype(jnp.result_type(b)), z, y, is_leaf=is_none)
            )

        def curvature(eta: jax.Array) -> jax.Array:
            """eta times the curvature of f along the trial move: at most 1 for a good step."""
            z, d = descend(eta)
            f_z, pull_back = jax.vjp(f, map_present(jnp.add, d, y) if z is None else z)
            bregman, allowed = f_z - value - dot(g, d), dot(d, d) / (2 * eta)

            def from_gradients() -> jax.Array:  # the same number on a quadratic, with no cancellation in f
                (g_z,) = pull_back(jnp.ones_like(f_z))
                return (dot(map_present(lambda a, b: jnp.conj(a) - b, g_z, g), d) / 2).astype(bregman.dtype)

            bregman = jax.lax.cond(jnp.abs(bregman - allowed) <= noise, from_gradients, lambda: bregman)
            ratio = jnp.where(allowed == 0, 1, bregman / allowed)
            return jnp.where(jnp.isfinite(f_z) & jnp.isfinite(allowed), ratio, jnp.nan).astype(dtype)

        def attempt(carry: Any) -> Any:
            trials, eta, _ = carry
            eta = jnp.where(trials == 0, eta, eta * self.shrink).astype(dtype)
            return trials + 1, eta, jax.lax.stop_gradient(curvature(eta))

        _, eta, ratio = jax.lax.while_loop(
            lambda carry: usable & ~(carry[2] <= 1) & (carry[0] < MAX_TRIALS),
            attempt,
            (jnp.zeros((), jnp.int32), jax.lax.stop_gradient(state.trial), jnp.full((), jnp.nan, dtype)),
        )
        growth = jnp.where(ratio < 0.1, self.grow**8, jnp.where(ratio * self.grow < 1, self.grow, 1))
        return eta, SearchState(jnp.clip(eta * growth, 1e-30, 1e30).astype(dtype), scale), ratio <= 1


def backtracking(initial: Scalar = 1.0, *, shrink: Scalar = 0.5, grow: Scalar = 1.1) -> Backtracking:
    """A `learning_rate` for `gd` and `nag`: shrink eta until the trial point z, a step from y, satisfies

        f(z) <= f(y) + <grad f(y), z - y> + |z - y|^2 / (2 eta)        (Beck and Teboulle, 2009)

    A trial where f is not finite fails, and an update makes at most 100 trials. Where rounding in f could decide the
    test, gradients decide it. In your own loop, pass optax's `value`, `grad` and `value_fn` keywords to `update`.

    Args:
        initial: the first step to try.
        shrink: the factor in (0, 1) after a failed trial.
        grow: the factor >= 1 for the next update's first trial, where the test left room for it; its eighth power
            where the step was ten times too short. `nag` with theta momentum and no restart never grows its step.

    >>> import jaxgd
    >>> result = jaxgd.minimize(lambda x: 10 * (x - jnp.log(x)), 5.0, jaxgd.gd(backtracking()))
    >>> round(float(result.params), 4)
    1.0
    """
    _checks.positive("initial", initial)
    _checks.require("shrink", shrink, lambda x: (x > 0) & (x < 1), "a number in (0, 1)")
    _checks.require("grow", grow, lambda x: (x >= 1) & (x <= 10), "a number in [1, 10]")
    return Backtracking(initial, shrink, grow)
