"""A city's vehicles, the updates that they send, and the state that those must leave."""

import datetime
import math
from typing import Any, NamedTuple

import numpy as np

from benchmarks.rows import require
from kdstore.results import Array

FIELDS = {"free": "bool", "seats": "int8", "seen": "datetime64"}
K, LEAST_SEATS = 5, 4
WHERE = [("free", "==", True), ("seats", ">=", LEAST_SEATS)]
MATCHING_SHARE = 0.25  # half are free, and half have the seats
# Redis rounds a place to a cell of 0.6 m, and SQLite to float32.
SLACK_DEGREES, SLACK_METRES = 1e-5, 2

_SOUTH_WEST, _NORTH_EAST = np.array([52.3, 13.1]), np.array([52.7, 13.7])
_METRES_A_DEGREE = 111_195
_STEP_DEGREES = 0.001  # about 100 m
_START = datetime.datetime(2026, 1, 1)


class Update(NamedTuple):
    """Plain Python values, as a service has them after parsing a message."""

    id: int | str
    point: tuple[float, float]
    fields: dict[str, Any] | None


class Fleet:
    """With `has_fields`, ids are strings too. `state` has each vehicle's last update of those made so far."""

    def __init__(self, count: int, has_fields: bool, rng: np.random.Generator) -> None:
        self.has_fields, self._rng, self._seconds = has_fields, rng, 0
        self._ids = [f"vehicle-{number}" if has_fields else number for number in range(count)]
        self._seats = rng.choice([LEAST_SEATS - 2, LEAST_SEATS], count).tolist()
        self.state: dict[int | str, Update] = {}
        self.first = [self._update(number, point) for number, point in enumerate(self.places(count))]

    def places(self, count: int) -> list[list[float]]:
        return self._rng.uniform(_SOUTH_WEST, _NORTH_EAST, (count, 2)).tolist()

    def moves(self, count: int) -> list[Update]:
        """Return updates that each take a random vehicle a short way."""
        numbers, steps = self._rng.integers(len(self._ids), size=count), self._rng.normal(0, _STEP_DEGREES, (count, 2))
        moves = []
        for number, (north, east) in zip(numbers.tolist(), steps.tolist(), strict=True):
            lat, lon = self.state[self._ids[number]].point
            moves.append(self._update(number, [lat + north, lon + east]))
        return moves

    def departures(self, count: int) -> list[Any]:
        """Return the ids of random vehicles, which leave the fleet."""
        ids = self._rng.choice(list(self.state), count, replace=False).tolist()
        return [self.state.pop(id).id for id in ids]

    def radius_holding(self, vehicles: float) -> float:
        """Return the metres within which a place has that many vehicles, on average."""
        height, width = _in_metres(_NORTH_EAST - _SOUTH_WEST, _SOUTH_WEST[0])
        return math.sqrt(vehicles / len(self._ids) * height * width / math.pi)

    def require_state(self, side: str, count: int, points: Any, fields: list[dict[str, Any]] | None = None) -> None:
        """Compare a side's count of records, and its points and fields in the order of `state`."""
        updates = self.state.values()
        require(count == len(updates), f"{side} holds each vehicle once")
        is_near = np.allclose(points, [update.point for update in updates], 0, SLACK_DEGREES)
        require(is_near, f"{side} has each vehicle's last place")
        require(not self.has_fields or fields == [update.fields for update in updates], f"{side} has the last fields")

    def require_nearest(self, side: str, queries: list[list[float]], answers: list[list[str]]) -> None:
        """Compare a side's answers with a scan of the vehicles that pass the filter."""
        passing = [u for u in self.state.values() if u.fields["free"] and u.fields["seats"] >= LEAST_SEATS]
        rows, points = {update.id: row for row, update in enumerate(passing)}, np.array([u.point for u in passing])
        for query, ids in zip(queries, answers, strict=True):
            require(len(set(ids) & rows.keys()) == K, f"{side} finds {K} vehicles that pass the filter")
            metres = np.hypot(*_in_metres(points - query, query[0]))
            is_same = np.allclose(metres[[rows[id] for id in ids]], np.sort(metres)[:K], 0, SLACK_METRES)
            require(is_same, f"{side} finds the nearest to {query}")

    def _update(self, number: int, point: list[float]) -> Update:
        fields = None
        if self.has_fields:
            self._seconds += 1
            seen = _START + datetime.timedelta(seconds=self._seconds)
            fields = {"free": self._rng.random() < 0.5, "seats": self._seats[number], "seen": seen}
        self.state[self._ids[number]] = update = Update(self._ids[number], (point[0], point[1]), fields)
        return update


def _in_metres(degrees: Array, latitude: float) -> Array:
    """Return the metres north and east. Over a city, the globe is flat enough."""
    return (degrees * [_METRES_A_DEGREE, _METRES_A_DEGREE * math.cos(math.radians(latitude))]).T
