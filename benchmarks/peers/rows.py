"""Which rows a run has, and which of them share their processes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .cases import CASES, Workload, workload_for

# Unless cases are named, a link that is slowed down gets only those that say something new about it.
_USUAL_CASES = {
    "same-host": [name for name in CASES if name != "busy"],
    "tcp": list(CASES),
    "limited": ["llama"],
    # The block goes first. A connection that has carried bulk is paced faster, and only the peers keep theirs.
    "long": ["one-block", "llama"],
}


@dataclass(frozen=True)
class Row:
    case: str
    title: str
    link: str
    workload: Workload


def plan(
    cases: Sequence[str] | None, links: Sequence[str], data: Sequence[str], size: int, trace: Path | None
) -> list[list[Row]]:
    """Groups of rows with the same link and ranks. Those with the fewest processes to start come first.

    The first of `data` fills every row, and each further one repeats the `llama` row on `tcp` and `limited`.
    """
    groups: dict[tuple[int, int, bool, str], list[Row]] = {}
    for link in dict.fromkeys(links):
        usual = [name for name in _USUAL_CASES[link] if name != "trace" or trace]
        for name in dict.fromkeys(cases or usual):
            workload = workload_for(name, size, trace, data[0])
            case = workload.case
            rows = groups.setdefault((case.context_tp, case.generation_tp, case.busy, link), [])
            rows.append(Row(name, case.title, link, workload))
            if name == "llama" and link in ("tcp", "limited"):
                rows += [Row(name, f"{case.title}, {_kind(x)}", link, replace(workload, data=x)) for x in data[1:]]
    return [groups[key] for key in sorted(groups, key=lambda key: key[0] + key[1])]


def _kind(data: str) -> str:
    return {"random": "random bytes", "normal": "normal values"}.get(data, "real values")
