"""A field's shapes for display, and its distance. The service process does not load shapely."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sprayerd.core.geofence.zones import Line
from sprayerd.core.status import BoomPosition
from sprayerd.jobs.documents import NamedShape

M_PER_DEG = 111_195.0
MAX_DISPLAY_POINT_COUNT = 5000  # of each line
MAX_OUTLINE_POINT_COUNT, MAX_OUTLINE_COUNT = 200, 20


def decimate_line(line: Line, max_point_count: int) -> Line:
    return (*line[: -1 : math.ceil(len(line) / max_point_count)], line[-1])


def build_outlines(boundaries: Sequence[NamedShape]) -> tuple[Line, ...]:
    largest = sorted(boundaries, key=lambda boundary: -(boundary.area_ha or 0))[:MAX_OUTLINE_COUNT]
    return tuple(decimate_line(boundary.shape.outline, MAX_OUTLINE_POINT_COUNT) for boundary in largest)


def build_geojson(boundaries: Sequence[NamedShape], no_spray: Sequence[NamedShape]) -> dict[str, Any]:
    features, points = [], list[tuple[float, float]]()
    for role, named_shapes in (("boundary", boundaries), ("no_spray", no_spray)):
        for index, named in enumerate(named_shapes):
            shape = named.shape
            lines = [decimate_line(line, MAX_DISPLAY_POINT_COUNT) for line in (shape.outline, *shape.holes)]
            points += lines[0]
            geometry: dict[str, Any] = {"type": "LineString", "coordinates": lines[0]}
            if shape.is_area:
                rings = [line if line[0] == line[-1] else (*line, line[0]) for line in lines]
                geometry = {"type": "Polygon", "coordinates": rings}
            elif len(lines[0]) == 1:
                geometry = {"type": "Point", "coordinates": lines[0][0]}
            properties = {"role": role, "name": named.name, "index": index, "area_ha": named.area_ha}
            features.append({"type": "Feature", "properties": properties, "geometry": geometry})
    axes = list(zip(*points, strict=True))
    return {"type": "FeatureCollection", "bbox": [*map(min, axes), *map(max, axes)] or None, "features": features}


def to_local_metres(line: Line, longitude: float, latitude: float) -> Any:
    """Return east plus 1j times north of the given point, on a sphere."""
    degrees = np.array(line) - (longitude, latitude)
    return M_PER_DEG * (degrees[:, 0] * math.cos(math.radians(latitude)) + 1j * degrees[:, 1])


def measure_distance_m(outlines: Sequence[Line], position: BoomPosition) -> float | None:
    """Return 0 inside an outline, and None if there is none."""
    distances_m = []
    for outline in outlines:
        starts = to_local_metres(outline, position.longitude, position.latitude)
        steps = np.roll(starts, -1) - starts
        winding_rad = np.angle((starts + steps) * starts.conj()).sum()
        fractions = (-(starts * steps.conj()).real / np.maximum(np.abs(steps) ** 2, 1e-12)).clip(0, 1)
        distances_m.append(0.0 if abs(winding_rad) > math.pi else float(np.abs(starts + fractions * steps).min()))
    return min(distances_m, default=None)
