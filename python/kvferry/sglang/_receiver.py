"""One request on one generation rank: a fetch that starts as soon as SGLang has pages for it."""

import json
from concurrent.futures import Future
from typing import Any

from kvferry._core import Outcome, Ticket
from kvferry._serving.handover import Terms, ticket_in
from kvferry.errors import Error, InvalidArgumentError, MismatchError, UnsupportedError
from kvferry.sglang import _sglang
from kvferry.sglang._bootstrap import ContextServer, transfer_id
from kvferry.sglang._manager import Manager
from kvferry.sglang._sglang import BaseKVReceiver, KVPoll
from kvferry.sglang._side import Side, extra_ids

_REQUEST_ADVICE = (
    ". Both sides need the same tokenizer and chat template, the same LoRA adapter's files, and after a live update "
    "the same weight version"
)


class Receiver(Side, BaseKVReceiver):
    # What SGLang's queues read of any receiver.
    require_staging = False
    abort_notified = False

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr, bootstrap_room)
        self._peer = bootstrap_addr
        self._sealed = False  # Whether the peer is a context rank's address whose seal was right.
        self._ticket: Future[Ticket] = Future()
        self._first_token: int | None = None  # If another engine runs the prompt.
        self._row = 0

    def start(self, req: Any, *, resumed: bool) -> None:
        try:
            if resumed:
                raise UnsupportedError("the kvferry back end cannot have a retracted request's prompt run again")
            self._prompt = _sglang.read_prompt(req)
            if (handover := _sglang.handover_in(req)) is not None:
                self._accept(handover, req)
            else:
                self.kv_mgr.directory.find(self._peer).add_done_callback(lambda server: self._found(server, req))
        except Error as error:
            self._fail(error)

    def init(self, prefill_dp_rank: int) -> None:
        """start() has done all that this is for."""

    def send_metadata(
        self, kv_indices: Any, aux_index: int, state_indices: list[Any] | None = None, decode_prefix_len: int = 0
    ) -> None:
        if self.conclude_state is not None:
            return
        self._row, manager = aux_index, self.kv_mgr
        try:
            tables = manager.cache.tables(kv_indices.tolist(), extra_ids(state_indices), decode_prefix_len)
            blocks = manager.blocks(self._prompt, tables)
            self._transfer = manager.transceiver.fetch(self._ticket.result(), blocks, skip_tokens=decode_prefix_len)
        except Error as error:
            self._fail(error)

    def _found(self, server: Future[ContextServer], req: Any) -> None:
        """Runs on the look-up's thread, if that was still going."""
        try:
            groups = server.result().groups
            if not 0 <= (group := _sglang.context_group(req, len(groups))) < len(groups):
                raise InvalidArgumentError(f"the context server has no data-parallel group {group}")
            ticket = Ticket(transfer_id(self.bootstrap_room), len(self._prompt.tokens), groups[group])
            self._claim(ticket, server.result().lease)
        except Exception as error:
            self._ticket.set_exception(error if isinstance(error, Error) else InvalidArgumentError(str(error)))

    def _accept(self, handover: Any, req: Any) -> None:
        # It comes from the API's client, and nothing in it may stop the engine.
        try:
            given = json.loads(handover)
            params, token = dict(given["kv_transfer_params"]), given["first_token"]
        except (KeyError, TypeError, ValueError, RecursionError):
            raise InvalidArgumentError("custom_params.kvferry needs kv_transfer_params and first_token") from None
        ticket = ticket_in(params)
        self._peer = ticket.ranks[0].address
        self._claim(ticket, self.kv_mgr.seals.open(params, Terms).lease)
        if type(token) is not int or not 0 <= token < self.kv_mgr.vocabulary:
            raise InvalidArgumentError("first_token is not one of the model's token ids")
        if _sglang.wants_logprobs(req):
            raise UnsupportedError("the first token's log-probabilities do not pass from another engine to SGLang")
        if ticket.tokens != len(self._prompt.tokens):
            raise MismatchError(
                f"the ticket is for {ticket.tokens} tokens of a prompt of {len(self._prompt.tokens)}. SGLang needs "
                "them all, which vLLM does not give for a model with windows, state or a drafter"
            )
        self._first_token = token

    def _claim(self, ticket: Ticket, lease: float) -> None:
        self._peer, self._sealed = ticket.ranks[0].address, True
        self.kv_mgr.leases.hold(self, ticket, lease)
        self._ticket.set_result(ticket)
        # The request may have ended during the look-up.
        if self.conclude_state is not None:
            self.kv_mgr.leases.drop(self, release=True)

    def _progress(self) -> int:
        if not self._ticket.done():
            return int(KVPoll.Bootstrapping)
        self._ticket.result()
        return int(KVPoll.WaitingForInput if self._transfer is None else KVPoll.Transferring)

    def _succeeded(self, outcome: Outcome) -> None:
        manager = self.kv_mgr
        if not outcome.vouched:
            # SGLang would cache the pages as a prefix of these tokens.
            raise MismatchError("the sender did not vouch for the tokens")
        if self._first_token is None:
            manager.first_tokens.write(self._row, self.bootstrap_room, outcome.payload)
        else:
            manager.first_tokens.write_token(self._row, self.bootstrap_room, self._first_token)
        manager.leases.drop(self, release=False)
        manager.report.succeeded(outcome, self._peer)

    def _failed(self, error: Error) -> None:
        if "differs from its offer" in str(error):
            self._error = error = type(error)(f"{error}{_REQUEST_ADVICE}")
        # SGLang never tries a room twice, so the context side can have its pages back now.
        self.kv_mgr.leases.drop(self, release=True)
        self.kv_mgr.report.fetch_failed(error, self._peer, sealed=self._sealed)
