"""The half of the connector that lives in vLLM's scheduler. It has no transceiver, and only gives orders."""

import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from kvferry import _core
from kvferry._core import Descriptor, Ticket
from kvferry.vllm._groups import read_groups
from kvferry.vllm._messages import Job, Step

# Under vLLM's own logger, so that it gets vLLM's handlers and level.
logger = init_logger("vllm.kvferry")

_TICKET = "kvferry_ticket"
_LEASE = "kvferry_lease"
_DEFAULT_LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 4
_LEAST_RENEWAL_SECONDS = 0.01


@dataclass
class _Remote:
    """An offer that a request has a claim on, and has neither fetched nor released."""

    ticket: str
    transfer_id: str
    tokens: int
    renewal_seconds: float
    renewal_due: float = 0
    fetching: bool = False


class SchedulerSide:
    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig) -> None:
        self.descriptors: list[Descriptor] = []
        self._config = config
        self._hash_block_size = cache_config.hash_block_size
        self._groups = read_groups(config, cache_config)
        self._lease = _core.to_seconds(config.kv_transfer_config.get_from_extra_config("lease", _DEFAULT_LEASE_SECONDS))

        # The generation side computes the last token again, to sample from it. State cannot be rewound for that, and a
        # window has moved on, so for those the context side stops short.
        self._rewinds = all(group.retention == "all" for group in self._groups)
        self._held_back: int = max(0 if self._rewinds else 1, config.num_reprefillable_tokens)

        self._to_offer: set[str] = set()
        self._remotes: dict[str, _Remote] = {}
        self._claimed: set[str] = set()  # The remotes' transfer ids.
        self._allocated: list[tuple[Request, _Remote, list[list[int]], int]] = []
        self._step = Step()

    def add(self, request: Request) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_prefill"):
            self._claim(request, params)
        elif params.get("do_remote_decode") and self._prepare_offer(request):
            self._to_offer.add(request.request_id)

    def will_fetch(self, request: Request) -> bool:
        remote = self._remotes.get(request.request_id)
        return remote is not None and not remote.fetching

    def tokens_to_fetch(self, request: Request, computed_tokens: int) -> int:
        return max(0, self._remotes[request.request_id].tokens - computed_tokens) if self.will_fetch(request) else 0

    def allocated(self, request: Request, blocks: KVCacheBlocks, fetched_tokens: int, manager: KVCacheManager) -> None:
        if not self.will_fetch(request):
            return
        if fetched_tokens == 0:
            self._release(request.request_id)
            return
        remote = self._remotes[request.request_id]
        remote.fetching = True
        self._allocated.append((request, remote, list(blocks.get_block_ids()), fetched_tokens))
        self._keep_partial_blocks_private(request, remote.tokens, manager)

    def finished(self, request: Request, block_ids: Sequence[list[int]]) -> tuple[bool, dict[str, Any] | None]:
        """Whether the request's blocks are offered, and so must be kept, and the parameters for the generation side."""
        if self.will_fetch(request):
            self._release(request.request_id)
        elif self._forget(request.request_id):
            # vLLM keeps the blocks until the workers report that the fetch has ended.
            self._step.cancels.append(request.request_id)

        if request.request_id not in self._to_offer:
            return False, None
        self._to_offer.remove(request.request_id)
        if request.status not in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED):
            return False, None
        tokens = request.num_prompt_tokens
        if request.num_computed_tokens < tokens or (request.num_computed_tokens > tokens and not self._rewinds):
            return False, None
        # The workers make the offer in the next step. A fetch that comes sooner waits for it.
        ticket = str(Ticket(_core.new_transfer_id(), tokens, self.descriptors))
        self._step.offers.append(_job(request, ticket, tokens, list(block_ids)))
        return True, {"do_remote_prefill": True, "do_remote_decode": False, _TICKET: ticket, _LEASE: self._lease}

    def fetches_ended(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._forget(request_id)

    def has_orders(self) -> bool:
        return bool(self._allocated or self._step.offers or self._step.cancels or self._step.releases)

    def take_step(self) -> Step:
        step, self._step = self._step, Step()
        for request, remote, tables, fetched_tokens in self._allocated:
            # Only now does the request say how far vLLM will trust the blocks. If that is not the ticket's count, the
            # fetch is refused.
            tokens = request.num_computed_tokens
            step.fetches.append(_job(request, remote.ticket, tokens, tables, skip_tokens=tokens - fetched_tokens))
        self._allocated.clear()
        now = time.monotonic()
        for remote in self._remotes.values():
            if now >= remote.renewal_due:
                remote.renewal_due = now + remote.renewal_seconds
                step.renewals.append(remote.ticket)
        return step

    def _prepare_offer(self, request: Request) -> bool:
        """Shortens the prompt by the tokens that are held back. Returns whether there is anything to offer."""
        held = self._held_back
        if held == 0:
            return True
        if request.num_prompt_tokens <= held or request.skip_reading_external_kv:
            return False
        if request.prompt_token_ids is not None:
            request.prompt_token_ids = request.prompt_token_ids[:-held]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:-held]
        del request._all_token_ids[-held:]
        request.num_prompt_tokens -= held
        request.max_tokens = 1
        request.truncate_block_hashes(self._hash_block_size, self._config.num_hash_lookahead_tokens)
        return True

    def _claim(self, request: Request, params: dict[str, Any]) -> None:
        # The parameters come from the API's client, and nothing in them may stop the engine.
        try:
            ticket = Ticket.parse(params[_TICKET])
            lease = _core.to_seconds(params.get(_LEASE, self._lease))
        except (KeyError, TypeError, ValueError, RuntimeError):
            logger.warning("Request %s has no valid kvferry ticket, so its prompt runs here", request.request_id)
            return
        # The samples of one prompt share a ticket, and an offer serves one fetch.
        if ticket.id in self._claimed:
            return
        renewal_seconds = max(lease / _RENEWALS_PER_LEASE, _LEAST_RENEWAL_SECONDS)
        self._remotes[request.request_id] = _Remote(str(ticket), ticket.id, ticket.tokens, renewal_seconds)
        self._claimed.add(ticket.id)
        if ticket.tokens > request.num_prompt_tokens - self._held_back:
            logger.warning("The ticket of request %s is for a longer prompt, so its own runs here", request.request_id)
            self._release(request.request_id)

    def _forget(self, request_id: str) -> bool:
        remote = self._remotes.pop(request_id, None)
        if remote is not None:
            self._claimed.remove(remote.transfer_id)
        return remote is not None

    def _release(self, request_id: str) -> None:
        self._step.releases.append(self._remotes[request_id].ticket)
        self._forget(request_id)

    def _keep_partial_blocks_private(self, request: Request, tokens: int, manager: KVCacheManager) -> None:
        """A window may begin inside a block. The rest of that block is not fetched, so no prefix may ever reuse it."""
        for group in self._groups:
            if group.retention == "window" and tokens > group.window:
                first_whole = -((group.window - tokens) // group.block_size)
                considered = manager.coordinator.single_type_managers[group.index].num_cached_block
                considered[request.request_id] = max(considered.get(request.request_id, 0), first_whole)


def _job(request: Request, ticket: str, tokens: int, tables: list[list[int]], skip_tokens: int = 0) -> Job:
    adapter = request.lora_request.lora_name if request.lora_request else ""
    salt = _digest(request.cache_salt or "", adapter)
    token_hash = None if request.prompt_token_ids is None else _core.hash_tokens(request.prompt_token_ids[:tokens])
    return Job(request.request_id, ticket, tokens, tables, salt, token_hash, skip_tokens)


def _digest(*texts: str) -> str:
    """Of a fixed length, whatever a client sends."""
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()
