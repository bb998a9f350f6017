"""The machine's description, and the table."""

import os
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LIBRARIES = {"kvferry": "kvferry", "nixl": "NIXL", "mooncake": "Mooncake"}


def _busy_share() -> float:
    """Of all cores, right now. The load average would still hold the build that came just before."""

    def ticks() -> tuple[int, int]:
        user, nice, system, idle, waiting = map(int, Path("/proc/stat").read_text().split()[1:6])
        return user + nice + system, idle + waiting

    before = ticks()
    time.sleep(0.3)
    busy, idle = (now - then for now, then in zip(ticks(), before, strict=True))
    return busy / max(1, busy + idle)


def hardware(gpu: bool) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    result = {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "busy_share_at_start": round(_busy_share(), 2),
    }
    if gpu and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        first = subprocess.run(query, capture_output=True, text=True, check=False).stdout.partition("\n")[0]
        result["gpu"], _, result["driver"] = first.partition(", ")
    return result


def ratio_to_faster_peer(libraries: dict[str, Any]) -> float | None:
    rates = {name: result["gb_per_s"] for name, result in libraries.items() if "gb_per_s" in result}
    ours = rates.pop("kvferry", None)
    return float(ours / max(rates.values())) if ours and rates else None


def failures(row: dict[str, Any]) -> Iterator[str]:
    for name, best in row["libraries"].items():
        for entry in (best, *best["others"]):
            if "error" in entry:
                what = f"{LIBRARIES[name]} ({entry['setup']}, {entry['operation']})"
                yield f"{row['title']}, {row['link_title']}: {what}: {entry['error']}"


def size_text(size: int) -> str:
    return f"{size / 1024:g} KiB" if size >= 1024 else f"{size} B"


def time_text(seconds: float) -> str:
    """To three digits."""
    seconds = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


def _line(case: str, fragment: str, link: str, *figures: str) -> str:
    return f"{case:<28}{fragment:>8}  {link:<15}" + "".join(f"{figure:>11}" for figure in figures)


def heading() -> str:
    return _line("GB/s", "Fragment", "Link", *LIBRARIES.values(), "kvferry is")


def row_text(row: dict[str, Any]) -> str:
    def figure(result: dict[str, Any] | None) -> str:
        if result is None or "error" in result:
            return "- " if result is None else "failed "
        if row["case"] == "one-block":
            return time_text(result["latency_us"] / 1e6) + " "
        return f"{result['gb_per_s']:#.3g}".rstrip(".") + ("*" if result["shortened"] else " ")

    ratio = row["ratio_to_faster_peer"]
    verdict = "-" if ratio is None else f"{ratio:.2f}x"
    figures = [figure(row["libraries"].get(name)) for name in LIBRARIES]
    line = _line(row["title"], size_text(row["fragment_bytes"]), row["link_title"], *figures, verdict)
    ours = row["libraries"].get("kvferry", {})
    if ours.get("wire_bytes", 0) < ours.get("bytes", 0):
        line += f"  ({ours['bytes'] / ours['wire_bytes']:.2f}x smaller on the wire)"
    if ratio is not None and ratio < 1:
        line += "  slower"
    results = [row["libraries"].get(name, {}) for name in LIBRARIES]
    if any("engine_loss" in result for result in results):
        for title, key, form in (("The engine loses", "engine_loss", ".1%"), ("In ms a GB", "engine_ms_per_gb", ".1f")):
            losses = [f"{result[key]:{form}} " if key in result else "- " for result in results]
            line += "\n" + _line(f"  {title}", "", "", *losses)
    return line


def footnotes(results: dict[str, Any]) -> Iterator[str]:
    yield f"Data: {', then '.join(results['data'])}. kvferry's compression: {results['compression']}."
    if any(best.get("shortened") for row in results["rows"] for best in row["libraries"].values()):
        yield "* On fewer tokens, to bound the time."
    if results["hardware"]["busy_share_at_start"] > 0.25:
        yield "The machine was busy, which distorts these figures. Run again when it is idle."
    for name, reason in results["skipped"].items():
        yield f"Skipped {name}: {reason}"
    for row in results["rows"]:
        yield from (f"FAILED {text}" for text in failures(row))
