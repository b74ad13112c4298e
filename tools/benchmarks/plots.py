"""The picture of docs/benchmarks.md."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.results import Results
from benchmarks.timing import OURS

BLUE = "#1f6fb2"
TITLE = "Recall against time on SIFT"


def draw(results: Results, docs: Path) -> dict[str, str]:
    """Draw what the results allow into `docs`/images, and return each picture's Markdown by suite."""
    for record in results.suites.get("family", {}).values():
        if curves := record.get("extra", {}).get("curves"):
            (docs / "images").mkdir(exist_ok=True)
            recall(curves).savefig(docs / "images" / "recall.png", dpi=90)
            return {"family": f"![{TITLE}](images/recall.png)"}
    return {}


def recall(curves: dict[str, list[dict[str, Any]]]) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    figure.suptitle(TITLE)
    axes = figure.subplots()
    for name, trials in curves.items():
        times, recalls = [trial["micros"] for trial in trials], [trial["recall"] for trial in trials]
        axes.plot(times, recalls, "o-", label=name, markersize=4, linewidth=2.5 if name == OURS else 1)
    for trial in curves[OURS]:
        place = (trial["micros"], trial["recall"])
        axes.annotate(
            f"{trial['budget']:,}", place, (-4, 4), textcoords="offset points", ha="right", color=BLUE, size=8
        )
    axes.set(xscale="log", xlabel="µs a query, one thread (kdstore's points show max_checks)", ylabel="recall@10")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3, which="both")
    axes.legend(loc="lower right")
    return figure
