"""Lanes that a callback stopped. In a call without one they go on."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd.drivers.carry import Carry
from jaxgd.drivers.host.runner import Runner, drive
from jaxgd.drivers.rows import slot
from jaxgd.drivers.stopping import RUNNING, Status

NEVER = -1


def take_up(runner: Runner, refusal: Callable[[str], ValueError]) -> None:
    """Have those lanes catch up with the rest. Each joins in at the step where it was stopped."""
    if not any(_was_stopped_by_callback(group.carry, runner).any() for group in runner.groups):
        return
    t = runner.t
    joins_at = np.full(runner.layout.shape, NEVER)
    for i, group in enumerate(runner.groups):
        status = np.array(group.carry.status)
        was_stopped = _was_stopped_by_callback(group.carry, runner)
        steps = np.array(group.carry.last.step)
        if np.any(was_stopped & (steps < (t if runner.options.feeder else runner.position.get("passed", 0)))):
            raise refusal(
                "holds lanes that a callback stopped, and its iterator or its pruning has gone on without them: "
                "pass that callback again"
            )
        if group.lanes is None:  # of an earlier wave, from which a path is then followed again
            runner.groups[i] = group.with_status(np.where(was_stopped, Status.OUT_OF_STEPS, status))
        elif was_stopped.any() or group.is_running:
            joins_at[np.ix_(*group.places)] = np.select([was_stopped, status == RUNNING], [steps, t], NEVER)

    _set_status(runner, joins_at != NEVER, Status.STOPPED)
    for step, until in itertools.pairwise([*np.union1d(joins_at[joins_at != NEVER], t).tolist(), t]):
        _set_status(runner, joins_at == step, RUNNING)
        runner.t = step
        drive(runner, [], until)


def _was_stopped_by_callback(carry: Carry, runner: Runner) -> Any:
    """And not by `patience`."""
    is_stopped = np.array(carry.status) == Status.STOPPED
    if carry.best is None:
        return is_stopped
    last, best = (slot(np.array(row.step), runner.history.every) for row in (carry.last, carry.best))
    return is_stopped & (last - best < runner.options.patience)


def _set_status(runner: Runner, chosen: np.ndarray, status: int) -> None:
    runner.groups = [
        group.with_status(np.where(chosen[np.ix_(*group.places)], status, np.array(group.carry.status)))
        for group in runner.groups
    ]
