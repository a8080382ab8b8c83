"""An eager run: compiled chunks, called from the host, which is where callbacks, Ctrl-C and checkpoints live."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers import loop
from jaxgd.drivers.arguments import Options
from jaxgd.drivers.compile import Compiler, Program
from jaxgd.drivers.data.streams import Stack
from jaxgd.drivers.host import devices
from jaxgd.drivers.host.chunks import Chunk, room_for
from jaxgd.drivers.host.history import History
from jaxgd.drivers.host.interrupts import ctrl_c_deferred
from jaxgd.drivers.host.progress import Progress
from jaxgd.drivers.job import Job, Run, can_stop
from jaxgd.drivers.result import Result
from jaxgd.drivers.rows import ROWS, Row, slot, spacing_at
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.tracing.calls import Packed

CHUNK_SECONDS = 0.25
MAX_GROWTH = 8  # of one chunk over the last, which may have missed a costly check
ROWS_SUFFICE = 8  # checks: rows of history that are no further apart can stand in for them


class Group(NamedTuple):
    """Lanes that run as one program."""

    lanes: Packed
    run: Run
    running: bool = True  # whether any of them is
    places: tuple[np.ndarray, ...] = ()  # their indices in the history, along each leading axis

    def holding(self, run: Run) -> Group:
        return self._replace(run=run, running=RUNNING in np.array(run.status))


class Saver(Protocol):
    def is_due(self) -> bool: ...

    def save(self, result: Result, carries: Tree) -> None: ...


def start(lanes: Any, x0: Tree, model_state: Tree) -> Run:
    """Each lane's carry before its first check."""
    return lanes.map(Job.start, x0, model_state)


