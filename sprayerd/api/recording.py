"""`open_recording` and `export_map`."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, cast, get_args

from sprayerd.api import StrPath
from sprayerd.core.coverage.totals import CoverageTotals
from sprayerd.core.events import Event, Tick, ValveEdgesFired
from sprayerd.errors import SprayerError
from sprayerd.export.job_summary import list_warnings, sum_totals
from sprayerd.export.maps import write_map
from sprayerd.export.output_files import check_output, is_map
from sprayerd.export.section_recording import SectionRecording, read_sections
from sprayerd.files import write_atomically
from sprayerd.pipeline.pulses import Pulse, pair_edges
from sprayerd.recording.discovery import open_recordings
from sprayerd.recording.reader import RecordingReader, read_ordered_events

MapKind = Literal["applied", "density", "dose", "missed"]
MAP_SUFFIXES = ".geojson", ".json", ".csv", ".zip"
MIN_CELL_M, MAX_CELL_M = 0.5, 1000
RECORDED_EVENT_TYPES = tuple(event_type for event_type in get_args(Event) if event_type is not Tick)


class RecordedRun:
    """One run of one section's daemon."""

    def __init__(self, reader: RecordingReader) -> None:
        self.reader, self.path = reader, reader.path
        self.section, self.model, self.config = reader.job.section, reader.job.model, reader.job.config
        self.started_at = datetime.fromtimestamp(reader.run_start.start_unix_s, UTC)
        self.start_s = reader.run_start.start_s  # `started_at` on the clock of the events

    def read_events[EventT: Event](self, *event_types: type[EventT]) -> Iterator[EventT]:
        """Yield the events of `event_types`, or of all types, in the order that the controller received them."""
        if unknown_types := set(event_types) - set(RECORDED_EVENT_TYPES):
            raise SprayerError(f"event_types must be classes of sprayerd.events other than Tick, got {unknown_types}")
        return cast("Iterator[EventT]", read_ordered_events(self.reader, event_types or RECORDED_EVENT_TYPES))

    def read_pulses(self) -> list[Pulse]:
        """Return the completed pulses in closing order, timed from the start of the run."""
        return pair_edges(
            (edge for event in self.read_events(ValveEdgesFired) for edge in event.edges), {}, self.start_s
        )


class RecordedJob:
    """The recordings of a job. `totals` and `warnings` read the files in full, once."""

    def __init__(self, readers: list[RecordingReader], notes: list[str]) -> None:
        self.readers, self.notes = readers, notes  # `notes` list the unselected files of a directory
        self.name, self.runs = readers[0].job.name, [RecordedRun(reader) for reader in readers]

    @property
    def totals(self) -> CoverageTotals:
        return sum_totals(self._sections)

    @property
    def warnings(self) -> list[str]:
        return list_warnings(self._sections)

    @cached_property
    def _sections(self) -> list[SectionRecording]:
        return read_sections(self.readers)


@dataclass(frozen=True)
class MapExport:
    path: Path
    feature_count: int
    warnings: list[str]


def open_recording(*paths: StrPath) -> RecordedJob:
    """Open .mcap files as one job. A directory selects its newest job, and the default is the jobs directory."""
    notes: list[str] = []
    return RecordedJob(open_recordings([Path(path) for path in paths], notes.append), notes)


def export_map(
    recording: RecordedJob | StrPath, output_path: StrPath, *, kind: MapKind = "applied", cell_m: float = 2.0
) -> MapExport:
    """Write a WGS84 map in the format that the suffix of `output_path` selects. `cell_m` applies to "density"."""
    path = Path(output_path)
    if path.suffix.lower() not in MAP_SUFFIXES:
        raise SprayerError(f"map {path}: end it in .geojson, .csv, or .zip for a shapefile")
    if kind not in get_args(MapKind):
        raise SprayerError(f"kind must be one of {', '.join(get_args(MapKind))}, got {kind!r}")
    if not MIN_CELL_M <= cell_m <= MAX_CELL_M:
        raise SprayerError(f"cell_m must be a number from {MIN_CELL_M} to {MAX_CELL_M}, got {cell_m}")
    job = recording if isinstance(recording, RecordedJob) else open_recording(recording)
    check_output("map", path, is_map)
    with write_atomically(path) as temporary_path:
        feature_count, warnings = write_map(job.readers, kind, cell_m, temporary_path, path)
    return MapExport(path, feature_count, [*job.notes, *warnings])
