"""A local projection of the WGS84 ellipsoid.

Points are complex metres, north plus 1j times east, so an angle is a compass heading. The projection is Lambert
conformal conic: it preserves angles, and the scale error 100 km from its origin is about 1 in 8,000.
"""

import math

import numpy as np
import pyproj
from numpy.typing import ArrayLike, NDArray

MIN_PARALLEL_DEG = 0.006  # at the equator the cone degenerates into a cylinder
MAX_LATITUDE_DEG = 89.9  # the pole opposite the cone's apex has no finite projection

Degrees = NDArray[np.float64]


def is_valid_fix(latitude_deg: float, longitude_deg: float) -> bool:
    """Receivers and loggers write (0, 0) when they have no fix."""
    return abs(latitude_deg) <= 90 and abs(longitude_deg) <= 180 and (latitude_deg, longitude_deg) != (0, 0)


class MapProjection:
    def __init__(self, latitude_deg: float, longitude_deg: float) -> None:
        origin_deg = float(_clip_latitude(latitude_deg))
        parallel_deg = math.copysign(max(abs(origin_deg), MIN_PARALLEL_DEG), origin_deg)
        # A pipeline, unlike a CRS, needs no look-up in PROJ's database.
        self._transformer = pyproj.Transformer.from_pipeline(
            f"+proj=lcc +ellps=WGS84 +lat_1={parallel_deg} +lat_2={parallel_deg} "
            f"+lat_0={origin_deg} +lon_0={longitude_deg}"
        )

    def to_metres(self, latitude_deg: ArrayLike, longitude_deg: ArrayLike) -> NDArray[np.complex128]:
        east_m, north_m = self._transformer.transform(np.asarray(longitude_deg, float), _clip_latitude(latitude_deg))
        return np.asarray(north_m + 1j * east_m)

    def to_degrees(self, points: NDArray[np.complex128]) -> tuple[Degrees, Degrees]:
        """Return latitudes and longitudes."""
        longitude_deg, latitude_deg = self._transformer.transform(points.imag, points.real, direction="INVERSE")
        return np.asarray(latitude_deg), np.asarray(longitude_deg)


def _clip_latitude(latitude_deg: ArrayLike) -> Degrees:
    return np.asarray(np.clip(np.asarray(latitude_deg, float), -MAX_LATITUDE_DEG, MAX_LATITUDE_DEG))
