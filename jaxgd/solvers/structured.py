"""Which problems have a method of their own."""

from jaxgd.problems import Problem
from jaxgd.problems.linear import LinearModel, SupportVectorMachine
from jaxgd.solvers.base import Solver
from jaxgd.solvers.hinge import HingeSolver
from jaxgd.solvers.linear import LinearSolver


def structured_solver(problem: Problem) -> Solver | None:
    """The default method for `problem` on all its data, or None where it has no structure to use."""
    if isinstance(problem, SupportVectorMachine):
        return HingeSolver(problem)
    return LinearSolver(problem) if isinstance(problem, LinearModel) else None
