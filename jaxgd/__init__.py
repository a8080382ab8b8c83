"""First-order optimization in JAX: optax update rules, compiled runs and sweeps, and certified solutions."""

from jaxgd import plot, problems, prox, schedules, theory
from jaxgd.drivers import Best, Checkpoint, ConvergenceWarning, DivergedError, Result, Status, Sweep, load, minimize
from jaxgd.drivers.sweep.call import sweep
from jaxgd.optimizers import (
    averaged,
    backtracking,
    best_iterate,
    eval_params,
    gd,
    heavy_ball,
    mirror_descent,
    nag,
    sgd,
    svrg,
)
from jaxgd.problems import Problem

__version__ = "0.3.0.dev0"

__all__ = [
    "Best",
    "Checkpoint",
    "ConvergenceWarning",
    "DivergedError",
    "Problem",
    "Result",
    "Status",
    "Sweep",
    "averaged",
    "backtracking",
    "best_iterate",
    "eval_params",
    "gd",
    "heavy_ball",
    "load",
    "minimize",
    "mirror_descent",
    "nag",
    "plot",
    "problems",
    "prox",
    "schedules",
    "sgd",
    "svrg",
    "sweep",
    "theory",
]
