"""kvferry, through its Python package and with its default options."""

from collections.abc import Mapping
from typing import Any

import numpy

from ..cases import CONTEXT, Request, Workload
from ..memory import Memory
from .base import READ, TIMEOUT, Node, Pairing, Placement, Setup


def setups(pairing: Pairing) -> list[Setup]:
    # `tcp` is what `auto` takes between hosts that have no RDMA.
    return [
        Setup("kvferry", "defaults", KvferryNode, (READ,), options={"path": "auto" if pairing.same_host else "tcp"})
    ]


class KvferryNode(Node):
    is_peer = False

    def __init__(self, setup: Setup, place: Placement, memory: Memory) -> None:
        import kvferry

        self._kvferry = kvferry
        self._options = setup.options
        self._place = place
        self._node: Any = None

    def load(self, workload: Workload) -> list[int]:
        """A transceiver serves one model, so each workload gets a new one."""
        if self._node is not None:
            self._node.close()
        kvferry, place = self._kvferry, self._place
        case, rank = workload.case, place.rank_in(workload)
        self._block_size = case.block_size
        spec = kvferry.CacheSpec.from_model(case.model)
        topology = kvferry.Topology(tp=len(case.ranks(rank.side)))
        pool = kvferry.KvCacheManager(
            spec,
            memory="cuda:0" if place.gpu else "host",
            blocks=[workload.pool_blocks],
            block_size=case.block_size,
            topology=topology,
            rank=rank.index,
        ).layout
        library: Any = numpy
        if place.gpu:
            import torch

            library = torch
        # The manager's blocks are token-major. These views of the same memory are head-major, like the peers' pools.
        shape = (workload.pool_blocks, len(rank.heads), case.block_size, case.cell_bytes)
        parts = [library.from_dlpack(part) for layer in pool.tensors(raw=True) for part in layer]
        views = [part.swapaxes(1, 2).reshape(shape) for part in parts]
        layout = kvferry.Layout(spec, views, topology=topology, rank=rank.index)
        self._node = kvferry.Transceiver(layout, **self._options, lease=TIMEOUT, timeout=TIMEOUT)
        self._offers = 0
        self._route: dict[str, str] = {}
        self._requests = len(workload.request_blocks)
        self._wire_bytes: list[int] = []
        return [view.data_ptr() if place.gpu else view.ctypes.data for view in views]

    def describe(self) -> dict[str, Any]:
        staging = self._node.status().staging
        versions = {"kvferry": self._kvferry.__version__}
        return {"versions": versions, "lanes": staging.lanes, "chunk_bytes": staging.chunk_bytes, **self._route}

    def wire_bytes(self) -> int:
        return sum(self._wire_bytes[-self._requests :])

    def connect(self, endpoints: Mapping[int, Any]) -> None:
        """A ticket says where to connect."""

    def offer(self, request: Request) -> str:
        for outcome in self._node.poll():
            outcome.check()
        self._offers += 1
        self._offer = self._node.offer(f"request-{self._offers}", self._blocks_of(request))
        return str(self._offer.ticket)

    def prepare(self, request: Request, operation: str, offers: list[str]) -> None:
        self._ticket = self._kvferry.Ticket.merge([self._kvferry.Ticket.parse(text) for text in offers])
        self._blocks = self._blocks_of(request)

    def move(self) -> None:
        outcome = self._node.fetch(self._ticket, self._blocks).wait().check()
        self._wire_bytes.append(outcome.wire_bytes)
        if not self._route:
            self._route = {"path": outcome.route.path, "link": outcome.route.link, "reason": outcome.route.reason}

    def _blocks_of(self, request: Request) -> Any:
        table = request.source if self._place.side == CONTEXT else request.destination
        return self._kvferry.Blocks(len(table) * self._block_size, [table])
