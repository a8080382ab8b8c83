"""What `minimize` returns and raises."""

import os
from typing import Any

import jax
import numpy as np

from jaxgd import plot
from jaxgd._internals import is_tracer
from jaxgd._tree import Node, Scalar, Tree, static
from jaxgd.drivers.rows import CURVE_ROWS, Row
from jaxgd.drivers.stopping import Status
from jaxgd.optimizers.wrappers import has_huge_weights
from jaxgd.storage.folder import save_result

BAD_START = (
    "the objective or its gradient is not finite at x0. The usual causes are a norm or a square root at 0, "
    "a log of 0, or NaN in the data"
)


class Result(Node):
    """One run. It is a pytree, and under `vmap` each field gains leading axes.

    With `patience`, the fields from `params` to `gap`, `model_state` and `score` are those of the best row.

    A run on batches that has a `score` makes no pass over its training rows. Its `value` and its metrics are means over
    the batches since the row before, and `grad_norm` is the last batch's. `report_on=data` brings the passes back.

    Attributes:
        params: the point to ship (`eval_params`). After divergence, that of the last finite state.
        value: the whole objective at `params`, penalty included; inf after divergence.
        grad_norm: the norm of the gradient there; with a prox, of the gradient mapping. It is inf where a run
            that diverged had not measured it.
        gap: a proven upper bound on `value` - minimum; inf where there is no certificate.
        steps: the updates that led to `state`.
        status: a `Status`; under a trace, its number.
        history: arrays "step", "value" and "grad_norm", with "score", the metrics and the columns of `record`.
        state: the solver's state, from which `minimize(objective, result, ...)` goes on.
        model_state: the model's state that goes with `params`.
        score: `score(params)`; without a `score`, the value.
        evaluations: the passes over the objective that the method and its stopping test took. A value, a value with
            its gradient, and a Hessian-vector product count one each. Reports that only fill the history do not.
        batch_values: the mean objective on the training batches from each of `batch_steps` to the next, for a run on
            minibatches with the default history; else None. It is NaN beyond a lane's end.
        batch_steps: those steps.
    """

    params: Tree
    value: Scalar
    grad_norm: Scalar
    gap: Scalar
    steps: Scalar
    status: Scalar
    history: Row
    state: Tree
    model_state: Tree = None
    score: Scalar = None
    evaluations: Scalar = None
    batch_values: Any = None
    batch_steps: tuple[int, ...] = static(default=())
    _has_batch_means: bool = static(default=False)  # whether its history has those, and no reports
    _log: Any = None  # the means so far, from which a run goes on as if this one had not ended

    def __repr__(self) -> str:
        if is_tracer(self.value) or np.shape(self.value) or not hasattr(self.value, "dtype"):
            return f"Result(status={self.status}, steps={self.steps}, value={self.value})"
        fields = [f"value={float(self.value):.7g}", f"grad_norm={float(self.grad_norm):.3g}"]
        if np.isfinite(self.gap):
            fields.append(f"gap={float(self.gap):.3g}")
        if "score" in self.history:
            fields.append(f"score={float(self.score):.6g}")
        return f"Result({Status(int(self.status)).name} after {int(self.steps)} steps, {', '.join(fields)})"

    def plot(self, name: str = "value", ax: Any = None) -> Any:
        """Draw a column of the history against the step, and return the matplotlib axes.

        Where a run on minibatches has few rows of history, its `batch_values` fill in the curve.
        """
        if name == "value" and self._needs_batch_values() and not np.ndim(self.value):
            return plot.batches(self.history, self.batch_steps, self.batch_values, ax=ax)
        return plot.history(self.history, name, ax=ax)

    def _needs_batch_values(self) -> bool:
        return bool(self.batch_steps) and np.shape(self.history["step"])[-1] < CURVE_ROWS

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this to a folder, for `jaxgd.load`. It replaces an earlier `save` there, and nothing else."""
        save_result(path, self.stored(), int(np.max(self.steps)))

    def stored(self) -> dict[str, Tree]:
        """The fields that a folder holds."""
        if any(map(is_tracer, jax.tree.leaves(self))):
            raise ValueError("a Result can be saved only outside jit, vmap and grad")
        return vars(self) | {"status": np.asarray(self.status, np.int32)}


class DivergedError(RuntimeError):
    """A run turned non-finite, or ended far above its start. `result` holds its last finite state."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


class BadStartError(DivergedError, ValueError):
    """The objective or its gradient is not finite at x0."""


class ConvergenceWarning(UserWarning):
    """A run ended before it converged."""


def divergence(result: Result, bad_step: int | None, was_stored: bool) -> DivergedError:
    """The error for a run that diverged. `bad_step` is the first whose loss was not finite, where that is known."""
    values = result.history["value"]
    if not np.isfinite(values).any():
        return BadStartError(BAD_START, result)
    when = f"soon after step {result.steps}" if bad_step is None else f"at step {bad_step}"
    course = f" Its value had gone from {values[0]:.4g} to {values[-1]:.4g}." if len(values) > 1 else ""
    run = "the run that the checkpoint holds" if was_stored else "the run"
    cure = "Look for NaN in the data, lower the learning_rate, or leave optimizer out"
    if has_huge_weights(result.state):
        cure = "The weights of averaged overflow: for a moving average, pass it decay= in their place"
    return DivergedError(
        f"{run} diverged {when}.{course} {cure}. "
        f"This error's .result, which throw=False returns instead, has the last finite state, of step {result.steps}. "
        "It may be the x0 of a new run",
        result,
    )
