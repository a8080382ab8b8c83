"""The default method under a prox that couples variables."""

import jax
import jax.numpy as jnp

from jaxgd._tree import Tree
from jaxgd.solvers.landscape import on_mesh_of, ravel
from jaxgd.solvers.optax import OptaxSolver, OptaxState
from jaxgd.solvers.vectors import finite, norm, ratio


class FistaSolver(OptaxSolver):
    """Restarted FISTA with backtracking, whose first trial suits the objective's scale."""

    cure = "bring the variables to one scale, which this prox needs"

    def init(self, x0: Tree, model_state: Tree) -> OptaxState:
        """The first trial is about as long as x, or of length 1. It is a power of two, and so has no derivative."""
        state = super().init(x0, model_state)
        with on_mesh_of(x0):
            length = norm(ravel(x0))
            slope = norm(ravel(self.objective.value_and_grad(x0)[1]))
        eta = jax.lax.stop_gradient(finite(ratio(jnp.where(length > 0, length, 1), slope)))
        trial = jnp.ldexp(jnp.ones_like(eta), jnp.frexp(eta)[1])
        search = state.opt_state.search._replace(trial=trial)
        return state._replace(opt_state=state.opt_state._replace(search=search))
