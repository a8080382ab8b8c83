"""Any optax optimizer as a solver."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jaxgd._tree import Scalar, Tree, largest, load_keys, norm, precision, static, store_keys
from jaxgd._user_code import afresh
from jaxgd.optimizers import eval_params
from jaxgd.optimizers.line_search import Backtracking, SearchState
from jaxgd.optimizers.momentum import MomentumState
from jaxgd.optimizers.points import find_states, prox_step
from jaxgd.optimizers.rule import rules_in
from jaxgd.optimizers.wrappers import BestState
from jaxgd.prox import Prox, ProxFn, penalty
from jaxgd.solvers.base import Batch, Check, Info, Report, Traits
from jaxgd.solvers.general import GeneralSolver
from jaxgd.solvers.objective import Objective, Outputs

VISIBLE_ULPS = 256  # a move of so many units in the last place is not lost in rounding
OPTAX_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


class OptaxState(NamedTuple):
    params: Tree  # where the next gradient is taken
    opt_state: optax.OptState
    model_state: Tree = None


class OptaxSolver(GeneralSolver):
    optimizer: optax.GradientTransformation
    searches: bool = static()  # whether the optimizer has a line search
    random: bool = static()  # whether the gradients are noisy

    cure = "leave optimizer out, as its steps may suit the scale of only some variables"

    @property
    def traits(self) -> Traits:
        adapts = self.searches and not self.random
        steps = 32 if self.certifies else 16  # a gap doubles the cost of a report,
        return Traits(check_every=steps // 2 if adapts else steps, adapts=adapts)  # and a line search that of a step

    def init(self, x0: Tree, model_state: Tree) -> OptaxState:
        state = OptaxState(x0, store_keys(self.optimizer.init(x0)), model_state)
        if self.prox is None and prox_step(state.opt_state) is not None:
            raise ValueError(
                "optimizer holds a prox inside a chain or wrapper: pass the same one as prox= too "
                "(for mirror_descent, prox.simplex())"
            )
        if self._hidden_prox(state) is not None and (not isinstance(self.prox, Prox) or self.prox.is_constraint):
            raise ValueError(
                "optimizer cannot apply a prox, and a constraint or a custom prox has no penalty to differentiate: "
                "use gd, heavy_ball or nag, or leave optimizer out"
            )
        return state

    def resume(self, state: OptaxState) -> OptaxState:
        state = state._replace(opt_state=self._with_own_hyperparams(state))
        if not self._remembers_gradient(state):
            return state
        *others, search = state.opt_state
        unevaluated = search._replace(value=jnp.full_like(search.value, jnp.inf))  # as optax starts it
        return state._replace(opt_state=(*others, unevaluated))

    def _with_own_hyperparams(self, state: OptaxState) -> optax.OptState:
        """`optax.inject_hyperparams` keeps the step size in the state, where an earlier run's would outlive it."""

        def is_injected(node: Any) -> bool:
            return isinstance(node, tuple) and hasattr(node, "hyperparams")

        def renewed(old: Any, new: Any) -> Any:
            return old._replace(hyperparams=new.hyperparams) if is_injected(old) else old

        if not any(map(is_injected, jax.tree.leaves(state.opt_state, is_leaf=is_injected))):
            return state.opt_state
        return jax.tree.map(renewed, state.opt_state, self.init(state.params, None).opt_state, is_leaf=is_injected)

    def point(self, state: OptaxState) -> tuple[Tree, Tree]:
        return eval_params(state.opt_state, state.params), state.model_state

    def objective_at(self, state: OptaxState) -> Objective:
        return self.objective.replace(model_state=state.model_state)

    def meets_tol(self, check: Check) -> jax.Array:
        """Until a line search has made its first update, a gradient mapping rests on an untried step."""
        starts_blind = self.searches and self.prox is not None
        return super().meets_tol(check) & ((check.step > 0) | (not starts_blind))

    def step(self, state: OptaxState, batch: Batch) -> tuple[OptaxState, Info]:
        objective = self.objective_at(state)
        hidden = self._hidden_prox(state)
        value_fn = Partial(_penalised, objective.for_batch(), hidden, batch)

        def evaluate() -> tuple[Outputs, Tree]:
            outputs, grad = objective.step_on(state.params, batch)
            value, grad = _add_penalty(hidden, state.params, outputs.value, grad)
            return outputs._replace(value=value), grad

        outputs, grad = self._remembered(state, evaluate) if self._remembers_gradient(state) else evaluate()
        extras: dict[str, Any] = {"value": outputs.value, "grad": grad, "value_fn": value_fn}
        if find_states(state.opt_state, BestState):  # only then: optax's line searches refuse an unknown keyword
            extras["objective_fn"] = Partial(_penalised, objective, self.prox, objective.reporting)
        optimizer = optax.with_extra_args_support(self.optimizer)
        updates, opt_state = optimizer.update(grad, load_keys(state.opt_state), state.params, **extras)

        new = OptaxState(optax.apply_updates(state.params, updates), store_keys(opt_state), outputs.model_state)
        loss = outputs.value if hidden is self.prox else outputs.value + penalty(self.prox, state.params)
        return new, Info(self._evaluations(state, new) + ("objective_fn" in extras), loss, outputs.metrics, grad)

    def report(self, state: OptaxState) -> Report:
        x, _ = self.point(state)
        value, grad, gap = self.objective_at(state).evaluate(x)
        if not self.certifies:
            gap = jnp.full_like(value, jnp.inf)
        eta = prox_step(state.opt_state)
        if self.prox is None or eta is None:
            value, grad = _add_penalty(self.prox, x, value, grad)
            return Report(x, value, norm(grad), gap)
        return Report(x, value + penalty(self.prox, x), mapping_norm(self.prox, x, grad, eta), gap)

    def _hidden_prox(self, state: OptaxState) -> ProxFn | None:
        """The prox, if the optimizer cannot apply it. Its penalty is then differentiated with the objective."""
        return self.prox if prox_step(state.opt_state) is None else None

    def _remembers_gradient(self, state: OptaxState) -> bool:
        """Whether the last link is optax's zoom search, which ends each update with the next value and gradient."""
        links = state.opt_state if type(state.opt_state) is tuple else ()
        is_real = not any(map(jnp.iscomplexobj, jax.tree.leaves(state.params)))
        is_fixed = not self.random and state.model_state is None
        return bool(links) and isinstance(links[-1], optax.ScaleByZoomLinesearchState) and is_real and is_fixed

    def _remembered(self, state: OptaxState, evaluate: Any) -> tuple[Outputs, Tree]:
        search = state.opt_state[-1]

        def evaluated() -> tuple[jax.Array, Tree]:
            outputs, grad = evaluate()
            return outputs.value.astype(search.value.dtype), grad

        value, grad = jax.lax.cond(jnp.isfinite(search.value), lambda: (search.value, search.grad), evaluated)
        return Outputs(value, None, {}), grad

    def _evaluations(self, old: OptaxState, new: OptaxState) -> Scalar:
        """The gradient of one update, and the trials of its line search."""
        trials = sum(search.info.num_linesearch_steps for search in find_states(new.opt_state, OPTAX_SEARCHES))
        if self._remembers_gradient(old):
            return trials + jnp.isinf(old.opt_state[-1].value)
        before, after = (_backtracking_states(state.opt_state) for state in (old, new))
        factors = afresh(_shrink_factors, self.optimizer, old.params) if before else []
        for search, moved, shrink in zip(before, after, factors, strict=False):
            shrinkings = jnp.log(moved.step_size / search.search.trial) / jnp.log(shrink)
            trials += 1 + jnp.round(jax.lax.stop_gradient(shrinkings)).astype(jnp.int32)
        return 1 + trials


