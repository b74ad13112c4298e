"""Real writes are recorded, and replayed onto a disk that keeps only what was synced."""

import os
import shutil

import harness
import numpy as np
import pytest
from soaking import streams
from soaking.children import Child, ChildError
from soaking.power.disk import ROOT, SECTOR, SURVIVALS, Disk
from soaking.power.events import Acknowledged, Called, Link, Progressed, Sync, Write
from soaking.power.record import record
from soaking.power.replay import Inspector, images, require_whole
from soaking.power.workload import DISKS, SHARED

folder = harness.folder


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    if not shutil.which("strace"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("strace is needed to record system calls")
    return record(tmp_path_factory.mktemp("recorded"), seed=0)


def replay(folder, disk, events, share=1):
    """Returns how many images were opened. A child does it, since an image that lacks a sync may crash it."""

    def inspect_all():
        inspector = Inspector(folder)
        return len([inspector.inspect(image) for image in images(disk, events, rng(), share)])

    return Child(inspect_all).result()


def rng():
    return np.random.default_rng(0)


def events_of(call, events):
    start = events.index(Called(call))
    return events[start : events.index(Acknowledged(), start)]


@pytest.mark.parametrize("disk", DISKS)
def test_a_power_loss_leaves_every_acknowledged_write(recorded, folder, disk):
    # The longest record gives over 1,000 images. `tools/soak power` opens them all.
    assert replay(folder, disk, recorded[disk], share={"writes": 0.05, SHARED: 0.1}.get(disk, 1)) > 20


def test_the_record_gives_the_real_files_and_no_longer_does_without_one_write(recorded):
    for events in recorded.values():
        require_whole(events)
    events = recorded["writes"]
    lost = [event for event in events_of("transaction", events) if isinstance(event, Write)][-2]
    with pytest.raises(AssertionError, match="missed a change"):
        require_whole([event for event in events if event is not lost])


def test_the_recorded_calls_write_in_the_way_that_their_names_say(recorded):
    def commits_and_switches(call):
        events = events_of(call, recorded["writes"])
        commits = sum(isinstance(event, Sync) and event.last_write_only for event in events)
        return commits, sum(isinstance(event, Link) and "CURRENT" in event.names for event in events)

    for call in ("small insert", "transaction", "load in place", "delete_box in place"):
        assert commits_and_switches(call) == (1, 0)
    commits, switches = commits_and_switches("staged rebuild")
    assert commits > 1 and switches == 0
    for call in ("creation", "rewriting load", "rewriting delete_box", "compaction", "restore"):
        assert commits_and_switches(call)[1] == 1


def test_the_recorded_threads_share_commits(recorded):
    events = events_of("shared commits", recorded[SHARED])
    commits = sum(isinstance(event, Sync) and event.last_write_only for event in events)
    blocking = [event for event in events if isinstance(event, Progressed) and streams.is_blocking(event.stream)]
    assert 1 < commits < len(blocking)


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_write_that_is_acknowledged_before_its_commit_is_synced_is_found(recorded, folder, is_blocking):
    events = recorded[SHARED].copy()
    note = next(e for e in events if isinstance(e, Progressed) and streams.is_blocking(e.stream) == is_blocking)
    first_commit = next(e for e in events_of("shared commits", events) if isinstance(e, Sync) and e.last_write_only)
    events.remove(note)
    events.insert(next(place for place, event in enumerate(events) if event is first_commit), note)
    with pytest.raises(ChildError, match="lost acknowledged writes"):
        replay(folder, SHARED, events)


SYNCS = {
    "data pages": ("writes", lambda sync: sync.name == "data.mdb" and not sync.last_write_only),
    "meta pages": ("writes", lambda sync: sync.last_write_only),
    "the pointer": ("writes", lambda sync: sync.name.startswith("CURRENT")),
    "a generation's folder": ("writes", lambda sync: sync.name.startswith("gen-")),
    "the store's folder": ("writes", lambda sync: sync.name == "store"),
    "the store's parent": ("writes", lambda sync: sync.name == "parents"),
    "the parent's parent": ("writes", lambda sync: sync.name == "new"),
    "a backup's parent": ("backup", lambda sync: sync.name == "parents"),
}


@pytest.mark.parametrize("kind", SYNCS)
def test_a_missing_sync_is_found(recorded, folder, kind):
    disk, is_dropped = SYNCS[kind]
    events = [event for event in recorded[disk] if not (isinstance(event, Sync) and is_dropped(event))]
    with pytest.raises(ChildError, match=f"power loss on {disk}"):
        replay(folder, disk, events)


def test_the_disk_keeps_only_what_was_synced():
    def possible(*events):
        disk, random = Disk(), rng()
        for event in events:
            disk.apply(event)
        return {disk.image(survival, random).get("file") for survival in [*SURVIVALS] * 50}

    old, new, zero = (letter * SECTOR for letter in (b"o", b"n", b"\0"))
    created = Link(ROOT, {"file": 1}), Write(1, 0, old + old), Sync(1, "file")
    assert possible(*created) == {None, old + old}
    named = *created, Sync(ROOT, "folder")
    assert possible(*named, Write(1, 0, new + new)) == {old + old, old + new, new + old, new + new}
    assert possible(*named, Write(1, 2 * SECTOR, new)) == {old + old, old + old + zero, old + old + new}
    one_synced = Write(1, 0, new), Write(1, SECTOR, new), Sync(1, "file", last_write_only=True)
    assert possible(*named, *one_synced) == {old + new, new + new}
