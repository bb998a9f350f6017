"""Moves the same shuffled blocks with kvferry, NIXL and Mooncake, checks every byte, and prints their rates."""

import argparse
import contextlib
import json
import math
import os
import platform
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import comparison, namespace, report
from .cases import CASES, Workload, workload_for
from .libraries import kvferry, mooncake, nixl
from .libraries.base import TIMEOUT, Setup
from .processes import RankProcesses
from .program import Program
from .values import load_values

SETUPS = {"kvferry": kvferry.setups, "nixl": nixl.setups, "mooncake": mooncake.setups}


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
        default="random",
        metavar="random|normal|FILE",
        help="what every library moves. A FILE is from benchmarks/dump_cache.py (default: %(default)s)",
    )
    add("--compression", choices=["auto", "on", "off"], default="auto", help="kvferry's (default: %(default)s)")
    add("--cases", nargs="+", choices=list(CASES), help="default: all")
    add("--links", nargs="+", choices=list(report.LINKS), default=list(report.LINKS))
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


def setups_for(arguments: argparse.Namespace, link: str) -> list[Setup]:
    setups = [setup for library in arguments.libraries for setup in SETUPS[library](link, arguments.memory == "cuda")]
    own = {"compression": arguments.compression}
    return [setup if setup.node.is_peer else replace(setup, options={**setup.options, **own}) for setup in setups]


def measure(arguments: argparse.Namespace, name: str, workload: Workload, link: str) -> dict[str, Any]:
    gpu = arguments.memory == "cuda"
    with contextlib.ExitStack() as stack:
        runners: list[comparison.Runner] = []
        for setup in setups_for(arguments, link):
            if arguments.program and not setup.node.is_peer:
                runners.append(Program(arguments.program, setup, workload, gpu, arguments.timeout))
            else:
                runners.append(RankProcesses(setup, workload, gpu, arguments.timeout))
            stack.callback(runners[-1].close)
        libraries = comparison.compare(runners, workload, arguments.rounds, arguments.sample_seconds)
    case, blocks = workload.case, sum(workload.request_blocks)
    return {
        "case": name,
        "title": case.title,
        "link": link,
        "fragment_bytes": case.fragment_bytes,
        "requests": len(workload.request_blocks),
        "tokens": blocks * case.block_size,
        "bytes": blocks * case.block_bytes,
        "ratio_to_faster_peer": report.ratio_to_faster_peer(libraries),
        "libraries": libraries,
    }


def main() -> int:
    arguments = parse_arguments()
    skipped = {} if arguments.trace or arguments.cases else {"trace": "it needs --trace FILE"}
    names = arguments.cases or [name for name in CASES if name not in skipped]
    # The ranks do no linear algebra, and NumPy's idle threads would spin.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        load_values(arguments.data)
        workloads = {name: workload_for(name, arguments.mib << 20, arguments.trace, arguments.data) for name in names}
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        namespace.enter()
        arguments.out.touch()
    except (ValueError, OSError, namespace.NotIsolatedError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 2

    began = time.monotonic()
    results: dict[str, Any] = {
        "memory": arguments.memory,
        "data": arguments.data,
        "compression": arguments.compression,
        "hardware": report.hardware(arguments.memory == "cuda"),
        "python": platform.python_version(),
        "settings": {name: getattr(arguments, name) for name in ("mib", "rounds", "sample_seconds", "program")},
        "skipped": skipped,
        "rows": [],
    }
    print(report.heading(), flush=True)
    for name, workload in workloads.items():
        for link in arguments.links:
            results["rows"].append(measure(arguments, name, workload, link))
            results["seconds"] = round(time.monotonic() - began, 1)
            # After every row, so that a run that is cut short keeps what it has.
            arguments.out.write_text(json.dumps(results, indent=1) + "\n")
            print(report.row_text(results["rows"][-1]), flush=True)
    print(*report.footnotes(results), f"Wrote {arguments.out}", sep="\n")
    return 1 if any(any(report.failures(row)) for row in results["rows"]) else 0


if __name__ == "__main__":
    sys.exit(main())
