"""The fetching side's part in vLLM's scheduler: which requests fetch, and which offers are renewed or released.

That is the generation side for a prompt, and the context side for the turn before it.
"""

import math
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass

from kvferry._core import Ticket
from kvferry._serving.handover import HeldTurn, Seals, Terms, member_id, prefix_id, pushed_id, pushing_engine, ticket_in
from kvferry.errors import Error, InvalidArgumentError
from kvferry.vllm import _vllm_pool, _vllm_requests
from kvferry.vllm._facts import Engine, Position
from kvferry.vllm._inputs import Inputs, Prefix
from kvferry.vllm._messages import Claim, Job, Refusal, Step
from kvferry.vllm._vllm import KVCacheBlocks, KVCacheManager, Request, logger

_RENEWALS_PER_LEASE = 4
_LEAST_RENEWAL_SECONDS = 0.01

# An earlier turn that takes longer than this is better computed. Its sender may even have forgotten the offer.
_TURN_SECONDS, _TURN_SECONDS_PER_TOKEN = 5, 0.001


@dataclass
class _Remote:
    """An offer that a request has a claim on, and has neither fetched nor released."""

    claim: Claim
    transfer_id: str
    tokens: int
    salt: str | None = None
    media: str = ""
    renewal_seconds: float = math.inf
    renewal_due: float = 0
    fetching: bool = False
    earlier_turn: Prefix | None = None
    version: str = ""  # The model's, when that prefix was found.


