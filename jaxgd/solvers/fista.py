"""The default method under a prox that couples variables."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._tree import Scalar, Tree, like, where
from jaxgd.optimizers import backtracking, nag
from jaxgd.optimizers.momentum import MomentumState
from jaxgd.prox import penalty
from jaxgd.prox.base import scaled
from jaxgd.solvers.base import Batch, Check, Info, Report, Traits
from jaxgd.solvers.control import rarely
from jaxgd.solvers.curvature import equilibrate
from jaxgd.solvers.flattened import Flattened, on_mesh_of, ravel
from jaxgd.solvers.general import GeneralSolver
from jaxgd.solvers.optax import mapping_norm
from jaxgd.solvers.vectors import finite, norm, power_of_two, ratio

RESCALE_EVERY = 32  # steps, or a quarter of the run so far. Measuring the scale takes about as long as four steps.
# Of one variable's scale against the others', at a time. On a bound its curvature may be huge, and hold it there.
MOST_SHRINK = 16


class FistaState(NamedTuple):
    params: Tree
    ahead: Tree  # where the next gradient is taken, in the scaled variables
    momentum: MomentumState
    scale: Tree  # of each variable: a power of two, so that scaling loses no digits
    prox: Any  # of the scaled variables; None for a prox that takes one step for them all
    count: jax.Array  # type: ignore[assignment]  # of the steps
    rescale_at: jax.Array


class FistaSolver(GeneralSolver):
    """Restarted FISTA with backtracking, on the variables u = x / scale, in which the Hessian's rows are balanced."""

    cure = "bring the variables to one scale, if the prox is nuclear or your own"

    @property
    def traits(self) -> Traits:
        return Traits(check_every=16 if self.certifies else 8)  # a gap doubles the cost of a report

    def _rule(self, scaled_prox: Any) -> optax.GradientTransformationExtraArgs:
        return nag(backtracking(), restart=True, prox=scaled_prox or self.prox)

    def init(self, x0: Tree, model_state: Tree) -> FistaState:
        """The first trial is about as long as x, or of length 1."""
        with on_mesh_of(x0):
            length = norm(ravel(x0))
            slope = norm(ravel(self.objective.value_and_grad(x0)[1]))
            trial = power_of_two(finite(ratio(jnp.where(length > 0, length, 1), slope)))
            return self._at_rest(x0, optax.tree.ones_like(x0), trial)

    def _at_rest(self, x: Tree, scale: Tree, trial: Scalar) -> FistaState:
        prox = scaled(self.prox, scale)
        u = optax.tree.div(x, scale)
        momentum: Any = self._rule(prox).init(u)
        momentum = momentum._replace(search=like(momentum.search._replace(trial=trial), momentum.search))
        return FistaState(x, u, momentum, scale, prox, jnp.int32(0), jnp.int32(0))

    def resume(self, state: FistaState) -> FistaState:
        return state._replace(prox=scaled(self.prox, state.scale))

    def step(self, state: FistaState, batch: Batch) -> tuple[FistaState, Info]:
        evaluations = jnp.int32(0)
        if state.prox is not None:
            state, evaluations = rarely(state.count >= state.rescale_at, self._rescaled, (state, evaluations))

        def value_fn(u: Tree) -> jax.Array:
            return self.objective.whole(optax.tree.mul(state.scale, u))

        value, grad = self.objective.value_and_grad(optax.tree.mul(state.scale, state.ahead))
        grad = optax.tree.mul(state.scale, grad)
        momentum: Any
        updates, momentum = self._rule(state.prox).update(
            grad, state.momentum, state.ahead, value=value, value_fn=value_fn
        )
        new = state._replace(
            params=optax.tree.mul(state.scale, momentum.x),
            ahead=optax.apply_updates(state.ahead, updates),
            momentum=momentum,
            count=state.count + 1,
        )
        assert state.momentum.search is not None
        halvings = jnp.log2(jax.lax.stop_gradient(state.momentum.search.trial / momentum.step_size))
        return new, Info(evaluations + 2 + jnp.round(halvings).astype(jnp.int32))

    def _rescaled(self, carry: tuple[FistaState, jax.Array]) -> tuple[FistaState, jax.Array]:
        """Measure the scale, and start afresh in it if it has changed."""
        state, _ = carry
        smooth = Flattened(self.objective, None, state.params)
        point = smooth.point(jax.lax.stop_gradient(ravel(state.params)))
        scale, changed, products = jax.lax.stop_gradient(
            equilibrate(smooth, point, ravel(state.scale), jnp.abs(point.value))
        )
        growth = scale / ravel(state.scale)
        held_back = ravel(state.scale) * jnp.maximum(growth, jnp.max(growth) / MOST_SHRINK)
        scale = jax.lax.stop_gradient(jnp.where(state.count == 0, scale, held_back))
        fresh = self._at_rest(state.params, smooth.params(power_of_two(scale)), 1.0)
        new = where(changed, like(fresh, state), state)
        return new._replace(
            count=state.count, rescale_at=state.count + jnp.maximum(state.count // 4, RESCALE_EVERY)
        ), products + 1

    def meets_tol(self, check: Check) -> jax.Array:
        """Until the first update, the gradient mapping rests on an untried step."""
        return super().meets_tol(check) & (check.step > 0)

    def report(self, state: FistaState) -> Report:
        x = state.params
        value, grad, gap = self.objective.evaluate(x)
        if not self.certifies:
            gap = jnp.full_like(value, jnp.inf)
        u = optax.tree.div(x, state.scale)
        prox: Any = state.prox or self.prox
        size = mapping_norm(prox, u, optax.tree.mul(state.scale, grad), state.momentum.step_size, state.scale)
        return Report(x, value + penalty(self.prox, x), size, gap)
