"""Draws the benchmark's JSON as a chart, with a panel for each link."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .report import LIBRARIES, LINKS, size_text

# The background is transparent, so each colour has to stand out from both white and near-black.
INK = "#78818c"
COLOURS = {"kvferry": "#2f81f7", "nixl": "#d9822b", "mooncake": "#9aa3ad"}
STYLE = {
    "font.size": 10,
    "text.color": INK,
    "ytick.color": INK,
    "axes.edgecolor": INK,
    "svg.hashsalt": "kvferry",
}
BAR = 0.27


def bar_text(row: dict[str, Any], name: str) -> str:
    result = row["libraries"][name]
    if "error" in result:
        return "failed"
    text = f"{result['gb_per_s']:#.3g}".rstrip(".") + ("*" if result["shortened"] else "")
    ratio = row["ratio_to_faster_peer"]
    if name == "kvferry" and ratio is not None:
        text += f"  ({ratio:.{0 if ratio >= 10 else 2}f}\N{MULTIPLICATION SIGN})"
    return text


def draw_panel(axes: Any, rows: list[dict[str, Any]], cases: list[str]) -> None:
    longest = 0.0
    for row in rows:
        for place, name in enumerate(LIBRARIES):
            if name not in row["libraries"]:
                continue
            rate, y = row["libraries"][name].get("gb_per_s", 0), cases.index(row["case"]) + (place - 1) * BAR
            longest = max(longest, rate)
            axes.barh(y, rate, height=BAR * 0.88, color=COLOURS[name])
            emphasis = {"color": COLOURS[name], "weight": "bold"} if name == "kvferry" else {}
            axes.annotate(
                bar_text(row, name), (rate, y), (4, 0), textcoords="offset points", va="center", size=9, **emphasis
            )
    axes.set_xlim(0, 1.45 * longest or 1)
    axes.set_xticks([])
    axes.tick_params(length=0, pad=8)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def caption(results: dict[str, Any]) -> str:
    machine = results["hardware"]
    where = f"{machine['cores']} cores of {machine['cpu']}"
    memory = "Host memory" if results["memory"] == "host" else f"GPU memory, one {machine.get('gpu', 'GPU')}"
    data = Path(results.get("data", "random")).name
    text = f"{memory}, {where}. Data: {data}. In brackets: kvferry against the faster peer."
    if any(best.get("shortened") for row in results["rows"] for best in row["libraries"].values()):
        text += " * On fewer tokens."
    return text


def draw(results: dict[str, Any]) -> Any:
    rows = results["rows"]
    labels = {row["case"]: f"{row['title']}\n{size_text(row['fragment_bytes'])} fragments" for row in rows}
    links = [link for link in LINKS if any(row["link"] == link for row in rows)]
    figure = Figure(figsize=(9, 1.2 + 0.68 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(links), sharey=True, squeeze=False)[0]
    for axes, link in zip(panels, links, strict=True):
        draw_panel(axes, [row for row in rows if row["link"] == link], list(labels))
        axes.set_title(f"{LINKS[link]}, GB/s", loc="left", weight="bold", size=11)
    panels[0].set_yticks(range(len(labels)), list(labels.values()))
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    measured = [name for name in LIBRARIES if name in rows[0]["libraries"]]
    keys = [Patch(color=COLOURS[name], label=LIBRARIES[name]) for name in measured]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.supxlabel(caption(results), size=8.5)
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
