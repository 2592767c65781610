"""Estimates the transform from the odometry frame to the map from GNSS fixes.

The heading comes from comparing the antenna's displacement on the map with its displacement by odometry. This needs no
course from the receiver, and is valid in reverse and with the antenna far from the axle.
"""

import cmath
import math
from collections import deque
from typing import NamedTuple

MIN_STEP_M = 0.25
BASELINE_M = 2.0
HEADING_UNCERTAINTY_RAD = 0.02
# With no measured yaw rate, the curvature may have changed by this much since the heading was estimated.
UNMEASURED_CURVATURE_PER_M = 0.1
# A fix's innovation is added to the margin, and decays with this time constant.
INNOVATION_TIME_CONSTANT_S = 2.0


class _PositionPair(NamedTuple):
    map_position: complex
    odometry_position: complex


class Locator:
    def __init__(self) -> None:
        self.map_position = self.odometry_position = 0j  # the antenna, at the newest fix
        self.measured_s = -math.inf
        self.rotation = 1 + 0j  # from the odometer's frame to the map
        self.innovation_m = 0.0
        self.is_stuck = False  # the odometry advances, but the fixes do not
        self._fixes: deque[_PositionPair] = deque(maxlen=round(2 * BASELINE_M / MIN_STEP_M) + 1)
        self._drift_per_m = math.inf  # rate of change of `rotation`
        self._heading_lag_m = 0.0

    def add_fix(self, measured_s: float, map_position: complex, odometry_position: complex) -> None:
        if measured_s <= self.measured_s:
            return
        self.innovation_m *= math.exp((self.measured_s - measured_s) / INNOVATION_TIME_CONSTANT_S)
        if self._drift_per_m < math.inf:
            innovation_m = abs(
                map_position - self.map_position - self.rotation * (odometry_position - self.odometry_position)
            )
            self.innovation_m = max(self.innovation_m, innovation_m)
        self.measured_s, self.map_position, self.odometry_position = measured_s, map_position, odometry_position
        if not self._fixes or abs(odometry_position - self._fixes[-1].odometry_position) >= MIN_STEP_M:
            self._fixes.append(_PositionPair(map_position, odometry_position))
            self._estimate_heading()

    def reset_heading(self) -> None:
        self._fixes.clear()
        self._drift_per_m, self.innovation_m, self.is_stuck = math.inf, 0.0, False

    def estimate_uncertainty_rad(self, lookahead_m: float, *, has_yaw_rate: bool) -> float:
        """Return the uncertainty of `rotation` at `lookahead_m` past the newest fix; infinite before any travel."""
        drift_per_m = self._drift_per_m + (0 if has_yaw_rate else UNMEASURED_CURVATURE_PER_M)
        return HEADING_UNCERTAINTY_RAD + drift_per_m * (self._heading_lag_m + MIN_STEP_M + lookahead_m)

    def _estimate_heading(self) -> None:
        baselines: list[tuple[complex, float]] = []
        correlation, length_m = 0j, 0.0
        for offset in range(1, len(self._fixes)):
            later, earlier = self._fixes[-offset], self._fixes[-offset - 1]
            step = later.odometry_position - earlier.odometry_position
            correlation += (later.map_position - earlier.map_position) * step.conjugate() / abs(step)
            length_m += abs(step)
            if length_m >= BASELINE_M:
                baselines.append((correlation, length_m))
                correlation, length_m = 0j, 0.0
        self._drift_per_m = math.inf
        if baselines:
            # Detect wheel spin, or a receiver that repeats a stale fix.
            correlation, length_m = baselines[0]
            self.is_stuck = abs(correlation) < length_m / 2
            self.innovation_m = max(self.innovation_m, length_m - abs(correlation))
        if len(baselines) >= 2 and all(abs(correlation) > length_m / 2 for correlation, length_m in baselines[:2]):
            (newer, newer_m), (older, older_m) = baselines[:2]
            self.rotation, self._heading_lag_m = newer / abs(newer), newer_m / 2
            self._drift_per_m = abs(cmath.phase(newer / older)) / ((newer_m + older_m) / 2)
