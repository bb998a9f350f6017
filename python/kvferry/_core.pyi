from collections.abc import Iterable, Mapping, Sequence as _Sequence
from typing import Any

from typing_extensions import Unpack

import kvferry._options
import kvferry.errors


def version() -> str: ...

def release_dropped() -> None: ...

def remedy_for(code: str) -> str: ...

class PartSpec:
    """One array that each layer of a group keeps, such as K or V."""

    def __init__(self, name: str, heads: int, cell_bytes: int, format: str) -> None: ...

    @property
    def name(self) -> str: ...

    @property
    def heads(self) -> int: ...

    @property
    def cell_bytes(self) -> int: ...

    @property
    def format(self) -> str: ...

    def __hash__(self) -> int: ...

    def __eq__(self, other: object, /) -> bool: ...

class GroupSpec:
    """Layers that keep the same parts, and share a block table."""

    def __init__(self, name: str, layers: _Sequence[int], parts: _Sequence[PartSpec], *, retention: str = 'all', window: int = 0, sink_tokens: int = 0, tiled: bool = False, tokens_per_cell: int = 1, chunked: bool = False) -> None: ...

    @property
    def name(self) -> str: ...

    @property
    def layers(self) -> list[int]: ...

    @property
    def parts(self) -> list[PartSpec]: ...

    @property
    def retention(self) -> str: ...

    @property
    def window(self) -> int: ...

    @property
    def sink_tokens(self) -> int: ...

    @property
    def tiled(self) -> bool: ...

    @property
    def tokens_per_cell(self) -> int: ...

    @property
    def chunked(self) -> bool: ...

    def __hash__(self) -> int: ...

    def __eq__(self, other: object, /) -> bool: ...

class CacheSpec:
    """A model's whole cache. Two nodes transfer only if their specs agree."""

    def __init__(self, layers: int, groups: _Sequence[GroupSpec], *, model: str = '', revision: str = '', identity: Mapping[str, str] | None = None) -> None: ...

    @staticmethod
    def from_model(model: object, dtype: object | None = None, *, revision: str = '') -> CacheSpec:
        """
        From a built-in name, a model's folder or config file, or geometry such as 'layers=2,kv_heads=8,head_size=64'.
        """

    @staticmethod
    def attention(layers: int, kv_heads: int, head_size: int, dtype: object) -> CacheSpec:
        """One group of K and V that keeps every token."""

    @staticmethod
    def from_json(json: str) -> CacheSpec: ...

    def to_json(self) -> str: ...

    @property
    def model(self) -> str: ...

    @property
    def revision(self) -> str: ...

    @property
    def layers(self) -> int: ...

    @property
    def groups(self) -> list[GroupSpec]: ...

    @property
    def identity(self) -> dict[str, str]:
        """What decides the cache's values. Peers compare what both have."""

    def __repr__(self) -> str: ...

    def __hash__(self) -> int: ...

    def __eq__(self, other: object, /) -> bool: ...

def identify(folder: bytes | None, config: str | None) -> dict[str, str]: ...

class Topology:
    """How one side divides a model over its ranks."""

    def __init__(self, *, tp: int = 1, pp: int = 1, cp: int = 1, attention_dp: bool = False, stage_layers: _Sequence[int] | None = None, cp_interleave: int = 0) -> None: ...

    @staticmethod
    def parse(text: str) -> Topology:
        """Reads a text such as 'tp=4,pp=2'."""

    @property
    def tp(self) -> int: ...

    @property
    def pp(self) -> int: ...

    @property
    def cp(self) -> int: ...

    @property
    def attention_dp(self) -> bool: ...

    @property
    def stage_layers(self) -> list[int]: ...

    @property
    def cp_interleave(self) -> int: ...

    @property
    def ranks(self) -> int: ...

    def __str__(self) -> str: ...

    def __hash__(self) -> int: ...

    def __eq__(self, other: object, /) -> bool: ...

