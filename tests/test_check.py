"""Pages that are wrong although their checksums are right: `check` names them, and no kernel is misled."""

import itertools
from contextlib import contextmanager, suppress

import harness
import msgpack
import numpy as np
import pytest
from harness import in_child, make_store, overwrite, points, stored_values
from soaking.flips import Probe, data_file

import kdstore
from kdstore.pages.page import Entry, Head, seal
from kdstore.storage import documents, keys
from kdstore.storage.directory import Directory
from kdstore.storage.layout import HEAD_AT

folder = harness.folder


class Forger:
    def __init__(self, path):
        self.path, self.values = path, stored_values(path)
        with kdstore.open(path) as db:
            levels = db.inspect()
        self.root, self.branch, self.leaf = (levels[i]["first_page"] for i in (0, -2, -1))
        self.block = min(self.values)

    def read(self, key):
        at, length = self.values[key]
        return np.fromfile(data_file(self.path), np.uint8, length, offset=at)

    def write(self, key, page):
        seal(page, len(page), len(page), np.array([key]), 1)
        overwrite(data_file(self.path), self.values[key][0], page.tobytes())

    @contextmanager
    def editing(self, key):
        """The page's head, and each of its other fields as bytes."""
        page = self.read(key)
        fields, at = [], 1
        for field in msgpack.unpackb(page.tobytes()):
            fields.append(page[at + 5 : at + 5 + len(field)])
            at += 5 + len(field)
        yield page[HEAD_AT:][: Head.dtype.itemsize].view(Head.dtype), *fields[1:]
        self.write(key, page)

    def set_entry(self, key, index, field, change):
        """Returns the child's page."""
        with self.editing(key) as (_, _, entries, _):
            entries = entries.view(Entry.dtype)
            entries[field][index] = change(entries[field][index])
        return int(entries["page"][index])

    def commit(self, puts=(), deletes=()):
        Directory(str(self.path)).current().commit(
            [(keys.encode(key), documents.seal(key, content)) for key, content in puts], [np.array(deletes, np.int64)]
        )

    def set_header(self, **changes):
        stored = msgpack.unpackb(documents.unseal(keys.HEADER, self.read(keys.HEADER).tobytes()))
        self.commit([(keys.HEADER, msgpack.packb({**stored, **changes}))])

    def faults(self):
        return in_child(lambda: kdstore.open(self.path).check())


@pytest.fixture
def forger(folder):
    make_store(folder / "s", count=150).close()
    return Forger(folder / "s")


def wrong_box(forger):
    with forger.editing(forger.branch) as (_, boxes, entries, _):
        boxes.view(np.float64)[1] += 1e-9
    return int(entries.view(Entry.dtype)["page"][1])


def wrong_counts(forger):
    forger.set_entry(forger.branch, 0, "count", lambda count: count + 1)
    return forger.set_entry(forger.branch, 1, "count", lambda count: count - 1)


def own_parent(forger):
    return forger.set_entry(forger.branch, 0, "page", lambda _: forger.branch)


def misplaced_split(forger):
    return forger.set_entry(forger.branch, 1, "value", lambda _: 9.0)


def lopsided(forger):
    with kdstore.open(forger.path) as db, pytest.MonkeyPatch.context() as patch:
        patch.setattr("kdstore.tree.update.find_rebuilds", lambda *_: None)
        doomed = db.inspect(forger.branch)["children"][0]["page"]
        db.delete([record["id"] for record in db.inspect(doomed)["records"][1:]])
        return db.inspect()[-2]["first_page"]


def other_label_in_leaf(forger):
    with forger.editing(forger.leaf) as (head, _, _, codes, _):
        codes = codes.view(np.int32)[: head["count"][0]]
        codes[:] = np.roll(codes, 1)
    return forger.leaf


def other_point_in_table(forger):
    with forger.editing(forger.block) as (_, run_ids, _, coordinates, *_):
        coordinates.view(np.float64)[0] += 1
    with kdstore.open(forger.path) as db:
        pages = [db.inspect(key) for key in forger.values if keys.FIRST_PAGE <= key <= keys.LAST_PAGE]
    moved = run_ids.view(np.int64)[0]
    return next(page["page"] for page in pages if any(record["id"] == moved for record in page.get("records", ())))


