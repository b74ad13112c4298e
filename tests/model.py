"""What a store must answer, worked out with a dict and a scan."""

import math
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from kdstore import Batch

EARTH_RADIUS_METRES = 6_371_008.8
_LEAST_DISTANCES = {"geo": 1e-6, "sky": 1e-11, "cosine": 1e-14}  # that the formulas here can tell from 0


class Record(NamedTuple):
    point: tuple
    label: Any = None
    payload: Any = None


def distances(points, x, metric="euclidean", boxsize=None):
    """In float64, summed in axis order."""
    points, x = np.asarray(points, np.float64), np.asarray(x, np.float64)
    if metric == "geo":
        return _great_circle(np.radians(_by_one_name(points)), np.radians(_by_one_name(x[None])[0]))
    if metric == "sky":
        return np.degrees(distances(points[:, ::-1], x[::-1], "geo") / EARTH_RADIUS_METRES)
    if metric == "cosine":
        return 1 - (points * x).sum(axis=1) / np.sqrt((points * points).sum(axis=1)) / np.sqrt((x * x).sum())
    total, deltas, scale = np.zeros(len(points)), np.abs(points - x), np.ones(len(points))
    if boxsize is not None:
        deltas = np.where(np.array(boxsize) > 0, np.minimum(deltas, boxsize - deltas), deltas)
    if metric not in ("manhattan", "chebyshev"):
        # Scale by a power of two, which is exact, where powers would underflow or overflow.
        exponents = np.frexp(deltas.max(axis=1))[1]
        scale = np.ldexp(1.0, exponents * (np.abs(exponents) * (2 if metric == "euclidean" else metric) > 800))
    for delta in deltas.T / scale:
        if metric == "chebyshev":
            total = np.maximum(total, delta)
        else:
            total += delta if metric == "manhattan" else delta * delta if metric == "euclidean" else delta**metric
    if metric == "euclidean":
        return scale * np.sqrt(total)
    return total if isinstance(metric, str) else scale * np.array([math.pow(value, 1 / metric) for value in total])


def assert_neighbors(found, expected, metric="euclidean"):
    """To the last bit, unless the metric takes powers or sines, which libraries round differently."""
    assert found[1].tolist() == expected[1].tolist()
    if metric in ("euclidean", "manhattan", "chebyshev"):
        assert found[0].tolist() == expected[0].tolist()
    else:
        np.testing.assert_allclose(found[0], expected[0], rtol=1e-11, atol=_LEAST_DISTANCES.get(metric, 0))


def unpadded(neighbors, row):
    """One row of a batch, whose padding must be `inf` and -1, at its end."""
    distances, ids = neighbors.distances[row], neighbors.ids[row]
    found = int((ids >= 0).sum())
    assert (ids[found:] == -1).all()
    assert (distances[found:] == math.inf).all()
    return distances[:found], ids[:found]


def by_distance(neighbors):
    order = np.lexsort((neighbors.ids, neighbors.distances))
    return neighbors.distances[order], neighbors.ids[order]


def on_globe(random, count):
    return np.column_stack((np.degrees(np.arcsin(random.uniform(-1, 1, count))), random.uniform(-180, 180, count)))


def filled(db, points, ids=None, **columns):
    """Load records into an empty store, and return their model."""
    model = Model.like(db)
    model.insert(points, ids, **columns)
    assert db.load(Batch(points, ids, **columns)) == len(points)
    return model


def _by_one_name(places):
    """Places with one longitude for a pole and one for the date line, so that their distances tie exactly."""
    latitudes, longitudes = places.T
    longitudes = np.where(longitudes > 180, longitudes - 360, np.where(longitudes == -180, 180, longitudes))
    return np.column_stack((latitudes, np.where(abs(latitudes) == 90, 0, longitudes)))


def _on_arc(longitudes, west, east, seam=-180, turn=360):
    """Whether each is met on the way east from one edge to the other. It is worked out in exact fractions."""
    west, east = (seam + turn * (edge > 0) if math.isinf(edge) else float(edge) for edge in (west, east))
    start, turn = Fraction(west), Fraction(turn)
    span = turn if east - west >= turn else (Fraction(east) - Fraction(west)) % turn
    return np.array([(Fraction(longitude) - start) % turn <= span for longitude in longitudes], bool)


def _great_circle(points, x):
    """Vincenty's formula for a sphere, which is well conditioned at every distance."""
    sin, cos, apart = np.sin(points[:, 0]), np.cos(points[:, 0]), points[:, 1] - x[1]
    across = np.hypot(cos * np.sin(apart), math.cos(x[0]) * sin - math.sin(x[0]) * cos * np.cos(apart))
    return EARTH_RADIUS_METRES * np.arctan2(across, math.sin(x[0]) * sin + math.cos(x[0]) * cos * np.cos(apart))


