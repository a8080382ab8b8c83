"""An eager run: compiled chunks of the loop, between which the host calls its hooks."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.batches.streams import Stack
from jaxgd.drivers import fallback
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.host import debugging, devices
from jaxgd.drivers.host.groups import CompiledLoop, Group, Layout, room_for
from jaxgd.drivers.host.history import History, check_size
from jaxgd.drivers.host.interrupts import ctrl_c_deferred
from jaxgd.drivers.job import Job, Outline
from jaxgd.drivers.loop import Span
from jaxgd.drivers.options import Options
from jaxgd.drivers.rows import ROWS, Row, slot, spacing_at
from jaxgd.drivers.schedule import first_spacing
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.compile import Compiler

CHUNK_SECONDS = 0.25
LEAST_STEPS = 32  # of a chunk, since a call of a large model costs about as much as a step;
LONGEST_SECONDS = 4.0  # unless they take longer than this
MAX_GROWTH = 8  # of one chunk over the last, which may have missed a costly check
GROUPS_IN_TIME = 2  # that share this time on one worker. Each call pays some milliseconds for new pages of memory.

type Hook = Callable[[Runner], None]


class Progress(NamedTuple):
    """What a runner has run in this call."""

    chunks: int
    steps: int
    seconds: float  # in those chunks, which leaves out compiling


def drive(runner: Runner, hooks: Sequence[Hook], until: int | None = None) -> None:
    """Take the lanes to step `until`, by default their end, or until they have all ended or their iterator has."""
    until = runner.end if until is None else until
    while runner.is_running and (runner.t < until or runner.opens) and runner.advance(until):
        for hook in hooks:
            hook(runner)


def start(lanes: Any, x0: Tree, model_state: Tree) -> Carry:
    """Each lane's carry before its first check."""
    return lanes.map(Job.start, x0, model_state)


def _fall_back(lanes: Any, carry: Carry) -> Carry:
    return lanes.map(lambda job, carry: fallback.fallen_back(job.solver(job.objective), carry), carry)


