"""One field with a pond, as each farm program saves it."""

import io
import json
import zipfile

import numpy as np
import pyproj
import pytest
import shapefile

from sprayerd.config.zone_files.reader import read_zone_file
from sprayerd.errors import SprayerError

GEOD, ORIGIN_DEG = pyproj.Geod(ellps="WGS84"), (146.0, -34.0)
# Metres east and north.
FIELD_M, POND_M = [(0, 0), (300, 0), (300, 200), (0, 200), (0, 0)], [(50, 50), (90, 50), (90, 75), (50, 75), (50, 50)]
AREA_HA = 5.9


def to_degrees(ring_m):
    return [
        GEOD.fwd(*ORIGIN_DEG, np.degrees(np.arctan2(east, north)), np.hypot(east, north))[:2] for east, north in ring_m
    ]


def format_kml_ring(ring_m, separator=","):
    coordinates = "\r\n\t".join(separator.join(map(str, (*point, 0))) for point in to_degrees(ring_m))
    return f"<LinearRing><coordinates>{coordinates}</coordinates></LinearRing>"


def format_placemark(*rings_m, separator=","):
    outer, *inner = (format_kml_ring(ring_m, separator) for ring_m in rings_m)
    rings = f"<outerBoundaryIs>{outer}</outerBoundaryIs><innerBoundaryIs>{''.join(inner)}</innerBoundaryIs>"
    return f"<Placemark><name>Dam &amp; Hill</name><Polygon>{rings}</Polygon></Placemark>"


def format_kml(body):
    return f'<?xml version="1.0"?><kml xmlns="http://earth.google.com/kml/2.1"><Document>{body}</Document></kml>'


def format_iso_line(ring_m, line_type):
    points = "".join(f'<PNT A="2" C="{y:.9f}" D="{x:.9f}"/>' for x, y in to_degrees(ring_m))
    return f'<LSG A="{line_type}">{points}</LSG>'


def format_partfield(*polygons):
    body = "".join(f'<PLN A="{polygon_type}">{lines}</PLN>' for polygon_type, lines in polygons)
    return f'<PFD A="PFD1" C="Dam &amp; Hill" D="1">{body}{format_iso_line(FIELD_M[:2], 5)}</PFD>'


def build_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_shapefile():
    files = {suffix: io.BytesIO() for suffix in ("shp", "shx", "dbf")}
    with shapefile.Writer(**files) as writer:
        writer.field("FIELD_NAME", "C")
        writer.poly([to_degrees(FIELD_M[::-1]), to_degrees(POND_M)])
        writer.record("Dam & Hill")
    return build_zip({f"Export/A.{suffix.upper()}": file.getvalue() for suffix, file in files.items()})


def build_agopengps(offsets="0,0", boundary_text=None):
    rows = ["$Boundary"]
    for ring_m in (FIELD_M[:-1], POND_M[:-1]):
        rows += ["False", len(ring_m), *(f"{east},{north},1.57" for east, north in ring_m)]
    field_rows = (
        "2026-May-01 10:00:00 AM",
        "$FieldDir",
        "x",
        "$Offsets",
        offsets,
        "Convergence",
        "0",
        "StartFix",
        "-34,146",
    )
    files = {"Boundary.txt": boundary_text or "\r\n".join(map(str, rows)), "Field.txt": "\r\n".join(field_rows)}
    return build_zip({f"Dam & Hill/{name}": text for name, text in files.items()})


def format_geojson(*other_geometries, properties=None):
    polygon = {"type": "Polygon", "coordinates": [to_degrees(FIELD_M), to_degrees(POND_M)]}
    others = [{"geometry": geometry, "properties": properties} for geometry in other_geometries]
    return json.dumps({"features": [{"geometry": polygon, "properties": {"Name": "Dam & Hill"}}, *others]})


