"""Classifies the rings of the zone files as fields or exclusions by their geometry, and rejects ambiguous layouts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from sprayerd.config.zones import Feature
from sprayerd.core.geofence.allowed_ground import MAX_ZONE_DISTANCE_M, fill_ring, project_line, remove_jitter
from sprayerd.core.geofence.map_projection import MapProjection
from sprayerd.core.geofence.zones import Line, Shape
from sprayerd.errors import SprayerError

MAX_EXTENT_M = 1_000_000.0
# Limits that keep the cost of overlaying the shapes linear in their points.
BASE_CROSSING_COUNT, CROSSINGS_PER_SEGMENT = 20_000, 0.5
BASE_CANDIDATE_PAIRS, CANDIDATE_PAIRS_PER_ITEM = 1_000_000, 50
MAX_OVERLAPS_PER_RING = 10
QUERY_BATCH_SIZE = 32

# Fractions of the smaller of two areas that lie inside the larger.
MAX_ADJACENT_OVERLAP, MIN_NESTED_OVERLAP = 0.1, 0.9
MAX_SMALL_ADJACENT_OVERLAP = 0.01  # for an area that is small enough to be an exclusion
# Ratios of a nested area to the one around it.
MAX_EXCLUSION_RATIO, MIN_DUPLICATE_RATIO = 0.5, 0.9
SWAP_SEARCH_RADIUS_M = 50.0


@dataclass(eq=False)
class _Ring:
    feature: Feature
    line: Line
    area: BaseGeometry
    is_hole: bool = False
    is_marked_hole: bool = False  # by ring order or winding

    def build_error(self, cause: str) -> SprayerError:
        return SprayerError(f"{self.feature.source}: its area at {_format_location(self.line)} {cause}")


def check_locations(
    boundaries: Sequence[Feature], no_spray: Sequence[Feature], projection: MapProjection, clearance_m: float
) -> None:
    """Reject mislocated shapes. `clearance_m` is the buffer distance around a no-spray shape."""
    features = [*boundaries, *no_spray]
    envelopes = _build_envelopes([feature.shape for feature in features], projection)
    if boundaries and no_spray:
        fields, zones = shapely.STRtree(envelopes[: len(boundaries)]), envelopes[len(boundaries) :]
        swapped = _build_envelopes([feature.shape.swap_axes() for feature in no_spray], projection)
        distances_m, swapped_distances_m = (
            fields.query_nearest(queries, return_distance=True, all_matches=False)[1] for queries in (zones, swapped)
        )
        file_distances_m: dict[str, float] = defaultdict(lambda: np.inf)
        for feature, distance_m, swapped_m in zip(no_spray, distances_m, swapped_distances_m, strict=True):
            if swapped_m <= clearance_m + SWAP_SEARCH_RADIUS_M and distance_m > max(swapped_m, clearance_m):
                raise SprayerError(
                    f"{feature.source}: its shape at {_format_location(feature.shape.outline)} is at zones.boundary "
                    "only with latitude and longitude swapped; save both files as longitude, then latitude"
                )
            file_distances_m[feature.source] = min(file_distances_m[feature.source], distance_m)
        for source, nearest_m in file_distances_m.items():
            if nearest_m > MAX_ZONE_DISTANCE_M:
                raise SprayerError(
                    f"{source}: it is {nearest_m / 1000:,.0f} km from zones.boundary; check both files' coordinate "
                    "systems, and whether latitude and longitude are swapped"
                )
    for feature, extent_m in zip(features, np.abs(shapely.bounds(envelopes)).max(axis=1), strict=True):
        if extent_m > MAX_EXTENT_M:
            raise SprayerError(
                f"{feature.source}: its shape at {_format_location(feature.shape.outline)} reaches over "
                f"{MAX_EXTENT_M / 1000:,.0f} km from the first shape, at {_format_location(features[0].shape.outline)}"
                "; check whether either has latitude and longitude swapped, or a point at 0, 0"
            )


def check_crossings(features: Sequence[Feature], projection: MapProjection) -> None:
    """Reject outlines that cross so often that overlaying them would take quadratic time and memory."""
    endpoints, sources = [], []
    for source, shape, *_ in features:
        for line in (shape.outline, *shape.holes):
            points, _ = remove_jitter(project_line((*line, line[0]) if shape.is_area else line, projection))
            endpoints.append(np.stack([points[:-1], points[1:]], axis=1))
            sources += [source] * (len(points) - 1)
    if not sources:
        return
    segments = np.asarray(shapely.linestrings(np.concatenate(endpoints)))
    max_count, crossing_count = BASE_CROSSING_COUNT + CROSSINGS_PER_SEGMENT * len(segments), 0
    for indices, other_indices in _find_candidate_pairs(segments, sources):
        crossing_count += shapely.crosses(segments[indices], segments[other_indices]).sum()
        if crossing_count > max_count:
            raise SprayerError(f"{sources[indices[0]]}: its lines cross over {max_count:,.0f} times; simplify them")


def resolve_boundaries(features: Sequence[Feature], projection: MapProjection) -> list[Shape]:
    """Return each field with its holes. An area inside another is a hole, regardless of file, feature or winding."""
    rings = _fill_rings(features, projection)
    overlaps = list(_find_overlaps(rings))
    parents: dict[_Ring, tuple[_Ring, float]] = {}
    for inner, outer, fraction in overlaps:  # largest first, so the smallest ring around each one remains
        # A hole may be a narrow strip, or nearly all of its polygon; only an exact copy of the outline is not one.
        inner.is_marked_hole |= _is_marked_hole(inner, outer) and not inner.area.equals(outer.area)
        if fraction > MAX_ADJACENT_OVERLAP and not _is_duplicate(inner, outer, fraction):
            parents[inner] = outer, fraction
    for inner, outer, fraction in overlaps:
        fills_hole = inner.feature is not outer.feature and (inner.is_marked_hole or outer.is_marked_hole)
        if fills_hole and _is_duplicate(inner, outer, fraction):
            inner.is_hole = outer.is_hole = True
    for ring in rings:
        ring.is_hole |= ring.is_marked_hole
        if ring.is_hole or ring not in parents:
            continue
        parent, fraction = parents[ring]
        area_ratio = ring.area.area / parent.area.area
        if parent.is_marked_hole and fraction >= MIN_NESTED_OVERLAP:
            raise ring.build_error(
                f"lies inside the hole at {_format_location(parent.line)}, so it may be a field or an exclusion; "
                "delete it. To spray it, also delete the hole and list the ground around it under zones.no_spray"
            )
        if not (parent.is_hole or (fraction >= MIN_NESTED_OVERLAP and area_ratio <= MAX_EXCLUSION_RATIO)):
            raise _build_overlap_error(ring, parent, fraction)
        ring.is_hole = True
    holes: dict[_Ring, list[Line]] = {ring: [] for ring in rings if not ring.is_hole}
    for inner, outer, fraction in overlaps:
        is_small = inner.area.area <= MAX_EXCLUSION_RATIO * outer.area.area
        if inner.is_hole and not outer.is_hole:
            holes[outer].append(inner.line)
        elif outer.is_hole and not inner.is_hole:
            holes[inner].append(outer.line)
        elif not inner.is_hole and is_small and fraction > MAX_SMALL_ADJACENT_OVERLAP:
            raise _build_overlap_error(inner, outer, fraction)
    if features and not holes:
        raise SprayerError(f"{features[0].source}: it contains only exclusions; list it under zones.no_spray")
    return [Shape(ring.line, tuple(lines)) for ring, lines in holes.items()]


def resolve_no_spray(features: Sequence[Feature], projection: MapProjection) -> list[Shape]:
    """Return the zones. A ring is a sprayable hole only if it is both marked as one and inside its outline."""
    shapes = []
    for feature in features:
        if not feature.shape.is_area:
            shapes.append(feature.shape)
            continue
        rings = _fill_rings([feature._replace(is_exclusion=False)], projection)
        outlines = {ring: list[Line]() for ring in rings}
        parents = {inner: outer for inner, outer, fraction in _find_overlaps(rings) if fraction > 0.999}
        for ring in rings:
            parent = parents.get(ring)
            if parent and parent in outlines and _is_marked_hole(ring, parent) and not ring.area.equals(parent.area):
                del outlines[ring]
                outlines[parent].append(ring.line)
        shapes += [replace(feature.shape, outline=ring.line, holes=tuple(holes)) for ring, holes in outlines.items()]
    return shapes


def _fill_rings(features: Sequence[Feature], projection: MapProjection) -> list[_Ring]:
    """Return the rings that have an area, largest first."""
    rings = []
    for feature in features:
        lines = (feature.shape.outline, *feature.shape.holes)
        filled = [
            _Ring(feature, line, fill_ring(line, projection, include_jitter=True), feature.is_exclusion)
            for line in lines
        ]
        if not any(ring.area.area for ring in filled):
            raise filled[0].build_error("encloses no ground")
        rings += [ring for ring in filled if ring.area.area]
    return sorted(rings, key=lambda ring: -ring.area.area)


def _find_overlaps(rings: list[_Ring]) -> Iterator[tuple[_Ring, _Ring, float]]:
    """Yield each smaller ring, each larger one that it overlaps, and the fraction of the smaller that is shared."""
    if len(rings) < 2:
        return
    areas, pair_count = np.array([ring.area for ring in rings]), 0
    shapely.prepare(areas)
    for larger, smaller in _find_candidate_pairs(areas, [ring.feature.source for ring in rings]):
        for outer, inner in ((rings[i], rings[j]) for i, j in zip(larger, smaller, strict=True)):
            if outer.area.covers(inner.area):
                fraction = 1.0
            elif not outer.area.intersects(inner.area):
                continue
            else:
                fraction = outer.area.intersection(inner.area).area / inner.area.area
            if (pair_count := pair_count + 1) > MAX_OVERLAPS_PER_RING * max(len(rings), 1000):
                raise inner.build_error(f"is one of over {pair_count - 1:,} overlapping pairs; remove the duplicates")
            if fraction:
                yield inner, outer, fraction


def _find_candidate_pairs(geometries: np.ndarray, sources: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, in ascending batches, the index pairs i < j whose bounding boxes intersect."""
    tree, pair_count = shapely.STRtree(geometries), 0
    for start in range(0, len(geometries), QUERY_BATCH_SIZE):
        query_indices, tree_indices = tree.query(geometries[start : start + QUERY_BATCH_SIZE])
        is_ordered = query_indices + start < tree_indices
        pair_count += is_ordered.sum()
        if pair_count > BASE_CANDIDATE_PAIRS + CANDIDATE_PAIRS_PER_ITEM * len(geometries):
            raise SprayerError(f"{sources[start]}: too many of its lines cross or run over each other; simplify them")
        yield query_indices[is_ordered] + start, tree_indices[is_ordered]


