"""What the connector knows of an engine, in its own terms. Only the _vllm modules read these from vLLM."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Group:
    """One of vLLM's cache groups: layers that share a block table."""

    index: int  # In vLLM's list of groups.
    block_size: int  # The request's tokens for each entry of the table, over all DCP ranks.
    retention: str
    window: int = 0
    scratch_blocks: int = 0  # For speculative decoding, after the block that holds the state.
    chunked: bool = False  # Whether the window starts anew at each multiple of its size.


@dataclass(frozen=True)
class Engine:
    groups: list[Group]
    options: dict[str, Any]  # kv_connector_extra_config.
    tp: int
    rank: int
    port_offset: int  # The rank, counted over all data-parallel engines.
    data_parallel: bool
    consumer: bool
    unfinished_draft_tokens: int  # The prompt's last tokens, whose cache a drafter writes again later.
    dcp: int = 1  # This many consecutive TP ranks divide the tokens, and hold the same heads.
    dcp_interleave: int = 0

    @property
    def rewinds(self) -> bool:
        """Whether the last token can be computed again. State cannot be rewound, and a window has moved on."""
        return all(group.retention == "all" for group in self.groups)


@dataclass(frozen=True)
class Piece:
    """Part of a layer's cache on this rank."""

    view: torch.Tensor  # Bytes, of shape [blocks, heads, tokens, cell].
    shards: int  # How many different sets of heads the TP ranks hold.
    format: str


@dataclass(frozen=True)
class Layer:
    name: str
    group: Group
    split: int  # Kernel blocks in each of the scheduler's.
    pieces: list[Piece]  # One for attention. For state, each that TP divides on its own.
    drafts: bool
    backend: str = ""
    packed: bool = False  # Whether a quantised or padded format has replaced plain K and V.
    tokens_per_cell: int = 1
    elsewhere: bool = False  # Whether another pipeline stage holds it. The pieces are then those of a like layer.


@dataclass(frozen=True)
class Position:
    """Where a request stands in its API call, which may have several prompts, and several samples of each."""

    call: str
    prompt: int = 0
    sample: int = 0
