"""An eager run: compiled chunks, called from the host, which is where progress, Ctrl-C and checkpoints live."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers import devices
from jaxgd.drivers.checkpoint import Checkpoint
from jaxgd.drivers.history import History
from jaxgd.drivers.inputs import Plan
from jaxgd.drivers.job import Job, Run
from jaxgd.drivers.loop import ROWS, advance, slot, spacing_at
from jaxgd.drivers.program import Packed, program
from jaxgd.drivers.status import RUNNING, Status

CHUNK_SECONDS = 0.25
SLOW_SECONDS = 2.0  # after which a run shows its progress unasked


class Group(NamedTuple):
    """Lanes that run as one program."""

    job: Packed
    run: Run
    lanes: tuple[np.ndarray, ...] = ()  # their indices in the history, along each leading axis

    @property
    def running(self) -> bool:
        return bool((np.asarray(self.run.status) == RUNNING).any())


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(devices.workers(), thread_name_prefix="jaxgd")


def in_parallel(calls: Sequence[Callable[[], Tree]], meanwhile: Callable[[], None] | None = None) -> list[Tree]:
    """Make the calls from host threads, since XLA leaves cores idle on small operations."""
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def work(call: Callable[[], Tree]) -> Tree:
        with jax.enable_x64(x64):  # the setting belongs to a thread
            return jax.block_until_ready(call())

    futures = [_pool().submit(work, call) for call in calls]
    try:
        if meanwhile is not None:
            meanwhile()
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


class Driver:
    """Takes groups of lanes from step `t` to `end`. As it stands it drives one lane; a sweep overrides the hooks."""

    def __init__(self, job: Job, plan: Plan, groups: list[Group], history: History, t: int = 0) -> None:
        self.job, self.plan, self.history = job, plan, history
        self.t, self.groups, self.end = t, groups, t + plan.steps
        self.unchecked = True
        self.sharded = devices.is_sharded(groups[0].job.traced) or devices.is_sharded(groups[0].run.state)

    def snapshot(self) -> Tree:
        """The carries, in a form that does not depend on how the lanes are grouped."""
        return self.groups[0].run

    def restore(self, snapshot: Tree) -> None:
        self.groups = [self.groups[0]._replace(run=snapshot)]

    def next_pause(self) -> int:
        """The next step at which `pause` is due."""
        return self.end

    def pause(self) -> None:
        pass

    def final_status(self, run: Run, interrupt: KeyboardInterrupt | None) -> np.ndarray:
        """A lane that was interrupted has not finished."""
        status = np.asarray(run.status)
        return (
            np.where(status == Status.FINISHED, Status.OUT_OF_STEPS, status)
            if interrupt and self.t < self.end
            else status
        )

    def drive(self, checkpoint: Checkpoint | None) -> KeyboardInterrupt | None:
        """Run to the end, or to a Ctrl-C, which is returned. Either way every lane then has a final status."""
        began, bar, interrupt, t0 = 0.0, None, None, self.t
        if checkpoint is not None and (saved := checkpoint.load(self.snapshot(), self.history, self.end)):
            self.t, self.unchecked = saved[0], False
            self.restore(saved[1])
        if self.plan.feeder is not None:
            self.plan.feeder.begin(self.t, self.end, skip=self.t - t0)
        try:
            # A checkpoint holds the run as it goes on, so there the last check, which ends it, waits for the save.
            while self._chunk(end=-1 if checkpoint else self.end):
                began = began or time.perf_counter()  # compiling is not slow running
                if self.t == self.next_pause() < self.end:
                    self.pause()
                if checkpoint is not None and devices.agreed(checkpoint.is_due(), self.sharded):
                    checkpoint.save(self.t, self.snapshot(), self.history)
                if bar is None and _shows(self.plan.progress, time.perf_counter() - began):
                    from tqdm import tqdm

                    bar = tqdm(total=self.end, initial=self.t, unit="step", leave=bool(self.plan.progress))
                if bar is not None:
                    bar.set_postfix(
                        value=min(np.min(np.asarray(g.run.report.value)) for g in self.groups), refresh=False
                    )
                    bar.update(self.t - bar.n)
        except KeyboardInterrupt as error:
            interrupt = error
        finally:
            if bar is not None:
                bar.close()
        if checkpoint is not None and not self.unchecked:
            checkpoint.save(self.t, self.snapshot(), self.history)
        unfinished, self.groups = self.groups, self.ended()
        if self.job.tol is None and not any(g.running for g in unfinished):  # wherever the last chunk was to stop
            self.history.respace(self._every(self.end))
        return interrupt

    def ended(self) -> list[Group]:
        """The groups as they would be if the run ended now."""
        stack = self.plan.feeder and (self.plan.feeder.stacks or [self.plan.feeder.idle()])[0]
        return (
            self._advance(self.t, self.t, stack, prefetch=False)[0]
            if any(g.running for g in self.groups)
            else self.groups
        )

    def _every(self, t: int) -> int:
        """The steps between rows of history, for a run that ends at step t."""
        return self.plan.record_every or spacing_at(t, self.job.spacing)

    def _chunk(self, end: int) -> bool:
        """Run one chunk, if there is anything left to do."""
        stop, stack = self.next_pause(), None
        if (self.t >= self.end and not self.unchecked) or not any(group.running for group in self.groups):
            return False
        if self.plan.feeder is not None:
            if (stack := self.plan.feeder.at(self.t)) is None:
                return False
            stop = min(stop, stack.stop)
        if self.job.tol is not None and self.plan.record_every is None:  # it may end soon: keep its early rows
            stop = min(stop, ROWS * spacing_at(self.t + 1, self.job.spacing))
        self.groups, self.t, self.unchecked = *self._advance(stop, end, stack), False
        return True

    def _advance(self, stop: int, end: int, stack: Any, prefetch: bool = True) -> tuple[list[Group], int]:
        """The groups and the step after a chunk that goes towards `stop`, as far as time and its rows allow."""
        t, fetched = self.t, stack and (stack.batches, np.int32(stack.first))
        live = {i: group for i, group in enumerate(self.groups) if group.running}
        programs = {i: program(advance, g.job, g.run, np.zeros(5, np.int32), fetched) for i, g in live.items()}
        lead = next(iter(programs.values()))
        pace = devices.agreed(max(int(lead.pace / len(live)), 1), self.sharded)
        stop = min(stop, t + pace)
        room = lead.shapes[1]["step"].shape[-1]
        if slot(stop, self._every(stop)) - slot(t, self._every(stop)) >= room:
            stop = min(stop, (slot(t, self._every(t)) + room - 1) * self._every(t))
        every = self._every(stop)
        clock = np.array([t, stop, end, every, self.unchecked], np.int32)

        began = time.perf_counter()
        calls = [functools.partial(programs[i], group.job, group.run, clock, fetched) for i, group in live.items()]
        meanwhile = self.plan.feeder.prefetch if self.plan.feeder is not None and prefetch else None
        if self.sharded or (len(calls) == 1 and meanwhile is None):  # devices that talk must all see one order
            outputs = [call() for call in calls]
            if meanwhile is not None:
                meanwhile()
        else:
            outputs = in_parallel(calls, meanwhile)
        self.history.respace(every)
        groups = list(self.groups)
        for (i, group), (run, rows) in zip(live.items(), outputs, strict=True):
            self.history.write(rows, group.lanes)
            groups[i] = group._replace(run=run)
        done = max(max(int(np.max(np.asarray(run.step))) for run, _ in outputs) - t, 0)
        done = stop - t if any(group.running for group in groups) else done
        lead.pace = _next_pace(lead.pace, done * len(live), time.perf_counter() - began)
        return groups, stop


def _next_pace(pace: float, done: int, seconds: float) -> float:
    """Aim at `CHUNK_SECONDS`, growing at most eightfold: a short chunk may have missed a costly check."""
    fits = done * min(CHUNK_SECONDS / max(seconds, 1e-9), 8)
    return max(fits, 1 if seconds > CHUNK_SECONDS and done else pace)


def _shows(progress: bool | None, seconds: float) -> bool:
    if progress is not None:
        return progress
    return seconds > SLOW_SECONDS and (sys.stderr.isatty() or "ipykernel" in sys.modules)
