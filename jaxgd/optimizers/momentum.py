"""Gradient descent, heavy ball and Nesterov's method, as coefficients of one recurrence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxgd._tree import Scalar, Tree, dot, map_present, real_dtype, static, where, wide
from jaxgd.optimizers.line_search import Backtracking, SearchState
from jaxgd.optimizers.points import overlay
from jaxgd.optimizers.rule import Rule, ScalarOrSchedule, at, check_scalar, copy, need_params, store, trainable, zeros
from jaxgd.prox import ProxFn


class MomentumState(NamedTuple):
    """The state after t updates. A field that the method does not use is None."""

    count: jax.Array  # type: ignore[assignment]  # optax's name for t
    step_size: jax.Array  # the latest eta
    velocity: Tree  # v_t = x_t - x_{t-1}
    gamma: jax.Array | None  # params = x_t + gamma v_t
    delta: jax.Array | None  # eval_params = x_t + delta v_t
    theta: jax.Array | None  # theta_t of Nesterov's sequence
    x: Tree  # with a prox, x_t itself: adding an update to params would round its zeros and bounds
    search: SearchState | None

    def eval_params(self, params: Tree) -> Tree:
        if self.x is not None:
            return overlay(params, self.x, lambda y, x: jnp.where(self.count == 0, y, x))
        if self.gamma is None:
            return params
        lead = self.gamma if self.delta is None else self.gamma - self.delta
        return overlay(params, self.velocity, lambda y, v: y - lead * v)

    def prox_step(self) -> jax.Array | None:
        return None if self.x is None else self.step_size


class Coefficients(NamedTuple):
    """What a method supplies for update t, besides its step. None stands for a coefficient that is always 0."""

    beta: Scalar = None  # beta_t
    gamma: Scalar = None  # gamma_{t+1}
    delta: Scalar = None  # delta_{t+1}
    theta: Scalar = None  # theta_{t+1}, for a method that uses the sequence
    stretch: Scalar = 1  # eta_t = stretch * learning_rate


def next_theta(theta: Scalar) -> jax.Array:
    """Nesterov's sequence, from theta_0 = 1."""
    return (1 + jnp.sqrt(1 + 4 * theta**2)) / 2


def _plus(tree: Tree, c: Scalar, other: Tree) -> Tree:
    """tree + c other, where c = None is 0."""
    return (
        tree if c is None else map_present(lambda a, b: a + jnp.asarray(c, jnp.finfo(a.dtype).dtype) * b, tree, other)
    )


