"""What is on disk: a committed store of format 1, kdstore's own way through LMDB's file, `info` and `inspect`."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import harness
import lmdb
import msgpack
import numpy as np
import pytest
from data.make_format_1 import expected
from harness import contents, make_store, points
from soaking.flips import data_file

import kdstore
from kdstore.pages import audit
from kdstore.pages.pager import Pager, seek_all
from kdstore.storage import btree, keys, survey
from kdstore.storage.directory import Directory
from kdstore.storage.readers import Pin

folder = harness.folder


def test_a_store_of_format_1_opens_answers_and_takes_writes(folder):
    with tarfile.open(Path(__file__).parent / "data" / "format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    model = expected()
    with kdstore.open(folder / "format-1.kd") as db:
        assert (db.info()["format"], db.info()["depth"], db.check()) == (1, 2, [])
        model.assert_matches(db)
        assert np.array_equal(db.nearest([3, 4], 9, labels="odd"), model.nearest([3, 4], 9, labels="odd"))
        assert db.insert(points(300)).tolist() == model.insert(points(300))
        model.assert_matches(db)
        assert db.check() == []


def test_every_stored_value_is_one_msgpack_value(folder):
    make_store(folder / "s").close()
    with lmdb.open(str(data_file(folder / "s").parent), readonly=True, lib_version=0) as environment:
        lengths = {len(msgpack.unpackb(value)) for _, value in environment.begin().cursor()}
    assert lengths == {2, 4, 5, 8}  # a document, a branch, a leaf and a record block


def test_our_way_through_the_b_tree_agrees_with_lmdbs_and_holds_under_later_commits(folder):
    kdstore.open(folder / "s", dim=2).close()
    environment, random, held, hits = Directory(str(folder / "s")).current(), np.random.default_rng(0), [], 0
    some_keys = np.concatenate([start + np.arange(0, 2000, 2) for start in (keys.RECORDS, 2, keys.MAX_ID - 2000)])
    for turn in range(400):
        sizes = random.choice([0, 1, 300, 300, 1500, 2022, 2023, 4080, 9000], 30).tolist()
        changed = random.choice(some_keys, 30, replace=False)
        deleted = random.choice(some_keys, random.choice([1, 20, 600], p=[0.5, 0.49, 0.01]))
        audit.require_safe_to_change(environment.latest(), 4080, [changed], [deleted])
        puts = list(zip(keys.encode_all(changed), map(random.bytes, sizes), strict=True))
        environment.commit(puts, [deleted], make_seal=audit.make_seal)
        if turn % 10 == 0:
            copy = shutil.copy(data_file(folder / "s"), folder / f"{turn}.mdb")
            held.append((pin := Pin(), environment.pin(pin), copy))
        if turn % 30 == 29:
            for pin, snapshot, copy in held:
                wanted = random.choice(some_keys, 200) + random.integers(2, size=200)
                with lmdb.open(str(copy), subdir=False, readonly=True, lock=False) as lmdbs, lmdbs.begin() as txn:
                    hits += compare_with_lmdb(snapshot, txn, np.append(wanted, [keys.MAX_ID, keys.RECORDS]))
                    in_lmdb = list(txn.cursor().iternext(values=False))
                walked = survey.values(snapshot.data, snapshot.meta.page_size, snapshot.meta.root, pytest.fail)
                stored, problems = audit.audit_file(snapshot)
                assert [keys.encode(key) for key, _, _ in walked] == keys.encode_all(stored) == in_lmdb
                assert problems == []
                pin.clear(), copy.unlink()
            held.clear()
    assert hits > 500


def compare_with_lmdb(snapshot, txn, wanted):
    meta, compiled, cursor = snapshot.meta, np.empty((len(wanted), 3), np.int64), txn.cursor()
    place = {"file": snapshot.mapping.address, "file_bytes": len(snapshot.data)}
    seek_all(Pager(**place, btree_page_bytes=meta.page_size, btree_root=meta.root), wanted, len(wanted), compiled)
    for key, (found, at, length) in zip(wanted.tolist(), compiled.tolist(), strict=True):
        assert snapshot.seek(key) == (found, at, length)
        value = bytes(snapshot.data[at : at + length]) if at >= 0 else None
        assert txn.get(keys.encode(key)) == (value if found == key else None)
        assert (
            (keys.encode(found), value) == cursor.item() if cursor.set_range(keys.encode(key)) else at == btree.ABSENT
        )
    return int(((compiled[:, 0] == wanted) & (compiled[:, 1] >= 0)).sum())


def test_info_describes_the_store_without_importing_numba(folder):
    db = make_store(folder / "s")
    script = "import json, sys, kdstore; print(json.dumps([kdstore.open(sys.argv[1]).info(), 'numba' in sys.modules]))"
    output = subprocess.check_output([sys.executable, "-c", script, db.path], cwd=Path(kdstore.__file__).parents[1])
    info, has_numba = json.loads(output)
    stored, levels = np.array([record.point for record in contents(db).values()]), db.inspect()
    assert not has_numba
    assert info == db.info()
    assert info["bounds"] == [stored.min(axis=0).tolist(), stored.max(axis=0).tolist()]
    assert (info["count"], info["next_id"], info["labels"], info["label_type"]) == (292, 300, 5, "str")
    assert (info["depth"], info["leaf_pages"], info["leaf_fill"]) == (
        len(levels),
        levels[-1]["pages"],
        levels[-1]["fill"],
    )
    assert info["bytes"] == info["bytes_used"] + info["bytes_free"] == data_file(db.path).stat().st_size


def test_an_empty_store_is_described_checked_and_copied(folder):
    db = kdstore.open(folder / "s", dim=2)
    for _ in ("new", "emptied"):
        info = db.info()
        assert (info["count"], info["bounds"], info["depth"], db.inspect(), db.check()) == (0, None, 0, [], [])
        db.backup(folder / str(info["next_id"]))
        db.restore(folder / str(info["next_id"]))
        db.compact()
        db.delete(db.insert(points(500)))


def test_inspect_leads_to_every_record(folder):
    db = make_store(folder / "s")

    def records_under(number):
        page = db.inspect(number)
        records = page.get("records") or [
            record for child in page["children"] for record in records_under(child["page"])
        ]
        assert len(records) == page["count"]
        return json.loads(json.dumps(records))

    found = {
        record["id"]: (tuple(record["point"]), record["label"])
        for record in records_under(db.inspect()[0]["first_page"])
    }
    assert found == {i: record[:2] for i, record in contents(db).items()}
    for absent in (10**6, 2**61):
        with pytest.raises(kdstore.InvalidInputError, match="no page"):
            db.inspect(absent)
