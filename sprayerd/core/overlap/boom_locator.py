"""Locates the boom on the pixel grid of `swath`, with the margin of error of that position."""

import cmath
import math

import numpy as np

from sprayerd.core.events import Position
from sprayerd.core.geofence.locator import Locator
from sprayerd.core.geofence.map_projection import MapProjection, is_valid_fix
from sprayerd.core.geofence.zones import MARGIN_SIGMAS
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.odometry.track import Points, Pose
from sprayerd.core.overlap.swath import Pixels, to_pixels
from sprayerd.core.rig import Rig
from sprayerd.core.status import BoomPosition

FIX_TIMEOUT_S = 1.5
DEFAULT_ACCURACY_M = 1.5  # for a source that reports none: that of an autonomous receiver


class BoomLocator:
    def __init__(self, rig: Rig, odometry: Odometry) -> None:
        self._odometry, self._behind_axle_m = odometry, rig.behind_axle_m
        self._antenna = rig.antenna.get_axle_offset(rig.behind_axle_m)
        self._locator = Locator()
        self._projection: MapProjection | None = None
        self._fix: Position | None = None

    @property
    def has_fix(self) -> bool:
        return self._fix is not None

    @property
    def heading_uncertainty_rad(self) -> float:
        """Infinite while the boom cannot be located."""
        return math.inf if self._locator.is_stuck else self._locator.estimate_uncertainty_rad(0.0, has_yaw_rate=True)

    def add_fix(self, fix: Position) -> None:
        if is_valid_fix(fix.latitude_deg, fix.longitude_deg):
            self._projection = self._projection or MapProjection(fix.latitude_deg, fix.longitude_deg)
            self._fix, pose = fix, self._odometry.get_pose_at(fix.measured_s)
            self._locator.add_fix(
                fix.measured_s,
                complex(self._projection.to_metres(fix.latitude_deg, fix.longitude_deg)),
                pose.position + self._antenna * cmath.rect(1, pose.heading_rad),
            )

    def check_timeout(self, now_s: float) -> None:
        if self._fix and now_s > self._fix.at_s + FIX_TIMEOUT_S:
            self._fix = None
        if not (self._fix and self._odometry.has_pose_at(now_s)):
            self._locator.reset_heading()

    def estimate_margin_m(self, pose: Pose) -> float:
        """Return the margin of error of the nozzle line's centre at `pose`. The heading must be known."""
        assert self._fix
        centre = pose.position - cmath.rect(self._behind_axle_m, pose.heading_rad)
        accuracy_m = DEFAULT_ACCURACY_M if self._fix.accuracy_m is None else self._fix.accuracy_m
        return math.hypot(
            max(MARGIN_SIGMAS * accuracy_m, self._locator.innovation_m),
            self.heading_uncertainty_rad * abs(centre - self._locator.odometry_position),
        )

    def to_pixels(self, pose: Pose, boom_points: Points) -> Pixels:
        """`boom_points` are metres ahead plus 1j times metres right of the nozzle line's centre."""
        assert self._projection
        return to_pixels(*self._projection.to_degrees(self._to_map(pose, boom_points)))

    def get_position(self, now_s: float) -> BoomPosition | None:
        """Return the antenna's position until the heading is known."""
        if not (self._fix and self._projection):
            return None
        if self.heading_uncertainty_rad == math.inf:
            return BoomPosition(self._fix.longitude_deg, self._fix.latitude_deg, None, self._fix.accuracy_m)
        pose = self._odometry.get_pose_at(now_s)
        latitudes, longitudes = self._projection.to_degrees(self._to_map(pose, np.zeros(1, complex)))
        heading_deg = math.degrees(pose.heading_rad + cmath.phase(self._locator.rotation)) % 360
        return BoomPosition(float(longitudes[0]), float(latitudes[0]), heading_deg, self._fix.accuracy_m)

    def _to_map(self, pose: Pose, boom_points: Points) -> Points:
        locator = self._locator
        points = pose.position + (boom_points - self._behind_axle_m) * cmath.rect(1, pose.heading_rad)
        return locator.map_position + locator.rotation * (points - locator.odometry_position)
