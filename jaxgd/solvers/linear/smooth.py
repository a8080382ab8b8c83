"""The default solver for a linear model with a smooth loss: the steps of `subspace`, and their certificate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, norm
from jaxgd.problems.linear import certificate
from jaxgd.problems.linear.arithmetic import epsilon
from jaxgd.problems.linear.model import LinearModel
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.solvers.base import Batch, Check, Info, Report, StoppingState
from jaxgd.solvers.control import when
from jaxgd.solvers.convergence import Trend
from jaxgd.solvers.linear import costs, rounding, subspace, verdict
from jaxgd.solvers.linear.base import ModelSolver
from jaxgd.solvers.linear.subspace import MAX_MARGIN_ERROR, Iterate, Work
from jaxgd.solvers.linear.verdict import Verdict

# A step is idle if its gain is within rounding, and neither its gain nor its slack is the least so far.
IDLE_BEFORE_VERDICT = 3
IDLE_BEFORE_REST = 8  # and a quarter of all the steps; further steps would only jitter
MAX_WAIT = 64  # idle steps more, for a low gap
CLOSED = 1e-3  # a gap within this share of the allowance for rounding can shrink no further
SETTLED = 1e-3  # a gain of this share of rounding leaves the parameters with two thirds of their digits or more


class State(NamedTuple):
    params: jax.Array
    iterate: Iterate
    slack: jax.Array  # the penalty's part of the duality gap, which is what jitters; inf without a certificate
    least_slack: jax.Array  # of any step so far
    least_gain: jax.Array  # likewise
    idle_steps: jax.Array  # since the last record
    verdict: jax.Array  # on `params`, where there is no certificate
    next_verdict: jax.Array  # the earliest step for another


class SmoothSolver(ModelSolver):
    """Neither `init` nor `step` forms the gap, so that it is compiled once, in `report`."""

    def init(self, x0: Tree, model_state: Tree) -> State:
        params = self.starting_point(x0)
        iterate = subspace.start(self.model.risk, self.model.unpack(params))
        zero = jnp.int32(0)
        inf = jnp.array(jnp.inf, params.dtype)
        return State(params, iterate, inf, inf, inf, zero, jnp.int32(Verdict.OPEN), zero)

    def resume(self, state: State) -> State:
        return self.init(state.params, None)

    def step(self, state: State, batch: Batch) -> tuple[State, Info]:
        model = self.model
        risk = model.risk
        state, passes = _advance(model, state)
        if not risk.penalises_all:
            is_due = jnp.logical_not(risk.certified) & (state.iterate.steps >= state.next_verdict)
            is_due &= _has_settled(model, state)
            state, passes = when(is_due, lambda carry: _judged(model, *carry), (state, passes))
        return state, Info(passes)

    def report(self, state: State) -> Report:
        """Any slopes will do for the certificate, so the cached ones serve."""
        risk = self.model.risk
        at, allowance = _with_trusted_margins(risk, _shipped(self.model, state), state.iterate.margin_error)
        value = risk.value(at.w, at.z)
        gap = certificate.duality_gap(risk, at, value) + allowance
        if not risk.penalises_all:  # the gradient may be what stops the run, so it must be the true one
            at = when(jnp.logical_not(risk.certified), lambda at: risk.point(at.w, at.z), at)
        return Report(state.params, value, norm(risk.least_subgradient(at)), gap)

    def gap_is_rounding(self, state: State) -> Scalar:
        """Whether the gap is small and mostly allowance."""
        risk = self.model.risk
        if risk.penalises_all is False:
            return False
        at = _shipped(self.model, state)
        allowance = certificate.allowance(risk, at.w, at.z)
        value = _rough_value(risk, at)
        gap = certificate.duality_gap(risk, at, value) + allowance
        return gap <= jnp.fmin(4 * allowance, (value - risk.floor) / 100)

    def trend(self, state: State, memory: StoppingState, check: Check) -> tuple[StoppingState, Trend]:
        """It counts its own idle steps. With a certificate it has also stalled as soon as the gap is all allowance."""
        risk = self.model.risk
        at = _shipped(self.model, state)
        left = jnp.maximum(state.slack, state.least_gain)
        closed = left <= CLOSED * certificate.allowance(risk, at.w, at.z)
        return memory, Trend(moved=True, closer=True, stalled=_is_spent(state) | closed)

    def is_minimum(self, state: State, memory: StoppingState, now: Report) -> Scalar:
        return state.verdict == Verdict.MINIMUM


def _advance(model: LinearModel, state: State) -> tuple[State, jax.Array]:
    """After some steps of the iteration; and their passes over the data."""
    risk = model.risk

    def step(_: Scalar, carry: tuple[Iterate, Work]) -> tuple[Iterate, Work]:
        iterate, work = subspace.step(risk, carry[0])
        return iterate, jax.tree.map(jnp.add, carry[1], work)

    carry = (state.iterate, Work(jnp.zeros_like(state.least_gain), jnp.int32(0)))
    count = costs.steps_per_report(risk)
    iterate, (gain, passes) = step(0, carry) if count == 1 else jax.lax.fori_loop(0, count, step, carry)

    at = subspace.point(risk, iterate)
    slack = jnp.where(risk.certified, certificate.penalty_slack(risk, at)[0], jnp.inf)
    is_record = (gain < state.least_gain) | (slack < state.least_slack)
    is_rounding = gain <= rounding.of_value(risk, at)
    if not risk.penalises_all:  # nothing keeps the terms of a margin from growing and cancelling
        is_rounding |= gain <= rounding.of_parameters(model, at)
    state = state._replace(
        params=model.pack(at.w),
        iterate=iterate,
        slack=slack,
        least_slack=jnp.fmin(slack, state.least_slack),
        least_gain=jnp.minimum(gain, state.least_gain),
        idle_steps=jnp.where(is_record, 0, state.idle_steps + jnp.where(is_rounding, count, 0)),
    )
    return state, passes


def _is_spent(state: State) -> jax.Array:
    """Whether further steps would only jitter, or run off along a ray. It waits a while for the jitter's low end."""
    patience = IDLE_BEFORE_REST + state.iterate.steps // 4
    is_low = state.slack <= 2 * state.least_slack
    jitters = state.idle_steps > jnp.where(is_low, patience, patience + MAX_WAIT)
    return jitters | (state.verdict == Verdict.NO_MINIMISER)


