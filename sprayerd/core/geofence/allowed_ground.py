"""The zones as one area, in metres."""

import numpy as np
import shapely
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from sprayerd.core.geofence.map_projection import MapProjection
from sprayerd.core.geofence.zones import Line, Shape, Zones

# With no boundary, ground this far from every no-spray shape is excluded: the file is for another location, or has
# latitude and longitude swapped.
MAX_ZONE_DISTANCE_M = 50_000.0
REGION_GRID_M = 2000.0
QUADRANT_SEGMENT_COUNT = 16
# Lines are processed in chunks of this many segments, which bounds the self-intersections of each operation.
CHUNK_SEGMENT_COUNT = 32
# A chunk is receiver jitter if it crosses itself, and either fits within JITTER_SIZE_M or turns sharply with no step
# far above its median, which would be a side of the field.
JITTER_SIZE_M = 5.0
JITTER_MEAN_TURN_RAD = np.pi / 3
JITTER_MAX_EXTENT_M = 60.0
JITTER_MAX_STEP_RATIO = 6.0
JITTER_HULL_PADDING_M = 0.001  # gives collinear points an area

Coordinates = NDArray[np.float64]


def build_projection(zones: Zones) -> MapProjection:
    longitude_deg, latitude_deg = (zones.boundaries + zones.no_spray)[0].outline[0]
    return MapProjection(latitude_deg, longitude_deg)


def build_field_and_exclusions(zones: Zones, projection: MapProjection) -> tuple[BaseGeometry, BaseGeometry]:
    """x is north and y is east. Either may be empty."""
    field = shapely.union_all([_build_geometry(shape, projection, is_exclusion=False) for shape in zones.boundaries])
    return field, _build_exclusions(zones.no_spray, zones.buffer_m, projection)


def build_allowed_ground(zones: Zones, projection: MapProjection) -> BaseGeometry:
    field, exclusions = build_field_and_exclusions(zones, projection)
    if not zones.boundaries:
        # With no boundary to check the axis order against, each shape is also excluded with its axes swapped.
        field = _build_region(exclusions)
        shapely.prepare(field)
        swapped = [shape.swap_axes() for shape in zones.no_spray]
        points = project_line(tuple(shape.outline[0] for shape in swapped), projection)
        is_near = np.asarray(shapely.intersects_xy(field, *points.T))
        nearby = tuple(shape for shape, near in zip(swapped, is_near, strict=True) if near)
        exclusions = exclusions.union(_build_exclusions(nearby, zones.buffer_m, projection)) if nearby else exclusions
    return field.difference(exclusions)


def project_line(line: Line, projection: MapProjection) -> Coordinates:
    longitude_deg, latitude_deg = np.transpose(line)
    points = projection.to_metres(latitude_deg, longitude_deg)
    return np.column_stack([points.real, points.imag])


def remove_jitter(coordinates: Coordinates) -> tuple[Coordinates, list[BaseGeometry]]:
    """Replace each cluster of jittering fixes by a chord. Return the line and the convex hulls of the clusters.

    A cluster of n fixes crosses itself about n² times, so it cannot be noded.
    """
    hulls: list[BaseGeometry] = []
    while True:
        coordinates = coordinates[np.append(True, np.diff(coordinates, axis=0).any(axis=1))]
        if len(coordinates) <= CHUNK_SEGMENT_COUNT:
            return coordinates, hulls
        chunks = sliding_window_view(coordinates, (CHUNK_SEGMENT_COUNT + 1, 2))[::CHUNK_SEGMENT_COUNT, 0]
        steps = np.diff(chunks[..., 0] + 1j * chunks[..., 1])
        lines = shapely.linestrings(chunks)
        extents_m, lengths_m = np.ptp(chunks, axis=1).max(axis=1), np.abs(steps)
        is_erratic = (
            (np.abs(np.angle(steps[:, 1:] / steps[:, :-1])).mean(axis=1) > JITTER_MEAN_TURN_RAD)
            & (extents_m < JITTER_MAX_EXTENT_M)
            & (lengths_m.max(axis=1) < np.maximum(JITTER_MAX_STEP_RATIO * np.median(lengths_m, axis=1), JITTER_SIZE_M))
        )
        is_jitter = (is_erratic | (extents_m < JITTER_SIZE_M)) & ~shapely.is_simple(lines)
        if not is_jitter.any():
            return coordinates, hulls
        hulls.extend(
            shapely.buffer(np.asarray(shapely.convex_hull(lines))[is_jitter], JITTER_HULL_PADDING_M, quad_segs=1)
        )
        indices = CHUNK_SEGMENT_COUNT * np.flatnonzero(is_jitter)[:, None] + np.arange(1, CHUNK_SEGMENT_COUNT)
        coordinates = np.delete(coordinates, indices.ravel(), axis=0)


