"""Objectives that know their constants and can certify a solution."""

from jaxgd.problems.base import Problem

__all__ = ["Problem"]
