"""Hands each outcome to whoever waits for or awaits its transfer, and the rest to poll()."""

import asyncio
import contextlib
import os
import select
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from kvferry._core import Handle, Node, Outcome
from kvferry._options import Duration
from kvferry._waiting import slices
from kvferry.errors import ClosedError


def _identity(outcome: Outcome) -> tuple[str, str, float]:
    # A retried fetch has the kind and id of the one before.
    return outcome.kind, outcome.id, outcome.elapsed


@dataclass(eq=False)
class _Claim:
    """A wait or an await in progress."""

    handle: Handle
    woken: asyncio.Future[None] | None = None
    outcome: Outcome | None = None


class Mailbox:
    """Owns the native transceiver, whose one queue of outcomes an event loop has to empty in order to sleep."""

    def __init__(self, node: Node) -> None:
        self._node: Node | None = node
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._unclaimed: dict[tuple[str, str, float], Outcome] = {}
        self._claims: dict[tuple[str, str], list[_Claim]] = {}
        self._readers: dict[asyncio.AbstractEventLoop, tuple[int, int]] = {}  # A descriptor, and how many use it.

        # Readable while either queue holds something.
        self._has_unclaimed = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._signalled = False
        self._epoll = select.epoll()
        self._epoll.register(self._has_unclaimed, select.EPOLLIN)
        self._epoll.register(node.poll_fd, select.EPOLLIN)
        weakref.finalize(self, os.close, self._has_unclaimed).atexit = False

    @property
    def node(self) -> Node:
        self._require_process()
        if (node := self._node) is None:
            raise ClosedError("the transceiver is closed")
        return node

    @property
    def is_open(self) -> bool:
        return self._node is not None

    def __len__(self) -> int:
        return len(self._unclaimed)

    def fileno(self) -> int:
        return self._epoll.fileno()

    def poll(self, timeout: Duration | None) -> list[Outcome]:
        self._require_process()
        for seconds in slices(timeout):
            outcomes = self._take_unclaimed()
            if not outcomes and seconds > 0 and self.is_open and self._epoll.poll(seconds):
                outcomes = self._take_unclaimed()
            if outcomes or not self.is_open:
                return outcomes
        return []

    def wait(self, handle: Handle, timeout: Duration | None) -> Outcome | None:
        with self._claimed(_Claim(handle)) as claim:
            for seconds in slices(timeout):
                if (outcome := handle.wait(seconds)) is not None:
                    claim.outcome = outcome
                    break
        return claim.outcome

    async def wait_async(self, handle: Handle) -> Outcome:
        loop = asyncio.get_running_loop()
        with self._claimed(_Claim(handle)) as claim, self._reading(loop):
            while True:
                claim.woken = loop.create_future()
                if (outcome := handle.wait(0)) is not None:
                    claim.outcome = outcome
                    return outcome
                await claim.woken

    def close(self) -> None:
        # A forked child shares the descriptors with its parent, and must leave them alone.
        if os.getpid() != self._process or (node := self._node) is None:
            return
        node.close()
        with self._lock:
            if self._node is not None:
                self._sort()
                self._epoll.unregister(node.poll_fd)
                self._node = None

    def _require_process(self) -> None:
        if os.getpid() != self._process:
            raise ClosedError("the transceiver was made before fork(), and works only in the parent process")

    def _take_unclaimed(self) -> list[Outcome]:
        with self._lock:
            self._sort()
            outcomes = list(self._unclaimed.values())
            self._unclaimed.clear()
            self._update_signal()
            return outcomes

    def _sort(self) -> None:
        """Empties the native queue."""
        with self._lock:
            for outcome in self._node.poll() if self._node is not None else ():
                if not self._deliver(outcome):
                    self._unclaimed[_identity(outcome)] = outcome
            self._update_signal()

    def _deliver(self, outcome: Outcome) -> bool:
        """Gives an outcome to the claims on its transfer, and tells whether there are any."""
        delivered = False
        for claim in self._claims.get((outcome.kind, outcome.id), ()):
            own = claim.handle.wait(0)
            if own is not None:
                claim.outcome = own
                delivered |= _identity(own) == _identity(outcome)
                if claim.woken is not None:
                    _wake(claim.woken)
        return delivered

    def _update_signal(self) -> None:
        if self._unclaimed and not self._signalled:
            os.eventfd_write(self._has_unclaimed, 1)
        elif self._signalled and not self._unclaimed:
            os.eventfd_read(self._has_unclaimed)
        self._signalled = bool(self._unclaimed)

    @contextlib.contextmanager
    def _claimed(self, claim: _Claim) -> Iterator[_Claim]:
        self._require_process()
        key = claim.handle.kind, claim.handle.ticket.id
        with self._lock:
            self._claims.setdefault(key, []).append(claim)
        returned = False
        try:
            yield claim
            returned = True
        finally:
            with self._lock:
                self._claims[key].remove(claim)
                if not self._claims[key]:
                    del self._claims[key]
                if claim.outcome is not None:
                    self._settle(claim.outcome, returned=returned)

    def _settle(self, outcome: Outcome, *, returned: bool) -> None:
        # A native wait takes the outcome off the native queue, so nothing else would wake the transfer's other claims.
        claimed = self._deliver(outcome)
        if returned:
            self._unclaimed.pop(_identity(outcome), None)
        elif not claimed:
            self._unclaimed[_identity(outcome)] = outcome
        self._update_signal()

    @contextlib.contextmanager
    def _reading(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Has the loop sort outcomes as they come, for as long as any of its tasks is in here."""
        if (node := self._node) is None:
            yield
            return
        descriptor, users = self._readers.get(loop, (-1, 0))
        if users == 0:
            # A duplicate, since the original goes with the native transceiver.
            descriptor = os.dup(node.poll_fd)
            loop.add_reader(descriptor, self._sort)
        self._readers[loop] = descriptor, users + 1
        try:
            yield
        finally:
            descriptor, users = self._readers.pop(loop)
            if users > 1:
                self._readers[loop] = descriptor, users - 1
            else:
                loop.remove_reader(descriptor)
                os.close(descriptor)


def _wake(future: asyncio.Future[None]) -> None:
    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    with contextlib.suppress(RuntimeError):  # The loop is closed.
        future.get_loop().call_soon_threadsafe(resolve)
