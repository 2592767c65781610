"""Estimates how accurately one camera's weeds are placed, with its tracking and without it."""

import cmath
import math
from typing import NamedTuple

from sprayerd.core.events import CameraPose, TrackingFailure
from sprayerd.core.odometry.camera_odometer import CameraOdometry, TrackedPose
from sprayerd.core.odometry.track import Pose

PREDICTION_TIME_CONSTANT_S, BOOM_MOTION_TIME_CONSTANT_S = 2.0, 8.0
MIN_SPEED_MPS = 0.3
MAX_MEASURED_TRANSIT_S = 2.0
# The untracked weight reaches 1 once this much of a weed's transit time was not tracked.
UNKNOWN_AFTER_S = 0.25
# The speed source's poses are final after about this long.
SETTLED_AFTER_S = 0.25
MEASUREMENT_INTERVAL_S = 0.09
FILTER_SETTLING_S = 0.15
CONFIRMATION_S = 0.5
# `is_rigid` is cleared by an error above this limit plus this many sigmas, and set after this long with no such error.
MAX_RIGID_ERROR_M, RIGID_NOISE_SIGMAS, RIGID_AFTER_S = 0.007, 2.5, 10.0
OFFSET_HEIGHTS = 0.3  # a weed's root-mean-square distance from the nadir, along or across
RADIAL_ERROR_HEIGHTS = 0.07  # the error for each unit of radial correction, with a 65° lens
# The estimate of the boom's motion is valid after this duration of measurements, and expires after this timeout.
MIN_MEASURED_S, MEASUREMENT_TIMEOUT_S = 0.5, 20.0
# A swing's amplitude varies over about this time, so a shorter measurement may understate it.
BOOM_MOTION_CORRELATION_S = 3.0
# An error of the tilt acts at both ends of the transit, and drifts the position between them.
TILT_NOISE_GAIN = 1.7
STATED_HEIGHT_NOISE = 0.025  # relative; it applies until the speed source has measured the scale better
NO_FRAMES = "its frames are late or missing"


class PlacementSigmas(NamedTuple):
    along_m: float = 0.0
    across_m: float = 0.0


class _MeanSquare:
    """An exponentially weighted mean of squared errors, along and across."""

    def __init__(self, time_constant_s: float) -> None:
        self.along_m2 = self.across_m2 = self.duration_s = 0.0
        self._time_constant_s = time_constant_s

    def add_error(self, along_m: float, across_m: float, step_s: float) -> None:
        self.duration_s = min(self.duration_s + step_s, self._time_constant_s)
        gain = min(1.0, step_s / self.duration_s)
        self.along_m2 += gain * (along_m**2 - self.along_m2)
        self.across_m2 += gain * (across_m**2 - self.across_m2)


