"""The method for a function on all its data, where the user names none."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxgd._tree import Tree, precision, where
from jaxgd.solvers import lbfgs, newton
from jaxgd.solvers.base import Batch, Check, Finding, Info, Report, StoppingState, Traits
from jaxgd.solvers.convergence import Trend
from jaxgd.solvers.flattened import Flattened, on_mesh_of, ravel
from jaxgd.solvers.general import GeneralSolver
from jaxgd.solvers.lbfgs import LbfgsState
from jaxgd.solvers.newton import NewtonState
from jaxgd.solvers.vectors import norm
from jaxgd.solvers.verdict.base import Known

SAME_ULPS = 64  # values this close come from the same objective, compiled in two ways


class DefaultState(NamedTuple):
    params: Tree
    method: NewtonState | LbfgsState


class DefaultSolver(GeneralSolver):
    """Newton's method for few variables and L-BFGS for many, both blind to units. The prox must be separable."""

    @property
    def traits(self) -> Traits:
        return Traits(report_evaluations=0 if self.certified is False else 1)

    def _flattened(self, params: Tree) -> Flattened:
        return Flattened(self.objective, self.prox, params)

    def init(self, x0: Tree, model_state: Tree) -> DefaultState:
        with on_mesh_of(x0):
            flattened = self._flattened(x0)
            point = flattened.point(flattened.feasible(ravel(x0)))
            method = newton if point.x.size <= newton.MOST_VARIABLES else lbfgs
            return DefaultState(flattened.params(point.x), method.init(point, flattened.active_set(point)))

    def resume(self, state: DefaultState) -> DefaultState:
        """What the method has learnt is kept only if it was under way, and the objective is as before."""
        fresh = self.init(state.params, None)
        old = state.method.point
        new = fresh.method.point
        eps = precision(state.params)
        same_value = jnp.abs(new.value - old.value) <= SAME_ULPS * eps * jnp.abs(new.value)
        same_grad = norm(new.grad - old.grad) <= eps**0.5 * norm(new.grad)
        return where(same_value & same_grad & ~state.method.resting, state, fresh)

    def step(self, state: DefaultState, batch: Batch) -> tuple[DefaultState, Info]:
        flattened = self._flattened(state.params)
        method: NewtonState | LbfgsState
        if isinstance(state.method, NewtonState):
            method, evaluations = newton.step(flattened, state.method)
        else:
            method, evaluations = lbfgs.step(flattened, state.method)
        return DefaultState(flattened.params(method.point.x), method), Info(evaluations)

    def report(self, state: DefaultState) -> Report:
        point = state.method.point
        slope = self._flattened(state.params).active_set(point).slope
        gap = jnp.full_like(point.value, jnp.inf)
        if self.certified is not False:
            gap = self.objective.evaluate(state.params)[2]
        return Report(state.params, point.value, norm(slope), gap)

    def trend(self, state: DefaultState, memory: StoppingState, check: Check) -> tuple[StoppingState, Trend]:
        """Both methods count their own idle steps."""
        method = state.method
        patience = newton.GIVE_UP_AFTER if isinstance(method, NewtonState) else lbfgs.GIVE_UP_AFTER + method.count // 4
        return memory, Trend(moved=True, closer=True, stalled=method.progress.idle >= patience)

    def ends_at_minimum(
        self, state: DefaultState, memory: StoppingState, check: Check, trend: Trend
    ) -> tuple[StoppingState, Finding]:
        """The method rests once further steps no longer shrink the decrease that it predicts.

        The verdict may then find a lower point, as off a saddle or a plateau. The method goes on from there.
        """
        method = state.method
        known = Known(method.point, method.scale, method.spectrum if isinstance(method, NewtonState) else None)
        memory, found = self.examine_curvature(state, memory, check, trend, method.resting, known)
        assert found.lower is not None
        goes_on = found.lower.value < method.point.value
        moved = DefaultState(self._flattened(state.params).params(found.lower.x), method.moved_to(found.lower))
        return memory, Finding(
            found.at_minimum & method.resting, trend.stalled & ~goes_on, where(goes_on, moved, state)
        )
