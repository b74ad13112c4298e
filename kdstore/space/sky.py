"""The celestial sphere: points are right ascension and declination, and they and distances are degrees.

It is the globe with its axes in the other order, and with its seam at 0. Stored right ascensions run from 0 to 360.
"""

import math
from typing import Any

import numpy as np

from kdstore.results import Floats
from kdstore.space.geo import Geo


class Sky(Geo):
    latitude_axis, longitude_axis = 1, 0
    seam = 0.0
    diameter = math.degrees(2)
    name, latitude, longitude, axis_order = "sky", "declination", "right ascension", "right ascension comes first"

    def rule_on_limits(self, dtype: np.dtype[Any]) -> str:
        return "right ascension, which comes first, must be from -180 to 360, and declination within ±90"

    def wrap(self, points: Floats) -> None:
        ascensions = points[:, 0]
        np.add(ascensions, 360, out=ascensions, where=ascensions < 0)

    def wrap_edge(self, longitude: float) -> float:
        return longitude % 360