def unknown_label_in_table(forger):
    with forger.editing(forger.block) as (_, _, _, _, codes, *_):
        codes.view(np.int32)[0] = 99


def orphan(forger):
    forger.set_header(next_page=1000)
    forger.commit([(999, b"")])
    return 999


def lost_leaf(forger):
    forger.commit(deletes=[forger.leaf])
    return forger.leaf


FORGERIES = {
    "its box differs": wrong_box,
    "its count differs": wrong_counts,
    "its least id differs": lambda forger: forger.set_entry(forger.branch, 1, "least_id", lambda i: i + 1),
    "its set of labels differs": lambda forger: forger.set_entry(forger.branch, 1, "code_bits", lambda _: 1),
    "differs from its parent's": own_parent,
    "the splits send elsewhere": misplaced_split,
    "out of balance": lopsided,
    "differs from the record table": other_label_in_leaf,
    "id 0 differs from the record table": other_point_in_table,
    "is not in the dictionary": unknown_label_in_table,
    "nothing leads to it": orphan,
    "it is missing": lost_leaf,
    "record block at id 0: it is missing": lambda forger: forger.commit(deletes=[forger.block]),
    "large payload 0 is damaged": lambda forger: forger.commit(deletes=[keys.PAYLOADS]),
    "dictionary of labels or categories is damaged": lambda forger: forger.commit(
        [(keys.CHUNKS, msgpack.packb(["only"]))]
    ),
    "its page counts are wrong": lambda forger: forger.set_header(record_pages=99),
    "a key that is in use": lambda forger: forger.set_header(next_payload=1),
    "were never given out": lambda forger: forger.set_header(next_id=147),
}


@pytest.mark.parametrize("words", FORGERIES)
def test_check_finds_each_broken_invariant_and_names_its_page(forger, words):
    page = FORGERIES[words](forger)
    faults = forger.faults()
    assert any(words in fault.problem and fault.page == page for fault in faults), faults


def test_check_lists_every_damaged_page(forger):
    with kdstore.open(forger.path) as db:
        leaves = [child["page"] for child in db.inspect(forger.branch)["children"] if child["height"] == 0]
    for key in (*leaves, forger.block):
        overwrite(data_file(forger.path), forger.values[key][0] + 60, b"damage")
    assert [fault.page for fault in forger.faults() if "checksum" in fault.problem] == [*leaves, None]