class Shard:
    """The layers and heads that one rank holds."""

    class Group:
        @property
        def layers(self) -> range:
            """Indices into GroupSpec.layers."""

        @property
        def heads(self) -> list[range]:
            """For each part."""

    @staticmethod
    def of(spec: CacheSpec, topology: Topology | str | None = None, rank: int = 0) -> Shard: ...

    @property
    def layers(self) -> range: ...

    @property
    def groups(self) -> list[Shard.Group]: ...

class CacheSize:
    """What a cache takes on one rank."""

    @property
    def bytes_per_token(self) -> int: ...

    @property
    def cross_bytes_per_token(self) -> int: ...

    @property
    def state_bytes_per_request(self) -> int: ...

    def bytes_for(self, tokens: int, cross_tokens: int = 0) -> int:
        """A whole request, with its state, and with windows honoured."""

def size_of(spec: CacheSpec, topology: Topology | str | None = None, rank: int = 0) -> CacheSize:
    """The size of one rank's shard, and by default of the whole model."""

class GroupLayout:
    @property
    def block_size(self) -> int: ...

    @property
    def blocks(self) -> int: ...

class Layout:
    """Where one rank's shard lies in memory."""

    def __init__(self, spec: CacheSpec, tensors: _Sequence[object], *, topology: Topology | str | None = None, rank: int = 0) -> None:
        """
        Describes an engine's own tensors, and keeps them alive.

        Give one of shape [blocks, heads, tokens, elements] for each group, layer and part, in that order,
        in a flat or nested list. Only the last dimension has to be contiguous.
        """

    def tensors(self, group: int = 0, *, raw: bool = False) -> list[list[Any]]:
        """
        For each of the group's layers on this rank, each part, for torch.from_dlpack or numpy.from_dlpack.

        They have the shape [blocks, heads, tokens, elements], and keep the memory alive. With `raw`, or for a
        format that DLPack lacks, the elements are bytes.
        """

    @property
    def spec(self) -> CacheSpec: ...

    @property
    def topology(self) -> Topology: ...

    @property
    def rank(self) -> int: ...

    @property
    def groups(self) -> list[GroupLayout]: ...

    @property
    def memory(self) -> str: ...

NO_BLOCK: int = -1

def hash_tokens(tokens: object) -> int:
    """
    For Blocks.token_hash. It is the same on every machine and in every release.
    """

def digest_tokens(tokens: object) -> bytes:
    """
    For Blocks.token_digest: SHA-256 of the ids as little-endian 32-bit words.
    """

class BlockTable:
    """The blocks of one group, in token order."""

    def __init__(self, ids: _Sequence[int], *, first_block: int = 0, tokens: int = 0) -> None: ...

    @property
    def ids(self) -> list[int]: ...

    @property
    def first_block(self) -> int: ...

    @property
    def tokens(self) -> int: ...

class Blocks:
    """One request's cache on one rank."""

    def __init__(self, tokens: int, tables: Iterable[object], *, cached_tokens: int = 0, salt: str = '', token_hash: int | None = None, token_digest: bytes | None = None, input_key: str = '') -> None:
        """`tables` has, for each group, a BlockTable or its ids."""

    @property
    def tokens(self) -> int: ...

    @property
    def tables(self) -> list[BlockTable]: ...

    @property
    def cached_tokens(self) -> int: ...

    @property
    def salt(self) -> str: ...

    @property
    def token_hash(self) -> int | None: ...

    @property
    def token_digest(self) -> bytes | None: ...

    @property
    def input_key(self) -> str: ...

class CacheCapacity:
    @property
    def tokens(self) -> int: ...

    @property
    def pool_bytes(self) -> int: ...

    @property
    def staging_bytes(self) -> int: ...

    @property
    def blocks(self) -> list[int]: ...

class BlockCounts:
    """total = free + cached + used + pinned."""

    @property
    def total(self) -> int: ...

    @property
    def free(self) -> int: ...

    @property
    def cached(self) -> int: ...

    @property
    def used(self) -> int: ...

    @property
    def pinned(self) -> int: ...