class Claims:
    def __init__(self, engine: Engine, inputs: Inputs, seals: Seals, least_turn_tokens: int) -> None:
        self._engine, self._inputs, self._seals = engine, inputs, seals
        self._least_turn_tokens = least_turn_tokens
        self._remotes: dict[str, _Remote] = {}
        self._claimed: set[str] = set()  # The remotes' transfer ids.
        self._refusals: dict[str, Refusal] = {}
        self._allocated: list[tuple[Request, _Remote, list[list[int]], int]] = []
        self._step = Step()

        # A prompt's first sample loads while the others wait, so that they find its blocks in the prefix cache.
        self._leaders: dict[str, Request] = {}  # By the prompt's transfer id.
        self._prompts: dict[str, str] = {}  # That id, for each request.

    def add(self, request: Request, kind: type[Terms | HeldTurn]) -> None:
        # The parameters come from the API's client, and nothing in them may stop the engine.
        params = _vllm_requests.transfer_params(request)
        engine = pushing_engine(params) if kind is Terms else None
        params = engine or params
        try:
            ticket = ticket_in(params)
        except InvalidArgumentError as error:
            logger.warning("The prompt of request %r runs here, since %s", request.request_id, error)
            return
        try:
            terms = self._seals.open(params, kind)
        except Error as error:
            peer = ticket.ranks[0].address
            self._refusals[request.request_id] = Refusal(request.request_id, peer, error.code, str(error))
            return
        try:
            if engine and isinstance(terms, Terms):
                ticket = _pushed_ticket(request, ticket, terms)
            if isinstance(terms, HeldTurn):
                self._claim_turn(request, ticket, terms)
            elif _vllm_requests.is_rejected(request) and request.num_prompt_tokens == 1:
                members = (Ticket(member_id(ticket.id, *member), 1, ticket.ranks) for member in terms.members)
                self._step.releases += [Claim(str(member), terms.drafter) for member in members]
            else:
                self._claim(request, _vllm_requests.position_of(request), ticket, terms)
        except InvalidArgumentError as error:
            logger.warning("The prompt of request %r runs here, since %s", request.request_id, error)

    def will_load(self, request: Request) -> bool:
        remote = self._remotes.get(request.request_id)
        return request.request_id in self._refusals or (remote is not None and not remote.fetching)

    def tokens_to_load(self, request: Request, computed_tokens: int) -> int | None:
        """None while the request has to wait for another sample of its prompt."""
        leader = self._leaders.get(self._prompts.get(request.request_id, ""), request)
        if leader is not request and (self.will_load(leader) or _vllm_requests.is_loading(leader)):
            return None
        if request.request_id in self._refusals:
            # So that vLLM has a load to fail, and kv_load_failure_policy decides.
            return 1 if computed_tokens + 1 < request.num_prompt_tokens else 0
        if not self.will_load(request):
            return 0
        remote = self._remotes[request.request_id]
        missing = remote.tokens - computed_tokens
        if remote.earlier_turn:
            worth_it = missing >= self._least_turn_tokens and remote.version == self._inputs.version(request)
            return missing if worth_it else 0
        return max(0, missing)

    def allocated(self, request: Request, blocks: KVCacheBlocks, loaded_tokens: int, manager: KVCacheManager) -> None:
        if not self.will_load(request):
            return
        if refusal := self._refusals.pop(request.request_id, None):
            self._step.refusals += [refusal] if loaded_tokens else []
        elif loaded_tokens == 0:
            self._release(request.request_id)
        else:
            remote = self._remotes[request.request_id]
            remote.fetching = True
            self._allocated.append((request, remote, list(blocks.get_block_ids()), loaded_tokens))
            self._keep_partial_blocks_private(request, remote.tokens, manager)

    def finished(self, request: Request) -> None:
        self._refusals.pop(request.request_id, None)
        prompt = self._prompts.pop(request.request_id, "")
        if self._leaders.get(prompt) is request:
            del self._leaders[prompt]
        if self.will_load(request):
            self._release(request.request_id)
        elif self._forget(request.request_id):
            # vLLM keeps the blocks until the workers report that the fetch has ended.
            self._step.cancels.append(request.request_id)

    def fetches_ended(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._forget(request_id)

    def has_orders(self) -> bool:
        return bool(self._allocated or self._step.refusals or self._step.cancels or self._step.releases)

    def take_step(self) -> Step:
        step, self._step = self._step, Step()
        now = time.monotonic()
        for request, remote, tables, loaded_tokens in self._allocated:
            # Only now does the request say how far vLLM will trust the blocks. If that is not the ticket's count, the
            # fetch is refused.
            tokens = request.num_computed_tokens
            if remote.earlier_turn:
                job = Job(request.request_id, remote.claim, tokens, tables, *remote.earlier_turn.checks)
                job.timeout = _TURN_SECONDS + _TURN_SECONDS_PER_TOKEN * loaded_tokens
            else:
                job = self._inputs.job(request, remote.claim, tokens, tables, salt=remote.salt, media=remote.media)
            job.skip_tokens = tokens - loaded_tokens
            step.fetches.append(job)
        self._allocated.clear()
        for remote in self._remotes.values():
            if now >= remote.renewal_due:
                remote.renewal_due = now + remote.renewal_seconds
                step.renewals.append(remote.claim)
        return step

    def _claim(self, request: Request, position: Position, first: Ticket, terms: Terms) -> None:
        prompt = member_id(first.id, position.prompt, 0)
        transfer_id = member_id(first.id, position.prompt, position.sample)
        tokens = request.num_prompt_tokens - terms.held_back if position.prompt else first.tokens
        if tokens <= 0:
            return
        claim = Claim(str(Ticket(transfer_id, tokens, first.ranks)), terms.drafter)
        self._prompts[request.request_id] = prompt
        offered = [position.prompt, position.sample] in terms.members
        offered |= terms.later_prompts and [0, position.sample] in terms.members
        # An offer serves one fetch.
        if not offered or transfer_id in self._claimed:
            return

        media, salt = self._inputs.media(request), request.cache_salt
        if terms.media and not media and position.prompt == 0:
            # An engine with --language-model-only has only the placeholders, and vLLM would cache the blocks as theirs.
            media = terms.media
            _vllm_requests.set_salt(request, secrets.token_hex(16))
        renewal_seconds = max(terms.lease / _RENEWALS_PER_LEASE, _LEAST_RENEWAL_SECONDS)
        self._remotes[request.request_id] = _Remote(claim, transfer_id, tokens, salt, media, renewal_seconds)
        self._claimed.add(transfer_id)
        self._leaders.setdefault(prompt, request)

        drafted = self._engine.unfinished_draft_tokens if terms.drafter else 0
        if tokens > request.num_prompt_tokens - max(0 if self._engine.rewinds else 1, drafted):
            logger.warning("The ticket of request %r is for a longer prompt, so its own runs here", request.request_id)
            self._release(request.request_id)

    def _claim_turn(self, request: Request, held: Ticket, turn: HeldTurn) -> None:
        position = _vllm_requests.position_of(request)
        if position.prompt:
            return
        self._prompts[request.request_id] = held.id
        if position.sample or held.id in self._claimed:
            return
        # The last token has to run here, to end the request.
        marks = {tokens: mark for tokens, mark in turn.prefixes if tokens < request.num_prompt_tokens}
        common = [each for each in self._inputs.prefixes(request, marks) if each.mark(held.id) == marks[each.tokens]]
        tokens = common[-1].tokens if common else turn.prefixes[0][0]
        claim = Claim(str(Ticket(prefix_id(held.id, tokens), tokens, held.ranks)), drafter=False)
        if not common:
            # When one of a turn's offers ends, so do the others.
            self._step.releases.append(claim)
            return
        self._remotes[request.request_id] = _Remote(
            claim, held.id, tokens, renewal_due=math.inf, earlier_turn=common[-1], version=self._inputs.version(request)
        )
        self._claimed.add(held.id)
        self._leaders.setdefault(held.id, request)

    def _forget(self, request_id: str) -> bool:
        remote = self._remotes.pop(request_id, None)
        if remote is not None:
            self._claimed.remove(remote.transfer_id)
        return remote is not None

    def _release(self, request_id: str) -> None:
        self._step.releases.append(self._remotes[request_id].claim)
        self._forget(request_id)

    def _keep_partial_blocks_private(self, request: Request, tokens: int, manager: KVCacheManager) -> None:
        """A window may begin inside a block. The rest of that block is not fetched, so no prefix may ever reuse it."""
        for group in self._engine.groups:
            if group.retention == "window" and tokens > group.window:
                first_whole = -((group.window - tokens) // group.block_size)
                _vllm_pool.keep_out_of_prefix_cache(manager, group, request, first_whole)


def _pushed_ticket(request: Request, engine: Ticket, terms: Terms) -> Ticket:
    params = _vllm_requests.transfer_params(request)
    name = params.get("transfer_id")
    if not name:
        name = params.get("remote_request_id")
        # The context side goes by its request's id. If this side's is another, so is that, and no offer would come.
        if not name or not (_vllm_requests.is_rejected(request) or name == _vllm_requests.router_name(request)):
            raise InvalidArgumentError("the router gave it neither a transfer_id nor its X-Request-Id")
    return Ticket(pushed_id(name), max(1, request.num_prompt_tokens - terms.held_back), engine.ranks)
