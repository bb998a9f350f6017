"""The context side's offers where the router calls both sides at once, as it does for NixlConnector's push mode.

The generation side still fetches. It gets no ticket, but makes one from this engine's address and the call's name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kvferry._core import Ticket
from kvferry._serving.handover import Seals, Terms, member_id, pushed_id
from kvferry.vllm import _vllm_requests
from kvferry.vllm._facts import Engine
from kvferry.vllm._inputs import Inputs
from kvferry.vllm._messages import Chunk, Step
from kvferry.vllm._offers import Offers
from kvferry.vllm._vllm import KVCacheConfig, KVCacheManager, Request, VllmConfig


class Pushes(Offers):
    def __init__(
        self, config: VllmConfig, cache_config: KVCacheConfig, engine: Engine, inputs: Inputs, seals: Seals
    ) -> None:
        super().__init__(config, cache_config, engine, inputs, seals)
        self._requests: dict[str, Request] = {}
        self._streams: dict[str, int] = {}  # How often each request had been preempted when its stream began.
        self._withdrawals: list[str] = []

    def add(self, request: Request) -> None:
        self._requests[request.request_id] = request
        # The other samples find the first one's blocks in the generation side's prefix cache.
        if _vllm_requests.position_of(request).sample == 0:
            self._admit(request)

    def give_orders(self, step: Step, scheduled: Mapping[str, int], manager: KVCacheManager) -> None:
        super().give_orders(step, scheduled, manager)
        for request_id, preemptions in list(self._streams.items()):
            if self._requests[request_id].num_preemptions != preemptions:
                self._withdraw(request_id)
        step.withdrawals, self._withdrawals = self._withdrawals, []
        # Otherwise what a chunk has written may still change.
        if self._held_back == 0:
            for request_id in step.writers:
                self._stream(step, self._requests[request_id], scheduled[request_id], manager)

    def finished(self, request: Request, block_ids: Sequence[list[int]]) -> tuple[bool, dict[str, Any] | None]:
        if self._requests.pop(request.request_id, None) is None:
            return False, None
        preempted = self._streams.get(request.request_id, request.num_preemptions) != request.num_preemptions
        offered = request.request_id in self._pending and self._is_complete(request) and not preempted
        if offered:
            self._offer(request, self._transfer_id(request), block_ids)
        elif request.request_id in self._streams:
            self._withdraw(request.request_id)
        self._pending.pop(request.request_id, None)
        self._streams.pop(request.request_id, None)

        # The ticket is for a router that calls one side after the other, and passes the parameters on as they are.
        first = Ticket(self._call_id(request), request.num_prompt_tokens, self._descriptors)
        later_prompts = not self._engine.data_parallel and not _vllm_requests.transfer_params(request).get(
            "transfer_id"
        )
        media = self._inputs.media(request)
        terms = Terms(self._lease, self._held_back, self._drafter, media, [[0, 0]], later_prompts)
        return offered, self._seals.close_push(first, terms)

    def _stream(self, step: Step, request: Request, scheduled: int, manager: KVCacheManager) -> None:
        request_id, tokens = request.request_id, request.num_prompt_tokens
        end = request.num_computed_tokens + scheduled
        if request_id not in self._pending or request.num_computed_tokens >= tokens:
            return
        # A prompt of one chunk has nothing to overlap with.
        if request_id not in self._streams and end >= tokens:
            return
        # The last token waits for the request's end. Until then vLLM may take the blocks back at any step, so no fetch
        # may be able to succeed.
        ready = min(end, tokens - 1)
        tables = list(manager.get_block_ids(request_id))
        opening = None if request_id in self._streams else self._job(request, self._transfer_id(request), tables)
        self._streams.setdefault(request_id, request.num_preemptions)
        step.chunks.append(Chunk(request_id, ready, tables, opening))

    def _withdraw(self, request_id: str) -> None:
        # An id serves one offer only, so the request cannot have another.
        del self._streams[request_id], self._pending[request_id]
        self._withdrawals.append(request_id)

    def _call_id(self, request: Request) -> str:
        return pushed_id(
            _vllm_requests.transfer_params(request).get("transfer_id") or _vllm_requests.router_name(request)
        )

    def _transfer_id(self, request: Request) -> str:
        return member_id(self._call_id(request), _vllm_requests.position_of(request).prompt, 0)
