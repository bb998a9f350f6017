"""Drives `kvferry serve` processes: one with Client, and all the ranks of one side with ClientGroup."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, TypeVar

from kvferry import _core
from kvferry._core import Descriptor, Layout, Lookup, SequenceInfo, Ticket
from kvferry._options import (
    AllocateOptions,
    ClientLookupOptions,
    ClientOptions,
    Duration,
    FetchOptions,
    OfferOptions,
    ReadyOptions,
)
from kvferry._transceiver import as_ticket
from kvferry._waiting import in_thread
from kvferry.errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["Client", "ClientGroup", "SequenceInfo"]

_T = TypeVar("_T")


def _call(function: Callable[..., _T], *arguments: object) -> _T:
    return in_thread(lambda: function(*arguments)).result()


class Client:
    """One server, at "HOST:PORT", alone or after "http://" or "https://". It connects only when a call needs to.

    Beyond loopback it uses HTTPS whatever the scheme, and verifies the server by `secret` or, for a client that has
    only the `token`, by `ca_file`. Only `insecure` allows plain HTTP there. Their defaults are KVFERRY_SECRET or
    KVFERRY_SECRET_FILE, KVFERRY_CA_FILE and KVFERRY_INSECURE.

    Calls are thread-safe and block until the server answers. They raise the server's error, or UnreachableError,
    PeerLostError or TimedOutError if there is no answer.
    """

    def __init__(self, url: str, **options: Unpack[ClientOptions]) -> None:
        self._connection = _core.Connection(url, dict(options))

    def attach(self) -> Layout:
        """Maps the pool of a server on this host, for Layout.tensors. From another container it needs `socket_dir`.

        The server frees the sequences made from now on when the attachment ends, by detach() or by the death of this
        process. The mapping lasts until then, and for as long as the layout or a tensor of it lives.
        """
        return _call(self._connection.attach)

    @property
    def attached(self) -> bool:
        """Turns false when the server drains or dies. Drop the layout and its tensors then."""
        return self._connection.attached()

    def detach(self) -> None:
        self._connection.detach()

    def allocate(self, tokens: object, **options: Unpack[AllocateOptions]) -> SequenceInfo:
        """Blocks for a prompt's token ids, reusing its longest cached prefix, or for a number of unknown tokens."""
        return _call(self._connection.allocate, tokens, dict(options))

    def append(self, id: str, tokens: object) -> SequenceInfo:
        """Adds token ids, or a number of unknown tokens, to be marked or put. Use the tables of the answer."""
        return _call(self._connection.append, id, tokens)

    def truncate(self, id: str, tokens: int) -> SequenceInfo:
        """Keeps the leading `tokens`, as after rejected draft tokens."""
        return _call(self._connection.truncate, id, tokens)

    def fork(self, id: str, *, ttl: Duration | None = None) -> SequenceInfo:
        """A second sequence with the contents of one that is ready."""
        return _call(self._connection.fork, id, ttl)

    def lookup(self, tokens: object, **options: Unpack[ClientLookupOptions]) -> Lookup:
        """The longest prefix that all of one node's `ranks` hold or, with none, that the server's directory finds."""
        return _call(self._connection.lookup, tokens, dict(options))

    def put(self, id: str, data: object, *, start_token: int = 0) -> SequenceInfo:
        """Writes this rank's shard, ordered layer, part, head, token, element, and makes the sequence ready."""
        return _call(self._connection.put, id, data, start_token)

    def get(self, id: str, *, start_token: int = 0) -> bytes:
        """This rank's shard, in the order of put()."""
        return _call(self._connection.get, id, start_token)

    def mark_ready(self, id: str, **options: Unpack[ReadyOptions]) -> SequenceInfo:
        """Says that data written through the mapping is complete. Synchronise the stream that wrote it first."""
        return _call(self._connection.mark_ready, id, dict(options))

    def offer(self, id: str, **options: Unpack[OfferOptions]) -> Ticket:
        """This rank's ticket. `transfer` is the id that the request's ranks share."""
        return _call(self._connection.offer, id, dict(options))

    def fetch(self, ticket: Ticket | str, **options: Unpack[FetchOptions]) -> SequenceInfo:
        """Allocates a sequence, starts to fill it from all context ranks' merged ticket, and returns at once."""
        return _call(self._connection.fetch, as_ticket(ticket), dict(options))

    def wait(self, id: str, timeout: Duration) -> SequenceInfo:
        """Waits up to `timeout` for the sequence to be ready or to fail. With 0 it only reads it."""
        return _call(self._connection.wait, id, timeout, False)

    def wait_for_offer(self, id: str, timeout: Duration) -> SequenceInfo:
        """Waits up to `timeout` for all the sequence's offers to end."""
        return _call(self._connection.wait, id, timeout, True)

    def remove(self, id: str) -> None:
        """Cancels what is in flight and frees the blocks. Does nothing for an unknown id."""
        _call(self._connection.remove, id)

    def renew(self, ticket: Ticket | str) -> None:
        _call(self._connection.renew, as_ticket(ticket))

    def release(self, ticket: Ticket | str) -> None:
        _call(self._connection.release, as_ticket(ticket))

    def descriptor(self) -> Descriptor:
        """For building a ticket before its offer exists."""
        return _call(self._connection.descriptor)

    def status(self) -> dict[str, Any]:
        """The document of GET /v1/status."""
        return dict(json.loads(_call(self._connection.status)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


class ClientGroup:
    """The servers that hold a request, one for each rank. A call goes to all of them at once.

    A request is a list of SequenceInfo in the order of `urls`. If a call fails on some ranks, it raises the first
    one's error once all have answered. allocate(), fork() and fetch() then remove what they made on the others.
    """

    def __init__(self, urls: Iterable[str], **options: Unpack[ClientOptions]) -> None:
        self.ranks = () if isinstance(urls, str) else tuple(Client(url, **options) for url in urls)
        if not self.ranks:
            raise InvalidArgumentError("a group needs a list of at least one URL")

    def allocate(self, tokens: object, **options: Unpack[AllocateOptions]) -> list[SequenceInfo]:
        return self._create(lambda rank: rank.allocate(tokens, **options))

    def append(self, request: Sequence[SequenceInfo], tokens: object) -> list[SequenceInfo]:
        return self._each(request, lambda rank, id: rank.append(id, tokens))

    def truncate(self, request: Sequence[SequenceInfo], tokens: int) -> list[SequenceInfo]:
        return self._each(request, lambda rank, id: rank.truncate(id, tokens))

    def fork(self, request: Sequence[SequenceInfo], *, ttl: Duration | None = None) -> list[SequenceInfo]:
        ids = self._ids(request)
        return self._create(lambda rank: rank.fork(ids[rank], ttl=ttl))

    def lookup(self, tokens: object, **options: Unpack[ClientLookupOptions]) -> Lookup:
        """The first rank asks for all. Give a hit's ticket and the same tokens to fetch()."""
        return self.ranks[0].lookup(tokens, **options)

    def descriptors(self) -> list[Descriptor]:
        """For another group's lookup()."""
        return self._all(Client.descriptor)

    def mark_ready(self, request: Sequence[SequenceInfo], **options: Unpack[ReadyOptions]) -> list[SequenceInfo]:
        return self._each(request, lambda rank, id: rank.mark_ready(id, **options))

    def offer(self, request: Sequence[SequenceInfo], **options: Unpack[OfferOptions]) -> Ticket:
        """Offers under one transfer id, and gives the merged ticket."""
        options["transfer"] = options.get("transfer") or _core.new_transfer_id()
        return Ticket.merge(self._each(request, lambda rank, id: rank.offer(id, **options)))

    def fetch(self, ticket: Ticket | str, **options: Unpack[FetchOptions]) -> list[SequenceInfo]:
        return self._create(lambda rank: rank.fetch(ticket, **options))

    def wait(self, request: Sequence[SequenceInfo], timeout: Duration) -> list[SequenceInfo]:
        """Waits up to `timeout` for every rank to be ready or to fail."""
        return self._each(request, lambda rank, id: rank.wait(id, timeout))

    def wait_for_offer(self, request: Sequence[SequenceInfo], timeout: Duration) -> list[SequenceInfo]:
        return self._each(request, lambda rank, id: rank.wait_for_offer(id, timeout))

    def remove(self, request: Sequence[SequenceInfo]) -> None:
        self._each(request, Client.remove)

    def renew(self, ticket: Ticket | str) -> None:
        self._all(lambda rank: rank.renew(ticket))

    def release(self, ticket: Ticket | str) -> None:
        self._all(lambda rank: rank.release(ticket))

    def ticket(self, transfer: str, tokens: int) -> Ticket:
        """The ticket that offer(transfer=...) will give, for a generation side that fetches first."""
        return Ticket(transfer, tokens, self.descriptors())

    def status(self) -> list[dict[str, Any]]:
        return self._all(Client.status)

    def _all(self, call: Callable[[Client], _T]) -> list[_T]:
        return [answer.result() for answer in _at_once(functools.partial(call, rank) for rank in self.ranks)]

    def _each(self, request: Sequence[SequenceInfo], call: Callable[[Client, str], _T]) -> list[_T]:
        ids = self._ids(request)
        return self._all(lambda rank: call(rank, ids[rank]))

    def _ids(self, request: Sequence[SequenceInfo]) -> dict[Client, str]:
        if len(request) != len(self.ranks):
            raise InvalidArgumentError(f"the request has {len(request)} sequences, for {len(self.ranks)} ranks")
        return {rank: sequence.id for rank, sequence in zip(self.ranks, request, strict=True)}

    def _create(self, call: Callable[[Client], SequenceInfo]) -> list[SequenceInfo]:
        answers = _at_once(functools.partial(call, rank) for rank in self.ranks)
        if any(answer.exception() for answer in answers):
            for rank, answer in zip(self.ranks, answers, strict=True):
                # If this fails too, the server expires the sequence.
                with contextlib.suppress(Error):
                    rank.remove(answer.result().id)
        return [answer.result() for answer in answers]


def _at_once(calls: Iterable[Callable[[], _T]]) -> list[futures.Future[_T]]:
    answers = [in_thread(call) for call in calls]
    futures.wait(answers)
    return answers
