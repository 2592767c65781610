"""One recording as arrays that are compact enough for a full day's job."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.events import JobResumed, LiquidReading, Position, RunEnded
from sprayerd.core.geofence.map_projection import is_valid_fix
from sprayerd.ipc.service_messages import SectionOutage
from sprayerd.recording.messages import (
    TILES_PER_SIDE,
    BoomJobRecord,
    CoverageRecord,
    DetectorRecord,
    GapRecord,
    PoseRecord,
    StateRecord,
    TotalsRecord,
    WeedCoverRecord,
)
from sprayerd.recording.reader import RecordingReader

Rows = NDArray[np.float64]
MESSAGE_TYPES = {
    *(PoseRecord, Position, JobResumed, CoverageRecord, WeedCoverRecord, SectionOutage),
    *(StateRecord, GapRecord, RunEnded, TotalsRecord, DetectorRecord, BoomJobRecord, LiquidReading),
}
_FREQUENT_TYPES = {PoseRecord, Position, CoverageRecord, WeedCoverRecord, TotalsRecord}


class JobTimeSeries:
    def __init__(self, recording: RecordingReader, *, reads_weed_cover: bool = True) -> None:
        self.recording, self.job, self.run_start = recording, recording.job, recording.run_start
        self.end_s = recording.run_start.start_s
        self.states: list[StateRecord] = []
        self.totals: dict[str, float] = {}  # of the whole job, earlier runs included
        self.classes: dict[str, str] = {}
        self.boom_job_id = ""
        self.is_metered = False  # a flow meter measured the litres
        self.run_end: RunEnded | None = None
        self.section_outages: dict[str, dict[float, SectionOutage]] = defaultdict(dict)  # by name, then start
        self._gaps: list[GapRecord] = []
        self._poses, self._fixes, self._sprayed, self._clock_offsets_s = (array("d") for _ in range(4))
        self._unsprayed: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._last_row_index: dict[tuple[str, float, float], int] = {}
        self._weed_covers: dict[tuple[int, tuple[int, int]], tuple[array[float], array[int]]] = {}
        handlers: dict[type, Callable[[Any], None]] = {
            PoseRecord: self._add_pose,
            Position: self._add_fix,
            JobResumed: self._add_resumption,
            CoverageRecord: self._add_coverage,
            WeedCoverRecord: self._add_weed_cover,
            SectionOutage: self._add_section_outage,
            StateRecord: self.states.append,
            GapRecord: self._gaps.append,
            RunEnded: lambda message: setattr(self, "run_end", message),
            TotalsRecord: lambda message: setattr(self, "totals", message.totals),
            DetectorRecord: lambda message: setattr(self, "classes", message.classes),
            BoomJobRecord: lambda message: setattr(self, "boom_job_id", message.job_id),
            LiquidReading: lambda message: setattr(self, "is_metered", message.litres is not None),
        }
        recomputed_types = {PoseRecord, CoverageRecord, TotalsRecord, RunEnded} if recording.version == 1 else set()
        read_types = MESSAGE_TYPES - recomputed_types - (set() if reads_weed_cover else {WeedCoverRecord})
        recording.dispatch_messages({key: handlers[key] for key in read_types}, _FREQUENT_TYPES)
        if recomputed_types:
            from sprayerd.recording.migration import recompute_version_1  # imports the whole controller

            for message in recompute_version_1(recording, self.states):
                handlers[type(message)](message)
        self.has_gnss_time = bool(self._clock_offsets_s)
        system_offset_s = self.run_start.start_unix_s - self.run_start.start_s
        self.unix_offset_s = float(np.median(self._clock_offsets_s)) if self.has_gnss_time else system_offset_s

    @property
    def poses(self) -> Rows:
        """Time, ahead, right, heading and travel."""
        return _sort_by_time(_reshape_to_rows(self._poses, 5))

    @property
    def fixes(self) -> Rows:
        """Time, latitude, longitude and course, which may be NaN."""
        return _sort_by_time(_reshape_to_rows(self._fixes, 4))

    @property
    def sprayed(self) -> Rows:
        """The fields of SprayedArea."""
        return _reshape_to_rows(self._sprayed, 6)

    @property
    def unsprayed(self) -> dict[str, Rows]:
        """For each reason, the other fields of UnsprayedArea."""
        return {reason: _reshape_to_rows(values, 5) for reason, values in self._unsprayed.items()}

    @property
    def weed_covers(self) -> dict[tuple[int, tuple[int, int]], tuple[Rows, NDArray[np.int16]]]:
        """Map (camera index, image size) to the exposure times and one row of tile values per exposure."""
        return {
            key: (np.asarray(times_s), np.asarray(tiles).reshape(-1, TILES_PER_SIDE**2))
            for key, (times_s, tiles) in self._weed_covers.items()
        }

    @property
    def unrecorded_intervals_s(self) -> Rows:
        gaps_s = [(gap.from_s, gap.at_s) for gap in self._gaps if not gap.only_observations]
        intervals_s = np.array([*gaps_s, *self.recording.damaged_intervals_s], float).reshape(-1, 2)
        return np.asarray(np.clip(intervals_s, self.run_start.start_s, self.end_s))

    @property
    def warnings(self) -> list[str]:
        warnings, name = self.recording.warnings, self.recording.path.name
        for gap in self._gaps:
            if not gap.only_observations:
                warnings.append(
                    f"{name} did not record {gap.at_s - gap.from_s:.1f} s from {self.format_time(gap.from_s)}; "
                    "spray in that time is not on the map"
                )
        if self.recording.version == 1 and any(gap.only_observations for gap in self._gaps):
            warnings.append(f"{name} lacks some detections, so some ground that was clean counts as unseen")
        if self.run_end is None or self.run_end.has_crashed:
            cause = "crashed" if self.run_end else "was killed, lost power or is still running"
            warnings.append(f"{name} is unfinished: it ends at {self.format_time(self.end_s)}, as the daemon {cause}")
        if not self.job.is_live:
            warnings.append(f"{name} is of a replay: it shows what would have been sprayed")
        return warnings

    def get_class_names(self, role: str) -> list[str]:
        return [name for name, class_role in self.classes.items() if class_role == role]

    def format_time(self, at_s: float, time_format: str = "%H:%M:%S UTC") -> str:
        return time.strftime(time_format, time.gmtime(at_s + self.unix_offset_s))

    def _add_pose(self, pose: PoseRecord) -> None:
        self._poses.fromlist([pose.at_s, pose.ahead_m, pose.right_m, pose.heading_rad, pose.travel_m])
        self.end_s = max(self.end_s, pose.at_s)

    def _add_fix(self, fix: Position) -> None:
        if is_valid_fix(fix.latitude_deg, fix.longitude_deg):
            course_deg = np.nan if fix.course_deg is None else fix.course_deg
            self._fixes.fromlist([fix.measured_s, fix.latitude_deg, fix.longitude_deg, course_deg])
            if fix.unix_s is not None:
                self._clock_offsets_s.append(fix.unix_s - fix.measured_s)

    def _add_resumption(self, event: JobResumed) -> None:
        """The earlier run's last fix locates the ground that was driven during the restart."""
        if event.anchor:
            self._add_fix(event.anchor.to_position(event.stopped_s))

    def _add_coverage(self, coverage: CoverageRecord) -> None:
        self.end_s = max(self.end_s, coverage.at_s)
        self._sprayed.fromlist([value for spot in coverage.sprayed for value in spot])
        for area in coverage.unsprayed:
            rows, key = self._unsprayed[area.reason], area[:3]
            index = self._last_row_index.get(key)
            if index is not None and rows[index + 3] == area.start_s:  # merging bounds memory outside the boundary
                rows[index + 3] = area.end_s
                rows[index + 4] += area.area_m2
            else:
                self._last_row_index[key] = len(rows)
                rows.extend(area[1:])

    def _add_weed_cover(self, cover: WeedCoverRecord) -> None:
        key = cover.camera_index, cover.size_px
        times_s, tiles = self._weed_covers.get(key) or self._weed_covers.setdefault(key, (array("d"), array("h")))
        times_s.append(cover.exposure_s)
        tiles.fromlist(list(cover.weed_permille))

    def _add_section_outage(self, outage: SectionOutage) -> None:
        self.section_outages[outage.section][outage.start_s] = outage


def _reshape_to_rows(values: array[float], column_count: int) -> Rows:
    return np.asarray(values).reshape(-1, column_count)


def _sort_by_time(rows: Rows) -> Rows:
    return rows if (np.diff(rows[:, 0]) > 0).all() else rows[np.unique(rows[:, 0], return_index=True)[1]]
