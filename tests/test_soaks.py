"""Short versions of the soak runs that fork, interrupt, and write after damage."""

import sys

import harness
import pytest
from soaking import flipped_writes, forks, interrupts

folder = harness.folder


def test_short_soak_of_forks(folder):
    figures = forks.run(folder, count=20, seed=0)
    assert figures["forks"] == 20
    assert min(figures.values()) > 0


@pytest.mark.skipif(sys.platform != "linux", reason="threads and descriptors are counted in /proc")
def test_short_soak_of_interrupts(folder):
    figures = interrupts.run(folder, count=36, seed=0)
    assert figures["kinds of call"] == 18
    assert figures["raised"] > 18


def test_short_soak_of_writes_after_a_flip(folder):
    figures = flipped_writes.run(folder, count=15, seed=0)
    assert all(figures[kind] for kind in flipped_writes.KINDS)
    assert "with a write refused" in str(figures)
