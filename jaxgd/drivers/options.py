"""The keywords that `minimize` and `sweep` share, checked, with their arrays on the device."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxgd import _checks
from jaxgd._tree import Scalar, Tree
from jaxgd.batches import arrays
from jaxgd.batches.streams import Feeder
from jaxgd.drivers import method, rows
from jaxgd.drivers.checkpoint.policy import Checkpoint
from jaxgd.drivers.start import is_function
from jaxgd.problems import Problem


@dataclasses.dataclass
class Options:
    """`minimize` says what each one means."""

    args: Any = ()
    prox: Any = None
    data: Any = None
    batch_size: Any = None
    sampling: str = "uniform"
    steps: Any = None
    tol: Scalar = None
    model_state: Tree = None
    has_aux: bool = False
    score: Callable[..., Any] | None = None
    patience: int | None = None
    callback: Callable[[rows.Row], Any] | None = None
    record: Callable[..., Any] | None = None
    record_every: int | None = None
    report_on: Tree = None
    progress: bool | None = None
    checkpoint: Any = None
    feeder: Feeder | None = dataclasses.field(default=None, init=False)  # reads `data`, where that is an iterator
    # Whether a run on batches has their means in its history, in place of reports. None leaves it to the `score`.
    wants_batch_means: bool | None = dataclasses.field(default=None, init=False)

    @property
    def to_minimum(self) -> bool:
        return self.tol is not None or self.steps is None

    def checked(self, objective: Any, is_scored: bool = False) -> Options:
        """These options with their arrays on the device. `is_scored` says that lanes have a score without `score`."""
        if not callable(objective):
            raise TypeError(f"objective must be a function f(params) or a Problem; got {type(objective).__name__}")
        if not isinstance(self.args, tuple | list):
            raise TypeError(f"args must be a tuple, such as (value,); got {type(self.args).__name__}")
        if isinstance(objective, Problem):
            self._check_for_problem()
        self._check_functions(is_scored)
        if not isinstance(self.checkpoint, Checkpoint | None):
            self.checkpoint = Checkpoint(self.checkpoint)
        self._read_numbers()
        self._read_data()
        return self

    def _check_for_problem(self) -> None:
        if self.args:
            raise ValueError(
                f"args must be empty for a Problem, which holds its own data; got {len(self.args)} of them"
            )
        if self.data is not None:
            raise ValueError("data must be left out for a Problem, which holds its own; batch_size alone draws from it")
        for name in ("model_state", "has_aux", "report_on"):
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise ValueError(f"{name} is for a bare objective: a Problem returns one value, on all its rows")

    def _check_functions(self, is_scored: bool) -> None:
        forms = {
            "prox": "prox(params, step)",
            "record": "record(params) -> dict",
            "score": "score(params) -> number",
            "callback": "callback(row)",
        }
        for name, form in forms.items():
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function {form}; got {getattr(self, name)!r}")
        if self.patience is not None and self.score is None and not is_scored:
            raise ValueError("patience needs a score to watch: pass score=, such as the loss on validation data")
        for name in ("patience", "callback"):
            if getattr(self, name) is not None and self.record_every is None:
                raise ValueError(f"{name} needs record_every, since the default rows depend on the run's length")

    def _read_numbers(self) -> None:
        if self.tol is not None:
            _checks.nonnegative("tol", self.tol)
            if np.ndim(self.tol):
                raise ValueError(f"tol must be one number; got shape {np.shape(self.tol)}")
            self.tol = method.plain(self.tol)
        for name, least in (("record_every", 1), ("patience", 1), ("steps", 0)):
            if getattr(self, name) is not None:
                setattr(self, name, _checks.count(name, getattr(self, name), least, 2**31 - 2))
        if self.sampling not in ("uniform", "epochs"):
            raise ValueError(f'sampling must be "uniform" or "epochs"; got {self.sampling!r}')

    def _read_data(self) -> None:
        def argument(leaf: Any) -> Any:
            return leaf.item() if isinstance(leaf, np.number | np.bool) else arrays.on_device("args", leaf)

        self.args = jax.tree.map(argument, tuple(self.args))
        data = self.data
        streams = isinstance(data, Iterable) and jax.tree_util.all_leaves([data]) and not hasattr(data, "shape")
        if self.report_on is not None:
            self.wants_batch_means = False
            is_data = _is_same(self.report_on, data)  # which under folds means each fold's own training rows
            self.report_on = None if is_data else arrays.table("report_on", self.report_on)
        if not streams and not is_function(data):
            self.data = None if data is None else arrays.table("data", data)
            return
        if self.to_minimum:
            raise ValueError(
                "data from a function or an iterator needs steps and no tol, since no whole objective can be checked; "
                f"got steps={self.steps}, tol={self.tol}"
            )
        if streams:
            self.feeder = Feeder(data)


def _is_same(tree: Tree, other: Tree) -> bool:
    """Whether two trees hold the very same objects."""
    leaves, others = jax.tree.leaves(tree), jax.tree.leaves(other)
    return len(leaves) == len(others) and all(map(operator.is_, leaves, others, strict=True))
