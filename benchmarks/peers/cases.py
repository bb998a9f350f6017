"""What is moved: geometry, shuffled block tables, and the address lists that the peers need."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy

Array: TypeAlias = Any

CONTEXT, GENERATION = "context", "generation"
HASH_TOKENS = 512
"""The tokens that one of a Mooncake trace's hash_ids stands for."""


@dataclass(frozen=True)
class Case:
    """A pool is one region for each layer and part, and a region is [blocks, heads, tokens, cell]."""

    title: str
    model: str = "llama-3.1-8b"
    layers: int = 32
    parts: int = 2
    heads: int = 8
    cell_bytes: int = 256
    block_size: int = 16
    context_tp: int = 1
    generation_tp: int = 1
    busy: bool = False
    """An engine computes in the context rank's process."""

    @property
    def regions(self) -> int:
        return self.layers * self.parts

    @property
    def head_bytes(self) -> int:
        """One head of one block in one region."""
        return self.block_size * self.cell_bytes

    @property
    def block_bytes(self) -> int:
        """One block over all regions and ranks."""
        return self.regions * self.heads * self.head_bytes

    @property
    def fragment_bytes(self) -> int:
        return self.heads // max(self.context_tp, self.generation_tp) * self.head_bytes

    def ranks(self, side: str) -> list["Rank"]:
        tp = self.context_tp if side == CONTEXT else self.generation_tp
        share = self.heads // tp
        return [Rank(side, index, range(index * share, (index + 1) * share)) for index in range(tp)]


_TP8_RANK = Case("", model="layers=32,kv_heads=1,head_size=128", heads=1)

CASES = {
    "llama": Case("Llama-3.1-8B"),
    "tp8-rank": replace(_TP8_RANK, title="One TP 8 rank", block_size=1),
    "mla": Case("DeepSeek-V3 MLA", model="deepseek-v3", layers=61, parts=1, heads=1, cell_bytes=1152),
    "tp4-tp2": Case("TP4 → TP2", context_tp=4, generation_tp=2),
    "one-block": Case("One block"),
    "trace": replace(_TP8_RANK, title="Mooncake trace"),
    "busy": Case("Llama-3.1-8B, busy engine", busy=True),
}


@dataclass(frozen=True)
class Rank:
    side: str
    index: int
    heads: range

    @property
    def name(self) -> str:
        return f"{self.side}-{self.index}"

    def shared_heads(self, other: "Rank") -> range:
        return range(max(self.heads.start, other.heads.start), min(self.heads.stop, other.heads.stop))


@dataclass(frozen=True)
class Request:
    """Block ids in token order."""

    source: Array
    destination: Array


@dataclass(frozen=True)
class Workload:
    """One sample: requests that move one after the other."""

    case: Case
    request_blocks: tuple[int, ...]
    trace: Path | None = None
    data: str = "random"

    @property
    def pool_blocks(self) -> int:
        """The spare blocks stay poisoned, which reveals a write outside the request."""
        longest = max(self.request_blocks)
        return longest + longest // 64 + 2

    @property
    def is_one_block(self) -> bool:
        return self.request_blocks == (1,)

    def region_bytes(self, rank: Rank) -> int:
        return self.pool_blocks * len(rank.heads) * self.case.head_bytes

    def pool_bytes(self, rank: Rank) -> int:
        return self.region_bytes(rank) * self.case.regions

    def blocks(self, index: int, share: float) -> int:
        return max(1, round(self.request_blocks[index] * share))

    def request(self, index: int, share: float) -> Request:
        """The same in every process. A `share` below 1 keeps only the first tokens."""
        random = numpy.random.default_rng(index)
        count = self.blocks(index, share)
        return Request(random.permutation(self.pool_blocks)[:count], random.permutation(self.pool_blocks)[:count])


def workload_for(name: str, size: int, trace: Path | None, data: str = "random") -> Workload:
    """About `size` bytes of the case, and twice that of the trace so that it has several requests."""
    case = CASES[name]
    blocks = max(1, size // case.block_bytes)
    if name != "trace":
        return Workload(case, (1 if name == "one-block" else blocks,), data=data)
    if trace is None:
        raise ValueError("the trace case needs --trace FILE")
    return Workload(case, _trace_blocks(trace, case.block_size, 2 * blocks), trace, data)


def _trace_blocks(trace: Path, block_size: int, wanted: int) -> tuple[int, ...]:
    """The blocks of the first requests, less the prefixes that earlier ones have brought."""
    counts: list[int] = []
    cached: set[int] = set()
    with trace.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if sum(counts) >= wanted:
                break
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                tokens = int(row["input_length"])
                hashes = [int(each) for each in row.get("hash_ids") or []]
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{trace}, line {number}: not a row of a Mooncake trace ({error!r})") from None
            if tokens == 0:
                continue
            if hashes and len(hashes) not in (tokens // HASH_TOKENS, -(-tokens // HASH_TOKENS)):
                raise ValueError(
                    f"{trace}, line {number}: {len(hashes)} hash_ids for {tokens} tokens, "
                    f"but in a Mooncake trace each stands for {HASH_TOKENS}"
                )
            whole = hashes[: tokens // HASH_TOKENS]
            known = next((i for i, each in enumerate(whole) if each not in cached), len(whole))
            cached.update(whole)
            counts.append(max(1, -(-(tokens - known * HASH_TOKENS) // block_size)))
    if not counts:
        raise ValueError(f"{trace} has no requests")
    return tuple(counts)


@dataclass(frozen=True)
class Fragments:
    """Offsets into the two pools, and lengths."""

    source: Array
    destination: Array
    lengths: Array


def fragments_between(workload: Workload, request: Request, sender: Rank, receiver: Rank) -> Fragments:
    """In the sender's address order, with those that are adjacent on both sides merged."""
    case = workload.case
    heads = sender.shared_heads(receiver)
    order = numpy.argsort(request.source)

    def offsets(rank: Rank, table: Array) -> Array:
        blocks = numpy.arange(case.regions)[:, None] * workload.pool_blocks + table[order]
        return ((blocks * len(rank.heads) + heads.start - rank.heads.start) * case.head_bytes).ravel()

    source, destination = offsets(sender, request.source), offsets(receiver, request.destination)
    length = len(heads) * case.head_bytes
    continues = (numpy.diff(source) == length) & (numpy.diff(destination) == length)
    starts = numpy.flatnonzero(numpy.concatenate(([True], ~continues)))
    return Fragments(source[starts], destination[starts], numpy.diff(starts, append=len(source)) * length)
