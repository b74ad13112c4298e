"""The results file: each suite's records by row name, saved after every row."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.rows import Figures, Row, Target, ratio_to_best

Record = dict[str, Any]
Suites = dict[str, dict[str, Record]]


def record_of(figures: Figures, targets: Iterable[Target]) -> Record:
    verdicts = [target.judge(figures) for target in targets]
    # Where a target names its peers, the other figures are context and not rivals.
    ratio = min((verdict["ratio"] for verdict in verdicts if verdict["ratio"]), default=ratio_to_best(figures))
    return asdict(figures) | {"ratio": ratio, "targets": verdicts}


class Results:
    """With no path, nothing is kept."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        saved = json.loads(path.read_text()) if path and path.exists() else {}
        self.machine: dict[str, str] = saved.get("machine", {})
        self.suites: Suites = saved.get("suites", {})

    def put(self, suite: str, rows: list[Row], name: str, record: Record) -> None:
        """Keep the suite in the order of its `rows`, dropping any row that it no longer has."""
        records = self.suites.get(suite, {}) | {name: record}
        self.suites[suite] = {row.name: records[row.name] for row in rows if row.name in records}
        if self.path:
            partial = self.path.with_suffix(".partial")
            partial.write_text(json.dumps({"machine": self.machine, "suites": self.suites}, indent=1) + "\n")
            partial.replace(self.path)

    def wide_summary(self) -> dict[str, Record]:
        """The two targets that are set on the wide suite as a whole."""
        wide = {name: record for name, record in self.suites.get("wide", {}).items() if "error" not in record}
        batches = [record["ratio"] for record in wide.values() if record["extra"]["batch"] > 1]
        large = {name: record["ratio"] for name, record in wide.items() if record["extra"]["batch"] >= 1000}
        if not large:
            return {}
        failed = len(self.suites["wide"]) - len(wide)
        unmet = f"{failed} rows failed" if failed else ""
        worst, mean = min(large, key=large.__getitem__), math.exp(sum(map(math.log, batches)) / len(batches))
        return {
            "exact batch queries, geometric mean": _summary(mean, 4, f"{len(batches)} rows", unmet),
            "the worst row of 1,000 queries or more": _summary(large[worst], 1.5, worst, unmet),
        }


def _summary(ratio: float, wanted: float, note: str, unmet: str) -> Record:
    verdict = {
        "text": f"{wanted:g}x the best in-RAM kd-tree",
        "ratio": ratio,
        "met": ratio >= wanted and not unmet,
    }
    return {"ratio": ratio, "targets": [verdict], "note": note, "unmet": unmet, "peers": {}}
