"""Converts KML, ISOXML and AgOpenGPS fields to GeoJSON features in WGS84. Bad input raises ValueError."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

GeoJson = dict[str, Any]
MAX_XML_BYTES = 20 * 1024**2
# Beside the boundary, AgOpenGPS's Field.kml has guidance lines and the polygons of the ground that it has worked.
AGOPENGPS_SKIPPED_DIRECTORIES = {"AB_Lines", "Curve_Lines", "Recorded Path", "Flags", "Sections"}
# ISO 11783-10 polygon types: a field's boundary; and water, building, road, obstacle, buffer zone and windbreak.
ISO_BOUNDARY_TYPE, ISO_EXCLUSION_TYPES = "1", ("3", "4", "5", "6", "11", "12")
ISO_OTHER_TYPE, ISO_INTERIOR_LINE_TYPE = "8", "2"
WGS84_RADIUS_M, WGS84_ECCENTRICITY_SQUARED = 6_378_137.0, 0.00669437999014


def parse_xml(content: bytes, read_sibling: Callable[[str], bytes]) -> list[GeoJson]:
    """`read_sibling` returns another file of the same directory, by name."""
    root = _parse_document(content)
    if root.tag == "kml":
        return list(_parse_kml(root))
    if root.tag not in ("ISO11783_TaskData", "XFC"):
        raise ValueError(f"it is XML with the root <{root.tag:.40}>, and neither KML nor ISOXML")
    external_names = {reference.get("A", "") for reference in root.iterfind("XFR")}
    roots = [
        root,
        *(_parse_document(read_sibling(f"{name}.xml")) for name in sorted(external_names) if name[:3] == "PFD"),
    ]
    return [feature for part in roots for partfield in part.iterfind("PFD") for feature in _parse_partfield(partfield)]


def parse_agopengps(boundary_text: str, field_text: str) -> list[GeoJson]:
    """Boundary.txt has metres east and north of the `StartFix` in Field.txt."""
    field_lines = [line.strip().removeprefix("$").lower() for line in field_text.splitlines() if line.strip()]
    settings = dict(pairwise(field_lines))
    if "startfix" not in settings or any(_parse_numbers(settings.get("offsets", "0"))):
        raise ValueError("it is from AgOpenGPS 4 or earlier, in UTM; use its Field.kml, or save it in a later version")
    if len(origin_deg := _parse_numbers(settings["startfix"])) != 2:
        raise ValueError(f"the StartFix of its Field.txt must be latitude,longitude, got {settings['startfix']!r:.40}")
    rows = [
        line.strip() for line in boundary_text.splitlines()[1:] if line.strip().lower() not in ("", "true", "false")
    ]
    features, index = [], 0
    while index < len(rows):
        point_count = int(rows[index]) if rows[index].isdecimal() else -1
        points = [_parse_numbers(row) for row in rows[index + 1 : index + 1 + point_count]]
        if len(points) != point_count or any(len(point) not in (2, 3) for point in points):
            raise ValueError("its Boundary.txt is truncated, or has a line that is not easting,northing,heading")
        if points:
            ring = [_convert_local_point(*point[:2], *origin_deg) for point in points]
            features.append(_build_feature("Polygon", [ring], {}))
        index += 1 + point_count
    return features


def _parse_document(content: bytes) -> Element:
    """Tags lose their namespace. Expat resolves no external entity, and limits the expansion of internal ones."""
    if len(content) > MAX_XML_BYTES:
        raise ValueError(f"its XML is over {MAX_XML_BYTES // 1024**2} MB; keep only the fields of this job")
    try:
        root = fromstring(content.lstrip())
    except (ParseError, LookupError) as error:
        raise ValueError(f"its XML is malformed or truncated ({error})") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _build_feature(kind: str, coordinates: Any, properties: dict[str, str]) -> GeoJson:
    return {"properties": properties, "geometry": {"type": kind, "coordinates": coordinates}}


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r:.40} is not numbers separated by commas") from None


def _parse_kml(root: Element) -> Iterator[GeoJson]:
    folders = {(folder.findtext("name") or "").strip(): folder for folder in root.iter("Folder")}
    if "Boundaries" in folders:
        for name in folders.keys() & AGOPENGPS_SKIPPED_DIRECTORIES:
            folders[name].clear()
    for placemark in root.iter("Placemark"):
        properties = {item.get("name", ""): item.findtext("value") or "" for item in placemark.iter("Data")}
        properties |= {item.get("name", ""): item.text or "" for item in placemark.iter("SimpleData")}
        properties |= {"name": title} if (title := placemark.findtext("name")) else {}
        for polygon in placemark.iter("Polygon"):
            rings = [*polygon.iterfind("outerBoundaryIs/LinearRing"), *polygon.iterfind("innerBoundaryIs/LinearRing")]
            if polygon.find("outerBoundaryIs/LinearRing") is None:
                raise ValueError("one of its polygons has no outer boundary")
            yield _build_feature("Polygon", list(map(_parse_kml_coordinates, rings)), properties)
            polygon.clear()
        for element in placemark.iter():
            if element.tag in ("LineString", "LinearRing", "Point"):
                kind = "MultiPoint" if element.tag == "Point" else "LineString"
                yield _build_feature(kind, _parse_kml_coordinates(element), properties)


def _parse_kml_coordinates(element: Element) -> list[list[float]]:
    # Many programs write a space after each comma, which Google Earth accepts.
    text = re.sub(" ?, ?", ",", " ".join((element.findtext("coordinates") or "").split()))
    positions = [_parse_numbers(position) for position in text.split()]
    if any(len(position) not in (2, 3) for position in positions):
        raise ValueError("its coordinates are not longitude,latitude with decimal points")
    return positions


def _parse_partfield(partfield: Element) -> Iterator[GeoJson]:
    for polygon in partfield.iterfind("PLN"):
        polygon_type, name = polygon.get("A", "").strip(), partfield.get("C", "")
        if polygon_type not in (ISO_BOUNDARY_TYPE, ISO_OTHER_TYPE, *ISO_EXCLUSION_TYPES):
            continue  # a treatment zone, a headland or a flag
        for line in polygon.iterfind("LSG"):
            try:
                ring = [[float(point.attrib["D"]), float(point.attrib["C"])] for point in line.iterfind("PNT")]
            except KeyError, ValueError:
                raise ValueError(f"a point of the field {name!r:.40} has no decimal latitude and longitude") from None
            is_exclusion = polygon_type != ISO_BOUNDARY_TYPE or line.get("A") == ISO_INTERIOR_LINE_TYPE
            yield _build_feature("Polygon", [ring], {"name": name, "role": "exclusion" if is_exclusion else "field"})


def _convert_local_point(east_m: float, north_m: float, latitude_deg: float, longitude_deg: float) -> list[float]:
    """AgOpenGPS scales northings at the origin's latitude, and eastings at the point's own."""
    meridian_radius_m = (
        _compute_normal_radius_m(latitude_deg) ** 3 * (1 - WGS84_ECCENTRICITY_SQUARED) / WGS84_RADIUS_M**2
    )
    latitude_deg += math.degrees(north_m / meridian_radius_m)
    parallel_radius_m = _compute_normal_radius_m(latitude_deg) * math.cos(math.radians(latitude_deg))
    return [longitude_deg + math.degrees(east_m / parallel_radius_m), latitude_deg]


def _compute_normal_radius_m(latitude_deg: float) -> float:
    return WGS84_RADIUS_M / math.sqrt(1 - WGS84_ECCENTRICITY_SQUARED * math.sin(math.radians(latitude_deg)) ** 2)
