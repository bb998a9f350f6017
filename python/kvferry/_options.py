"""The types of keyword options. Each is the field of the same name in the C++ header, which documents it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, Protocol, TypeAlias, TypedDict

from kvferry._core import Descriptor, Topology


class _HasCudaStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


Duration: TypeAlias = float | str
"""Seconds, or a text such as "250ms"."""

Size: TypeAlias = int | str
"""Bytes, or a text such as "4GiB"."""

Stream: TypeAlias = _HasCudaStream | int
"""A torch.cuda.Stream, or a cudaStream_t."""

Payload: TypeAlias = bytes


class KvCacheOptions(TypedDict, total=False):
    memory: object
    capacity: Size
    free_fraction: float
    tokens: int
    blocks: Sequence[int]
    staging_bytes: Size
    block_size: int
    topology: Topology | str
    rank: int
    request_tokens: int
    cross_tokens: int
    step_tokens: int
    prefix_reuse: bool
    host_tier_bytes: Size
    stream: Stream
    across_containers: bool


class SequenceOptions(TypedDict, total=False):
    salt: str
    for_fetch: bool
    first_chunk: int
    cross_tokens: int
    input_key: str


class TransceiverOptions(TypedDict, total=False):
    listen: str
    advertise: str
    data_interface: str
    data_ports: str
    path: Literal["auto", "direct", "tcp", "ucx", "ucx-tcp", "nccl"]
    require_links: Sequence[Literal["cuda-ipc", "shared-memory", "rdma", "nccl", "tcp"]]
    secrets: Sequence[str]
    trusted_links: Sequence[Literal["rdma", "tcp"]]
    insecure: bool
    checksum: bool
    lease: Duration
    max_lease: Duration
    timeout: Duration
    peer_timeout: Duration
    lanes: int
    chunk_bytes: Size
    staging_bytes: Size
    fallback_bytes: Size
    max_sms: int
    max_transfers: int
    compression: Literal["auto", "on", "off"]
    socket_dir: str | os.PathLike[str]


class LookupOptions(TypedDict, total=False):
    salt: str
    input_key: str
    cached_tokens: int
    min_tokens: int
    timeout: Duration


class ClientOptions(TypedDict, total=False):
    secret: str
    token: str
    timeout: Duration
    ca_file: str | os.PathLike[str]
    insecure: bool
    socket_dir: str | os.PathLike[str]


class AllocateOptions(TypedDict, total=False):
    salt: str
    cross_tokens: int
    input_key: str
    ttl: Duration


class FetchOptions(AllocateOptions, total=False):
    tokens: object
    timeout: Duration
    prefetch: bool


class ClientLookupOptions(TypedDict, total=False):
    ranks: Sequence[Descriptor | str]
    salt: str
    input_key: str
    only_longer: bool
    timeout: Duration


class ReadyOptions(TypedDict, total=False):
    layers: range | int
    tokens: int
    payload: bytes


class OfferOptions(TypedDict, total=False):
    transfer: str
    lease: Duration
    payload: bytes
    streaming: bool
    delete_when_done: bool
    hold: bool


def fixed_ports(options: Mapping[str, object]) -> Iterator[tuple[str, str, int]]:
    """The name, host and port of each address option that has a port of its own, which ranks cannot share."""
    for name in ("listen", "advertise"):
        host, _, port = str(options.get(name, "")).rpartition(":")
        # A bare IPv6 address has colons too.
        if port.isdigit() and int(port) != 0 and (":" not in host or host.endswith("]")):
            yield name, host, int(port)