def fill_ring(ring: Line, projection: MapProjection, *, include_jitter: bool) -> BaseGeometry:
    """Return the area that `ring` encloses, regardless of winding. A GNSS-recorded ring often self-intersects."""
    coordinates, hulls = remove_jitter(project_line((*ring, ring[0]), projection))
    area: BaseGeometry = shapely.Polygon(coordinates if len(coordinates) > 3 else None)
    if not area.is_valid:
        # Unlike `node`, a union falls back to snapping where floating-point noding does not converge.
        noded = shapely.union_all(shapely.LineString(coordinates))
        area = shapely.union_all(shapely.get_parts(shapely.polygonize([noded])))
    if not hulls:
        return area
    return area.union(shapely.union_all(hulls)) if include_jitter else area.difference(shapely.union_all(hulls))


def _build_geometry(shape: Shape, projection: MapProjection, *, is_exclusion: bool) -> BaseGeometry:
    """Ground within a cluster of jitter is never sprayed."""
    if not shape.is_area:
        coordinates, hulls = remove_jitter(project_line(shape.outline, projection))
        line = shapely.LineString(coordinates) if len(coordinates) > 1 else shapely.Point(coordinates[0])
        return shapely.GeometryCollection([line, shapely.union_all(hulls)]) if hulls else line
    area = fill_ring(shape.outline, projection, include_jitter=is_exclusion)
    holes = [fill_ring(hole, projection, include_jitter=not is_exclusion) for hole in shape.holes]
    return area.difference(shapely.union_all(holes)) if holes else area


def _build_exclusions(shapes: tuple[Shape, ...], buffer_m: float, projection: MapProjection) -> BaseGeometry:
    parts = [_build_geometry(shape, projection, is_exclusion=True) for shape in shapes]
    if not buffer_m:
        return shapely.union_all(parts)
    # A buffer's vertices lie on the circle, so its chords would be closer than `buffer_m`.
    radius_m = buffer_m / np.cos(np.pi / 4 / QUADRANT_SEGMENT_COUNT)
    areas, chunks = [], []
    for part in shapely.get_parts(shapely.get_parts(parts)):
        if len(shapely.get_coordinates(part)) <= CHUNK_SEGMENT_COUNT:
            chunks.append(part)
            continue
        # The offset curve of a long, noisy line has O(n²) self-intersections.
        is_area = isinstance(part, shapely.Polygon)
        areas += [part] * is_area
        for points in map(shapely.get_coordinates, shapely.get_rings(part) if is_area else [part]):
            starts = range(0, len(points) - 1, CHUNK_SEGMENT_COUNT)
            chunks += [shapely.LineString(points[start : start + CHUNK_SEGMENT_COUNT + 1]) for start in starts]
    return shapely.union_all([*areas, *shapely.buffer(chunks, radius_m, quad_segs=QUADRANT_SEGMENT_COUNT)])


def _build_region(exclusions: BaseGeometry) -> BaseGeometry:
    """Return the ground within about MAX_ZONE_DISTANCE_M of any part of `exclusions`."""
    bounds = np.unique(np.round(shapely.bounds(shapely.get_parts(exclusions)) / REGION_GRID_M), axis=0) * REGION_GRID_M
    return shapely.union_all(shapely.box(*(bounds + MAX_ZONE_DISTANCE_M * np.array([-1, -1, 1, 1])).T))
