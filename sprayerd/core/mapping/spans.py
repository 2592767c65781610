"""Converts ground cells to the spans that each nozzle should wet."""

import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.mapping.camera_tracks import CameraTracks
from sprayerd.core.mapping.footprint import MAX_UNOBSERVED_FRACTION
from sprayerd.core.mapping.ground_map import CellMasks
from sprayerd.core.mapping.margins import Margins
from sprayerd.core.mapping.projection import Grid
from sprayerd.core.rig import SprayRules
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Span, Spans

# Balanced protection skips a row of the band whose ratio of crop cells to weed cells exceeds this.
MAX_CROP_TO_WEED_RATIO = 2
SPEED_TOLERANCE_FACTOR = 1.1  # the speed may rise by this factor before the spans are rebuilt

# A lane's mask is one byte per row: at this size, bytes are faster to search than an array.
RUN_PATTERN = re.compile(b"\x01\x01*")
# Counts the set cells of a mask per lane and row, within the lane's band widened by a margin.
BandCounter = Callable[[NDArray[np.uint8], float], NDArray[np.int32]]


class SpanBuilder:
    def __init__(self, nozzles: Sequence[Nozzle], rules: SprayRules, grid: Grid) -> None:
        self._nozzles, self._rules, self._grid = nozzles, rules, grid
        self._sides_m = np.array(
            [[nozzle.right_m - nozzle.width_m / 2, nozzle.right_m + nozzle.width_m / 2] for nozzle in nozzles]
        ).T
        self._min_times_s = [(nozzle.min_flow_s, nozzle.min_dry_s) for nozzle in nozzles]
        self._get_band_columns = lru_cache(maxsize=4)(self._find_band_columns)

    def find_affected_lanes(self, columns: range, margins: Margins) -> range:
        """Return the lanes whose spans depend on `columns`."""
        left, right = self._get_band_columns(self._get_max_margin_m(margins))
        affected = np.flatnonzero((left < columns.stop) & (right > columns.start))
        return range(affected[0], affected[-1] + 1) if len(affected) else range(0)

    def get_lane_columns(self, lanes: range, margins: Margins) -> range:
        left, right = self._get_band_columns(self._get_max_margin_m(margins))[:, lanes.start : lanes.stop].tolist()
        return range(min(left), max(right))

    def build_spans(
        self, masks: CellMasks | None, lanes: range, tracks: CameraTracks, speed_mps: float, margins: Margins
    ) -> Spans:
        """Return the spans of `lanes`. `speed_mps` is the axle's; it converts the minimum pulse and gap to lengths."""
        spans: list[tuple[Span, ...]] = [()] * len(lanes)
        if masks is None:
            return tuple(spans)

        def count_in_bands(mask: NDArray[np.uint8], margin_m: float | tuple[float, ...]) -> NDArray[np.int32]:
            sides = self._get_band_columns(margin_m)[:, lanes.start : lanes.stop] - masks.column
            left, right = np.asarray(cv2.integral(cv2.transpose(mask)), np.int32).take(sides, axis=0)
            bands = right - left
            return np.asarray(bands[:, 1:] - bands[:, :-1])

        weed_counts = count_in_bands(masks.target, margins.per_nozzle_across_m or margins.across_m)
        cell_m = self._grid.cell_m
        protected, is_strict = self._find_protected_rows(masks, lanes, count_in_bands, weed_counts, margins)
        spray_rows = weed_counts > 0 if protected is None else (weed_counts > 0) & ~protected
        for lane_offset in np.flatnonzero(spray_rows.any(axis=1)).tolist():
            index = lanes[lane_offset]
            nozzle = self._nozzles[index]
            scale, offset_m = tracks.get_lane_track(index).get_travel_transform(nozzle.right_m)
            if scale <= 0:  # the inner tip is moving backwards
                continue
            row_m, rows_per_s = scale * cell_m, speed_mps / cell_m
            min_pulse_s, min_gap_s = self._min_times_s[index]
            along_m = margins.per_nozzle_along_m[index] if margins.per_nozzle_along_m else margins.along_m
            weeds = spray_rows[lane_offset].tobytes()
            crop = b"" if protected is None else protected[lane_offset].tobytes()
            # A slow link may open early and close late, so the span needs that clearance from protected ground.
            clearance = nozzle.edge_error_s * rows_per_s * SPEED_TOLERANCE_FACTOR if is_strict else 0.0
            row_spans = _shape_spans(
                weeds, crop, along_m / row_m, min_pulse_s * rows_per_s, min_gap_s * rows_per_s, is_strict, clearance
            )
            origin_m = masks.row * row_m + offset_m - nozzle.ahead_m
            spans[lane_offset] = tuple([(origin_m + start * row_m, origin_m + end * row_m) for start, end in row_spans])
        return tuple(spans)

    def _find_band_columns(self, margin_m: float | tuple[float, ...]) -> NDArray[np.intp]:
        sides = (self._sides_m + np.array([[-1], [1]]) * margin_m - self._grid.left_m) / self._grid.column_m
        return np.asarray(np.clip(np.rint(sides), 0, self._grid.column_count), np.intp)

    def _compute_crop_margin_m(self, weed_margin_m: float, nominal_m: float) -> float:
        """The crop's position has the same uncertainty as the weeds'."""
        return self._rules.crop_margin_m + (weed_margin_m - nominal_m)

    def _get_max_margin_m(self, margins: Margins) -> float:
        if self._rules.crop_protection != "strict":
            return margins.across_m
        return max(margins.across_m, self._compute_crop_margin_m(margins.across_m, self._rules.margin_across_m))

    def _find_protected_rows(
        self,
        masks: CellMasks,
        lanes: range,
        count_in_bands: BandCounter,
        weed_counts: NDArray[np.int32],
        margins: Margins,
    ) -> tuple[NDArray[np.bool_] | None, bool]:
        """Return the rows of each band that must not be sprayed, and whether that overrides every weed."""
        rules = self._rules
        keep_out = None if masks.keep_out is None else count_in_bands(masks.keep_out, 0) > 0
        if masks.protect is None or rules.crop_protection == "off":
            return keep_out, keep_out is not None
        if rules.crop_protection == "strict":
            along_m = self._compute_crop_margin_m(margins.along_m, rules.margin_along_m)
            across_m = self._compute_crop_margin_m(margins.across_m, rules.margin_across_m)
            margin_row_count = math.ceil(along_m / self._grid.cell_m)
            crop = count_in_bands(masks.protect, across_m) > 0
            protected = cv2.dilate(crop.view(np.uint8), np.ones((1, 2 * margin_row_count + 1), np.uint8)) > 0
            if masks.unobserved is not None:
                left, right = self._get_band_columns(0)[:, lanes.start : lanes.stop]
                protected |= count_in_bands(masks.unobserved, 0) > MAX_UNOBSERVED_FRACTION * (right - left)[:, None]
        else:
            protected = (
                count_in_bands((masks.protect > masks.target).view(np.uint8), 0) > MAX_CROP_TO_WEED_RATIO * weed_counts
            )
        return (protected, rules.crop_protection == "strict") if keep_out is None else (protected | keep_out, True)