def _build_envelopes(shapes: list[Shape], projection: MapProjection) -> np.ndarray:
    points = [
        project_line((*shape.outline, *(point for hole in shape.holes for point in hole)), projection)
        for shape in shapes
    ]
    return np.array(
        [shapely.LineString([coordinates.min(axis=0), coordinates.max(axis=0)]).envelope for coordinates in points]
    )


def _build_overlap_error(inner: _Ring, outer: _Ring, fraction: float) -> SprayerError:
    return inner.build_error(
        f"lies {fraction:.0%} inside the one at {_format_location(outer.line)} and is "
        f"{inner.area.area / outer.area.area:.0%} of its size, so it may be a field or an exclusion; delete it, "
        "merge the two, or move it to zones.no_spray"
    )


def _is_duplicate(inner: _Ring, outer: _Ring, fraction: float) -> bool:
    return fraction >= MIN_NESTED_OVERLAP and inner.area.area >= MIN_DUPLICATE_RATIO * outer.area.area


def _is_marked_hole(inner: _Ring, outer: _Ring) -> bool:
    """Whether the file format's own convention makes `inner` a hole of `outer`."""
    if inner.feature is not outer.feature:
        return False
    if outer.feature.has_ring_order:
        return outer.line is outer.feature.shape.outline
    return _is_clockwise(outer.line) and not _is_clockwise(inner.line)


def _is_clockwise(line: Line) -> bool:
    x, y = (np.array(line) - line[0]).T
    return bool(x[:-1] @ y[1:] < x[1:] @ y[:-1])


def _format_location(line: Line) -> str:
    return f"longitude {line[0][0]:.5f}, latitude {line[0][1]:.5f}"
