"""vLLM's connector interface, mapped onto the scheduler's half and the workers' half."""

from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvferry._core import Descriptor
from kvferry.errors import InternalError
from kvferry.vllm._messages import Handshake, Step
from kvferry.vllm._scheduler import SchedulerSide
from kvferry.vllm._stats import KvferryMetrics, KvferryStats
from kvferry.vllm._worker import WorkerSide


class KvferryConnector(KVConnectorBase_V1, SupportsHMA):
    """Offers the cache of a request with `do_remote_decode`, and fetches that of one with `do_remote_prefill`.

    `kv_connector_extra_config` takes the options of kvferry.Transceiver, and `revision`, which names the weights.
    """

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._worker_side: WorkerSide | None = None
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerSide(vllm_config, kv_cache_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        # The direct path maps the cache by CUDA IPC. The others only copy from it.
        direct = kv_transfer_config.get_from_extra_config("path", "auto") in ("auto", "direct")
        return KVCacheAccess.LEGACY_IPC if direct else KVCacheAccess.IN_PROCESS

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> KvferryStats:
        return KvferryStats(data=dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> KvferryMetrics:
        return KvferryMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        self._scheduler.descriptors = [Descriptor.parse(metadata[rank].descriptor) for rank in sorted(metadata)]

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.will_fetch(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self._scheduler.tokens_to_fetch(request, num_computed_tokens)
        return tokens, tokens > 0

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens, self._kv_cache_manager)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        return self._scheduler.take_step()

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.fetches_ended(connector_output.finished_recving or ())

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finished(request, [block_ids])

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finished(request, block_ids)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_orders()

    # In the workers.

    @property
    def _worker(self) -> WorkerSide:
        if self._worker_side is None:
            raise InternalError("vLLM used the connector before it registered the cache")
        return self._worker_side

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        self._worker_side = WorkerSide(self._vllm_config, self._kv_cache_config, kv_caches)

    def get_handshake_metadata(self) -> Handshake:
        return Handshake(str(self._worker.transceiver.descriptor))

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        # start_load_kv comes after this step's forward pass is queued, and an offer made there would wait for it.
        self._worker.start_offers(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.start_fetches(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results()

    def get_kv_connector_stats(self) -> KvferryStats | None:
        return None if self._worker_side is None else self._worker_side.take_stats()

    def shutdown(self) -> None:
        if self._worker_side is not None:
            self._worker_side.transceiver.close()

    # Whole requests move between steps, so nothing happens for each layer and CUDA graphs can stay whole.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
