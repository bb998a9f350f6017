"""vLLM's connector interface, mapped onto the scheduler's half and the workers' half."""

from typing import Any

import torch

from kvferry._serving.handover import HeldTurn, Seals, Terms, has_ticket
from kvferry.errors import InternalError, UnsupportedError
from kvferry.vllm import _vllm, _vllm_cache, _vllm_requests
from kvferry.vllm._claims import Claims
from kvferry.vllm._holds import Holds
from kvferry.vllm._inputs import Inputs
from kvferry.vllm._messages import Handshake, Step
from kvferry.vllm._offers import Offers
from kvferry.vllm._pushes import Pushes
from kvferry.vllm._settings import Settings
from kvferry.vllm._stats import KvferryMetrics, KvferryStats
from kvferry.vllm._vllm import KVCacheAccess, KVCacheConfig, KVConnectorRole, KVTransferConfig, Request, VllmConfig
from kvferry.vllm._worker import WorkerSide

_NO_LATER_TURNS = "remove bidirectional_kv_xfer from kv_connector_extra_config"


class KvferryConnector(_vllm.KVConnectorBase_V1, _vllm.SupportsHMA):
    """Offers the cache of a request with `do_remote_decode`, and fetches that of one with `do_remote_prefill`.

    `kv_connector_extra_config` takes the options of kvferry.Transceiver other than `secrets`, those of Settings, and
    `revision`, which names the weights.
    """

    _cache_hit_source = _vllm.CacheHitSource.P2P

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        _check(vllm_config.kv_transfer_config)
        super().__init__(vllm_config, role, kv_cache_config)
        self._worker_side: WorkerSide | None = None
        if role == KVConnectorRole.SCHEDULER:
            engine, inputs, seals = _vllm_cache.read_engine(vllm_config, kv_cache_config), Inputs(vllm_config), Seals()
            self._settings = settings = Settings.read(engine.options)
            offers = Pushes if settings.transfer_mode == "push" else Offers
            self._offers = offers(vllm_config, kv_cache_config, engine, inputs, seals)
            self._claims = Claims(engine, inputs, seals, settings.kv_recompute_threshold)
            self._holds = Holds(engine, settings, kv_cache_config.num_blocks, inputs, seals)
            if settings.bidirectional_kv_xfer and any(group.retention == "state" for group in engine.groups):
                # A step in flight has often moved the state past the answer's end.
                raise UnsupportedError("kvferry cannot keep recurrent state for a later turn: " + _NO_LATER_TURNS)
            if settings.bidirectional_kv_xfer and engine.dcp > 1:
                raise UnsupportedError(
                    "kvferry cannot offer a cache under decode context parallelism: " + _NO_LATER_TURNS
                )
            # Data-parallel engines may step together, so none is ever idle by itself.
            self._may_idle = self._was_idle = not engine.data_parallel

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        # vLLM asks this before it loads the model, which is the time to refuse.
        _check(kv_transfer_config)
        if kv_transfer_config.get_from_extra_config("path", "auto") not in ("auto", "direct"):
            return KVCacheAccess.IN_PROCESS
        # The direct path maps the cache, and a CUDA IPC handle does not open in another container.
        if kv_transfer_config.get_from_extra_config("socket_dir", "") and _vllm.runs_on_cuda():
            return KVCacheAccess.EXPORTS_FD
        return KVCacheAccess.LEGACY_IPC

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
        workers = [metadata[rank] for rank in sorted(metadata)]
        self._offers.meet(workers)
        if self._settings.bidirectional_kv_xfer:
            if self._kv_transfer_config.is_kv_producer and any(worker.drafter for worker in workers):
                raise UnsupportedError(
                    "an earlier turn comes without a drafter's cache: give only the generation side a "
                    "--speculative-config, or " + _NO_LATER_TURNS
                )
            self._holds.meet(workers, self._kv_cache_manager)

    def on_new_request(self, request: Request) -> None:
        params = _vllm_requests.transfer_params(request)
        later_turns, role = self._settings.bidirectional_kv_xfer, self._kv_transfer_config
        if params.get("do_remote_prefill"):
            self._claims.add(request, Terms)
            if later_turns and role.is_kv_consumer:
                self._holds.add(request)
        elif params.get("do_remote_decode"):
            self._offers.add(request)
            if later_turns and role.is_kv_producer and has_ticket(params):
                self._claims.add(request, HeldTurn)

    def may_load_async(self, request: Request) -> bool:
        return self._claims.will_load(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._claims.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        # vLLM would not zero the groups named here. A fetch writes exact tokens and not whole blocks, and in a hybrid
        # model's pool the rest may be old state, which attention reads as NaN.
        return ()

    def update_state_after_alloc(self, request: Request, blocks: _vllm.KVCacheBlocks, num_external_tokens: int) -> None:
        self._claims.allocated(request, blocks, num_external_tokens, self._kv_cache_manager)

    def build_connector_meta(self, scheduler_output: _vllm.SchedulerOutput) -> Step:
        step = self._claims.take_step()
        self._offers.give_orders(step, scheduler_output.num_scheduled_tokens, self._kv_cache_manager)
        self._holds.give_orders(step)
        step.zeroes_blocks = bool(scheduler_output.new_block_ids_to_zero)
        idle = self._may_idle and not scheduler_output.num_scheduled_tokens
        step.idle, self._was_idle = idle and self._was_idle, idle
        return step

    def update_connector_output(self, connector_output: _vllm.KVConnectorOutput) -> None:
        self._claims.fetches_ended(connector_output.finished_recving or ())
        self._holds.ended(connector_output.finished_sending or ())

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._claims.finished(request)
        if params := self._holds.finished(request, block_ids):
            return True, params
        return self._offers.finished(request, block_ids)

    def has_pending_block_frees(self) -> bool:
        # vLLM then waits for them, and preempts no running request.
        return self._holds.frees_blocks()

    def has_pending_push_work(self) -> bool:
        return bool(self._offers.jobs) or self._claims.has_orders()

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
        return self._worker.handshake()

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def wait_for_save(self) -> None:
        self._worker.end_step(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> _vllm.KVConnectorTransferResults:
        return self._worker.take_results(finished_req_ids)

    def get_kv_connector_stats(self) -> KvferryStats | None:
        return None if self._worker_side is None else self._worker_side.take_stats()

    def shutdown(self) -> None:
        if self._worker_side is not None:
            self._worker_side.close()

    # Requests and their chunks move beside the steps, so nothing happens for each layer and CUDA graphs can stay whole.

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any) -> None:
        pass


def _check(config: KVTransferConfig) -> None:
    _vllm.check_release()
    if any(name.startswith("secret") for name in config.kv_connector_extra_config):
        # Not a ValueError, which vLLM's validation would print with its input.
        raise UnsupportedError(
            "a secret in kv_connector_extra_config shows in the process list: remove it, and set KVFERRY_SECRET or "
            "KVFERRY_SECRET_FILE"
        )
    settings = Settings.read(config.kv_connector_extra_config)
    if settings.bidirectional_kv_xfer and config.is_kv_producer and config.kv_load_failure_policy != "recompute":
        raise UnsupportedError(
            "an earlier turn may be gone when it is asked for, and that must not fail the request: with "
            'bidirectional_kv_xfer, add "kv_load_failure_policy": "recompute" to --kv-transfer-config'
        )