POINT = {"type": "Point", "coordinates": ORIGIN_DEG}
COVERAGE_KML = f"<Folder><name>Sections</name>{format_placemark([(9, 9), (20, 9), (20, 30), (9, 9)])}</Folder>"
ISO_HOLE = format_partfield((1, format_iso_line(FIELD_M, 1) + format_iso_line(POND_M, 2)))
ISO_OBSTACLE = format_partfield(
    (1, format_iso_line(FIELD_M, 1)),
    (6, format_iso_line(POND_M, 1)),
    (10, format_iso_line([(5, 5), (99, 5), (5, 40)], 1)),
)
FILES = {
    "GeoJSON with a marker": format_geojson(POINT, {"type": "LineString", "coordinates": to_degrees(FIELD_M[:2])}),
    "KML": format_kml(format_placemark(FIELD_M, POND_M)),
    "KML in UTF-16 with spaces": format_kml(format_placemark(FIELD_M, POND_M, separator=", ")).encode("utf-16"),
    "KMZ": build_zip({"files/icon.png": "", "doc.kml": format_kml(format_placemark(FIELD_M, POND_M))}),
    "Field.kml": format_kml(
        f"<Folder><name>Boundaries</name>{format_placemark(FIELD_M)}{format_placemark(POND_M)}</Folder>{COVERAGE_KML}"
    ),
    "ISOXML": f"<ISO11783_TaskData>{ISO_HOLE}</ISO11783_TaskData>",
    "ISOXML in parts": build_zip(
        {
            "TASKDATA/TASKDATA.XML": '<ISO11783_TaskData><XFR A="PFD00001" B="1"/></ISO11783_TaskData>',
            "TASKDATA/PFD00001.xml": f"<XFC>{ISO_OBSTACLE}</XFC>",
        }
    ),
    "shapefile": build_shapefile(),
    "AgOpenGPS": build_agopengps(),
}


def read_content(directory, content):
    (directory / "upload").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_zone_file(directory / "upload", "boundary", "cannot use it")


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_field(tmp_path, name):
    ((shape, field_name, area_ha),), notes = read_content(tmp_path, FILES[name])
    assert (field_name, area_ha) == ("Dam & Hill", pytest.approx(AREA_HA, rel=1e-4))
    (hole,) = shape.holes
    assert np.min(hole, axis=0) == pytest.approx(to_degrees(POND_M)[0], abs=1e-7)
    assert bool(notes) == ("marker" in name)


ENTITIES = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(9))
REJECTED_FILES = {
    "malformed or truncated": FILES["KML"][:-30],
    "amplification": f'<!DOCTYPE kml [<!ENTITY e0 "text">{ENTITIES}]><kml>&e9;</kml>',
    "neither KML nor ISOXML": "<gpx/>",
    "decimal points": format_kml(format_placemark(FIELD_M)).replace("146.0,", "146,0,"),
    "needs PFD00001.xml": '<ISO11783_TaskData><XFR A="PFD00001" B="1"/></ISO11783_TaskData>',
    "needs Field.txt": "$Boundary\nFalse\n0",
    "AgOpenGPS 4": build_agopengps(offsets="407000,6237000,55"),
    "Boundary.txt is truncated": build_agopengps(boundary_text="$Boundary\nFalse\n4\n0,0,0\n9,0,0\n9,9,0"),
    "holds no shapefile": build_zip({"notes.doc": ""}),
    "over 64 MB": build_zip({"doc.kml": bytes(65 * 1024**2)}),
    "not GeoJSON, a shapefile": FILES["KMZ"][:-40],
    "close it": format_geojson({"type": "LineString", "coordinates": to_degrees(POND_M[:-1])}),
    "give it as a no-spray zone": format_geojson(POINT, properties={"type": "obstacle"}),
    "must be an area": json.dumps(POINT),
}


@pytest.mark.parametrize("cause", REJECTED_FILES)
def test_a_rejection_names_the_cause(tmp_path, cause):
    with pytest.raises(SprayerError, match=f"cannot use it: .*{cause}"):
        read_content(tmp_path, REJECTED_FILES[cause])
