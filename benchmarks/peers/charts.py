"""Draws the benchmark's JSON as one chart: how long a prompt waits for its cache, in each case and on each link."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .cases import CASES
from .links import links
from .report import LIBRARIES, size_text, time_text

# The background is transparent, so each colour has to stand out from both white and near-black.
INK = "#78818c"
COLOURS = {"kvferry": "#2f81f7", "nixl": "#d9822b", "mooncake": "#8b949e"}
MARKERS = {"kvferry": "o", "nixl": "D", "mooncake": "s"}
STYLE = {
    "font.size": 9.5,
    "text.color": INK,
    "xtick.color": INK,
    "axes.edgecolor": INK,
    "svg.hashsalt": "kvferry",
}
LEGEND = {"frameon": False, "handletextpad": 0, "columnspacing": 0.8, "borderaxespad": 0.2, "borderpad": 0}
# In widths of the plot, from its left edge.
LABELS, INDENT, FRAGMENTS, TOKENS = -1.14, 0.03, -0.24, -0.03
COLUMNS = {"kvferry": 1.24, "nixl": 1.5, "mooncake": 1.8}
VERDICTS = 2.17
WIDTH_INCHES, LINE_INCHES = 10.5, 0.235


def seconds_for(row: dict[str, Any], name: str) -> float | None:
    """For all of the row's bytes, at the rate that was measured."""
    rate = row["libraries"].get(name, {}).get("gb_per_s")
    return row["bytes"] / rate / 1e9 if rate else None


def figure_text(row: dict[str, Any], name: str) -> str:
    seconds = seconds_for(row, name)
    if seconds is None:
        return "failed" if name in row["libraries"] else ""
    return ("*" if row["libraries"][name]["shortened"] else "") + time_text(seconds)


def verdict(ratio: float | None) -> str:
    if ratio is None:
        return ""
    factor = max(ratio, 1 / ratio)
    if factor < 1.005:
        return "level"
    digits = 0 if factor >= 10 else 1 if factor >= 2 else 2
    return f"{factor:,.{digits}f}\N{MULTIPLICATION SIGN} {'faster' if ratio > 1 else 'slower'}"


def lines_of(results: dict[str, Any]) -> list[str | dict[str, Any]]:
    """Each link's title, and then its rows."""
    lines: list[str | dict[str, Any]] = []
    for name, link in links().items():
        rows = [row for row in results["rows"] if row["link"] == name]
        if rows:
            title = rows[0].get("link_title", link.title)
            lines += [title, *sorted(rows, key=lambda row: list(CASES).index(row["case"]))]
    if not lines:
        raise ValueError("it has no rows")
    return lines


def write(axes: Any, x: float, y: float, text: str, **style: Any) -> None:
    axes.text(x, y, text, transform=axes.get_yaxis_transform(), va="center", parse_math=False, **style)


def draw_row(axes: Any, y: int, row: dict[str, Any]) -> None:
    write(axes, LABELS + INDENT, y, row["title"])
    write(axes, FRAGMENTS, y, size_text(row["fragment_bytes"]), ha="right")
    write(axes, TOKENS, y, f"{row['tokens']:,}", ha="right")
    times = {name: seconds for name in LIBRARIES if (seconds := seconds_for(row, name))}
    axes.plot(list(times.values()), [y] * len(times), color=INK, linewidth=0.8, alpha=0.5)
    for name, seconds in reversed(times.items()):
        axes.plot(seconds, y, MARKERS[name], color=COLOURS[name], markersize=7 if name == "kvferry" else 5.5)
    for name, x in COLUMNS.items():
        fastest = name in times and times[name] == min(times.values())
        weight = "bold" if fastest else "normal"
        write(axes, x, y, figure_text(row, name), ha="right", color=COLOURS[name], weight=weight)
    write(axes, VERDICTS, y, verdict(row["ratio_to_faster_peer"]), ha="right")


def caption(results: dict[str, Any]) -> str:
    machine = results["hardware"]
    memory = "Host memory" if results["memory"] == "host" else f"GPU memory on one {machine.get('gpu', 'GPU')}"
    text = f"{memory}, {machine['cores']} cores of {machine['cpu']}. Every link is loopback. "
    text += "Each peer is in its best set-up, and kvferry is compared with the faster."
    if any(best.get("shortened") for row in results["rows"] for best in row["libraries"].values()):
        text += " * Scaled up from fewer tokens."
    for row in results["rows"]:
        losses = [
            f"{best['engine_ms_per_gb']:.1f} ms with {LIBRARIES[name]}"
            for name, best in row["libraries"].items()
            if "engine_ms_per_gb" in best
        ]
        if losses:
            text += f" For each GB that moves ({row['link_title']}), the busy engine loses {', '.join(losses)}."
    return text


def draw(results: dict[str, Any]) -> Any:
    lines = lines_of(results)
    above, below = 0.7, 0.8
    height = above + LINE_INCHES * len(lines) + below
    figure = Figure(figsize=(WIDTH_INCHES, height))
    width = 0.98 / (VERDICTS - LABELS)
    axes = figure.add_axes((0.01 - LABELS * width, below / height, width, 1 - (above + below) / height))
    for y, line in enumerate(lines):
        if isinstance(line, str):
            write(axes, LABELS, y, line, weight="bold")
        else:
            draw_row(axes, y, line)
    write(axes, FRAGMENTS, -1, "Fragment", ha="right")
    write(axes, TOKENS, -1, "Tokens", ha="right")
    for name, x in COLUMNS.items():
        write(axes, x, -1, LIBRARIES[name], ha="right", color=COLOURS[name], weight="bold")
    write(axes, VERDICTS, -1, "kvferry is", ha="right")

    times = [seconds for row in results["rows"] for name in LIBRARIES if (seconds := seconds_for(row, name))] or [1]
    first, last = math.floor(math.log10(min(times))), math.ceil(math.log10(max(times)))
    ticks = [10.0**power for power in range(first, last + 1)]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [time_text(tick).replace(".00", "").replace(".0", "") for tick in ticks], size=8)
    axes.set(xlim=(min(times) / 1.6, max(times) * 1.6), ylim=(len(lines) - 0.4, -0.5), yticks=[])
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color=INK, alpha=0.2)
    axes.spines[:].set_visible(False)

    keys = [Line2D([], [], ls="", marker=MARKERS[key], color=COLOURS[key], label=LIBRARIES[key]) for key in LIBRARIES]
    axes.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 0.995), ncols=len(keys), **LEGEND)
    figure.text(0.01, 1 - 0.25 / height, "Time to move a prompt's KV cache. Shorter is better.", size=12, weight="bold")
    figure.text(0.01, 0.08 / height, caption(results), size=8.5, wrap=True, parse_math=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run chart", description=__doc__)
    parser.add_argument("results", type=Path, help="what ./run compare wrote")
    parser.add_argument("chart", type=Path, nargs="?", help="an SVG or PNG file (default: docs/peers-MEMORY.svg)")
    arguments = parser.parse_args()
    try:
        results = json.loads(arguments.results.read_text())
        chart = arguments.chart or Path(f"docs/peers-{results['memory']}.svg")
        with matplotlib.rc_context(STYLE):
            # With no date in it, the same results give the same file.
            draw(results).savefig(chart, transparent=True, dpi=120, metadata={"Date": None})
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot draw {arguments.results}: {error!r}")
    print(f"Wrote {chart}")


if __name__ == "__main__":
    main()
