"""What the benchmark asks of a library."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from ..cases import CONTEXT, GENERATION, Array, Rank, Request, Workload, fragments_between
from ..memory import Memory

READ, WRITE = "read", "write"
TIMEOUT = 60
"""Seconds for any one step."""


@dataclass(frozen=True)
class Setup:
    """One way to configure a library. It gets processes of its own, since libraries read their environment once."""

    library: str
    name: str
    node: type["Node"]
    operations: tuple[str, ...]
    environment: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Pairing:
    """Where the two sides are."""

    same_host: bool
    gpu_sides: tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    """One rank's process."""

    side: str
    index: int
    gpu: bool
    pool_bytes: int
    """Enough for each workload that it will load."""

    def rank_in(self, workload: Workload) -> Rank:
        return workload.case.ranks(self.side)[self.index]


def active_side(operation: str) -> str:
    return GENERATION if operation == READ else CONTEXT


class Node(ABC):
    """One rank. Only move() is timed."""

    is_peer = True
    """A peer sees none of the caller's UCX, NIXL and Mooncake variables, and is suspended between its turns."""

    @abstractmethod
    def __init__(self, setup: Setup, place: Placement, memory: Memory) -> None: ...

    @abstractmethod
    def load(self, workload: Workload) -> list[int]:
        """Lays out the pool for the next requests, and returns the address of each layer and part."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Versions, and whatever else the report should say."""

    def wire_bytes(self) -> int | None:
        """What this rank's part of the last sample came to on the wire, if the library can make that smaller."""
        return None

    def endpoint(self) -> Any:
        """What other ranks need to reach this one."""
        return None

    @abstractmethod
    def connect(self, endpoints: Mapping[int, Any]) -> None:
        """Takes, once, the endpoint() of each of the other side's ranks that share heads with this one."""

    def offer(self, request: Request) -> Any:
        """On the passive side, before the active side's prepare() gets the results."""
        return None

    @abstractmethod
    def prepare(self, request: Request, operation: str, offers: list[Any]) -> None: ...

    @abstractmethod
    def move(self) -> None:
        """Returns when the library says that the bytes have arrived."""

    def progress(self) -> bool:
        """Called in a loop on the passive side during a move. False if the library does not need that."""
        return False


class ListNode(Node):
    """A library that moves lists of addresses within one registered pool on each rank."""

    def __init__(self, setup: Setup, place: Placement, memory: Memory) -> None:
        self.place = place
        self.base = memory.allocate(place.pool_bytes)

    def load(self, workload: Workload) -> list[int]:
        self._workload = workload
        rank = self.place.rank_in(workload)
        return list(range(self.base, self.base + workload.pool_bytes(rank), workload.region_bytes(rank)))

    def addresses(self, request: Request, other: int, other_base: int) -> tuple[Array, Array, Array]:
        """Local addresses, remote addresses and lengths, for the other side's rank `other`."""
        workload, rank = self._workload, self.place.rank_in(self._workload)
        if rank.side == CONTEXT:
            found = fragments_between(workload, request, rank, workload.case.ranks(GENERATION)[other])
            return found.source + self.base, found.destination + other_base, found.lengths
        found = fragments_between(workload, request, workload.case.ranks(CONTEXT)[other], rank)
        return found.destination + self.base, found.source + other_base, found.lengths


def installed_versions(*packages: str) -> dict[str, str]:
    """Of those that are installed, the first on the import path."""
    for found in metadata.distributions():
        if (name := found.name.replace("_", "-")) in packages:
            return {name: found.version}
    return {}
