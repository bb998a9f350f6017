"""The back end's lines in SGLang's log, and its Prometheus metrics. Each rank's transfer counts once."""

import functools
from typing import Any

from kvferry._core import Outcome
from kvferry._serving.faults import Faults
from kvferry._serving.metrics import FAULT_CODES, Metrics
from kvferry.errors import Error, UnauthenticatedError
from kvferry.sglang._sglang import logger


@functools.cache
def _metrics() -> Metrics:
    def metric(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
        return kind(f"sglang:kvferry_{name}", text, labels, **options)

    return Metrics(metric)


class Report:
    def __init__(self, rank: int, *, metrics: bool) -> None:
        self._rank = rank
        self._metrics = _metrics() if metrics else None
        self._faults = Faults(logger)
        self._routes_logged: set[tuple[str, str]] = set()
        if self._metrics:
            for code in FAULT_CODES:
                self._metrics.faults.labels(rank, code).set(0)

    def succeeded(self, outcome: Outcome, peer: str = "") -> None:
        route = outcome.route
        if outcome.kind == "fetch":
            self._faults.succeeded(peer)
            if (route.path, route.link) not in self._routes_logged:
                self._routes_logged.add((route.path, route.link))
                why = f" Nothing faster applies here, since {route.reason}." if route.reason else ""
                logger.info("kvferry is working, and fetches over %s on the %s path.%s", route.link, route.path, why)
        # A released offer ends well, but it is no transfer.
        if self._metrics and (outcome.kind == "fetch" or outcome.bytes):
            self._metrics.transfers.labels(outcome.kind, route.link).inc()
            self._metrics.bytes.labels(outcome.kind, route.link).inc(outcome.bytes)
            self._metrics.wire_bytes.labels(outcome.kind, route.link).inc(outcome.wire_bytes)
            if outcome.kind == "fetch":
                self._metrics.skipped.inc(outcome.skipped_bytes)
                self._metrics.seconds.observe(outcome.elapsed)
        self._show_faults()

    def fetch_failed(self, error: Error, peer: str, *, sealed: bool) -> None:
        """`sealed` tells whether the peer's address had a right seal. Otherwise a client may have made it up."""
        if sealed and error.code in FAULT_CODES:
            self._faults.add(peer, error.code, str(error))
        elif isinstance(error, UnauthenticatedError):
            self._faults.add_unsealed(peer, error.code, str(error))
        self.failed("fetch", error)

    def failed(self, kind: str, error: Error) -> None:
        """SGLang logs each request's failure itself."""
        if self._metrics:
            self._metrics.failures.labels(kind, error.code).inc()
        self._show_faults()

    def _show_faults(self) -> None:
        for code, in_force in self._faults.take_changes().items():
            if self._metrics:
                self._metrics.faults.labels(self._rank, code).set(in_force)
