"""Describes a vLLM worker's cache tensors as a kvferry layout.

vLLM gives each layer a view [kernel blocks, heads, tokens, content]. Where a head's token is a cell of its own, the two
sides may differ in TP, block size and memory order. Other pages move as opaque tiles, under a format tag that makes
the two sides agree on whatever decides their bytes.
"""

import math
import re
from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.ssm_conv_transfer_utils import derive_mamba_conv_split
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheSpec, MambaSpec, MLAAttentionSpec

from kvferry._core import NO_BLOCK, Blocks, CacheSpec, GroupSpec, Layout, PartSpec, Topology
from kvferry.errors import UnsupportedError
from kvferry.vllm._groups import Group, read_groups
from kvferry.vllm._messages import Job

# The backends whose cell is K then V, or an MLA latent, so that any two of them can exchange caches.
_PLAIN_BACKENDS = frozenset(
    {"FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "TRITON_ATTN", "TRITON_ATTN_DIFFKV", "FLEX_ATTENTION"}
    | {"FLASHMLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "CUTLASS_MLA", "TRITON_MLA"}
)
_NULL_BLOCK = 0


@dataclass(frozen=True)
class _Part:
    name: str
    heads: int  # Over all ranks.
    format: str
    view: torch.Tensor  # Bytes, of shape [blocks, heads, tokens, cell].
    tiled: bool = False

    @property
    def spec(self) -> PartSpec:
        return PartSpec(self.name, self.heads, self.view.shape[3], self.format)


class WorkerCache:
    """The layout, and the translation of the scheduler's block tables to it."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, tensors: dict[str, torch.Tensor]) -> None:
        self._config = config
        self._tp = config.parallel_config.tensor_parallel_size
        groups = read_groups(config, cache_config)
        names = sorted((name for group in cache_config.transfer_groups for name in group.layer_names), key=_natural)

        # A kvferry group's layers have equal parts, so one of vLLM's may become several that share its table.
        alike: dict[object, list[tuple[int, list[_Part]]]] = {}
        self._groups: list[tuple[Group, int]] = []  # With the kernel blocks in each of the scheduler's.
        for number, name in enumerate(names):
            group = groups[cache_config.transfer_group_index_by_layer[name]]
            parts = self._parts(name, cache_config.kv_cache_groups[group.index].kv_cache_specs[name], tensors[name])
            key = group, tuple((part.name, part.heads, part.format, part.view.shape) for part in parts)
            if key not in alike:
                self._groups.append((group, tensors[name].shape[0] // cache_config.num_blocks))
            alike.setdefault(key, []).append((number, parts))

        topology = self._topology(len(names), uniform=len(alike) == len(groups) == 1)
        specs = [
            _group_spec(f"group{index}", group, layers, sum(topology.stage_layers))
            for index, ((group, _), layers) in enumerate(zip(self._groups, alike.values(), strict=True))
        ]
        model = config.model_config
        revision = config.kv_transfer_config.get_from_extra_config("revision", model.revision or "")
        layer_count = sum(topology.stage_layers) or len(names)
        self.layout = Layout(
            CacheSpec(layer_count, specs, model=model.served_model_name, revision=revision),
            [part.view for layers in alike.values() for _, parts in layers for part in parts],
            topology=topology,
            rank=config.parallel_config.rank % topology.ranks,
        )

    def blocks(self, job: Job) -> Blocks:
        tables = [_table(group, split, job.tables[group.index]) for group, split in self._groups]
        return Blocks(job.tokens, tables, salt=job.salt, token_hash=job.token_hash)

    def _topology(self, own_layers: int, *, uniform: bool) -> Topology:
        stages = self._config.parallel_config.pipeline_parallel_size
        if stages == 1:
            return Topology(tp=self._tp)
        # A worker sees only its own stage, from which it has to tell the whole model's spec.
        layers = self._config.model_config.get_total_num_hidden_layers()
        stage_layers = [len(range(*get_pp_indices(layers, stage, stages))) for stage in range(stages)]
        if not uniform or own_layers != stage_layers[self._config.parallel_config.rank // self._tp % stages]:
            raise UnsupportedError("with pipeline parallelism, the kvferry connector needs all layers to be alike")
        return Topology(tp=self._tp, pp=stages, stage_layers=stage_layers)

    def _parts(self, name: str, spec: KVCacheSpec, tensor: torch.Tensor) -> list[_Part]:
        if isinstance(spec, MambaSpec):
            return _state_parts(spec, tensor.view(torch.uint8), self._tp)
        if isinstance(spec, AttentionSpec) and spec.tokens_per_state == 1:
            return [self._attention_part(name, spec, tensor.view(torch.uint8))]
        raise UnsupportedError(f"the kvferry connector cannot move layer {name}, whose cache is {spec}")

    def _attention_part(self, name: str, spec: AttentionSpec, view: torch.Tensor) -> _Part:
        backend = self._config.compilation_config.static_forward_context[name].get_attn_backend().get_name()
        element = str(spec.dtype).removeprefix("torch.")
        if spec.kv_quant_mode.name != "NONE":
            element += f"/{self._config.cache_config.cache_dtype}"
        shards = self._shards(spec)
        packed = spec.num_head_slots is not None or spec.state_content_bytes is not None
        if backend in _PLAIN_BACKENDS and not packed and spec.kv_quant_mode.name in ("NONE", "FP8_PER_TENSOR"):
            return _Part("kv", view.shape[1] * shards, element, view)

        blocks, heads, tokens, cell = view.shape
        head_major = heads == 1 or view.stride(1) > view.stride(2)
        if backend == "CPU_ATTN" and head_major:
            return _Part("kv", heads * shards, f"{element}/{backend}", view, tiled=True)
        page = view if head_major else view.transpose(1, 2)
        if not page[0].is_contiguous():
            raise UnsupportedError(f"{backend} needs contiguous pages to transfer: set VLLM_KV_CACHE_LAYOUT=LBHNC")
        tiles = view.as_strided((blocks, 1, tokens, heads * cell), (view.stride(0), 0, heads * cell, 1))
        return _Part("page", shards, f"{element}/{backend}/{'HNC' if head_major else 'NHC'}", tiles, tiled=True)

    def _shards(self, spec: AttentionSpec) -> int:
        """How many different sets of heads the TP ranks hold. Too many is safe: replicas then count as different."""
        if spec.max_tp_shards is not None:
            return int(min(self._tp, spec.max_tp_shards))
        if isinstance(spec, MLAAttentionSpec) and spec.num_kv_heads == 1:
            return 1
        if spec.num_kv_heads > 1:
            return int(self._tp)
        models = [self._config.model_config, getattr(self._config.speculative_config, "draft_model_config", None)]
        return int(min(self._tp, max(model.get_total_num_kv_heads() for model in models if model is not None)))


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(piece), "") if piece.isdigit() else (-1, piece) for piece in re.split(r"(\d+)", name)]


def _group_spec(name: str, group: Group, layers: list[tuple[int, list[_Part]]], all_stages: int) -> GroupSpec:
    parts = layers[0][1]
    numbers = list(range(all_stages)) or [number for number, _ in layers]
    specs = [part.spec for part in parts]
    return GroupSpec(name, numbers, specs, retention=group.retention, window=group.window, tiled=parts[0].tiled)


def _table(group: Group, split: int, ids: list[int]) -> list[int]:
    if group.retention == "state":
        ids = [ids[max(0, len(ids) - 1 - group.scratch_blocks)]]
    return [NO_BLOCK if block == _NULL_BLOCK else block * split + piece for block in ids for piece in range(split)]


def _state_parts(spec: MambaSpec, pages: torch.Tensor, tp: int) -> list[_Part]:
    """Cuts the state into the pieces that TP divides on their own. `pages` has the shape [blocks, 1, 1, bytes]."""
    order = "DS" if is_conv_state_dim_first() else "SD"
    formats = [str(dtype).removeprefix("torch.") for dtype in spec.dtypes]
    if spec.tp_replicated or spec.mamba_type.name not in ("MAMBA2", "GDN_ATTN") or len(spec.shapes) != 2:
        tag = "/".join([spec.mamba_type.name, order, *formats])
        return [_Part("state", 1 if spec.tp_replicated else tp, tag, pages)]

    def part(name: str, tag: str, begin: int, size: int, heads: int) -> _Part:
        return _Part(name, heads * tp, tag, pages[:, 0, 0, begin : begin + size].unflatten(1, (heads, 1, -1)))

    conv = derive_mamba_conv_split(spec, tp, require_dim_first=False)
    heads, value_size, key_size = spec.shapes[1]
    # Mamba2's pieces are x, B and C, and the delta rule's are Q, K and V.
    units = (value_size, key_size, key_size) if spec.mamba_type.name == "MAMBA2" else (key_size, key_size, value_size)
    rows, column_bytes = (1, conv.conv_rows) if order == "DS" else (conv.conv_rows, 1)
    column_bytes *= conv.conv_dtype_size
    parts = []
    offset = 0
    for row in range(rows):
        for piece, (columns, unit) in enumerate(zip(conv.local_proj_dims, units, strict=True)):
            size = columns * column_bytes
            piece_heads = 1 if columns % unit else columns // unit
            parts.append(part(f"conv{row}_{piece}", f"{formats[0]}/{order}", offset, size, piece_heads))
            offset += size
    offset = math.ceil(offset / spec.state_alignment) * spec.state_alignment
    return [*parts, part("ssm", formats[1], offset, conv.ssm_sizes[1], heads)]
