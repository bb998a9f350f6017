"""One rank's process: it does what the main process asks over a pipe."""

import ctypes
import os
import select
import signal
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from .cases import CONTEXT, Workload
from .engine import Engine
from .libraries.base import Placement, Setup
from .memory import GpuMemory, HostMemory, huge_page_share
from .namespace import require_isolation
from .reference import Reference

_PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self, setup: Setup, place: Placement, pipe: Connection) -> None:
        self._place = place
        self._pipe = pipe
        self._serving = False
        self._memory = GpuMemory() if place.gpu else HostMemory()
        self._node = setup.node(setup, place, self._memory)

    def load(self, workload: Workload) -> None:
        self._workload = workload
        self._regions = self._node.load(workload)
        self._reference = Reference(workload, self._place.rank_in(workload), self._memory, self._regions)
        if self._place.side == CONTEXT:
            self._reference.write_source()
            if workload.case.busy:
                self._engine = Engine(self._place.gpu)
                # The first product loads the kernels.
                self.start_engine()
                self.stop_engine()

    def start_engine(self) -> None:
        self._engine.start()

    def stop_engine(self) -> list[float]:
        return self._engine.stop()

    def endpoint(self) -> Any:
        return self._node.endpoint()

    def connect(self, endpoints: Mapping[int, Any]) -> None:
        self._node.connect(endpoints)

    def describe(self) -> dict[str, Any]:
        pages = {} if self._place.gpu else {"huge_page_share": huge_page_share(self._regions[0])}
        return self._node.describe() | pages

    def wire_bytes(self) -> int | None:
        return self._node.wire_bytes()

    def poison(self) -> None:
        self._reference.poison()

    def offer(self, index: int, share: float) -> Any:
        return self._node.offer(self._workload.request(index, share))

    def prepare(self, index: int, share: float, operation: str, offers: list[Any]) -> None:
        self._node.prepare(self._workload.request(index, share), operation, offers)

    def move(self) -> tuple[float, float]:
        """The clock is the same in every process."""
        began = time.monotonic()
        self._node.move()
        return began, time.monotonic()

    def set_serving(self, serving: bool) -> None:
        self._serving = serving

    def serve(self) -> None:
        """On the passive side of a move, keeps the library going until the next call."""
        while self._serving and not select.select([self._pipe], [], [], 0)[0]:
            self._serving = self._node.progress()

    def check(self, index: int, share: float) -> int:
        return self._reference.count_wrong_bytes(self._workload.request(index, share))


def run(setup: Setup, place: Placement, pipe: Connection, log: str) -> None:
    # A suspended or spinning process would never notice that its parent has gone.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    require_isolation()
    if setup.node.is_peer:
        for name in [name for name in os.environ if name.startswith(("UCX_", "NIXL_", "MC_"))]:
            del os.environ[name]
    os.environ.update(setup.environment)

    worker = Worker(setup, place, pipe)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(worker, method)(*arguments))
        worker.serve()