@pytest.mark.parametrize("has_seal", [True, False])
def test_a_link_of_lmdbs_that_leads_to_a_replaced_page_gives_no_older_answer(forger, has_seal):
    with kdstore.open(forger.path) as db:
        db.update(0, payloads={"n": 1})
    old, new = (values[forger.block][0] // 4096 for values in (forger.values, stored_values(forger.path)))
    content = data_file(forger.path).read_bytes()
    link = keys.encode(forger.block) + new.to_bytes(8, "little")
    overwrite(data_file(forger.path), content.index(link) + 8, old.to_bytes(8, "little"))
    if not has_seal:
        data_file(forger.path).with_name("lock.mdb").unlink()
    of_lmdb, of_block = forger.faults()
    assert "both used and free" in of_lmdb.problem and "record block at id 0" in of_block.problem
    with kdstore.open(forger.path) as db:
        for call in (db.get, db.delete):
            with pytest.raises(kdstore.CorruptStoreError, match="record block at id 0"):
                call([0])


@pytest.mark.parametrize("target", ["root", "branch"])
def test_a_child_that_points_at_its_parent_is_an_error(forger, target):
    with kdstore.open(forger.path) as db:
        corner = db.inspect(forger.branch)["children"][0]["lo"]
    forger.set_entry(forger.branch, 0, "page", lambda _: getattr(forger, target))

    def ask():
        db = kdstore.open(forger.path)
        calls = [lambda: db.nearest(corner, 200), lambda: db.box([0, 0], [1, 1]), lambda: list(db.iter_box())]
        for call in (*calls, lambda: db.insert(points(500))):
            with pytest.raises(kdstore.CorruptStoreError):
                call()

    in_child(ask)


def test_a_write_through_two_entries_that_name_one_page_is_an_error(forger):
    with kdstore.open(forger.path) as db:
        children = db.inspect(forger.branch)["children"]
    pairs = itertools.combinations(enumerate(children), 2)
    (_, first), (index, second) = next(pair for pair in pairs if pair[0][1]["count"] == pair[1][1]["count"])
    forger.set_entry(forger.branch, index, "page", lambda _: first["page"])

    def write():
        with pytest.raises(kdstore.CorruptStoreError):
            kdstore.open(forger.path).insert([np.mean([leaf["lo"], leaf["hi"]], axis=0) for leaf in (first, second)])

    in_child(write)


@pytest.mark.parametrize(
    "change",
    [{"height": -1}, {"count": 2**62}, {"bounds": b"x"}, {"root": "1"}, {"labels": None}, {"layout": [2, "what"]}],
)
def test_a_header_out_of_range_is_damage(forger, change):
    forger.set_header(**change)
    with pytest.raises(kdstore.CorruptStoreError, match="header"):
        kdstore.open(forger.path)


@pytest.mark.parametrize("change", [{"format": 2}, {"features": ["compression"]}])
def test_a_later_format_is_refused_and_is_not_called_damage(forger, change):
    forger.set_header(**change)
    with pytest.raises(kdstore.StorageError, match="upgrade"):
        kdstore.open(forger.path)


ODD_NUMBERS = [0, 1, 2, 3, 7, 8, 9, 64, 127, 255, 2**15 - 1, 2**15, 2**31 - 1, 2**31, 2**56, 2**63 - 1, -1, -2, -9]
ODD_NUMBERS += [-(2**63), *np.array([np.nan, np.inf, -np.inf, 1e308]).view(np.int64).tolist()]


def mutate(forger, key, random):
    """One field of the head or of an entry, or one word of an array, becomes an odd or a nearby number."""
    with forger.editing(key) as (head, *fields):
        places = [head[name] for name in Head.dtype.names[1:]]
        if head["height"][0] > 0:
            entry = fields[1].view(Entry.dtype)[random.integers(head["size"][0]) :][:1]
            places += [entry[name] for name in Entry.dtype.names] * 2
        for field in fields[:-1]:
            width = min(len(field), 8) if len(field) in (2, 4) else random.choice([2, 4, 8][: 1 + (len(field) > 7) * 2])
            places += [field[: len(field) // width * width].view(f"i{width}")[:8]] * 2 if len(field) else []
        place = places[random.integers(len(places))]
        place, index = place.view(f"i{place.itemsize}"), random.integers(len(place))
        nearby = int(place[index]) + int(random.choice([-1, 1]))
        number = nearby if random.random() < 0.3 else ODD_NUMBERS[random.integers(len(ODD_NUMBERS))]
        place[index] = np.array(number % 2**64, np.uint64).astype(place.dtype)


class Rollback(Exception):
    pass


def write_and_roll_back(db):
    with suppress(Rollback), db.transaction() as tx:
        tx.upsert(points(60, 3), range(0, 180, 3))
        tx.delete(range(0, 150, 2))
        raise Rollback


def fuzz(forger, seed, rounds):
    random, probe, refusals = np.random.default_rng(seed), Probe(forger.path), 0
    pages = [key for key in forger.values if key != keys.HEADER and key <= keys.LAST_PAGE]
    for _ in range(rounds):
        key = [forger.root, forger.branch, *random.choice(pages, 3).tolist()][random.integers(5)]
        original = forger.read(key)
        mutate(forger, key, random)
        with kdstore.open(forger.path) as db:
            calls = [*probe.questions(db), lambda: list(db.iter_nearest([0, 0])), lambda: db.nearest([0, 0], 3)]
            calls += [
                lambda: db.nearest(points(3), 3, max_checks=20, labels="label 1"),
                lambda: write_and_roll_back(db),
            ]
            calls += [
                db.check,
                db.cells,
                lambda: db.sample(50),
                lambda: db.classify(points(9)),
                lambda: list(db.iter_box()),
            ]
            for call in calls + [lambda key=key: db.inspect(key)] * (key > 0):
                try:
                    call()
                except kdstore.CorruptStoreError:
                    refusals += 1
        forger.write(key, original)
    return refusals


def test_forged_pages_cause_no_crash_hang_or_foreign_exception(forger):
    assert in_child(fuzz, forger, 0, 250) > 250
