"""SGLang's first pipeline stage concludes a request for all the stages, and so must hear how the others' offers end."""

import threading
from typing import Any

from kvferry._transceiver import Transceiver
from kvferry.sglang._sglang import KVPoll

_POLL_SECONDS = 0.1

# A transceiver that has closed does not wait in poll().
_PAUSE_SECONDS = 0.001


class Stages:
    def __init__(self, store: Any, transceiver: Transceiver, *, is_first: bool) -> None:
        """`store` is a mapping of which the first stage can read every stage's copy."""
        self._store, self._transceiver = store, transceiver
        self._lock = threading.Lock()
        self._watched: set[str] = set()
        self._closed = threading.Event()
        self._is_first = is_first
        if not is_first:
            # SGLang does not poll a later stage's senders.
            threading.Thread(target=self._run, name="kvferry-stages", daemon=True).start()

    def watch(self, key: str) -> None:
        """`key` names the request in every stage, and is to be the tag of its offer."""
        if not self._is_first:
            self._watched.add(key)

    def concluded(self, key: str, state: int) -> None:
        with self._lock:
            if key in self._watched:
                self._store[key] = state

    def forget(self, key: str) -> None:
        with self._lock:
            self._watched.discard(key)
            self._store.pop(key)

    def agreed(self, key: str, own: int) -> int:
        """On the first stage, the request's state in all of them."""
        later = self._store.collect(key)[1:]
        return int(min(own, *(KVPoll.Transferring if state is None else state for state in later)))

    def close(self) -> None:
        self._closed.set()
        self._store.close()

    def _run(self) -> None:
        while not self._closed.wait(_PAUSE_SECONDS):
            for outcome in self._transceiver.poll(_POLL_SECONDS):
                self.concluded(outcome.tag, KVPoll.Failed if outcome.error else KVPoll.Success)
