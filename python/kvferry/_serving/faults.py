"""Failures that only an operator can end. With recompute they cost no answer, and so would otherwise go unseen."""

import logging
import time
from dataclasses import dataclass

_SECONDS_BETWEEN_LINES = 60

# A peer that was put right often comes back under another address.
_SECONDS_REMEMBERED = 300

# An address may be a client's invention.
_MOST_FAULTS = 64


@dataclass
class _Fault:
    seen: float
    next_line: float


class Faults:
    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._faults: dict[tuple[str, str], _Fault] = {}  # By peer and code.
        self._reported: set[str] = set()

    def add(self, peer: str, code: str, message: str) -> None:
        now = time.monotonic()
        key = (peer if (peer, code) in self._faults or len(self._faults) < _MOST_FAULTS else "", code)
        fault = self._faults.setdefault(key, _Fault(now, now))
        fault.seen = now
        if now >= fault.next_line:
            fault.next_line = now + _SECONDS_BETWEEN_LINES
            self._logger.error("kvferry cannot fetch from %s until this is put right (%s): %s", peer, code, message)

    def clear(self, peer: str) -> None:
        self._faults = {key: fault for key, fault in self._faults.items() if key[0] != peer}

    def take_changes(self) -> dict[str, bool]:
        """Whether each code is in force now, if that has changed since the last call."""
        if not self._faults and not self._reported:
            return {}
        oldest = time.monotonic() - _SECONDS_REMEMBERED
        self._faults = {key: fault for key, fault in self._faults.items() if fault.seen > oldest}
        before, self._reported = self._reported, {code for _, code in self._faults}
        return {code: code in self._reported for code in before ^ self._reported}
