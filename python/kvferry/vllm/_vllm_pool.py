"""Watches vLLM's pool of blocks, and keeps blocks out of its prefix cache."""

import functools
import weakref
from typing import Any, Protocol

from kvferry.vllm._facts import Group
from kvferry.vllm._vllm import KVCacheManager, Request, require_names

NULL_BLOCK = 0


class PoolObserver(Protocol):
    def ran_short(self, tokens: int, free_blocks: int) -> None: ...
    def pause_changed(self, paused: bool) -> None: ...


_pool_observers: weakref.WeakKeyDictionary[KVCacheManager, PoolObserver] = weakref.WeakKeyDictionary()


def observe_pool(manager: KVCacheManager, observer: PoolObserver) -> None:
    """vLLM tells a connector neither that a waiting request finds no room, nor that the engine is to pause."""
    allocate = manager.allocate_slots

    def allocate_slots(request: Request, *arguments: Any, **options: Any) -> Any:
        blocks = allocate(request, *arguments, **options)
        if blocks is None:
            known = request.num_computed_tokens + options.get("num_new_computed_tokens", 0)
            observer.ran_short(max(1, request.num_tokens - known), manager.block_pool.get_num_free_blocks())
        return blocks

    _observe_pauses()
    manager.allocate_slots = allocate_slots
    _pool_observers[manager] = observer


@functools.cache
def _observe_pauses() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    require_names({Scheduler: "set_pause_state"})
    set_state = Scheduler.set_pause_state

    def set_pause_state(scheduler: Any, pause_state: Any) -> None:
        set_state(scheduler, pause_state)
        if observer := _pool_observers.get(scheduler.kv_cache_manager):
            observer.pause_changed(pause_state.name != "UNPAUSED")

    Scheduler.set_pause_state = set_pause_state


def keep_out_of_prefix_cache(manager: KVCacheManager, group: Group, request: Request, blocks: int) -> None:
    """For the request's leading blocks in one group."""
    considered = manager.coordinator.single_type_managers[group.index].num_cached_block
    considered[request.request_id] = max(considered.get(request.request_id, 0), blocks)
