"""Uses stores in a process of its own, in which compiling is an error. Run by test_precompiling.py."""

import sys
import tempfile
from functools import partial

import numpy as np
import test_field_histories
from test_state_machine import run_histories

import kdstore
from kdstore.jit import cache
from kdstore.jit.compiling import kernel
from kdstore.precompile import catalogue, preparing
from kdstore.precompile.work import Work
from kdstore.storage import lock
from kdstore.storage.directory import Directory
from kdstore.store.settings import as_settings, new_layout

SPACES = {
    "geo": {"metric": "geo"},
    "wide": {"dim": 12, "dtype": "float32"},
    "plane": {"dim": 2},
    "cosine": {"dim": 12, "dtype": "float32", "metric": "cosine"},
}
RANDOM = np.random.default_rng(0)
WHERE = [("size", "<", 3)]


def layout_of(space, id_type="str"):
    return new_layout(as_settings(**SPACES[space], fields={"size": "int32"}, id_type=id_type))


def forbid_compiling():
    def refuse(self, signature):
        raise AssertionError(f"{self._function.__name__}{signature} was compiled")

    kernel._build = refuse


class Uses:
    """Each method makes one kind of call, in every way that takes other kernels."""

    def __init__(self, folder, space, id_type):
        self.folder, self.count, self.sizes = folder, 0, list(range(7))
        Directory(f"{folder}/store").create(layout_of(space, id_type), None)
        self.db = kdstore.open(f"{folder}/store", memory="256KiB")

    def points(self, count):
        return RANDOM.uniform(-80, 80, (count, self.db.dim))

    def ids(self, numbers):
        return [str(number) for number in numbers] if self.db.id_type == "str" else numbers

    def batch(self, count):
        numbers, self.count = self.count + RANDOM.permutation(count), self.count + count
        payloads = ["x" * (900 if number % 500 == 0 else 5) for number in numbers]
        return kdstore.Batch(self.points(count), self.ids(numbers), numbers % 3, payloads, {"size": numbers % 7})

    def emptied(self):
        self.db.delete_where([("size", "is not", None)])
        assert len(self.db) == 0

    def first_loads(self, between=lambda: None):
        for source in self.batch(1), self.batch(200), [self.batch(100), self.batch(100)], self.batch(20_000):
            between()
            self.db.load(source)

    def further_loads(self):
        self.db.load(self.batch(100)), self.db.load([self.batch(9000), self.batch(9000)])

    def edits(self, target=None):
        target = self.db if target is None else target
        for count in 1, 100, 8000:
            new = self.batch(count)
            target.insert(new.points / count, new.ids, labels=new.labels, payloads=new.payloads, fields=new.fields)
            target.upsert(self.points(count), new.ids)
            target.update(new.ids, payloads=[None] * count, fields={"size": 1})
            target.delete(new.ids[::2])

    def deletes(self, target=None):
        target, corner = self.db if target is None else target, np.full(self.db.dim, 85.0)
        target.delete_box(corner - 10, corner)
        assert target.delete_box([-corner] * 30, [corner] * 30, where=[("size", "==", self.sizes.pop())])
        assert target.delete_where([("size", "==", self.sizes.pop())])

    def reads(self, view=None):
        view = self.db if view is None else view
        some = next(iter(view.iter_box())).ids[:20]
        for x in self.points(1)[0], self.points(3), self.points(200):
            for filters in {}, {"where": WHERE}, {"labels": [1]}, {"among": some}, {"exclude": some}:
                view.nearest(x, 3, **filters), view.within(x, 30, sort=True, **filters)
                view.count_within(x, 30, **filters), view.box(x, x + 5, **filters), view.count_box(x, x + 5, **filters)
            view.find(x), view.classify(x, 3), view.nearest(x, 2, max_checks=50)
        next(view.iter_nearest(x[0])), view.count(where=WHERE), view.get(some), view.get(some[0])
        if view.metric != "geo":
            view.nearest(np.vstack([x, x[:1] * 1e4]), 3)  # too wide for a sweep to compare integers
        view.join(x, k=2), view.cells(2), view.sample(5), view.visited(x[0], 3)
        triangle = "POLYGON ((0 0, 50 0, 0 50, 0 0))"
        view.in_polygon(triangle), view.count_polygon(triangle), view.grid([0, 0], [50, 50], (3, 3)), view.thin(10)
        list(view._iter_polygon(triangle, False, None))
        few = {"where": WHERE, "labels": 1}
        view.pairs(0.01, **few), view.count_pairs([0, 0.01], **few), view.count_pairs(0.01, weights="size", **few)
        for radius in 0.01, 3, 300_000 if view.metric == "geo" else 0.1:
            view.clusters(radius, 3, **few)
        next(view.iter_neighbors(2, points=True))

    def transaction(self):
        with self.db.transaction() as tx:
            self.edits(tx), self.reads(tx), self.deletes(tx)
            assert self.db.check() == []

    def compact(self):
        self.db.compact()

    def alter(self):
        self.db.alter(add={"more": "float32"})

    def backup(self):
        self.db.backup(f"{self.folder}/backup")

    def restore(self):
        self.db.restore(f"{self.folder}/backup")

    def restore_elsewhere(self):
        kdstore.restore(f"{self.folder}/restored", f"{self.folder}/backup")

    def salvage(self):
        assert kdstore.salvage(self.db.path, f"{self.folder}/salvaged", memory="256KiB")["lost"] == 0

    def looks(self):
        assert self.db.check() == []
        self.db.info(), self.db.inspect()

    def steps(self):
        names = "further_loads edits compact alter backup restore restore_elsewhere salvage deletes transaction reads"
        return [getattr(self, name) for name in [*names.split(), "looks"]]


def use_in_every_way(space):
    for id_type in "int", "str":
        with tempfile.TemporaryDirectory() as folder:
            uses = Uses(folder, space, id_type)
            uses.first_loads(uses.emptied)
            for step in uses.steps():
                step()
    if space != "cosine":  # the histories have zero vectors
        layout = layout_of(space)
        run_histories(3, (layout.dim, layout.dtype, layout.metric))
    if space == "plane":
        test_field_histories.run_histories(range(2), "int")
        test_field_histories.run_histories(range(2), "str")


def after_the_command(space):
    forbid_compiling()
    assert cache.writable_folder() is None
    use_in_every_way(space)


def after_the_catalogue(space):
    preparing.prepare(Work.ANY, layout_of(space))
    # The cache may have more than the catalogue lists.
    cache.CacheFile.read = lambda file: None
    forbid_compiling()
    use_in_every_way(space)


def under_the_lock(space, id_type):
    """Each step starts as if nothing were compiled, and a kernel's first use stands for its compilation."""
    seen, real_result = set(), kernel._result

    def result(self, signature):
        assert (self, signature) in seen or not lock._holders, f"{self._function.__name__} was compiled under the lock"
        seen.add((self, signature))
        return real_result(self, signature)

    def forget():
        seen.clear(), preparing._prepared.clear()
        for each in every_kernel:
            each._entries.clear()
        kdstore.query.where._kernel_address.cache_clear()

    def empty_and_forget():
        uses.emptied(), forget()

    every_kernel = {variant.kernel for variant in catalogue.variants(Work.ANY, layout_of(space))}
    kernel._result = result
    with tempfile.TemporaryDirectory() as folder:
        uses = Uses(folder, space, id_type)
        for step in partial(uses.first_loads, empty_and_forget), *uses.steps():
            forget()
            step()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
