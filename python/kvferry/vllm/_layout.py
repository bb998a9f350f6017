"""Describes a vLLM worker's cache tensors as a kvferry layout.

vLLM gives each layer a view [kernel blocks, heads, tokens, content]. Where a head's token is a cell of its own, the two
sides may differ in TP, block size and memory order. Other pages move as opaque tiles, under a format tag that makes
the two sides agree on whatever decides their bytes.
"""

import platform
import re
from collections.abc import Iterator

import torch

from kvferry._core import NO_BLOCK, Blocks, CacheSpec, GroupSpec, Layout, Topology
from kvferry._model_spec import FORMATS, Part, group_name, split_keys, splits_keys, state_parts
from kvferry.errors import UnsupportedError
from kvferry.vllm._facts import Engine, Layer, Piece
from kvferry.vllm._messages import Job

# The backends whose cell is K then V, or an MLA latent, so that any two of them can exchange caches.
_KEY_VALUE_BACKENDS = frozenset(
    {"FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "TRITON_ATTN", "TRITON_ATTN_DIFFKV", "FLEX_ATTENTION"}
    | {"TRITON_FLASH_ATTN", "TRITON_FLASHINFER"}
)
_LATENT_BACKENDS = frozenset(
    {"FLASHMLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "CUTLASS_MLA", "TRITON_MLA", "TOKENSPEED_MLA"}
)
_NULL_BLOCK = 0


class WorkerCache:
    """The layout, and the translation of the scheduler's block tables to it."""

    def __init__(
        self, engine: Engine, layers: list[Layer], stage_layers: list[int], model: str, identity: dict[str, str]
    ) -> None:
        # A drafter's come last, so that the model's have the same numbers with and without one.
        layers = sorted(layers, key=lambda layer: (layer.drafts, _natural(layer.name)))

        # A kvferry group's layers have equal parts, so one of vLLM's may become several that share its table.
        alike: dict[object, list[tuple[int, list[Part]]]] = {}
        self._tables: list[Layer] = []  # A layer of each.
        for number, layer in enumerate(layers):
            is_state = layer.group.retention == "state"
            parts = list(_state_parts(layer.pieces)) if is_state else _attention_parts(layer, engine.tp)
            _check_division(engine, layer, parts)
            key = (
                layer.group,
                layer.tokens_per_cell,
                tuple((part.name, part.heads, part.format, part.view.shape) for part in parts),
            )
            if key not in alike:
                self._tables.append(layer)
            alike.setdefault(key, []).append((number, parts))

        stage, all_alike = engine.rank // engine.tp, 0
        if any(layer.elsewhere for layer in layers):
            if not _stages_follow_names(layers, stage_layers, stage):
                raise UnsupportedError(
                    "the kvferry connector needs pipeline stages in the order of their layers' names"
                )
        elif stage_layers:
            # vLLM 0.35 shows a worker only its own stage, from which it has to tell the whole model's spec.
            if not len(alike) == len(engine.groups) == 1 or len(layers) != stage_layers[stage]:
                raise UnsupportedError("for pipeline parallelism over unlike layers, kvferry needs vLLM 0.36 or later")
            all_alike = sum(stage_layers)
        topology = Topology(
            tp=engine.tp // engine.dcp,
            pp=len(stage_layers) or 1,
            stage_layers=stage_layers,
            cp=engine.dcp,
            cp_interleave=engine.dcp_interleave,
        )
        specs = [
            _group_spec(group_name(layer.group.retention, index), layer, members, all_alike)
            for index, (layer, members) in enumerate(zip(self._tables, alike.values(), strict=True))
        ]
        held = [parts for members in alike.values() for number, parts in members if not layers[number].elsewhere]
        revision = engine.options.get("revision", "")
        self.layout = Layout(
            CacheSpec(sum(stage_layers) or len(layers), specs, model=model, revision=revision, identity=identity),
            [part.view for parts in held for part in parts],
            topology=topology,
            rank=engine.rank,
        )

    @property
    def block_tokens(self) -> list[int]:
        """For each of the layout's groups, the request's tokens for an entry of its table."""
        return [layer.group.block_size // layer.split for layer in self._tables]

    def blocks(self, job: Job) -> Blocks:
        tables = [_table(layer, job.tables[layer.group.index]) for layer in self._tables]
        return Blocks(job.tokens, tables, salt=job.salt, token_digest=job.token_digest, input_key=job.input_key)

    def describe(self) -> str:
        spec = self.layout.spec
        groups = []
        for group, layer in zip(spec.groups, self._tables, strict=True):
            part = group.parts[0]
            if group.retention == "state":
                groups.append(f"{len(group.layers)} layers of {part.format} state")
                continue
            kept = (
                f" in a {'chunk' if group.chunked else 'window'} of {group.window}"
                if group.retention == "window"
                else ""
            )
            (piece,) = layer.pieces
            _, heads, _, cell = piece.view.shape
            shape = f"{heads * piece.shards} x {cell} bytes of {part.format if group.tiled else piece.format}{kept}"
            fixed = ", which the other side must match" if group.tiled else ""
            groups.append(f"{len(group.layers)} layers of {shape}, {layer.group.block_size} tokens a block{fixed}")
        weights = f"revision {spec.revision}" if spec.revision else spec.identity["weights"]
        return f"{spec.model} in {self.layout.memory} memory; {'; '.join(groups)}; weights: {weights}"


def zero(layer: Layer, job: Job) -> None:
    """Clears the blocks that the job's fetch would have filled in a layer."""
    skipped = 0 if layer.group.retention == "state" else job.skip_tokens // layer.group.block_size
    ids = [block for block in _table(layer, job.tables[layer.group.index][skipped:]) if block != NO_BLOCK]
    for piece in layer.pieces:
        piece.view.index_fill_(0, torch.tensor(ids, dtype=torch.int64).to(piece.view.device, non_blocking=True), 0)


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(piece), "") if piece.isdigit() else (-1, piece) for piece in re.split(r"(\d+)", name)]


def _check_division(engine: Engine, layer: Layer, parts: list[Part]) -> None:
    if engine.dcp == 1:
        return
    refusal = f"with decode context parallelism, the kvferry connector cannot move layer {layer.name}"
    if layer.tokens_per_cell > 1 or engine.tp % (engine.dcp * layer.pieces[0].shards):
        raise UnsupportedError(f"{refusal}, which pools tokens or has other heads on each of those ranks")
    tile = parts[0].view.shape[2]
    if parts[0].tiled and engine.dcp_interleave % tile:
        raise UnsupportedError(f"{refusal} unless its pages stay whole: add --cp-kv-cache-interleave-size {tile}")


def _stages_follow_names(layers: list[Layer], stage_layers: list[int], stage: int) -> bool:
    """Whether this stage's layers are where the topology puts them."""
    own = [number for number, layer in enumerate(layers) if not layer.elsewhere]
    return own == list(range(sum(stage_layers[:stage]), sum(stage_layers[: stage + 1])))


def _group_spec(name: str, like: Layer, layers: list[tuple[int, list[Part]]], all_stages: int) -> GroupSpec:
    group, parts = like.group, layers[0][1]
    numbers = list(range(all_stages)) or [number for number, _ in layers]
    specs = [part.spec for part in parts]
    return GroupSpec(
        name,
        numbers,
        specs,
        retention=group.retention,
        window=group.window,
        tiled=parts[0].tiled,
        tokens_per_cell=like.tokens_per_cell,
        chunked=group.chunked,
    )


def _table(layer: Layer, ids: list[int]) -> list[int]:
    if layer.group.retention == "state":
        ids = [ids[max(0, len(ids) - 1 - layer.group.scratch_blocks)]]
    split = layer.split
    if split == 1 and _NULL_BLOCK not in ids:
        return ids
    return [NO_BLOCK if block == _NULL_BLOCK else block * split + piece for block in ids for piece in range(split)]


def _attention_parts(layer: Layer, tp: int) -> list[Part]:
    (piece,) = layer.pieces
    view, backend = piece.view, layer.backend
    blocks, heads, tokens, cell = view.shape
    head_major = heads == 1 or view.stride(1) > view.stride(2)
    if splits_keys():
        return _split_parts(layer, tp)
    if backend in _KEY_VALUE_BACKENDS and not layer.packed and piece.format in FORMATS:
        halves = zip("kv", view.chunk(2, dim=3), strict=True)
        return [Part(name, heads * piece.shards, FORMATS[piece.format], half) for name, half in halves]
    if backend in _KEY_VALUE_BACKENDS | _LATENT_BACKENDS and not layer.packed:
        return [Part("kv", heads * piece.shards, piece.format, view)]

    if backend == "CPU_ATTN" and head_major:
        return [Part("kv", heads * piece.shards, f"{piece.format}/{backend}", view, tiled=True)]
    page = view if head_major else view.transpose(1, 2)
    if not page[0].is_contiguous():
        raise UnsupportedError(f"{backend} needs contiguous pages to transfer: set VLLM_KV_CACHE_LAYOUT=LBHNC")
    tiles = view.as_strided((blocks, 1, tokens, heads * cell), (view.stride(0), 0, heads * cell, 1))
    tag = f"{piece.format}/{backend}/{'HNC' if head_major else 'NHC'}"
    return [Part("page", piece.shards, tag, tiles, tiled=True)]


def _split_parts(layer: Layer, tp: int) -> list[Part]:
    """On x86 in fp32, a head's tile is K as [head size, tokens] and then V as [tokens, head size]."""
    (piece,) = layer.pieces
    blocks, heads, tokens, cell = piece.view.shape
    if (layer.backend, piece.format, platform.machine()) != ("CPU_ATTN", "float32", "x86_64"):
        raise UnsupportedError("in vLLM, KVFERRY_SPLIT_KEYS is only for the CPU backend on x86-64, with float32")
    keys, values = piece.view.view(blocks, heads, 2, -1).unbind(2)
    # V lies between one head's keys and the next's, so no one stride leads through the elements of several heads.
    split = [split_keys(head.view(blocks, -1, tokens, 4), number, tp) for number, head in enumerate(keys.unbind(1))]
    return [*split, Part("v", heads * piece.shards, "fp32", values.view(blocks, heads, tokens, cell // 2))]


def _state_parts(pieces: list[Piece]) -> Iterator[Part]:
    for number, piece in enumerate(pieces):
        yield from state_parts(f"state{number}", piece.view, piece.shards, piece.format)
