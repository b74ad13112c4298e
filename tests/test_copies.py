"""Backup, restore and salvage."""

import os
import shutil

import harness
import numpy as np
import pytest
from harness import contents, has_no_debris, in_child, make_store, overwrite, points, sound_contents, stored_values
from sabotage import die
from soaking.children import Child
from soaking.flips import META_BYTES, data_file, flipped, live_bytes

import kdstore
from kdstore.storage import keys

folder = harness.folder
PAGE = os.sysconf("SC_PAGE_SIZE")


def test_a_backup_holds_the_state_at_its_start_and_appears_when_whole(folder):
    db = make_store(folder / "s")
    before = contents(db)

    def meanwhile(progress):
        assert not (folder / "b").exists()
        with pytest.raises(kdstore.BusyError, match="another call"):
            db.backup(folder / "b")
        db.upsert(points(300, 9), range(300))
        db.compact()

    db.backup(folder / "b", progress=meanwhile)
    assert sound_contents(folder / "b") == before != contents(db)
    assert sorted(os.listdir(folder)) == ["b", "s"]


def test_a_backup_is_synced_before_it_appears(folder, monkeypatch):
    db, synced, sync = make_store(folder / "s"), [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (synced.append((os.fstat(fd).st_ino, (folder / "b").exists())), sync(fd))
    )
    db.backup(folder / "b")
    generation = data_file(folder / "b").parent
    needed = [folder / "b", folder / "b" / "CURRENT", generation, generation / "retired", generation / "settings"]
    assert {(path.stat().st_ino, False) for path in needed} | {(folder.stat().st_ino, True)} <= set(synced)


def test_a_backup_overwrites_nothing(folder):
    db = make_store(folder / "s")
    (folder / "mine").mkdir()
    (folder / ".b.partial").mkdir()
    (folder / ".c.partial").symlink_to(folder / "s")
    (folder / ".b.partial" / "notes").touch()
    for name in ("s", "mine", "b", "c"):
        with pytest.raises((kdstore.InvalidInputError, kdstore.StorageError)):
            db.backup(folder / name)
    assert (folder / ".b.partial" / "notes").exists()
    assert len(in_child(sound_contents, db.path)) == 292


def test_open_handles_follow_a_restore_and_ids_are_not_given_out_twice(folder):
    db = make_store(folder / "s")
    before = contents(db)
    db.backup(folder / "b")
    db.insert(points(5), labels="later")
    view = db.snapshot()
    later = contents(view)
    in_child(kdstore.restore, db.path, folder / "b")
    assert (contents(db), contents(view)) == (before, later)
    assert db.insert([0, 0], labels="other") == 305
    assert db.get(305).labels == ["other"]
    assert sound_contents(folder / "b") == before


def test_restore_refuses_what_it_should_not_install(folder):
    db = make_store(folder / "s")
    before = contents(db)
    db.backup(folder / "damaged")
    overwrite(data_file(folder / "damaged"), stored_values(folder / "damaged")[1][0] + 60, b"damage")
    kdstore.open(folder / "other", dim=3).close()
    errors = {
        "damaged": kdstore.CorruptStoreError,
        "other": kdstore.InvalidInputError,
        "no": kdstore.StoreNotFoundError,
    }
    for name, error in errors.items():
        with pytest.raises(error):
            db.restore(folder / name)
    with pytest.raises(kdstore.StoreNotFoundError, match="something else"):
        kdstore.restore(folder, db.path)
    with pytest.raises(kdstore.ReadOnlyError):
        kdstore.open(db.path, readonly=True).restore(db.path)
    assert sorted(os.listdir(folder)) == ["damaged", "other", "s"]
    assert (sound_contents(db.path), has_no_debris(db.path)) == (before, True)


def test_restore_fills_an_empty_folder_and_replaces_a_truncated_store(folder):
    db = make_store(folder / "b")
    (folder / "s").mkdir()
    for _ in ("empty", "truncated"):
        kdstore.restore(folder / "s", db.path)
        assert (sound_contents(folder / "s"), has_no_debris(folder / "s")) == (contents(db), True)
        os.truncate(data_file(folder / "s"), 3 * PAGE)


class Salvager:
    """A store whose file still holds many replaced pages, with moved and deleted records in them."""

    def __init__(self, folder):
        self.path, self._target = folder / "s", folder / "salvaged"
        with make_store(self.path, count=200, page_entries=16) as db, db.snapshot():
            for turn in range(3):
                db.upsert(points(10, turn), range(turn + 2, 200, 20), payloads=[turn] * 10)
                db.delete(range(turn + 10, 200, 20))
        self.state, self.values, self.file = sound_contents(self.path), stored_values(self.path), data_file(self.path)
        self.blocks = [key for key in self.values if key < 0]

    def spoil(self, *spoilt):
        for key in spoilt:
            overwrite(self.file, self.values[key][0] + 20, b"damage")

    def run(self):
        """Every record must be right, or be owned up to."""
        before = self.file.read_bytes()
        report = kdstore.salvage(self.path, self._target)
        found = sound_contents(self._target)
        shutil.rmtree(self._target)
        assert self.file.read_bytes() == before
        assert report["recovered"] == len(found)
        outdated = [i for i, record in found.items() if not is_part_of(record, self.state.get(i))]
        assert len(outdated) <= report["possibly_outdated"]
        if not report["possibly_outdated"]:
            assert report["lost"] in (None, len(self.state) - len(found))
            assert report["labels_lost"] == sum(record.label is None for record in found.values())
            assert report["payloads_lost"] == sum(record.payload is None for record in found.values())
        assert report["faults"] or found == self.state
        return report, found


