"""Records as text: lines with their targets for the terminal, and tables without them for docs/benchmarks.md."""

import math
from pathlib import Path

from benchmarks.results import Record, Results

START, END = "<!-- results: tools/bench report writes from here -->", "<!-- to here -->"


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0) if value else 0}f}"


def cells(record: Record) -> dict[str, str]:
    if "error" in record:
        return {"notes": f"FAILED: {record['error']}"}
    return {
        "kdstore": f"{number(record['ours'])} {record['unit']}" if "ours" in record else "",
        "beside it": ", ".join(f"{peer} {number(value)}" for peer, value in record["peers"].items()),
        "ratio": f"{number(record['ratio'])}x" if record["ratio"] else "",
        "notes": "; ".join(filter(None, (record["note"].strip(), record["unmet"]))),
    }


def lines(name: str, record: Record) -> str:
    verdicts = [
        f"{verdict['text']}: {'met' if verdict['met'] else 'MISSED'}"
        + (f" ({number(verdict['ratio'])}x)" if verdict["ratio"] not in (None, record["ratio"]) else "")
        for verdict in record.get("targets", ())
    ]
    return f"{name}\n    {' | '.join(filter(None, [*cells(record).values(), *verdicts]))}"


def targets(results: Results) -> str:
    """Return every saved row that failed or missed a target, and the count of targets that are met."""
    records = [
        (f"{suite}: {name}", record)
        for suite, saved in results.suites.items()
        for name, record in (saved | results.summary(suite)).items()
    ]
    met = [verdict["met"] for _, record in records for verdict in record.get("targets", ())]
    faulty = [
        lines(name, record)
        for name, record in records
        if "error" in record or not all(verdict["met"] for verdict in record["targets"])
    ]
    return "\n".join([*faulty, f"{sum(met)} of {len(met)} targets are met."])


def table(body: dict[str, dict[str, str]]) -> str:
    """Lay out each line's cells, by column. An empty column is left out."""
    columns = dict.fromkeys(column for line in body.values() for column in line)
    used = [column for column in columns if any(line.get(column) for line in body.values())]
    rows = [["work", *used], ["---"] * (1 + len(used))]
    rows += [[name, *(line.get(column, "") for column in used)] for name, line in body.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if body else ""


def suite_tables(records: dict[str, Record]) -> list[str]:
    """Return a caption and a table for the records that are one cell each, and a table of the rest."""
    compact: dict[str, dict[str, str]] = {}
    others, caption = {}, ""
    for name, record in records.items():
        if "line" not in (place := record.get("extra", {})):
            others[name] = cells(record)
            continue
        text, caption = number(record["ours"]), f"Each cell is kdstore's {record['unit']}."
        if record["ratio"]:
            text, caption = f"{text} ({record['ratio']:.1f}x)", f"{caption[:-1]}, and its ratio."
        compact.setdefault(place["line"], {})[place["column"]] = text
    return [caption, table(compact), table(others)]


def against_best(record: Record) -> Record:
    """Return the record with only the peer that its ratio is to."""
    if not record.get("ratio"):
        return record
    best = min(record["peers"], key=lambda peer: abs(record["peers"][peer] - record["ratio"] * record["ours"]))
    return record | {"peers": {best: record["peers"][best]}}


def by_ratio(records: dict[str, Record]) -> dict[str, Record]:
    return dict(sorted(records.items(), key=lambda item: item[1].get("ratio") or 0))


def machines(results: Results, names: list[str]) -> str:
    """Return a list of the machines, each with the suites that it measured."""
    measured: dict[str, list[str]] = {}
    for name in names:
        text = "{hardware}, with kernels compiled for **{instructions}**. {versions}."
        measured.setdefault(text.format_map(results.machines[name]), []).append(f"`{name}`")
    return "\n".join(f"- {', '.join(suites)}: {machine}" for machine, suites in measured.items())


def markdown(results: Results, descriptions: dict[str, str], pictures: dict[str, str]) -> str:
    """Return the page's results. The dicts give each suite's description, and the image, if any, that follows it."""
    names = [name for name in descriptions if results.suites.get(name)]
    records = {row: record for name in names for row, record in results.suites[name].items()}
    parts = ["Each suite's figures are all from one machine:", machines(results, names)]
    if failed := sum("error" in record for record in records.values()):
        parts.append(f"**{failed} rows failed.**")
    if any(record["scale"] != 1 for record in records.values()):
        parts.append("**Some rows ran with `--scale`, so their names overstate their sizes.**")
    losses = {name: record for name, record in by_ratio(records).items() if 0 < (record.get("ratio") or 0) < 1}
    if losses:
        parts += ["### Where it loses", "These are all the rows on which another library is better."]
        parts.append(table({name: cells(against_best(record)) | {"notes": ""} for name, record in losses.items()}))
    for name in names:
        suite, command = results.suites[name], f"tools/bench run {name}"
        if name == "wide":
            command += f" --seed {list(suite.values())[-1]['seed']}"
            suite = {row: against_best(record) for row, record in by_ratio(suite).items()}
        instructions = results.machines[name]["instructions"]
        parts += [f"### {name.capitalize()}", f"{descriptions[name]} `{command}`, with {instructions}."]
        parts += [*suite_tables(results.summary(name)), *suite_tables(suite), pictures.get(name, "")]
    return "\n\n".join(filter(None, parts))


def write(page: Path, text: str) -> None:
    """Replace what lies between the markers, and keep the rest."""
    old = page.read_text()
    page.write_text(f"{old[: old.index(START)]}{START}\n\n{text}\n\n{old[old.index(END) :]}")
