"""Moves an LLM request's KV cache from context (prefill) nodes to generation (decode) nodes.

`kvferry.client` drives servers, `kvferry.transformers` and `kvferry.vllm` adapt those engines, and `kvferry.errors`
has a class for each error code.
"""

from kvferry import _loading  # noqa: F401

# isort: split
from kvferry import _core, errors
from kvferry._core import (
    NO_BLOCK,
    BlockCounts,
    Blocks,
    BlockTable,
    CacheCapacity,
    CacheSize,
    CacheSpec,
    CacheStats,
    Descriptor,
    GroupLayout,
    GroupSpec,
    KvCacheManager,
    Layout,
    Lookup,
    LookupCounters,
    Outcome,
    PartSpec,
    PeerStatus,
    Prefixes,
    Route,
    Sequence,
    Shard,
    StagingStatus,
    Status,
    Ticket,
    Topology,
    TransferCounters,
    TransferStatus,
    digest_tokens,
    hash_tokens,
    new_transfer_id,
    size_of,
    staging_limit,
)
from kvferry._identity import model_identity
from kvferry._transceiver import Transceiver, Transfer
from kvferry.errors import Error

__version__ = _core.version()

__all__ = [
    "NO_BLOCK",
    "BlockCounts",
    "BlockTable",
    "Blocks",
    "CacheCapacity",
    "CacheSize",
    "CacheSpec",
    "CacheStats",
    "Descriptor",
    "Error",
    "GroupLayout",
    "GroupSpec",
    "KvCacheManager",
    "Layout",
    "Lookup",
    "LookupCounters",
    "Outcome",
    "PartSpec",
    "PeerStatus",
    "Prefixes",
    "Route",
    "Sequence",
    "Shard",
    "StagingStatus",
    "Status",
    "Ticket",
    "Topology",
    "Transceiver",
    "Transfer",
    "TransferCounters",
    "TransferStatus",
    "digest_tokens",
    "errors",
    "hash_tokens",
    "model_identity",
    "new_transfer_id",
    "size_of",
    "staging_limit",
]
