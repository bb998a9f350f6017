"""Finished requests whose prompt and answer the generation side keeps on offer, for the next turn's context side.

A fetch takes a whole offer, and the next prompt may leave the held tokens at any point, since a chat template writes
the answer anew. So each request is offered at several lengths, over the same blocks, and the context side picks one.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from kvferry import _core
from kvferry._core import Descriptor, Ticket
from kvferry._serving.handover import HeldTurn, Seals, prefix_id
from kvferry.vllm import _vllm_pool, _vllm_requests
from kvferry.vllm._facts import Engine
from kvferry.vllm._inputs import Inputs
from kvferry.vllm._messages import Claim, Handshake, Hold, Job, Step
from kvferry.vllm._settings import Settings
from kvferry.vllm._vllm import KVCacheManager, Request

# Each takes up to 15 of a transceiver's max_transfers.
_MOST_HOLDS = 1024


class Holds:
    def __init__(self, engine: Engine, settings: Settings, pool_blocks: int, inputs: Inputs, seals: Seals) -> None:
        self._engine, self._inputs, self._seals = engine, inputs, seals
        self._lease = settings.held_seconds
        self._most_blocks = int(settings.held_fraction * pool_blocks)
        self._descriptors: list[Descriptor] = []
        self._running: dict[str, str] = {}  # The model's version when each request arrived.
        self._held: dict[str, set[int]] = {}  # Each request's blocks, oldest first.
        self._users: Counter[int] = Counter()  # Requests may share a prefix.
        self._leaving: set[str] = set()  # Dropped, and not yet given back by every worker.
        self._paused = False
        self._new: list[Hold] = []
        self._drops: list[str] = []

    def meet(self, workers: Sequence[Handshake], manager: KVCacheManager) -> None:
        self._descriptors = [Descriptor.parse(worker.undrafted_descriptor) for worker in workers]
        _vllm_pool.observe_pool(manager, self)

    def add(self, request: Request) -> None:
        position = _vllm_requests.position_of(request)
        if position.prompt == position.sample == 0:
            self._running[request.request_id] = self._inputs.version(request)

    def finished(self, request: Request, block_ids: Sequence[list[int]]) -> dict[str, Any] | None:
        """The parameters for the next turn's context side, if the request's blocks are held."""
        version = self._running.pop(request.request_id, None)
        if version is None or self._paused or not _vllm_requests.ran_to_its_end(request):
            return None
        blocks = {block for table in block_ids for block in table} - {_vllm_pool.NULL_BLOCK}
        if version != self._inputs.version(request) or len(blocks) > self._most_blocks:
            return None
        tokens = _vllm_requests.settled_tokens(request)
        # A window has left its earlier tokens behind.
        lengths = _lengths(request.num_prompt_tokens, tokens) if self._engine.rewinds else [tokens]
        prefixes = self._inputs.prefixes(request, lengths)
        if not prefixes:
            return None

        ticket = Ticket(_core.new_transfer_id(), prefixes[-1].tokens, self._descriptors)
        tables, jobs = list(block_ids), []
        for prefix in prefixes:
            claim = Claim(str(Ticket(prefix_id(ticket.id, prefix.tokens), prefix.tokens, ticket.ranks)), drafter=False)
            jobs.append(Job(request.request_id, claim, prefix.tokens, tables, *prefix.checks))
        self._new.append(Hold(request.request_id, jobs, self._lease))
        self._held[request.request_id] = blocks
        self._users.update(blocks)
        while len(self._users) > self._most_blocks or len(self._held) > _MOST_HOLDS:
            self._drop_oldest()
        turn = HeldTurn([[prefix.tokens, prefix.mark(ticket.id)] for prefix in prefixes])
        return self._seals.close_turn(ticket, turn)

    def ended(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._leaving.discard(request_id)
            self._forget(request_id)

    def frees_blocks(self) -> bool:
        return bool(self._leaving)

    def give_orders(self, step: Step) -> None:
        step.holds, self._new = self._new, []
        step.drops, self._drops = self._drops, []

    def ran_short(self, tokens: int, free_blocks: int) -> None:
        # If the estimate is too low, or running requests share the blocks, the pool will say so again.
        if self._held and not self._leaving:
            wanted = sum(-(-tokens // group.block_size) for group in self._engine.groups) - free_blocks
            remaining = len(self._users) - max(1, wanted)
            while self._held and len(self._users) > remaining:
                self._drop_oldest()

    def pause_changed(self, paused: bool) -> None:
        # vLLM completes a pause only when every block is back.
        self._paused = paused
        while paused and self._held:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        request_id = next(iter(self._held))
        self._forget(request_id)
        self._leaving.add(request_id)
        self._drops.append(request_id)

    def _forget(self, request_id: str) -> None:
        for block in self._held.pop(request_id, ()):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]


def _lengths(prompt: int, tokens: int) -> list[int]:
    """Closest together where templates make changes: at the answer's end, and at the header that opens it."""
    answer = [prompt + (tokens - prompt) * eighths // 8 for eighths in range(8)]
    earlier = [prompt * quarters // 4 for quarters in range(1, 4)]
    return [length for length in (tokens, tokens - 4, tokens - 32, *answer, prompt - 8, *earlier) if length <= tokens]
