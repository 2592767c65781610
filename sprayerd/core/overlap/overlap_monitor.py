"""Blocks the nozzles whose band is certainly over ground that the job has already sprayed or seen to be clean."""

import math
from collections import deque

import numpy as np

from sprayerd.core.coverage.updates import CoverageUpdate
from sprayerd.core.events import Event, GroundCovered, Position, Tick
from sprayerd.core.geofence.zones import MAX_ANTENNA_AHEAD_M, MAX_ANTENNA_BEHIND_M
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.overlap.boom_locator import BoomLocator
from sprayerd.core.overlap.swath import (
    MARGINS_M,
    SPRAYED_FLAG,
    Cells,
    Pixels,
    Swath,
    measure_quad_px,
    sample_quad,
    to_dosed_cells,
)
from sprayerd.core.overlap.swath_builder import SwathBuilder
from sprayerd.core.overlap.tile_raster import TileRaster
from sprayerd.core.rig import Rig
from sprayerd.core.scheduling.plan import TICK_S

CHECK_INTERVAL_S = 0.05
DRIVER_LEAD_S = 0.02
ROW_SPACING_PX = 2.5  # under the size of a padded undosed patch
MAX_ROW_COUNT, MAX_COLUMN_COUNT = 128, 512
PAINT_DELAY_M = 1.0
MAX_PAINTED_PER_TICK = 2  # bounds the duration of a step


