"""What the connector's two halves tell each other. vLLM carries these between its processes, so they are plain data."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata, KVConnectorMetadata


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    descriptor: str


@dataclass
class Job:
    """One request to offer or fetch."""

    request_id: str
    ticket: str
    tokens: int
    tables: list[list[int]]  # For each of vLLM's cache groups.
    salt: str
    token_hash: int | None
    skip_tokens: int = 0


@dataclass
class Step(KVConnectorMetadata):
    """The workers' orders for one engine step."""

    offers: list[Job] = field(default_factory=list)
    fetches: list[Job] = field(default_factory=list)
    cancels: list[str] = field(default_factory=list)  # Request ids.
    renewals: list[str] = field(default_factory=list)  # Tickets.
    releases: list[str] = field(default_factory=list)  # Tickets.
