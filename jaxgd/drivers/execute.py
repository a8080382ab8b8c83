"""From a runner at its start to its result, through whatever interrupts it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

from jaxgd.drivers.checkpoint.call import Call
from jaxgd.drivers.checkpoint.saver import Saver
from jaxgd.drivers.host.groups import Group
from jaxgd.drivers.host.history import History
from jaxgd.drivers.host.hooks import NanScores, ProgressBar, call_back
from jaxgd.drivers.host.interrupts import ctrl_c_deferred
from jaxgd.drivers.host.runner import Hook, Runner
from jaxgd.drivers.result import Result
from jaxgd.drivers.stopping import Status


def execute[R: Result](
    runner: Runner,
    loop: Callable[[Runner, Sequence[Hook]], None],
    result_of: Callable[[list[Group], History], R],
    call: Call,
) -> R:
    """Run `loop`, which is `drive` or a loop around it, end the lanes that it leaves running, and make the result.

    An exception from outside the chunks ends the run too. It is raised again, with the result as `.result`.
    """
    interrupts: list[BaseException] = []

    @contextlib.contextmanager
    def keeping_exception() -> Iterator[None]:
        try:
            yield
        except BaseException as interrupt:
            if not runner.is_intact:  # it has cost the carries
                raise
            interrupts.append(interrupt)

    saver = None if runner.options.checkpoint is None else Saver(runner, call, result_of)
    if saver is not None:
        runner.compiler.enter_context(saver.resumed())
    if runner.options.feeder is not None:
        runner.options.feeder.begin(runner.t, runner.end, skip=runner.t - runner.first_step)
    with keeping_exception(), contextlib.closing(ProgressBar()) as progress_bar:
        call_back(runner)  # an exception may have kept some of a checkpoint's last rows from it
        loop(runner, [hook for hook in (call_back, NanScores(), saver, progress_bar) if hook is not None])

    has_run_dry = runner.options.feeder is not None and runner.is_running and runner.t < runner.end
    unended = None if saver is None or runner.opens else runner.groups
    with keeping_exception(), runner.changing():
        ending = Status.OUT_OF_STEPS if interrupts and runner.t < runner.end else runner.layout.job.goal.at_the_end
        runner.groups = runner.closed([group.copied() for group in unended] if unended else runner.groups, ending)
    if not interrupts:
        with keeping_exception():
            call_back(runner)
    with keeping_exception(), runner.changing():
        result = result_of(runner.groups, runner.history)
    if saver is not None and unended is not None:
        with keeping_exception(), ctrl_c_deferred():
            saver.save(result, unended)

    if not interrupts:
        if has_run_dry:
            warnings.warn(
                f"data ran out of batches after {runner.t} of the run's {runner.end} steps. For more passes, give a "
                "loader that can be iterated again, and not an iterator over it",
                stacklevel=3,
            )
        return result
    interrupts[-1].result = result  # type: ignore[attr-defined]
    raise interrupts[-1]
