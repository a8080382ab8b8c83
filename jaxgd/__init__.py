"""First-order optimization in JAX."""

from jaxgd import problems, prox, schedules
from jaxgd.optimizers import averaged, backtracking, best_iterate, eval_params, gd, heavy_ball, mirror_descent, nag, sgd


class ConvergenceWarning(UserWarning):
    pass
