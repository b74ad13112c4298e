"""Seeded synthetic points, the real files, and queries placed among them."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.rows import short
from kdstore.results import Array


@dataclass(frozen=True)
class Data:
    """A store's contents. `shape` is a key of SHAPES or of FILES; a file sets its own count and dim."""

    shape: str = "uniform"
    count: int = 1_000_000
    dim: int = 3
    dtype: str = "float64"
    metric: str | float = "euclidean"
    churned: bool = False
    payloads: bool = False
    seed: int = 0
    # Only so many rows from the start of a file.
    first: int | None = None

    def __str__(self) -> str:
        words = [self.shape if self.shape in FILES else f"{short(self.count)} {self.shape} {self.dim}-D"]
        if self.first:
            words.insert(0, f"{short(self.first)} of")
        if self.dtype != "float64":
            words.append(self.dtype)
        if self.metric != "euclidean":
            words.append(self.metric if isinstance(self.metric, str) else f"p={self.metric:g}")
        return " ".join(words + ["churned"] * self.churned + ["with payloads"] * self.payloads)


MILLION = Data()
TEN_MILLION = Data(count=10_000_000)
AUTZEN = Data("autzen.laz")
CITIES = Data("cities500.csv", dim=2)
CITIES_GEO = Data("cities500.csv", dim=2, metric="geo")
PENDIGITS = Data("pendigits.dat", dim=16)
SIFT = Data("sift_base.npy", dim=128, dtype="uint8")
# Several suites use these, so a run keeps them to its end.
COMMON = (MILLION, TEN_MILLION, AUTZEN)


def uniform(rng: np.random.Generator, count: int, dim: int) -> Array:
    return rng.random((count, dim))


def clustered(rng: np.random.Generator, count: int, dim: int) -> Array:
    centres, spreads = rng.uniform(0.1, 0.9, (50, dim)), rng.uniform(0.005, 0.03, (50, 1))
    which = rng.integers(50, size=count)
    return centres[which] + spreads[which] * rng.standard_normal((count, dim))


def surface(rng: np.random.Generator, count: int, dim: int) -> Array:
    """A wavy sheet with a little noise; in 2-D, a curve."""
    free = min(2, dim - 1)
    sheet = rng.random((count, free))
    height = 0.5 + 0.2 * np.sin(sheet @ rng.uniform(2, 8, (free, dim - free)))
    return np.hstack([sheet, height + 1e-4 * rng.standard_normal(height.shape)])


def duplicates(rng: np.random.Generator, count: int, dim: int) -> Array:
    distinct = rng.random((max(count // 100, 1), dim))
    return distinct[rng.integers(len(distinct), size=count)]


def normal(rng: np.random.Generator, count: int, dim: int) -> Array:
    return rng.standard_normal((count, dim))


def rounded(rng: np.random.Generator, count: int, dim: int) -> Array:
    """Return normal points rounded to 0.1, so that equal points and equal distances abound."""
    return normal(rng, count, dim).round(1)


SHAPES = {shape.__name__: shape for shape in (uniform, clustered, surface, duplicates, normal, rounded)}


def generate(data: Data, count: int) -> Array:
    points = SHAPES[data.shape](np.random.default_rng(data.seed), count, data.dim)
    if data.metric == "geo":
        points = (points.clip(0, 1) - 0.5) * [180, 360]
    elif data.dtype == "uint8":
        points = (points.clip(0, 1) * 255).round()
    return points.astype(data.dtype, copy=False)


def read_las(path: Path) -> Array:
    import laspy

    cloud = laspy.read(path)
    return np.column_stack([cloud.x, cloud.y, cloud.z])


def read_cities(path: Path) -> Array:
    with path.open(newline="", encoding="utf-8") as file:
        return np.array([(float(row["latitude"]), float(row["longitude"])) for row in csv.DictReader(file)])


FILES: dict[str, Callable[[Path], Array]] = {
    AUTZEN.shape: read_las,
    CITIES.shape: read_cities,
    PENDIGITS.shape: lambda path: np.loadtxt(path, delimiter=",", usecols=range(16)),
    SIFT.shape: np.load,
}

PLACEMENTS = ("scattered", "in file order", "anywhere", "outside")
# The queries that come with SIFT.
OTHER_PHOTOGRAPHS = "from other photographs"


def place_queries(data: Data, points: Array, placement: str, count: int, rng: np.random.Generator) -> Array:
    """Queries in the points' dtype, so that no library is timed on converting them."""
    lo, hi = (edge(points[:: len(points) // 200_000 + 1], axis=0).astype(float) for edge in (np.min, np.max))
    shape = (count, points.shape[1])
    if placement == "in file order":
        start = rng.integers(max(len(points) - count, 1))
        return points[(start + np.arange(count)) % len(points)]
    if placement == "scattered":
        # Noise of about the points' spacing, were they spread over a sheet.
        noise = rng.standard_normal(shape) * (hi - lo) / np.sqrt(len(points))
        queries = points[rng.integers(len(points), size=count)] + noise
    elif placement == "anywhere":
        queries = rng.uniform(lo, hi, shape)
    else:
        queries = rng.uniform(lo - (hi - lo) / 2, hi + (hi - lo) / 2, shape)
    if data.metric == "geo":
        queries = np.column_stack([queries[:, 0].clip(-90, 90), (queries[:, 1] + 180) % 360 - 180])
    elif data.dtype == "uint8":
        queries = queries.round().clip(0, 255)
    return queries.astype(points.dtype)
