"""A theorem that runs: a tuned optimizer, and what it promises."""

import bisect
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from jaxgd import _checks
from jaxgd._internals import is_tracer
from jaxgd.theory import _constants


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Guarantee:
    """A tuned optimizer, and the theorem that says how fast it converges.

    If the `assumptions` hold, t steps of `optimizer` leave f(eval_params) - f* <= `bound(t)`.
    Constants and bounds live on the host, in float64. The optimizer goes anywhere that a jaxgd rule does.

    >>> import jaxgd
    >>> guarantee = jaxgd.theory.gd(L=10, R=2)
    >>> print(f"{guarantee.bound(7):.3f}", guarantee.steps_for(0.01))
    1.333 1000
    """

    optimizer: optax.GradientTransformationExtraArgs
    assumptions: str
    statement: str  # the method and its bound, in words
    _formula: Callable[[np.ndarray], np.ndarray]

    def bound(self, t: Any) -> Any:
        """The bound after t steps, for a count or an array of them; inf where the theorem says nothing.

        That includes the step -1 of a history's rows that a run did not reach.
        """
        if is_tracer(t):
            raise TypeError("t must be known outside jit and vmap; bound takes an array of step counts")
        _checks.require("t", np.asarray(t), lambda t: t == np.floor(t), "a whole number of steps")
        t = np.asarray(t, float)
        with np.errstate(divide="ignore", invalid="ignore", under="ignore"):
            values = self._formula(np.maximum(t, 0))
        values = np.where((t < 0) | np.isnan(values), np.inf, values)
        return values if values.ndim else float(values)

    def steps_for(self, eps: float) -> int:
        """The least t with `bound(t) <= eps`."""
        eps = _constants.positive("eps", eps)
        t = 0
        while self.bound(t) > eps:  # every theorem here speaks at 2^k - 1, and once under eps its bound stays so
            if t > 2**52:
                raise ValueError(
                    f"eps = {eps:g} is out of reach: the bound is still {self.bound(t):.3g} after {t:.0e} steps. "
                    "A step tuned for a fixed horizon has a floor; ask for more steps."
                )
            t = 2 * t + 1
        return bisect.bisect_left(range(t), True, lo=t // 2, key=lambda s: self.bound(s) <= eps)

    def __repr__(self) -> str:
        return f"Guarantee: {self.statement}\nAssumes: {self.assumptions}"
