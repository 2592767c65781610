"""Gives the pose filter its scale: a camera alone measures travel only in units of its height."""

import bisect
import math
from collections import deque
from operator import attrgetter
from typing import NamedTuple

from sprayerd.core.events import SpeedSample
from sprayerd.visual_odometry.pose_filter import ACCEL, HEIGHT, PITCH, PoseFilter
from sprayerd.visual_odometry.readout import ReadoutEstimator
from sprayerd.visual_odometry.scale_filter import ScaleFilter

HISTORY_S = 2.5
# A sample is compared with the mean speed over a window around it. Adjacent windows cancel the boom's vibration.
MIN_WINDOW_S, MAX_WINDOW_S = 0.06, 0.2
MAX_STEP_S = 5.0
MIN_SPEED_MPS = 0.25
MIN_RELATIVE_NOISE = 0.005
UNMEASURED_ACCEL_MPS2 = 1.0  # between a sample and the first tracked frame
MAX_UNMEASURED_S = 0.3
LAG_SIGMA_S = 0.03  # the error of a source's configured lag
# The image's speed over the source's. Outside this range the image shows something other than the ground.
PLAUSIBLE_RATIO_RANGE = (0.5, 2.0)
MIN_IMPLAUSIBLE_DIFFERENCE_MPS, STATIC_RATIO = 0.25, 0.1
# Without a measured speed, the height varies around its mean by at least this fraction, correlated over this distance.
MIN_HEIGHT_VARIATION, HEIGHT_CORRELATION_M = 0.003, 1.0
VARIATION_DISTANCE_M = 5.0
HEIGHT_DRIFT_VARIANCE_PER_S, MIN_MOVING_MPS, MIN_WEIGHTED_SPEED_MPS = 1e-4, 0.05, 1.0
# An error of the pitch looks like a slope, so the scale drifts for as long as it lasts: over this much travel.
PITCH_CORRELATION_HEIGHTS, SETTLING_STEP_COUNT = 4.0, 3


class _Integrals(NamedTuple):
    at_s: float
    unscaled_travel: float = 0.0  # the camera's, over the filter's `scale_m`
    heading_rad: float = 0.0
    scanned_heights: float = 0.0  # the frame heights that the ground has crossed