class CacheStats:
    @property
    def blocks(self) -> BlockCounts: ...

    @property
    def groups(self) -> list[BlockCounts]: ...

    @property
    def host_tier(self) -> BlockCounts: ...

    @property
    def sequences(self) -> int: ...

    @property
    def prefix_queries(self) -> int: ...

    @property
    def prefix_hits(self) -> int: ...

    @property
    def queried_tokens(self) -> int: ...

    @property
    def reused_tokens(self) -> int: ...

    @property
    def evictions(self) -> int: ...

    @property
    def restored_blocks(self) -> int: ...

    @property
    def copied_blocks(self) -> int: ...

class Sequence:
    """Owns one request's blocks until it is released or collected."""

    @property
    def tokens(self) -> int: ...

    @property
    def computed_tokens(self) -> int:
        """The prefix whose blocks may be shared, and must not be written."""

    @property
    def cached_tokens(self) -> int:
        """The prefix that was reused when the sequence was allocated."""

    def tables(self) -> list[BlockTable]: ...

    def blocks(self) -> Blocks:
        """
        For an offer or a fetch. The blocks stay pinned while the result, or a transfer of it, lives.
        """

    def mark_computed(self, tokens: int | None = None) -> None:
        """
        Says that the model has run over the leading tokens, which makes them reusable.
        """

    def mark_filled(self) -> None:
        """
        The same for a cache that was copied in, whose window groups hold only the tokens that they keep.
        """

    def reserve(self, tokens: int) -> None:
        """Gives window groups the blocks to compute the leading tokens."""

    def append(self, tokens: object) -> None:
        """
        Adds token ids, or a number of unknown tokens, and blocks to compute them in.
        """

    def truncate(self, tokens: int) -> None: ...

    def fork(self) -> Sequence:
        """A second sequence with the same contents."""

    def release(self) -> None:
        """Gives the blocks back. It is safe to repeat."""

    def __enter__(self) -> Sequence: ...

    def __exit__(self, *exception: object) -> None: ...

class Prefixes:
    """A cache's prefixes, for Transceiver.serve_prefixes."""

class KvCacheManager:
    """One rank's paged cache, in memory that other processes can map."""

    def __init__(self, spec: CacheSpec, **options: Unpack[kvferry._options.KvCacheOptions]) -> None: ...

    @staticmethod
    def capacity_for(spec: CacheSpec, **options: Unpack[kvferry._options.KvCacheOptions]) -> CacheCapacity:
        """What `capacity` would be. Allocates nothing."""

    @property
    def capacity(self) -> CacheCapacity: ...

    @property
    def layout(self) -> Layout: ...

    def allocate(self, tokens: object, **options: Unpack[kvferry._options.SequenceOptions]) -> Sequence:
        """
        Blocks for a prompt's token ids, reusing its longest cached prefix, or for a number of unknown tokens.
        """

    def cached_tokens(self, tokens: object, **options: Unpack[kvferry._options.SequenceOptions]) -> int:
        """The prefix that allocate() would reuse now."""

    def prefixes(self) -> Prefixes: ...

    def clear_prefixes(self) -> None: ...

    def stats(self) -> CacheStats: ...

def new_transfer_id() -> str:
    """A transfer id that cannot be guessed."""

class Descriptor:
    """How to reach one rank. str() gives the text that parse() reads."""

    def __init__(self, address: str, *, topology: object | None = None, rank: int = 0, incarnation: int = 0) -> None: ...

    @staticmethod
    def parse(text: str) -> Descriptor: ...

    @property
    def address(self) -> str: ...

    @property
    def topology(self) -> Topology: ...

    @property
    def rank(self) -> int: ...

    @property
    def incarnation(self) -> int: ...

    def __str__(self) -> str: ...

    def __hash__(self) -> int: ...

    def __eq__(self, other: object, /) -> bool: ...

class Ticket:
    """All that a receiver needs. str() gives the text that parse() reads."""

    def __init__(self, id: str, tokens: int, ranks: _Sequence[Descriptor]) -> None: ...

    @staticmethod
    def parse(text: str) -> Ticket: ...

    @staticmethod
    def merge(tickets: _Sequence[Ticket]) -> Ticket:
        """One ticket from those of a request's ranks."""

    @property
    def id(self) -> str: ...

    @property
    def tokens(self) -> int: ...

    @property
    def ranks(self) -> list[Descriptor]: ...

    def __str__(self) -> str: ...

    def __hash__(self) -> int: ...

    def __eq__(self, other: object, /) -> bool: ...

