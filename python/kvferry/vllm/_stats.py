"""The connector's lines in vLLM's log, and its Prometheus metrics. Each rank's transfer counts once."""

import statistics
from typing import Any

from kvferry._core import Outcome
from kvferry._serving.metrics import FAULT_CODES, Metrics
from kvferry.vllm._vllm import KVConnectorPromMetrics, KVConnectorStats, VllmConfig


class KvferryStats(KVConnectorStats):
    """`data` holds plain lists, which vLLM sends to its front end.

    "offers" has [link, bytes, wire bytes], "fetches" those and [skipped bytes, seconds], "failures" [kind, code], and
    "faults" [rank, code, whether it is in force].
    """

    data: dict[str, list[Any]]

    def record(self, outcome: Outcome) -> None:
        row = [outcome.route.link, outcome.bytes, outcome.wire_bytes]
        if outcome.kind == "offer":
            self.data.setdefault("offers", []).append(row)
        else:
            self.data.setdefault("fetches", []).append([*row, outcome.skipped_bytes, outcome.elapsed])

    def record_failure(self, kind: str, code: str) -> None:
        self.data.setdefault("failures", []).append([kind, code])

    def record_fault(self, rank: int, code: str, in_force: bool) -> None:
        self.data.setdefault("faults", []).append([rank, code, in_force])

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> KVConnectorStats:
        for name, rows in other.data.items():
            self.data[name] = [*self.data.get(name, ()), *rows]
        return self

    def reduce(self) -> dict[str, int | float]:
        offers, fetches, failures = (self.data.get(name, []) for name in ("offers", "fetches", "failures"))
        summary: dict[str, int | float] = {"Offers": len(offers), "Fetches": len(fetches), "Failures": len(failures)}
        if offers:
            summary["Sent MB"] = round(sum(row[1] for row in offers) / 1e6, 3)
        if fetches:
            summary["Fetched MB"] = round(sum(row[1] for row in fetches) / 1e6, 3)
            summary["Skipped MB"] = round(sum(row[3] for row in fetches) / 1e6, 3)
            summary["Median fetch ms"] = round(statistics.median(row[4] for row in fetches) * 1e3, 3)
            summary["Longest fetch ms"] = round(max(row[4] for row in fetches) * 1e3, 3)
        return summary


class KvferryMetrics(KVConnectorPromMetrics):
    def __init__(
        self, config: VllmConfig, types: dict[Any, Any], labels: list[str], engine_labels: dict[int, list[object]]
    ) -> None:
        super().__init__(config, types, labels, engine_labels)

        def metric(kind: Any, name: str, text: str, *own_labels: str, **options: Any) -> Any:
            return types[kind](f"vllm:kvferry_{name}", text, labelnames=[*labels, *own_labels], **options)

        self._own = Metrics(metric)
        for engine in engine_labels.values():
            for code in FAULT_CODES:
                self._own.faults.labels(*engine, 0, code).set(0)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for kind, name in (("offer", "offers"), ("fetch", "fetches")):
            for link, size, wire_size, *_ in transfer_stats_data.get(name, ()):
                self._own.transfers.labels(*engine, kind, link).inc()
                self._own.bytes.labels(*engine, kind, link).inc(size)
                self._own.wire_bytes.labels(*engine, kind, link).inc(wire_size)
        for *_, skipped, seconds in transfer_stats_data.get("fetches", ()):
            self._own.skipped.labels(*engine).inc(skipped)
            self._own.seconds.labels(*engine).observe(seconds)
        for kind, code in transfer_stats_data.get("failures", ()):
            self._own.failures.labels(*engine, kind, code).inc()
        for rank, code, in_force in transfer_stats_data.get("faults", ()):
            self._own.faults.labels(*engine, rank, code).set(in_force)
