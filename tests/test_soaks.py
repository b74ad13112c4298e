"""Short versions of the soak runs that kill threads, fork, interrupt, and write after damage."""

import sys
from contextlib import suppress

import harness
import pytest
from soaking import flipped_writes, forks, interrupts, kills, streams

import kdstore

folder = harness.folder


def test_short_soak_of_kills_among_shared_commits(folder):
    figures = kills.kill_teams(folder, count=16, seed=0)
    assert figures["kills among shared commits"] == 16
    assert figures["blocking calls"] > 0 and figures["futures"] > 0


def test_a_stream_with_a_gap_or_without_its_last_write_is_found(folder):
    count = 14
    with streams.open_store(folder / "store") as db:

        def make(numbers):
            streams.Streams().clear(db)
            for number in numbers:
                if not streams._write(0, number).is_refused:
                    with suppress(kdstore.MissingIdError):
                        streams._send(db, 0, number)

        make(range(count))
        assert streams.verify(db, [count]) == [count]
        for lost in (2, 3, 4, 5):
            make(number for number in range(count) if number != lost)
            with pytest.raises(AssertionError, match="no prefix"):
                streams.verify(db, [count])
        for lost in (0, 2, 3, 4, 5):
            make(range(lost))
            with pytest.raises(AssertionError, match="lost acknowledged writes"):
                streams.verify(db, [lost + 1])


def test_short_soak_of_forks(folder):
    figures = forks.run(folder, count=20, seed=0)
    assert figures["forks"] == 20
    assert min(figures.values()) > 0


@pytest.mark.skipif(sys.platform != "linux", reason="threads and descriptors are counted in /proc")
def test_short_soak_of_interrupts(folder):
    figures = interrupts.run(folder, count=40, seed=0)
    assert figures["kinds of call"] == 20
    assert figures["raised"] > 20


def test_short_soak_of_writes_after_a_flip(folder):
    figures = flipped_writes.run(folder, count=15, seed=0)
    assert all(figures[kind] for kind in flipped_writes.KINDS)
    assert "with a write refused" in str(figures)
