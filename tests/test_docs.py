"""The manual's Python examples run and print what it shows, and its links lead somewhere.

A page's `python` blocks run in order, as one script, in an empty folder.
A `text` block straight after one, or after a line that says "prints", is that block's whole output.
"""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kdstore

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
BODY = r"((?:(?!```).*\n)*)"
EXAMPLE = re.compile(rf"^```python\n{BODY}```$(?:\s*(?:.*\bprints:?\s*)?^```text\n{BODY}```$)?", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)\)")


def wrong_outputs(text, folder):
    """For each example that prints something else than is shown: what is shown, and what it prints."""
    examples, script = list(EXAMPLE.finditer(text)), ""
    assert len(examples) == text.count("```python"), "an example is indented or unclosed, and would not run"
    for example in examples:
        # Padded, so that a traceback gives the page's line numbers.
        script += "\n" * (text.count("\n", 0, example.start(1)) - script.count("\n"))
        script += example[1] + "if __name__ == '__main__': print(end='\\0', flush=True)\n"
    (folder / "page.py").write_text(script)
    (empty := folder / "empty").mkdir()
    result = subprocess.run([sys.executable, folder / "page.py"], cwd=empty, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    pairs = zip((example[2] for example in examples), result.stdout.split("\0")[:-1], strict=True)
    return [(shown, printed) for shown, printed in pairs if shown not in (None, printed)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in LINK.findall(re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))):
        if re.match(r"\w+:", link):
            continue
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_examples_print_what_the_page_shows(page, tmp_path):
    assert wrong_outputs(page.read_text(), tmp_path) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert broken_links(page) == []


def test_the_reference_names_every_public_call_and_option():

    names = set(kdstore.__all__)
    for owner in (kdstore, kdstore.Store, kdstore.Snapshot, kdstore.Transaction):
        for name, member in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_"):
                names |= {name, *inspect.signature(member).parameters} - {"self"}
    code = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "api.md").read_text()))
    assert names - set(re.findall(r"\w+", code)) == set()


def test_a_wrong_page_is_caught(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A title\n[a](#a-title) [b](#no-title) [c](missing.md) [d](page.md)\n"
        "```python\nx = 1\nprint(x)\n```\n\n```text\n1\n```\n"
        "```python\nprint(x + 1)\n```\n\nIt prints:\n\n```text\n3\n```\n"
    )
    assert broken_links(page) == ["#no-title", "missing.md"]
    assert wrong_outputs(page.read_text(), tmp_path) == [("3\n", "2\n")]
