"""Opens a zone file of any supported format, by its content, as GeoJSON layers. Bad input raises ValueError."""

import io
import json
import struct
import zipfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from sprayerd.config.zone_files.farm_formats import parse_agopengps, parse_xml

MAX_FILE_BYTES = 64 * 1024**2
MAX_ARCHIVE_MEMBER_COUNT = 10_000
SHAPEFILE_MAGIC, ZIP_MAGIC = b"\0\0\x27\x0a", b"PK"
# The files of an archive that are read are those that match the first of these patterns that any file matches.
MEMBER_PATTERNS = "boundary.txt", "*.shp", "taskdata.xml", "*.kml", "*.geojson", "*.json", "*.xml"

FileReader = Callable[[str], bytes | None]  # returns a file of one directory by its name in lower case, if it exists


class ShapeLayer(NamedTuple):
    document: Any  # GeoJSON
    crs: str | None = None
    has_ring_order: bool = True  # a shapefile marks holes by winding instead
    name: str = ""  # for shapes that have none


def read_layers(path: Path) -> list[ShapeLayer]:
    if not path.is_file():
        raise ValueError("there is no such file")

    def read_file(file_path: Path) -> bytes:
        _check_size(file_path.stat().st_size)
        return file_path.read_bytes()

    def read_sibling(name: str) -> bytes | None:
        return next((read_file(entry) for entry in path.parent.iterdir() if entry.name.lower() == name), None)

    content = read_file(path)
    if content.startswith(ZIP_MAGIC):
        return _read_archive(zipfile.ZipFile(io.BytesIO(content)))
    return [_parse_file(content, PurePath(path.name), read_sibling)]


def _read_archive(archive: zipfile.ZipFile) -> list[ShapeLayer]:
    if len(archive.infolist()) > MAX_ARCHIVE_MEMBER_COUNT:
        raise ValueError(f"it holds over {MAX_ARCHIVE_MEMBER_COUNT:,} files; keep only the fields of this job")
    entries = {PurePath(entry.filename.replace("\\", "/")): entry for entry in archive.infolist()}
    entries_by_lower_path = {str(path).lower(): entry for path, entry in entries.items()}
    read_bytes = 0

    def read_member(path: PurePath) -> bytes | None:
        nonlocal read_bytes
        if not (entry := entries_by_lower_path.get(str(path).lower())):
            return None
        _check_size(read_bytes := read_bytes + entry.file_size)
        if entry.flag_bits & 1:
            raise ValueError("it is encrypted; zip it with no password")
        return archive.read(entry)

    def parse_member(path: PurePath) -> ShapeLayer:
        return _parse_file(read_member(path) or b"", path, lambda name: read_member(path.parent / name))

    for pattern in MEMBER_PATTERNS:
        # macOS adds an AppleDouble ("._") entry for each file in an archive.
        if paths := [path for path in entries if path.match(pattern, case_sensitive=False) and path.name[:2] != "._"]:
            return list(map(parse_member, paths))
    raise ValueError("it holds no shapefile, KML, GeoJSON, TASKDATA.XML or AgOpenGPS Boundary.txt")


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES // 1024**2} MB; keep only the fields of this job")


def _parse_file(content: bytes, path: PurePath, read_sibling: FileReader) -> ShapeLayer:
    def read_required(name: str) -> bytes:
        if (sibling := read_sibling(name.lower())) is None:
            raise ValueError(f"it needs {name:.40} beside it; zip the whole directory")
        return sibling

    if content.startswith(SHAPEFILE_MAGIC):
        return _parse_shapefile(content, *(read_sibling(f"{path.stem.lower()}.{suffix}") for suffix in ("prj", "dbf")))
    text = _decode_text(content)
    if text.startswith("<"):
        return ShapeLayer({"features": parse_xml(content, read_required)})
    if text[:9].lower() == "$boundary":
        features = parse_agopengps(text, _decode_text(read_required("Field.txt")))
        return ShapeLayer({"features": features}, name=path.parent.name)
    document = json.loads(text)
    crs = document.get("crs") if isinstance(document, dict) else None
    return ShapeLayer(document, crs["properties"]["name"] if crs else None)


def _decode_text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), "replace").lstrip()


def _parse_shapefile(shp: bytes, prj: bytes | None, dbf: bytes | None) -> ShapeLayer:
    import shapefile

    # The header gives the length in 16-bit words. A truncated file would otherwise silently lose zones.
    if len(shp) < 2 * struct.unpack_from(">i", shp, 24)[0]:
        raise ValueError("it is truncated; copy it again")
    try:
        shapes = shapefile.Reader(shp=io.BytesIO(shp)).shapes()
        table = shapefile.Reader(dbf=io.BytesIO(dbf), encodingErrors="replace") if dbf else None
        records = {record.oid: record.as_dict() for record in table.iterRecords()} if table else {}
        features = [
            {"properties": records.get(index), "geometry": _convert_to_geojson(shape)}
            for index, shape in enumerate(shapes)
            if shape and shape.shapeType != shapefile.NULL
        ]
    except (shapefile.ShapefileException, shapefile.GeoJSON_Error) as error:
        raise ValueError(f"it is corrupt ({error})") from error
    return ShapeLayer({"features": features}, _decode_text(prj) if prj else None, has_ring_order=False)


def _convert_to_geojson(shape: Any) -> Any:
    """A polygon keeps all its rings: pyshp would group them by winding, which many programs write incorrectly."""
    if not shape.shapeTypeName.startswith("POLYGON"):
        return shape.__geo_interface__
    rings = [shape.points[start:end] for start, end in pairwise([*shape.parts, len(shape.points)])]
    return {"type": "Polygon", "coordinates": rings}
