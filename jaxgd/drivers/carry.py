"""What a lane keeps from step to step. A checkpoint stores these by the names of their fields."""

from typing import Any, NamedTuple

from jaxgd._tree import Scalar, Tree
from jaxgd.drivers.losses import Log
from jaxgd.solvers.base import Report


class Snapshot(NamedTuple):
    """A lane as one check found it."""

    step: Scalar  # -1 before the first check
    report: Report
    model_state: Tree
    score: Scalar


class Recent(NamedTuple):
    """Sums over a lane's recent iterates, by whose mean a sweep ranks it."""

    iterates: Scalar
    params: Tree
    model_state: Tree


class Look(NamedTuple):
    """What the looks for a blow-up between a lane's checks have seen."""

    size: Scalar  # of the largest parameter, at the last look
    sound_at: Scalar  # the last step at which a look or a check found no sign of one


class Fallback(NamedTuple):
    """A copy of the solver's state, to which a lane goes back if it diverges."""

    step: Scalar
    state: Tree


class Carry(NamedTuple):
    """Once the lane has ended, nothing in it changes."""

    state: Tree  # the solver's
    status: Scalar
    last: Any  # the `Snapshot` of the last finite check
    stopping: Any  # the fields of a `StoppingState`, in one buffer: each buffer adds to the cost of a call
    evaluations: Scalar
    best: Snapshot | None  # with `patience`, the row with the best score
    log: Log | None
    recent: Recent | None
    fallback: Fallback | None
    look: Look

    @property
    def shown(self) -> Snapshot:
        """What the result reports."""
        return self.last if self.best is None else self.best
