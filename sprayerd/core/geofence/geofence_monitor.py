"""Blocks the nozzles whose spray could land outside the allowed ground."""

import cmath
import math

import numpy as np
import shapely

from sprayerd.core.events import Event, Position, SpeedSample, Tick
from sprayerd.core.faults import TRANSIENT_FAULT_S, Fault, FaultRegistry
from sprayerd.core.geofence.allowed_ground import build_allowed_ground, build_projection
from sprayerd.core.geofence.locator import Locator
from sprayerd.core.geofence.map_projection import is_valid_fix
from sprayerd.core.geofence.zones import MARGIN_SIGMAS, MAX_ANTENNA_AHEAD_M, MAX_ANTENNA_BEHIND_M, Zones
from sprayerd.core.odometry.odometer import YAW_RATE_HOLD_S, Odometry
from sprayerd.core.odometry.track import Points
from sprayerd.core.rig import Rig
from sprayerd.core.scheduling.plan import LEASE_S, TICK_S

CHECK_INTERVAL_S = 0.025
# Maximum acceleration assumed between speed samples.
UNMEASURED_ACCEL_MPS2 = 2.0
# Above this heading uncertainty, a nozzle may be anywhere on a circle around the antenna.
MAX_HEADING_UNCERTAINTY_RAD = 0.8
MAX_ACCURACY_M = 5.0  # a worse position counts as lost, unless `margin_m` covers it


