"""A short history of poses, built from speed samples."""

import bisect
import math
from itertools import pairwise
from typing import NamedTuple

from sprayerd.core.events import TIMEOUT_INTERVAL_COUNT, SpeedSample
from sprayerd.core.odometry.speed_filter import SpeedEstimate
from sprayerd.core.odometry.track import Pose
from sprayerd.core.scheduling.motion import Motion

HISTORY_S = 3.0
MIN_TIME_STEP_S = 1e-4
YAW_RATE_SMOOTHING_S = 0.2
YAW_RATE_HOLD_S = 1.0
# While steering, the smoothed yaw rate lags the measured one, and the true rate keeps changing until spray lands.
YAW_RATE_UNCERTAINTY_FACTOR = 2.0
MIN_TURN_RADIUS_M = 1.0
MIN_CURVATURE_PER_M = 1e-4
MIN_CURVATURE_SPEED_MPS = 0.1
MAX_EXACT_LATENCY_S = 0.05  # a noiseless sample with lower latency is treated as exact
ONSET_SIGMAS = 2.0  # a smaller change of acceleration is noise


class OdometryUncertainty(NamedTuple):
    """One standard deviation of the odometry error accumulated between an observation and its spray."""

    travel_m: float = 0.0
    heading_rad: float = 0.0


class _OdometryState(NamedTuple):
    """The state just after one sample."""

    sample: SpeedSample
    pose: Pose
    estimate: SpeedEstimate
    yaw_rate_rps: float
    smoothed_yaw_rate_rps: float
    yaw_rate_measured_s: float
    braking_onset_mps2: float = 0.0
    braked_from_mps: float = 0.0


class Odometry:
    def __init__(self) -> None:
        self.motion = Motion()
        self._states: list[_OdometryState] = []
        self._times_s: list[float] = []
        self._fallback_pose = Pose()

    def add_sample(self, sample: SpeedSample) -> None:
        """A sample older than the newest corrects the history after it."""
        index = bisect.bisect(self._times_s, sample.measured_s)
        if self._states and index == 0:
            return
        samples = [sample, *(state.sample for state in self._states[index:])]
        del self._states[index:], self._times_s[index:]
        for next_sample in samples:
            self._states.append(
                _advance_state(self._states[-1], next_sample)
                if self._states
                else _build_initial_state(self._fallback_pose, next_sample)
            )
            self._times_s.append(next_sample.measured_s)
            if next_sample.unconfirmed_m:
                self._add_unconfirmed_travel(next_sample)
        expired_count = max(0, bisect.bisect(self._times_s, self._times_s[-1] - HISTORY_S) - 1)
        del self._states[:expired_count], self._times_s[:expired_count]
        self.motion = _build_motion(self._states[-1], self._estimate_interval_s())

    def _add_unconfirmed_travel(self, sample: SpeedSample) -> None:
        """Correct the poses of a start or stop that read as a standstill, or observations would be misplaced."""
        previous_mps = self._states[-2].estimate.speed_mps if len(self._states) > 1 else sample.speed_mps
        start_s, sign = sample.measured_s - sample.unconfirmed_s, math.copysign(1, sample.speed_mps or previous_mps)
        start_pose = self.get_pose_at(max(start_s, self._times_s[0]))
        # Another source may have measured some of the travel.
        missing_m = max(0.0, sample.unconfirmed_m - sign * (self._states[-1].pose.travel_m - start_pose.travel_m))
        # 1 for a constant speed, 2 for a uniform acceleration from rest.
        exponent = min(2.0, abs(sample.speed_mps) * sample.unconfirmed_s / sample.unconfirmed_m)
        for index in range(bisect.bisect(self._times_s, start_s), len(self._states)):
            fraction = min(1.0, (self._times_s[index] - start_s) / sample.unconfirmed_s) ** exponent
            state = self._states[index]
            self._states[index] = state._replace(pose=state.pose.move_along_arc(sign * missing_m * fraction, 0.0))
        if not previous_mps:
            # The step from zero is not an acceleration, and the filter's overshoot would look like braking.
            accel_mps2 = sample.speed_mps * max(0.0, exponent - 1) / sample.unconfirmed_s
            estimate = SpeedEstimate.from_sample(sample)._replace(accel_mps2=accel_mps2)
            self._states[-1] = self._states[-1]._replace(estimate=estimate)

    def _estimate_interval_s(self) -> float:
        """Return the longest of the recent intervals between samples."""
        nominal_s = self._states[-1].sample.timeout_s / TIMEOUT_INTERVAL_COUNT
        first_index = bisect.bisect(self._times_s, self._times_s[-1] - nominal_s) - 1
        if first_index < 0:
            return nominal_s
        return max((later - earlier for earlier, later in pairwise(self._times_s[first_index:])), default=nominal_s)

    def reset_history(self, now_s: float) -> None:
        """Freeze the pose at `now_s`: travel is unknown until the next sample."""
        pose = self._fallback_pose = self.get_pose_at(now_s)
        self._states, self._times_s = [], []
        self.motion = Motion(now_s, pose.travel_m, heading_rad=pose.heading_rad)

    def has_pose_at(self, at_s: float) -> bool:
        return bool(self._times_s) and at_s >= self._times_s[0]

    def get_pose_at(self, at_s: float) -> Pose:
        if not self._states:
            return self._fallback_pose
        index = bisect.bisect(self._times_s, at_s)
        if index == len(self._states):
            distance_m = self.motion.predict_travel_m(at_s) - self.motion.travel_m
            return self._states[-1].pose.move_along_arc(distance_m, distance_m * self.motion.curvature_per_m)
        earlier, later = self._states[max(0, index - 1)], self._states[index]
        elapsed_s = at_s - earlier.sample.measured_s
        if not index:
            return earlier.pose.move_along_arc(earlier.estimate.speed_mps * elapsed_s, earlier.yaw_rate_rps * elapsed_s)
        step_s = max(later.sample.measured_s - earlier.sample.measured_s, MIN_TIME_STEP_S)
        fraction = elapsed_s / step_s
        # Linear interpolation between the two poses, corrected for acceleration.
        accel_correction_m = (later.estimate.speed_mps - earlier.estimate.speed_mps) * elapsed_s * (1 - fraction) / 2
        yaw_rate_rps = earlier.yaw_rate_rps + (later.yaw_rate_rps - earlier.yaw_rate_rps) * fraction / 2
        return earlier.pose.move_along_arc(
            (later.pose.travel_m - earlier.pose.travel_m) * fraction - accel_correction_m, yaw_rate_rps * elapsed_s
        )

    def estimate_uncertainty(self, transit_s: float, valve_lag_s: float) -> OdometryUncertainty:
        """`transit_s` runs from exposure to the valve command, and `valve_lag_s` from the command to impact."""
        if not self._states:
            return OdometryUncertainty()
        sample, estimate = self._states[-1].sample, self._states[-1].estimate
        heading_rad, lag_s = sample.yaw_rate_noise_rps * transit_s, sample.at_s - sample.measured_s
        if not sample.noise_mps and lag_s < MAX_EXACT_LATENCY_S:
            return OdometryUncertainty(0.0, heading_rad)
        recent_s = self._times_s[-4:]
        prediction_s = max(0.0, lag_s) + (recent_s[-1] - recent_s[0]) / max(1, len(recent_s) - 1) / 2 + valve_lag_s
        scale_m = sample.scale_noise * estimate.speed_mps * transit_s
        return OdometryUncertainty(
            math.sqrt(estimate.compute_travel_variance(transit_s, prediction_s) + scale_m**2), heading_rad
        )


