"""Every use of SGLang's internals. A new release should need changes in this module only."""

import functools
import hashlib
import logging
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from kvferry._core import Topology
from kvferry._model_spec import ROPE_PAIRS, type_name
from kvferry._serving.identity import Adapter, Checkpoint, LiveModel, digest
from kvferry.errors import InvalidArgumentError, UnsupportedError
from kvferry.sglang._facts import Attention, Place, Pool, Prompt, StatePiece, Timeouts

TESTED_RELEASES = ("1.0",)


def _unsupported(missing: object) -> UnsupportedError:
    try:
        installed = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return UnsupportedError("SGLang is not installed")
    return UnsupportedError(
        f"SGLang {installed} lacks what kvferry's back end needs: {missing}. Install SGLang "
        f"{' or '.join(TESTED_RELEASES)}, or a newer kvferry"
    )


try:
    from sglang.srt import runtime_context as context
    from sglang.srt.disaggregation.base.conn import (
        BaseKVBootstrapServer,
        BaseKVManager,
        BaseKVReceiver,
        BaseKVSender,
        KVPoll,
        KVTransferMetric,
    )
    from sglang.srt.disaggregation.common.conn import KVTransferError
    from sglang.srt.disaggregation.decode import DecodePreallocQueue
    from sglang.srt.disaggregation.pp_consensus_store import PPConsensusStore
    from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
    from sglang.srt.distributed.utils import get_pp_indices
    from sglang.srt.environ import envs
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
    from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MambaPool, MHATokenToKVPool, MLATokenToKVPool
    from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
    from sglang.srt.utils.network import NetworkAddress

    from kvferry._serving.model_folder import model_folder
except ImportError as error:
    raise _unsupported(error) from error

__all__ = [
    "BaseKVBootstrapServer",
    "BaseKVManager",
    "BaseKVReceiver",
    "BaseKVSender",
    "KVPoll",
    "KVTransferError",
    "KVTransferMetric",
]

logger = logging.getLogger("sglang.kvferry")

# Hooks that SGLang would just stop calling, and what only some models use.
_NEEDED = {
    PrefillBootstrapQueue: "_init_kv_manager create_sender",
    DecodePreallocQueue: "_init_kv_manager _create_receiver_and_enqueue",
    Scheduler: "record_weight_version_change",
    SchedulerWeightUpdaterManager: "_observe_weight_load begin_weight_update",
    MambaPool: "_iter_transfer_state_entries",
}


def check_release() -> None:
    """Raises UnsupportedError if a name is missing. A release that has them all may run, tested or not."""
    missing = [
        f"{kind.__name__}.{name}"
        for kind, names in _NEEDED.items()
        for name in names.split()
        if not hasattr(kind, name)
    ]
    if missing:
        raise _unsupported(", ".join(missing))
    installed = metadata.version("sglang")
    if ".".join(installed.split(".")[:2]) not in TESTED_RELEASES:
        logger.warning("kvferry was tested with SGLang %s. %s has the names it needs.", TESTED_RELEASES[-1], installed)


def add_hooks(manager: type[Any], sender: type[Any], receiver: type[Any]) -> None:
    """SGLang gives a back end addresses and page numbers. These hooks add the tensors and the requests."""

    def manager_made(made: Any, queue: Any) -> None:
        if isinstance(made, manager):
            made.start(queue)

    def sender_made(_: None, queue: Any, req: Any, *others: Any, **options: Any) -> None:
        if isinstance(req.disagg_kv_sender, sender):
            req.disagg_kv_sender.start(req)

    def receiver_made(entry: Any, *others: Any, **options: Any) -> None:
        if isinstance(entry.kv_receiver, receiver):
            entry.kv_receiver.start(entry.req, resumed=entry.is_rebootstrap)

    _after(PrefillBootstrapQueue, "_init_kv_manager", manager_made)
    _after(DecodePreallocQueue, "_init_kv_manager", manager_made)
    _after(PrefillBootstrapQueue, "create_sender", sender_made)
    _after(DecodePreallocQueue, "_create_receiver_and_enqueue", receiver_made)