class OverlapMonitor:
    def __init__(self, rig: Rig, odometry: Odometry) -> None:
        self.is_enabled = rig.rules.overlap_shutoff
        self.blocked_nozzles: frozenset[int] = frozenset()
        self.locator = BoomLocator(rig, odometry)
        self.swaths: list[Swath] = []  # the current step's result
        self._odometry, self._builder, self._raster = odometry, SwathBuilder(rig, odometry, self.locator), TileRaster()
        nozzles = rig.nozzles
        self._centres = np.array([complex(nozzle.ahead_m, nozzle.right_m) for nozzle in nozzles])
        self._half_widths_m = np.array([nozzle.width_m / 2 for nozzle in nozzles])
        self._reach_m = float((np.abs(self._centres.imag) + self._half_widths_m).max())
        self._min_lag_s = min(min(nozzle.on_lag_s, nozzle.off_lag_s) for nozzle in nozzles)
        # A nozzle must be released in time to wet the first ground that is not dosed.
        self._horizon_s = max(nozzle.on_lag_s + nozzle.edge_error_s for nozzle in nozzles)
        self._horizon_s += CHECK_INTERVAL_S + TICK_S + DRIVER_LEAD_S
        self._behind_m, self._ahead_m = -float(self._centres.real.min()), float(self._centres.real.max())
        if not rig.antenna.is_measured:
            self._behind_m, self._ahead_m = self._behind_m + MAX_ANTENNA_AHEAD_M, self._ahead_m + MAX_ANTENNA_BEHIND_M
        self._retention_s = rig.rules.overlap_retention_s or math.inf
        self._expiry_s = math.inf
        self._checked_s = -math.inf
        self._path_m = self._travel_m = 0.0
        # Each with the path length from which it counts. The ground just covered must not: it would hide the margin.
        self._delayed_swaths: deque[tuple[float, Swath]] = deque()
        self._received_swaths: deque[Swath] = deque()

    def check_ground(self, event: Event, *, is_broadcast: bool) -> None:
        """Call after the odometer has processed `event`. With `is_broadcast`, clean ground is not dosed."""
        match event:
            case Position():
                self.locator.add_fix(event)
            case GroundCovered():
                self._raster.compressed_tiles |= {(column, row): data for column, row, data in event.tiles}
                self._received_swaths += event.swaths
                self._expiry_s = event.at_s + self._retention_s
            case Tick():
                self._handle_tick(event.at_s, SPRAYED_FLAG if is_broadcast else 0)

    def record_coverage(self, event: Event, update: CoverageUpdate | None, *, is_dose_certain: bool) -> None:
        if update:
            self._builder.add_update(update, event, is_dose_certain=is_dose_certain)
        self.swaths = self._builder.pop_swaths()
        for swath in self.swaths:
            self._expiry_s = event.at_s + self._retention_s
            if swath.quality:
                delay_m = PAINT_DELAY_M + self._behind_m + 2 * float(MARGINS_M[swath.quality])
                self._delayed_swaths.append((self._path_m + delay_m, swath))

    def _handle_tick(self, now_s: float, min_cell: int) -> None:
        if now_s >= self._expiry_s:
            self._raster, self._expiry_s = TileRaster(), math.inf
            self._delayed_swaths.clear()
        self.locator.check_timeout(now_s)
        travel_m = self._odometry.motion.travel_m
        self._path_m, self._travel_m = self._path_m + abs(travel_m - self._travel_m), travel_m
        if now_s >= self._checked_s + CHECK_INTERVAL_S - 1e-6:
            self._checked_s = now_s
            is_active = self.is_enabled and self.locator.heading_uncertainty_rad < math.inf
            self.blocked_nozzles = self._find_blocked_nozzles(now_s, min_cell) if is_active else frozenset()
            return
        while self._delayed_swaths and self._delayed_swaths[0][0] <= self._path_m:
            self._received_swaths.append(self._delayed_swaths.popleft()[1])
        for _ in range(min(len(self._received_swaths), MAX_PAINTED_PER_TICK)):
            points, cells = self._received_swaths.popleft().rasterize()
            self._raster.paint(points, to_dosed_cells(cells))

    def _sample_qualities(self, points: Pixels, min_cell: int) -> Cells:
        cells = self._raster.sample(points)
        return np.asarray(cells % SPRAYED_FLAG * (cells >= min_cell), np.uint8)

    def _find_blocked_nozzles(self, now_s: float, min_cell: int) -> frozenset[int]:
        motion, pose, locator = self._odometry.motion, self._odometry.get_pose_at(now_s), self.locator
        speed_mps, curvature_per_m = max(0.0, motion.predict_speed_mps(now_s)), abs(motion.curvature_per_m)
        landing_points = locator.to_pixels(pose, self._centres + speed_mps * self._min_lag_s)
        qualities, margin_m = self._sample_qualities(landing_points, min_cell), locator.estimate_margin_m(pose)
        # The limit on `margin_m` also bounds the window: after a false fix, it would span millions of tiles.
        if not (qualities.any() and margin_m <= MARGINS_M[1]):
            return frozenset()
        # The errors of the two passes are independent.
        margins_m = np.hypot(MARGINS_M[qualities], margin_m)
        max_margin_m = float(margins_m[qualities > 0].max())
        along_m = math.hypot(max_margin_m, math.sqrt(2) * self._reach_m * locator.heading_uncertainty_rad)
        from_m = speed_mps * self._min_lag_s * (1 - curvature_per_m * self._reach_m) - along_m - self._behind_m
        to_m = speed_mps * self._horizon_s * (1 + curvature_per_m * self._reach_m) + along_m + self._ahead_m
        # The window is straight, and a pixel counts as dosed if any part of it is.
        px_per_m = abs(np.subtract(*locator.to_pixels(pose, np.array([0j, 1j]))))
        reaches_m = self._half_widths_m + margins_m + curvature_per_m * max(-from_m, to_m) ** 2 / 2 + 0.5 / px_per_m
        candidates = np.flatnonzero(qualities)
        lefts_m, rights_m = (self._centres.imag[candidates] + side * reaches_m[candidates] for side in (-1, 1))
        left_m, right_m = lefts_m.min(), rights_m.max()
        window = np.array([complex(ahead_m, side_m) for ahead_m in (from_m, to_m) for side_m in (left_m, right_m)])
        corners = locator.to_pixels(pose, window)
        width_px, length_px = measure_quad_px(corners)
        row_count = min(math.ceil(length_px / ROW_SPACING_PX) + 1, MAX_ROW_COUNT)
        column_count = min(math.ceil(width_px), MAX_COLUMN_COUNT)
        is_undosed = self._sample_qualities(sample_quad(corners, row_count, column_count), min_cell).min(axis=0) == 0
        undosed_counts = np.append(0, is_undosed.cumsum())
        first, last = (
            np.rint((edges_m - left_m) / (right_m - left_m) * column_count).astype(np.intp)
            for edges_m in (lefts_m, rights_m)
        )
        return frozenset(candidates[undosed_counts[first] == undosed_counts[last]].tolist())
