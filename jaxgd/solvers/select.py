"""Which solver runs a job."""

import jax
import optax
from jax.tree_util import Partial

from jaxgd.optimizers import averaged, backtracking, gd
from jaxgd.optimizers.rule import as_transformation, rule_of
from jaxgd.optimizers.svrg import Svrg
from jaxgd.prox import ProxFn
from jaxgd.solvers.base import Solver
from jaxgd.solvers.default import DefaultSolver
from jaxgd.solvers.fista import FistaSolver
from jaxgd.solvers.flattened import is_separable
from jaxgd.solvers.linear import structured_solver
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.optax import OptaxSolver
from jaxgd.solvers.svrg import svrg_solver


def _step_count(t: jax.Array) -> jax.Array:
    return t


def make_solver(
    objective: Objective,
    optimizer: optax.GradientTransformation | None,
    prox: ProxFn | None,
    random: bool,
    searches: bool,
) -> Solver:
    """The solver for a run whose prox has been settled.

    `random` says that the gradients are noisy, and `searches` that the optimizer has a line search.
    """
    certifies = objective.is_problem_with(prox)
    if optimizer is None and random:
        # The step only shrinks, until it suits every batch. Averaging, in which x0 has no weight, removes the noise.
        optimizer = averaged(gd(backtracking(1024.0, grow=1.0)), weights=Partial(_step_count))
    elif optimizer is None and objective.has_model_state:  # no curvature is worth keeping while the objective moves
        optimizer = gd(backtracking())
    elif optimizer is None:
        if objective.problem is not None and certifies and (solver := structured_solver(objective.problem)):
            return solver
        if is_separable(prox, objective.view.dtypes):
            return DefaultSolver(objective, prox, certifies)
        return FistaSolver(objective, prox, certifies)
    rule = rule_of(optimizer := as_transformation(optimizer))
    if isinstance(rule, Svrg):
        return svrg_solver(objective, rule, prox, certifies)
    if prox is not None and rule is not None:
        optimizer = rule.with_prox(prox).transformation()
    return OptaxSolver(objective, prox, certifies, optimizer, searches or (rule is not None and rule.searches), random)
