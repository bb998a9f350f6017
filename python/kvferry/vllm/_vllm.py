"""Every use of vLLM's internals. A new release should need changes in this module only."""

import dataclasses
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import torch

from kvferry.errors import UnsupportedError
from kvferry.vllm._facts import Adapter, Checkpoint, Engine, Group, Layer, Piece, Position

TESTED_RELEASES = ("0.35", "0.36")
NULL_BLOCK = 0

# DeepSeek-V4's, which keep all that an unfinished cell needs in sliding windows. Other models pool in other ways.
_POOLING_BACKENDS = frozenset(
    {"FLASHMLA_SPARSE_DSV4", "FLASHINFER_MLA_SPARSE_DSV4", "ROCM_FLASHMLA_SPARSE_DSV4", "DEEPSEEK_V4_INDEXER"}
    | {"CPU_V4_MLA_SPARSE", "CPU_V4_INDEXER", "XPU_V4_MLA_SPARSE"}
)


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


try:
    from vllm.config import ModelConfig, VllmConfig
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
    from vllm.v1.core.single_type_kv_cache_manager import (
        ChunkedLocalAttentionManager,
        FullAttentionManager,
        MambaManager,
        SlidingWindowManager,
    )
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec, MLAAttentionSpec
    from vllm.v1.metrics.cache_hit_source import CacheHitSource
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request, RequestStatus

    from kvferry._model_folder import model_folder
except ImportError as error:
    raise _unsupported(error) from error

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
    missing = [f"{kind.__name__}.{name}" for kind, names in _NEEDED.items() for name in _lacking(kind, names)]
    if missing:
        raise _unsupported(", ".join(missing))
    installed = _installed()
    if ".".join(installed.split(".")[:2]) not in TESTED_RELEASES:
        logger.warning_once(
            "kvferry was tested with vLLM %s. %s has all that it needs.", " and ".join(TESTED_RELEASES), installed
        )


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


# The engine and its cache.


