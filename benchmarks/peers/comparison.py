"""Runs every set-up on one workload and link: a trial of each, then rounds in which the best take turns."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .cases import Workload
from .processes import MeasurementError, RankProcesses, Sample
from .program import Program

# A trial is short and noisy, so a set-up that comes this close to its library's best enters the rounds too.
_CLOSE = 0.8
_FINALISTS = 2
_FIRST_SHARE = 1 / 256
_SHORT_TRIAL_SECONDS = 0.02
_MOST_MOVES_IN_A_TRIAL = 10


Runner: TypeAlias = RankProcesses | Program


@dataclass
class Entry:
    """One set-up with one operation."""

    runner: Runner
    operation: str
    share: float = 1
    trial: float | None = None
    samples: list[Sample] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except MeasurementError as error:
            self.error = str(error)

    def try_out(self, processes: RankProcesses, sample_seconds: float, whole: bool) -> None:
        """Warms up on a growing share of the tokens, until it has them all or a sample would take too long."""
        self.share = 1 if whole else _FIRST_SHARE
        processes.warm_up(self.operation, self.share)
        # The first move of a size may pay for connections, buffers and TCP's slow start, so the last size moves twice.
        moves: list[Sample] = []
        while len(moves) < 2 or (
            len(moves) < _MOST_MOVES_IN_A_TRIAL and sum(move.seconds for move in moves) < _SHORT_TRIAL_SECONDS
        ):
            moves.append(processes.warm_up(self.operation, self.share))
            if self.share < 1 and moves[-1].seconds < sample_seconds / 2:
                self.share = min(1, self.share * min(16, sample_seconds / moves[-1].seconds))
                moves = []
        self.trial = moves[0].bytes / min(move.seconds for move in moves) / 1e9
        self.details = processes.describe()

    def report(self, workload: Workload) -> dict[str, Any]:
        setup = self.runner.setup
        result: dict[str, Any] = {
            "setup": setup.name,
            "operation": self.operation,
            "environment": dict(setup.environment),
            "options": dict(setup.options),
            "trial_gb_per_s": self.trial,
            **self.details,
        }
        if self.error is not None:
            return result | {"error": self.error}
        if self.samples:
            size, seconds = self.samples[0].bytes, statistics.median(sample.seconds for sample in self.samples)
            result |= {
                "gb_per_s": size / seconds / 1e9,
                "latency_us": seconds * 1e6,
                "bytes": size,
                "wire_bytes": statistics.median_high(sample.wire_bytes or size for sample in self.samples),
                "tokens": size * workload.case.block_size // workload.case.block_bytes,
                "shortened": size < sum(workload.request_blocks) * workload.case.block_bytes,
                "samples_us": [round(sample.seconds * 1e6, 1) for sample in self.samples],
            }
        if losses := [sample.engine_lost_seconds for sample in self.samples if sample.engine_lost_seconds is not None]:
            result |= {
                "engine_loss": sum(losses) / sum(sample.seconds for sample in self.samples),
                "engine_ms_per_gb": sum(losses) * 1e12 / sum(sample.bytes for sample in self.samples),
            }
        return result


def compare(runners: list[Runner], workload: Workload, rounds: int, sample_seconds: float) -> dict[str, Any]:
    """For each library, its best entry and the others. A library with no figure has the first error instead."""
    libraries: dict[str, list[Entry]] = {}
    for runner in runners:
        runner.load(workload)
    for runner in runners:
        entries = [Entry(runner, operation) for operation in runner.setup.operations]
        libraries.setdefault(runner.setup.library, []).extend(entries)
        with entries[0].noting_failure():
            runner.connect()

    finalists = []
    for entries in libraries.values():
        for entry in entries:
            if isinstance(entry.runner, Program):
                finalists.append(entry)
                continue
            whole = workload.is_one_block or not entry.runner.setup.node.is_peer
            with entry.noting_failure():
                entry.try_out(entry.runner, sample_seconds, whole)
        finalists += _best_of(entries)

    for number in range(rounds):
        first = number % max(1, len(finalists))
        for entry in finalists[first:] + finalists[:first]:
            if entry.error:
                continue
            with entry.noting_failure():
                entry.samples += entry.runner.sample(entry.operation, entry.share)
                entry.details = entry.details or entry.runner.describe()

    return {name: _best_report([entry.report(workload) for entry in entries]) for name, entries in libraries.items()}


def _best_of(entries: list[Entry]) -> list[Entry]:
    ranked = sorted(((entry.trial, entry) for entry in entries if entry.trial and not entry.error), key=lambda x: -x[0])
    return [entry for trial, entry in ranked[:_FINALISTS] if trial >= _CLOSE * ranked[0][0]]


def _best_report(reports: list[dict[str, Any]]) -> dict[str, Any]:
    best = max(reports, key=lambda report: (report.get("gb_per_s", 0), "error" in report))
    return best | {"others": [report for report in reports if report is not best]}
