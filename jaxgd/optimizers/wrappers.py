"""Wrappers that leave an optimizer's path alone and report another point of it: the average, or the best."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._tree import Scalar, Tree, map_present, real_dtype, where
from jaxgd.optimizers.points import eval_params, find_states, overlay, prox_step
from jaxgd.optimizers.rule import (
    Rule,
    ScalarOrSchedule,
    as_transformation,
    at,
    check_scalar,
    copy,
    need_params,
    rule_of,
    store,
    trainable,
    zeros,
)
from jaxgd.prox import ProxFn, penalty
from jaxgd.prox.base import standard_promotion


class Wrapper(Rule):
    """A rule that watches the points of another optimizer, and passes its updates on."""

    inner: optax.GradientTransformation

    def advance(self, updates: Tree, state: optax.OptState, params: Tree, extra: dict[str, Any]) -> tuple[Tree, ...]:
        """The inner optimizer's point x_t, then its updates and its next state."""
        need_params(params, updates, "averaged or best_iterate")
        x = eval_params(state, params)
        updates, state = optax.with_extra_args_support(self.inner).update(updates, state, params, **extra)
        return x, updates, state

    @property
    def searches(self) -> bool:
        rule = rule_of(self.inner)
        return rule is not None and rule.searches

    def own_prox(self) -> ProxFn | None:
        rule = rule_of(self.inner)
        return None if rule is None else rule.own_prox()

    def with_prox(self, prox: ProxFn) -> Rule:
        rule = rule_of(self.inner)
        if rule is None:
            return self
        return self.replace(inner=rule.with_prox(prox).transformation())


def _overwrite(buffer: Tree, x: Tree, updates: Tree) -> Tree:
    """`buffer` with x in each leaf that has an update."""
    return store(buffer, map_present(lambda _, leaf: jnp.asarray(leaf), updates, x))


class AveragedState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # optax's name for t
    weight: jax.Array  # the sum of the weights so far
    mean: Tree
    lost: tuple[jax.Array, Tree]  # what rounding has dropped from `weight` and `mean`
    inner: optax.OptState

    @standard_promotion
    def eval_params(self, params: Tree) -> Tree:
        return overlay(params, self.mean, lambda x, mean: jnp.where(self.count == 0, x, mean))


def _add(total: Tree, lost: Tree, term: Tree) -> tuple[Tree, Tree]:
    """total + term, and what rounding has lost of it (Kahan). A plain float32 mean stops after a few million steps."""
    term = map_present(jnp.add, term, lost)
    new_total = map_present(jnp.add, term, total)
    new_lost = map_present(lambda term, new, old: term - (new - old), term, new_total, total)
    return store(total, new_total), store(lost, new_lost)


