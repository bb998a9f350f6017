"""Waits that Ctrl-C can interrupt, from native calls that it cannot."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from kvferry import _core
from kvferry._options import Duration

_T = TypeVar("_T")

_SLICE_SECONDS = 0.05


def slices(timeout: Duration | None) -> Iterator[float]:
    """Short timeouts that add up to `timeout`, which is endless if None. There is at least one."""
    deadline = math.inf if timeout is None else time.monotonic() + _core.to_seconds(timeout)
    while True:
        yield max(0.0, min(deadline - time.monotonic(), _SLICE_SECONDS))
        if time.monotonic() >= deadline:
            return


def in_thread(call: Callable[[], _T]) -> Future[_T]:
    """Starts a call that cannot be cut into slices, on a thread that does not hold up the interpreter's exit."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="kvferry", daemon=True).start()
    return future
