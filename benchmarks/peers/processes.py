"""The processes of one set-up, one for each rank."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any

from . import engine, worker
from .cases import CONTEXT, GENERATION, Rank, Workload
from .libraries.base import TIMEOUT, Pairing, Placement, Setup, active_side

# A turn has several samples only if they are short, and checking them is quick.
_TURN_MOVING_SECONDS = 0.04
_TURN_SECONDS = 0.4
_MOST_SAMPLES_IN_A_TURN = 20


class MeasurementError(RuntimeError):
    """A library failed, hung or delivered wrong bytes."""


@dataclass(frozen=True)
class Sample:
    bytes: int
    seconds: float
    wire_bytes: int | None = None
    """None if the library sends the bytes as they are."""
    engine_lost_seconds: float | None = None


class RankProcesses:
    """Serves several workloads that have the same ranks, since starting a process can take longer than a row."""

    def __init__(self, setup: Setup, workloads: Sequence[Workload], pairing: Pairing, timeout: float) -> None:
        self.setup = setup
        self.failure = ""
        self._timeout = timeout
        self._ranks = {side: workloads[0].case.ranks(side) for side in (CONTEXT, GENERATION)}
        self._log = tempfile.NamedTemporaryFile("r", errors="replace", prefix="kvferry-peers-")  # noqa: SIM115
        self._pipes: dict[Rank, Connection] = {}
        self._processes = []
        self._connected = False
        spawn = multiprocessing.get_context("spawn")
        for rank in self._ranks[CONTEXT] + self._ranks[GENERATION]:
            size = max(each.pool_bytes(each.case.ranks(rank.side)[rank.index]) for each in workloads)
            place = Placement(rank.side, rank.index, rank.side in pairing.gpu_sides, size)
            self._pipes[rank], theirs = spawn.Pipe()
            process = spawn.Process(target=worker.run, args=(setup, place, theirs, self._log.name))
            process.start()
            theirs.close()
            self._processes.append(process)

    def load(self, workload: Workload) -> None:
        """Returns at once, so that several set-ups load together. connect() waits for it."""
        self._workload = workload
        self._requests = range(len(workload.request_blocks))
        self._signal(signal.SIGCONT)
        self._send(self._pipes, "load", workload)

    def connect(self) -> None:
        with self._turn():
            # Importing PyTorch from a cold disk can outlast a short timeout.
            self._receive(self._pipes, "load", max(self._timeout, 2 * TIMEOUT))
            if self._connected:
                return
            endpoints = dict(zip(self._pipes, self._call(self._pipes, "endpoint"), strict=True))
            for rank in self._pipes:
                others = [other for other in endpoints if other.side != rank.side and rank.shared_heads(other)]
                self._send([rank], "connect", {other.index: endpoints[other] for other in others})
            self._receive(self._pipes, "connect", self._timeout)
            self._connected = True

    def describe(self) -> dict[str, Any]:
        with self._turn():
            return dict(self._call(self._ranks[GENERATION][:1], "describe")[0])

    def warm_up(self, operation: str, share: float) -> Sample:
        """Moves the workload once. It is no result, and so is not checked."""
        with self._turn():
            self._call(self._engines(), "start_engine")
            sample, _ = self._move_all(operation, share, checked=False)
            self._call(self._engines(), "stop_engine")
        return sample

    def sample(self, operation: str, share: float) -> list[Sample]:
        """One turn."""
        samples: list[Sample] = []
        spans = []
        with self._turn():
            if self._call(self._engines(), "start_engine"):
                time.sleep(2 * engine.WARM_UP_SECONDS)
            deadline = time.monotonic() + _TURN_SECONDS
            while len(samples) < _MOST_SAMPLES_IN_A_TURN:
                sample, span = self._move_all(operation, share, checked=True)
                on_wire = self._call(self._ranks[GENERATION], "wire_bytes")
                samples.append(replace(sample, wire_bytes=None if None in on_wire else sum(on_wire)))
                spans.append(span)
                if sum(each.seconds for each in samples) > _TURN_MOVING_SECONDS or time.monotonic() > deadline:
                    break
            if ends := self._call(self._engines(), "stop_engine"):
                losses = engine.lost_seconds(ends[0], spans)
                samples = [replace(each, engine_lost_seconds=lost) for each, lost in zip(samples, losses, strict=True)]
        return samples

    def close(self) -> None:
        # A library that is suspended or stuck cannot be asked to stop.
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes = []
        self._log.close()

    def _engines(self) -> list[Rank]:
        return self._ranks[CONTEXT] if self._workload.case.busy else []

    def _move_all(self, operation: str, share: float, *, checked: bool) -> tuple[Sample, engine.Span]:
        size = sum(self._workload.blocks(index, share) for index in self._requests) * self._workload.case.block_bytes
        spans = [self._move(index, share, operation, checked=checked) for index in self._requests]
        return Sample(size, sum(end - began for began, end in spans)), (spans[0][0], spans[-1][1])

    def _move(self, index: int, share: float, operation: str, *, checked: bool) -> engine.Span:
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
        return min(began for began, _ in spans), max(end for _, end in spans)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Peers have threads that spin when idle, and would take cores from whichever library runs next."""
        if self.failure:
            raise MeasurementError(self.failure)
        self._signal(signal.SIGCONT)
        try:
            yield
        except MeasurementError as error:
            self.failure = str(error)
            self.close()
            raise
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for process in self._processes:
            if self.setup.node.is_peer and process.pid and process.is_alive():
                os.kill(process.pid, number)

    def _call(self, ranks: Iterable[Rank], method: str, *arguments: object) -> list[Any]:
        self._send(ranks, method, *arguments)
        return self._receive(ranks, method, self._timeout)

    def _send(self, ranks: Iterable[Rank], method: str, *arguments: object) -> None:
        for rank in ranks:
            # The next _receive() reports a process that has ended.
            with contextlib.suppress(ConnectionError):
                self._pipes[rank].send((method, arguments))

    def _receive(self, ranks: Iterable[Rank], method: str, timeout: float) -> list[Any]:
        replies = []
        for rank in ranks:
            pipe = self._pipes[rank]
            ready = wait([pipe, *(process.sentinel for process in self._processes)], timeout)
            if not ready:
                raise self._error(f"{rank.name} did not finish '{method}' in {timeout:g} s")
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
