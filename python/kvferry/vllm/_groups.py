"""What each of vLLM's cache groups keeps. The scheduler and the workers must agree on this."""

from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from kvferry.errors import UnsupportedError


@dataclass(frozen=True)
class Group:
    index: int  # In vLLM's list of groups.
    block_size: int
    retention: str
    window: int = 0
    scratch_blocks: int = 0  # For speculative decoding, after the block that holds the state.


def read_groups(config: VllmConfig, cache_config: KVCacheConfig) -> list[Group]:
    """The groups that move. Raises UnsupportedError for a cache that the connector could not move correctly."""
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise UnsupportedError("the kvferry connector does not support vLLM's context parallelism")
    if not cache_config.transfer_group_ids:
        raise UnsupportedError("this model has no cache to transfer")
    return [_read_group(index, cache_config.kv_cache_groups[index]) for index in cache_config.transfer_group_ids]


def _read_group(index: int, group: KVCacheGroup) -> Group:
    # Exact types, since a subclass keeps other blocks.
    if group.manager_cls is FullAttentionManager:
        return Group(index, group.block_size, "all")
    if group.manager_cls is SlidingWindowManager and group.prefix_cacheable:
        return Group(index, group.block_size, "window", window=group.sliding_window_reach)
    if group.manager_cls is MambaManager:
        return Group(
            index, group.block_size, "state", scratch_blocks=group.manager_config.params.num_speculative_blocks
        )
    raise UnsupportedError(
        f"the kvferry connector cannot move a cache that vLLM keeps with {group.manager_config}; "
        "--disable-hybrid-kv-cache-manager turns chunked local attention into a kind that it can"
    )
