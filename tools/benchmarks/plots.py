"""The two pictures of docs/benchmarks.md."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.results import Record, Results
from benchmarks.timing import OURS

WIN, LOSS = "#1f6fb2", "#c8452d"


def draw(results: Results, docs: Path) -> dict[str, str]:
    """Draw what the results allow into `docs`/images, and return each picture's Markdown by suite."""
    figures = {}
    if wide := {name: record for name, record in results.suites.get("wide", {}).items() if record.get("ratio")}:
        figures["wide"] = ("ratios", "Speed against the best in-RAM kd-tree, row by row", ratios(wide))
    for record in results.suites.get("family", {}).values():
        if curves := record.get("extra", {}).get("curves"):
            figures["family"] = ("recall", "Recall against time on SIFT", recall(curves))
            break
    (docs / "images").mkdir(exist_ok=True)
    for stem, title, figure in figures.values():
        figure.suptitle(title)
        figure.savefig(docs / "images" / f"{stem}.png", dpi=90)
    return {suite: f"![{title}](images/{stem}.png)" for suite, (stem, title, _) in figures.items()}


def ratios(records: dict[str, Record]) -> Figure:
    names = sorted(records, key=lambda name: records[name]["ratio"])
    values = [records[name]["ratio"] for name in names]
    figure = Figure((12, 1.2 + 0.18 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, [value - 1 for value in values], left=1, color=[WIN if v >= 1 else LOSS for v in values])
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="the peer's time over kdstore's", ylim=(-1, len(names)), axisbelow=True)
    axes.tick_params("y", labelsize=7.5)
    axes.grid(axis="x", alpha=0.3)
    return figure


def recall(curves: dict[str, list[dict[str, Any]]]) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for name, trials in curves.items():
        times, recalls = [trial["micros"] for trial in trials], [trial["recall"] for trial in trials]
        axes.plot(times, recalls, "o-", label=name, markersize=4, linewidth=2.5 if name == OURS else 1)
    for trial in curves[OURS]:
        place = (trial["micros"], trial["recall"])
        axes.annotate(f"{trial['budget']:,}", place, (-4, 4), textcoords="offset points", ha="right", color=WIN, size=8)
    axes.set(xscale="log", xlabel="µs a query, one thread (kdstore's points show max_checks)", ylabel="recall@10")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3, which="both")
    axes.legend(loc="lower right")
    return figure