class GeofenceMonitor:
    def __init__(self, rig: Rig, zones: Zones, odometry: Odometry, faults: FaultRegistry) -> None:
        self._zones, self._odometry, self._faults = zones, odometry, faults
        self._projection, self._locator = build_projection(zones), Locator()
        self._allowed_area = build_allowed_ground(zones, self._projection)
        self._boundary = shapely.GeometryCollection() if self._allowed_area.is_empty else self._allowed_area.boundary
        shapely.prepare([self._allowed_area, self._boundary])
        self._antenna = rig.antenna.get_axle_offset(rig.behind_axle_m)
        nozzles = rig.nozzles
        self._bands = np.array(
            [
                [
                    complex(nozzle.ahead_m - rig.behind_axle_m, nozzle.right_m + side * nozzle.width_m)
                    for side in (-0.5, 0.5)
                ]
                for nozzle in nozzles
            ]
        )
        self._antenna_error_m, self._zone_detail = 0.0, ""
        if not rig.antenna.is_measured:
            self._bands = np.hstack([self._bands - MAX_ANTENNA_AHEAD_M, self._bands + MAX_ANTENNA_BEHIND_M])
            self._antenna_error_m, self._zone_detail = MAX_ANTENNA_AHEAD_M, "gnss.ahead_m is not set"
        # A spray permit remains in effect until the next check, plus a whole lease if the core then stalls.
        permit_duration_s = CHECK_INTERVAL_S + TICK_S + LEASE_S + zones.valve_delay_s
        lags_s = np.sort([[nozzle.on_lag_s, nozzle.off_lag_s] for nozzle in nozzles])
        self._landing_s = lags_s + np.array([0, permit_duration_s])
        self._all_nozzles = frozenset(range(len(nozzles)))
        self._checked_s = self._last_fix_s = self._yaw_rate_measured_s = -math.inf
        self._margin_m, self._is_inaccurate, self._poor_until_s = zones.margin_m, False, -math.inf
        self._build_spatial_indexes()
        self.blocked_nozzles = self._all_nozzles
        faults.set_active(Fault.POSITION_LOST, True)

    def step(self, event: Event) -> None:
        """Call after the odometer has processed `event`."""
        now_s = event.at_s
        if isinstance(event, Position):
            self._process_fix(event)
        elif isinstance(event, SpeedSample) and event.yaw_rate_rps is not None:
            self._yaw_rate_measured_s = now_s
        elif isinstance(event, Tick) and now_s >= self._checked_s + CHECK_INTERVAL_S:
            self._checked_s = now_s
            is_lost = self._is_inaccurate or now_s - self._last_fix_s > self._zones.timeout_s
            if is_lost or not self._odometry.has_pose_at(now_s):
                self._locator.reset_heading()
            is_lost |= self._locator.is_stuck
            blocked_nozzles = self._all_nozzles if is_lost else self._find_blocked_nozzles(now_s)
            self.blocked_nozzles = self.blocked_nozzles if blocked_nozzles == self.blocked_nozzles else blocked_nozzles
            self._faults.set_active(Fault.POSITION_LOST, is_lost)
            self._faults.set_active(
                Fault.IN_NO_SPRAY_ZONE, bool(blocked_nozzles) and not is_lost, detail=self._zone_detail
            )
            if self._margin_m > self._zones.margin_m:
                self._poor_until_s = now_s + TRANSIENT_FAULT_S
            self._faults.set_active(Fault.POSITION_POOR, now_s < self._poor_until_s and not is_lost)

    def _build_spatial_indexes(self) -> None:
        """GEOS builds its indexes on first use, which for a long boundary would exceed LEASE_S."""
        if not self._allowed_area.is_empty:
            interior_point = self._allowed_area.representative_point()
            for _ in range(2):
                shapely.intersects_xy(self._allowed_area, interior_point.x, interior_point.y)
                shapely.dwithin(self._boundary, interior_point, 1.0)

    def _process_fix(self, position: Position) -> None:
        if is_valid_fix(position.latitude_deg, position.longitude_deg):
            error_m = MARGIN_SIGMAS * (position.accuracy_m or 0.0)
            self._is_inaccurate = not error_m <= max(MARGIN_SIGMAS * MAX_ACCURACY_M, self._zones.margin_m)
            if self._is_inaccurate:
                return
            self._margin_m = max(self._zones.margin_m, error_m)
            pose = self._odometry.get_pose_at(position.measured_s)
            map_position = complex(self._projection.to_metres(position.latitude_deg, position.longitude_deg))
            self._locator.add_fix(
                position.measured_s, map_position, pose.position + self._antenna * cmath.rect(1, pose.heading_rad)
            )
            self._last_fix_s = position.at_s

    def _find_blocked_nozzles(self, now_s: float) -> frozenset[int]:
        locator = self._locator
        corners, lookahead_m = self._compute_swept_corners(now_s)
        radius_m = np.abs(corners).max(axis=1)
        margin_m = self._margin_m + locator.innovation_m
        antenna = shapely.Point(locator.map_position.real, locator.map_position.imag)
        is_inside = shapely.intersects_xy(self._allowed_area, antenna.x, antenna.y)
        if not shapely.dwithin(self._boundary, antenna, radius_m.max() + margin_m):
            return frozenset() if is_inside else self._all_nozzles
        has_yaw_rate = now_s - self._yaw_rate_measured_s < YAW_RATE_HOLD_S
        uncertainty_rad = locator.estimate_uncertainty_rad(lookahead_m, has_yaw_rate=has_yaw_rate)
        # In a turn, the course of an antenna differs from the heading by its offset times the curvature.
        uncertainty_rad += self._antenna_error_m * abs(self._odometry.motion.curvature_per_m)
        if uncertainty_rad > MAX_HEADING_UNCERTAINTY_RAD:
            is_blocked = shapely.dwithin(self._boundary, antenna, radius_m + margin_m) | ~is_inside  # type: ignore[call-overload]
        else:
            rotations = locator.rotation * np.exp(1j * uncertainty_rad * np.array([0, -1, 1]))
            points = locator.map_position + (corners[:, None] * rotations[:, None]).reshape(len(corners), -1)
            hulls = shapely.convex_hull(shapely.linestrings(points.real, points.imag))
            sagitta_m = radius_m * (1 - math.cos(uncertainty_rad / 2))  # of the arcs, beyond the hull
            is_outside = ~shapely.intersects_xy(self._allowed_area, points[:, 0].real, points[:, 0].imag)
            is_blocked = shapely.dwithin(self._boundary, hulls, margin_m + sagitta_m) | is_outside  # type: ignore[call-overload]
        return frozenset(np.flatnonzero(is_blocked).tolist())

    def _compute_swept_corners(self, now_s: float) -> tuple[Points, float]:
        """Return each nozzle's swept corners relative to the newest fix, and the maximum travel since that fix."""
        motion, pose = self._odometry.motion, self._odometry.get_pose_at(now_s)
        speed_mps, landing_s = motion.predict_speed_mps(now_s), self._landing_s
        prediction_s = min(max(0.0, now_s - motion.at_s), self._zones.timeout_s) + landing_s
        travel_error_m = (UNMEASURED_ACCEL_MPS2 * prediction_s**2 + abs(motion.accel_mps2) * landing_s**2) / 2
        distance_m = (max(0.0, speed_mps) * landing_s + travel_error_m * np.array([-1, 1]))[:, :, None]
        half_rotation = np.exp(0.5j * motion.curvature_per_m * distance_m)
        axle_offsets = (self._bands[:, None] * half_rotation + distance_m) * half_rotation
        direction = cmath.rect(1, pose.heading_rad)
        corners = (
            pose.position - self._locator.odometry_position + direction * axle_offsets.reshape(len(self._bands), -1)
        )
        since_fix_m = abs(pose.position + direction * self._antenna - self._locator.odometry_position)
        return corners, since_fix_m + float(distance_m.max())
