import itertools
from dataclasses import replace

import pytest

import kdstore
from kdstore.precompile import preparing
from kdstore.storage.directory import Directory
from kdstore.store.settings import as_settings, new_layout


@pytest.fixture(autouse=True, scope="session")
def compiling_on_demand():
    """Writes would compile all that they might need, for each of some thirty spaces. See test_precompiling.py."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparing, "_is_prepared", lambda work, layout: True)
        yield


@pytest.fixture
def new_store(tmp_path):
    """Makes stores whose tiny pages give deep trees (None for real pages), and checks each when the test ends."""
    numbers, stores = itertools.count(), []

    def make(dim=2, dtype="float64", metric="euclidean", page_entries=4, fields=None, id_type="int", **options):
        path = str(tmp_path / f"store{next(numbers)}.kd")
        settings = {"dim": dim, "dtype": dtype, "metric": metric, "fields": fields, "id_type": id_type}
        settings |= {name: options.pop(name, None) for name in ("boxsize", "scale", "offset")}
        if page_entries is not None:
            Directory(path).create(replace(new_layout(as_settings(**settings)), page_entries=page_entries), None)
        stores.append(kdstore.open(path, **settings, **options))
        return stores[-1]

    yield make
    for store in stores:
        store.close()
        with kdstore.open(store.path) as reopened:
            assert reopened.check() == []
