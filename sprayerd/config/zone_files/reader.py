"""Reads boundaries and no-spray zones from files, and combines them into the core's `Zones`."""

import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sprayerd.config.valves import ValvesConfig
from sprayerd.config.zone_files.file_formats import ShapeLayer, read_layers
from sprayerd.config.zones import Feature, ZonesConfig
from sprayerd.core.geofence.zones import MAX_POINTS, MAX_SHAPES, Line, Shape, Zones
from sprayerd.errors import SprayerError

M2_PER_HA = 10_000
MAX_NAME_LENGTH = 200
MAX_RING_GAP_FRACTION = 0.5  # a line whose ends are nearer than this fraction of its length may be an unclosed ring
# Properties that mark an area of a boundary file as an exclusion, in lower case and without separators.
ROLE_KEY = re.compile(r"(boundary|feature|zone|polygon)?(role|type|kind|class|category)")
EXCLUSION_ROLE = re.compile(
    r"(inner|interior|hole|exclu(de|ded|sion)|obstacle|nospray|keepout)(boundary|ring|zone|area)?"
)
NAME_KEY = re.compile(r"name|label|title")
EXCLUSION_NAME = re.compile(r"(no|dont|donot)spray|keepout|exclu(de|sion)")
# An edge already queued in a driver still fires, and the close command waits behind it.
BOARD_LEAD_S = 0.02
DELAY_IN_EDGE_ERRORS = 3
FIELD_NAME_KEYS = "name", "fieldname", "field", "paddock", "label", "title"
_PARSE_ERRORS = ValueError, TypeError, LookupError, RuntimeError, EOFError, struct.error, zipfile.BadZipFile, zlib.error

Role = Literal["boundary", "no_spray"]


def load_zones(config: ZonesConfig, drivers: Sequence[ValvesConfig]) -> Zones | None:
    """Return None if `config` names no file. Raise SprayerError for any file that the core could not use."""
    if not (config.boundary or config.no_spray):
        return None
    features: dict[Role, list[Feature]] = {"boundary": [], "no_spray": []}
    for role, role_features in features.items():
        for path in getattr(config, role):
            source = f"zones.{role}: cannot use {path}"
            role_features += _read_features(path, role, source)[0]
            _check_counts([*features["boundary"], *features["no_spray"]], source)
            if role == "no_spray" and not (config.buffer_m or all(feature.shape.is_area for feature in role_features)):
                raise SprayerError(
                    f"{source}: it contains points or lines; set zones.buffer_m to the distance to keep from them"
                )
    shapes = _resolve_features(features["boundary"], features["no_spray"], config.buffer_m + config.margin_m)
    return _build_zones(*shapes, config.buffer_m, config, drivers)


def read_zone_file(path: Path, role: Role, source: str) -> tuple[list[tuple[Shape, str, float | None]], list[str]]:
    """Return each shape with its name and hectares, and notes on what was left out. `source` starts each error."""
    from sprayerd.core.geofence.allowed_ground import build_field_and_exclusions, build_projection

    features, skipped_count = _read_features(path, role, source)
    _check_counts(features, source)
    boundaries, no_spray = _resolve_features(*((features, []) if role == "boundary" else ([], features)), 0.0)
    names = {id(line): feature.name for feature in features for line in (feature.shape.outline, *feature.shape.holes)}
    projection, named_shapes = build_projection(Zones(boundaries, no_spray)), []
    with _wrap_overlay_errors():
        for shape in boundaries + no_spray:
            area_m2 = build_field_and_exclusions(Zones((shape,)), projection)[0].area if shape.is_area else 0.0
            named_shapes.append((shape, names[id(shape.outline)], area_m2 / M2_PER_HA or None))
    return named_shapes, [f"{skipped_count} points or lines are not areas, and were left out"] * bool(skipped_count)