class PlacementMonitor:
    def __init__(self, odometer: CameraOdometry, behind_axle_m: float, lead_s: float) -> None:
        """`lead_s` is the mean time from the arrival of a pose to the landing of the liquid that it times."""
        self.failure: TrackingFailure | None = None  # the newest
        self.has_slow_source = False  # the tracked poses are then used even on a rigid boom, to time a sudden braking
        self._odometer, self._lead_s = odometer, lead_s
        self._nozzle_m = complex(-behind_axle_m, odometer.camera.right_m)
        self._transit_m = abs(float(odometer.camera.outline.real.mean()))
        self._prediction, self._boom_motion = map(
            _MeanSquare, (PREDICTION_TIME_CONSTANT_S, BOOM_MOTION_TIME_CONSTANT_S)
        )
        self._measured_s = self._moving_until_s = -math.inf

    @property
    def cause(self) -> str:
        """Why tracking last failed."""
        history = self._odometer.history
        is_recent = self.failure and (
            not history or self.failure.exposure_s > history[-1].exposure_s - MAX_MEASURED_TRANSIT_S
        )
        return self.failure.cause if self.failure and is_recent else NO_FRAMES

    @property
    def tracked_sigmas(self) -> PlacementSigmas:
        """From the filter's covariance, and the measured errors of its predictions."""
        event = self._odometer.history[-1].event
        scale_noise = min(event.scale_noise, STATED_HEIGHT_NOISE)
        pitch_m, roll_m = (
            TILT_NOISE_GAIN * event.height_m * noise_rad for noise_rad in (event.pitch_noise_rad, event.roll_noise_rad)
        )
        # A steady scale error stretches a weed's distance from the nadir and the travel alike, so it cancels there.
        lever_m = max(abs(self._odometer.camera.ahead_m), OFFSET_HEIGHTS * event.height_m)
        return PlacementSigmas(
            math.hypot(math.sqrt(self._prediction.along_m2), pitch_m, scale_noise * lever_m),
            math.hypot(math.sqrt(self._prediction.across_m2), roll_m, scale_noise * OFFSET_HEIGHTS * event.height_m),
        )

    @property
    def untracked_sigmas(self) -> PlacementSigmas:
        """The error that a rigid boom and the speed source would have given while the camera was tracked."""
        motion = self._boom_motion
        factor = 1 + BOOM_MOTION_CORRELATION_S / max(motion.duration_s, MIN_MEASURED_S)
        return PlacementSigmas(math.sqrt(factor * motion.along_m2), math.sqrt(factor * motion.across_m2))

    def has_boom_motion_estimate(self, now_s: float) -> bool:
        return self._boom_motion.duration_s >= MIN_MEASURED_S and now_s < self._measured_s + MEASUREMENT_TIMEOUT_S

    def compute_untracked_weight(self, now_s: float, machine_travel_m: float) -> float:
        """Return 0 if the camera was tracked since it saw the ground now under the nozzles, rising to 1 if not."""
        odometer, history = self._odometer, self._odometer.history
        untracked_s = 0.0 if odometer.is_tracking else now_s - history[-1].exposure_s
        range_m = odometer.camera.depth_range_m[1]
        for gap in odometer.gaps:
            if abs(machine_travel_m - gap.end_travel_m) < range_m:
                untracked_s += gap.duration_s
        return min(1.0, untracked_s / UNKNOWN_AFTER_S)

    def measure_errors(self) -> None:
        """Call after each tracked pose."""
        odometer, newest = self._odometer, self._odometer.history[-1]
        step_s = newest.exposure_s - self._measured_s
        if step_s < MEASUREMENT_INTERVAL_S and not odometer.is_rigid:
            return
        self._measured_s, step_s = newest.exposure_s, min(step_s, 3 * MEASUREMENT_INTERVAL_S)
        error_m = self._measure_rigid_error_m(newest)
        self._update_rigidity(newest.event, max(error_m.real, error_m.imag))
        if min(abs(newest.event.speed_mps), abs(odometer.machine.motion.speed_mps)) >= MIN_SPEED_MPS:
            self._boom_motion.add_error(error_m.real, error_m.imag, step_s)
            self._measure_prediction_error(newest, step_s)

    def _update_rigidity(self, event: CameraPose, error_m: float) -> None:
        noise_m = math.hypot(
            max(event.pitch_noise_rad, event.roll_noise_rad) * event.height_m,
            2 * event.timestamp_noise_s * event.speed_mps,
        )
        is_settled = self._odometer.find_continuous_pose(event.exposure_s - FILTER_SETTLING_S).is_continuous
        max_error_m = MAX_RIGID_ERROR_M + RIGID_NOISE_SIGMAS * noise_m * self._odometer.is_rigid
        if is_settled and (error_m > max_error_m or self.has_slow_source):
            # A receiver reads zero until it has confirmed a start, and then corrects its travel.
            hold_s = RIGID_AFTER_S if self._odometer.machine.motion.speed_mps else CONFIRMATION_S
            self._moving_until_s = max(self._moving_until_s, event.exposure_s + hold_s)
        if (is_rigid := event.exposure_s > self._moving_until_s) != self._odometer.is_rigid:
            self._odometer.set_rigid(is_rigid)

    def _measure_rigid_error_m(self, newest: TrackedPose) -> complex:
        """Return the magnitudes, along and across, of the error of placing a weed without tracking."""
        odometer, event = self._odometer, newest.event
        end_s = max(newest.exposure_s - SETTLED_AFTER_S, odometer.machine.motion.at_s)
        transit_s = self._transit_m / max(abs(event.speed_mps), self._transit_m / MAX_MEASURED_TRANSIT_S, 1e-3)
        start, end = odometer.find_continuous_pose(end_s - transit_s), odometer.find_continuous_pose(end_s)
        error_m = event.height_m * complex(event.pitch_rad, event.roll_rad)
        if odometer.machine.has_pose_at(start.exposure_s):
            error_m += self._compute_offset_m(
                start.pose.apply_displacement(start.machine_pose, end.machine_pose), end.pose
            )
        lens_error_m = RADIAL_ERROR_HEIGHTS * event.radial_correction * event.height_m
        height_error_m = math.hypot(OFFSET_HEIGHTS * (event.height_m - odometer.camera.height_m), lens_error_m)
        shutter_error_m = OFFSET_HEIGHTS * event.speed_mps * (event.readout_s - (odometer.camera.readout_s or 0))
        return complex(
            math.hypot(error_m.real, height_error_m, shutter_error_m), math.hypot(error_m.imag, height_error_m)
        )

    def _measure_prediction_error(self, newest: TrackedPose, step_s: float) -> None:
        odometer, horizon_s = self._odometer, self._lead_s + newest.event.at_s - newest.exposure_s
        origin = odometer.find_continuous_pose(newest.exposure_s - horizon_s + MEASUREMENT_INTERVAL_S / 6)
        is_settled = odometer.find_continuous_pose(origin.exposure_s - FILTER_SETTLING_S).is_continuous
        if is_settled and not odometer.is_rigid:
            error_m = self._compute_offset_m(odometer.extrapolate_pose(origin, newest.exposure_s), newest.pose)
            self._prediction.add_error(error_m.real, error_m.imag, step_s)

    def _compute_offset_m(self, pose: Pose, reference: Pose) -> complex:
        """Return the displacement of the nozzles from `reference` to `pose`, in the boom's directions."""
        rotation = cmath.rect(1, -reference.heading_rad)
        relative_rotation = cmath.rect(1, pose.heading_rad - reference.heading_rad)
        return (pose.position - reference.position) * rotation + (relative_rotation - 1) * self._nozzle_m
