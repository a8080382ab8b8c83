"""Any optax optimizer as a solver, and the choice of one where the user named none."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd import schedules
from jaxgd._tree import Scalar, Tree, largest, norm, precision, static
from jaxgd.optimizers import averaged, backtracking, eval_params, gd, nag
from jaxgd.optimizers.points import find_states, prox_step
from jaxgd.optimizers.rule import rule_of
from jaxgd.prox import Prox, ProxFn, penalty
from jaxgd.solvers.base import Report, Solver
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.structured import structured_solver

Key = jax.Array | None


class AdapterState(NamedTuple):
    params: Tree  # where the next gradient is taken
    opt_state: optax.OptState


class Adapter(Solver):
    objective: Objective
    optimizer: optax.GradientTransformation
    prox: ProxFn | None
    certifies: bool = static()  # whether this is a Problem with its own prox, so that its gap applies
    searches: bool = static()  # whether a step costs several evaluations, so that reports can come more often

    @property
    def check_every(self) -> int:
        return 8 if self.searches else 16

    @property
    def certified(self) -> Scalar:
        problem = self.objective.problem
        return problem.certified if problem is not None and self.certifies else False

    def init(self, x0: Tree) -> AdapterState:
        state = AdapterState(x0, self.optimizer.init(x0))
        if self.prox is None and any(s.x is not None for s in find_states(state.opt_state, "x")):
            raise ValueError("optimizer holds a prox inside a chain or wrapper: pass the same one as prox= too")
        if self._differentiates_penalty(state) and (not isinstance(self.prox, Prox) or self.prox.is_constraint):
            raise ValueError(
                "optimizer cannot apply a prox, and a constraint or a custom prox has no penalty to differentiate: "
                "use gd, heavy_ball or nag, or leave optimizer out"
            )
        return state

    def _differentiates_penalty(self, state: AdapterState) -> bool:
        return self.prox is not None and prox_step(state.opt_state) is None

    def _add_penalty(self, params: Tree, value: jax.Array, grad: Tree) -> tuple[jax.Array, Tree]:
        h, subgradient = jax.value_and_grad(penalty, 1)(self.prox, params)
        return value + h, jax.tree.map(lambda g, s: g + jnp.conj(s), grad, subgradient)

    def step(self, state: AdapterState, batch: Tree, key: Key) -> AdapterState:
        params, hidden = state.params, self.prox if self._differentiates_penalty(state) else None
        value, grad = self.objective.value_and_grad(params, batch, key)  # XLA drops the value if no rule reads it
        if hidden is not None:
            value, grad = self._add_penalty(params, value, grad)
        ranked = {}  # optax's line searches refuse a keyword that they do not know
        if find_states(state.opt_state, "best"):
            ranked["objective_fn"] = lambda x: self.objective.whole(x) + penalty(self.prox, x)
        updates, opt_state = optax.with_extra_args_support(self.optimizer).update(
            grad,
            state.opt_state,
            params,
            value=value,
            grad=grad,
            value_fn=lambda x: self.objective.smooth(x, batch, key) + penalty(hidden, x),
            **ranked,
        )
        return AdapterState(optax.apply_updates(params, updates), opt_state)

    def report(self, state: AdapterState, batch: Tree, key: Key) -> Report:
        x = eval_params(state.opt_state, state.params)
        value, grad, gap = self.objective.evaluate(x, batch, key)
        if self._differentiates_penalty(state):
            value, grad = self._add_penalty(x, value, grad)
        elif self.prox is not None:
            value, grad = (
                value + penalty(self.prox, x),
                gradient_mapping(self.prox, x, grad, prox_step(state.opt_state)),
            )
        return Report(x, value, norm(grad), gap if self.certifies else jnp.full_like(value, jnp.inf))


def gradient_mapping(prox: ProxFn, x: Tree, grad: Tree, eta: Scalar) -> Tree:
    """(x - prox(x - eta grad, eta)) / eta, which is 0 exactly at a minimiser.

    A step that is lost in rounding must not pass for convergence. So the rounding error of x - eta grad is put back
    through the prox's derivative, and eta is kept above the size where the result would be all rounding.
    """
    eta = jnp.maximum(jnp.where(eta > 0, eta, 1), 256 * precision(x) * largest(x))
    z = jax.tree.map(lambda x, g: (x - eta * g).astype(x.dtype), x, grad)
    lost = jax.tree.map(lambda x, z, g: ((x - z) - eta * g).astype(x.dtype), x, z, grad)
    p, dp = jax.jvp(lambda z: prox(z, eta), (z,), (lost,))
    return jax.tree.map(lambda x, p, dp: ((x - p) - dp) / eta, x, p, dp)


def prox_of(objective: Objective, optimizer: optax.GradientTransformation | None, prox: ProxFn | None) -> list[ProxFn]:
    """The proxes that the problem, the argument and the rule bring. They must all be the same one."""
    rule = optimizer and rule_of(optimizer)
    found: Any = (objective.problem and objective.problem.prox, prox, rule and rule.own_prox())
    return [p for p in found if p is not None]


def make_solver(
    objective: Objective, optimizer: optax.GradientTransformation | None, prox: ProxFn | None, random: bool
) -> Solver:
    """The solver for a run. `random` says that the gradients are noisy."""
    prox = next(iter(prox_of(objective, optimizer, prox)), None)
    problem = objective.problem
    certifies = problem is not None and (prox is None or problem.prox is not None)
    searches = optimizer is None
    if optimizer is None and random:
        # The step only shrinks, until it suits every batch; averaging then removes the noise that is left.
        optimizer = averaged(gd(backtracking(1024.0, grow=1.0)), schedules.polynomial_weights())
    elif optimizer is None:
        if problem is not None and certifies and (solver := structured_solver(problem)) is not None:
            return solver
        optimizer = nag(backtracking(), restart=True)
    if prox is not None and (rule := rule_of(optimizer)) is not None:
        optimizer = rule.with_prox(prox).transformation()
    return Adapter(objective, optimizer, prox, certifies, searches and not random)
