"""Saving a run as it goes.

A checkpoint holds the result as it would be if the run ended there, and beside it the carries from before the closing
check. So a longer run goes on as if the shorter one had never ended.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np

from jaxgd.batches.arrays import size_in_bytes
from jaxgd.drivers import stopping
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.checkpoint import resume
from jaxgd.drivers.checkpoint.call import Call
from jaxgd.drivers.checkpoint.identity import Identity
from jaxgd.drivers.host import devices
from jaxgd.drivers.host.groups import Group
from jaxgd.drivers.host.history import History
from jaxgd.drivers.host.interrupts import ctrl_c_deferred
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.result import Result
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.storage.folder import Folder

COST_SHARE = 1 / 100  # of a run's time, that default saves may take
LEAST_SECONDS = 1.0  # between them
BYTES_PER_SECOND = 2e8  # as measured on a local disk, for the cost of a save until one has been timed
CHUNKS_BEFORE_PROBES = 8  # they have compiled by then, and one that fails must not wait for a late first save

type ResultOf = Callable[[list[Group], History], Result]


class Saver:
    """The folder of one run. Between chunks it is a hook, which saves if that is due."""

    def __init__(self, runner: Runner, call: Call, result_of: ResultOf) -> None:
        self.runner = runner
        self.call = call
        self.result_of = result_of
        self.policy = runner.options.checkpoint
        self.folder = Folder(self.policy.folder, shared=runner.layout.is_sharded)
        self.saved_after = runner.progress  # what that was at the last save
        self.saved_status: Any = None  # of this call's last save
        self.likely_cost = size_in_bytes([group.carry for group in runner.groups]) / BYTES_PER_SECOND  # of a save
        self.due = np.inf  # by the clock

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Hold the folder, and have the runner go on from it if it holds anything."""
        with self.folder.held():
            latest = self.folder.latest()
            self.identity = Identity(self.runner.compiler, self.call, self.runner.end)
            if latest is not None:
                resume.go_on_from(self.folder, self.folder.read(latest), self.runner, self.identity)
            yield

    def __call__(self, runner: Runner) -> None:
        if runner.progress.chunks == 1:  # the clock starts once the loop has compiled
            if runner.progress.steps <= 1:  # then that chunk has timed a check, as each save makes
                self.likely_cost += runner.progress.seconds
            self._set_clock(self.likely_cost)
        if runner.progress.chunks == CHUNKS_BEFORE_PROBES:
            _ = self.identity.stored
        if runner.t == runner.end or not self.is_due():  # the run's last save is to come
            return
        is_first = self.saved_status is None
        began = time.perf_counter()
        with ctrl_c_deferred():
            history = runner.history.copy()
            ended = runner.closed([group.copied() for group in runner.groups], Status.OUT_OF_STEPS, history)
            self.save(self.result_of(ended, history), runner.groups)
        self._set_clock(self.likely_cost if is_first else time.perf_counter() - began)  # the first imports orbax

    def is_due(self) -> bool:
        if isinstance(every := self.policy.every, int):
            unsaved = self.runner.progress.steps - self.saved_after.steps  # a path's waves each count from 0
            return unsaved >= every or (unsaved > 0 and self.runner.t % every == 0)
        return devices.agreed(time.perf_counter() > self.due, self.runner.layout.is_sharded)

    def _set_clock(self, cost: float) -> None:
        every = self.policy.every
        pause = every.total_seconds() if isinstance(every, timedelta) else max(cost / COST_SHARE, LEAST_SECONDS)
        self.due = time.perf_counter() + pause

    def save(self, result: Result, unended: list[Group]) -> None:
        """Save the result that the run has if it ends here, and the groups with which it goes on."""
        runner = self.runner
        never_ran = _has_diverged(result) and not np.isfinite(result.history["value"]).any()
        has_new_status = self.saved_status is not None and np.any(result.status != self.saved_status)
        if never_ran or (runner.progress == self.saved_after and not has_new_status):
            return
        has_state_in_result = Status.DIVERGED not in np.ravel(result.status)  # or a lane may have fallen back
        lean = [group._replace(carry=group.carry._replace(state=None)) for group in unended]
        carries = runner.carries(lean if has_state_in_result else unended)
        run = {
            "step": runner.t,
            "every": runner.history.every,
            "carries": [_stored(carry, runner.t) for carry in carries],
            "sweep": runner.position,
            "told": runner.options.callback and runner.history.told,
        }
        about = {  # A path solves its penalties one after another, so their steps add up.
            "step": int(np.sum(result.steps) if "wave" in runner.position else np.max(result.steps)),
            "diverged": _has_diverged(result),
            "has_earlier": self.call.earlier is not None,
            "reports": resume.reports(self.call),
            "identity": self.identity.stored,
        }
        self.folder.write({"result": result.stored(), "run": run}, about, self.policy.keep)
        self.saved_after = runner.progress
        self.saved_status = result.status


def _has_diverged(result: Result) -> bool:
    """In every lane."""
    return bool(np.all(result.status == Status.DIVERGED))


def _stored(carry: Carry, t: int) -> Carry:
    """The stopping state goes by the names of its fields. A fallback that is the state of step t is left out."""
    if carry.fallback is not None and not np.any((carry.status == RUNNING) & (carry.fallback.step < t)):
        carry = carry._replace(fallback=None)
    return carry._replace(stopping=stopping.on_host(carry.stopping)._asdict())
