"""Writes one map file from recordings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sprayerd.errors import SprayerError
from sprayerd.export.as_applied import build_applied_layer, build_dose_layer
from sprayerd.export.density import build_density_layer
from sprayerd.export.formats.isoxml import write_isoxml
from sprayerd.export.formats.text import write_csv, write_geojson
from sprayerd.export.job_summary import list_warnings
from sprayerd.export.missed import build_missed_layer
from sprayerd.export.section_recording import read_sections
from sprayerd.recording.reader import RecordingReader

DEFAULT_CELL_M = 2.0
ISOXML_SUFFIX = "isoxml.zip"


def write_map(
    recordings: Sequence[RecordingReader],
    kind: str,
    cell_m: float,
    path: Path,
    final_path: Path,
    diary: Mapping[str, Any] | None = None,
) -> tuple[int, list[str]]:
    """Write to `path` in the format of the suffix of `final_path`. Return the feature count and the warnings."""
    if final_path.name.lower().endswith(ISOXML_SUFFIX):
        if kind != "applied":
            raise SprayerError(f"ISOXML holds only the applied map, and the map asked for is {kind}")
        return write_isoxml(recordings, path, diary)
    sections = read_sections(recordings, reads_weed_cover=kind == "density")
    if kind == "density":
        layer = build_density_layer(sections, cell_m)
    else:
        layer = {"applied": build_applied_layer, "missed": build_missed_layer, "dose": build_dose_layer}[kind](sections)
    if final_path.suffix.lower() == ".zip":
        from sprayerd.export.formats.shapefile import write_shapefile

        feature_count = write_shapefile(layer, path, final_path.stem.removesuffix(".shp"))
    else:
        feature_count = (write_csv if final_path.suffix.lower() == ".csv" else write_geojson)(layer, path)
    return feature_count, list_warnings(sections)
