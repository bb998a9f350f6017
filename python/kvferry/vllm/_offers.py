"""The context side's part in vLLM's scheduler: which requests are offered, and under what ticket."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvferry import _core
from kvferry._core import Descriptor, Ticket
from kvferry._serving.handover import Seals, Terms, member_id
from kvferry.vllm import _vllm_requests
from kvferry.vllm._facts import Engine, Position
from kvferry.vllm._inputs import Inputs
from kvferry.vllm._messages import Claim, Handshake, Job, Step
from kvferry.vllm._vllm import KVCacheConfig, KVCacheManager, Request, VllmConfig

_DEFAULT_LEASE_SECONDS = 30.0

# A call's requests arrive within moments of each other, but nothing says which is the last.
_REMEMBERED_CALLS = 4096


@dataclass
class _Call:
    """The requests of one API call. Its answer has only the first prompt's parameters, which stand for them all."""

    id: str = field(default_factory=_core.new_transfer_id)
    members: dict[tuple[int, int], bool] = field(default_factory=dict)  # Whether each [prompt, sample] is offered.
    announced: set[tuple[int, int]] | None = None  # Those that the answer names.


class Offers:
    def __init__(
        self, config: VllmConfig, cache_config: KVCacheConfig, engine: Engine, inputs: Inputs, seals: Seals
    ) -> None:
        self._config, self._cache_config = config, cache_config
        self._engine, self._inputs, self._seals = engine, inputs, seals
        self._lease = _core.to_seconds(engine.options.get("lease", _DEFAULT_LEASE_SECONDS))
        # The generation side computes the last token again, to sample from it. Where it cannot, this side stops short.
        self._held_back = max(0 if engine.rewinds else 1, engine.unfinished_draft_tokens)
        self._descriptors: list[Descriptor] = []
        self._drafter = False
        self._calls: OrderedDict[str, _Call] = OrderedDict()
        self._members: dict[str, tuple[_Call, Position]] = {}  # By request.
        self._pending: dict[str, str] = {}  # The weights that each request to be offered arrived under.
        self.jobs: list[Job] = []

    def meet(self, workers: Sequence[Handshake]) -> None:
        self._descriptors = [Descriptor.parse(worker.descriptor) for worker in workers]
        self._drafter = any(worker.drafter for worker in workers)

    def add(self, request: Request) -> None:
        position = _vllm_requests.position_of(request)
        member = position.prompt, position.sample
        call = self._calls.pop(position.call, None)
        if call is None or member in call.members:
            call = _Call()
        self._calls[position.call] = call
        if len(self._calls) > _REMEMBERED_CALLS:
            self._calls.popitem(last=False)

        call.members[member] = self._admit(request)
        if call.members[member]:
            self._members[request.request_id] = call, position

    def give_orders(self, step: Step, scheduled: Mapping[str, int], manager: KVCacheManager) -> None:
        step.offers, self.jobs = self.jobs, []
        step.writers = [request_id for request_id in scheduled if request_id in self._pending] if self._pending else []

    def finished(self, request: Request, block_ids: Sequence[list[int]]) -> tuple[bool, dict[str, Any] | None]:
        """Whether the request's blocks are offered and so must be kept, and the parameters for the generation side."""
        if request.request_id not in self._members:
            return False, None
        call, position = self._members.pop(request.request_id)
        if not self._is_complete(request) or not self._will_be_claimed(call, position):
            del self._pending[request.request_id]
            call.members[position.prompt, position.sample] = False
            return False, None
        self._offer(request, member_id(call.id, position.prompt, position.sample), block_ids)

        first = position.prompt == 0
        members = [member for member, offered in call.members.items() if offered] if first else []
        if first:
            call.announced = set(members)
        terms = Terms(
            self._lease,
            self._held_back,
            self._drafter,
            self._inputs.media(request),
            [list(member) for member in members] or [[0, position.sample]],
            later_prompts=first and not self._engine.data_parallel,
        )
        ticket = Ticket(member_id(call.id, position.prompt, 0), request.num_prompt_tokens, self._descriptors)
        return True, self._seals.close(ticket, terms)

    def _admit(self, request: Request) -> bool:
        """Whether the request can be offered."""
        if held := self._held_back:
            if request.num_prompt_tokens <= held or not _vllm_requests.can_load(request):
                return False
            _vllm_requests.shorten(self._config, self._cache_config, request, held)
        self._pending[request.request_id] = self._inputs.model.weights
        return True

    def _is_complete(self, request: Request) -> bool:
        tokens, computed = request.num_prompt_tokens, request.num_computed_tokens
        return _vllm_requests.ran_to_its_end(request) and (
            computed == tokens or (computed > tokens and self._engine.rewinds)
        )

    def _offer(self, request: Request, transfer_id: str, block_ids: Sequence[list[int]]) -> None:
        """The workers make the offer in the next step. A fetch that comes sooner waits for it."""
        self.jobs.append(self._job(request, transfer_id, list(block_ids)))
        del self._pending[request.request_id]

    def _job(self, request: Request, transfer_id: str, tables: list[list[int]]) -> Job:
        tokens, media = request.num_prompt_tokens, self._inputs.media(request)
        claim = Claim(str(Ticket(transfer_id, tokens, self._descriptors)), self._drafter)
        job = self._inputs.job(request, claim, tokens, tables, salt=request.cache_salt, media=media)
        if self._pending[request.request_id] != self._inputs.model.weights:
            job.input_key = "made while the weights changed"
        return job

    def _will_be_claimed(self, call: _Call, position: Position) -> bool:
        """An offer that the call's answer does not lead to would only pin its blocks until the lease ends."""
        if position.prompt == 0:
            return True
        first = [offered for (prompt, _), offered in call.members.items() if prompt == 0]
        if not self._engine.data_parallel:
            return any(first) or not first
        # The first prompt, or later ones, may be on another engine.
        return any(first) and (call.announced is None or (position.prompt, position.sample) in call.announced)
