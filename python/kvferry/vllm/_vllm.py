"""The names that the connector takes from vLLM, and the check that a release has them.

Only this module and those named after it use vLLM's internals, so a new release should need changes in no other.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

from kvferry.errors import UnsupportedError

TESTED_RELEASES = ("0.35", "0.36")


@functools.cache
def _installed() -> str:
    return metadata.version("vllm")


def _unsupported(missing: object) -> UnsupportedError:
    try:
        installed = _installed()
    except metadata.PackageNotFoundError:
        return UnsupportedError("vLLM is not installed: run pip install 'kvferry[vllm]'")
    return UnsupportedError(
        f"vLLM {installed} lacks what kvferry's connector needs: {missing}. Install vLLM "
        f"{' or '.join(TESTED_RELEASES)}, or a newer kvferry"
    )


@contextlib.contextmanager
def required_imports() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise _unsupported(error) from error


with required_imports():
    from vllm.config import VllmConfig
    from vllm.config.kv_transfer import KVCacheAccess, KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorBase_V1,
        KVConnectorHandshakeMetadata,
        KVConnectorMetadata,
        KVConnectorRole,
        KVConnectorTransferResults,
        SupportsHMA,
    )
    from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats
    from vllm.logger import init_logger
    from vllm.ray.ray_env import DEFAULT_ENV_VAR_PREFIXES
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.metrics.cache_hit_source import CacheHitSource
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request, RequestStatus

__all__ = [
    "CacheHitSource",
    "KVCacheAccess",
    "KVCacheBlocks",
    "KVCacheConfig",
    "KVCacheManager",
    "KVConnectorBase_V1",
    "KVConnectorHandshakeMetadata",
    "KVConnectorMetadata",
    "KVConnectorOutput",
    "KVConnectorPromMetrics",
    "KVConnectorRole",
    "KVConnectorStats",
    "KVConnectorTransferResults",
    "KVTransferConfig",
    "Request",
    "RequestStatus",
    "SchedulerOutput",
    "SupportsHMA",
    "VllmConfig",
]

# Under vLLM's own logger, so that it gets vLLM's handlers and level.
logger = init_logger("vllm.kvferry")

# vLLM starts data-parallel engines under Ray with only the variables that it knows.
DEFAULT_ENV_VAR_PREFIXES.add("KVFERRY_")

# What start-up would not miss: hooks that vLLM would just stop calling, and what only a request uses.
_NEEDED = {
    KVConnectorBase_V1: """bind_connector_metadata get_handshake_metadata get_loaded_kv_cache_group_ids
        get_transfer_results has_pending_block_frees has_pending_push_work kv_cache_access on_new_request
        register_kv_caches set_xfer_handshake_metadata_pp_aware supports_sleep_mode update_connector_output
        wait_for_save _kv_cache_manager""",
    KVConnectorTransferResults: "failed_recving finished_recving finished_sending",
    Request: """_all_token_ids abort_immediately block_hashes cache_salt kv_transfer_params lora_request max_tokens
        mm_features num_computed_tokens num_in_flight_tokens num_preemptions num_prompt_tokens num_tokens prompt_embeds
        prompt_is_token_ids prompt_token_ids skip_reading_external_kv truncate_block_hashes update_block_hashes""",
    RequestStatus: "FINISHED_LENGTH_CAPPED FINISHED_STOPPED WAITING_FOR_REMOTE_KVS",
    SchedulerOutput: "new_block_ids_to_zero num_scheduled_tokens",
    SlidingWindowManager: "num_cached_block",
    KVCacheBlocks: "get_block_ids",
    KVCacheManager: "allocate_slots block_pool coordinator get_block_ids",
}


def check_release() -> None:
    """Raises UnsupportedError if a name is missing. A release that has them all may run, tested or not."""
    require_names(_NEEDED)
    installed = _installed()
    if ".".join(installed.split(".")[:2]) not in TESTED_RELEASES:
        logger.warning_once(
            "kvferry was tested with vLLM %s. %s has all that it needs.", " and ".join(TESTED_RELEASES), installed
        )


def require_names(needed: Mapping[Any, str]) -> None:
    """Raises UnsupportedError unless each class has the names that its text lists."""
    if missing := [f"{kind.__name__}.{name}" for kind, names in needed.items() for name in _lacking(kind, names)]:
        raise _unsupported(", ".join(missing))


def runs_on_cuda() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_cuda())


def _lacking(kind: Any, names: str) -> list[str]:
    known = set(dir(kind))
    for base in kind.__mro__:
        known |= set(getattr(base, "__dataclass_fields__", ()))
        if code := getattr(vars(base).get("__init__"), "__code__", None):
            known |= set(code.co_names)
    return [name for name in names.split() if name not in known]
