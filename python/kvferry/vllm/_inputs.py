"""Turns a request into what the two sides compare before any byte moves."""

from kvferry import _core
from kvferry.vllm import _vllm
from kvferry.vllm._identity import LiveModel, digest, digest_tensors
from kvferry.vllm._messages import Claim, Job
from kvferry.vllm._vllm import Request, VllmConfig


class Inputs:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self.model = LiveModel()
        _vllm.observe_model(config, self.model)

    def media(self, request: Request) -> str:
        items = _vllm.media(self._config, request)
        return digest(items) if items else ""

    def job(
        self, request: Request, claim: Claim, tokens: int, tables: list[list[int]], *, salt: str | None, media: str
    ) -> Job:
        adapter = _vllm.adapter_of(request)
        key = digest(
            self.model.weights,
            adapter and self.model.adapter(adapter),
            media,
            digest_tensors(_vllm.embeddings(request, tokens)),
        )
        token_digest = _core.digest_tokens(_vllm.token_ids(request, tokens))
        return Job(request.request_id, claim, tokens, tables, digest(salt or ""), token_digest, key)
