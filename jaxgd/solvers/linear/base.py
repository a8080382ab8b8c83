"""What the solvers of linear models share."""

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree, held_constant
from jaxgd.problems.linear.model import LinearModel
from jaxgd.solvers.base import Report, StoppingState, Traits
from jaxgd.solvers.convergence import ConvergingSolver
from jaxgd.solvers.linear import diagnosis


class ModelSolver(ConvergingSolver):
    """A method for a linear model, whose state holds the `params` to ship. No derivative goes through it."""

    problem: LinearModel

    @property
    def model(self) -> LinearModel:
        return held_constant(self.problem)

    @property
    def traits(self) -> Traits:
        return Traits(budget=5000, report_evaluations=0, unrolls=False)

    @property
    def certified(self) -> Scalar:
        return self.problem.certified

    def diagnose(self, state: Tree, memory: StoppingState, now: Report, gradient_vanished: bool) -> str | None:
        return diagnosis.diagnose(self.problem, now.params)

    def starting_point(self, x0: Tree) -> jax.Array:
        """x0 in the precision of the data."""
        return jax.lax.stop_gradient(jnp.asarray(x0, self.problem.y.dtype))
