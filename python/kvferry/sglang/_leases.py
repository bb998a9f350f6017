"""Keeps the offers of queued requests alive. A full scheduler stops polling its queues, so a thread does this."""

import contextlib
import math
import threading

from kvferry._core import Ticket
from kvferry._transceiver import Transceiver
from kvferry.errors import Error

_RENEWALS_PER_LEASE = 4
_LEAST_SECONDS = 0.01


class Leases:
    def __init__(self, transceiver: Transceiver) -> None:
        self._transceiver = transceiver
        self._changed = threading.Condition()
        self._held: dict[object, tuple[Ticket, float]] = {}  # With the seconds between its renewals.
        self._period = math.inf  # The shortest of them.
        self._closed = False
        threading.Thread(target=self._run, name="kvferry-leases", daemon=True).start()

    def hold(self, holder: object, ticket: Ticket, lease: float) -> None:
        with self._changed:
            period = max(lease / _RENEWALS_PER_LEASE, _LEAST_SECONDS)
            self._held[holder] = ticket, period
            if period < self._period:
                self._period = period
                self._changed.notify()

    def drop(self, holder: object, *, release: bool) -> None:
        with self._changed:
            ticket, _ = self._held.pop(holder, (None, 0))
        if release and ticket is not None:
            # A ticket that does not fit this model has failed its own request already.
            with contextlib.suppress(Error):
                self._transceiver.release(ticket)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while not self._closed:
            with self._changed:
                self._changed.wait(min(self._period, 1.0))
                held = list(self._held.values())
                self._period = min((period for _, period in held), default=math.inf)
            for ticket, _ in held:
                with contextlib.suppress(Error):
                    self._transceiver.renew(ticket)
