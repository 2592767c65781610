"""Measures how much of the crop was wetted and how many weeds were left, among those that the model detected."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, RunEnded
from sprayerd.core.mapping.projection import Grid
from sprayerd.core.rig import Rig
from sprayerd.pipeline.observer import Observer

SAMPLE_STEP_M = 0.04  # less than the ground map's retention behind the nozzles
MAX_SAMPLE_M = 2.0  # a longer step is an odometry correction, whose ground is no longer in the map
# Ground is scored in batches, once it is this far behind the nozzles, when all of its liquid has been reported.
BATCH_M, REPORT_DELAY_M = 5.0, 5.0
MIN_WEED_AREA_M2 = 1e-4
MIN_HIT_FRACTION = 0.5  # of a weed's area
_WEED, _CROP = 1, 2


@dataclass
class SprayOutcome:
    weed_count: int = 0
    weeds_left_count: int = 0
    crop_m2: float = 0.0
    crop_wetted_m2: float = 0.0

    @property
    def weeds_left_pct(self) -> float | None:
        return 100 * self.weeds_left_count / self.weed_count if self.weed_count else None

    @property
    def crop_wetted_pct(self) -> float | None:
        return 100 * self.crop_wetted_m2 / self.crop_m2 if self.crop_m2 else None


class SprayOutcomeObserver(Observer):
    """Copies the ground map's classes as the boom crosses them, and overlays the liquid. Memory is bounded."""

    def __init__(self) -> None:
        self.outcome = SprayOutcome()
        self._grid: Grid | None = None
        self._first_row = self._next_row = 0
        self._sampled_at_m = math.inf
        self._classes: list[NDArray[np.uint8]] = []  # consecutive blocks of rows from `_first_row`
        self._wet_rows: list[tuple[int, int, int]] = []  # nozzle index, start row and stop row

    def on_step(self, event: Event, controller: Controller) -> None:
        rig, ground_map = controller.rig, controller.planner.ground_map
        cell_m, compute_lane_rows_m = ground_map.grid.cell_m, ground_map.tracks.compute_lane_rows_m
        if controller.coverage.update and (areas := controller.coverage.update.sprayed):
            times_s = {at_s for area in areas for at_s in (area.start_s, area.end_s)}
            rows_m = {at_s: compute_lane_rows_m(at_s).tolist() for at_s in times_s}
            for area in areas:
                ahead_m = rig.nozzles[area.nozzle].ahead_m
                start, stop = (
                    round((rows_m[at_s][area.nozzle] + ahead_m) / cell_m) for at_s in (area.start_s, area.end_s)
                )
                self._wet_rows.append((area.nozzle, start, stop))
        travel_m = controller.odometry.motion.predict_travel_m(event.at_s)
        if abs(travel_m - self._sampled_at_m) >= SAMPLE_STEP_M:
            self._sampled_at_m = travel_m
            # On a swaying boom, the map's columns match the nozzles only where liquid commanded now would land.
            landing_s = event.at_s + min(nozzle.on_lag_s for nozzle in rig.nozzles)
            ahead_m = min(nozzle.ahead_m for nozzle in rig.nozzles)
            row = math.floor((compute_lane_rows_m(landing_s).min() + ahead_m) / cell_m)
            if ground_map.grid != self._grid or (row - self._next_row) * cell_m > MAX_SAMPLE_M:
                self._score_rows(rig, self._next_row - self._first_row)
                self._grid, self._first_row, self._next_row = ground_map.grid, row, row
                self._classes = []
            elif row > self._next_row:
                self._sample_rows(controller, range(self._next_row, row))
        if isinstance(event, RunEnded):
            self._score_rows(rig, self._next_row - self._first_row)
        elif (self._next_row - self._first_row) * cell_m > BATCH_M + REPORT_DELAY_M:
            self._score_rows(rig, round(BATCH_M / cell_m))

    def _sample_rows(self, controller: Controller, rows: range) -> None:
        ground_map = controller.planner.ground_map
        is_weed, is_crop = ground_map.get_masks(rows)[1], ground_map.get_protect_mask(rows)
        classes = np.where(is_weed, np.uint8(_WEED), is_crop * np.uint8(_CROP))
        self._classes.append(classes * np.uint8(controller.is_expected_to_spray))
        self._next_row = rows.stop

    def _score_rows(self, rig: Rig, max_row_count: int) -> None:
        """Score and discard the oldest rows."""
        if not (self._grid and max_row_count):
            return
        grid, classes = self._grid, np.vstack(self._classes)
        # End at a row without a weed, so that none is counted twice.
        split_rows = np.flatnonzero(~(classes[max_row_count // 2 : max_row_count] == _WEED).any(axis=1))
        row_count = (
            max_row_count // 2 + split_rows[-1] + 1
            if len(split_rows) and max_row_count < len(classes)
            else max_row_count
        )
        classes, self._classes = classes[:row_count], [classes[row_count:]]
        centres_m = grid.left_m + (np.arange(grid.column_count) + 0.5) * grid.column_m
        bands = np.array([np.abs(centres_m - nozzle.right_m) <= nozzle.width_m / 2 + 1e-9 for nozzle in rig.nozzles])
        classes *= bands.any(axis=0)
        is_wet = np.zeros(classes.shape, bool)
        for nozzle_index, start, stop in self._wet_rows:
            is_wet[max(0, start - self._first_row) : max(0, stop - self._first_row), bands[nozzle_index]] = True
        self._first_row += int(row_count)
        self._wet_rows = [interval for interval in self._wet_rows if interval[2] > self._first_row]

        cell_m2, is_crop = grid.cell_m * grid.column_m, classes == _CROP
        self.outcome.crop_m2 += cell_m2 * int(is_crop.sum())
        self.outcome.crop_wetted_m2 += cell_m2 * int((is_crop & is_wet).sum())
        label_count, labels, stats, _ = cv2.connectedComponentsWithStats((classes == _WEED).view(np.uint8))
        areas, wet_areas = (
            stats[1:, cv2.CC_STAT_AREA],
            np.bincount(labels[is_wet].astype(int), minlength=label_count)[1:],
        )
        is_counted = areas * cell_m2 >= MIN_WEED_AREA_M2
        self.outcome.weed_count += int(is_counted.sum())
        self.outcome.weeds_left_count += int((is_counted & (wet_areas < MIN_HIT_FRACTION * areas)).sum())
