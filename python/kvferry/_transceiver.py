"""Transceiver and Transfer."""

from __future__ import annotations

import contextlib
import os
import select
import weakref
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, overload

from kvferry import _core
from kvferry._awaiting import outcome_of
from kvferry._core import Blocks, Descriptor, Layout, Lookup, Outcome, Prefixes, Route, Status, Ticket
from kvferry._options import Duration, LookupOptions, Stream, TransceiverOptions
from kvferry._waiting import in_thread, slices
from kvferry.errors import UnsupportedError

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class _ForkGuard:
    """UCX and CUDA keep threads for the whole process, so a child forked while they run cannot start its own."""

    def __init__(self) -> None:
        self.transceivers: weakref.WeakSet[Transceiver] = weakref.WeakSet()
        self.tripped = False
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.tripped |= any(each._node.is_open for each in self.transceivers)


_fork_guard = _ForkGuard()


def _close(node: _core.Node) -> None:
    node.close()
    if not _fork_guard.tripped:
        _core.release_dropped()


def as_ticket(ticket: Ticket | str) -> Ticket:
    return Ticket.parse(ticket) if isinstance(ticket, str) else ticket


class Transfer:
    """One offer or fetch. `await transfer` gives its outcome. Dropping it does not affect the transfer."""

    def __init__(self, transceiver: Transceiver, handle: _core.Handle) -> None:
        self._transceiver = transceiver
        self._handle = handle

    @property
    def kind(self) -> str:
        """Either "offer" or "fetch"."""
        return self._handle.kind

    @property
    def ticket(self) -> Ticket:
        """For an offer, this rank's ticket. For a fetch, the one it was given."""
        return self._handle.ticket

    @overload
    def wait(self, timeout: None = None) -> Outcome: ...
    @overload
    def wait(self, timeout: Duration) -> Outcome | None: ...
    def wait(self, timeout: Duration | None = None) -> Outcome | None:
        """The outcome, or None if there is none within `timeout`. Once this has returned it, poll() will not.

        An interrupted wait, like a cancelled await, leaves the transfer running.
        """
        with contextlib.closing(self._handle.watch()):
            return next(filter(None, map(self._handle.wait, slices(timeout))), None)

    def __await__(self) -> Generator[Any, None, Outcome]:
        return self._wait_async().__await__()

    async def _wait_async(self) -> Outcome:
        # This frame keeps the transceiver from being collected, and so closed, during the wait.
        return await outcome_of(self._handle)

    def cancel(self) -> None:
        """Stops new copies. The blocks are free only once there is an outcome."""
        self._handle.cancel()

    def release(self) -> None:
        """For an offer: ends it with success as soon as nobody is fetching it."""
        self._handle.release()

    def mark_ready(
        self,
        *,
        layers: range | int | None = None,
        tokens: int | None = None,
        after: Stream | None = None,
        payload: bytes | None = None,
        blocks: Iterable[object] = (),
    ) -> None:
        """For a streaming offer: the leading `tokens` of these layers may move. Both default to all.

        Give the payload no later than with the last data. `blocks` has, for each group, the ids that extend its table.
        """
        self._handle.mark_ready(layers, tokens, after, payload, blocks)

    def wait_for_layer(self, layer: int, timeout: Duration | None = None) -> bool:
        """For a fetch: whether the layer is in the blocks within `timeout`. Raises the fetch's error if it failed."""
        return any(self._handle.wait_for_layer(layer, seconds) for seconds in slices(timeout))