def combine_zones(
    config: ZonesConfig | None,
    drivers: Sequence[ValvesConfig],
    configured: Zones | None,
    boundaries: tuple[Shape, ...],
    no_spray: tuple[Shape, ...],
    buffer_m: float,
) -> Zones | None:
    """Apply a field's shapes. Its boundary replaces the configured one, and the configured no-spray zones stay."""
    from sprayerd.config.zone_files import layout
    from sprayerd.core.geofence.allowed_ground import build_projection

    config, configured = config or ZonesConfig.model_construct(), configured or Zones()
    buffer_m = max(buffer_m, config.buffer_m)
    if not buffer_m and not all(shape.is_area for shape in no_spray):
        raise SprayerError("the field has no-spray lines or points, so the product needs a buffer to keep from them")
    if boundaries and no_spray:
        features = (
            [Feature(source, shape) for shape in shapes]
            for source, shapes in (("the field's boundary", boundaries), ("the field's no-spray zone", no_spray))
        )
        projection = build_projection(Zones(boundaries))
        layout.check_locations(next(features), next(features), projection, buffer_m + config.margin_m)
    boundaries, no_spray = boundaries or configured.boundaries, no_spray + configured.no_spray
    return _build_zones(boundaries, no_spray, buffer_m, config, drivers) if boundaries or no_spray else None


@contextmanager
def _wrap_overlay_errors() -> Iterator[None]:
    from shapely.errors import GEOSException  # imported here because only zones need shapely

    try:
        yield
    except GEOSException as error:
        raise SprayerError(f"zones: the shapes cannot be overlaid ({error}); repair them in a GIS program") from error


def _resolve_features(
    boundaries: list[Feature], no_spray: list[Feature], clearance_m: float
) -> tuple[tuple[Shape, ...], tuple[Shape, ...]]:
    from sprayerd.config.zone_files import layout
    from sprayerd.core.geofence.allowed_ground import build_projection

    projection = build_projection(Zones(((boundaries + no_spray)[0].shape,)))
    with _wrap_overlay_errors():
        layout.check_locations(boundaries, no_spray, projection, clearance_m)
        layout.check_crossings(boundaries + no_spray, projection)
        return (
            tuple(layout.resolve_boundaries(boundaries, projection)),
            tuple(layout.resolve_no_spray(no_spray, projection)),
        )


def _build_zones(
    boundaries: tuple[Shape, ...],
    no_spray: tuple[Shape, ...],
    buffer_m: float,
    config: ZonesConfig,
    drivers: Sequence[ValvesConfig],
) -> Zones:
    from sprayerd.core.geofence.allowed_ground import build_allowed_ground, build_projection

    max_edge_error_s = max((driver.get_max_edge_error_s(len(driver.nozzles or ())) for driver in drivers), default=0.0)
    valve_delay_s = BOARD_LEAD_S + DELAY_IN_EDGE_ERRORS * max_edge_error_s
    zones = Zones(boundaries, no_spray, buffer_m, config.margin_m, config.timeout_s, valve_delay_s)
    # The core repeats this computation, so zones that load cannot fail at run time.
    with _wrap_overlay_errors():
        if build_allowed_ground(zones, build_projection(zones)).is_empty:
            raise SprayerError("zones: no ground is left to spray; check the boundary, the no-spray zones and buffer_m")
    return zones


def _check_counts(features: Sequence[Feature], source: str) -> None:
    lines = [line for feature in features for line in (feature.shape.outline, *feature.shape.holes)]
    if len(lines) > MAX_SHAPES or sum(map(len, lines)) > MAX_POINTS:
        raise SprayerError(
            f"{source}: the files contain over {MAX_POINTS:,} points or {MAX_SHAPES:,} shapes; "
            "keep only the fields of this job"
        )