class SpeedFusion:
    def __init__(
        self,
        pose_filter: PoseFilter,
        start_s: float,
        scale_sigma: float,
        camera_right_m: float,
        readout: ReadoutEstimator | None,
    ) -> None:
        self.scale = ScaleFilter(scale_sigma)
        self._filter, self._right_m, self._readout = pose_filter, camera_right_m, readout
        self._history = deque([_Integrals(start_s)])
        self._fused_s = -math.inf
        self._pending: SpeedSample | None = None
        self._height_variance = 0.0
        if readout:
            readout.restart()

    def record_step(self, exposure_s: float, ahead_m: float, yaw_rad: float, scan_rate_hz: float) -> None:
        pitch_variance = self._filter.covariance[PITCH, PITCH] if len(self._history) > SETTLING_STEP_COUNT else 0.0
        drift_variance = pitch_variance * PITCH_CORRELATION_HEIGHTS * abs(ahead_m) / self._filter.state[HEIGHT]
        self.scale.add_variance(self._filter.take_scale_variance() + drift_variance)
        last = self._history[-1]
        steps = ahead_m / self._filter.scale_m, yaw_rad, scan_rate_hz * (exposure_s - last.at_s)
        self._history.append(
            _Integrals(exposure_s, *(total + step for total, step in zip(last[1:], steps, strict=True)))
        )
        while self._history[1].at_s < exposure_s - HISTORY_S:
            self._history.popleft()

    def assume_height(self, mean_height_m: float, distance_m: float, step_s: float) -> None:
        if distance_m > MIN_MOVING_MPS * step_s:
            # A fixed shadow biases the zoom in each frame, so at a low speed the height drifts with time.
            self.scale.add_variance(HEIGHT_DRIFT_VARIANCE_PER_S * step_s)
            distance_m = max(distance_m, MIN_WEIGHTED_SPEED_MPS * step_s)
            deviation = 1 - self._filter.state[HEIGHT] / mean_height_m
            decay = math.exp(-distance_m / VARIATION_DISTANCE_M)
            self._height_variance = max(decay * self._height_variance, deviation**2, MIN_HEIGHT_VARIATION**2)
            variance = self._height_variance * HEIGHT_CORRELATION_M / distance_m
            self._filter.scale_axes(self.scale.update_scale(deviation, variance))

    def fuse_sample(self, newest: SpeedSample, *, gives_scale: bool) -> bool:
        """Compare a sample with the speed tracked at its time. Return False if they cannot both be right."""
        sample, self._pending = self._pending or newest, None
        step_s, source_mps = min(sample.measured_s - self._fused_s, MAX_STEP_S), abs(sample.speed_mps)
        if step_s <= 0 or source_mps < MIN_SPEED_MPS:
            return True
        window_s = min(max(step_s, MIN_WINDOW_S), MAX_WINDOW_S) if step_s < MAX_STEP_S else MIN_WINDOW_S
        start_s = max(sample.measured_s - window_s / 2, self._history[0].at_s)
        if start_s + window_s > self._history[-1].at_s:
            self._pending = sample
            return True
        self._fused_s, unmeasured_s = sample.measured_s, start_s + window_s / 2 - sample.measured_s
        start, end = self._interpolate_history(start_s), self._interpolate_history(start_s + window_s)
        _, unscaled_speed, yaw_rate_rps, scan_rate_hz = ((b - a) / window_s for a, b in zip(start, end, strict=True))
        camera_mps = self._filter.scale_m * unscaled_speed
        centre_mps = camera_mps + self._right_m * yaw_rate_rps
        ratio, excess_mps = abs(centre_mps) / source_mps, math.copysign(source_mps, centre_mps) - centre_mps
        if not PLAUSIBLE_RATIO_RANGE[0] < ratio < PLAUSIBLE_RATIO_RANGE[1]:
            tolerance_mps = MIN_IMPLAUSIBLE_DIFFERENCE_MPS + 3 * sample.noise_mps + UNMEASURED_ACCEL_MPS2 * unmeasured_s
            return abs(excess_mps) < tolerance_mps and (ratio > STATIC_RATIO or unmeasured_s > MAX_UNMEASURED_S)
        if gives_scale and abs(camera_mps) > source_mps / 4 and unmeasured_s <= MAX_UNMEASURED_S:
            accel_mps2 = float(self._filter.state[ACCEL])
            noise_mps = math.hypot(
                sample.noise_mps,
                MIN_RELATIVE_NOISE * source_mps,
                UNMEASURED_ACCEL_MPS2 * unmeasured_s,
                LAG_SIGMA_S * accel_mps2,
            )
            if self._readout and step_s < MAX_STEP_S and (camera_mps + excess_mps) * camera_mps > 0:
                previous_s = self._readout.readout_s
                self._readout.add_ratio(
                    sample.measured_s,
                    unscaled_speed / (camera_mps + excess_mps),
                    math.sqrt(noise_mps**2 + self.scale.excess_variance) / source_mps,
                    scan_rate_hz * source_mps / abs(camera_mps),  # by the source, as flexing would bias the fit
                    accel_mps2 / centre_mps,
                )
                self._filter.scale_axes(1 + (self._readout.readout_s - previous_s) * scan_rate_hz, [HEIGHT])
            self._filter.scale_axes(self.scale.update_speed(step_s, camera_mps, excess_mps, noise_mps**2))
        return True

    def _interpolate_history(self, at_s: float) -> _Integrals:
        index = max(1, bisect.bisect_left(self._history, at_s, key=attrgetter("at_s")))
        earlier, later = self._history[index - 1], self._history[index]
        fraction = (at_s - earlier.at_s) / (later.at_s - earlier.at_s)
        return _Integrals(*(start + fraction * (end - start) for start, end in zip(earlier, later, strict=True)))
