"""The optimizer and the one prox of a run, checked against each other, with the user's code in them wrapped."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from jaxgd._internals import is_tracer
from jaxgd._tree import Node, Scalar, Tree, static
from jaxgd._user_code import Fixed, Opaque, afresh, is_ours
from jaxgd.optimizers import eval_params
from jaxgd.optimizers.mirror import Mirror, MirrorState, check_weights
from jaxgd.optimizers.momentum import MomentumState
from jaxgd.optimizers.points import find_states, prox_step
from jaxgd.optimizers.rule import as_transformation, rule_of, rules_in
from jaxgd.problems import Problem
from jaxgd.prox import ProxFn
from jaxgd.prox.base import standard_promotion
from jaxgd.solvers.optax import has_line_search
from jaxgd.tracing.functions import Signature, pick


class CustomProx(Node):
    """A user's function `prox(params, step)`, and the `penalty` that they may have attached to it."""

    apply: Callable[..., Tree]
    h: Callable[[Tree], Scalar] | None
    is_constraint: bool = static()

    def __call__(self, params: Tree, step: Scalar = 1.0) -> Tree:
        return self.apply(params, step)

    def penalty(self, params: Tree) -> Scalar:
        return 0.0 if self.h is None else self.h(params)


def is_foreign(node: Any) -> bool:
    """Whether `node` is a function that jaxgd did not write: a schedule, a prox, or half of an optax optimizer."""
    if isinstance(node, Partial):
        return not is_ours(node.func)
    return callable(node) and not isinstance(node, Node)


class Foreign(Node):
    """A foreign function of an optimizer or a prox, as a pytree."""

    f: Any

    def __call__(self, *args: Tree, **extras: Tree) -> Tree:
        return afresh(call_foreign, self.f, args, extras)


@standard_promotion  # optax's own code needs that
def call_foreign(f: Callable[..., Tree], args: tuple[Tree, ...], extras: dict[str, Tree]) -> Tree:
    """`f(*args)`. An `update` also gets those of optax's extra arguments that it takes."""
    if not extras:
        return f(*args)
    signature = Signature(f, positional=len(args))
    taken = dict(extras) if signature.takes_any else pick(extras, signature.names)
    if "grad_fn" in signature.names:  # sharpness-aware minimization
        taken["grad_fn"] = lambda params, _: jax.grad(extras["value_fn"])(params)
    return _or_refuse(functools.partial(f, *args, **taken))


def _or_refuse(run_optimizer: Callable[[], Tree]) -> Tree:
    try:
        return run_optimizer()
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            "jaxgd cannot run this optimizer. It must take the parameters as they are, and keep their structure for "
            "a jaxgd rule or a line search inside it: lookahead, flatten and partition do not. Its own error was "
            f"{type(error).__name__}: {error}"
        ) from error


def wrap_foreign(tree: Tree) -> Tree:
    """An optimizer or a prox whose foreign functions are traced afresh, and whose numbers are floats.

    So 1, 0.1 and np.float32(0.1) share one program.
    """
    return jax.tree.map(lambda x: Foreign(Opaque(x)) if is_foreign(x) else plain(x), tree, is_leaf=is_foreign)


def plain(x: Any) -> Any:
    """A concrete scalar as a Python float, and a flag or a string as a `Fixed` one. Anything else stays."""
    if type(x) in (bool, str):
        return Fixed(x)
    is_scalar = type(x) is int or (getattr(x, "shape", None) == () and jnp.issubdtype(x.dtype, jnp.floating))
    return float(x) if is_scalar and not is_tracer(x) else x


class Method(Node):
    optimizer: optax.GradientTransformation | None
    prox: ProxFn | None
    searches: bool = static(default=False)  # whether a foreign optimizer has a line search


def _proxes(problem: Problem | None, optimizer: Any, prox: ProxFn | None) -> list[ProxFn]:
    rule = optimizer and rule_of(optimizer)
    brought: Any = (problem and problem.prox, prox, rule and rule.own_prox())
    return [each for each in brought if each is not None]


