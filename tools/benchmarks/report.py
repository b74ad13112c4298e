"""Records as text: lines for the terminal, and the tables of docs/benchmarks.md."""

import math
from pathlib import Path

from benchmarks import suites
from benchmarks.results import Record, Results

START, END = "<!-- results: tools/bench report writes from here -->", "<!-- to here -->"
COLUMNS = ("work", "kdstore", "beside it", "ratio", "target", "notes")


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0) if value else 0}f}"


def cells(name: str, record: Record) -> dict[str, str]:
    if "error" in record:
        return dict.fromkeys(COLUMNS, "") | {"work": name, "notes": f"**FAILED**: {record['error']}"}
    verdicts = [
        f"{verdict['text']}: {'met' if verdict['met'] else '**missed**'}"
        + (f" ({number(verdict['ratio'])}x)" if verdict["ratio"] not in (None, record["ratio"]) else "")
        for verdict in record["targets"]
    ]
    texts = (
        name,
        f"{number(record['ours'])} {record['unit']}" if "ours" in record else "",
        ", ".join(f"{peer} {number(value)}" for peer, value in record["peers"].items()),
        f"{number(record['ratio'])}x" if record["ratio"] else "",
        "; ".join(verdicts),
        "; ".join(filter(None, (record["note"].strip(), record["unmet"]))),
    )
    return dict(zip(COLUMNS, texts, strict=True))


def lines(name: str, record: Record) -> str:
    work, *rest = cells(name, record).values()
    return f"{work}\n    {' | '.join(filter(None, rest))}".replace("**missed**", "MISSED").replace("**", "")


def table(records: dict[str, Record]) -> str:
    body = [cells(name, record) for name, record in records.items()]
    used = [column for column in COLUMNS if any(row[column] for row in body)]
    rows = [used, ["---"] * len(used), *([row[column] for column in used] for row in body)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def by_ratio(records: dict[str, Record]) -> dict[str, Record]:
    return dict(sorted(records.items(), key=lambda item: item[1].get("ratio") or 0))


def markdown(results: Results, pictures: dict[str, str]) -> str:
    """`pictures` holds the Markdown of the image, if any, that follows each suite's table."""
    records = [record for suite in results.suites.values() for record in suite.values()]
    met = [each["met"] for record in (*records, *results.wide_summary().values()) for each in record.get("targets", ())]
    parts = [
        f"Measured on {results.machine['hardware']}, with {results.machine['versions']}.",
        f"{sum(met)} of {len(met)} targets are met.",
    ]
    if failed := sum("error" in record for record in records):
        parts.append(f"**{failed} rows failed.**")
    if any(record["scale"] != 1 for record in records):
        parts.append("**Some rows ran with `--scale`, so their names overstate their sizes.**")
    for name in filter(results.suites.get, suites.ALL):
        suite, command = results.suites[name], f"tools/bench run {name}"
        if name == "wide":
            command += f" --seed {list(suite.values())[-1]['seed']}"
        parts += [f"### {name.capitalize()}", f"{suites.load(name).__doc__} Command: `{command}`."]
        if name == "wide" and (summary := results.wide_summary()):
            parts.append(table(summary))
        parts += [table(by_ratio(suite) if name == "wide" else suite), pictures.get(name, "")]
    return "\n\n".join(filter(None, parts))


def write(page: Path, text: str) -> None:
    """Replace what lies between the markers, and keep the rest."""
    old = page.read_text()
    page.write_text(f"{old[: old.index(START)]}{START}\n\n{text}\n\n{old[old.index(END) :]}")
