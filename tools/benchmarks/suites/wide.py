"""A seeded sample of searches that covers every size, dimension, dtype, metric, shape and moment."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from benchmarks.bench import Bench
from benchmarks.datasets import AUTZEN, CITIES, COMMON, PLACEMENTS, Data
from benchmarks.machine import CORES
from benchmarks.rows import Figures, Row
from benchmarks.searches import AFTER_COMMIT, AFTER_OPEN, MOMENTS, WARM, Search, measure, search_row

T = TypeVar("T")
STORES, SEARCHES_A_STORE = 12, 4
# A value given twice is drawn twice as often.
STORE_VALUES: dict[str, Sequence[Any]] = {
    "shape": ("uniform", "clustered", "surface", "duplicates"),
    "count": (1000, 10_000, 100_000, 1_000_000, 1_000_000, 10_000_000),
    "dim": (2, 2, 3, 3, 8, 16, 128),
    "dtype": ("float64", "float64", "float32", "uint8"),
    "metric": ("euclidean",) * 4 + ("manhattan", "chebyshev", 3.0) + ("geo",) * 4,
    "churned": (False, False, True),
    "payloads": (False, False, True),
}
SEARCH_VALUES: dict[str, Sequence[Any]] = {
    "call": ("nearest",) * 3 + ("within", "box"),
    "k": (1, 10, 10, 100, 1000),
    "batch": (1, 10, 1000, 1000, 100_000, 100_000, 1_000_000),
    "placement": PLACEMENTS,
    "threads": (1, CORES),
    "moment": MOMENTS + (WARM,) * 3,
}


def rows(bench: Bench) -> Iterator[Row]:
    # Real data, where an in-RAM tree's small leaves and warm caches help it most.
    for data in (AUTZEN, CITIES):
        for placement in ("scattered", "in file order", "anywhere"):
            yield search_row(bench, Search(data, placement=placement))
        yield search_row(bench, Search(data, "within", k=10, placement="scattered"))
        yield search_row(bench, Search(data, "box", k=10, placement="scattered"))
    for search in sample(bench.seed):
        yield Row(str(search), partial(measure_alone, bench, search))


def measure_alone(bench: Bench, search: Search) -> Figures:
    """The sampled stores are used one after another, so only one need be kept."""
    bench.release(keep=(*COMMON, search.data))
    return measure(bench, search)


def sample(seed: int) -> list[Search]:
    """Draw until every value has turned up, and each of a store's in a large batch."""
    rng = random.Random(seed)
    while True:
        stores = [draw(rng, Data(seed=seed + 1), STORE_VALUES, affordable_store) for _ in range(STORES)]
        if not covers(stores, STORE_VALUES) or sum(data.count > 1_000_000 for data in stores) > 1:
            continue
        searches = [
            draw(rng, Search(data), SEARCH_VALUES, affordable_search)
            for data in stores
            for _ in range(SEARCHES_A_STORE)
        ]
        large = [search.data for search in searches if search.batch >= 1000]
        if covers(searches, SEARCH_VALUES) and covers(large, STORE_VALUES) and len(set(searches)) == len(searches):
            return searches


def draw(rng: random.Random, base: T, values: dict[str, Sequence[Any]], allowed: Callable[[T], bool]) -> T:
    while not allowed(drawn := replace(base, **{name: rng.choice(each) for name, each in values.items()})):
        pass
    return drawn


def covers(drawn: Sequence[Any], values: dict[str, Sequence[Any]]) -> bool:
    return all({getattr(item, name) for item in drawn} == set(each) for name, each in values.items())


def affordable_store(data: Data) -> bool:
    if data.metric == "geo" and (data.dim != 2 or data.dtype != "float64"):
        return False
    if data.count > 1_000_000 and (data.churned or data.payloads or data.dtype == "uint8"):
        return False
    return data.count * data.dim <= 30_000_000


def affordable_search(search: Search) -> bool:
    """Leave out what would take many seconds or gigabytes, and what no peer can answer."""
    data = search.data
    if search.call != "nearest" and (search.k not in (10, 100) or search.placement == "outside"):
        return False
    if search.threads > 1 and search.batch < 1000:
        return False  # The peers would start threads that can only slow them.
    if search.moment in (AFTER_OPEN, AFTER_COMMIT) and search.batch < 1000:
        return False  # One short call a round is mostly noise.
    if search.call == "box" and data.metric == "geo":
        return False
    heaps = data.shape == "duplicates" or data.dtype == "uint8"
    hits = max(search.k, 100) if heaps and search.call != "nearest" else search.k
    compared = min(data.count, (search.k + 30) * 1.6**data.dim)
    return search.batch * hits <= 10_000_000 and search.batch * compared * data.dim <= 2_000_000_000
