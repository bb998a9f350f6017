"""The GPU work that a transfer has to wait for, and no more.

With asynchronous scheduling the next step is queued before the last one's requests are offered. An offer that waited
for the model's stream would therefore wait for a whole unrelated prefill.
"""

from collections.abc import Iterable

import torch


class Gates:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._written: dict[str, torch.cuda.Event | None] = {}
        self.open = self.now()
        """For a transfer that waits for nothing."""

    def now(self) -> torch.cuda.Event | None:
        """The work queued so far. On a CPU it is done."""
        return torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None

    def note_written(self, request_ids: list[str]) -> None:
        if request_ids:
            self._written |= dict.fromkeys(request_ids, self.now())

    def after_writing(self, request_id: str) -> torch.cuda.Event | None:
        return self._written.get(request_id) or self.now()

    def forget(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._written.pop(request_id, None)
