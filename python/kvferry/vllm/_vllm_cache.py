"""Reads an engine's topology, cache groups and tensors from vLLM."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from kvferry._model_spec import type_name
from kvferry.errors import UnsupportedError
from kvferry.vllm._facts import Engine, Group, Layer, Piece
from kvferry.vllm._vllm import KVCacheConfig, VllmConfig, required_imports

with required_imports():
    from vllm.v1.core.single_type_kv_cache_manager import (
        ChunkedLocalAttentionManager,
        FullAttentionManager,
        MambaManager,
        SlidingWindowManager,
    )
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, MambaSpec, MLAAttentionSpec

# DeepSeek-V4's, which keep all that an unfinished cell needs in sliding windows. Other models pool in other ways.
_POOLING_BACKENDS = frozenset(
    {"FLASHMLA_SPARSE_DSV4", "FLASHINFER_MLA_SPARSE_DSV4", "ROCM_FLASHMLA_SPARSE_DSV4", "DEEPSEEK_V4_INDEXER"}
    | {"CPU_V4_MLA_SPARSE", "CPU_V4_INDEXER", "XPU_V4_MLA_SPARSE"}
)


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
                element = type_name(spec.dtype) + (
                    "" if quantisation == "NONE" else f"/{config.cache_config.cache_dtype}"
                )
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
    tag = "/".join([spec.mamba_type.name, order, *map(type_name, spec.dtypes)])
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
