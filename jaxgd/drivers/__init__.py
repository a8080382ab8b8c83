"""`minimize` and `sweep`, and the loop that they share."""

from jaxgd.drivers.checkpoint.policy import Checkpoint
from jaxgd.drivers.load import load
from jaxgd.drivers.minimize import minimize
from jaxgd.drivers.result import ConvergenceWarning, DivergedError, Result
from jaxgd.drivers.stopping import Status
from jaxgd.drivers.sweep.result import Best, Sweep

__all__ = ["Best", "Checkpoint", "ConvergenceWarning", "DivergedError", "Result", "Status", "Sweep", "load", "minimize"]