def records_in(batches):
    """`{id: Record}`, of batches that must not repeat an id."""
    rows = [
        (record_id, Record(tuple(point), label, payload))
        for batch in batches
        for record_id, point, label, payload in zip(
            batch.ids.tolist(), batch.points.tolist(), batch.labels, batch.payloads, strict=True
        )
    ]
    assert len(dict(rows)) == len(rows), "an id appears twice"
    return dict(rows)


class Model:
    """Writes take columns, never bare values. Reads take one query, and give ids in order where the store need not."""

    def __init__(self, dim=2, dtype="float64", metric="euclidean", boxsize=None, scale=None, offset=None):
        self.dim, self.dtype, self.metric = dim, np.dtype(dtype), metric
        self.boxsize, self.scale, self.offset = boxsize, scale, offset
        self.records = {}
        self.next_id = 0
        self._columns = None

    @classmethod
    def like(cls, db):
        """Empty, with the store's settings."""
        return cls(db.dim, db.dtype, db.metric, db.boxsize, db.scale, db.offset)

    def copy(self):
        other = Model.like(self)
        other.records, other.next_id = dict(self.records), self.next_id
        return other

    def __len__(self):
        return len(self.records)

    def insert(self, points, ids=None, *, labels=None, payloads=None):
        ids = list(range(self.next_id, self.next_id + len(points))) if ids is None else [int(i) for i in ids]
        assert len(set(ids) - self.records.keys()) == len(ids), "the model was given an id that is not new"
        self.upsert(points, ids, labels=labels, payloads=payloads)
        return ids

    def upsert(self, points, ids, *, labels=None, payloads=None):
        points = self._stored(points).tolist()
        for row, (record_id, point) in enumerate(zip(map(int, ids), points, strict=True)):
            old = self.records.get(record_id, Record(()))
            label = old.label if labels is None else labels[row]
            self.records[record_id] = Record(tuple(point), label, old.payload if payloads is None else payloads[row])
            self.next_id = max(self.next_id, record_id + 1)
        self._columns = None

    def update(self, ids, *, labels=None, payloads=None):
        self.upsert([self.records[i].point for i in ids], ids, labels=labels, payloads=payloads)

    def delete(self, ids):
        self._columns = None
        return sum(self.records.pop(int(i), None) is not None for i in ids)

    def delete_box(self, lo, hi):
        boxes = zip(np.reshape(lo, (-1, self.dim)), np.reshape(hi, (-1, self.dim)), strict=True)
        return self.delete({i for corners in boxes for i in self.box(*corners)})

    def nearest(self, x, k=1, *, max_distance=math.inf, **filters):
        """`(distances, ids)`, by distance and then by id."""
        points, ids = self._matching(**filters)
        apart = distances(points, self._wrapped(x)[0], self.metric, self.boxsize)
        order = np.lexsort((ids, apart))
        order = order[apart[order] <= max_distance][:k]
        return apart[order], ids[order]

    def within(self, x, radius, **filters):
        return self.nearest(x, len(self), max_distance=radius, **filters)

    def box(self, lo, hi, **filters):
        points, ids = self._matching(**filters)
        above, below = points >= np.asarray(lo, np.float64), points <= np.asarray(hi, np.float64)
        inside = above & below
        if self.metric in ("geo", "sky"):
            up, across, seam = (0, 1, -180) if self.metric == "geo" else (1, 0, 0)
            near = points[inside[:, up]]
            on_arc = _on_arc(near[:, across], lo[across], hi[across], seam)
            inside[inside[:, up], across] = (abs(near[:, up]) == 90) | on_arc
        for axis, period in enumerate(self.boxsize or ()):
            if period and not (math.isinf(lo[axis]) or math.isinf(hi[axis])):
                inside[:, axis] = _on_arc(points[:, axis], lo[axis], hi[axis], 0, period)
        return np.sort(ids[inside.all(axis=1)])

    def find(self, point, **filters):
        point = (self._wrapped if self.dtype == np.uint8 else self._stored)(point)[0]
        return self.box(point, point, **filters)

    def classify(self, x, k=5, *, weights="uniform", **filters):
        """Of tied labels, the one with the nearest record wins."""
        ranked = zip(*self.nearest(x, len(self), **filters), strict=True)
        voters = [(apart, label) for apart, i in ranked if (label := self.records[i].label) is not None][:k]
        votes = {}
        for apart, label in voters:
            weight = 1 if weights == "uniform" or apart == 0 else voters[0][0] / apart
            votes[label] = votes.get(label, 0) + weight
        return max(votes, key=votes.get, default=None)

    def assert_matches(self, view):
        """The view holds exactly these records, both in its tree and by id."""
        assert len(view) == len(self)
        assert records_in([view.get(list(self.records))]) == self.records
        bare = {i: record._replace(payload=None) for i, record in self.records.items()}
        assert records_in(view.iter_box(payloads=False)) == bare

    def assert_answers(self, view, queries, k=3, **filters):
        """Every kind of search agrees, singly and as a batch. The k-th neighbour sets the size of each region."""
        queries, metric = np.asarray(queries, np.float64), self.metric
        expected = [self.nearest(x, k, **filters) for x in queries]
        # Where the last bits are open, stay clear of the edge.
        slack = 0 if metric in ("euclidean", "manhattan", "chebyshev") else 1e-9
        radii = np.array(
            [apart.max(initial=0) * (1 + slack) + _LEAST_DISTANCES.get(metric, 0) for apart, _ in expected]
        )
        spans = [
            np.array([x, *(self.records[i].point for i in ids)]) for x, (_, ids) in zip(queries, expected, strict=True)
        ]
        los, his = np.array([span.min(axis=0) for span in spans]), np.array([span.max(axis=0) for span in spans])
        spots = np.array([span[-1] for span in spans])
        nearest, votes = view.nearest(queries, k, **filters), view.classify(queries, k, **filters)
        balls, ball_counts = view.within(queries, radii, **filters), view.count_within(queries, radii, **filters)
        boxes, box_counts = view.box(los, his, **filters), view.count_box(los, his, **filters)
        finds = view.find(spots, **filters)
        assert nearest.ids.shape == nearest.distances.shape == (len(queries), k)
        for row, (x, radius, lo, hi, spot) in enumerate(zip(queries, radii, los, his, spots, strict=True)):
            for found in view.nearest(x, k, **filters), unpadded(nearest, row):
                assert_neighbors(found, expected[row], metric)
            ball, box = self.within(x, radius, **filters), self.box(lo, hi, **filters).tolist()
            for found in view.within(x, radius, sort=True, **filters), by_distance(balls[row]):
                assert_neighbors(found, ball, metric)
            assert view.count_within(x, radius, **filters) == ball_counts[row] == len(ball[1])
            assert sorted(view.box(lo, hi, **filters)) == sorted(boxes[row]) == box
            assert view.count_box(lo, hi, **filters) == box_counts[row] == len(box)
            assert sorted(view.find(spot, **filters)) == sorted(finds[row]) == self.find(spot, **filters).tolist()
            assert view.classify(x, k, **filters) == votes[row] == self.classify(x, k, **filters)
        x, lo, hi = queries[0], los[0], his[0]
        for options in {"max_checks": len(self) + 1}, {"max_distance": radii[0]}:
            assert_neighbors(view.nearest(x, k, **options, **filters), expected[0], metric)
        assert [i for _, i in islice(view.iter_nearest(x, **filters), k)] == expected[0][1].tolist()
        inside = {i: self.records[i] for i in self.box(lo, hi, **filters).tolist()}
        assert records_in(view.iter_box(lo, hi, **filters)) == inside

    def assert_boxes(self, view, los, his, **filters):
        """Every read of boxes agrees, singly and as a batch."""
        expected = [self.box(lo, hi, **filters).tolist() for lo, hi in zip(los, his, strict=True)]
        assert list(map(sorted, view.box(los, his, **filters))) == expected
        assert view.count_box(los, his, **filters).tolist() == list(map(len, expected))
        for lo, hi, ids in zip(los, his, expected, strict=True):
            assert sorted(view.box(lo, hi, **filters)) == sorted(records_in(view.iter_box(lo, hi, **filters))) == ids
            assert view.count_box(lo, hi, **filters) == len(ids)

    def assert_nearest(self, view, queries, k, **options):
        """One batch of nearest neighbours agrees."""
        found = view.nearest(queries, k, **options)
        for row, x in enumerate(queries):
            assert_neighbors(unpadded(found, row), self.nearest(x, k, **options), self.metric)

    def _wrapped(self, points):
        points = np.array(points, np.float64).reshape(-1, self.dim)
        if self.metric == "geo":
            points[points[:, 1] > 180, 1] -= 360
        if self.metric == "sky":
            points[points[:, 0] < 0, 0] += 360
        for axis, period in enumerate(self.boxsize or ()):
            points[:, axis] = points[:, axis] % period % period if period else points[:, axis]
        return points

    def _stored(self, points):
        if self.scale:
            return np.rint((self._wrapped(points) - self.offset) / self.scale) * self.scale + self.offset
        points = self._wrapped(points).astype(self.dtype)
        for axis, period in enumerate(self.boxsize or ()):
            points[(points[:, axis].astype(float) >= period) & (period > 0), axis] = 0
        return points

    def _matching(self, labels=None, among=None, exclude=None):
        if self._columns is None:
            points = np.array([record.point for record in self.records.values()], np.float64)
            self._columns = points.reshape(-1, self.dim), np.array(list(self.records), np.int64)
        points, ids = self._columns
        keep = np.ones(len(ids), bool)
        if labels is not None:
            wanted = {labels} if isinstance(labels, int | str) else set(labels)
            keep &= np.array([record.label in wanted for record in self.records.values()], bool)
        if among is not None:
            keep &= np.isin(ids, np.array(among, np.int64))
        if exclude is not None:
            keep &= ~np.isin(ids, np.array(exclude, np.int64))
        return points[keep], ids[keep]