def _after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """The hook gets the method's result, and then its arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def hooked(*arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        hook(result, *arguments, **options)
        return result

    setattr(owner, name, hooked)


# The server.


def check_settings(queue: Any) -> None:
    """Raises UnsupportedError for a setting under which the back end could not move a cache correctly."""
    parallel, memory = context.get_parallel(), context.get_memory()
    refused = {
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "speculative decoding with a draft model": (queue.draft_token_to_kv_pool or queue.draft_kv_ring) is not None,
        "--enable-unified-memory": queue.scheduler.token_to_kv_pool_allocator.storage is not None,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-memory-saver": context.get_exec().features.enable_memory_saver,
        "SGLANG_DISAGG_STAGING_BUFFER, and has staging of its own": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
        "--disaggregation-enable-kv-checksum, and has the option `checksum` instead": (
            context.get_disagg().disaggregation_enable_kv_checksum
        ),
    }
    for name, chosen in refused.items():
        if chosen:
            raise UnsupportedError(f"the kvferry back end does not support {name}")


def read_place(queue: Any) -> Place:
    parallel = context.get_parallel()
    tp, pp = parallel.attn_tp_size, parallel.pp_size
    topology = Topology(tp=tp)
    if pp > 1:
        pool, layers = queue.token_to_kv_pool, queue.scheduler.model_config.num_hidden_layers
        stages = [range(*get_pp_indices(layers, stage, pp)) for stage in range(pp)]
        # A scheduler has only its own stage's tensors, from which it has to tell the whole model's spec.
        alike = type(pool) in (MHATokenToKVPool, MLATokenToKVPool)
        if not alike or range(pool.start_layer, pool.start_layer + pool.layer_num) != stages[parallel.pp_rank]:
            raise UnsupportedError("with pipeline parallelism, the kvferry back end needs all layers to be alike")
        topology = Topology(tp=tp, pp=pp, stage_layers=[len(stage) for stage in stages])
    group = parallel.attn_dp_rank if parallel.attn_dp_size > 1 else parallel.dp_rank or 0
    return Place(
        topology, parallel.pp_rank * tp + parallel.attn_tp_rank, group, parallel.dp_size * parallel.attn_dp_size
    )


def stages_store() -> Any:
    """A mapping that is copied to the first pipeline stage. Every stage must call this together."""
    parallel = context.get_parallel()
    return PPConsensusStore(parallel.pp_size, parallel.pp_rank, parallel.pp_group)


def read_timeouts() -> Timeouts:
    return Timeouts(
        envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get(), envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
    )


def own_bootstrap_address() -> str:
    """The server's first node runs it."""
    first_node, host = context.get_parallel().dist_init_addr, context.get_serving().host
    if first_node and context.get_parallel().nnodes > 1:
        host = NetworkAddress.parse(first_node).host
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return str(NetworkAddress(host, context.get_disagg().disaggregation_bootstrap_port).to_host_port_str())


def has_metrics() -> bool:
    return bool(context.get_observability().enable_metrics)


def first_token_buffers(queue: Any) -> dict[str, torch.Tensor]:
    """Each has a row for each request: its first token, that token's log-probabilities, and so on."""
    return {name: value for name, value in vars(queue.metadata_buffers).items() if isinstance(value, torch.Tensor)}


# The cache.