def has_line_search(opt_state: optax.OptState) -> bool:
    return bool(find_states(opt_state, (SearchState, *OPTAX_SEARCHES)))


def has_optax_search(state: Tree) -> bool:
    """Whether a solver has one of optax's line searches, through which only forward-mode derivatives go."""
    return bool(find_states(state, OPTAX_SEARCHES))


def _backtracking_states(opt_state: optax.OptState) -> list[Any]:
    return [state for state in find_states(opt_state, MomentumState) if state.search is not None]


def _shrink_factors(optimizer: optax.GradientTransformation, params: Tree) -> list[Scalar]:
    """The `shrink` of each backtracking search in an optimizer, however optax has wrapped it."""
    rates = [getattr(rule, "learning_rate", None) for rule in rules_in(optimizer, params)]
    return [rate.shrink for rate in rates if isinstance(rate, Backtracking)]


def _penalised(objective: Objective, prox: ProxFn | None, batch: Batch, params: Tree) -> jax.Array:
    value = objective.smooth(params, batch)
    return value if prox is None else value + penalty(prox, params)


def _add_penalty(prox: ProxFn | None, params: Tree, value: jax.Array, grad: Tree) -> tuple[jax.Array, Tree]:
    if prox is None:
        return value, grad
    h, subgradient = jax.value_and_grad(penalty, 1)(prox, params)
    return value + h, jax.tree.map(lambda g, s: g + jnp.conj(s), grad, subgradient)


def _prox_and_change(prox: ProxFn, z: Tree, eta: jax.Array, nudge: Tree) -> tuple[Tree, Tree]:
    """prox(z, eta), and how it moves when z moves by a `nudge` that rounding would lose.

    A user's prox may have no derivative, so there it is a difference.
    """
    if isinstance(prox, Prox):
        return jax.jvp(lambda z: prox(z, eta), (z,), (nudge,))
    far = precision(z) ** -0.5  # so many nudges show above rounding, and still cross few of the prox's kinks
    here = prox(z, eta)
    there = prox(jax.tree.map(lambda z, nudge: z + far * nudge, z, nudge), eta)
    return here, jax.tree.map(lambda here, there: (there - here) / far, here, there)


def mapping_norm(prox: ProxFn, x: Tree, grad: Tree, eta: Scalar, scale: Tree = None) -> jax.Array:
    """The norm of the gradient mapping (x - prox(x - eta grad, eta)) / eta, which is 0 exactly at a minimiser.

    A step that is lost in rounding must not pass for convergence. So the rounding error of x - eta grad is put back
    through the prox; and where the prox's own move could be lost, a longer step must agree. If x is the user's
    variables over a `scale`, the mapping is put back in the units of their gradient.
    """

    def at(eta: jax.Array) -> jax.Array:
        z = jax.tree.map(lambda x, g: (x - eta * g).astype(x.dtype), x, grad)
        lost = jax.tree.map(lambda x, z, g: ((x - z) - eta * g).astype(x.dtype), x, z, grad)
        p, dp = _prox_and_change(prox, z, eta, lost)
        mapping = jax.tree.map(lambda x, p, dp: ((x - p) - dp) / eta, x, p, dp)
        return norm(mapping if scale is None else optax.tree.div(mapping, scale))

    eta = jnp.where(eta > 0, eta, 1)
    size = at(eta)
    visible = jnp.asarray(VISIBLE_ULPS * precision(x) * largest(x), eta.dtype)
    return jax.lax.cond(eta < visible, lambda: jnp.maximum(size, at(visible)), lambda: size)
