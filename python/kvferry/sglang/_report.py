"""The back end's lines in SGLang's log, and its Prometheus metrics. Each rank's transfer counts once."""

import functools
from types import SimpleNamespace
from typing import Any

from kvferry._core import Outcome
from kvferry._serving.faults import Faults
from kvferry.errors import Error
from kvferry.sglang._sglang import logger

_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@functools.cache
def _metrics() -> Any:
    # SGLang has to name the folder through which its processes share metrics before this import.
    from prometheus_client import Counter, Gauge, Histogram

    def metric(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
        return kind(f"sglang:kvferry_{name}", text, labels, **options)

    fault = "1 while fetches fail in a way that only an operator can end."
    return SimpleNamespace(
        transfers=metric(Counter, "transfers_succeeded", "Transfers that succeeded.", "kind", "link"),
        bytes=metric(Counter, "transfer_bytes", "Bytes that those transfers moved.", "kind", "link"),
        wire_bytes=metric(Counter, "transfer_wire_bytes", "Those bytes after compression.", "kind", "link"),
        skipped=metric(Counter, "transfer_skipped_bytes", "Bytes that prefix hits saved."),
        failures=metric(Counter, "transfers_failed", "Transfers that failed.", "kind", "code"),
        seconds=metric(Histogram, "fetch_seconds", "Time that a fetch took.", buckets=_SECONDS_BUCKETS),
        faults=metric(Gauge, "misconfigured", fault, "rank", "code", multiprocess_mode="mostrecent"),
    )


class Report:
    def __init__(self, rank: int, *, metrics: bool) -> None:
        self._rank = rank
        self._metrics = _metrics() if metrics else None
        self._faults = Faults(logger)
        self._routes_logged: set[tuple[str, str]] = set()
        if self._metrics:
            for code in ("mismatch", "unauthenticated", "link_refused"):
                self._metrics.faults.labels(rank, code).set(0)

    def succeeded(self, outcome: Outcome, peer: str = "") -> None:
        route = outcome.route
        if outcome.kind == "fetch":
            self._faults.clear(peer)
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

    def failed(self, kind: str, error: Error, peer: str = "") -> None:
        """SGLang logs each request's failure itself."""
        if kind == "fetch" and error.code in ("mismatch", "unauthenticated", "link_refused"):
            self._faults.add(peer, error.code, str(error))
        if self._metrics:
            self._metrics.failures.labels(kind, error.code).inc()
        self._show_faults()

    def _show_faults(self) -> None:
        for code, in_force in self._faults.take_changes().items():
            if self._metrics:
                self._metrics.faults.labels(self._rank, code).set(in_force)
