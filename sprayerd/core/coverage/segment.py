"""A short length of ground under the whole boom, and its classification."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.coverage.strips import BoomStrips
from sprayerd.core.coverage.totals import Reason
from sprayerd.core.coverage.updates import SprayedArea, UnsprayedArea
from sprayerd.core.coverage.wet_intervals import WetInterval
from sprayerd.core.mapping.footprint import Footprint
from sprayerd.core.mapping.ground_map import GroundMap
from sprayerd.core.odometry.track import Pose
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Spans

MAX_ROWS = 512  # after a long stall, a segment is sampled more coarsely than the ground map
BLIND_DISTANCE_M = 0.01  # shorter unobserved distances are rounding error
TRACKED_LEAD_IN_M = 0.15  # a tracked camera's first footprint may begin this far beyond its nominal one
MAX_SWING_M = 1.0  # bounds the rows sampled for a nozzle at the centre of a turn
ALL_GROUND = ((-math.inf, math.inf),)

# A cell's code is its reason's priority times this, plus an index that distinguishes simultaneous faults.
_CODES_PER_REASON = 15
_REASONS = list(Reason)
_CODES: dict[str, int] = {reason: _CODES_PER_REASON * priority for priority, reason in enumerate(_REASONS)}
_NOT_REPORTED = 255


class Classification(NamedTuple):
    clean_m2: float
    unsprayed: list[UnsprayedArea]
    sprayed: list[SprayedArea]


@dataclass
class Segment:
    """The boom crosses it from `start_s` to `end_s`. Its rows divide both the time and the distance equally."""

    start_s: float
    end_s: float
    areas_m2: NDArray[np.float64]  # for each strip
    codes: NDArray[np.uint8]  # rows by strips, before spray is overlaid
    fault_codes: list[str]
    is_blind: bool = False  # a nozzle needed its camera, and some of its centre line is unobserved


class SegmentClassifier:
    def __init__(self, nozzles: Sequence[Nozzle]) -> None:
        self.strips = BoomStrips(nozzles)
        # By fault and camera, the lanes that keep spraying but may miss weeds. Their ground is never clean.
        self.unverified_lanes: dict[tuple[str, int], list[int]] = {}
        self._nozzles = nozzles
        self._ahead_m = np.array([nozzle.ahead_m for nozzle in nozzles])
        self._centre_strips = (self.strips.start_indices + self.strips.stop_indices) // 2
        self._has_camera = np.ones(len(nozzles), bool)
        # For each nozzle, the travel up to which ground lay behind the camera's view when the daemon started.
        self._lead_in_m = np.full(len(nozzles), np.inf)

    def set_footprints(self, footprints: Sequence[Footprint]) -> None:
        self._has_camera[:] = False
        for footprint in footprints:
            self._has_camera[footprint.lanes] = True
            np.minimum.at(self._lead_in_m, footprint.lanes, footprint.far_m)

    def end_lead_in(self, footprint: Footprint, exposure_travel_m: float) -> None:
        np.minimum.at(self._lead_in_m, footprint.lanes, exposure_travel_m + footprint.near_m + BLIND_DISTANCE_M)

    def build_uniform_segment(
        self, start_s: float, end_s: float, areas_m2: NDArray[np.float64], reasons: Sequence[str]
    ) -> Segment:
        """Build a segment with one reason for each nozzle."""
        codes, fault_codes = _encode_reasons(reasons)
        return Segment(start_s, end_s, areas_m2, self.strips.compute_strip_maxima(codes[None]), fault_codes)

    def build_observed_segment(
        self,
        times_s: tuple[float, float],
        poses: tuple[Pose, Pose],
        reasons: Sequence[str],
        spans: Spans,
        ground_map: GroundMap,
    ) -> Segment:
        """Build a segment from the ground map. A nozzle that may spray has the reason UNSEEN, until cells refine it."""
        start, end = poses
        distance_m, yaw_rad = end.travel_m - start.travel_m, end.heading_rad - start.heading_rad
        segment = self.build_uniform_segment(*times_s, self.strips.compute_areas_m2(distance_m, yaw_rad), reasons)
        if Reason.UNSEEN not in reasons:
            return segment
        row_count = min(MAX_ROWS, math.ceil(distance_m / ground_map.grid.cell_m))
        fractions = (np.arange(row_count) + 0.5) / row_count
        travel_m = start.travel_m + fractions * distance_m
        tracks, lane_rows_m = ground_map.tracks, travel_m[:, None]
        if tracks.has_tracked_poses:  # a swinging boom crosses the ground earlier or later than a rigid one
            start_offsets_m, end_offsets_m = map(tracks.compute_lane_offsets_m, times_s)
            offsets_m = start_offsets_m + fractions[:, None] * (end_offsets_m - start_offsets_m)
            lane_rows_m = lane_rows_m + offsets_m.clip(-MAX_SWING_M, MAX_SWING_M)
        observed_strips, has_target = self._sample_map(ground_map, lane_rows_m)

        lane_codes = _encode_reasons(reasons)[0]
        may_spray = lane_codes == _CODES[Reason.UNSEEN]
        is_broadcast = np.array([lane_spans == ALL_GROUND for lane_spans in spans])
        lane_codes[may_spray & ~self._has_camera] = _CODES[Reason.NO_CAMERA]
        lane_codes[may_spray & is_broadcast] = _CODES[Reason.LATE]
        needs_camera = lane_codes == _CODES[Reason.UNSEEN]
        lead_in_m = self._lead_in_m + TRACKED_LEAD_IN_M * ground_map.tracks.has_tracked_poses
        is_lead_in = needs_camera & (travel_m[:, None] < lead_in_m)
        codes = np.where(is_lead_in, np.uint8(_CODES[Reason.LEAD_IN]), lane_codes)
        for index in np.flatnonzero(has_target.any(axis=0) & may_spray).tolist():
            scale, offset_m = tracks.get_lane_track(index).get_travel_transform(self._nozzles[index].right_m)
            nozzle_travel_m = scale * lane_rows_m[:, min(index, lane_rows_m.shape[1] - 1)] + offset_m
            is_planned = np.searchsorted(np.ravel(spans[index]), nozzle_travel_m) % 2 == 1
            weed_codes = np.where(is_planned, _CODES[Reason.LATE], _CODES[Reason.WITHHELD])
            np.copyto(codes[:, index], weed_codes, "unsafe", has_target[:, index])
        segment.codes = self.strips.compute_strip_maxima(codes)
        is_clean_candidate = (segment.codes >= _CODES[Reason.NO_CAMERA]) & (segment.codes < _CODES[Reason.CLEAN])
        np.copyto(segment.codes, _CODES[Reason.CLEAN], where=is_clean_candidate & observed_strips)
        self._mark_unverified_strips(segment)
        unobserved_row_count = (
            (needs_camera & ~is_lead_in & ~observed_strips.take(self._centre_strips, axis=1)).sum(axis=0).max()
        )
        segment.is_blind = bool(unobserved_row_count > min(row_count - 1, BLIND_DISTANCE_M / ground_map.grid.cell_m))
        return segment

    def _mark_unverified_strips(self, segment: Segment) -> None:
        for (fault, _), lanes in self.unverified_lanes.items():
            if lanes:
                is_in_lanes = self.strips.compute_strip_maxima(np.isin(range(len(self._nozzles)), lanes).view(np.uint8))
                if fault not in segment.fault_codes:
                    segment.fault_codes.append(fault)
                is_unverified = (segment.codes == _CODES[Reason.CLEAN]) & (is_in_lanes > 0)
                segment.codes[is_unverified] = _CODES[Reason.FAULT] + 1 + segment.fault_codes.index(fault)

    def mark_repeated_rows(self, segment: Segment, start_fraction: float, end_fraction: float) -> None:
        """The boom had covered this part of the segment before it reversed."""
        if end_fraction - start_fraction < 1 and len(segment.codes) == 1:
            segment.codes = segment.codes.repeat(MAX_ROWS // 16, axis=0)
        row_count = len(segment.codes)
        segment.codes[round(start_fraction * row_count) : round(end_fraction * row_count)] = _CODES[Reason.REPEATED]
        segment.is_blind = False

    def classify_segment(self, segment: Segment, wet_intervals: Sequence[WetInterval]) -> Classification:
        """Overlay the liquid that landed. Rows are split at the ends of `wet_intervals`, so their area is exact."""
        duration_s = segment.end_s - segment.start_s
        times_s = np.linspace(segment.start_s, segment.end_s, len(segment.codes) + 1)
        codes, sprayed = segment.codes, []
        if wet_intervals:
            ends_s = np.clip([interval[1:3] for interval in wet_intervals], segment.start_s, segment.end_s)
            row_times_s, times_s = times_s, np.union1d(times_s, ends_s)
            codes = codes.take(np.searchsorted(row_times_s, times_s[:-1], "right") - 1, axis=0)
            row_ranges = np.searchsorted(times_s, ends_s).tolist()
            is_wet = np.zeros((len(codes), len(self._nozzles)), bool)
            for interval, (start_row, stop_row) in zip(wet_intervals, row_ranges, strict=True):
                is_wet[start_row:stop_row, interval.nozzle] = True
            np.maximum(codes, self.strips.compute_strip_maxima(is_wet * np.uint8(_CODES[Reason.SPRAYED])), out=codes)
            wet_m2 = self.strips.split_wet_areas_m2(is_wet, segment.areas_m2) * (np.diff(times_s) / duration_s)[:, None]
            sprayed = [
                SprayedArea(*interval[:4], float(wet_m2[start_row:stop_row, interval.nozzle].sum()), interval.kind)
                for interval, (start_row, stop_row) in zip(wet_intervals, row_ranges, strict=True)
            ]
        unsprayed = self._find_unsprayed_areas(segment, codes, times_s)
        other_m2 = sum(area.area_m2 for area in unsprayed) + sum(area.area_m2 for area in sprayed)
        has_clean = (codes == _CODES[Reason.CLEAN]).any()
        clean_m2 = max(0.0, float(segment.areas_m2.sum()) - other_m2) if has_clean else 0.0
        return Classification(clean_m2, unsprayed, sprayed)

    def _sample_map(
        self, ground_map: GroundMap, lane_rows_m: NDArray[np.float64]
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return masks of the observed strips and of the bands with a target, at each row of `lane_rows_m`."""
        grid, strips = ground_map.grid, self.strips
        rows = np.floor((lane_rows_m + self._ahead_m) / grid.cell_m).astype(np.intp)
        first_row = int(rows.min())
        is_observed, is_target = ground_map.get_masks(range(first_row, int(rows.max()) + 1))
        rows -= first_row
        columns = ((strips.centres_m - grid.left_m) / grid.column_m).astype(np.intp)
        observed_strips = is_observed.take(rows.take(strips.nozzle_indices[0], axis=1) * grid.column_count + columns)
        if not is_target.any():
            return observed_strips, np.zeros(rows.shape, bool)
        left, right = np.rint((strips.bands_m.T - grid.left_m) / grid.column_m).astype(np.intp)
        target_counts = is_target.cumsum(axis=1, dtype=np.int16)
        return observed_strips, target_counts[rows, right - 1] > target_counts[rows, left - 1]

    def _find_unsprayed_areas(
        self, segment: Segment, codes: NDArray[np.uint8], times_s: NDArray[np.float64]
    ) -> list[UnsprayedArea]:
        """Run-length encode the missed and held-off cells: equal rows first, then equal strips."""
        is_served = (codes == _CODES[Reason.CLEAN]) | (codes == _CODES[Reason.SPRAYED]) | (segment.areas_m2 == 0)
        if is_served.all():
            return []
        codes = np.where(is_served, np.uint8(_NOT_REPORTED), codes)
        row_starts = np.flatnonzero(np.concatenate([[True], (codes[1:] != codes[:-1]).any(axis=1), [True]]))
        padded = np.full((len(row_starts) - 1, codes.shape[1] + 2), _NOT_REPORTED, np.uint8)
        padded[:, 1:-1] = codes[row_starts[:-1]]
        groups, edges = np.nonzero(padded[:, 1:] != padded[:, :-1])
        run_codes = padded[groups, edges + 1]
        runs = np.flatnonzero(run_codes != _NOT_REPORTED)
        left, right = edges[runs], edges[runs + 1]
        start_s, end_s = times_s[row_starts[groups[runs]]], times_s[row_starts[groups[runs] + 1]]
        cumulative_m2 = np.concatenate([[0], segment.areas_m2.cumsum()])
        areas_m2 = (cumulative_m2[right] - cumulative_m2[left]) * (end_s - start_s) / (segment.end_s - segment.start_s)
        reasons = [_decode_reason(code, segment.fault_codes) for code in run_codes[runs].tolist()]
        columns = self.strips.edges_m[left], self.strips.edges_m[right], start_s, end_s, areas_m2
        return list(map(UnsprayedArea, reasons, *(column.tolist() for column in columns), strict=True))


def _encode_reasons(reasons: Sequence[str]) -> tuple[NDArray[np.uint8], list[str]]:
    fault_codes = sorted(set(reasons) - _CODES.keys())
    codes = _CODES | {code: _CODES[Reason.FAULT] + index for index, code in enumerate(fault_codes, 1)}
    return np.array([codes[reason] for reason in reasons], np.uint8), fault_codes


def _decode_reason(code: int, fault_codes: Sequence[str]) -> str:
    priority, index = divmod(code, _CODES_PER_REASON)
    return fault_codes[index - 1] if index else _REASONS[priority].value