def _shape_spans(
    weeds: bytes, crop: bytes, margin: float, min_pulse: float, min_gap: float, is_strict: bool, clearance: float
) -> list[Span]:
    """Add margins clipped at the crop, widen short pulses and merge across short gaps. All lengths are in rows."""
    spans: list[Span] = []
    for run in RUN_PATTERN.finditer(weeds):
        run_start, run_stop = run.span()
        previous_crop_row, next_crop_row = crop.rfind(1, 0, run_start), crop.find(1, run_stop)
        crop_end = previous_crop_row + 1 if previous_crop_row >= 0 else -math.inf
        lower_bound, upper_bound = crop_end + clearance, next_crop_row - clearance if next_crop_row >= 0 else math.inf
        if is_strict and spans and crop_end >= spans[-1][1]:
            lower_bound = max(lower_bound, spans[-1][1] + min_gap)
        start, end = max(run_start - margin, lower_bound), min(run_stop + margin, upper_bound)
        if is_strict and (end <= start or upper_bound - lower_bound < min_pulse):
            continue
        if end - start < min_pulse:
            start = (start + end - min_pulse) / 2
            if upper_bound - lower_bound >= min_pulse:
                start = min(max(start, lower_bound), upper_bound - min_pulse)
            end = min(start + min_pulse, upper_bound) if is_strict else start + min_pulse
        while spans and start - spans[-1][1] < min_gap and not (is_strict and crop_end >= spans[-1][1]):
            previous_start, previous_end = spans.pop()
            start, end = min(start, previous_start), max(end, previous_end)
        spans.append((start, end))
    return spans
