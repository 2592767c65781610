"""A map's features, generated in batches to bound memory use on a long job."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.geofence.map_projection import MapProjection
from sprayerd.core.odometry.track import Points

FEATURES_PER_BATCH = 20_000
DEGREE_DECIMALS = 8  # about a millimetre
TIME_COLUMN = "time"  # values are Unix timestamps in seconds

Columns = dict[str, int]  # column name (at most ten characters, for shapefiles) to decimal count


class FeatureBatch(NamedTuple):
    corners: Points  # shape (n, 4), clockwise on the map
    values: dict[str, NDArray[np.float64]]  # an absent column has unknown values


class FeatureGroup(NamedTuple):
    """Features with the same text attributes."""

    text_attributes: dict[str, str]
    projection: MapProjection | None  # None if the features are not georeferenced
    batches: Iterable[FeatureBatch]


class MapLayer(NamedTuple):
    name: str
    text_columns: tuple[str, ...]
    columns: Columns
    groups: list[FeatureGroup]
