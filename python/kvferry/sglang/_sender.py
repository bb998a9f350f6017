"""One request on one context rank: a streaming offer, made on arrival, that grows with each prefill chunk."""

import time
from typing import Any

from kvferry._core import Outcome
from kvferry.errors import CancelledError, Error, MismatchError, TimedOutError, UnsupportedError
from kvferry.sglang import _sglang
from kvferry.sglang._bootstrap import transfer_id
from kvferry.sglang._manager import Manager
from kvferry.sglang._sglang import BaseKVSender, KVPoll, KVTransferMetric
from kvferry.sglang._side import Side, extra_ids


class Sender(Side, BaseKVSender):
    # SGLang sets this if the pages of the next send() are still being written.
    _next_send_wait_event: Any = None

    def __init__(
        self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int, req_has_disagg_prefill_dp_rank: bool = False
    ) -> None:
        super().__init__(mgr, bootstrap_room)
        self._deadline = time.monotonic() + mgr.timeouts.for_receiver
        self._weights = mgr.model.weights
        # The first generation rank always reads the first context rank. A replica may have no reader to wait for.
        self._wanted = mgr.place.rank != 0
        self._tokens = self._computed = self._row = 0
        self._pages: list[int] = []  # Computed, and not yet in the offer.
        self._offered = 0
        self._metric = KVTransferMetric()
        self._last_chunk_at = 0.0
        self._key = ""

    def start(self, req: Any) -> None:
        manager, place = self.kv_mgr, self.kv_mgr.place
        self._key = _sglang.request_key(req)
        if manager.stages:
            manager.stages.watch(self._key)
        try:
            blocks = manager.blocks(_sglang.read_prompt(req), manager.cache.no_tables())
            if (group := _sglang.context_group(req, place.groups)) != place.group:
                raise UnsupportedError(
                    f"the request runs in data-parallel group {place.group}, and the generation side will look in "
                    f"{group}: use --load-balance-method follow_bootstrap_room, or give both disagg_prefill_dp_rank"
                )
            self._tokens = blocks.tokens
            offer_id = transfer_id(self.bootstrap_room)
            self._transfer = manager.transceiver.offer(offer_id, blocks, streaming=True, tag=self._key)
        except Error as error:
            self._fail(error)

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._row = aux_index
        if self._computed:
            self._fail(CancelledError("SGLang took back the pages of a request that was being sent"))

    def send(self, kv_indices: Any, state_indices: list[Any] | None = None, *, num_kv_tokens: int) -> None:
        written, self._next_send_wait_event = self._next_send_wait_event, None
        if self._transfer is None:
            return
        manager, cache = self.kv_mgr, self.kv_mgr.cache
        self._computed += num_kv_tokens
        self._pages += kv_indices.tolist()
        last = self._computed == self._tokens
        ready = self._tokens if last else min(self._computed, cache.streamable(self._tokens))
        count = len(self._pages) if last else (ready - self._offered) // manager.kv_args.page_size
        pages, self._pages, self._offered = self._pages[:count], self._pages[count:], ready
        try:
            if manager.model.weights != self._weights:
                raise MismatchError("the weights changed while the request was on the context side")
            self._transfer.mark_ready(
                tokens=ready,
                after=written if cache.device.type == "cuda" else None,
                payload=manager.first_tokens.read(self._row) if last else None,
                blocks=cache.tables(pages, extra_ids(state_indices)),
            )
        except Error as error:
            self._fail(error)
        self._last_chunk_at = time.monotonic()

    def poll_pp_consensus(self) -> int:
        """SGLang calls this on the first pipeline stage, and every stage acts on the answer."""
        own, stages = self.poll(), self.kv_mgr.stages
        return stages.agreed(self._key, own) if stages else own

    def poll_pp_release(self) -> int:
        return self.poll_pp_consensus()

    def clear(self) -> None:
        super().clear()
        self._leave_stages()

    def failure_exception(self) -> None:
        try:
            super().failure_exception()
        finally:
            self._leave_stages()

    def failed_by_requested_abort(self) -> bool:
        return isinstance(self._error, CancelledError)

    def get_transfer_metric(self) -> KVTransferMetric:
        return self._metric

    def _progress(self) -> int:
        # A prompt that ran before the generation side had room could fill the pool that the others are waiting for.
        self._wanted = self._wanted or self.kv_mgr.is_fetched(transfer_id(self.bootstrap_room))
        if self._wanted:
            return int(KVPoll.Transferring if self._computed == self._tokens else KVPoll.WaitingForInput)
        if time.monotonic() > self._deadline:
            raise TimedOutError("the generation side had no room within SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT")
        return int(KVPoll.Bootstrapping)

    def _succeeded(self, outcome: Outcome) -> None:
        if self._computed < self._tokens:
            raise CancelledError("the generation side gave the request up")
        seconds = time.monotonic() - self._last_chunk_at
        self._metric = KVTransferMetric(transfer_latency_s=seconds, transfer_total_bytes=outcome.bytes)
        self._tell_stages(KVPoll.Success)
        self.kv_mgr.report.succeeded(outcome)

    def _failed(self, error: Error) -> None:
        self._tell_stages(KVPoll.Failed)
        self.kv_mgr.report.failed("offer", error)

    def _tell_stages(self, state: int) -> None:
        if self.kv_mgr.stages:
            self.kv_mgr.stages.concluded(self._key, state)

    def _leave_stages(self) -> None:
        if self.kv_mgr.stages:
            self.kv_mgr.stages.forget(self._key)