class Runner:
    """Takes groups of lanes from step `t` to `end`. A subclass says what the lanes are: one run, or a sweep."""

    def __init__(self, compiler: Compiler, options: Options, job: Job, row: Row, lanes: tuple[int, ...]) -> None:
        """`job` is the one with the widest spacing of checks, and `row` has the shapes of a row of history."""
        self.compiler = compiler
        self.options = options
        self.spacing = job.goal.spacing
        self.t = 0
        self.end = options.steps if options.steps is not None else job.solver(job.objective).budget
        self.opens = True  # whether step t still needs its check
        self.groups: list[Group] = []
        self.history = History(row, lanes, self.every(0))
        self.told = np.full(lanes, -1)  # the step of each lane's last row that the callback has had
        self.sharded = False
        self.cut_short = True  # until the lanes have ended of their own accord
        self.intact = True  # False while the carries are in the middle of a change
        self.interrupt: BaseException | None = None
        self.room = room_for(row)

    # What a subclass supplies

    def result(self, groups: list[Group], history: History) -> Result:
        """The outcome, for groups that have ended."""
        raise NotImplementedError

    def carries(self) -> list[Run]:
        """The carries of each family of lanes, in a form that does not depend on how they are grouped."""
        raise NotImplementedError

    def restore(self, carries: list[Run], position: dict[str, Any]) -> None:
        raise NotImplementedError

    def each_lane(self, f: Callable[..., Tree], trees: list[tuple[Tree, ...]]) -> list[Tree]:
        """f(job, *trees) for every lane, where the arguments and the answers are laid out as `carries` is."""
        raise NotImplementedError

    def position(self) -> dict[str, Any]:
        """What a checkpoint must hold besides the carries, for `restore`."""
        return {}

    def save_number(self) -> int:
        """The number of a checkpoint made now, which grows as the run goes on."""
        return self.t

    def table_of(self, history: Row) -> Row:
        """A result's history, with the leading axes of this runner's."""
        return history

    @property
    def prunes(self) -> bool:
        return False

    def labels(self, lane: tuple[int, ...]) -> dict[str, Any]:
        """What tells a callback which lane a row is from."""
        return {}

    def next_pause(self) -> int:
        """The step at which this runner next has something of its own to do, in `goes_on`."""
        return self.end

    def goes_on(self) -> bool:
        """Whether there is another chunk to run."""
        return self.running and (self.t < self.end or self.opens)

    # The run

    @property
    def running(self) -> bool:
        return any(group.running for group in self.groups)

    def every(self, t: int) -> int:
        """The steps between rows of history for a run that ends at step t."""
        return self.options.record_every or spacing_at(t, self.spacing)

    def drive(self, saver: Saver | None, skip: int = 0) -> Result:
        """Run until every lane has ended, after passing over `skip` batches of an iterator.

        An exception from outside the chunks ends the run too. It is raised again, with the result as `.result`.
        """
        if self.options.feeder is not None:
            self.options.feeder.begin(self.t, self.end, skip)
        with self._keeping_exception():
            self._run_chunks(saver)
            self.cut_short = False
        carries = None
        with self._keeping_exception(), self.changing():
            if saver is not None and not self.opens:
                carries = self.carries()
                self.groups = self.copied(self.groups)  # or the closing check would use up those carries
            self.groups = self.closed(self.groups, self.history)
        if self.interrupt is None:
            with self._keeping_exception():
                self.tell_callback()
        with self._keeping_exception(), self.changing():
            result = self.result(self.groups, self.history)
        if saver is not None and carries is not None:
            with self._keeping_exception(), ctrl_c_deferred():
                saver.save(result, carries)

        if self.interrupt is None:
            return result
        self.interrupt.result = result  # type: ignore[attr-defined]
        raise self.interrupt

    @contextlib.contextmanager
    def _keeping_exception(self) -> Iterator[None]:
        """Keep an exception until there is a result to go with it, unless it has cost the carries."""
        try:
            yield
        except BaseException as interrupt:
            if not self.intact:
                raise
            self.interrupt = interrupt

    def _run_chunks(self, saver: Saver | None) -> None:
        feeder = self.options.feeder
        with contextlib.closing(Progress(self.options.progress, self.end)) as progress:
            if not self.opens:  # an exception may have kept some of a checkpoint's last rows from the callback
                self.tell_callback()
            while self.goes_on():
                stack = None if feeder is None else feeder.at(self.t)
                if feeder is not None and stack is None:
                    return
                # A checkpoint holds the run as it would go on, so there the check that ends it comes after the save.
                with self.changing():
                    self._advance(stack, may_close=saver is None)
                self.tell_callback()
                if saver is not None and self.t < self.end and devices.agreed(saver.is_due(), self.sharded):
                    self._save_on_the_way(saver)
                progress.show(self.t, self._least_value)

    def _save_on_the_way(self, saver: Saver) -> None:
        """Save the run, with the result that it would have if it ended here."""
        with ctrl_c_deferred():
            history = self.history.copy()
            ended = self.closed(self.copied(self.groups), history)
            saver.save(self.result(ended, history), self.carries())

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """A block that replaces the carries. Ctrl-C waits for its end, and an error inside it leaves no result."""
        with ctrl_c_deferred():
            self.intact = False
            yield
            self.intact = True

    def _least_value(self) -> float:
        return min(np.array(group.run.last.report.value).min() for group in self.groups)

    @staticmethod
    def copied(groups: list[Group]) -> list[Group]:
        """Groups that a chunk may use up, while these stay."""
        return [g._replace(run=devices.copied(g.run)) if g.running else g for g in groups]

    def closed(self, groups: list[Group], history: History) -> list[Group]:
        """The groups after a check that ends them at step t. Its rows go into `history`."""
        if not any(group.running for group in groups):
            return groups
        return self._call(self._chunks(groups, self._idle_stack()), groups, history, self.t, True)

    def _idle_stack(self) -> Stack | None:
        return None if self.options.feeder is None else self.options.feeder.idle()

    def final_status(self, run: Run) -> np.ndarray:
        """The status to report. A lane has not finished if the run was cut short."""
        status = np.array(run.status)
        if self.t == self.end or not self.cut_short:
            return status
        return np.where(status == Status.FINISHED, Status.OUT_OF_STEPS, status).astype(status.dtype)

    # One chunk

    def prepare(self, group: Group, start: Program) -> None:
        """Trace a group's chunk from the shapes of its carry, while the program that makes that still compiles."""
        if not start.entry.is_ready():
            self._chunk(group, self._idle_stack())

    def _chunk(self, group: Group, stack: Stack | None) -> Chunk:
        fetched = None if stack is None else (stack.batches, np.int32(stack.first))
        return Chunk(self.compiler, group.lanes, group.run, fetched, self.history.row, self.sharded)

    def _chunks(self, groups: list[Group], stack: Stack | None) -> dict[int, Chunk]:
        """The chunk of each group that is running, by its place."""
        return {i: self._chunk(group, stack) for i, group in enumerate(groups) if group.running}

    def _advance(self, stack: Stack | None, may_close: bool) -> None:
        chunks = self._chunks(self.groups, stack)
        for chunk in chunks.values():  # so that compiling does not count as running
            chunk.wait()
        timed = chunk.programs[0].entry
        stop = self._reach(max(int(timed.pace / len(chunks)), 1), stack)

        began = time.perf_counter()
        self.groups = self._call(chunks, self.groups, self.history, stop, may_close and stop == self.end)
        if not self.running:
            stop = max(self.t, *(int(np.array(group.run.last.step).max()) for group in self.groups))
        timed.pace = _next_pace(timed.pace, (stop - self.t) * len(chunks), time.perf_counter() - began)
        self.t = stop
        self.opens = False

    def _reach(self, steps_in_time: int, stack: Stack | None) -> int:
        """The step at which the next chunk stops, for the time that it takes and the rows that it holds."""
        t = self.t
        stop = min(self.next_pause(), t + devices.agreed(steps_in_time, self.sharded))
        if stack is not None:
            stop = min(stop, stack.stop)
        if self.options.callback is not None:
            stop = min(stop, t if self.opens else (t // self.every(t) + 1) * self.every(t))
        if self.options.to_minimum and self.options.record_every is None:  # it may end soon: keep its early rows
            stop = min(stop, ROWS * self.every(t + 1))
        if slot(stop, self.every(stop)) - slot(t, self.every(stop)) >= self.room:
            stop = min(stop, (slot(t, self.every(t)) + self.room - 1) * self.every(t))
        return stop

    def _call(
        self, chunks: dict[int, Chunk], groups: list[Group], history: History, stop: int, closes: bool
    ) -> list[Group]:
        """The groups after their chunks from step t to `stop`. The rows go into `history`."""
        history.widen(self.every(stop))
        calls = []
        for i, chunk in chunks.items():
            clock = loop.Clock(self.t, stop, closes, self.opens, history.every, self._check_spacing(groups[i]))
            calls.append(functools.partial(chunk, groups[i].run, clock))
        feeder = self.options.feeder
        prefetch = feeder.prefetch if feeder is not None and stop > self.t else None

        groups = list(groups)
        for i, (run, rows) in zip(chunks, devices.run_all(calls, self.sharded, prefetch), strict=True):
            history.write(rows, groups[i].places)
            groups[i] = groups[i].holding(run)
        return groups

    def _check_spacing(self, group: Group) -> int:
        """The steps between a group's first checks. Without a `tol` they only look for divergence, as rows do too."""
        spacing = group.lanes.job.first.goal.spacing
        every = self.options.record_every
        rows_suffice = every is not None and every <= ROWS_SUFFICE * spacing and not self.options.to_minimum
        return every if every is not None and rows_suffice else spacing

    # The callback

    def tell_callback(self) -> None:
        """Give the callback each new row, and stop the lanes for which it returns True."""
        if self.options.callback is None:
            return
        for i, group in enumerate(self.groups):
            status = np.array(group.run.status)
            steps = np.array(group.run.last.step)
            stops = np.zeros(status.shape, bool)
            for index in np.ndindex(status.shape):
                lane = tuple(int(ids[at]) for ids, at in zip(group.places, index, strict=True))
                step = int(steps[index])
                is_final = status[index] != RUNNING or step % self.history.every == 0
                if is_final and step > self.told[lane]:
                    self.told[lane] = step
                    if _is_true(self.options.callback(self._row_for_callback(lane, step))):
                        stops |= _copies_of(lane, group.places)
            if (stops & can_stop(status)).any():
                stopped = np.where(stops & can_stop(status), Status.STOPPED, status).astype(status.dtype)
                self.groups[i] = group.holding(group.run._replace(status=devices.beside(stopped, group.run.status)))

    def _row_for_callback(self, lane: tuple[int, ...], step: int) -> Row:
        def entry(column: np.ndarray) -> Any:
            value = column[*lane, slot(step, self.history.every)]
            return value.copy() if value.ndim else value.item()

        return jax.tree.map(entry, self.history.table) | self.labels(lane)


def _is_true(answer: Any) -> bool:
    """Whether a callback returned True, and not just whatever its last call did, such as a count of bytes written."""
    return answer is True or (getattr(answer, "dtype", None) == np.bool and bool(answer))


def _copies_of(lane: tuple[int, ...], places: tuple[np.ndarray, ...]) -> Any:
    """A mask of a group's lanes that are this one. A group is padded with copies of its last lanes."""
    masks = [ids == at for ids, at in zip(places, lane, strict=True)]
    return functools.reduce(np.logical_and.outer, masks, np.True_)


def _next_pace(pace: float, steps: int, seconds: float) -> float:
    """The steps that should fill `CHUNK_SECONDS`, after a chunk that took so many `steps` in so many `seconds`."""
    fitting = steps * min(CHUNK_SECONDS / max(seconds, 1e-9), MAX_GROWTH)
    was_too_long = seconds > CHUNK_SECONDS and steps > 0
    return max(fitting, 1 if was_too_long else pace)
