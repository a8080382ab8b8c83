"""Objectives that know their constants and can certify a solution."""

from jaxgd.problems.base import Problem
from jaxgd.problems.linear import hinge, least_squares, logistic
from jaxgd.problems.quadratic import quadratic

__all__ = ["Problem", "hinge", "least_squares", "logistic", "quadratic"]
