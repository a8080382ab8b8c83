"""The default solver for the hinge: the method of multipliers (Hestenes, 1969; Powell, 1969).

    w+     = argmin mean_i max_{0 <= a <= 1} [a (1 - y_i x_i w) - width (a - alpha_i)^2 / 2] + h(w)
    alpha+ = the a that attain those maxima

The first line is a smooth linear model, which `subspace` minimises roughly. The width shrinks from step to step. The
slopes -y alpha certify, and the state keeps the best point and the best bound.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, norm, where
from jaxgd.problems.linear import certificate
from jaxgd.problems.linear.arithmetic import epsilon
from jaxgd.problems.linear.losses import Loss
from jaxgd.problems.linear.model import LinearModel
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.solvers.base import Batch, Info, Report, StoppingState
from jaxgd.solvers.control import when
from jaxgd.solvers.linear import subspace, verdict
from jaxgd.solvers.linear.base import ModelSolver
from jaxgd.solvers.linear.subspace import Iterate

FIRST_WIDTH = 2.0  # so that at w = 0 every row is on the curved part
NARROWING = 0.3
MAX_INNER_STEPS = 32
INNER_ACCURACY = 0.25  # the inner problem's gap, as a share of what the smoothing costs
GAINS_TO_COME = 2e4  # without a certificate, that gap is taken to be so many times the last step's gain


class SmoothedHinge(Loss):
    """max over 0 <= a <= 1 of a (1 - y z) - width (a - alpha)^2 / 2: the hinge, with its kink rounded off."""

    alpha: jax.Array
    width: jax.Array

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return -y * jnp.clip(self.alpha + (1 - y * z) / self.width, 0, 1)

    def curvature(self, theta: jax.Array, y: jax.Array) -> jax.Array:
        return ((-y * theta > 0) & (-y * theta < 1)) / self.width

    @property
    def trust_radius(self) -> Scalar:
        return 0.1 * self.width


class Best(NamedTuple):
    """The lowest point so far."""

    params: jax.Array
    value: jax.Array
    allowance: jax.Array


class State(NamedTuple):
    iterate: Iterate
    alpha: jax.Array
    width: jax.Array
    best: Best
    floor: jax.Array  # no value is below it
    residual: jax.Array  # the least norm of a subgradient so far

    @property
    def params(self) -> jax.Array:
        return self.best.params


class HingeSolver(ModelSolver):
    """A step is one update of the multipliers alpha."""

    def init(self, x0: Tree, model_state: Tree) -> State:
        y = self.model.y
        return self._start(x0, jnp.zeros_like(y)[None], jnp.array(FIRST_WIDTH, y.dtype))

    def resume(self, state: State) -> State:
        return self._start(state.params, state.alpha, state.width)

    def _start(self, x0: Tree, alpha: jax.Array, width: jax.Array) -> State:
        model = self.model
        params = self.starting_point(x0)
        iterate = subspace.start(_smoothed(model.risk, alpha, width), model.unpack(params))
        return State(iterate, alpha, width, *_measure(model, params, iterate.at))

    def step(self, state: State, batch: Batch) -> tuple[State, Info]:
        model = self.model
        risk = model.risk
        iterate, solved, passes = _minimise_smoothed(risk, state)

        params = model.pack(iterate.at.w)
        w = model.unpack(params)
        at = iterate.at._replace(w=w, z=risk.margins(w))
        now, floor, residual = _measure(model, params, at)
        best = where(now.value <= state.best.value, now, state.best)
        floor = jnp.fmax(floor, state.floor)
        residual = jnp.minimum(residual, state.residual)

        least_width = epsilon(w) ** (1 / 3)  # or the rounding of the margins would show in alpha
        alpha = jnp.where(solved, _alpha(risk, at), state.alpha)
        width = jnp.where(solved, jnp.maximum(NARROWING * state.width, least_width), state.width)
        iterate = subspace.moved(_smoothed(risk, alpha, width), iterate._replace(at=at), iterate.last.times(0))
        return State(iterate, alpha, width, best, floor, residual), Info(passes + 1)

    def report(self, state: State) -> Report:
        params, value, allowance = state.best
        return Report(params, value, state.residual, jnp.maximum(value - state.floor, 0) + allowance)

    def is_minimum(self, state: State, memory: StoppingState, now: Report) -> Scalar:
        """Newton's step on the smoothed problem makes its slopes a dual point, whose value must match the best."""
        risk = self.model.risk
        if risk.penalises_all:
            return False
        smoothed = _smoothed(risk, state.alpha, state.width)
        at = state.iterate.at
        enough = 4 * state.best.allowance

        def judge(_: jax.Array) -> jax.Array:
            step = verdict.newton_step(smoothed, at, verdict.preconditioning(smoothed, at, state.iterate.curvature))
            theta = at.theta + smoothed.loss.hessian_product(at.theta, risk.y, risk.margins(step.p))
            floor = risk.value(at.w, at.z) - certificate.loss_slack(risk, at.z, theta) - step.gain
            return step.solved & (state.best.value - floor <= enough) & (self.problem.unresolved is None)

        promising = jnp.logical_not(risk.certified) & (_slack(risk, at) <= enough)
        return (state.best.value <= enough) | when(promising, judge, jnp.array(False))


def _smoothed(risk: Risk, alpha: jax.Array, width: jax.Array) -> Risk:
    return risk.replace(loss=SmoothedHinge(alpha, width))


def _alpha(risk: Risk, at: Point) -> jax.Array:
    return jnp.clip(-risk.y * at.theta, 0, 1)


def _slack(risk: Risk, at: Point) -> jax.Array:
    """How far the smoothed slopes are from being the hinge's."""
    return certificate.loss_slack(risk, at.z, -risk.y * _alpha(risk, at))


def _minimise_smoothed(risk: Risk, state: State) -> tuple[Iterate, jax.Array, jax.Array]:
    """The iterate after some inner steps, whether they were enough, and their passes over the data."""
    smoothed = _smoothed(risk, state.alpha, state.width)
    last_step = state.iterate.steps + MAX_INNER_STEPS

    def improve(carry: tuple[Iterate, jax.Array, jax.Array]) -> tuple[Iterate, jax.Array, jax.Array]:
        before, _, passes = carry
        it, work = subspace.step(smoothed, before)
        gap = jnp.where(risk.certified, certificate.penalty_slack(risk, it.at)[0], GAINS_TO_COME * work.gain)
        goal = INNER_ACCURACY * _slack(risk, it.at) + epsilon(gap) * state.best.value
        return it, (gap <= goal) | jnp.all(it.at.w == before.at.w), passes + work.passes

    start = (state.iterate, jnp.array(False), jnp.int32(0))
    return jax.lax.while_loop(lambda carry: ~carry[1] & (carry[0].steps < last_step), improve, start)


def _measure(model: LinearModel, params: jax.Array, at: Point) -> tuple[Best, jax.Array, jax.Array]:
    """Of a point with fresh margins: its value, the dual's value, and the norm of a subgradient."""
    risk = model.risk
    value = risk.value(at.w, at.z)
    floor = value - certificate.duality_gap(risk, at, value)
    residual = norm(risk.least_subgradient(at))
    # The slopes are a subgradient only up to their slack, which must vanish too where no gap can be proven.
    residual = jnp.where(risk.certified, residual, jnp.maximum(residual, _slack(risk, at)))
    return Best(params, value, certificate.allowance(risk, at.w, at.z)), floor, residual
