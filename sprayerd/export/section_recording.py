"""One recording with its trajectory. A job has one for each boom section and each restart."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.geofence.map_projection import MapProjection
from sprayerd.core.odometry.track import Points
from sprayerd.export.job_time_series import JobTimeSeries
from sprayerd.export.layer import FEATURES_PER_BATCH, TIME_COLUMN, FeatureBatch
from sprayerd.export.trajectory import FloatArray, Trajectory
from sprayerd.recording.messages import StateRecord
from sprayerd.recording.reader import RecordingReader

# Spray at a standstill is drawn with this length, about that of the spray pattern's footprint.
STANDSTILL_LENGTH_M = 0.1
STANDSTILL_MPS = 0.05
MAX_UNSPLIT_LENGTH_M = 1.0
MAX_FIX_DISTANCE_M = 20.0


class Strips(NamedTuple):
    band_indices: NDArray[np.intp]  # row index into `bands`
    start_s: FloatArray
    end_s: FloatArray


class StripSegments(NamedTuple):
    """Straight segments of strips."""

    strip_indices: NDArray[np.intp]
    strips: Strips
    batch: FeatureBatch


def build_segments(
    strips: Strips, bands: Points, trajectory: Trajectory, unix_offset_s: float
) -> Iterator[StripSegments]:
    """Split `strips` into segments, in time order. A row of `bands` is a left and right end in the machine frame."""
    start, end = (
        np.interp(at_s, trajectory.times_s, trajectory.cumulative_segments) for at_s in (strips.start_s, strips.end_s)
    )
    is_long = trajectory.measure_length_m(strips.start_s, strips.end_s) > MAX_UNSPLIT_LENGTH_M
    order = np.argsort(strips.start_s, kind="stable")
    segment_counts = np.where(is_long, np.maximum(1, np.ceil(end - start)), 1).astype(np.intp)[order]
    ends = np.cumsum(segment_counts)
    for start_index in range(0, int(segment_counts.sum()), FEATURES_PER_BATCH):
        segment_indices = np.arange(start_index, min(start_index + FEATURES_PER_BATCH, int(ends[-1])))
        sorted_indices = np.searchsorted(ends, segment_indices, "right")
        strip_indices, segment_count = order[sorted_indices], segment_counts[sorted_indices]
        index_in_strip = segment_indices - ends[sorted_indices] + segment_count
        step = (end[strip_indices] - start[strip_indices]) / segment_count
        from_s, to_s = (
            np.interp(start[strip_indices] + index * step, trajectory.cumulative_segments, trajectory.times_s)
            for index in (index_in_strip, index_in_strip + 1)
        )
        from_s = np.where(index_in_strip == 0, strips.start_s[strip_indices], from_s)
        to_s = np.where(index_in_strip == segment_count - 1, strips.end_s[strip_indices], to_s)
        segments = Strips(strips.band_indices[strip_indices], from_s, to_s)
        batch = _build_batch(segments, bands[segments.band_indices], trajectory, unix_offset_s)
        yield StripSegments(strip_indices, segments, batch)


def _build_batch(segments: Strips, bands: Points, trajectory: Trajectory, unix_offset_s: float) -> FeatureBatch:
    start_edge, end_edge = trajectory.to_map(segments.start_s, bands), trajectory.to_map(segments.end_s, bands)
    lateral = start_edge[:, 1] - start_edge[:, 0]
    forward = -1j * lateral / np.abs(lateral)
    length_m = ((end_edge - start_edge).mean(axis=1) * forward.conj()).real
    speed_mps = np.abs(length_m) / np.maximum(segments.end_s - segments.start_s, 1e-9)
    is_standstill = (speed_mps < STANDSTILL_MPS) & (np.abs(length_m) < STANDSTILL_LENGTH_M)
    half_length_m = STANDSTILL_LENGTH_M / 2 * forward[is_standstill, None]
    end_edge[is_standstill] = start_edge[is_standstill] + half_length_m
    start_edge[is_standstill] -= half_length_m
    length_m[is_standstill] = STANDSTILL_LENGTH_M
    corners = np.hstack([end_edge, start_edge[:, ::-1]])
    corners[length_m < 0] = corners[length_m < 0, ::-1]
    midpoint_s = (segments.start_s + segments.end_s) / 2
    values = {
        TIME_COLUMN: segments.start_s + unix_offset_s,
        "along_m": trajectory.get_travel_m(midpoint_s) + bands[:, 0].real,
        "right_m": bands.imag.mean(axis=1),
        "length_m": np.abs(length_m),
        "area_m2": np.abs(length_m * lateral),
        "speed_kmh": 3.6 * speed_mps,
    }
    return FeatureBatch(
        corners, values | ({"from_fix_m": trajectory.get_fix_distance_m(midpoint_s)} if trajectory.projection else {})
    )


class SectionRecording:
    def __init__(self, time_series: JobTimeSeries, projection: MapProjection | None) -> None:
        self.time_series = time_series
        self.trajectory = Trajectory(self.time_series, projection)
        self.nozzles = nozzles = time_series.job.rig.nozzles
        sides = np.array([-0.5j, 0.5j])
        bands = np.array([complex(nozzle.ahead_m, nozzle.right_m) + sides * nozzle.width_m for nozzle in nozzles])
        self.boom_band_index = len(nozzles)  # the last row of `_bands`
        self._bands = np.vstack([bands, bands.real.mean() + 1j * np.array([bands.imag.min(), bands.imag.max()])])

    @property
    def text_attributes(self) -> dict[str, str]:
        job = self.time_series.job
        return {"field": job.name, "section": job.section}

    @property
    def warnings(self) -> list[str]:
        time_series = self.time_series
        warnings, name, sprayed = time_series.warnings, time_series.recording.path.name, time_series.sprayed
        if self.trajectory.projection is None:
            warnings.append(
                f"{name} has no GNSS track, so its ground is given only in metres along and across the pass"
            )
        elif distant_m2 := sprayed[self.trajectory.get_fix_distance_m(sprayed[:, 1]) > MAX_FIX_DISTANCE_M, 4].sum():
            warnings.append(
                f"{distant_m2:.2f} m² sprayed in {name} is over {MAX_FIX_DISTANCE_M:g} m from a fix, "
                "and placed by the odometer"
            )
        return warnings

    def build_segments(self, strips: Strips, bands: Points | None = None) -> Iterator[StripSegments]:
        """`bands` replaces the nozzles' bands."""
        return build_segments(
            strips, self._bands if bands is None else bands, self.trajectory, self.time_series.unix_offset_s
        )

    def find_state_intervals(self, predicate: Callable[[StateRecord], bool]) -> FloatArray:
        """Return one (start_s, end_s) row for each interval in which `predicate` is true of the state."""
        changes = [(value, next(states).at_s) for value, states in groupby(self.time_series.states, predicate)]
        ends_s = [*(at_s for _, at_s in changes), self.time_series.end_s][1:]
        intervals_s = [
            (at_s, end_s) for (value, at_s), end_s in zip(changes, ends_s, strict=True) if value and end_s > at_s
        ]
        return np.array(intervals_s).reshape(-1, 2)

    def build_boom_strips(self, intervals_s: FloatArray) -> Strips:
        return Strips(np.full(len(intervals_s), self.boom_band_index), intervals_s[:, 0], intervals_s[:, 1])


def find_projection(sections: Sequence[SectionRecording]) -> MapProjection | None:
    return next((section.trajectory.projection for section in sections if section.trajectory.projection), None)


def read_sections(recordings: Sequence[RecordingReader], *, reads_weed_cover: bool = False) -> list[SectionRecording]:
    """Read all recordings with one shared map projection. Only the density map needs `reads_weed_cover`."""
    sections: list[SectionRecording] = []
    for recording in recordings:
        time_series = JobTimeSeries(recording, reads_weed_cover=reads_weed_cover)
        sections.append(SectionRecording(time_series, find_projection(sections)))
    return sections
