"""The processes of one set-up, one for each rank."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from . import worker
from .cases import CONTEXT, GENERATION, Rank, Workload
from .libraries.base import Setup, active_side


class MeasurementError(RuntimeError):
    """A library failed, hung or delivered wrong bytes."""


@dataclass(frozen=True)
class Sample:
    bytes: int
    seconds: float
    wire_bytes: int | None = None
    """None if the library sends the bytes as they are."""


class RankProcesses:
    """Starts its processes at once, so that several set-ups load their libraries together."""

    def __init__(self, setup: Setup, workload: Workload, gpu: bool, timeout: float) -> None:
        self.setup = setup
        self._workload = workload
        self._requests = range(len(workload.request_blocks))
        self._timeout = timeout
        self._ranks = {side: workload.case.ranks(side) for side in (CONTEXT, GENERATION)}
        self._log = tempfile.NamedTemporaryFile("r", errors="replace", prefix="kvferry-peers-")  # noqa: SIM115
        self._pipes: dict[Rank, Connection] = {}
        self._processes = []
        self._failure = ""
        spawn = multiprocessing.get_context("spawn")
        for rank in self._ranks[CONTEXT] + self._ranks[GENERATION]:
            self._pipes[rank], theirs = spawn.Pipe()
            process = spawn.Process(target=worker.run, args=(setup, workload, rank, gpu, theirs, self._log.name))
            process.start()
            theirs.close()
            self._processes.append(process)

    def connect(self) -> None:
        with self._turn():
            endpoints = dict(zip(self._pipes, self._call(self._pipes, "endpoint"), strict=True))
            for rank in self._pipes:
                others = [other for other in endpoints if other.side != rank.side and rank.shared_heads(other)]
                self._send([rank], "connect", {other: endpoints[other] for other in others})
            self._receive(self._pipes, "connect")

    def describe(self) -> dict[str, Any]:
        with self._turn():
            return dict(self._call(self._ranks[GENERATION][:1], "describe")[0])

    def warm_up(self, operation: str, share: float) -> float:
        """Seconds to move the workload once. It is no result, and so is not checked."""
        with self._turn():
            return sum(self._move(index, share, operation, checked=False) for index in self._requests)

    def sample(self, operation: str, share: float, count: int) -> list[Sample]:
        size = sum(self._workload.blocks(index, share) for index in self._requests) * self._workload.case.block_bytes
        samples = []
        with self._turn():
            for _ in range(count):
                seconds = sum(self._move(index, share, operation, checked=True) for index in self._requests)
                on_wire = self._call(self._ranks[GENERATION], "wire_bytes")
                samples.append(Sample(size, seconds, None if None in on_wire else sum(on_wire)))
        return samples

    def close(self) -> None:
        # A library that is suspended or stuck cannot be asked to stop.
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes = []
        self._log.close()

    def _move(self, index: int, share: float, operation: str, *, checked: bool) -> float:
        active = self._ranks[active_side(operation)]
        passive = [rank for rank in self._pipes if rank not in active]
        offers = self._call(passive, "offer", index, share)
        self._call(active, "prepare", index, share, operation, offers)
        if checked:
            self._call(self._ranks[GENERATION], "poison")
        self._call(passive, "set_serving", True)
        spans = self._call(active, "move")
        self._call(passive, "set_serving", False)
        if checked and (wrong := sum(self._call(self._ranks[GENERATION], "check", index, share))):
            raise MeasurementError(f"{wrong} bytes were wrong")
        return float(max(end for _, end in spans) - min(began for began, _ in spans))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Peers have threads that spin when idle, and would take cores from whichever library runs next."""
        if self._failure:
            raise MeasurementError(self._failure)
        self._signal(signal.SIGCONT)
        try:
            yield
        except MeasurementError as error:
            self._failure = str(error)
            self.close()
            raise
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for process in self._processes:
            if self.setup.node.is_peer and process.pid and process.is_alive():
                os.kill(process.pid, number)

    def _call(self, ranks: Iterable[Rank], method: str, *arguments: object) -> list[Any]:
        self._send(ranks, method, *arguments)
        return self._receive(ranks, method)

    def _send(self, ranks: Iterable[Rank], method: str, *arguments: object) -> None:
        for rank in ranks:
            # The next _receive() reports a process that has ended.
            with contextlib.suppress(ConnectionError):
                self._pipes[rank].send((method, arguments))

    def _receive(self, ranks: Iterable[Rank], method: str) -> list[Any]:
        replies = []
        for rank in ranks:
            pipe = self._pipes[rank]
            ready = wait([pipe, *(process.sentinel for process in self._processes)], self._timeout)
            if not ready:
                raise self._error(f"{rank.name} did not finish '{method}' in {self._timeout:g} s")
            try:
                if pipe not in ready:
                    raise EOFError
                replies.append(pipe.recv())
            except (EOFError, ConnectionError):
                raise self._error(f"a process ended during '{method}'") from None
        return replies

    def _error(self, what: str) -> MeasurementError:
        # A dying process closes its pipe before it has printed why.
        wait([process.sentinel for process in self._processes], 1)
        last_lines = [line.strip()[:300] for line in self._log.read().splitlines()[-4:]]
        return MeasurementError(" | ".join([what, *last_lines]))