def read_pool(queue: Any, kv_args: Any, tp: int) -> Pool:
    """Raises UnsupportedError for a pool that the back end could not move correctly."""
    pool, model = queue.token_to_kv_pool, queue.scheduler.model_config
    heads, window, states = model.get_total_num_kv_heads(), None, {}
    # Exact types, since a subclass keeps more.
    if type(pool) is SWAKVPool:
        layers = {
            kind: [n for n, (_, slides) in pool.layers_mapping.items() if slides == kind] for kind in (False, True)
        }
        window_heads = getattr(model.hf_text_config, "swa_num_key_value_heads", None) or heads
        storage = kv_storage_of(queue.scheduler.req_to_token_pool, queue.scheduler.token_to_kv_pool_allocator)
        (tail,) = storage.retained_window_lengths().values()
        full = _attention(pool.full_kv_pool, layers[False], heads, tp)
        window = _attention(pool.swa_kv_pool, layers[True], window_heads, tp, tail)
    elif type(pool) is HybridLinearKVPool:
        full = _attention(pool.full_kv_pool, list(pool.full_attention_layer_id_mapping), heads, tp)
        states = _states(pool.mamba_pool, tp)
    else:
        full = _attention(pool, list(range(pool.start_layer, pool.start_layer + pool.layer_num)), heads, tp)
    # What SGLang would have its own back ends send, beside the pages.
    kinds = [kind.value for kind in kv_args.state_types]
    if kinds != (["swa"] if window else ["mamba"] if states else []):
        raise UnsupportedError(f"the kvferry back end cannot move a cache with {', '.join(kinds)} state")
    return Pool(full, window, states, pool.page_size)


def _attention(pool: Any, layers: list[int], heads: int, tp: int, window: int = 0) -> Attention:
    if type(pool) is MLATokenToKVPool and pool.kv_scale_buffer is None:
        buffers, shards = {"latent": pool.kv_buffer}, 1
    elif type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache:
        buffers, shards = {"k": pool.k_buffer, "v": pool.v_buffer}, tp if pool.head_num > 1 else min(tp, heads)
    else:
        kind = " ".join([type(pool).__name__, type_name(pool.dtype), getattr(pool, "kv_cache_layout", "")]).strip()
        raise UnsupportedError(f"the kvferry back end cannot move a cache that SGLang keeps as {kind}")

    def pages(rows: torch.Tensor) -> torch.Tensor:
        count = pool.size // pool.page_size + 1  # The first is for padding.
        return rows[: count * pool.page_size].unflatten(0, (count, pool.page_size)).transpose(1, 2)

    parts = {name: [pages(rows) for rows in tensors] for name, tensors in buffers.items()}
    return Attention(layers, parts, pool.dtype, shards, window)


def _states(pool: Any, tp: int) -> dict[int, list[StatePiece]]:
    states: dict[int, list[StatePiece]] = {}
    for field, tensor, axis, layer in pool._iter_transfer_state_entries():
        if field not in ("conv", "temporal") or not tensor[0].is_contiguous():
            raise UnsupportedError(f"the kvferry back end cannot move the recurrent state {field!r} of this model")
        states.setdefault(layer, []).extend(_state_pieces(field, tensor, axis, pool.conv_shard_groups, tp))
    return states


