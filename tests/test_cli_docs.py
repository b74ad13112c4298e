"""docs/cli.md says what the commands do. Run this file to rewrite its reference."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from kdstore.cli import main

DOCS = Path(__file__).parent.parent / "docs"
HEADING = "## Reference\n"


def reference():
    sections = [HEADING]
    for name in main.commands:
        text = CliRunner().invoke(main, [name, "--help"], terminal_width=100).stdout
        sections.append(f"### {name}\n\n```text\n{text}```\n")
    return "\n".join(sections)


def test_the_reference_is_the_help():
    page = (DOCS / "cli.md").read_text()
    assert page[page.index(HEADING) :] == reference(), f"run: python {__file__}"


def test_the_session_prints_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = "".join(re.findall(r"```console\n(.*?)```", (DOCS / "cli.md").read_text(), re.DOTALL))
    steps = [step.split("\n", 1) for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]]
    assert len(steps) > 3
    for line, shown in steps:
        program, *args = shlex.split(line)
        if program == "cat":
            Path(args[0]).write_text(shown)
        else:
            output = CliRunner().invoke(main, args).output
            # The first use of a kernel adds a note that it is being compiled.
            assert re.sub(r"(?im)^.*compiling.*\n", "", output) == shown


@pytest.mark.parametrize("name", [name for name in main.commands if name != "completion"])
def test_each_example_in_the_help_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cities.csv").write_text(
        "name,lat,lon,country,population\nParis,48.86,2.35,FR,2100000\nLondon,51.51,-0.13,GB,8900000\nLyon,45.76,4.84,FR,\n"
    )
    Path("benelux.geojson").write_text('{"type": "Polygon", "coordinates": [[[2, 49], [7, 49], [7, 54], [2, 49]]]}')
    Path("stops.csv").write_text("lat,lon\n50,3\n")
    Path("places.txt").write_text("7\tParis\tParis\tLutetia\t48.86\t2.35\n")
    examples = re.findall(r"^  kdstore (.*)", main.commands[name].epilog, re.MULTILINE)
    assert examples
    setup = ["import cities.kd cities.csv --label country --fields population"] + ["backup cities.kd monday.kd"] * (
        name == "restore"
    )
    for line in setup + examples:
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == 0, result.output


def test_the_python_example_on_files_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / "files.md").read_text(), re.DOTALL)
    exec(code, {})
    assert Path("stations.parquet").exists()


if __name__ == "__main__":
    page = (DOCS / "cli.md").read_text()
    (DOCS / "cli.md").write_text(page[: page.index(HEADING)] + reference())
