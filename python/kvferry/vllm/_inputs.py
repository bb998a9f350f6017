"""Turns a request into what the two sides compare before any byte moves."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from kvferry import _core
from kvferry._serving.identity import LiveModel, digest, digest_if_any, digest_tensors
from kvferry.vllm import _vllm, _vllm_model, _vllm_requests
from kvferry.vllm._messages import Claim, Job
from kvferry.vllm._vllm import Request, VllmConfig


@dataclass(frozen=True)
class Prefix:
    """A request's leading tokens, as another request that begins in the same way would have them."""

    tokens: int
    salt: str
    token_digest: bytes
    input_key: str

    @property
    def checks(self) -> tuple[str, bytes, str]:
        """In a Job's order."""
        return self.salt, self.token_digest, self.input_key

    def mark(self, transfer_id: str) -> str:
        """Tells which prefix is worth asking for. The sender still compares all of it."""
        return digest(transfer_id, self.salt, self.token_digest.hex(), self.input_key)[:16]


class Inputs:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self.model = LiveModel(_vllm.logger, _vllm_model.adapter_folder)
        _vllm_model.observe_model(config, self.model)

    def media(self, request: Request) -> str:
        items = _vllm_requests.media(self._config, request)
        return digest(items) if items else ""

    def version(self, request: Request) -> str:
        """Of the weights and the request's adapter, as they are now."""
        adapter = _vllm_model.adapter_of(request)
        return digest(self.model.weights, adapter and self.model.adapter(adapter))

    def prefixes(self, request: Request, lengths: Iterable[int]) -> list[Prefix]:
        """Shortest first. None ends inside an image, whose tokens may attend to later ones."""
        if _vllm_requests.has_embeddings(request):
            return []
        items = _vllm_requests.media(self._config, request)
        spans = [range(offset + 1, offset + length) for _, offset, length, _ in items]
        ends = sorted({end for end in lengths if end > 0 and not any(end in span for span in spans)})
        ids = array("I", _vllm_requests.token_ids(request, max(ends, default=0)))
        salt, version = digest(request.cache_salt or ""), self.version(request)
        found, tokens = [], hashlib.sha256()
        for begin, end in zip([0, *ends], ends, strict=False):
            tokens.update(ids[begin:end])
            key = digest("prefix", version, [item for item in items if item[1] < end])
            found.append(Prefix(end, salt, tokens.digest(), key))
        return found

    def job(
        self, request: Request, claim: Claim, tokens: int, tables: list[list[int]], *, salt: str | None, media: str
    ) -> Job:
        adapter = _vllm_model.adapter_of(request)
        key = digest_if_any(
            self.model.weights,
            adapter and self.model.adapter(adapter),
            media,
            digest_tensors(_vllm_requests.embeddings(request, tokens)),
        )
        token_digest = _core.digest_tokens(_vllm_requests.token_ids(request, tokens))
        return Job(request.request_id, claim, tokens, tables, digest_if_any(salt), token_digest, key)
