"""Truncation and flipped bits give an error, and never a wrong answer, a crash or a hang."""

import itertools
import os
import shutil

import harness
import numpy as np
import pytest
from harness import contents, in_child, make_store, overwrite, points, sound_contents, stored_values
from soaking.flips import META_BYTES, Probe, data_file, flipped, live_bytes

import kdstore
from kdstore.storage import btree, keys, survey
from kdstore.storage.directory import Directory
from kdstore.storage.readers import Pin

folder = harness.folder
PAGE = os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def path(folder):
    make_store(folder / "s", count=120).close()
    return folder / "s"


def test_a_truncated_file_is_refused(path):
    file = data_file(path)
    size = file.stat().st_size

    def cut_again_and_again():
        for kept in (size - 1, size - PAGE, size // 2, 3 * PAGE, 2 * PAGE, PAGE + 200, PAGE, 100, 0):
            os.truncate(file, kept)
            with pytest.raises(kdstore.CorruptStoreError, match="truncated"):
                kdstore.open(path, dim=2)
            assert file.stat().st_size == kept

    in_child(cut_again_and_again)


def test_check_and_open_notice_a_truncation_under_an_open_handle(path):
    def cut():
        db = kdstore.open(path)
        contents(db)
        os.truncate(data_file(path), 3 * PAGE)
        with pytest.raises(kdstore.CorruptStoreError, match="truncated"):
            kdstore.open(path)
        return db.check()

    assert ["truncated" in fault.problem for fault in in_child(cut)] == [True]


def test_check_reads_afresh_what_this_process_has_already_read(path):
    db = kdstore.open(path)
    contents(db)
    for key, (at, length) in stored_values(path).items():
        if key in (keys.HEADER, keys.CHUNKS) or key % 8 == 0:
            with flipped(path, at + length // 2, 3):
                faults = db.check()
            assert len(faults) == 1, keys.describe(key)
            assert faults[0].page == (key if keys.FIRST_PAGE <= key <= keys.LAST_PAGE else None)
    assert db.check() == []


def test_a_write_verifies_afresh_what_reads_have_verified(path):
    db = kdstore.open(path)
    records = contents(db)
    for key, (at, length) in stored_values(path).items():
        if key < 0 or keys.FIRST_PAGE <= key <= keys.LAST_PAGE:
            with flipped(path, at + length // 2, 3), pytest.raises(kdstore.CorruptStoreError, match="checksum"):
                db.upsert(points(len(records), 2), list(records))
            assert contents(db) == records


def test_a_page_that_another_process_rewrote_is_verified_again(path):
    db = kdstore.open(path)
    for turn in range(6):  # LMDB soon puts new pages where verified ones were
        contents(db)
        before = stored_values(path)
        in_child(lambda turn=turn: kdstore.open(path).upsert(points(1, turn), [2]))
        pages = [(key, place) for key, place in stored_values(path).items() if key and key <= keys.LAST_PAGE]
        rewritten = [place for key, place in pages if before.get(key) != place]
        at, length = rewritten[turn % len(rewritten)]
        with flipped(path, at + length // 2, 3), pytest.raises(kdstore.CorruptStoreError, match="checksum"):
            contents(db)


def test_a_reader_that_missed_some_commits_reads_no_replaced_page(folder):
    # After some hundred commits, a page of LMDB's own lies where a verified one was, and still has most of its bytes.
    random, writer = np.random.default_rng(1), kdstore.open(folder / "s", dim=2)
    writer.insert(places := random.random((600, 2)))
    readers = {every: kdstore.open(folder / "s") for every in (3, 4, 5, 6)}
    for commit in range(1, 700):
        ids = random.choice(600, random.integers(1, 4), replace=False)
        places[ids] += 1e-6
        writer.upsert(places[ids], ids)
        for reader in (reader for every, reader in readers.items() if commit % every == 0):
            assert np.array_equal(reader.get(np.arange(600)).points, places)
            assert not reader.nearest(places).distances.any()


def test_a_flipped_bit_in_any_stored_value_is_reported(path):
    probe, random = Probe(path), np.random.default_rng(0)

    def flip_each():
        for at, length in stored_values(path).values():
            with flipped(path, at + int(random.integers(min(length, 400))), int(random.integers(8))):
                assert probe.outcome() == "reported"

    in_child(flip_each)


def test_no_flipped_bit_in_a_meta_page_brings_back_an_older_state(path):
    probe = Probe(path)
    # Every bit of the low bytes of the flags, roots, last page and transaction id, and one of each other byte.
    bits = [
        (at, bit) for at in range(META_BYTES) for bit in (range(8) if at in (44, 80, 92, 128, 136, 144) else [at % 8])
    ]

    def flip_each():
        for start in (0, PAGE):
            for at, bit in bits if start == 0 else [(at, bit) for at, bit in bits if at in (80, 128, 144)]:
                with flipped(path, start + at, bit):
                    assert probe.outcome() in ("reported", "harmless"), (start, at, bit)

    in_child(flip_each)


@pytest.mark.parametrize("commits", range(4))
def test_a_meta_page_with_the_previous_root_or_a_nearby_id_is_refused(path, commits):
    with kdstore.open(path) as db:
        for turn in range(commits):
            db.delete(10 + turn)
    file, original = data_file(path), data_file(path).read_bytes()
    ids = {start: int.from_bytes(original[start + 144 : start + 152], "little") for start in (0, PAGE)}
    older, newer = sorted(ids, key=ids.get)
    changes = [(newer + 128, original[older + 128 : older + 136])]
    changes += [(start + 144, (ids[start] + step).to_bytes(8, "little")) for start, step in ((newer, -2), (older, 2))]
    for at, content in changes:
        overwrite(file, at, content)
        with pytest.raises(kdstore.CorruptStoreError, match="meta page"):
            kdstore.open(path)
        overwrite(file, at, original[at : at + 8])


def test_reads_and_check_survive_garbage_in_lmdbs_own_pages(path):
    probe, random, file = Probe(path), np.random.default_rng(0), data_file(path)
    offsets, original = live_bytes(path)[1], file.read_bytes()

    def damage_each():
        outcomes = set()
        for at in random.choice(offsets, 150).tolist():
            kinds = random.bytes(8), b"\xff" * 8, bytes(8), bytes([random.integers(2, 99)])
            overwrite(file, at, kinds[random.integers(4)])
            outcomes.add(probe.outcome())
            overwrite(file, at, original[at : at + 8])
        return outcomes

    assert {"reported"} <= in_child(damage_each) <= {"reported", "harmless", "outdated"}


def test_a_write_that_meets_a_damaged_page_changes_nothing(path):
    before = sound_contents(path)
    with kdstore.open(path) as db:
        leaf = db.inspect()[-1]["first_page"]
        record = db.inspect(leaf)["records"][0]
    with flipped(path, stored_values(path)[leaf][0] + 100, 0), kdstore.open(path) as db:
        for write in (lambda: db.insert([record["point"], *points(5)]), lambda: db.delete(record["id"])):
            with pytest.raises(kdstore.CorruptStoreError, match=f"page {leaf} is damaged"):
                write()
    assert sound_contents(path) == before


def test_compaction_mends_a_damaged_tree_and_refuses_a_damaged_record_table(path):
    before, values = sound_contents(path), stored_values(path)
    with flipped(path, values[min(values)][0] + 100, 0), kdstore.open(path) as db:
        for copy in (db.compact, lambda: db.backup(path.with_name("backup"))):
            with pytest.raises(kdstore.CorruptStoreError, match="record block"):
                copy()
    assert os.listdir(path.parent) == ["s"]
    with kdstore.open(path) as db:
        overwrite(data_file(path), values[db.inspect()[0]["first_page"]][0], bytes(100))
    kdstore.open(path).compact()
    assert sound_contents(path) == before


LOSSES = {
    "no pointer": lambda path: (path / "CURRENT").unlink(),
    "empty pointer": lambda path: (path / "CURRENT").write_bytes(b""),
    "garbled pointer": lambda path: (path / "CURRENT").write_bytes(b"../\xff\0"),
    "stray pointer": lambda path: (path / "CURRENT").write_text(f"gen-{0:016}\n"),
    "no flag": lambda path: data_file(path).with_name("retired").unlink(),
    "empty flag": lambda path: data_file(path).with_name("retired").write_bytes(b""),
    "no data": lambda path: data_file(path).unlink(),
    "no generation": lambda path: shutil.rmtree(data_file(path).parent),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_file_is_damage_and_not_a_new_store(path, loss):
    before = sound_contents(path)
    kdstore.open(path).backup(path.with_name("backup"))
    LOSSES[loss](path)
    with pytest.raises(kdstore.CorruptStoreError):
        kdstore.open(path, dim=2)
    if loss in ("no data", "no generation"):
        with pytest.raises(kdstore.CorruptStoreError, match="no data file left"):
            kdstore.salvage(path, path.with_name("salvaged"))
    else:
        assert kdstore.salvage(path, path.with_name("salvaged"))["lost"] == 0
        assert sound_contents(path.with_name("salvaged")) == before
    kdstore.restore(path, path.with_name("backup"))
    assert sound_contents(path) == before
    assert harness.has_no_debris(path)


def free_list_entries(path):
    """The offset of each page number in LMDB's free list."""
    _, snapshot = Directory(str(path)).pin(pin := Pin())
    data, meta = snapshot.data, snapshot.meta
    lists = survey.values(data, meta.page_size, meta.free_root, pytest.fail)
    found = [at + 8 * place for _, at, _ in lists for place in range(1, 1 + btree.read_i64(data, at))]
    pin.clear()
    return found


@pytest.mark.parametrize("handle", ["fresh", "has written", "without the seal"])
def test_a_write_is_refused_after_any_flip_in_the_free_list_and_compaction_mends_it(path, handle):
    before, held = sound_contents(path), kdstore.open(path) if handle == "has written" else None
    if held is not None:
        held.delete(held.insert([2, 2]))
    if handle == "without the seal":
        data_file(path).with_name("lock.mdb").unlink()
    entries = free_list_entries(path)
    for at, bit in itertools.product(entries[:: len(entries) // 4], range(7)):
        with flipped(path, at, bit):
            content = data_file(path).read_bytes()
            with pytest.raises(kdstore.CorruptStoreError, match=r"LMDB|is damaged"):
                (kdstore.open(path) if held is None else held).insert(points(5))
            assert data_file(path).read_bytes() == content
            if handle != "without the seal":
                assert contents(kdstore.open(path)) == before
    if handle != "without the seal":
        overwrite(
            data_file(path),
            entries[0],
            (stored_values(path)[keys.RECORDS + keys.MAX_ID][0] // 4096).to_bytes(8, "little"),
        )
        kdstore.open(path).compact()
    assert sound_contents(path) == before


def test_a_delete_does_not_free_another_values_pages_through_a_wrong_link(folder):
    with kdstore.open(folder / "s", dim=2) as db:
        db.insert(points(2), payloads=["a" * 3000, "b" * 3000])
    first, second = (stored_values(folder / "s")[keys.PAYLOADS + i][0] // 4096 for i in range(2))
    file = data_file(folder / "s")
    link = file.read_bytes().index(keys.encode(keys.PAYLOADS) + first.to_bytes(8, "little"))
    overwrite(file, link + 8, second.to_bytes(8, "little"))
    with kdstore.open(folder / "s") as db:
        with pytest.raises(kdstore.CorruptStoreError, match="used twice"):
            db.delete(0)
        assert db.get([1]).payloads == ["b" * 3000]


def test_a_record_whose_large_payload_is_damaged_can_still_be_deleted(path):
    overwrite(data_file(path), stored_values(path)[keys.PAYLOADS][0] + 100, b"damage")
    with kdstore.open(path) as db:
        assert (db.delete(7), db.check()) == (1, [])


@pytest.mark.parametrize("at", [16, 20, PAGE + 16, PAGE + 20])
def test_no_write_is_acknowledged_into_a_file_that_can_no_longer_be_opened(path, at):
    db = kdstore.open(path)
    with pytest.raises(kdstore.CorruptStoreError, match="meta page"), db.transaction() as tx:
        tx.insert([0, 0])
        overwrite(data_file(path), at, b"?")
    with pytest.raises(kdstore.CorruptStoreError, match="meta page"):
        db.insert([0, 0])
