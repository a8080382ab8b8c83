"""How an update rule becomes an optax transformation whose hyperparameters are pytree leaves."""

from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jaxgd import _checks
from jaxgd._tree import Node, Scalar, Tree, is_none, wide
from jaxgd.prox import ProxFn

type ScalarOrSchedule = Scalar | optax.Schedule


class Rule(Node):
    """The hyperparameters of a method, with optax's `init` and `update`."""

    def init(self, params: Tree) -> Any:
        raise NotImplementedError

    def update(self, updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        raise NotImplementedError

    @property
    def searches(self) -> bool:
        """Whether a line search picks the step."""
        return False

    def own_prox(self) -> ProxFn | None:
        """The prox that this rule applies."""
        return None

    def with_prox(self, prox: Any) -> Rule:
        """This rule applying `prox`; a rule that cannot take one returns itself."""
        return self

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(Partial(_init, self), Partial(type(self).update, self))


_started: ContextVar[list[Rule] | None] = ContextVar("started", default=None)


def _init(rule: Rule, params: Tree) -> Any:
    """`rule.init`, which `rules_in` can hear."""
    started = _started.get()
    if started is not None and not any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked))):
        started.append(rule)
    return rule.init(params)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def rule_of(optimizer: optax.GradientTransformation) -> Rule | None:
    """The rule behind a bare jaxgd transformation; None for any other."""
    bound = getattr(optimizer.update, "args", ())
    return bound[0] if bound and isinstance(bound[0], Rule) else None


def rules_in(optimizer: optax.GradientTransformation, params: Tree) -> list[Rule]:
    """The jaxgd rules that act on all of `params`, however optax has wrapped them: those that its `init` starts."""
    started: list[Rule] = []
    token = _started.set(started)
    try:
        optimizer.init(params)
    finally:
        _started.reset(token)
    return started


def at(value: ScalarOrSchedule, count: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A hyperparameter at step `count`, in a buffer of its own."""
    return jnp.array(value(count) if callable(value) else value, dtype)


def check_scalar(name: str, value: ScalarOrSchedule, below: float = np.inf) -> None:
    """Refuse anything but a schedule or one number in [0, below)."""
    if callable(value) or (type(value) is float and 0 <= value < below):
        return
    wanted = "a finite number >= 0" if below == np.inf else f"a number in [0, {below})"
    _checks.require(name, value, lambda x: (x >= 0) & (x < below), f"{wanted}, or a schedule")
    if np.ndim(value):
        raise ValueError(f"{name} must be one number; got shape {np.shape(value)}. jaxgd.sweep runs several.")


def as_transformation(optimizer: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be an optax transformation, such as jaxgd.gd(0.1); got {optimizer!r}")
    return optimizer


def trainable(params: Tree) -> Tree:
    """`params` with None in place of each leaf that is not a number or an array of numbers."""

    def is_numeric(x: Any) -> bool:
        return type(x) in (int, float, complex) or (hasattr(x, "shape") and jnp.issubdtype(x.dtype, jnp.number))

    return jax.tree.map(lambda x: x if is_numeric(x) else None, params)


def zeros(params: Tree, dtype: DTypeLike | None = None) -> Tree:
    """A buffer of zeros shaped and sharded like `params`: float32 at least, unless `dtype` says otherwise."""
    return jax.tree.map(lambda x: jnp.zeros_like(x, dtype or wide(x)), trainable(params))


def copy(params: Tree) -> Tree:
    """`params` in new buffers, float32 at least, so that both can be donated. A bare shape gives zeros."""

    def duplicate(x: Any) -> jax.Array:
        return jnp.zeros_like(x, wide(x)) if isinstance(x, jax.ShapeDtypeStruct) else jnp.array(x, wide(x))

    return jax.tree.map(duplicate, trainable(params))


def store(old: Tree, new: Tree) -> Tree:
    """`new` in the dtypes of the state `old`, whose leaf stays where `new` has None."""
    return jax.tree.map(lambda a, b: a if a is None or b is None else b.astype(a.dtype), old, new, is_leaf=is_none)


def need_params(params: Tree, updates: Tree, who: str) -> None:
    if params is None and jax.tree.leaves(updates):
        raise ValueError(f"{who} needs the parameters: call update(grads, state, params)")
