"""The results file: each suite's machine, and its records by row name, saved after every row."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarks.rows import Figures, Row, Target, ratio_to_best

Record = dict[str, Any]
Machine = dict[str, str]

# For the suites that are judged as a whole, the least mean ratio and the least worst one.
SUMMARY_TARGETS = {"grid": (3.5, 1.5), "wide": (4, 1.5)}
# A larger ratio shows only that no good peer can answer the row, so a mean counts it as this.
RATIO_CAP = 20
LARGE_BATCH = 1000


def record_of(figures: Figures, targets: Iterable[Target]) -> Record:
    verdicts = [target.judge(figures) for target in targets]
    return asdict(figures) | {"ratio": ratio_to_best(figures), "targets": verdicts}


class Results:
    """With no path, nothing is kept."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        saved = json.loads(path.read_text()) if path and path.exists() else {}
        self.machines: dict[str, Machine] = saved.get("machines", {})
        self.suites: dict[str, dict[str, Record]] = saved.get("suites", {})

    def is_from_elsewhere(self, suite: str, machine: Machine) -> bool:
        return suite in self.suites and self.machines.get(suite) != machine

    def put(self, suite: str, machine: Machine, rows: list[Row], name: str, record: Record) -> None:
        """Keep the suite in the order of its `rows`. Drop any row that it no longer has, or from another machine."""
        records = ({} if self.is_from_elsewhere(suite, machine) else self.suites.get(suite, {})) | {name: record}
        self.suites[suite] = {row.name: records[row.name] for row in rows if row.name in records}
        self.machines[suite] = machine
        if self.path:
            partial = self.path.with_suffix(".partial")
            partial.write_text(json.dumps({"machines": self.machines, "suites": self.suites}, indent=1) + "\n")
            partial.replace(self.path)

    def summary(self, suite: str) -> dict[str, Record]:
        """Return the mean and the worst of a suite that is judged as a whole."""
        if suite not in SUMMARY_TARGETS:
            return {}
        sound = {name: record for name, record in self.suites.get(suite, {}).items() if "error" not in record}
        batches = [record["ratio"] for record in sound.values() if record["extra"]["batch"] > 1]
        large = {name: record["ratio"] for name, record in sound.items() if record["extra"]["batch"] >= LARGE_BATCH}
        if not large:
            return {}
        failed = len(self.suites[suite]) - len(sound)
        unmet = f"{failed} rows failed" if failed else ""
        mean, worst = geometric_mean(min(ratio, RATIO_CAP) for ratio in batches), min(large, key=large.__getitem__)
        least_mean, least_worst = SUMMARY_TARGETS[suite]
        return {
            f"geometric mean of the batches, each capped at {RATIO_CAP}x": _summary(
                mean, least_mean, f"median {median(batches):.2f}x; {len(batches)} rows", unmet
            ),
            f"the worst batch of {LARGE_BATCH:,} queries or more": _summary(large[worst], least_worst, worst, unmet),
        }


def _summary(ratio: float, wanted: float, note: str, unmet: str) -> Record:
    verdict = {"text": f"{wanted:g}x the best in-RAM kd-tree", "ratio": ratio, "met": ratio >= wanted and not unmet}
    return {"ratio": ratio, "targets": [verdict], "note": note, "unmet": unmet, "peers": {}, "extra": {}}
