"""What the back end knows of an engine, in its own terms. Only _sglang.py reads these from SGLang."""

from dataclasses import dataclass

import torch

from kvferry._core import Topology


@dataclass(frozen=True)
class Place:
    """Where a scheduler stands in its server. Each data-parallel group is a kvferry node of its own."""

    topology: Topology
    rank: int
    group: int
    groups: int

    @property
    def port_offset(self) -> int:
        return self.group * self.topology.ranks + self.rank


@dataclass(frozen=True)
class Attention:
    """Layers that share a page table."""

    layers: list[int]
    parts: dict[str, list[torch.Tensor]]  # For each layer, of shape [pages, heads, tokens, elements].
    dtype: torch.dtype
    shards: int  # How many different sets of heads the TP ranks hold.
    window: int = 0


@dataclass(frozen=True)
class StatePiece:
    """What TP divides on its own, of one layer's recurrent state."""

    name: str
    view: torch.Tensor  # Of shape [slots, heads, rows, elements].
    divisible: bool  # Whether its heads mean the same at another TP size.


@dataclass(frozen=True)
class Pool:
    full: Attention
    window: Attention | None
    states: dict[int, list[StatePiece]]  # By layer.
    page_size: int


@dataclass(frozen=True)
class Prompt:
    """All that a request's cache depends on, beside the model."""

    tokens: list[int]
    salt: list[str]
    adapter: str | None  # SGLang's id for it.
    media: list[str]
    embeddings: list[torch.Tensor]


@dataclass(frozen=True)
class Timeouts:
    """SGLang's own settings, in seconds."""

    for_receiver: float  # How long a context server waits for the generation side to have room.
    for_data: float
