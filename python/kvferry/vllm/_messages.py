"""What the connector's two halves tell each other. vLLM carries these between its processes, so they are plain data."""

from dataclasses import dataclass, field

from kvferry.vllm._vllm import KVConnectorHandshakeMetadata, KVConnectorMetadata


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    descriptor: str
    drafter: bool  # Whether this rank's cache includes a drafter's.
    undrafted_descriptor: str  # Where the rank serves its cache without the drafter's.


@dataclass(frozen=True)
class Claim:
    """An offer on the other side."""

    ticket: str
    drafter: bool  # Whether it includes a drafter's cache.


@dataclass
class Job:
    """One request to offer or fetch."""

    request_id: str
    claim: Claim
    tokens: int
    tables: list[list[int]]  # For each of vLLM's cache groups.
    salt: str
    token_digest: bytes
    input_key: str
    skip_tokens: int = 0
    timeout: float | None = None  # A hard deadline.

    @property
    def tag(self) -> str:
        """Tells an offer's outcome from another's. Transfer ids may repeat if a router names them."""
        return ascii(self.request_id)


@dataclass
class Chunk:
    """How much of a streamed prompt may move once this step has run."""

    request_id: str
    tokens: int
    tables: list[list[int]]
    opening: Job | None  # With the first chunk.


@dataclass
class Hold:
    """A finished request to keep for its next turn."""

    request_id: str
    jobs: list[Job]  # One for each length at which it is offered.
    lease: float


@dataclass
class Refusal:
    """A load that fails without a word to the peer. Only a worker can tell vLLM so."""

    request_id: str
    peer: str
    code: str
    message: str


@dataclass
class Step(KVConnectorMetadata):
    """The workers' orders for one engine step."""

    offers: list[Job] = field(default_factory=list)
    fetches: list[Job] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    withdrawals: list[str] = field(default_factory=list)  # The ids of streamed requests that have lost their blocks.
    holds: list[Hold] = field(default_factory=list)
    drops: list[str] = field(default_factory=list)  # The ids of held requests.
    refusals: list[Refusal] = field(default_factory=list)
    cancels: list[str] = field(default_factory=list)  # Request ids.
    renewals: list[Claim] = field(default_factory=list)
    releases: list[Claim] = field(default_factory=list)
    writers: list[str] = field(default_factory=list)  # The requests in this step that will be offered.
    zeroes_blocks: bool = False  # Whether vLLM zeroes new blocks in this step.
    idle: bool = False  # Whether the model has nothing to run, in this step or from the last.