def _read_features(path: Path, role: Role, source: str) -> tuple[list[Feature], int]:
    """Also return how many points and lines of a boundary file were skipped, such as markers and guidance lines."""
    features, skipped_count = [], 0
    try:
        for layer in read_layers(path):
            for shape, properties in _convert_to_wgs84(layer):
                is_exclusion = _has_exclusion_role(properties)
                if role == "boundary" and not shape.is_area:
                    if len(shape.outline) > 3 and shape.outline[0] == shape.outline[-1]:
                        shape = replace(shape, is_area=True)  # a GNSS-recorded boundary is often a closed line
                    elif is_exclusion or _may_be_ring(shape.outline):
                        raise ValueError(
                            "it has an open line or a point that may mark ground not to spray; "
                            "close it, or give it as a no-spray zone"
                        )
                    else:
                        skipped_count += 1
                        continue
                name = next(filter(None, map(properties.get, FIELD_NAME_KEYS)), layer.name)
                name = " ".join(re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", " ", name).split())[:MAX_NAME_LENGTH]
                features.append(Feature(source, shape, is_exclusion, layer.has_ring_order, name))
                if len(features) > MAX_SHAPES:
                    _check_counts(features, source)
    except _PARSE_ERRORS as error:
        unknown_format = f"it is not GeoJSON, a shapefile, KML, ISOXML or an AgOpenGPS field ({error!s:.100})"
        raise SprayerError(f"{source}: {error if type(error) is ValueError else unknown_format}") from error
    if not features:
        cause = "it contains points or open lines, and a boundary must be an area"
        raise SprayerError(f"{source}: {cause if skipped_count else 'it contains no shapes'}")
    return features, skipped_count


def _may_be_ring(line: Line) -> bool:
    points = np.array(line) @ np.array([1, 1j])
    return bool(abs(points[-1] - points[0]) < MAX_RING_GAP_FRACTION * np.abs(np.diff(points)).sum())


def _convert_to_wgs84(layer: ShapeLayer) -> Iterator[tuple[Shape, Mapping[str, str]]]:
    to_wgs84 = None
    if crs := layer.crs:
        import pyproj

        try:
            to_wgs84 = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True, allow_ballpark=False)
        except pyproj.exceptions.ProjError as error:
            raise ValueError("its coordinate system is not known; save it in WGS84 (EPSG:4326)") from error

    def convert_line(positions: Any) -> Line:
        x, y = np.array([position[:2] for position in positions], float).reshape(len(positions), 2).T
        x, y = to_wgs84.transform(x.tolist(), y.tolist()) if to_wgs84 else (x.tolist(), y.tolist())
        if not (len(x) and np.abs(x).max() <= 180 and np.abs(y).max() <= 90):
            raise ValueError("its coordinates are not longitude then latitude; save it in WGS84, or add its .prj file")
        return tuple(zip(x, y, strict=True))

    for kind, coordinates, properties in _flatten_geometries(layer.document, {}):
        if kind != "Polygon":
            yield Shape(convert_line([coordinates] if kind == "Point" else coordinates), is_area=False), properties
        elif len(set(outline := convert_line(coordinates[0]))) < 3:
            raise ValueError("one of its areas has fewer than three corners")
        else:
            yield Shape(outline, tuple(convert_line(hole) for hole in coordinates[1:])), properties


def _flatten_geometries(node: Any, properties: Mapping[str, str]) -> Iterator[tuple[str, Any, Mapping[str, str]]]:
    match node:
        case None | {"coordinates": []}:
            pass
        case {"features": children} | {"geometries": children}:
            for child in children:
                yield from _flatten_geometries(child, properties)
        case {"geometry": geometry}:
            yield from _flatten_geometries(geometry, _normalize_properties(node.get("properties")))
        case {"type": "Point" | "LineString" | "Polygon" as kind, "coordinates": coordinates}:
            yield kind, coordinates, properties
        case {"type": "MultiPoint" | "MultiLineString" | "MultiPolygon" as kind, "coordinates": parts}:
            yield from ((kind.removeprefix("Multi"), part, properties) for part in parts)
        case _:
            raise ValueError("it contains something that is not a GeoJSON feature or geometry")


def _normalize_text(text: object) -> str:
    return re.sub(r"[\W_]", "", str(text).lower())


def _normalize_properties(properties: Any) -> dict[str, str]:
    """Return the text properties, with their keys in lower case and without separators."""
    items = properties.items() if isinstance(properties, dict) else ()
    return {_normalize_text(key): value for key, value in items if isinstance(value, str)}


def _has_exclusion_role(properties: Mapping[str, str]) -> bool:
    return any(
        (ROLE_KEY.fullmatch(key) and EXCLUSION_ROLE.fullmatch(_normalize_text(value)))
        or (NAME_KEY.fullmatch(key) and EXCLUSION_NAME.search(_normalize_text(value)))
        for key, value in properties.items()
    )