def is_part_of(found, record):
    return record is not None and all(part in (None, whole) for part, whole in zip(found, record, strict=True))


@pytest.fixture
def salvager(folder):
    return Salvager(folder)


def test_salvage_of_a_sound_store_loses_nothing(salvager):
    nothing = dict.fromkeys(["lost", "payloads_lost", "labels_lost", "possibly_outdated"], 0)
    assert salvager.run() == ({"recovered": len(salvager.state), **nothing, "faults": []}, salvager.state)


def test_salvage_of_an_empty_store(folder):
    kdstore.open(folder / "s", dim=2).close()
    report = kdstore.salvage(folder / "s", folder / "salvaged")
    assert (report["recovered"], report["lost"], report["faults"]) == (0, 0, [])


def test_salvage_needs_no_tree(salvager):
    salvager.spoil(*(key for key in salvager.values if keys.FIRST_PAGE <= key <= keys.LAST_PAGE))
    report, found = salvager.run()
    assert (found, bool(report["faults"])) == (salvager.state, True)


def test_salvage_takes_a_lost_blocks_records_from_the_tree(salvager):
    salvager.spoil(salvager.blocks[0], salvager.blocks[-1])
    report, found = salvager.run()
    assert (found.keys(), report["possibly_outdated"]) == (salvager.state.keys(), 0)
    assert 0 < report["payloads_lost"] <= 32


def test_salvage_does_not_fill_a_loss_from_replaced_pages(salvager):
    salvager.spoil(salvager.blocks[0], *(key for key in salvager.values if keys.FIRST_PAGE <= key <= keys.LAST_PAGE))
    report, _ = salvager.run()
    assert 0 < report["lost"] <= 16
    assert report["possibly_outdated"] == 0


def test_salvage_counts_lost_labels_and_large_payloads(salvager):
    salvager.spoil(keys.CHUNKS, keys.PAYLOADS, keys.HEADER)
    report, found = salvager.run()
    assert (report["lost"], report["labels_lost"], report["payloads_lost"]) == (None, len(salvager.state), 1)
    assert found.keys() == salvager.state.keys()


def test_salvage_recovers_everything_without_lmdbs_root(salvager):
    content = salvager.file.read_bytes()
    newest = max((0, PAGE), key=lambda start: content[start + 144])
    overwrite(salvager.file, newest + 128, (10**6).to_bytes(8, "little"))
    report, found = salvager.run()
    assert (found, report["possibly_outdated"]) == (salvager.state, 0)


@pytest.mark.parametrize("pages", [[0], [1], [0, 1]])
def test_salvage_owns_up_to_doubt_when_a_meta_page_is_gone(salvager, pages):
    for page in pages:
        overwrite(salvager.file, page * PAGE, bytes(PAGE))
    report, found = salvager.run()
    assert report["possibly_outdated"] == len(found) > 0.9 * len(salvager.state)


def test_salvage_of_a_truncated_file_invents_nothing(salvager):
    size, counts = salvager.file.stat().st_size, []
    for share in (0.95, 0.7, 0.4, 0.1, 0):
        os.truncate(salvager.file, int(size * share))
        counts.append(salvager.run()[0]["recovered"])
    assert counts[2] > 100 and counts[-1] == 0


def test_salvage_does_not_take_a_damaged_block_for_one_with_another_key(folder):
    ids = np.unique(np.random.default_rng(0).integers(2**62, size=400))
    with kdstore.open(folder / "s", dim=2) as db:
        db.insert(points(400), ids)
        state = contents(db)
    at = min(stored_values(folder / "s").items())[1][0]
    overwrite(data_file(folder / "s"), 0, bytes(2 * PAGE))
    for turn in range(12):
        with flipped(folder / "s", at + 2400 + 8 * turn, turn % 4):
            kdstore.salvage(folder / "s", folder / str(turn))
        found = sound_contents(folder / str(turn))
        assert len(found) > 200
        assert found.items() <= state.items()


def test_salvage_after_one_flip_anywhere_in_lmdbs_pages_is_right_or_owns_up(salvager):
    random, whole = np.random.default_rng(0), 0
    metas = [(start + at, bit) for start in (0, PAGE) for at in (80, 128, META_BYTES - 8) for bit in range(4)]
    others = zip(
        random.choice(live_bytes(salvager.path)[1], 30).tolist(), random.integers(4, size=30).tolist(), strict=True
    )
    for at, bit in [*metas, *others]:
        with flipped(salvager.path, at, bit):
            whole += salvager.run()[1] == salvager.state
    assert whole > 40


def test_salvage_without_the_pointer_ignores_an_unfinished_load(folder):
    db = make_store(folder / "s", count=20, memory="256KiB")
    before = contents(db)
    loader = Child(lambda: db.load(points(20_000), progress=lambda progress: progress.stage == "tree" and die()))
    assert loader.result(if_killed="killed") == "killed"
    assert max(file.stat().st_size for file in folder.glob("s/*/data.mdb")) > db.info()["bytes"]
    (folder / "s" / "CURRENT").unlink()
    kdstore.salvage(db.path, folder / "salvaged")
    assert sound_contents(folder / "salvaged") == before
