"""Applies the cameras' tracked poses, and raises the faults of their height and their tracking."""

import math

from sprayerd.core.coverage.tracker import CoverageTracker
from sprayerd.core.events import CameraPose, GroundDisplacement, SpeedSample, TrackingFailure
from sprayerd.core.faults import Fault, FaultRegistry
from sprayerd.core.mapping.planner import Planner
from sprayerd.core.odometry.height_monitor import HeightMonitor
from sprayerd.core.odometry.interim_speed import InterimSpeedSampler
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.rig import Rig

# `tracking_lost` is raised after this long without a pose, and cleared after this long with poses.
LOST_AFTER_S = RECOVERED_AFTER_S = 0.5


class TrackingMonitor:
    def __init__(
        self, rig: Rig, odometry: Odometry, planner: Planner, coverage: CoverageTracker, faults: FaultRegistry
    ) -> None:
        self._odometry, self._planner, self._coverage, self._faults = odometry, planner, coverage, faults
        self._odometers, self._placement_monitors = planner.tracks.odometers, planner.margin_calculator.monitors
        self._height_monitors = {
            index: HeightMonitor(rig.cameras[index], rig.rules.height_tolerance_m) for index in rig.tracked_cameras
        }
        # The camera nearest to the centre line whips least.
        self._central_camera = min(rig.tracked_cameras, key=lambda index: abs(rig.cameras[index].right_m), default=0)
        self._interim_speed = InterimSpeedSampler(self._odometers[self._central_camera])
        self._has_measured_speed = rig.has_measured_speed
        self._changed_s = dict.fromkeys(rig.tracked_cameras, math.inf)  # since when `tracking_lost` has been wrong

    def get_direction(self, at_s: float) -> int:
        """Return 1 or -1 by the cameras' majority, or 0 if none shows a direction. A tie counts as reverse."""
        directions = [odometer.get_direction(at_s) for odometer in self._odometers]
        return 1 if sum(directions) > 0 else -1 if any(directions) else 0

    def handle_event(self, event: CameraPose | TrackingFailure | GroundDisplacement, *, is_working: bool) -> None:
        """Without `is_working` the boom may be raised for a turn, which does not predict its height in a pass."""
        if (height_monitor := self._height_monitors.get(event.camera)) is None:
            return
        if isinstance(event, TrackingFailure):
            self._placement_monitors[event.camera].failure = event
            return
        if isinstance(event, CameraPose):
            self._planner.add_pose(event)
            if event.camera == self._central_camera and (sample := self._interim_speed.create_sample()):
                self._odometry.add_sample(sample)
                self._planner.update_spans(event.at_s)
        if is_working:
            height_monitor.add_measurement(event)

    def handle_speed_sample(self, accepted: SpeedSample, active: SpeedSample | None) -> bool:
        """Call once the odometer has `accepted`. Return whether a camera's mean height has changed."""
        self._interim_speed.add_source_sample(accepted)
        has_changed = False
        for index, monitor in self._height_monitors.items():
            self._placement_monitors[index].has_slow_source = self._interim_speed.has_slow_source
            # A sample also corrects the poses back to the previous one.
            self._odometers[index].correct_machine_poses(
                accepted.measured_s - accepted.timeout_s - accepted.unconfirmed_s
            )
            monitor.update_height(self._odometry, active)
            if monitor.height_m != self._planner.get_height_m(index):
                has_changed = True
                self._planner.set_height(index, monitor.height_m)
                self._faults.set_active(Fault.HEIGHT_OFF, False, index)
                self._faults.set_active(
                    Fault.HEIGHT_OFF, monitor.has_deviation, index, f"it measures {monitor.height_m:.2f} m"
                )
        return has_changed

    def update_faults(self, now_s: float, *, is_spraying: bool) -> None:
        """`is_spraying` is whether the machine is armed and moving forward."""
        self._coverage.placement_sigma_m = self._planner.margin_calculator.sigma_m
        for index, changed_s in self._changed_s.items():
            odometer, monitor = self._odometers[index], self._placement_monitors[index]
            is_lost = is_spraying and not odometer.is_tracking and bool(odometer.history or monitor.failure)
            if is_lost == self._faults.is_active(Fault.TRACKING_LOST, index):
                self._changed_s[index] = math.inf
            elif now_s - changed_s > (LOST_AFTER_S if is_lost else RECOVERED_AFTER_S):
                self._faults.set_active(Fault.TRACKING_LOST, is_lost, index, monitor.cause)
            else:
                self._changed_s[index] = min(changed_s, now_s)
            # A fixed speed is for a bench, where there is no boom to swing.
            is_unknown = (
                self._has_measured_speed
                and self._faults.is_active(Fault.TRACKING_LOST, index)
                and not monitor.has_boom_motion_estimate(now_s)
            )
            is_uncertain = is_spraying and (is_unknown or index in self._planner.margin_calculator.uncertain_cameras)
            if is_uncertain != self._faults.is_active(Fault.PLACEMENT_UNCERTAIN, index):
                self._faults.set_active(Fault.PLACEMENT_UNCERTAIN, is_uncertain, index, monitor.cause)
                lanes = self._planner.tracks.camera_lanes[index].tolist() if is_uncertain else []
                self._coverage.classifier.unverified_lanes[Fault.PLACEMENT_UNCERTAIN, index] = lanes
