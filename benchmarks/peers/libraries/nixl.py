"""NIXL, through its UCX back end."""

import ctypes
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy

from ..cases import Array, Request
from ..memory import Memory
from .base import READ, WRITE, ListNode, Pairing, Placement, Setup, installed_versions

# Those of transport/src/ucx/settings.cpp that bear on speed.
_KVFERRY_UCX = {
    "UCX_TCP_TX_SEG_SIZE": "513k",
    "UCX_TCP_RX_SEG_SIZE": "513k",
    "UCX_TCP_TX_BUFS_GROW": "2",
    "UCX_TCP_RX_BUFS_GROW": "2",
    "UCX_TCP_PUT_ENABLE": "n",
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_MM_SEG_SIZE": "61k",
    "UCX_MM_FIFO_SIZE": "16",
    "UCX_MM_RX_BUFS_GROW": "20",
}
_KVFERRY_UCX_GPU = {
    "UCX_TCP_TX_SEG_SIZE": "257k",
    "UCX_TCP_RX_SEG_SIZE": "257k",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    "UCX_RNDV_PIPELINE_ERROR_HANDLING": "y",
}


def setups(pairing: Pairing) -> list[Setup]:
    gpu = bool(pairing.gpu_sides)
    # A network namespace does not hide RDMA devices.
    placement = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "WARN"}
    if not pairing.same_host:
        placement["UCX_TLS"] = "tcp,cuda_copy" if gpu else "tcp"
    ours = placement | _KVFERRY_UCX | (_KVFERRY_UCX_GPU if gpu else {})
    threads = {"num_threads": str(min(4, len(os.sched_getaffinity(0)))), "split_batch_size": "256"}

    def setup(name: str, environment: Mapping[str, str], progress_thread: bool, **backend: str) -> Setup:
        options = {"progress_thread": progress_thread, "backend": backend}
        return Setup("nixl", name, NixlNode, (READ, WRITE), environment, options)

    found = [
        setup("defaults", placement, True),
        setup("kvferry's UCX settings", ours, False),
        setup("kvferry's UCX settings, thread pool", ours, False, **threads),
    ]
    if not pairing.same_host and not gpu:
        # kvferry gives up TCP's own put for safety. It serves host memory only.
        found.append(setup("kvferry's UCX settings, TCP puts", ours | {"UCX_TCP_PUT_ENABLE": "y"}, False))
    return found


class NixlNode(ListNode):
    def __init__(self, setup: Setup, place: Placement, memory: Memory) -> None:
        super().__init__(setup, place, memory)
        import nixl

        self._has_thread = setup.options["progress_thread"]
        config = nixl.nixl_agent_config(enable_prog_thread=self._has_thread, backends=[])
        self._agent = nixl.nixl_agent(f"{place.side}-{place.index}", config)
        self._agent.create_backend("UCX", dict(setup.options["backend"]))
        self._kind = "VRAM" if place.gpu else "DRAM"
        self._agent.register_memory([(self.base, place.pool_bytes, 0, "")], self._kind)
        self._others: dict[int, tuple[str, int, str]] = {}
        self._transfers: list[Any] = []
        self._lists: list[Any] = []

    def describe(self) -> dict[str, Any]:
        versions = installed_versions("nixl")
        if path := re.search(r"/\S*/libucp\S*", Path("/proc/self/maps").read_text()):
            version = ctypes.CDLL(path[0]).ucp_get_version_string
            version.restype = ctypes.c_char_p
            versions["ucx"] = version().decode()
        return {"versions": versions}

    def endpoint(self) -> tuple[bytes, str, int, str]:
        return self._agent.get_agent_metadata(), self._agent.name, self.base, self._kind

    def connect(self, endpoints: Mapping[int, tuple[bytes, str, int, str]]) -> None:
        for rank, (metadata, name, base, kind) in endpoints.items():
            self._agent.add_remote_agent(metadata)
            self._others[rank] = name, base, kind

    def prepare(self, request: Request, operation: str, offers: list[Any]) -> None:
        for handle in self._transfers + self._lists:
            handle.release()
        self._transfers, self._lists = [], []
        for rank, (name, base, kind) in self._others.items():
            local, remote, lengths = self.addresses(request, rank, base)
            ours = self._list("NIXL_INIT_AGENT", self._kind, local, lengths)
            theirs = self._list(name, kind, remote, lengths)
            indices = numpy.arange(len(lengths), dtype=numpy.int32)
            self._transfers.append(self._agent.make_prepped_xfer(operation.upper(), ours, indices, theirs, indices))

    def move(self) -> None:
        states = [self._agent.transfer(handle) for handle in self._transfers]
        for handle, state in zip(self._transfers, states, strict=True):
            while state == "PROC":
                os.sched_yield()
                state = self._agent.check_xfer_state(handle)
            if state != "DONE":
                raise RuntimeError(f"a NIXL transfer ended as {state}")

    def progress(self) -> bool:
        if self._has_thread:
            return False
        self._agent.get_new_notifs()
        os.sched_yield()
        return True

    def _list(self, agent: str, kind: str, addresses: Array, lengths: Array) -> Any:
        rows = numpy.stack([addresses, lengths, numpy.zeros_like(lengths)], axis=1).astype(numpy.uint64)
        self._lists.append(self._agent.prep_xfer_dlist(agent, rows, kind))
        return self._lists[-1]