class Transceiver:
    """One rank's end of every transfer: it offers requests from its cache and fetches requests into it.

    All calls are thread-safe. A call that is wrong in itself raises and starts nothing. Otherwise the transfer has
    exactly one outcome, by its deadline, and until then the caller must neither write to nor reuse its blocks.

    Transfers of GPU memory wait for the work queued on `after`, which is PyTorch's current stream by default.
    The transceiver closes when it is collected, and at exit.
    """

    def __init__(self, layout: Layout, **options: Unpack[TransceiverOptions]) -> None:
        if _fork_guard.tripped:
            raise UnsupportedError(
                "this process was forked from one with an open transceiver, and cannot start another: "
                "use multiprocessing's 'spawn' or 'forkserver' method"
            )
        self._node = _core.Node(layout, dict(options))
        _fork_guard.transceivers.add(self)
        weakref.finalize(self, _close, self._node)

    @property
    def layout(self) -> Layout:
        return self._node.layout

    @property
    def descriptor(self) -> Descriptor:
        return self._node.descriptor

    @property
    def listen_address(self) -> str:
        """The HOST:PORT that was bound."""
        return self._node.listen_address

    def offer(
        self,
        id: str,
        blocks: Blocks,
        *,
        after: Stream | None = None,
        lease: Duration | None = None,
        payload: bytes = b"",
        streaming: bool = False,
        hold: bool = False,
        tag: str = "",
    ) -> Transfer:
        """Holds `blocks` until all generation ranks have fetched or released them, or the lease ends.

        An id serves one offer only. A streaming offer's data moves as Transfer.mark_ready announces it.
        With `hold`, fetches do not end the offer and only a release does. `tag` comes back in the outcome.
        """
        return Transfer(self, self._node.offer(id, blocks, after, lease, payload, streaming, hold, tag))

    def fetch(
        self,
        ticket: Ticket | str,
        blocks: Blocks,
        *,
        skip_tokens: int = 0,
        after: Stream | None = None,
        timeout: Duration | None = None,
        tag: str = "",
        prefetch: bool = False,
    ) -> Transfer:
        """Fills this rank's shard of the request, past `skip_tokens`. If the offer does not exist yet, it waits.

        A `prefetch` moves only while no other fetch of this rank does.
        """
        return Transfer(self, self._node.fetch(as_ticket(ticket), blocks, skip_tokens, after, timeout, tag, prefetch))

    def serve_prefixes(self, prefixes: Prefixes | None) -> None:
        """Lets peers look up and fetch KvCacheManager.prefixes() of the manager that has this layout. None stops it."""
        self._node.serve_prefixes(prefixes)

    def lookup(self, tokens: object, ranks: Iterable[Descriptor | str], **options: Unpack[LookupOptions]) -> Lookup:
        """Asks one node's ranks to offer the longest prefix that all of them hold. A dead or slow peer is a miss."""
        return in_thread(lambda: self._node.lookup(tokens, ranks, dict(options))).result()

    def renew(self, ticket: Ticket | str) -> None:
        """Restarts the leases of the offers that this rank would fetch. Best effort, with no outcome."""
        self._node.renew(as_ticket(ticket))

    def release(self, ticket: Ticket | str) -> None:
        """Tells those offers that this rank will not fetch them. Best effort, with no outcome."""
        self._node.release(as_ticket(ticket))

    def poll(self, timeout: Duration | None = 0) -> list[Outcome]:
        """Takes the outcomes that no wait or await has had or is waiting for, after up to `timeout` for the first."""
        for seconds in slices(timeout):
            outcomes = self._node.poll()
            if not outcomes and seconds > 0 and self._node.is_open:
                readable = select.poll()
                readable.register(self.fileno(), select.POLLIN)
                readable.poll(1000 * seconds)
                outcomes = self._node.poll()
            if outcomes or not self._node.is_open:
                return outcomes
        return []

    def fileno(self) -> int:
        """For a selector: readable when poll() may have something to return. Do not read or close it."""
        return self._node.poll_fd

    def probe(self, address: str, timeout: Duration = 10) -> Route:
        """Connects to a peer and tells the route that a fetch would take, or raises what it would fail with."""
        return in_thread(lambda: self._node.probe(address, timeout)).result()

    def status(self) -> Status:
        return self._node.status()

    def check(self) -> None:
        """Raises the unexpected error that has stopped this transceiver for good, if there is one."""
        self._node.check()

    def drain(self, timeout: Duration | None = None) -> bool:
        """Refuses new transfers, and serves the others for up to `timeout`. Returns whether all have ended."""
        return any(self._node.drain(seconds) for seconds in slices(timeout))

    def close(self) -> None:
        """Ends the remaining transfers with ClosedError. Their outcomes can still be had."""
        _close(self._node)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
