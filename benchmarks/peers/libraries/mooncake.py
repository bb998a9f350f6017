"""Mooncake's transfer engine. Its packages are built without TENT, and so without the transport `hp_tcp`."""

import os
from collections.abc import Mapping
from typing import Any

from ..cases import GENERATION, Request
from ..memory import Memory
from .base import TIMEOUT, WRITE, ListNode, Pairing, Placement, Setup, installed_versions

# A slice holds any fragment whole. A batch fits in the queue, which otherwise refuses the rest.
_SLICE_BYTES = 1 << 20
_BATCH = 4096
_PACKAGES = [f"mooncake-transfer-engine{suffix}" for suffix in ("", "-cuda13", "-non-cuda")]


def setups(pairing: Pairing) -> list[Setup]:
    common = {"MC_LOG_LEVEL": "WARNING", "MC_TRANSFER_TIMEOUT": str(TIMEOUT)}
    if pairing.same_host and GENERATION in pairing.gpu_sides:
        options = {"protocol": "nvlink_intra", "batch": _BATCH}
        return [Setup("mooncake", "CUDA IPC", MooncakeNode, (WRITE,), common | {"MC_INTRANODE_NVLINK": "1"}, options)]

    def tcp(lanes: int, threads: int) -> Setup:
        environment = common | {
            "MC_FORCE_TCP": "1",
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_TCP_SLICE_SIZE": str(_SLICE_BYTES),
            "MC_TCP_LANES_PER_PEER": str(lanes),
            "MC_NUM_TCP_IO_THREADS": str(threads),
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
        }
        options = {"protocol": "tcp", "batch": _BATCH}
        return Setup("mooncake", f"TCP, {lanes} lanes", MooncakeNode, (WRITE,), environment, options)

    return [tcp(4, 1), tcp(16, min(8, len(os.sched_getaffinity(0))))]


class MooncakeNode(ListNode):
    def __init__(self, setup: Setup, place: Placement, memory: Memory) -> None:
        super().__init__(setup, place, memory)
        from mooncake.engine import TransferEngine

        self._batch = setup.options["batch"]
        self._engine = TransferEngine()
        _check("initialize", self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", setup.options["protocol"], ""))
        _check("register_memory", self._engine.register_memory(self.base, place.pool_bytes))
        self._others: Mapping[int, tuple[str, int]] = {}
        self._batches: list[tuple[str, list[int], list[int], list[int]]] = []

    def describe(self) -> dict[str, Any]:
        return {"versions": installed_versions(*_PACKAGES)}

    def endpoint(self) -> tuple[str, int]:
        return f"127.0.0.1:{self._engine.get_rpc_port()}", self.base

    def connect(self, endpoints: Mapping[int, tuple[str, int]]) -> None:
        self._others = endpoints

    def prepare(self, request: Request, operation: str, offers: list[Any]) -> None:
        self._batches = []
        for rank, (address, base) in self._others.items():
            local, remote, lengths = self.addresses(request, rank, base)
            for first in range(0, len(lengths), self._batch):
                cut = slice(first, first + self._batch)
                self._batches.append((address, local[cut].tolist(), remote[cut].tolist(), lengths[cut].tolist()))

    def move(self) -> None:
        for batch in self._batches:
            _check("batch_transfer_sync_write", self._engine.batch_transfer_sync_write(*batch))


def _check(call: str, status: int) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake's {call} returned {status}")
