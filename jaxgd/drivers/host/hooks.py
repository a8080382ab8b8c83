"""What the host does between chunks for the user: the callback, a warning and the progress bar."""

import functools
import sys
import time
import warnings
from typing import Any

import jax
import numpy as np

from jaxgd.drivers.host.groups import Places
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.rows import Row, slot
from jaxgd.drivers.stopping import RUNNING, Status, can_stop

SLOW_SECONDS = 2.0  # after which a run shows its progress unasked


def call_back(runner: Runner) -> None:
    """Give the user's callback each new row, and stop the lanes for which it returns True."""
    callback = runner.options.callback
    history = runner.history
    if callback is None:
        return
    for i, group in enumerate(runner.groups):
        status = np.array(group.carry.status)
        steps = np.array(group.carry.last.step)
        is_row = (status != RUNNING) | (steps % history.every == 0)
        for index in map(tuple, np.argwhere(is_row & (steps > history.told[np.ix_(*group.places)]))):
            lane = tuple(int(ids[at]) for ids, at in zip(group.places, index, strict=True))
            is_copy = steps[index] <= history.told[lane]
            if is_copy or not history.has_row(lane, int(steps[index])):  # as after a lane has fallen back
                continue
            history.told[lane] = steps[index]
            if _is_true(callback(_row(runner, lane, int(steps[index])))):
                status = np.where(_copies_of(lane, group.places) & can_stop(status), Status.STOPPED, status)
                runner.groups[i] = group.with_status(status)


def _row(runner: Runner, lane: tuple[int, ...], step: int) -> Row:
    def entry(column: np.ndarray) -> Any:
        value = column[*lane, slot(step, runner.history.every)]
        return value.copy() if value.ndim else value.item()

    return jax.tree.map(entry, runner.history.table) | runner.layout.labels(lane)


def _is_true(answer: Any) -> bool:
    """Whether a callback returned True, and not just whatever its last call did, such as a count of bytes written."""
    return answer is True or (getattr(answer, "dtype", None) == np.bool and bool(answer))


def _copies_of(lane: tuple[int, ...], places: Places) -> Any:
    """A mask of a group's lanes that are this one. A group is padded with copies of its last lanes."""
    masks = [ids == at for ids, at in zip(places, lane, strict=True)]
    return functools.reduce(np.logical_and.outer, masks, np.True_)


class NanScores:
    """Warns, once, if `patience` has had nothing but NaN to watch. No later score could then be better."""

    def __init__(self) -> None:
        self.has_looked = False

    def __call__(self, runner: Runner) -> None:
        table = runner.history.table
        if self.has_looked or runner.options.patience is None or not np.any(table["step"] > 0):
            return
        self.has_looked = True
        if np.isnan(table["score"]).all():
            warnings.warn(
                "score is NaN, so patience cannot stop the run: look for NaN in the validation data", stacklevel=5
            )


class ProgressBar:
    """By default it shows on a terminal or in a notebook, once the run is slow. Compiling does not count."""

    def __init__(self) -> None:
        self.began = 0.0
        self.bar: Any = None

    def __call__(self, runner: Runner) -> None:
        wanted = runner.options.progress
        self.began = self.began or time.perf_counter()
        if self.bar is None and (self._is_slow_and_watched() if wanted is None else wanted):
            from tqdm import tqdm

            self.bar = tqdm(total=runner.end, initial=runner.t, unit="step", leave=bool(wanted))
        if self.bar is not None:
            least_value = min(np.array(group.carry.last.report.value).min() for group in runner.groups)
            self.bar.set_postfix(value=least_value, refresh=False)
            self.bar.update(runner.t - self.bar.n)

    def _is_slow_and_watched(self) -> bool:
        return time.perf_counter() - self.began > SLOW_SECONDS and (sys.stderr.isatty() or "ipykernel" in sys.modules)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
