"""From a runner at its start to its result, through whatever interrupts it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from jaxgd.drivers.checkpoint.resume import Checkpoint
from jaxgd.drivers.host.groups import Group
from jaxgd.drivers.host.history import History
from jaxgd.drivers.host.hooks import ProgressBar, call_back
from jaxgd.drivers.host.interrupts import ctrl_c_deferred
from jaxgd.drivers.host.runner import Hook, Runner
from jaxgd.drivers.result import Result
from jaxgd.drivers.stopping import Status


def execute[R: Result](
    runner: Runner,
    loop: Callable[[Runner, Sequence[Hook]], None],
    result_of: Callable[[list[Group], History], R],
    checkpoint: Checkpoint | None,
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

    def save_if_due(runner: Runner) -> None:
        """Save the run, with the result that it would have if it ended here."""
        if checkpoint is not None and runner.t < runner.end and checkpoint.is_due():
            with ctrl_c_deferred():
                history = runner.history.copy()
                ended = runner.closed([group.copied() for group in runner.groups], Status.OUT_OF_STEPS, history)
                checkpoint.save(result_of(ended, history), runner.groups)

    if runner.options.feeder is not None:
        runner.options.feeder.begin(runner.t, runner.end, skip=0 if checkpoint is None else runner.t)
    with keeping_exception(), contextlib.closing(ProgressBar()) as progress_bar:
        call_back(runner)  # an exception may have kept some of a checkpoint's last rows from it
        loop(runner, [call_back, save_if_due, progress_bar])

    unended = None if checkpoint is None or runner.opens else runner.groups
    with keeping_exception(), runner.changing():
        ending = Status.OUT_OF_STEPS if interrupts and runner.t < runner.end else runner.layout.job.goal.at_the_end
        runner.groups = runner.closed([group.copied() for group in unended] if unended else runner.groups, ending)
    if not interrupts:
        with keeping_exception():
            call_back(runner)
    with keeping_exception(), runner.changing():
        result = result_of(runner.groups, runner.history)
    if checkpoint is not None and unended is not None:
        with keeping_exception(), ctrl_c_deferred():
            checkpoint.save(result, unended)

    if not interrupts:
        return result
    interrupts[-1].result = result  # type: ignore[attr-defined]
    raise interrupts[-1]
