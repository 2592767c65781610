"""Writes a layer as a zipped shapefile.

Every shape has four corners, so whole batches are encoded at once. pyshp encodes them one by one, at 40 µs of CPU time
each: 29 s for the 720,000 spots of a 10-hour job, whose whole export takes 10 s with this writer.
"""

import struct
import tempfile
import time
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyproj

from sprayerd.errors import SprayerError
from sprayerd.export.formats.text import build_placeholders, format_rows
from sprayerd.export.layer import TIME_COLUMN, MapLayer
from sprayerd.export.trajectory import FloatArray

POLYGON_SHAPE_TYPE = 5
HEADER_BYTES = 100
MAX_FILE_BYTES = 2**31
NUMBER_WIDTH, TIME_WIDTH, MAX_TEXT_BYTES = 16, 24, 254
# Lengths and offsets are counted in 16-bit words.
_SHAPE_DTYPE = np.dtype(
    [
        *(("number", ">i4"), ("words", ">i4"), ("kind", "<i4"), ("box", "<f8", 4)),
        *(("parts", "<i4"), ("count", "<i4"), ("first", "<i4"), ("ring", "<f8", (5, 2))),
    ]
)
_CONTENT_WORDS = _SHAPE_DTYPE.itemsize // 2 - 4


def write_shapefile(layer: MapLayer, path: Path, stem: str) -> int:
    """Return the feature count."""
    widths = {
        name: max([1, *(len(_truncate_text(group.text_attributes[name])) for group in layer.groups)])
        for name in layer.text_columns
    }
    fields = [(name, "C", width, 0) for name, width in widths.items()]
    fields += [
        (name, "C", TIME_WIDTH, 0) if name == TIME_COLUMN else (name, "N", NUMBER_WIDTH, decimals)
        for name, decimals in layer.columns.items()
    ]
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        files = {suffix: Path(temporary_directory, suffix) for suffix in ("shp", "shx", "dbf")}
        with files["shp"].open("wb") as shp, files["shx"].open("wb") as shx, files["dbf"].open("wb") as dbf:
            feature_count = _write_features(layer, widths, fields, shp, shx, dbf)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            for suffix, file in files.items():
                archive.write(file, f"{stem}.{suffix}")
            archive.writestr(f"{stem}.prj", pyproj.CRS.from_epsg(4326).to_wkt("WKT1_ESRI"))
            archive.writestr(f"{stem}.cpg", "UTF-8")
    return feature_count


def _write_features(
    layer: MapLayer,
    widths: dict[str, int],
    fields: list[tuple[str, str, int, int]],
    shp: BinaryIO,
    shx: BinaryIO,
    dbf: BinaryIO,
) -> int:
    feature_count = 0
    boxes: list[FloatArray] = []
    shp.seek(HEADER_BYTES)
    shx.seek(HEADER_BYTES)
    dbf.write(_encode_dbf_header(fields, 0))
    for group in layer.groups:
        if group.projection is None:
            raise SprayerError("a shapefile needs positions, and a recording has no GNSS track; export it as .csv")
        text_fields = b"".join(
            _truncate_text(group.text_attributes[name]).ljust(width) for name, width in widths.items()
        ).decode()
        for batch in (batch for batch in group.batches if len(batch.corners)):
            shapes = _encode_shapes(*group.projection.to_degrees(batch.corners[:, [0, 1, 2, 3, 0]]), feature_count)
            shp.write(shapes.tobytes())
            offsets = (HEADER_BYTES + (shapes["number"] - 1).astype(np.int64) * _SHAPE_DTYPE.itemsize) // 2
            shx.write(np.column_stack([offsets, shapes["words"]]).astype(">i4").tobytes())
            placeholders, columns = build_placeholders(
                layer.columns, batch, "*" * NUMBER_WIDTH, "%s", str(NUMBER_WIDTH)
            )
            dbf.write(
                "".join(
                    format_rows(" " + text_fields.replace("%", "%%") + "".join(placeholders.values()), columns)
                ).encode()
            )
            boxes += shapes["box"][:, :2].min(axis=0), shapes["box"][:, 2:].max(axis=0)
            feature_count += len(shapes)
            if max(shp.tell(), dbf.tell()) >= MAX_FILE_BYTES:
                raise SprayerError("a shapefile is limited to 2 GB; export fewer recordings at once, or as .geojson")
    dbf.write(b"\x1a")
    box = [*np.min(boxes, axis=0), *np.max(boxes, axis=0)] if boxes else [0.0] * 4
    for file, record_bytes in ((shp, _SHAPE_DTYPE.itemsize), (shx, 8)):
        file.seek(0)
        file.write(struct.pack(">i20xi", 9994, (HEADER_BYTES + feature_count * record_bytes) // 2))
        file.write(struct.pack("<ii4d32x", 1000, POLYGON_SHAPE_TYPE, *box))
    dbf.seek(0)
    dbf.write(_encode_dbf_header(fields, feature_count))
    return feature_count


def _encode_shapes(
    latitude: FloatArray, longitude: FloatArray, start_index: int
) -> np.ndarray[tuple[int], np.dtype[np.void]]:
    shapes, ring = np.zeros(len(latitude), _SHAPE_DTYPE), np.stack([longitude, latitude], axis=-1)
    shapes["number"] = start_index + 1 + np.arange(len(shapes))
    shapes["words"], shapes["kind"], shapes["parts"], shapes["count"] = _CONTENT_WORDS, POLYGON_SHAPE_TYPE, 1, 5
    shapes["box"], shapes["ring"] = np.hstack([ring.min(axis=1), ring.max(axis=1)]), ring
    return shapes


def _encode_dbf_header(fields: list[tuple[str, str, int, int]], feature_count: int) -> bytes:
    """Encode a dBASE III header."""
    now_utc, row_bytes = time.gmtime(), 1 + sum(width for _, _, width, _ in fields)
    date = now_utc.tm_year - 1900, now_utc.tm_mon, now_utc.tm_mday
    field_descriptors = [
        struct.pack("<11sc4xBB14x", name.encode(), kind.encode(), *sizes) for name, kind, *sizes in fields
    ]
    return b"".join(
        [struct.pack("<4BIHH20x", 3, *date, feature_count, 33 + 32 * len(fields), row_bytes), *field_descriptors, b"\r"]
    )


def _truncate_text(text: str) -> bytes:
    return text.encode()[:MAX_TEXT_BYTES].decode(errors="ignore").encode()
