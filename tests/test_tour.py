"""The tour in docs/design.md names the files that exist, and all that a query and an insert run."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import kdstore

SOURCE = Path(kdstore.__file__).parent
DESIGN = (Path(__file__).parents[1] / "docs" / "design.md").read_text()


def named_in(text):
    return set(re.findall(r"`([\w/]+\.py)`", text))


def section(title):
    return DESIGN.split(f"### {title}\n")[1].split("\n#")[0]


def files_run_by(call):
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(Path(frame.f_code.co_filename)))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {file.relative_to(SOURCE).as_posix() for file in files if file.is_relative_to(SOURCE)}


def test_every_file_that_is_named_exists():
    assert {name for name in named_in(DESIGN) if not (SOURCE / name).exists()} == set()


@pytest.mark.parametrize("title", ["One query", "One insert"])
def test_the_tour_leaves_out_no_file(new_store, title):
    db, points = new_store(), np.random.default_rng(0).random((500, 2))
    call = {"One query": lambda: db.nearest(points, 3), "One insert": lambda: db.insert(points, labels="a")}[title]
    db.insert(points)
    call()  # compiling is no part of the tour
    files = {file for file in files_run_by(call) if not file.startswith("jit/")}
    assert len(files) > 10
    assert files - named_in(section(title)) == set()
