"""Moves the same shuffled blocks with kvferry, NIXL and Mooncake, checks every byte, and prints their rates."""

import argparse
import contextlib
import json
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import comparison, namespace, report
from .cases import CASES, CONTEXT, GENERATION
from .libraries import kvferry, mooncake, nixl
from .libraries.base import TIMEOUT, Pairing, Setup
from .links import Link, LinkError, links, shaped
from .processes import RankProcesses
from .program import Program
from .rows import Row, plan
from .values import load_values

SETUPS = {"kvferry": kvferry.setups, "nixl": nixl.setups, "mooncake": mooncake.setups}
# A peer's sample is not cut so short that its first round trip would weigh much.
_ROUND_TRIPS_IN_A_SAMPLE = 25


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run compare", description=__doc__)
    add = parser.add_argument
    add("--memory", choices=["host", "cuda"], default="host")
    add(
        "--data",
        nargs="+",
        default=["random"],
        metavar="random|normal|FILE",
        help="what every library moves. Each further one repeats the llama row on tcp and limited. "
        "A FILE is from benchmarks/dump_cache.py (default: random)",
    )
    add("--compression", choices=["auto", "on", "off"], default="auto", help="kvferry's (default: %(default)s)")
    add("--cases", nargs="+", choices=list(CASES), help="on every link (default: the usual ones of each link)")
    add("--links", nargs="+", choices=list(links()), default=list(links()))
    add("--gbit", type=positive(float), default=10, help="the limited link's rate in Gb/s (default: %(default)s)")
    add("--round-trip-ms", type=positive(float), default=20, help="the long link's (default: %(default)s)")
    add("--libraries", nargs="+", choices=list(SETUPS), default=list(SETUPS))
    add("--trace", type=Path, help="a Mooncake trace in JSON lines, for the trace case")
    add("--mib", type=positive(int), default=256, help="the size of a request (default: %(default)s)")
    add("--rounds", type=positive(int), default=5, help="default: %(default)s")
    add(
        "--sample-seconds",
        type=positive(float),
        default=0.4,
        help="a peer that needs much longer is measured on fewer tokens (default: %(default)s)",
    )
    add("--timeout", type=positive(float), default=TIMEOUT, help="seconds for any one step (default: %(default)s)")
    add("--program", help="measure kvferry with this command's bench and replay, in place of the Python package")
    add("--out", type=Path, default=Path("build/peers.json"), help="default: %(default)s")
    return parser.parse_args()


def setups_for(arguments: argparse.Namespace, pairing: Pairing) -> list[Setup]:
    setups = [setup for library in dict.fromkeys(arguments.libraries) for setup in SETUPS[library](pairing)]
    own = {"compression": arguments.compression}
    return [setup if setup.node.is_peer else replace(setup, options={**setup.options, **own}) for setup in setups]


def measure(arguments: argparse.Namespace, rows: list[Row], link: Link) -> Iterator[dict[str, Any]]:
    """The results of rows that share their processes."""
    # Two processes would take turns on the GPU, so beside an engine the generation side is on the host.
    sides = (CONTEXT,) if rows[0].workload.case.busy else (CONTEXT, GENERATION)
    pairing = Pairing(link.same_host, sides if arguments.memory == "cuda" else ())
    sample_seconds = max(arguments.sample_seconds, _ROUND_TRIPS_IN_A_SAMPLE * link.round_trip)

    with shaped(link), contextlib.ExitStack() as stack:

        def start(setup: Setup) -> comparison.Runner:
            if arguments.program and not setup.node.is_peer:
                return Program(arguments.program, setup, bool(pairing.gpu_sides), arguments.timeout)
            processes = RankProcesses(setup, [row.workload for row in rows], pairing, arguments.timeout)
            stack.callback(processes.close)
            return processes

        runners = [start(setup) for setup in setups_for(arguments, pairing)]
        for row in rows:
            runners = [start(runner.setup) if runner.failure else runner for runner in runners]
            yield row_result(row, link, comparison.compare(runners, row.workload, arguments.rounds, sample_seconds))


def row_result(row: Row, link: Link, libraries: dict[str, Any]) -> dict[str, Any]:
    case, blocks = row.workload.case, sum(row.workload.request_blocks)
    return {
        "case": row.case,
        "title": row.title,
        "link": row.link,
        "link_title": link.title,
        "data": Path(row.workload.data).name,
        "fragment_bytes": case.fragment_bytes,
        "requests": len(row.workload.request_blocks),
        "tokens": blocks * case.block_size,
        "bytes": blocks * case.block_bytes,
        "ratio_to_faster_peer": report.ratio_to_faster_peer(libraries),
        "libraries": libraries,
    }


def run(arguments: argparse.Namespace, groups: list[list[Row]]) -> dict[str, Any]:
    began = time.monotonic()
    settings = ("mib", "rounds", "sample_seconds", "gbit", "round_trip_ms", "program")
    results: dict[str, Any] = {
        "memory": arguments.memory,
        "data": [Path(data).name for data in arguments.data],
        "compression": arguments.compression,
        "hardware": report.hardware(arguments.memory == "cuda"),
        "python": platform.python_version(),
        "settings": {name: getattr(arguments, name) for name in settings},
        "skipped": {} if arguments.trace or arguments.cases else {"trace": "it needs --trace FILE"},
        "rows": [],
    }

    def save() -> None:
        """After every row, so that a run that is cut short keeps what it has."""
        results["seconds"] = round(time.monotonic() - began, 1)
        arguments.out.write_text(json.dumps(results, indent=1) + "\n")

    print(report.heading(), flush=True)
    for rows in groups:
        link = links(arguments.gbit, arguments.round_trip_ms)[rows[0].link]
        if arguments.program and rows[0].workload.case.busy:
            results["skipped"]["busy"] = "it needs the Python package, and not --program"
        else:
            try:
                for result in measure(arguments, rows, link):
                    results["rows"].append(result | {"ended_at_seconds": round(time.monotonic() - began, 1)})
                    save()
                    print(report.row_text(result), flush=True)
            except LinkError as error:
                results["skipped"][link.title] = str(error)
        save()
    return results


def main() -> int:
    arguments = parse_arguments()
    # Idle threads of NumPy's would spin, and the engine on a host is to take one core.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        for data in arguments.data:
            load_values(data)
        groups = plan(arguments.cases, arguments.links, arguments.data, arguments.mib << 20, arguments.trace)
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        namespace.enter()
        arguments.out.touch()
    except (ValueError, OSError, namespace.NotIsolatedError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 2

    results = run(arguments, groups)
    print(*report.footnotes(results), f"Wrote {arguments.out}", sep="\n")
    return 1 if not results["rows"] or any(any(report.failures(row)) for row in results["rows"]) else 0


if __name__ == "__main__":
    sys.exit(main())