def _has_settled(model: LinearModel, state: State) -> jax.Array:
    """Whether the steps gain so little that a verdict is worth its cost."""
    negligible = verdict.negligible_gain(model, subspace.point(model.risk, state.iterate))
    if model.risk.loss.levels_off:  # towards a value of 0 the gains never shrink in proportion
        negligible += epsilon(negligible)
    return (state.least_gain <= SETTLED * negligible) | (state.idle_steps >= IDLE_BEFORE_VERDICT)


def _judged(model: LinearModel, state: State, passes: jax.Array) -> tuple[State, jax.Array]:
    """With a verdict on its parameters. Verdicts grow rarer as the run goes on, which bounds their share of it."""
    w = model.unpack(state.params)
    at = model.risk.point(w, model.risk.margins(w))
    found, products = verdict.judge(model, at, state.iterate.curvature)
    steps = state.iterate.steps
    return state._replace(verdict=found, next_verdict=steps + steps // 8), passes + products + 1


def _rough_value(risk: Risk, at: Point) -> jax.Array:
    """F by ordinary sums, which compile sooner than exact ones."""
    return risk.means(risk.loss.value(at.z, risk.y))[0] + jnp.sum(risk.penalty_terms(at.w))


def _with_trusted_margins(risk: Risk, at: Point, margin_error: jax.Array) -> tuple[Point, jax.Array]:
    """The point to measure, and the allowance for its rounding.

    Fresh margins cost a pass over the data. Until the gap is small, it is cheaper to allow for the cached ones' error.
    """
    allowance = certificate.allowance(risk, at.w, at.z)
    if costs.pass_is_negligible(risk):
        return at._replace(z=risk.margins(at.w)), allowance
    for_cached = 2 * MAX_MARGIN_ERROR * allowance
    is_near = (certificate.penalty_slack(risk, at)[0] < 2 * for_cached) | jnp.logical_not(risk.certified)
    is_inexact = margin_error > 0
    z = when(is_inexact & is_near, lambda _: risk.margins(at.w), at.z)
    return at._replace(z=z), jnp.where(is_inexact & ~is_near, for_cached, allowance)


def _shipped(model: LinearModel, state: State) -> Point:
    """The iteration's point, moved to the `params` made from it. They differ by the rounding of the intercept."""
    at = subspace.point(model.risk, state.iterate)
    if model.origin is None:
        return at
    w = model.unpack(state.params)
    return at._replace(w=w, z=at.z + (w[:, -1:] - at.w[:, -1:]))
