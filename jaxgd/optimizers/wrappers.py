"""Wrappers that leave an optimizer's path alone and report another point of it: the average, or the best."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._tree import Tree, map_present, real_dtype, where
from jaxgd.optimizers.points import eval_params, overlay, prox_step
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


class Wrapper(Rule):
    inner: optax.GradientTransformation

    def advance(self, updates: Tree, state: optax.OptState, params: Tree, extra: dict[str, Any]) -> tuple[Tree, ...]:
        """The inner optimizer's point x_t, then its updates and its next state."""
        need_params(params, updates, "averaged or best_iterate")
        x = eval_params(state, params)
        return x, *optax.with_extra_args_support(self.inner).update(updates, state, params, **extra)

    @property
    def searches(self) -> bool:
        return (rule := rule_of(self.inner)) is not None and rule.searches

    def own_prox(self) -> ProxFn | None:
        rule = rule_of(self.inner)
        return None if rule is None else rule.own_prox()

    def with_prox(self, prox: ProxFn) -> Rule:
        rule = rule_of(self.inner)
        return self if rule is None else self.replace(inner=rule.with_prox(prox).transformation())


class AveragedState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # optax's name for t
    weight: jax.Array  # the sum of the weights so far
    mean: Tree
    lost: tuple[jax.Array, Tree]  # what rounding has dropped from `weight` and `mean`
    inner: optax.OptState

    def eval_params(self, params: Tree) -> Tree:
        return overlay(params, self.mean, lambda x, mean: jnp.where(self.count == 0, x, mean))


def _add(total: Tree, lost: Tree, term: Tree) -> tuple[Tree, Tree]:
    """Kahan's sum. A plain float32 mean stops moving after a few million steps."""
    term = map_present(jnp.add, term, lost)
    new = map_present(jnp.add, term, total)
    return store(total, new), store(lost, map_present(lambda a, new, old: a - (new - old), term, new, total))


class Averaged(Wrapper):
    weights: ScalarOrSchedule

    def init(self, params: Tree) -> AveragedState:
        weight, lost = (jnp.zeros((), real_dtype(trainable(params))) for _ in range(2))
        count = jnp.zeros((), jnp.int32)
        return AveragedState(count, weight, copy(params), (lost, zeros(params)), self.inner.init(params))

    def update(self, updates: Tree, state: AveragedState, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        x, moves, inner = self.advance(updates, state.inner, params, extra)
        w = at(self.weights, state.count, state.weight.dtype)
        weight, lost_weight = _add(state.weight, state.lost[0], w)
        share = w / jnp.where(weight > 0, weight, 1)
        pull = map_present(lambda _, x, mean: share * (x - mean), updates, x, state.mean)
        mean, lost = _add(state.mean, state.lost[1], pull)
        first = (state.weight == 0) & (w > 0)  # then the mean is x itself, to the last bit
        mean = where(first, store(mean, map_present(lambda _, x: jnp.asarray(x), updates, x)), mean)
        lost = where(first, state.lost[1], lost)
        return moves, AveragedState(optax.safe_increment(state.count), weight, mean, (lost_weight, lost), inner)


def averaged(
    optimizer: optax.GradientTransformation, weights: ScalarOrSchedule = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Run `optimizer` unchanged, and make `eval_params` the weighted mean of its points (Polyak and Juditsky, 1992).

        mean_t = sum_{s<t} w_s x_s / sum_{s<t} w_s,     or x_0 while the weights sum to 0

    Args:
        optimizer: any optax transformation. `update` needs `params`.
        weights: w, as a number or a schedule: the step sizes, or `schedules.polynomial_weights()`.

    >>> import jaxgd
    >>> float(jaxgd.minimize(lambda x: x, 0.0, averaged(jaxgd.gd(1.0)), steps=3).params)  # of 0, -1 and -2
    -1.0
    """
    check_scalar("weights", weights)
    return Averaged(as_transformation(optimizer), weights).transformation()


class BestState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # optax's name for t
    lowest: jax.Array
    best: Tree
    inner: optax.OptState

    def eval_params(self, params: Tree) -> Tree:
        return overlay(params, self.best, lambda x, best: jnp.where(self.count == 0, x, best))


class Best(Wrapper):
    def init(self, params: Tree) -> BestState:
        lowest = jnp.full((), jnp.inf, real_dtype(trainable(params)))
        return BestState(jnp.zeros((), jnp.int32), lowest, copy(params), self.inner.init(params))

    def update(self, updates: Tree, state: BestState, params: Tree = None, **extra: Any) -> tuple[Tree, BestState]:
        if "value_fn" not in extra:
            raise TypeError("best_iterate needs update(grads, state, params, value_fn=f)")
        whole = extra.pop("objective_fn", None)  # from the drivers, whose value_fn sees one batch
        x, moves, inner = self.advance(updates, state.inner, params, extra)
        value = extra["value_fn"](x) + penalty(self.own_prox(), x) if whole is None else whole(x)
        better = value < state.lowest
        if prox_step(state.inner) is not None:
            better &= state.count > 0  # x_0 may violate a constraint
        best = where(better, store(state.best, map_present(lambda _, x: jnp.asarray(x), updates, x)), state.best)
        lowest = jnp.where(better, value, state.lowest).astype(state.lowest.dtype)
        return moves, BestState(optax.safe_increment(state.count), lowest, best, inner)


def best_iterate(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Run `optimizer` unchanged, and make `eval_params` the point of least value among its x_0 .. x_{t-1}.

    A subgradient step may go uphill, so the theorems speak of this point or of the average. Under a prox x_0 does
    not compete, as it may be infeasible. The drivers evaluate the whole objective, on all the data, at every step.
    In your own loop pass `value_fn=f` to `update`.

    >>> import jaxgd
    >>> float(jaxgd.minimize(jnp.abs, 1.25, best_iterate(jaxgd.gd(1.0)), steps=10).params)
    0.25
    """
    return Best(as_transformation(optimizer)).transformation()