def settle(problem: Problem | None, optimizer: Any, prox: ProxFn | None) -> Method:
    """The optimizer, and the one prox of the run, whichever of the three brought it. The rule is left without it."""
    if optimizer is not None:  # `call_foreign` sees which extra arguments it takes
        optimizer = optax.GradientTransformationExtraArgs(*as_transformation(optimizer))
    prox = next(iter(_proxes(problem, optimizer, prox)), None)
    if prox is None:
        return Method(optimizer, None)
    if is_foreign(prox):
        prox = CustomProx(prox, getattr(prox, "penalty", None), getattr(prox, "is_constraint", True))
    if problem is not None and problem.prox is None:
        prox = problem.adapt_prox(prox)
    rule = optimizer and rule_of(optimizer)
    if rule is not None and rule.own_prox() is not None:
        optimizer = rule.with_prox(None).transformation()
    return Method(optimizer, prox)


def check_method(problem: Problem | None, optimizer: Any, prox: ProxFn | None, params: Tree) -> None:
    """Refuse an optimizer, a start and proxes that do not go together."""
    optimizer = None if optimizer is None else as_transformation(optimizer)
    if optimizer is not None and isinstance(rule_of(optimizer), Mirror):
        check_weights("x0", params)
    _check_same(_proxes(problem, optimizer, prox))


def check_wrapped_proxes(problem: Problem | None, optimizer: Any, prox: ProxFn | None, params: Tree) -> None:
    """Refuse a prox inside a chain or a wrapper unless it is the run's own, since nothing can replace it there."""
    optimizer = as_transformation(optimizer)
    with jax.ensure_compile_time_eval():
        inside = [rule.own_prox() for rule in rules_in(optimizer, params)]
    inside = [each for each in inside if each is not None]
    given = _proxes(problem, optimizer, prox)
    _check_same(given + inside)
    if given and inside and problem is not None and problem.prox is None:
        adapted = problem.adapt_prox(given[0])
        if adapted is not given[0] and not _same(adapted, given[0]):
            raise ValueError(
                "optimizer holds a prox inside a chain or wrapper, where it would act on the intercept too: "
                "take the rule out of the chain, or give the prox an entry for the intercept"
            )


def _check_same(proxes: list[Any]) -> None:
    for other in proxes[1:]:
        if not _same(proxes[0], other):
            raise ValueError(
                f"prox, the optimizer and the problem may bring only one prox; got {proxes[0]} and {other}"
            )


def _same(one: Any, other: Any) -> bool:
    def equal(x: Any, y: Any) -> bool:
        if x is y or is_tracer(x) or is_tracer(y):
            return True
        if callable(x):
            return x == y
        return np.shape(x) == np.shape(y) and np.allclose(x, y, rtol=1e-6, atol=0)

    leaves, structure = jax.tree.flatten(one)
    other_leaves, other_structure = jax.tree.flatten(other)
    return structure == other_structure and all(map(equal, leaves, other_leaves, strict=False))


class Contents(Node):
    """What the state of an optimizer shows of it."""

    searches: bool = static()
    holds_prox: bool = static()


def contents(optimizer: optax.GradientTransformation, params: Tree) -> Contents:
    """Start a foreign optimizer, under a trace, to see what it holds. Refuse one that would report a wrong point."""
    state = optimizer.init(params)
    _or_refuse(functools.partial(eval_params, state, params))
    for chain in _chains(state):
        if any(map(_needs_last_word, find_states(chain[:-1], (MomentumState, MirrorState)))):
            raise ValueError(
                "jaxgd cannot run this optimizer: nag, mirror_descent or a rule with a prox must be the last link of "
                "its chain, as it keeps its own account of the parameters. Move the later links in front of it"
            )
    return Contents(has_line_search(state), prox_step(state) is not None)


def _chains(state: Tree) -> list[tuple[Tree, ...]]:
    """The states of each `optax.chain` and `optax.named_chain` in an optimizer's state."""

    def is_chain(node: Any) -> bool:
        return type(node).__name__ in ("tuple", "OrderedDict")

    outermost = [node for node in jax.tree.leaves(state, is_leaf=is_chain) if is_chain(node)]
    chains = [node if isinstance(node, tuple) else tuple(node.values()) for node in outermost]
    return chains + [inner for chain in chains for link in chain for inner in _chains(link)]


def _needs_last_word(state: MomentumState | MirrorState) -> bool:
    return isinstance(state, MirrorState) or state.gamma is not None or state.x is not None