def read_engine(config: VllmConfig, cache_config: KVCacheConfig) -> Engine:
    """Raises UnsupportedError for a cache that the connector could not move correctly."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    dcp = parallel.decode_context_parallel_size
    if parallel.prefill_context_parallel_size > 1:
        raise UnsupportedError("the kvferry connector does not support prefill context parallelism")
    if dcp > 1 and transfer.is_kv_producer:
        raise UnsupportedError(
            'only the generation side may use decode context parallelism, and its "kv_role" must be "kv_consumer"'
        )
    if not cache_config.transfer_group_ids:
        raise UnsupportedError("this model has no cache to transfer")
    groups = [cache_config.kv_cache_groups[index] for index in cache_config.transfer_group_ids]
    if not _shows_all_stages(cache_config) and (dcp > 1 or any(map(_is_chunked_or_pooled, groups))):
        raise UnsupportedError(
            "for decode context parallelism, chunked attention or a cache that pools tokens, kvferry needs vLLM 0.36 "
            "or later"
        )
    return Engine(
        groups=[
            _read_group(index, cache_config.kv_cache_groups[index], dcp) for index in cache_config.transfer_group_ids
        ],
        options=dict(transfer.kv_connector_extra_config),
        tp=parallel.tensor_parallel_size,
        rank=parallel.rank % parallel.world_size,
        port_offset=parallel.data_parallel_index * parallel.world_size + parallel.rank % parallel.world_size,
        # The engines of a dense model each see a size of 1, and only their ids tell.
        data_parallel=parallel.data_parallel_size > 1 or re.search(r"_dp\d+$", transfer.engine_id) is not None,
        consumer=transfer.is_kv_consumer,
        unfinished_draft_tokens=config.num_reprefillable_tokens,
        dcp=dcp,
        dcp_interleave=parallel.cp_kv_cache_interleave_size if dcp > 1 else 0,
    )


def _shows_all_stages(cache_config: KVCacheConfig) -> bool:
    """True from vLLM 0.36 on."""
    return hasattr(cache_config, "global_kv_cache_groups")


def _is_chunked_or_pooled(group: KVCacheGroup) -> bool:
    specs = [spec for spec in group.kv_cache_specs.values() if isinstance(spec, AttentionSpec)]
    return group.manager_cls is ChunkedLocalAttentionManager or any(spec.tokens_per_state != 1 for spec in specs)


def _read_group(index: int, group: KVCacheGroup, dcp: int) -> Group:
    if dcp > 1 and not (group.manager_cls is FullAttentionManager and group.dcp_sharded):
        raise UnsupportedError(
            "with decode context parallelism, the kvferry connector needs every layer to keep all tokens and to "
            f"divide them, which {next(iter(group.layer_names), 'another stage')} does not"
        )
    # Exact types, since a subclass keeps other blocks.
    if group.manager_cls is FullAttentionManager:
        return Group(index, group.block_size * dcp, "all")
    if group.manager_cls is SlidingWindowManager and group.prefix_cacheable:
        return Group(index, group.block_size, "window", window=group.sliding_window_reach)
    if group.manager_cls is MambaManager:
        scratch = group.manager_config.params.num_speculative_blocks
        return Group(index, group.block_size, "state", scratch_blocks=scratch)
    if group.manager_cls is ChunkedLocalAttentionManager:
        chunk = group.manager_config.params.attention_chunk_size
        if chunk % group.block_size == 0:
            return Group(index, group.block_size, "window", window=chunk, chunked=True)
    raise UnsupportedError(f"the kvferry connector cannot move a cache that vLLM keeps with {group.manager_config}")


def stage_layers(config: VllmConfig, cache_config: KVCacheConfig) -> list[int]:
    """How many layers with a cache each pipeline stage has, or nothing if there is one stage."""
    from vllm.distributed.utils import get_pp_indices

    stages = config.parallel_config.pipeline_parallel_size
    if stages == 1:
        return []
    if _shows_all_stages(cache_config):
        return [len(kinds) for kinds in _kinds_by_stage(cache_config)]
    layers = config.model_config.get_total_num_hidden_layers()
    return [len(range(*get_pp_indices(layers, stage, stages))) for stage in range(stages)]


def _kinds_by_stage(cache_config: KVCacheConfig) -> list[dict[str, tuple[int, object]]]:
    """For each layer to transfer, its group, and what a layer must share with it to have the same kind of tensor."""
    kinds = {
        name: (index, (spec, cache_config.global_kv_cache_groups[index].manager_config))
        for index in cache_config.transfer_group_ids
        for name, spec in cache_config.global_kv_cache_groups[index].kv_cache_specs.items()
    }
    return [{name: kinds[name] for name in kinds if name in stage.layers} for stage in cache_config.pipeline_stages]


def other_stages_layers(
    config: VllmConfig, cache_config: KVCacheConfig, groups: list[Group], own: list[Layer]
) -> list[Layer]:
    """A worker has only its own stage's tensors, and describes each other layer by one of its own of the same kind.

    Were that wrong, its spec would differ from that of the peer which holds the layer, and nothing would move.
    """
    parallel = config.parallel_config
    if parallel.pipeline_parallel_size == 1 or not _shows_all_stages(cache_config):
        return []
    refusal = "with pipeline parallelism, the kvferry connector"
    # Every stage sees the whole model, and so refuses it with the others.
    stages = _kinds_by_stage(cache_config)
    kinds = {name: kind for stage in stages for name, kind in stage.items()}
    numbers = (int(found[1]) for name in kinds if (found := re.search(r"\.(\d+)\.", name)))
    beyond_model = max(numbers, default=0) >= config.model_config.get_total_num_hidden_layers()
    if (beyond_model and config.speculative_config) or any(layer.drafts for layer in own):
        raise UnsupportedError(f"{refusal} cannot move a drafter's cache")
    for number, stage in enumerate(stages):
        present = {kind for _, kind in stage.values()}
        if lacking := [name for name, (_, kind) in kinds.items() if kind not in present]:
            raise UnsupportedError(
                f"{refusal} needs every kind of layer in each stage, and stage {number} has none like {lacking[0]}: "
                "use fewer stages, or set VLLM_PP_LAYER_PARTITION"
            )
    held = stages[parallel.rank % parallel.world_size // parallel.tensor_parallel_size]
    if {layer.name for layer in own} != set(held):
        raise UnsupportedError(f"{refusal} cannot move a cache that layers share")

    like = {held[layer.name][1]: layer for layer in own}
    by_index = {group.index: group for group in groups}
    return [
        dataclasses.replace(like[kind], name=name, group=by_index[index], elsewhere=True)
        for name, (index, kind) in kinds.items()
        if name not in held
    ]


def read_layers(
    config: VllmConfig, cache_config: KVCacheConfig, groups: list[Group], tensors: dict[str, torch.Tensor]
) -> Iterator[Layer]:
    tp = config.parallel_config.tensor_parallel_size
    for group in groups:
        for name, spec in cache_config.kv_cache_groups[group.index].kv_cache_specs.items():
            module = config.compilation_config.static_forward_context[name]
            view = tensors[name].view(torch.uint8)
            split = view.shape[0] // cache_config.num_blocks
            if isinstance(spec, MambaSpec):
                yield Layer(name, group, split, _state_pieces(spec, view, tp), module.is_draft_layer)
            elif isinstance(spec, AttentionSpec):
                quantisation = spec.kv_quant_mode.name
                element = _name(spec.dtype) + ("" if quantisation == "NONE" else f"/{config.cache_config.cache_dtype}")
                packed = spec.num_head_slots is not None or spec.state_content_bytes is not None
                packed |= quantisation not in ("NONE", "FP8_PER_TENSOR")
                piece = Piece(view, min(tp, _most_shards(config, name, module, spec)), element)
                backend = module.get_attn_backend().get_name()
                layer = Layer(name, group, split, [piece], module.is_draft_layer, backend, packed)
                yield layer if spec.tokens_per_state == 1 else _pooled(layer, spec)
            else:
                raise UnsupportedError(f"the kvferry connector cannot move layer {name}, whose cache is {spec}")


def _pooled(layer: Layer, spec: AttentionSpec) -> Layer:
    """A page counts as one cell, padding and all, since some kernels spread their rows over the whole of it."""
    (piece,) = layer.pieces
    view = piece.view
    if layer.backend not in _POOLING_BACKENDS or not view[0].is_contiguous():
        raise UnsupportedError(
            f"the kvferry connector cannot move layer {layer.name}, whose {layer.backend} cache has a cell for "
            f"{spec.tokens_per_state} tokens: of such caches it knows only DeepSeek-V4's"
        )
    page = spec.page_size_bytes // layer.split
    pages = view.as_strided((len(view), 1, 1, page), (view.stride(0), page, page, 1))
    whole = dataclasses.replace(piece, view=pages, format=f"{piece.format}/{spec.tokens_per_state} tokens a state")
    return dataclasses.replace(layer, pieces=[whole], tokens_per_cell=spec.block_size // layer.split)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _most_shards(config: VllmConfig, name: str, module: Any, spec: AttentionSpec) -> int:
    """Beyond this TP size, ranks hold replicas. Too high is safe: replicas then count as different heads."""
    if spec.max_tp_shards is not None:
        return int(spec.max_tp_shards)
    if spec.num_kv_heads > 1:
        return int(config.parallel_config.tensor_parallel_size)
    if isinstance(spec, MLAAttentionSpec):
        return 1
    model = config.speculative_config.draft_model_config if module.is_draft_layer else config.model_config
    # Some families give their window layers a count that vLLM's summary of the architecture leaves out.
    window_heads = getattr(model.hf_text_config, "swa_num_key_value_heads", None)
    if window_heads and getattr(module, "sliding_window", None):
        return int(window_heads)
    architecture = model.model_arch_config
    number = re.search(r"\.(\d+)\.", name)
    if number and not module.is_draft_layer and int(number[1]) < architecture.total_num_hidden_layers:
        architecture = architecture[int(number[1])]
    return int(architecture.total_num_kv_heads)


def _state_pieces(spec: MambaSpec, pages: torch.Tensor, tp: int) -> list[Piece]:
    """`pages` has the shape [blocks, 1, 1, bytes]. A piece's tokens are the rows of the convolution, if it has any."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    order = "DS" if is_conv_state_dim_first() else "SD"
    tag = "/".join([spec.mamba_type.name, order, *map(_name, spec.dtypes)])
    if spec.tp_replicated:
        return [Piece(pages, 1, tag)]
    if hasattr(spec, "slice_for_tp_transfer"):
        pieces = []
        for path, view in spec.slice_for_tp_transfer(pages).items():
            component = functools.reduce(lambda parent, name: parent.components[name], path.split("/"), spec)
            pieces.append(Piece(view, min(tp, getattr(component, "max_tp_shards", None) or tp), tag))
        return pieces
    if spec.mamba_type.name not in ("MAMBA2", "GDN_ATTN") or len(spec.shapes) != 2:
        return [Piece(pages, tp, tag)]
    return [Piece(view, tp, tag) for view in _state_views_of_0_35(spec, pages[:, 0, 0], tp, order)]