def _build_initial_state(pose: Pose, sample: SpeedSample) -> _OdometryState:
    yaw_rate_rps = sample.yaw_rate_rps or 0.0
    return _OdometryState(
        sample, pose, SpeedEstimate.from_sample(sample), yaw_rate_rps, yaw_rate_rps, sample.measured_s
    )


def _advance_state(previous_state: _OdometryState, sample: SpeedSample) -> _OdometryState:
    step_s = max(sample.measured_s - previous_state.sample.measured_s, MIN_TIME_STEP_S)
    distance_m, estimate = previous_state.estimate.apply_sample(sample, step_s)
    elapsed_fraction = (sample.measured_s - previous_state.sample.measured_s) / step_s  # < 1 for simultaneous samples
    if sample.yaw_rate_rps is not None:
        yaw_rate_rps, yaw_rate_measured_s = sample.yaw_rate_rps, sample.measured_s
    else:
        yaw_rate_measured_s = previous_state.yaw_rate_measured_s
        yaw_rate_rps = previous_state.yaw_rate_rps if sample.measured_s - yaw_rate_measured_s < YAW_RATE_HOLD_S else 0.0
    smoothed_yaw_rate_rps = yaw_rate_rps + (previous_state.smoothed_yaw_rate_rps - yaw_rate_rps) * math.exp(
        -step_s / YAW_RATE_SMOOTHING_S
    )
    pose = previous_state.pose.move_along_arc(
        distance_m * elapsed_fraction, (previous_state.yaw_rate_rps + yaw_rate_rps) / 2 * step_s * elapsed_fraction
    )
    previous = previous_state.estimate
    onset_mps2 = min(0.0, previous.accel_mps2) - estimate.accel_mps2 - ONSET_SIGMAS * math.sqrt(estimate.aa)
    # Record the speed at which a deceleration begins, and retain it through the stop and the restart.
    is_retained = previous.accel_mps2 < 0 or estimate.accel_mps2 > 0 or previous.speed_mps == 0
    braked_from_mps = previous_state.braked_from_mps if is_retained else previous.speed_mps
    yaw_fields = yaw_rate_rps, smoothed_yaw_rate_rps, yaw_rate_measured_s
    return _OdometryState(sample, pose, estimate, *yaw_fields, max(0.0, onset_mps2), braked_from_mps)


def limit_curvature(curvature_per_m: float) -> float:
    """Return 0 below MIN_CURVATURE_PER_M, and clamp to that of MIN_TURN_RADIUS_M."""
    if abs(curvature_per_m) < MIN_CURVATURE_PER_M:
        return 0.0
    return min(max(curvature_per_m, -1 / MIN_TURN_RADIUS_M), 1 / MIN_TURN_RADIUS_M)


def _build_motion(state: _OdometryState, interval_s: float) -> Motion:
    speed_mps = state.estimate.speed_mps
    curvature_per_m = state.smoothed_yaw_rate_rps / speed_mps if abs(speed_mps) > MIN_CURVATURE_SPEED_MPS else 0.0
    return Motion(
        state.sample.measured_s,
        state.pose.travel_m,
        speed_mps,
        state.estimate.accel_mps2,
        state.pose.heading_rad,
        limit_curvature(curvature_per_m),
        YAW_RATE_UNCERTAINTY_FACTOR * abs(state.yaw_rate_rps - state.smoothed_yaw_rate_rps),
        max_age_s=max(0.0, state.sample.at_s - state.sample.measured_s) + interval_s,
        speed_noise_mps=math.sqrt(max(0.0, state.estimate.vv)),
        braking_onset_mps2=state.braking_onset_mps2,
        braked_from_mps=state.braked_from_mps,
    )
