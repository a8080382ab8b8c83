"""The stochastic variance-reduced gradient method. `theory/variance.py` proves its rate.

    g_t     = grad f_B(x_t) - grad f_B(w) + grad f(w)       on the step's batch B
    x_{t+1} = prox(x_t - eta_t g_t, eta_t)

The anchor w starts at x_0. Before each step t = m, 2m, ... it moves to the mean of x_{t-m+1} .. x_t.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._tree import Scalar, Tree, like, norm, real_dtype, static
from jaxgd.optimizers.rule import at
from jaxgd.optimizers.svrg import Svrg
from jaxgd.prox import ProxFn, penalty
from jaxgd.solvers.base import Batch, Info, Report, Traits
from jaxgd.solvers.control import rarely
from jaxgd.solvers.general import GeneralSolver
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.optax import mapping_norm

PASSES_PER_CHECK = 4  # each takes three gradients of every row, so a report adds under a tenth
BUDGET_PASSES = 1000  # of a run to `tol` that names no `steps`
MOST_STEPS = 2**31 - 2  # that the drivers can count


class Anchor(NamedTuple):
    params: Tree  # w
    grad: Tree  # grad f(w), on all the rows
    step: jax.Array  # at which it was set


class SvrgState(NamedTuple):
    params: Tree  # x_t
    anchor: Anchor
    drift: Tree  # the sum of x - w since w was set. A sum of x itself would round away the last digits of the mean
    step_size: jax.Array  # the latest eta


class SvrgSolver(GeneralSolver):
    rule: Svrg
    refreshes: bool = static(default=True)  # False for a block of steps in which the anchor stays

    @property
    def steps_per_pass(self) -> int:
        rows = self.objective.rows
        assert rows is not None
        return -(-rows // (self.objective.batch_size or rows))

    @property
    def period(self) -> int:
        return self.rule.period or self.steps_per_pass

    @property
    def traits(self) -> Traits:
        budget = min(max(Traits().budget, BUDGET_PASSES * self.steps_per_pass), MOST_STEPS)
        return Traits(PASSES_PER_CHECK, budget, adapts=False)

    def init(self, x0: Tree, model_state: Tree) -> SvrgState:
        """The anchor's gradient is left to the first step."""
        start = jnp.zeros((), jnp.int32)
        anchor = Anchor(x0, optax.tree.zeros_like(x0), start)
        return SvrgState(x0, anchor, optax.tree.zeros_like(x0), at(self.rule.learning_rate, start, real_dtype(x0)))

    def resume(self, state: SvrgState) -> SvrgState:
        return state._replace(anchor=self._anchor_at(state.anchor.params, state.anchor.step))

    def for_block(self, start: Scalar, count: int) -> tuple[SvrgSolver, Scalar]:
        return self.replace(refreshes=False), -start % self.period >= count

    def step(self, state: SvrgState, batch: Batch) -> tuple[SvrgState, Info]:
        is_due = jnp.asarray(batch.step % self.period == 0)

        def refresh(old: tuple[Anchor, Tree]) -> tuple[Anchor, Tree]:
            anchor, drift = old
            count = jnp.maximum(batch.step - anchor.step, 1)
            mean = jax.tree.map(lambda w, drift: w + drift / count, anchor.params, drift)
            return self._anchor_at(mean, batch.step), optax.tree.zeros_like(drift)

        _, anchor, drift, _ = state
        if self.refreshes:
            anchor, drift = rarely(is_due, refresh, (anchor, drift))
        outputs, grad = self.objective.step_on(state.params, batch)
        _, grad_at_anchor = self.objective.value_and_grad(anchor.params, batch)
        g = jax.tree.map(lambda now, then, exact: (now - then) + exact, grad, grad_at_anchor, anchor.grad)

        eta = at(self.rule.learning_rate, batch.step, state.step_size.dtype)
        x = like(jax.tree.map(lambda x, g: x - eta * g, state.params, g), state.params)
        if self.prox is not None:
            x = self.prox(x, eta)
        drift = jax.tree.map(lambda drift, x, w: drift + (x - w), drift, x, anchor.params)
        loss = outputs.value + penalty(self.prox, state.params)
        return SvrgState(x, anchor, drift, eta), Info(2 + is_due, loss, outputs.metrics, grad)

    def report(self, state: SvrgState) -> Report:
        x = state.params
        value, grad, gap = self.objective.evaluate(x)
        if not self.certifies:
            gap = jnp.full_like(value, jnp.inf)
        if self.prox is None:
            return Report(x, value, norm(grad), gap)
        return Report(x, value + penalty(self.prox, x), mapping_norm(self.prox, x, grad, state.step_size), gap)

    def _anchor_at(self, w: Tree, step: Scalar) -> Anchor:
        _, grad = self.objective.value_and_grad(w, self.objective.training)
        return Anchor(w, like(grad, w), jnp.asarray(step, jnp.int32))


def svrg_solver(objective: Objective, rule: Svrg, prox: ProxFn | None, certifies: bool) -> SvrgSolver:
    """SVRG for this objective, if it is a fixed mean over rows."""
    if objective.rows is None:
        raise ValueError(
            "svrg needs all the rows, to take their gradient at its anchor: give arrays as data, or a Problem that has "
            "rows, and a batch_size. With an iterator or a sampling function use sgd, and with no data gd"
        )
    if objective.takes_key or objective.has_model_state:
        raise ValueError(
            "svrg needs an objective that stays the same from step to step, so it may take no key and no model_state: "
            "the gradient at its anchor would be that of another function. Use sgd"
        )
    return SvrgSolver(objective, prox, certifies, rule)