def _state_pieces(
    field: str, tensor: torch.Tensor, axis: int, conv_widths: list[int] | None, tp: int
) -> Iterator[StatePiece]:
    """`axis` is the dimension of a slot that TP divides. A convolution's channels are several runs, each divided."""
    channels = tensor.shape[1 + axis]
    view = tensor.view(len(tensor), tensor.shape[1 : 1 + axis].numel(), channels, -1).transpose(1, 2)
    if field == "temporal":
        yield StatePiece(field, view, divisible=True)
    elif conv_widths and sum(conv_widths) == channels * tp and not any(width % tp for width in conv_widths):
        for run in view.split([width // tp for width in conv_widths], dim=1):
            yield StatePiece(field, run, divisible=True)
    else:
        yield StatePiece(field, view, divisible=False)


# The model.


def read_checkpoint(queue: Any) -> Checkpoint:
    model, load = queue.scheduler.model_config, context.get_model()
    settings = {
        "compute type": type_name(model.dtype),
        "weights quantisation in the engine": model.quantization or "none",
    }
    if (getattr(model.hf_text_config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        settings["longrope table (by --max-model-len)"] = "by each batch's positions"
    if not getattr(model.hf_text_config, "rope_is_neox_style", True):
        settings[ROPE_PAIRS] = "neighbours"
    if load.quantization_param_path:
        settings["kv scales from a file"] = hashlib.sha256(Path(load.quantization_param_path).read_bytes()).hexdigest()
    else:
        settings["kv scales from a file"] = "none"
    return Checkpoint(
        kind=model.hf_config.model_type,
        source=model.model_path + (f"@{model.revision}" if model.revision else ""),
        folder=_folder(model.model_path, model.revision, load.download_dir),
        config=model.hf_config.to_dict(),
        dummy=load.load_format == "dummy",
        settings=settings,
    )


def _folder(source: str, revision: str | None = None, cache: str | None = None) -> Path | None:
    """Where the weights are, which SGLang has loaded by now."""
    names = ("model.safetensors.index.json", "model.safetensors", "adapter_config.json", "config.json")
    return model_folder(source, names, revision, cache)


def adapter_folder(adapter: Adapter) -> Path:
    return _folder(adapter.path) or Path(adapter.path)


def observe_model(queue: Any, model: LiveModel) -> dict[str, str]:
    """Tells `model` of live updates. Returns the digests of the LoRA adapters by their ids, and keeps them current."""
    scheduler = queue.scheduler
    adapters: dict[str, str] = {}

    def loading(_: object, updater: Any, *others: object) -> None:
        if updater.scheduler is scheduler:
            model.weights_changed()

    def named(_: None, changed: Any, new_version: str | None) -> None:
        if changed is scheduler and new_version is not None:
            model.weights_named(new_version)

    def read_adapters(*_: object, **__: object) -> None:
        for key in adapters.keys() - loaded.lora_refs.keys():
            del adapters[key]
        for key in loaded.lora_refs.keys() - adapters.keys():
            adapter = Adapter(0, loaded.lora_refs[key].lora_name, loaded.lora_refs[key].lora_path)
            model.adapter_loaded(adapter)
            adapters[key] = model.adapter(adapter)

    # That method makes the context in which the weights then load, so even an update that fails is noticed.
    _after(SchedulerWeightUpdaterManager, "_observe_weight_load", loading)
    # After this one, a trainer may write the weights from outside, with no load.
    _after(SchedulerWeightUpdaterManager, "begin_weight_update", loading)
    _after(Scheduler, "record_weight_version_change", named)
    if loaded := scheduler.tp_worker.model_runner.lora_manager:
        read_adapters()
        _after(loaded, "load_lora_adapter", read_adapters)
        _after(loaded, "unload_lora_adapter", read_adapters)
    return adapters


# Requests.


def read_prompt(req: Any) -> Prompt:
    # SGLang keeps the room in a tensor, where 0 means that no first token has come.
    if not isinstance(req.bootstrap_room, int) or not 0 < req.bootstrap_room < 1 << 63:
        raise InvalidArgumentError("bootstrap_room must be from 1 to 2**63 - 1")
    if req.positional_embed_overrides is not None:
        raise UnsupportedError("the kvferry back end does not support requests that override embeddings")
    # SGLang appends the adapter's id, which each server makes up for itself.
    extra_key = (req.extra_key or "").replace(req.lora_id or "", "")
    items = req.multimodal_inputs.mm_items if req.multimodal_inputs else []
    return Prompt(
        tokens=list(req.origin_input_ids),
        salt=[req._user_cache_salt, extra_key] if extra_key else [req._user_cache_salt],
        adapter=req.lora_id,
        media=[str(item.hash) for item in items],
        embeddings=[torch.as_tensor(each) for each in (req.input_embeds, req.token_type_ids) if each is not None],
    )


def request_key(req: Any) -> str:
    """The same in every pipeline stage, and different for two requests that name one room."""
    return digest(repr(req.bootstrap_room), req.rid)


def context_group(req: Any, groups: int) -> int:
    """The data-parallel group in which the generation side will look for the request."""
    return int(req.bootstrap_room % groups if req.disagg_prefill_dp_rank is None else req.disagg_prefill_dp_rank)


def handover_in(req: Any) -> object:
    """What a proxy in front of another engine put in the request, or None."""
    return (req.sampling_params.custom_params or {}).get("kvferry")


def wants_logprobs(req: Any) -> bool:
    return bool(req.return_logprob or req.return_sampling_mask)
