"""What a sender and a receiver have in common: one transfer, which ends once."""

from abc import ABC, abstractmethod
from typing import Any

from kvferry._core import Outcome
from kvferry._transceiver import Transfer
from kvferry.errors import CancelledError, Error
from kvferry.sglang._manager import Manager
from kvferry.sglang._sglang import KVPoll, KVTransferError


class Side(ABC):
    """SGLang frees a request's pages straight after failure_exception(), abort() or clear(). So each of them returns
    only when the transfer has ended, which does not depend on the peer.
    """

    def __init__(self, mgr: Manager, bootstrap_room: int) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self.conclude_state: int | None = None
        self._transfer: Transfer | None = None  # Until its outcome is taken.
        self._error: Error | None = None

    def poll(self) -> int:
        self.kv_mgr.check()
        self._take_outcome()
        if self.conclude_state is not None:
            return self.conclude_state
        try:
            return self._progress()
        except Error as error:
            self._fail(error)
            return int(KVPoll.Failed)

    def abort(self) -> None:
        error = CancelledError("the request was aborted")
        self._fail(error)
        # Even after a success, which SGLang may not have acted on yet.
        self.conclude_state, self._error = KVPoll.Failed, self._error or error

    def clear(self) -> None:
        self.abort()

    def failure_exception(self) -> None:
        # The cause is often the same on every rank, and may have arrived since the last poll.
        self._take_outcome()
        error = self._error
        self._fail(CancelledError("the request failed on another rank"))
        if error is None:
            reason = "it failed on another rank, whose line in the server's log says why"
            raise KVTransferError(self.bootstrap_room, reason, is_from_another_rank=True)
        raise KVTransferError(self.bootstrap_room, f"kvferry ({error.code}): {error}")

    @abstractmethod
    def _progress(self) -> int:
        """The state of a request that has not ended. May raise, and so fail it."""

    @abstractmethod
    def _succeeded(self, outcome: Outcome) -> None:
        """May raise, and so fail the request after all."""

    @abstractmethod
    def _failed(self, error: Error) -> None: ...

    def _take_outcome(self) -> None:
        if self._transfer is not None and (outcome := self.kv_mgr.outcome(self._transfer, wait=False)) is not None:
            self._transfer = None
            try:
                self._succeeded(outcome.check())
                self.conclude_state = KVPoll.Success
            except Error as error:
                self._fail(error)

    def _fail(self, error: Error) -> None:
        if self.conclude_state is not None:
            return
        self.conclude_state, self._error = KVPoll.Failed, error
        if (transfer := self._transfer) is not None:
            self._transfer = None
            transfer.cancel()
            self.kv_mgr.outcome(transfer, wait=True)
        self._failed(error)


def extra_ids(state_indices: list[Any] | None) -> list[int]:
    """The window's pages or the state's slot. SGLang gives the first as an array, and the second in a list."""
    if not state_indices:
        return []
    (ids,) = state_indices
    return list((ids[0] if isinstance(ids, list) else ids).reshape(-1).tolist())