def _state_views_of_0_35(spec: MambaSpec, pages: torch.Tensor, tp: int, order: str) -> list[torch.Tensor]:
    """The views that later releases' slice_for_tp_transfer gives."""
    from vllm.distributed.kv_transfer.kv_connector.v1.ssm_conv_transfer_utils import derive_mamba_conv_split

    split = derive_mamba_conv_split(spec, tp, require_dim_first=False)
    conv_bytes, ssm_bytes = split.ssm_sizes
    conv = pages[:, :conv_bytes]
    if order == "DS":
        channels = conv.unflatten(1, (-1, split.conv_rows, split.conv_dtype_size))
    else:
        channels = conv.unflatten(1, (split.conv_rows, -1, split.conv_dtype_size)).transpose(1, 2)
    begin = -(-conv_bytes // spec.state_alignment) * spec.state_alignment
    ssm = pages[:, begin : begin + ssm_bytes].unflatten(1, (spec.shapes[1][0], 1, -1))
    return [*channels.split(split.local_proj_dims, dim=1), ssm]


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

    if _lacking(Scheduler, "set_pause_state"):
        raise _unsupported("Scheduler.set_pause_state")
    set_state = Scheduler.set_pause_state

    def set_pause_state(scheduler: Any, pause_state: Any) -> None:
        set_state(scheduler, pause_state)
        if observer := _pool_observers.get(scheduler.kv_cache_manager):
            observer.pause_changed(pause_state.name != "UNPAUSED")

    Scheduler.set_pause_state = set_pause_state


# The model.


def read_checkpoint(config: VllmConfig, *, drafter: bool = False) -> Checkpoint:
    model, load = config.model_config, config.load_config
    settings = {}
    if drafter:
        speculative = config.speculative_config
        model, load = speculative.draft_model_config, speculative.draft_load_config or load
        settings["method"] = str(speculative.method)
    settings["compute type"] = _name(model.dtype)
    settings["weights quantisation in the engine"] = model.quantization or "none"
    settings["sliding window"] = str(model.get_sliding_window())
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # vLLM picks one of the two tables for all requests, by --max-model-len.
        text_config = model.hf_text_config
        short = rope.get("original_max_position_embeddings") or text_config.original_max_position_embeddings
        settings["longrope table (by --max-model-len)"] = "long" if model.max_model_len > short else "short"
    commit = getattr(model.revision, "resolved", model.revision)
    return Checkpoint(
        kind=model.hf_config.model_type,
        source=(model.model_weights or model.model) + (f"@{commit}" if commit else ""),
        folder=None if model.model_weights else _folder(model, commit, load.download_dir),
        config=model.hf_config.to_dict(),
        dummy=load.load_format == "dummy",
        settings=settings,
    )


def _folder(model: ModelConfig, commit: str | None, cache: str | None) -> Path | None:
    """Where the weights are, which vLLM has loaded by now."""
    names = ("model.safetensors.index.json", "model.safetensors", "consolidated.safetensors", "config.json")
    return model_folder(model.model, (*names, "params.json"), commit, cache)


def adapter_folder(adapter: Adapter) -> Path:
    from vllm.lora.utils import get_adapter_absolute_path

    return Path(get_adapter_absolute_path(adapter.path))


class ModelObserver(Protocol):
    def weights_changed(self) -> None: ...
    def weights_named(self, version: str) -> None: ...
    def adapter_loaded(self, adapter: Adapter) -> None: ...


# Each with its engine's CacheConfig, which copies of the VllmConfig share. vLLM renews its instance id during start-up.
_observers: list[tuple[object, ModelObserver]] = []


def observe_model(config: VllmConfig, observer: ModelObserver) -> None:
    """vLLM has no hook for changes to a running model, but each passes through its engine core."""
    from vllm.v1.engine.core import EngineCore

    def called(observer: ModelObserver, method: object, *_: object, **__: object) -> None:
        # Trainers add methods of their own to the workers, such as update_weights_from_ipc.
        name = method if isinstance(method, str) else getattr(method, "__name__", "")
        if re.search("(update|load|reset|sync)_.*weight|^(start|finish)_.*weight_update", name):
            observer.weights_changed()

    hooks: dict[str, Callable[..., None]] = {
        "collective_rpc": called,
        "set_weight_version": lambda observer, weight_version: observer.weights_named(weight_version),
        "add_lora": lambda observer, lora_request: observer.adapter_loaded(_adapter(lora_request)),
    }
    if missing := _lacking(EngineCore, " ".join(hooks)):
        raise _unsupported(", ".join(f"EngineCore.{name}" for name in missing))
    if not _observers:
        for name, hook in hooks.items():
            setattr(EngineCore, name, _observed(getattr(EngineCore, name), hook))
    _observers.append((config.cache_config, observer))


def _observed(method: Callable[..., Any], hook: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def observed(core: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return method(core, *arguments, **options)
        finally:
            # Even a call that fails may have changed some ranks. If its engine is not known, every observer hears.
            own = [observer for config, observer in _observers if config is core.vllm_config.cache_config]
            for observer in own or [observer for _, observer in _observers]:
                hook(observer, *arguments, **options)

    return observed


# Requests.

_SAMPLE_ID = re.compile(r"(\d{1,6})_(.*)", re.DOTALL)
_PROMPT_ID = re.compile(r"(cmpl-.*?)-(\d{1,6})(?:-[0-9a-f]{8})?", re.DOTALL)
_ROUTER_NAME = re.compile(
    r"(?:\d{1,6}_)?(?:cmpl-(.*?)-\d{1,6}|(?:chatcmpl|generate-tokens)-(.*?))(?:-[0-9a-f]{8})?", re.DOTALL
)


def router_name(request: Request) -> str:
    """The call's X-Request-Id, which the front end wraps in a prefix, the prompt's number and a random suffix."""
    found = _ROUTER_NAME.fullmatch(request.request_id)
    return str(found[1] or found[2] or "" if found else request.request_id)


def position_of(request: Request) -> Position:
    """vLLM's front end makes an engine request of each sample of each prompt, and only their ids relate them."""
    name, prompt, sample = request.request_id, 0, 0
    if found := _SAMPLE_ID.fullmatch(name):
        sample, name = int(found[1]), found[2]
    if found := _PROMPT_ID.fullmatch(name):
        name, prompt = found[1], int(found[2])
    return Position(hashlib.sha256(name.encode(errors="replace")).hexdigest(), prompt, sample)


def transfer_params(request: Request) -> dict[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def is_rejected(request: Request) -> bool:
    """Whether it only stands in for a call that the front end refused, so that the call's offers can be released."""
    return bool(request.abort_immediately)


def is_loading(request: Request) -> bool:
    """True until vLLM has put the loaded blocks in its prefix cache, which is a step after the load ends."""
    return bool(request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)


def ran_to_its_end(request: Request) -> bool:
    return request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


def settled_tokens(request: Request) -> int:
    """The leading tokens whose cache is final. A step in flight, or accepted drafts, may have run past the end."""
    return int(min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1))


def can_load(request: Request) -> bool:
    """Not if it wants the prompt's log-probabilities, which no cache holds."""
    return not request.skip_reading_external_kv


def token_ids(request: Request, tokens: int) -> list[int]:
    """With zeros where embeddings stand."""
    return list(request._all_token_ids[:tokens])


def has_embeddings(request: Request) -> bool:
    return request.prompt_embeds is not None


def embeddings(request: Request, tokens: int) -> list[torch.Tensor]:
    if request.prompt_embeds is None:
        return []
    return [request.prompt_embeds[:tokens], torch.tensor((request.prompt_is_token_ids or [False])[:tokens])]


def adapter_of(request: Request) -> Adapter | None:
    return _adapter(request.lora_request) if request.lora_request else None


def _adapter(lora: Any) -> Adapter:
    return Adapter(lora.lora_int_id, lora.lora_name, lora.lora_path)


def media(config: VllmConfig, request: Request) -> list[tuple[str, int, int, str]]:
    """The modality, offset, length and hash of each image, sound and video."""
    found = []
    for item in request.mm_features:
        content = item.mm_hash or item.identifier
        # With both caches off vLLM numbers the items instead, and each server counts for itself.
        numbered = config.model_config.multimodal_config.mm_processor_cache_gb == 0
        if numbered and not config.cache_config.enable_prefix_caching and item.data is not None:
            from vllm.multimodal.hasher import MultiModalHasher

            content = MultiModalHasher.hash_kwargs("sha256", **item.data.get_data())
        found.append((item.modality, item.mm_position.offset, item.mm_position.length, content))
    return found


def shorten(config: VllmConfig, cache_config: KVCacheConfig, request: Request, tokens: int) -> None:
    """Drops the prompt's last tokens, and ends the request after one step."""
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (values := getattr(request, name)) is not None:
            setattr(request, name, values[:-tokens])
    del request._all_token_ids[-tokens:]
    request.num_prompt_tokens -= tokens
    request.max_tokens = 1
    request.truncate_block_hashes(cache_config.hash_block_size, config.num_hash_lookahead_tokens)


def set_salt(request: Request, salt: str) -> None:
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()


def keep_out_of_prefix_cache(manager: KVCacheManager, group: Group, request: Request, blocks: int) -> None:
    """For the request's leading blocks in one group."""
    considered = manager.coordinator.single_type_managers[group.index].num_cached_block
    considered[request.request_id] = max(considered.get(request.request_id, 0), blocks)