class Route:
    """The path and link to a peer, and why nothing faster was used."""

    @property
    def path(self) -> str: ...

    @property
    def link(self) -> str: ...

    @property
    def reason(self) -> str: ...

    @property
    def encrypted(self) -> bool: ...

class Outcome:
    """How a transfer ended on this rank. Times are in seconds."""

    @property
    def id(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def ok(self) -> bool: ...

    @property
    def error(self, /) -> kvferry.errors.Error | None: ...

    def check(self) -> Outcome:
        """Raises the error if there is one, and otherwise returns the outcome."""

    @property
    def route(self) -> Route: ...

    @property
    def bytes(self) -> int: ...

    @property
    def wire_bytes(self) -> int: ...

    @property
    def skipped_bytes(self) -> int: ...

    @property
    def tag(self) -> str: ...

    @property
    def vouched(self) -> bool: ...

    @property
    def payload(self, /) -> kvferry._options.Payload: ...

    @property
    def waiting(self) -> float: ...

    @property
    def elapsed(self) -> float: ...

    def __repr__(self) -> str: ...

class TransferCounters:
    @property
    def succeeded(self) -> int: ...

    @property
    def failed(self) -> dict[str, int]: ...

    @property
    def bytes(self) -> int: ...

    @property
    def wire_bytes(self) -> int: ...

    @property
    def skipped_bytes(self) -> int: ...

    @property
    def waiting(self) -> float: ...

    @property
    def moving(self) -> float: ...

class LookupCounters:
    @property
    def hits(self) -> int: ...

    @property
    def misses(self) -> int: ...

    @property
    def tokens(self) -> int: ...

class StagingStatus:
    @property
    def allocated_bytes(self) -> int: ...

    @property
    def limit_bytes(self) -> int: ...

    @property
    def used_bytes(self) -> int: ...

    @property
    def fallback_bytes(self) -> int: ...

    @property
    def chunk_bytes(self) -> int: ...

    @property
    def lanes(self) -> int: ...

    @property
    def allocations(self) -> int: ...

    @property
    def registrations(self) -> int: ...

    @property
    def fallback_uses(self) -> int: ...

class PeerStatus:
    @property
    def address(self) -> str: ...

    @property
    def rank(self) -> int: ...

    @property
    def kind(self) -> str: ...

    @property
    def route(self) -> Route: ...

class TransferStatus:
    @property
    def id(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def phase(self) -> str: ...

    @property
    def peers(self) -> list[str]: ...

    @property
    def blocks(self) -> int: ...

    @property
    def tag(self) -> str: ...

    @property
    def age(self) -> float: ...

class Status:
    """A transceiver's counters, peers and unfinished transfers."""

    @property
    def offers(self) -> TransferCounters: ...

    @property
    def fetches(self) -> TransferCounters: ...

    @property
    def stage_time(self) -> dict[str, float]: ...

    @property
    def staging(self) -> StagingStatus: ...

    @property
    def peers(self) -> list[PeerStatus]: ...

    @property
    def transfers(self) -> list[TransferStatus]: ...

    @property
    def lookups_asked(self) -> LookupCounters: ...

    @property
    def lookups_served(self) -> LookupCounters: ...

class Notifier:
    def __init__(self) -> None: ...

    @property
    def fd(self) -> int: ...

    def take(self) -> list[int]: ...

class Watch:
    def close(self) -> None: ...

class Handle:
    def watch(self, notifier: Notifier | None = None, key: int = 0) -> Watch: ...

    def release(self) -> None: ...

    @property
    def kind(self) -> str: ...

    @property
    def ticket(self) -> Ticket: ...

    def cancel(self) -> None: ...

    def mark_ready(self, layers: object | None, tokens: int | None, after: object | None, payload: object | None, blocks: Iterable[object]) -> None: ...

    def wait(self, arg: object, /) -> Outcome | None: ...

    def wait_for_layer(self, arg0: int, arg1: object, /) -> bool: ...

class Lookup:
    """The longest prefix of some tokens that all ranks of one node hold."""

    @property
    def tokens(self) -> int:
        """0 for a miss."""

    @property
    def ticket(self) -> Ticket | None:
        """For a hit. Fetch or release it, as any other."""

    @property
    def reason(self) -> str:
        """For a miss."""

    @property
    def cached_tokens(self) -> int: ...

    @property
    def bytes(self) -> int:
        """What this rank's fetch would move."""

    @property
    def expected(self) -> float | None:
        """
        The seconds that would take. None until there has been a fetch from those ranks.
        """

class Node:
    def __init__(self, arg0: Layout, arg1: dict[str, object], /) -> None: ...

    @property
    def is_open(self) -> bool: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def descriptor(self) -> Descriptor: ...

    @property
    def listen_address(self) -> str: ...

    @property
    def poll_fd(self) -> int: ...

    def offer(self, id: str, blocks: Blocks, after: object | None, lease: object | None, payload: object, streaming: bool, hold: bool, tag: str) -> Handle: ...

    def fetch(self, ticket: Ticket, blocks: Blocks, skip_tokens: int, after: object | None, timeout: object | None, tag: str, prefetch: bool) -> Handle: ...

    def lookup(self, arg0: object, arg1: object, arg2: dict[str, object], /) -> Lookup: ...

    def serve_prefixes(self, prefixes: Prefixes | None) -> None: ...

    def renew(self, arg: Ticket, /) -> None: ...

    def release(self, arg: Ticket, /) -> None: ...

    def poll(self) -> list[Outcome]: ...

    def status(self) -> Status: ...

    def check(self) -> None: ...

    def close(self) -> None: ...

    def probe(self, arg0: str, arg1: object, /) -> Route: ...

    def drain(self, arg: object, /) -> bool: ...

def secrets_from_environment() -> list[bytes]: ...

def to_seconds(arg: object, /) -> float: ...

def staging_limit(spec: CacheSpec, memory: object, **options: Unpack[kvferry._options.TransceiverOptions]) -> int:
    """
    The most bytes of `memory` that a transceiver with these options will ever take for staging.
    """

class SequenceInfo:
    """A server's sequence, as it was when the server answered."""

    @property
    def id(self) -> str: ...

    @property
    def state(self) -> str:
        """'allocated', 'receiving', 'ready' or 'failed'."""

    @property
    def tokens(self) -> int: ...

    @property
    def cached_tokens(self) -> int: ...

    @property
    def tables(self) -> list[BlockTable]: ...

    @property
    def kv_bytes(self) -> int: ...

    @property
    def fetch(self) -> Outcome | None: ...

    @property
    def offer(self) -> Outcome | None: ...

class Connection:
    def __init__(self, arg0: str, arg1: dict[str, object], /) -> None: ...

    def allocate(self, arg0: object, arg1: dict[str, object], /) -> SequenceInfo: ...

    def append(self, arg0: str, arg1: object, /) -> SequenceInfo: ...

    def truncate(self, arg0: str, arg1: int, /) -> SequenceInfo: ...

    def fork(self, id: str, ttl: object | None) -> SequenceInfo: ...

    def lookup(self, arg0: object, arg1: dict[str, object], /) -> Lookup: ...

    def put(self, arg0: str, arg1: object, arg2: int, /) -> SequenceInfo: ...

    def get(self, arg0: str, arg1: int, /) -> bytes: ...

    def mark_ready(self, arg0: str, arg1: dict[str, object], /) -> SequenceInfo: ...

    def offer(self, arg0: str, arg1: dict[str, object], /) -> Ticket: ...

    def fetch(self, arg0: Ticket, arg1: dict[str, object], /) -> SequenceInfo: ...

    def wait(self, arg0: str, arg1: object, arg2: bool, /) -> SequenceInfo: ...

    def attached(self) -> bool: ...

    def attach(self) -> Layout: ...

    def detach(self) -> None: ...

    def remove(self, arg: str, /) -> None: ...

    def renew(self, arg: Ticket, /) -> None: ...

    def release(self, arg: Ticket, /) -> None: ...

    def descriptor(self) -> Descriptor: ...

    def status(self) -> str: ...
