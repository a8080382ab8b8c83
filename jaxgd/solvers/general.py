"""What the solvers of any objective share: they know only its values and derivatives, so they test its curvature."""

import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, largest, like, precision, static
from jaxgd.prox import ProxFn
from jaxgd.solvers import verdict
from jaxgd.solvers.base import Check, Finding, Report, StoppingState
from jaxgd.solvers.control import rarely
from jaxgd.solvers.convergence import ConvergingSolver, Trend, gradient_shrink
from jaxgd.solvers.diagnosis import Cause, find_cause
from jaxgd.solvers.digits import too_few_digits
from jaxgd.solvers.flattened import name_of_entry
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.verdict.base import Known, Obstacle, Past, Verdict

STILL_SHRINKS = 0.9  # a predicted decrease has shrunk if it is below this share of the last
MIN_PRODUCTS = 1000  # that a Newton system may take, on top of four for each step so far


class GeneralSolver(ConvergingSolver):
    objective: Objective
    prox: ProxFn | None
    certifies: bool = static()  # whether this is a Problem with its own prox, so that its gap applies

    @property
    def certified(self) -> Scalar:
        return self.objective.certified if self.certifies else False

    def objective_at(self, state: Tree) -> Objective:
        """The objective with the model's state that `state` carries."""
        return self.objective

    def is_minimum(self, state: Tree, memory: StoppingState, now: Report) -> Scalar:
        past = _past(memory._replace(largest_x=jnp.maximum(largest(now.params), 1)))
        return verdict.examine(self.objective_at(state), self.prox, now.params, past, MIN_PRODUCTS).at_minimum

    def ends_at_minimum(
        self, state: Tree, memory: StoppingState, check: Check, trend: Trend
    ) -> tuple[StoppingState, Finding]:
        """The gradient's size only chooses the moment to examine the curvature.

        A minimum to within rounding is accepted once further steps cannot make it more accurate.
        """
        now = check.now
        eps = precision(now.params)
        shrink = gradient_shrink(eps)
        is_small = now.grad_norm <= shrink * jnp.minimum(memory.grad_norm0, 1)
        has_slowed = ~trend.closer & (~trend.moved | (now.grad_norm <= shrink * memory.grad_norm0))
        is_ending = trend.stalled | check.is_last
        new, found = self.examine_curvature(state, memory, check, trend, is_small | has_slowed | is_ending)

        has_vanished = jnp.abs(now.value) <= eps**2 * jnp.abs(memory.value0)
        is_accurate = is_small & (has_vanished | (found.gain <= (shrink * found.size) ** 2))
        is_no_closer = found.gain >= STILL_SHRINKS * memory.gain
        return new, Finding(found.at_minimum & (is_ending | is_accurate | is_no_closer), trend.stalled)

    def examine_curvature(
        self,
        state: Tree,
        memory: StoppingState,
        check: Check,
        trend: Trend,
        looks_done: Scalar,
        known: Known | None = None,
    ) -> tuple[StoppingState, Verdict]:
        """The verdict on a run that `looks_done`. It is costly, so verdicts grow rarer as the run goes on."""
        now = check.now
        memory = memory._replace(largest_x=jnp.maximum(memory.largest_x, largest(now.params)))
        is_time = trend.stalled | check.is_last | (check.step >= memory.examine_at)
        is_due = check.is_decisive & ~jnp.asarray(self.certified) & looks_done & is_time
        max_products = MIN_PRODUCTS + 4 * jnp.minimum(check.step, self.traits.budget)

        def examined(skipped: Verdict) -> Verdict:
            objective = self.objective_at(state)
            found = verdict.examine(objective, self.prox, now.params, _past(memory), max_products, known)
            return like(found._replace(lower=known and found.lower), skipped)

        zero = jnp.zeros_like(now.value)
        as_before = memory.obstacle, memory.culprit, known and known.point
        found = rarely(is_due, examined, Verdict(jnp.array(False), zero + jnp.inf, zero, jnp.int32(0), *as_before))
        memory = memory._replace(
            examine_at=jnp.where(is_due, check.step + check.step // 4, memory.examine_at),
            gain=jnp.where(is_due, found.gain, memory.gain),
            evaluations=memory.evaluations + found.evaluations.astype(now.value.dtype),
            obstacle=found.obstacle,
            culprit=found.culprit,
        )
        return memory, found

    def diagnose(self, state: Tree, memory: StoppingState, now: Report, gradient_vanished: bool) -> str | None:
        culprit = f"params{name_of_entry(now.params, int(memory.culprit))}"
        if memory.obstacle == Obstacle.PLATEAU:
            return (
                f"{culprit} has no effect there, so this may be a plateau and no minimum. "
                "Start it at a value that suits the data, or bound it"
            )
        cause = find_cause(self.objective_at(state), self.prox, now.params)
        if cause is Cause.NO_MINIMISER:
            return "the objective seems to have no minimiser, as it falls on while x grows. Add a penalty or bounds"
        if cause is Cause.KINK and not gradient_vanished:
            return (
                "the objective has a kink there, as of abs or max, where its gradient never vanishes. Move the kink "
                "into a prox, smooth it, or run fixed steps of averaged(gd(schedules.inverse_sqrt(c)))"
            )
        if memory.obstacle == Obstacle.COLLINEAR:
            return too_few_digits(f"the effect of {culprit} is nearly collinear with that of others", now.value.dtype)
        return None


def _past(memory: StoppingState) -> Past:
    return Past(jnp.maximum(memory.value0, memory.feasible_value0), memory.largest_x)