class Momentum(Rule):
    """The recurrence that every method here follows, from rest. With all coefficients 0 it is gradient descent.

    y_t     = x_t + gamma_t v_t                                    (params)
    x_{t+1} = prox(x_t + beta_t v_t - eta_t grad f(y_t), eta_t)
    v_{t+1} = x_{t+1} - x_t
    output    x_t + delta_t v_t                                    (eval_params)
    """

    learning_rate: ScalarOrSchedule | Backtracking
    prox: ProxFn | None = None
    restart: bool = static(default=False)
    accumulator_dtype: DTypeLike | None = static(default=None)

    def coefficients(self, state: MomentumState) -> Coefficients:
        return Coefficients()

    def init(self, params: Tree) -> MomentumState:
        dtype, count = real_dtype(trainable(params)), jnp.zeros((), jnp.int32)
        search = self.learning_rate.init(dtype) if self.searches else None
        eta = at(search.trial if search else self.learning_rate, count, dtype)
        gamma, delta, theta = (jnp.full((), value, dtype) for value in (0, 0, 1))
        x = None if self.prox is None else copy(params)
        used = self.coefficients(MomentumState(count, eta, None, gamma, delta, theta, x, search))
        velocity = None if used.beta is None else zeros(params, self.accumulator_dtype)
        gamma, delta, theta = map_present(lambda _, x: x, (used.gamma, used.delta, used.theta), (gamma, delta, theta))
        return MomentumState(count, eta, velocity, gamma, delta, theta, x, search)

    def update(self, updates: Tree, state: MomentumState, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        if self.prox is not None or state.search is not None:
            need_params(params, updates, "A rule with a prox or a line search")
        beta, gamma, delta, theta, stretch = self.coefficients(state)
        g, v = map_present(lambda g: jnp.asarray(g, wide(g)), updates), state.velocity
        push = None if beta is state.gamma else beta - (0 if state.gamma is None else state.gamma)

        eta, search, usable = self._step_size(g, state, params, extra)
        g = g if usable is None else where(usable, g, optax.tree.zeros_like(g))
        x, move = self._descend(g, stretch * eta, params, push, v)  # x_{t+1}, and x_{t+1} - y_t
        behind = None if state.gamma is None else -state.gamma
        if usable is not None and behind is not None:  # y_t has left the domain of f: go back to x_t
            move = where(usable, move, _plus(optax.tree.zeros_like(move), behind, v))
            x = x if x is None else where(usable, x, map_present(lambda _, old: old, x, state.x))
        v = _plus(move, state.gamma, v)

        if gamma is not None and (self.restart or usable is not None):
            afresh = (dot(move, v) < 0 if self.restart else False) | (False if usable is None else ~usable)
            gamma, theta = jnp.where(afresh, 0, gamma), None if theta is None else jnp.where(afresh, 1, theta)

        new = MomentumState(optax.safe_increment(state.count), eta, v, gamma, delta, theta, x, search)
        move = map_present(lambda g, u: u.astype(jnp.result_type(g)), updates, _plus(move, gamma, v))
        return move, store(state, new)

    def _descend(self, g: Tree, eta: jax.Array, y: Tree, push: Scalar = None, v: Tree = None) -> tuple[Tree, Tree]:
        """x = prox(y + push v - eta g, eta), and x - y. Without a prox, x is None and y is not read."""
        move = _plus(map_present(lambda g: -eta.astype(jnp.finfo(g.dtype).dtype) * g, g), push, v)
        if self.prox is None:
            return None, move
        x = self.prox(map_present(jnp.add, move, y), eta)
        return x, map_present(jnp.subtract, x, y)

    def _step_size(self, g: Tree, state: MomentumState, y: Tree, extra: dict[str, Any]) -> tuple[jax.Array, Any, Any]:
        """eta_t; and with a line search, its next state and whether it found a step."""
        if state.search is None:
            return at(self.learning_rate, state.count, state.step_size.dtype), None, None
        return self.learning_rate.search(state.search, y, g, lambda eta: self._descend(g, eta, y), **extra)

    @property
    def searches(self) -> bool:
        return isinstance(self.learning_rate, Backtracking)

    def own_prox(self) -> ProxFn | None:
        return self.prox

    def with_prox(self, prox: ProxFn) -> Rule:
        return self.replace(prox=prox)


class HeavyBall(Momentum):
    momentum: ScalarOrSchedule = 0.9

    def coefficients(self, state: MomentumState) -> Coefficients:
        return Coefficients(beta=at(self.momentum, state.count, state.step_size.dtype))


class Nesterov(Momentum):
    momentum: ScalarOrSchedule | None = None

    def coefficients(self, state: MomentumState) -> Coefficients:
        if self.momentum is not None:
            return Coefficients(
                state.gamma, at(self.momentum, optax.safe_increment(state.count), state.step_size.dtype)
            )
        assert state.theta is not None
        theta = next_theta(state.theta)
        return Coefficients(beta=state.gamma, gamma=(state.theta - 1) / theta, theta=theta)


def _check(learning_rate: Any, prox: Any) -> None:
    if not isinstance(learning_rate, Backtracking):
        check_scalar("learning_rate", learning_rate)
    if prox is not None and not callable(prox):
        raise TypeError(f"prox must be a function prox(params, step), such as jaxgd.prox.l1(0.1); got {prox!r}")


def gd(
    learning_rate: ScalarOrSchedule | Backtracking, *, prox: ProxFn | None = None
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent. With a prox it is ISTA or projected gradient descent.

        x_{t+1} = prox(x_t - eta_t grad f(x_t), eta_t)

    Args:
        learning_rate: eta, as a number, a schedule or `backtracking()`.
        prox: a function `prox(params, step)`; see `jaxgd.prox`. With one, `update` needs `params`.

    >>> tx = gd(0.25)
    >>> float(tx.update(2.0, tx.init(1.0))[0])
    -0.5
    """
    _check(learning_rate, prox)
    return Momentum(learning_rate, prox).transformation()


def heavy_ball(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.9,
    *,
    prox: ProxFn | None = None,
    accumulator_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Polyak's heavy ball (1964), from rest.

        x_{t+1} = prox(x_t - eta_t grad f(x_t) + beta_t (x_t - x_{t-1}), eta_t)

    Args:
        learning_rate: eta, as a number or a schedule. Each gradient keeps the step that it was taken with; in `sgd`,
            today's step scales the old gradients too.
        momentum: beta in [0, 1), as a number or a schedule.
        prox: as in `gd`.
        accumulator_dtype: the dtype of the velocity; by default that of the parameters, and float32 at least.

    >>> tx = heavy_ball(1.0, 0.5)
    >>> _, state = tx.update(1.0, tx.init(0.0))
    >>> float(tx.update(1.0, state)[0])
    -1.5
    """
    if isinstance(learning_rate, Backtracking):
        raise TypeError("heavy_ball's learning_rate must be a number or a schedule; backtracking() is for gd and nag")
    _check(learning_rate, prox)
    check_scalar("momentum", momentum, below=1)
    return HeavyBall(learning_rate, prox, False, accumulator_dtype, momentum).transformation()


def nag(
    learning_rate: ScalarOrSchedule | Backtracking,
    momentum: ScalarOrSchedule | None = None,
    *,
    restart: bool = False,
    prox: ProxFn | None = None,
    accumulator_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Nesterov's accelerated gradient (1983). With a prox it is FISTA (Beck and Teboulle, 2009).

        x_{t+1} = prox(y_t - eta_t grad f(y_t), eta_t)
        y_{t+1} = x_{t+1} + beta_{t+1} (x_{t+1} - x_t)

    `params` is y. Evaluate and ship x, which is `eval_params(state, params)`. For that to hold, nothing may change
    the updates after this rule: in a chain, put it last.

    Args:
        learning_rate: eta, as a number, a schedule or `backtracking()`.
        momentum: beta in [0, 1), as a number or a schedule. None is beta_{t+1} = (theta_t - 1) / theta_{t+1}, with
            theta_0 = 1 and theta_{t+1} = (1 + sqrt(1 + 4 theta_t^2)) / 2.
        restart: drop the momentum whenever it points uphill, <y_t - x_{t+1}, x_{t+1} - x_t> > 0 (O'Donoghue and
            Candes, 2015).
        prox: as in `gd`.
        accumulator_dtype: as in `heavy_ball`.

    >>> tx = nag(1.0, 0.5)
    >>> float(tx.update(1.0, tx.init(0.0))[0])
    -1.5
    """
    _check(learning_rate, prox)
    if momentum is not None:
        check_scalar("momentum", momentum, below=1)
    elif isinstance(learning_rate, Backtracking) and not restart:
        learning_rate = learning_rate.replace(grow=1.0)  # FISTA's bound needs steps that never grow
    return Nesterov(learning_rate, prox, bool(restart), accumulator_dtype, momentum).transformation()
