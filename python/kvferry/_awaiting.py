"""Awaits a transfer's outcome, with one descriptor for each event loop however many transfers it waits for."""

import asyncio
import contextlib
import itertools

from kvferry._core import Handle, Notifier, Outcome


class _LoopWaiters:
    def __init__(self) -> None:
        self.notifier = Notifier()
        self.futures: dict[int, asyncio.Future[None]] = {}

    def wake(self) -> None:
        for key in self.notifier.take():
            if (future := self.futures.get(key)) is not None and not future.done():
                future.set_result(None)


_waiters: dict[asyncio.AbstractEventLoop, _LoopWaiters] = {}
_keys = itertools.count()


async def outcome_of(handle: Handle) -> Outcome:
    loop = asyncio.get_running_loop()
    if (waiters := _waiters.get(loop)) is None:
        waiters = _waiters[loop] = _LoopWaiters()
        loop.add_reader(waiters.notifier.fd, waiters.wake)
    key = next(_keys)
    ended = waiters.futures[key] = loop.create_future()
    try:
        with contextlib.closing(handle.watch(waiters.notifier, key)):
            while (outcome := handle.wait(0)) is None:
                await ended
            return outcome
    finally:
        del waiters.futures[key]
        if not waiters.futures:
            loop.remove_reader(_waiters.pop(loop).notifier.fd)
