"""Failures that only an operator can end. With recompute they cost no answer, and so would otherwise go unseen."""

import logging
import math
import time
from dataclasses import dataclass

_SECONDS_BETWEEN_LINES = 60

# A peer that was put right often comes back under another address.
_SECONDS_REMEMBERED = 300

# Without a secret, an address may be a client's invention.
_MOST_FAULTS = 64

_OTHER_PEERS, _UNSEALED = "other peers", "unsealed"


@dataclass
class _Fault:
    seen: float
    next_line: float


class Faults:
    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._faults: dict[tuple[str, str], _Fault] = {}  # By peer and code.
        self._reported: set[str] = set()
        self._last_success = self._next_warning = -math.inf

    def add(self, peer: str, code: str, message: str) -> None:
        known = (peer, code) in self._faults or len(self._faults) < _MOST_FAULTS
        self._raise(peer if known else _OTHER_PEERS, peer, code, message)

    def add_unsealed(self, peer: str, code: str, message: str) -> None:
        """For a ticket whose seal was not accepted. A client can make one up, and it then looks like a wrong secret.

        So it is a fault only while no fetch succeeds.
        """
        now = time.monotonic()
        if now - self._last_success >= _SECONDS_REMEMBERED:
            self._raise(_UNSEALED, peer, code, message)
        elif now >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_LINES
            self._logger.warning("kvferry refused a ticket that names %s (%s): %s", peer, code, message)

    def succeeded(self, peer: str) -> None:
        self._last_success = time.monotonic()
        self._faults = {key: fault for key, fault in self._faults.items() if key[0] not in (peer, _UNSEALED)}

    def take_changes(self) -> dict[str, bool]:
        """Whether each code is in force now, if that has changed since the last call."""
        if not self._faults and not self._reported:
            return {}
        oldest = time.monotonic() - _SECONDS_REMEMBERED
        self._faults = {key: fault for key, fault in self._faults.items() if fault.seen > oldest}
        before, self._reported = self._reported, {code for _, code in self._faults}
        return {code: code in self._reported for code in before ^ self._reported}

    def _raise(self, key: str, peer: str, code: str, message: str) -> None:
        now = time.monotonic()
        fault = self._faults.setdefault((key, code), _Fault(now, now))
        fault.seen = now
        if now >= fault.next_line:
            fault.next_line = now + _SECONDS_BETWEEN_LINES
            self._logger.error("kvferry cannot fetch from %s until this is put right (%s): %s", peer, code, message)
