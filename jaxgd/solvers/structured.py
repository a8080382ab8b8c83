"""Which problems have a method of their own."""

from jaxgd.problems import Problem
from jaxgd.solvers.base import Solver


def structured_solver(problem: Problem) -> Solver | None:
    """The default method for `problem` on all its data, or None where it has no structure to use."""
    return None
