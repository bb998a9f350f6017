"""How the generation side learns the context ranks' addresses, from the bootstrap address in each request.

Each rank registers a ticket for no request, with its group in the id. With a secret it is sealed, as a vLLM ticket is,
since the bootstrap address comes from the API's client and whatever answers there names addresses to dial.
"""

import contextlib
import http.client
import json
import re
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from kvferry._core import Descriptor, Ticket
from kvferry._serving.handover import Seals, Terms, ticket_in
from kvferry._waiting import in_thread
from kvferry.errors import Error, InvalidArgumentError, MismatchError, UnreachableError
from kvferry.sglang._facts import Place
from kvferry.sglang._sglang import BaseKVBootstrapServer

_RANKS = "/kvferry/ranks"
_TICKET = re.compile(r"/kvferry/ticket\?room=(\d{1,20})&tokens=(\d{1,9})")
_GROUP = re.compile(r"group-(\d{1,6})-of-(\d{1,6})")
_MOST_BYTES = 16 << 20
_CALL_SECONDS = 10
_REGISTRATION_SECONDS = 300

# No server restarts as fast as this, so a request never gets the addresses of a server's earlier life.
_FRESH_SECONDS = 1.0


def transfer_id(room: int) -> str:
    return f"room-{room}"


def _terms(lease: float) -> Terms:
    return Terms(lease, held_back=0, drafter=False, media="", members=[[0, 0]])


@dataclass(frozen=True)
class ContextServer:
    groups: list[list[Descriptor]]
    lease: float

    @staticmethod
    def of(entries: list[dict[str, Any]], seals: Seals) -> "ContextServer":
        """Raises UnreachableError unless the entries are those of all its ranks."""
        found: dict[int, dict[int, Descriptor]] = {}
        count, lease = 1, 0.0
        for entry in entries:
            group, count, descriptor, lease = _open(entry, seals)
            found.setdefault(group, {})[descriptor.rank] = descriptor
        groups = [[ranks[rank] for rank in sorted(ranks)] for _, ranks in sorted(found.items())]
        if len(groups) != count or any(len(ranks) != ranks[0].topology.ranks for ranks in groups):
            raise UnreachableError("the context server is still starting")
        return ContextServer(groups, lease)


def _open(entry: dict[str, Any], seals: Seals) -> tuple[int, int, Descriptor, float]:
    ticket = ticket_in(entry)
    lease = seals.open(entry, Terms).lease
    place = _GROUP.fullmatch(ticket.id)
    if place is None:
        raise InvalidArgumentError("it is not a rank's registration")
    return int(place[1]), int(place[2]), ticket.ranks[0], lease


class BootstrapServer(BaseKVBootstrapServer):
    """Runs beside the context side's HTTP server."""

    def __init__(self, host: str, port: int) -> None:
        self._seals = Seals()
        self._entries: dict[tuple[int, int], dict[str, Any]] = {}
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            timeout = _CALL_SECONDS

            def do_GET(self) -> None:
                try:
                    length = min(max(0, int(self.headers.get("Content-Length", 0))), 1 << 16)
                    status, body = answer(self.command, self.path, self.rfile.read(length))
                except UnreachableError as error:
                    status, body = HTTPStatus.SERVICE_UNAVAILABLE, str(error)
                except (Error, ValueError) as error:
                    status, body = HTTPStatus.BAD_REQUEST, str(error)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            do_PUT = do_GET  # noqa: N815

            def log_message(self, *arguments: object) -> None:
                pass

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            request_queue_size = socket.SOMAXCONN

        self._server = Server((host, port), Handler)
        threading.Thread(target=self._server.serve_forever, name="kvferry-bootstrap", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, method: str, path: str, body: bytes) -> tuple[HTTPStatus, object]:
        if (method, path) == ("PUT", _RANKS):
            entry = json.loads(body)
            group, _, descriptor, _ = _open(entry, self._seals)
            # A rank registers once in its server's life, so a later entry could only be a replay.
            if self._entries.setdefault((group, descriptor.rank), entry) != entry:
                return HTTPStatus.CONFLICT, "another server's rank has registered at this bootstrap port"
            return HTTPStatus.OK, "registered"
        if path == _RANKS:
            return HTTPStatus.OK, list(self._entries.values())
        if asked := _TICKET.fullmatch(path):
            # The `kv_transfer_params` with which vLLM fetches a room's prompt.
            server, room = ContextServer.of(list(self._entries.values()), self._seals), int(asked[1])
            ticket = Ticket(transfer_id(room), int(asked[2]), server.groups[room % len(server.groups)])
            return HTTPStatus.OK, self._seals.close(ticket, _terms(server.lease))
        return (HTTPStatus.OK, "ok") if path == "/health" else (HTTPStatus.NOT_FOUND, "this is kvferry's back end")


@contextlib.contextmanager
def _shutting(held: socket.socket) -> Iterator[None]:
    """Shuts the socket down, and raises TimeoutError, if the block takes longer than a call may."""
    late = threading.Event()

    def shut() -> None:
        late.set()
        with contextlib.suppress(OSError):
            held.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(_CALL_SECONDS, shut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
    if late.is_set():
        raise TimeoutError("timed out")


def _call(address: str, method: str, body: object = None) -> Any:
    try:
        connection = http.client.HTTPConnection(address, timeout=_CALL_SECONDS)
        try:
            connection.connect()
            # The socket's own timeout starts again with every byte.
            with connection.sock.dup() as held, _shutting(held):
                connection.request(method, _RANKS, None if body is None else json.dumps(body))
                response = connection.getresponse()
                status, text = response.status, response.read(_MOST_BYTES)
        finally:
            connection.close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UnreachableError(f"the bootstrap server at {address} does not answer: {error}") from None
    try:
        if status == HTTPStatus.OK:
            return json.loads(text)
    except (ValueError, RecursionError):
        pass
    raise MismatchError(
        f"the bootstrap server at {address} answers with status {status}: give each context server a bootstrap port of "
        "its own, and --disaggregation-transfer-backend kvferry"
    )


def register(address: str, place: Place, descriptor: Descriptor, lease: float, seals: Seals) -> None:
    entry = seals.close(Ticket(f"group-{place.group}-of-{place.groups}", 1, [descriptor]), _terms(lease))
    deadline = time.monotonic() + _REGISTRATION_SECONDS
    while True:
        try:
            _call(address, "PUT", entry)
            return
        except UnreachableError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


class Directory:
    """Looks context servers up beside the scheduler's thread, at most once a second for each."""

    def __init__(self, seals: Seals) -> None:
        self._seals = seals
        self._lookups: dict[str, tuple[float, Future[ContextServer]]] = {}

    def find(self, address: str) -> Future[ContextServer]:
        now = time.monotonic()
        self._lookups = {key: each for key, each in self._lookups.items() if now - each[0] < _FRESH_SECONDS}
        if address not in self._lookups:
            self._lookups[address] = now, in_thread(lambda: self._look_up(address))
        return self._lookups[address][1]

    def _look_up(self, address: str) -> ContextServer:
        entries = _call(address, "GET")
        if not isinstance(entries, list):
            raise MismatchError(f"{address} is not the bootstrap server of kvferry's back end")
        return ContextServer.of(entries, self._seals)
