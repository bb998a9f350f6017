"""Describes a vLLM worker's cache tensors as a kvferry layout.

vLLM gives each layer a view [kernel blocks, heads, tokens, content]. Where a head's token is a cell of its own, the two
sides may differ in TP, block size and memory order. Other pages move as opaque tiles, under a format tag that makes
the two sides agree on whatever decides their bytes.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kvferry._core import NO_BLOCK, Blocks, CacheSpec, GroupSpec, Layout, PartSpec, Topology
from kvferry.errors import UnsupportedError
from kvferry.vllm._facts import Engine, Group, Layer, Piece
from kvferry.vllm._messages import Job

# The backends whose cell is K then V, or an MLA latent, so that any two of them can exchange caches.
_PLAIN_BACKENDS = frozenset(
    {"FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "TRITON_ATTN", "TRITON_ATTN_DIFFKV", "FLEX_ATTENTION"}
    | {"TRITON_FLASH_ATTN", "TRITON_FLASHINFER"}
    | {"FLASHMLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "CUTLASS_MLA", "TRITON_MLA", "TOKENSPEED_MLA"}
)
_NULL_BLOCK = 0

# Every TP size in use divides this.
_MOST_STATE_HEADS = 64 * 3 * 5 * 7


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

    def __init__(
        self, engine: Engine, layers: list[Layer], stage_layers: list[int], model: str, identity: dict[str, str]
    ) -> None:
        # A drafter's come last, so that the model's have the same numbers with and without one.
        layers = sorted(layers, key=lambda layer: (layer.drafts, _natural(layer.name)))

        # A kvferry group's layers have equal parts, so one of vLLM's may become several that share its table.
        alike: dict[object, list[tuple[int, list[_Part]]]] = {}
        self._tables: list[Layer] = []  # A layer of each.
        for number, layer in enumerate(layers):
            parts = list(_state_parts(layer.pieces)) if layer.group.retention == "state" else [_attention_part(layer)]
            key = layer.group, tuple((part.name, part.heads, part.format, part.view.shape) for part in parts)
            if key not in alike:
                self._tables.append(layer)
            alike.setdefault(key, []).append((number, parts))

        topology = Topology(tp=engine.tp)
        if stage_layers:
            # A worker has only its own stage's tensors, from which it has to tell the whole model's spec.
            if not len(alike) == len(engine.groups) == 1 or len(layers) != stage_layers[engine.rank // engine.tp]:
                raise UnsupportedError("with pipeline parallelism, the kvferry connector needs all layers to be alike")
            topology = Topology(tp=engine.tp, pp=len(stage_layers), stage_layers=stage_layers)
        specs = [
            _group_spec(f"group{index}", layer.group, members, sum(stage_layers))
            for index, (layer, members) in enumerate(zip(self._tables, alike.values(), strict=True))
        ]
        revision = engine.options.get("revision", "")
        self.layout = Layout(
            CacheSpec(sum(stage_layers) or len(layers), specs, model=model, revision=revision, identity=identity),
            [part.view for members in alike.values() for _, parts in members for part in parts],
            topology=topology,
            rank=engine.rank,
        )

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
            kept = f" in a window of {group.window}" if group.retention == "window" else ""
            shape = f"{part.heads} x {part.cell_bytes} bytes of {part.format}{kept}"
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


def _group_spec(name: str, group: Group, layers: list[tuple[int, list[_Part]]], all_stages: int) -> GroupSpec:
    parts = layers[0][1]
    numbers = list(range(all_stages)) or [number for number, _ in layers]
    specs = [part.spec for part in parts]
    return GroupSpec(name, numbers, specs, retention=group.retention, window=group.window, tiled=parts[0].tiled)


def _table(layer: Layer, ids: list[int]) -> list[int]:
    if layer.group.retention == "state":
        ids = [ids[max(0, len(ids) - 1 - layer.group.scratch_blocks)]]
    split = layer.split
    if split == 1 and _NULL_BLOCK not in ids:
        return ids
    return [NO_BLOCK if block == _NULL_BLOCK else block * split + piece for block in ids for piece in range(split)]


def _attention_part(layer: Layer) -> _Part:
    (piece,) = layer.pieces
    view, backend = piece.view, layer.backend
    blocks, heads, tokens, cell = view.shape
    if backend in _PLAIN_BACKENDS and not layer.packed:
        return _Part("kv", heads * piece.shards, piece.format, view)

    head_major = heads == 1 or view.stride(1) > view.stride(2)
    if backend == "CPU_ATTN" and head_major:
        return _Part("kv", heads * piece.shards, f"{piece.format}/{backend}", view, tiled=True)
    page = view if head_major else view.transpose(1, 2)
    if not page[0].is_contiguous():
        raise UnsupportedError(f"{backend} needs contiguous pages to transfer: set VLLM_KV_CACHE_LAYOUT=LBHNC")
    tiles = view.as_strided((blocks, 1, tokens, heads * cell), (view.stride(0), 0, heads * cell, 1))
    tag = f"{piece.format}/{backend}/{'HNC' if head_major else 'NHC'}"
    return _Part("page", piece.shards, tag, tiles, tiled=True)


def _state_parts(pieces: list[Piece]) -> Iterator[_Part]:
    """A piece's heads may be single channels. They are joined into as few as any TP size can still divide."""
    for number, piece in enumerate(pieces):
        total = piece.view.shape[1] * piece.shards
        heads = math.lcm(math.gcd(total, _MOST_STATE_HEADS), piece.shards)
        rows = [piece.view] if piece.view[0].is_contiguous() else piece.view.split(1, dim=2)
        for row, view in enumerate(rows):
            yield _Part(f"state{number}_{row}", heads, piece.format, view.view(len(view), heads // piece.shards, 1, -1))
