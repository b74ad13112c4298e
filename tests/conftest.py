import itertools

import numpy as np
import pytest

import kdstore
from kdstore.inputs.fields import as_declared
from kdstore.precompile import preparing
from kdstore.storage.directory import Directory
from kdstore.storage.layout import Layout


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

    def make(dim=2, dtype="float64", metric="euclidean", page_entries=4, fields=None, id_type="int", **open_options):
        path = str(tmp_path / f"store{next(numbers)}.kd")
        if page_entries is not None:
            Directory(path).create(
                Layout(dim, np.dtype(dtype), metric, page_entries, as_declared(fields or {}), id_type), None
            )
        stores.append(
            kdstore.open(path, dim=dim, dtype=dtype, metric=metric, fields=fields, id_type=id_type, **open_options)
        )
        return stores[-1]

    yield make
    for store in stores:
        store.close()
        with kdstore.open(store.path) as reopened:
            assert reopened.check() == []
