"""Writes a layer as GeoJSON or CSV. For speed, all rows of a batch are formatted with one template."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sprayerd.core.geofence.map_projection import MapProjection
from sprayerd.export.layer import DEGREE_DECIMALS, TIME_COLUMN, Columns, FeatureBatch, MapLayer
from sprayerd.files import escape_formula

POSITION_COLUMNS = {"latitude": DEGREE_DECIMALS, "longitude": DEGREE_DECIMALS}
_DEGREES_FORMAT = f"%.{DEGREE_DECIMALS}f"


def write_geojson(layer: MapLayer, path: Path) -> int:
    """Return the feature count."""
    feature_count = 0
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type":"FeatureCollection","name":"{layer.name}","generator":"sprayerd","features":[')
        for group in layer.groups:
            text_properties = [
                _escape_percent(f'"{name}":{json.dumps(text)}') for name, text in group.text_attributes.items()
            ]
            ring = ",".join([f"[{_DEGREES_FORMAT},{_DEGREES_FORMAT}]"] * 5)
            geometry = f'{{"type":"Polygon","coordinates":[[{ring}]]}}' if group.projection else "null"
            for batch in group.batches:
                placeholders, columns = build_placeholders(layer.columns, batch, "null", '"%s"')
                properties = ",".join(
                    [*text_properties, *(f'"{name}":{placeholder}' for name, placeholder in placeholders.items())]
                )
                template = f',\n{{"type":"Feature","properties":{{{properties}}},"geometry":{geometry}}}'
                if group.projection:
                    latitude, longitude = group.projection.to_degrees(batch.corners)
                    for corner in (0, 3, 2, 1, 0):  # GeoJSON's rings run anticlockwise
                        columns += longitude[:, corner].tolist(), latitude[:, corner].tolist()
                file.write("".join(format_rows(template, columns))[0 if feature_count else 1 :])
                feature_count += len(batch.corners)
        file.write("\n]}\n")
    return feature_count


def write_csv(layer: MapLayer, path: Path) -> int:
    feature_count = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join([*POSITION_COLUMNS, *layer.columns, *layer.text_columns]) + "\n")
        for group in layer.groups:
            line = io.StringIO()
            csv.writer(line).writerow(escape_formula(group.text_attributes[name]) for name in layer.text_columns)
            for batch in group.batches:
                placeholders, columns = build_placeholders(
                    POSITION_COLUMNS | layer.columns, _add_centres(batch, group.projection), "", "%s"
                )
                template = (
                    ",".join([*placeholders.values(), _escape_percent(line.getvalue().removesuffix("\r\n"))]) + "\n"
                )
                file.write("".join(format_rows(template, columns)))
                feature_count += len(batch.corners)
    return feature_count


def build_placeholders(
    columns: Columns, batch: FeatureBatch, missing_text: str, time_placeholder: str, width: str = ""
) -> tuple[dict[str, str], list[list[Any]]]:
    """Return each column's format placeholder, and the value lists that fill them."""
    placeholders, values = {}, []
    for name, decimals in columns.items():
        if name not in batch.values:
            placeholders[name] = missing_text
        elif name == TIME_COLUMN:
            placeholders[name] = time_placeholder
            timestamps = np.rint(1000 * batch.values[name]).astype(np.int64).astype("datetime64[ms]")
            values.append(np.datetime_as_string(timestamps, timezone="UTC").tolist())
        else:
            placeholders[name] = f"%{width}.{decimals}f"
            values.append(batch.values[name].tolist())
    return placeholders, values


def format_rows(template: str, columns: list[list[Any]]) -> Iterator[str]:
    return map(template.__mod__, zip(*columns, strict=True))


def _add_centres(batch: FeatureBatch, projection: MapProjection | None) -> FeatureBatch:
    centres = (
        zip(POSITION_COLUMNS, projection.to_degrees(batch.corners.mean(axis=1)), strict=True) if projection else ()
    )
    return batch._replace(values=batch.values | dict(centres))


def _escape_percent(text: str) -> str:
    return text.replace("%", "%%")
