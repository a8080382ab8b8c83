"""A call of `minimize` or `sweep`, as far as a checkpoint must know it."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers.job import Job
from jaxgd.drivers.options import Options
from jaxgd.drivers.result import Result
from jaxgd.problems import Problem


class Specimen(NamedTuple):
    """One lane, or a few of one family of a sweep, with their starts."""

    lanes: Any
    params: Tree
    model_state: Tree


class Call(NamedTuple):
    objective: Any  # as the user gave it,
    optimizer: Any  # and this too
    options: Options
    seed: Any  # of a sweep, an array of them
    specimens: list[Specimen]
    earlier: Result | None = None  # from which a single run goes on
    # A sweep's own:
    space: Any = None  # its `Space`
    families: list[np.ndarray] | None = None  # the variants of each
    folds: np.ndarray | None = None  # of each row
    rungs: list[int] | None = None
    prunes: bool = False

    @property
    def job(self) -> Job:
        """Of the first lane."""
        return self.specimens[0].lanes.first

    @property
    def data(self) -> Tree:
        """Of an iterator, its first batch."""
        if isinstance(problem := self.objective, Problem):
            return problem.rows, getattr(getattr(problem, "X", None), "values", None)  # sparse rows hold no entries
        return self.options.data if self.options.feeder is None else self.options.feeder.first
