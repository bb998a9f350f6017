"""The Prometheus metrics that both engines have. Each engine adds its own prefix and labels."""

from collections.abc import Callable
from typing import Any

FAULT_CODES = ("mismatch", "unauthenticated", "link_refused")

_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self, make: Callable[..., Any]) -> None:
        """`make` gets a class of prometheus_client, the name, the help text, the labels, and that class's options."""
        # SGLang has to name the folder through which its processes share metrics before this import.
        from prometheus_client import Counter, Gauge, Histogram

        self.transfers = make(Counter, "transfers_succeeded", "Transfers that succeeded.", "kind", "link")
        self.bytes = make(Counter, "transfer_bytes", "Bytes of successful transfers.", "kind", "link")
        self.wire_bytes = make(Counter, "transfer_wire_bytes", "Bytes moved, after compression.", "kind", "link")
        self.skipped = make(Counter, "transfer_skipped_bytes", "Bytes that prefix hits saved.")
        self.failures = make(Counter, "transfers_failed", "Transfers that failed.", "kind", "code")
        self.seconds = make(Histogram, "fetch_seconds", "Time that a fetch took.", buckets=_SECONDS_BUCKETS)
        text = "1 while fetches fail in a way that only an operator can end."
        self.faults = make(Gauge, "misconfigured", text, "rank", "code", multiprocess_mode="mostrecent")
