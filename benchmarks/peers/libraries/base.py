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
class Placement:
    workload: Workload
    rank: Rank
    memory: Memory
    gpu: bool


def active_side(operation: str) -> str:
    return GENERATION if operation == READ else CONTEXT


class Node(ABC):
    """One rank. Only move() is timed."""

    is_peer = True
    """A peer sees none of the caller's UCX, NIXL and Mooncake variables, and is suspended between its turns."""

    regions: list[int]
    """The address of each layer and part."""

    @abstractmethod
    def __init__(self, setup: Setup, place: Placement) -> None: ...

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
    def connect(self, endpoints: Mapping[Rank, Any]) -> None:
        """Takes the endpoint() of each of the other side's ranks that share heads with this one."""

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

    def __init__(self, setup: Setup, place: Placement) -> None:
        self.place = place
        region_bytes = place.workload.region_bytes(place.rank)
        self.size = region_bytes * place.workload.case.regions
        self.base = place.memory.allocate(self.size)
        self.regions = list(range(self.base, self.base + self.size, region_bytes))

    def addresses(self, request: Request, other: Rank, other_base: int) -> tuple[Array, Array, Array]:
        """Local addresses, remote addresses and lengths."""
        workload, rank = self.place.workload, self.place.rank
        if rank.side == CONTEXT:
            found = fragments_between(workload, request, rank, other)
            return found.source + self.base, found.destination + other_base, found.lengths
        found = fragments_between(workload, request, other, rank)
        return found.destination + self.base, found.source + other_base, found.lengths


def installed_versions(*packages: str) -> dict[str, str]:
    """Of those that are installed, the first on the import path."""
    for found in metadata.distributions():
        if (name := found.name.replace("_", "-")) in packages:
            return {name: found.version}
    return {}