class Averaged(Wrapper):
    """Keeps a running weighted mean."""

    weights: ScalarOrSchedule
    decay: Scalar = None

    @standard_promotion
    def init(self, params: Tree) -> AveragedState:
        dtype = real_dtype(trainable(params))
        return AveragedState(
            count=jnp.zeros((), jnp.int32),
            weight=jnp.zeros((), dtype),
            mean=copy(params),
            lost=(jnp.zeros((), dtype), zeros(params)),
            inner=self.inner.init(params),
        )

    @standard_promotion
    def update(self, updates: Tree, state: AveragedState, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        x, moves, inner = self.advance(updates, state.inner, params, extra)
        w = at(self.weights, state.count, state.weight.dtype)
        weight_lost, mean_lost = state.lost

        growth = w if self.decay is None else w - (1 - self.decay) * state.weight
        weight, weight_lost = _add(state.weight, weight_lost, growth)
        share = w / jnp.where(weight > 0, weight, 1)
        pull = map_present(lambda _, x, mean: share * (x - mean), updates, x, state.mean)
        pulled = _add(state.mean, mean_lost, pull)

        is_first = (state.weight == 0) & (w > 0)  # then the mean is x itself, to the last bit
        mean, mean_lost = where(is_first, (_overwrite(state.mean, x, updates), mean_lost), pulled)
        return moves, AveragedState(optax.safe_increment(state.count), weight, mean, (weight_lost, mean_lost), inner)


def averaged(
    optimizer: optax.GradientTransformation, weights: ScalarOrSchedule = 1.0, *, decay: Scalar = None
) -> optax.GradientTransformationExtraArgs:
    """Report the weighted mean of an optimizer's points, which cancels their noise (Polyak and Juditsky, 1992).

    `optimizer` runs unchanged, and `eval_params` gives

        mean_t = sum_{s<t} w_s x_s / sum_{s<t} w_s,     or x_0 while the weights sum to 0

    Args:
        optimizer: any optax transformation. `update` needs `params`.
        weights: w, as a number or a schedule: the step sizes, or `schedules.polynomial_weights()`.
        decay: in [0, 1), such as 0.999. Each step multiplies the earlier weights by it, which makes the mean an
            exponential moving average with no bias toward the start.

    >>> import jaxgd
    >>> float(jaxgd.minimize(lambda x: x, 0.0, averaged(jaxgd.gd(1.0)), steps=3).params)  # of 0, -1 and -2
    -1.0
    """
    check_scalar("weights", weights)
    if decay is not None:
        if callable(decay):
            raise TypeError("decay must be one number, and no schedule")
        check_scalar("decay", decay, below=1)
    return Averaged(as_transformation(optimizer), weights, decay).transformation()


def has_huge_weights(state: Tree) -> bool:
    """Whether the weights of an average have grown through half of the floats' range, and so will overflow."""
    weights = [each.weight for each in find_states(state, AveragedState)]
    return any(weight > jnp.finfo(weight.dtype).max ** 0.5 for weight in weights)


class BestState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # optax's name for t
    lowest: jax.Array
    best: Tree
    inner: optax.OptState

    @standard_promotion
    def eval_params(self, params: Tree) -> Tree:
        return overlay(params, self.best, lambda x, best: jnp.where(self.count == 0, x, best))


class Best(Wrapper):
    """Keeps the point of least value."""

    @standard_promotion
    def init(self, params: Tree) -> BestState:
        lowest = jnp.full((), jnp.inf, real_dtype(trainable(params)))
        return BestState(jnp.zeros((), jnp.int32), lowest, copy(params), self.inner.init(params))

    @standard_promotion
    def update(self, updates: Tree, state: BestState, params: Tree = None, **extra: Any) -> tuple[Tree, BestState]:
        if "value_fn" not in extra:
            raise TypeError("best_iterate needs update(grads, state, params, value_fn=f)")

        def with_penalty(x: Tree) -> jax.Array:
            return extra["value_fn"](x) + penalty(self.own_prox(), x)

        objective = extra.pop("objective_fn", None) or with_penalty  # the drivers' value_fn sees only one batch
        x, moves, inner = self.advance(updates, state.inner, params, extra)
        value = objective(x)
        is_better = value < state.lowest
        if prox_step(state.inner) is not None:
            is_better &= state.count > 0  # x_0 may violate a constraint
        best = where(is_better, _overwrite(state.best, x, updates), state.best)
        lowest = jnp.where(is_better, value, state.lowest).astype(state.lowest.dtype)
        return moves, BestState(optax.safe_increment(state.count), lowest, best, inner)


def best_iterate(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Report the best of an optimizer's points, for a method whose steps may go uphill, as subgradient steps do.

    `optimizer` runs unchanged, and `eval_params` gives the point of least value among x_0 .. x_{t-1}. Under a prox x_0
    does not compete, as it may be infeasible. The drivers evaluate the objective on all the data at every step.

    Args:
        optimizer: any optax transformation. In your own loop, pass `params` and `value_fn=f` to `update`.

    >>> import jaxgd
    >>> float(jaxgd.minimize(jnp.abs, 1.25, best_iterate(jaxgd.gd(1.0)), steps=10).params)
    0.25
    """
    return Best(as_transformation(optimizer)).transformation()
