"""Moves an LLM request's KV cache from context (prefill) nodes to generation (decode) nodes.

`kvferry.client` drives servers, `kvferry.transformers` and `kvferry.vllm` adapt those engines, and `kvferry.errors`
has a class for each error code.
"""

from kvferry import _loading  # noqa: F401

# isort: split
from kvferry import _core, errors
from kvferry._core import (
    NO_BLOCK,
    Blocks,
    BlockTable,
    CacheSize,
    CacheSpec,
    CacheStats,
    Descriptor,
    GroupSpec,
    KvCacheManager,
    Layout,
    Outcome,
    PartSpec,
    Route,
    Sequence,
    Shard,
    Status,
    Ticket,
    Topology,
    hash_tokens,
    new_transfer_id,
    size_of,
    staging_limit,
)
from kvferry._transceiver import Transceiver, Transfer
from kvferry.errors import Error

__version__ = _core.version()

__all__ = [
    "NO_BLOCK",
    "BlockTable",
    "Blocks",
    "CacheSize",
    "CacheSpec",
    "CacheStats",
    "Descriptor",
    "Error",
    "GroupSpec",
    "KvCacheManager",
    "Layout",
    "Outcome",
    "PartSpec",
    "Route",
    "Sequence",
    "Shard",
    "Status",
    "Ticket",
    "Topology",
    "Transceiver",
    "Transfer",
    "errors",
    "hash_tokens",
    "new_transfer_id",
    "size_of",
    "staging_limit",
]
