"""Work on other threads, none of which outlives the call that started it.

They are plain threads, since a `ThreadPoolExecutor` refuses work once the main thread has ended.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import jax

from jaxgd import _internals

# The settings that belong to a thread, and that bear on a program once it has been traced.
_SETTINGS = {
    "enable_x64": jax.enable_x64,
    "default_device": jax.default_device,
    "debug_nans": jax.debug_nans,
    "debug_infs": jax.debug_infs,
}


def start[T](scope: contextlib.ExitStack, calls: Sequence[Callable[[], T]], threads: int = 1) -> list[Future[T]]:
    """Begin the `calls`, in order, under this thread's settings of JAX. `scope` waits for those that have begun."""
    settings = {name: _internals.setting(name) for name in _SETTINGS}
    futures: list[Future[T]] = [Future() for _ in calls]
    waiting = collections.deque(zip(calls, futures, strict=True))

    def work() -> None:
        with contextlib.ExitStack() as stack, contextlib.suppress(IndexError):  # which says that no call is left
            for name, value in settings.items():
                stack.enter_context(_SETTINGS[name](value))
            while True:
                _fulfil(*waiting.popleft())

    for _ in range(min(threads, len(calls))):
        thread = threading.Thread(target=work, name="jaxgd")
        thread.start()
        scope.callback(thread.join)
    return futures


def _fulfil[T](call: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