class Runner:
    """Groups of lanes that stand at the same step, and their history. `minimize` has one group, of one lane."""

    def __init__(self, compiler: Compiler, options: Options, layout: Layout, outline: Outline, t: int = 0) -> None:
        """t is the step of an earlier run from which this one goes on."""
        row, metrics = outline
        averaged = ["value", *metrics] if layout.job.observers.has_batch_means else []
        self.compiler = compiler
        self.options = options
        self.layout = layout
        job = layout.job
        self.t = t
        self.end = t + (job.solver(job.objective).traits.budget if options.steps is None else options.steps)
        self.opens = True  # whether step t still needs its check
        self.groups: list[Group] = []
        self.loops: dict[Packed, CompiledLoop] = {}
        self.position: dict[str, Any] = {}  # what a loop around `drive` must find again in a checkpoint
        self.is_watched = debugging.is_watching(compiler.debugging)
        self.first_step = t
        self.progress = Progress(0, 0, 0.0)
        self.is_intact = True  # False while the carries are in the middle of a change
        self.spacing = first_spacing(job, self.end, options.record_every)
        self.history = History(row, layout.shape, self.every(t), averaged)
        check_size(row, slot(self.end, self.every(self.end)) + 1, int(np.prod(layout.shape)), self.every(self.end))

    @property
    def is_running(self) -> bool:
        return any(group.is_running for group in self.groups)

    def every(self, t: int) -> int:
        """The steps between rows of history on the way to step t."""
        return self.options.record_every or spacing_at(t, self.spacing)

    def carries(self, groups: list[Group] | None = None) -> list[Carry]:
        """The carries of each family of lanes, in a form that does not depend on how they are grouped."""
        return self.layout.join([(group.places, group.carry) for group in groups or self.groups])

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """A block that replaces the carries. Ctrl-C waits for its end, and an error inside it leaves no result."""
        with ctrl_c_deferred():
            self.is_intact = False
            yield
            self.is_intact = True

    def call_all(self, calls: Sequence[Callable[[], Tree]], meanwhile: Callable[[], None] | None = None) -> list[Tree]:
        return devices.run_all(calls, self.layout.is_sharded or any(self.compiler.debugging.values()), meanwhile)

    def each_lane(self, f: Callable[..., Tree], trees: list[Tree]) -> list[Tree]:
        """f(lanes, *tree) for every lane, where the arguments and the answers are laid out as `carries` is."""
        parts = list(self.layout.split(trees))
        calls = [functools.partial(self.compiler.compile(f, lanes, *tree), lanes, *tree) for lanes, _, tree in parts]
        return self.layout.join([(places, x) for (_, places, _), x in zip(parts, self.call_all(calls), strict=True)])

    def started(self, trees: list[Tree], chosen: Any = None, begin: Callable[..., Carry] = start) -> list[Group]:
        """The `chosen` variants in groups, with the carries that `begin` makes of their part of the trees."""
        groups = []
        calls = []
        for lanes, places, tree in self.layout.split(trees, chosen):
            program = self.compiler.compile(begin, lanes, *tree)
            groups.append(Group(lanes, places, program.shapes))
            calls.append(functools.partial(program, lanes, *tree))
            if not program.entry.is_ready() and not self.layout.is_sharded and lanes.device is None:
                self._loop_of(groups[-1], None)  # so that the two compile side by side
        return [group._replace(carry=carry) for group, carry in zip(groups, self.call_all(calls), strict=True)]

    def go_to(self, t: int, table: Row, every: int, position: dict[str, Any]) -> None:
        """Stand where a saved run stood, with its history. `restore` must then bring the lanes there."""
        self.t = t
        self.opens = False
        self.position = dict(position)
        self.history.load(table, every)
        self.history.widen(self.every(min(t + 1, self.end)))

    def restore(self, carries: list[Carry], told: Any) -> None:
        """`told` has the step of each lane's last row that a callback has had. None is for all the rows so far."""
        self.groups = self.layout.restored(carries, self.position)
        for group in self.groups:
            places = np.ix_(*group.places)
            self.history.told[places] = group.carry.last.step if told is None else np.asarray(told)[places]

    def advance(self, until: int) -> bool:
        """Run one chunk toward step `until`; or none, if the iterator has ended."""
        feeder = self.options.feeder
        stack = None if feeder is None else feeder.at(self.t)
        if feeder is not None and stack is None:
            return False
        loops = self._loops_of(self.groups, stack)
        entries = [loop.program.entry for loop in loops.values()]
        for entry in entries:  # so that compiling does not count as running
            entry.wait()
        timed = entries[0]
        sharers = min(len(loops), GROUPS_IN_TIME * devices.workers())
        stop = self._next_stop(min(until, stack.stop) if stack else until, max(int(timed.pace / sharers), 1))
        # A checkpoint holds the run as it would go on, so there the check that ends it comes after the save.
        closes = stop == self.end and self.options.checkpoint is None

        began = time.perf_counter()
        with self.changing():
            ending = self.layout.job.goal.at_the_end if closes else RUNNING
            self.groups = self._run(loops, self.groups, self.history, stop, ending)
            if not self.is_running:
                stop = max(self.t, *(int(np.array(self.groups[i].carry.last.step).max()) for i in loops))
            taken = Progress(1, stop - self.t, time.perf_counter() - began)
            timed.pace = _next_pace(timed.pace, taken.steps * len(loops), taken.seconds, sharers)
            self.progress = Progress(*map(operator.add, self.progress, taken, strict=True))
            self.t = stop
            self.opens = False
        return True

    def closed(self, groups: list[Group], ending: int, history: History | None = None) -> list[Group]:
        """The groups after a check that ends their lanes at step t, with this status unless it finds a better one."""
        history = self.history if history is None else history
        return self._run(self._loops_of(groups, None), groups, history, self.t, ending)

    def _next_stop(self, until: int, steps_in_time: int) -> int:
        """The step at which the next chunk stops, for the time that it takes and the rows that it holds."""
        t = self.t
        steps = devices.agreed(steps_in_time, self.layout.is_sharded)
        block = self.layout.job.block
        if jax.default_backend() != "cpu" and MAX_GROWTH * steps >= block:  # there only a whole block never waits
            steps += -(t + steps) % block
        if self.is_watched:
            steps = min(steps, block, debugging.MOST_STEPS)
        every = max(self.every(t + 1), self.history.every)
        stop = min(until, t + steps, (slot(t, every) + room_for(self.history.row) - 1) * every)
        if isinstance(save_every := self.options.checkpoint and self.options.checkpoint.every, int):
            stop = min(stop, (t // save_every + 1) * save_every)
        if self.options.callback is not None:
            return min(stop, t if self.opens else (t // every + 1) * every)
        if self.options.record_every is None:  # beyond that many rows, their spacing doubles
            return min(stop, ROWS * every)
        return stop

    def _loops_of(self, groups: list[Group], stack: Stack | None) -> dict[int, CompiledLoop]:
        """The loop of each group that is running, by its place."""
        return {i: self._loop_of(group, stack) for i, group in enumerate(groups) if group.is_running}

    def _loop_of(self, group: Group, stack: Stack | None) -> CompiledLoop:
        """A group keeps its loop, unless an iterator's batches or its carry's sharding may have changed."""
        feeder = self.options.feeder
        if group.lanes not in self.loops or feeder is not None or self.layout.is_sharded:
            stack = feeder.idle() if stack is None and feeder is not None else stack
            fetched = None if stack is None else (stack.batches, np.int32(stack.first))
            self.loops[group.lanes] = CompiledLoop(self.compiler, group, fetched, self.history.row)
        return self.loops[group.lanes]

    def _run(
        self, loops: dict[int, CompiledLoop], groups: list[Group], history: History, stop: int, ending: int
    ) -> list[Group]:
        """The groups after a chunk from step t to `stop`. The rows go into `history`."""
        history.widen(self.every(stop))
        calls = []
        for i, loop in loops.items():
            job = loop.lanes.job.first
            spacing = history.every if job.observers.has_batch_means else job.goal.spacing
            span = Span(self.t, stop, self.opens, ending, history.every, spacing)
            watched = functools.partial(debugging.watch, loop, self.compiler.debugging, self.end)
            calls.append(functools.partial(watched if self.is_watched else loop, groups[i].carry, span))

        groups = list(groups)
        prefetch = self.options.feeder.prefetch if self.options.feeder is not None and stop > self.t else None
        for i, (carry, rows) in zip(loops, self.call_all(calls, prefetch), strict=True):
            history.write(rows, groups[i].places)
            if carry.fallback is not None and Status.DIVERGED in np.array(carry.status):
                carry = self.compiler.compile(_fall_back, groups[i].lanes, carry, donate=True)(groups[i].lanes, carry)
            groups[i] = groups[i].holding(carry)
        return groups


def _next_pace(pace: float, steps: int, seconds: float, sharers: int) -> float:
    """The steps for the time of a chunk, after one that took so many `steps` in so many `seconds`."""

    def fitting(time: float) -> float:
        return steps * min(time / max(seconds, 1e-9), MAX_GROWTH)

    wanted = max(fitting(CHUNK_SECONDS), min(fitting(LONGEST_SECONDS), LEAST_STEPS * sharers))
    was_too_long = seconds > CHUNK_SECONDS and steps > 0
    return max(wanted, 1 if was_too_long else pace)
