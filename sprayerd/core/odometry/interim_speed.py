"""Speed samples from a tracked camera, for the changes of speed that a slow source has not yet reported."""

import math
from dataclasses import replace

from sprayerd.core.events import SpeedSample
from sprayerd.core.odometry.camera_odometer import CameraOdometry

MIN_SOURCE_INTERVAL_S = 0.4
SAMPLE_INTERVAL_S = 0.09
NOISE_MPS = 0.05  # mostly the boom's flex
# Sampling starts at this error of the odometer's prediction, and continues until the source's next sample.
MIN_PREDICTION_ERROR_MPS = 0.25
# A camera that differed by more from the source's last sample is not used.
MAX_DISAGREEMENT_MPS = 0.6
MIN_START_TRAVEL_M = 0.04  # from a standstill; a boom or a canopy that sways does not start the machine
STANDSTILL_MPS = 0.1


class InterimSpeedSampler:
    def __init__(self, odometer: CameraOdometry) -> None:
        self.has_slow_source = False
        self._odometer = odometer
        self._source_sample: SpeedSample | None = None  # None unless the source is slow and the camera agrees with it
        self._source_measured_s = math.inf
        self._sampled_s = -math.inf  # since the source's last sample
        self._last_moving_s = -math.inf  # by the odometer's prediction

    def add_source_sample(self, sample: SpeedSample) -> None:
        """`sample` is the corrected one that the odometer received."""
        interval_s, self._source_measured_s = sample.measured_s - self._source_measured_s, sample.measured_s
        self.has_slow_source = interval_s > MIN_SOURCE_INTERVAL_S and sample.basis != "stated"
        is_usable = (
            self.has_slow_source
            and self._odometer.is_tracking
            and abs(self._odometer.get_speed_mps(sample.measured_s) - sample.speed_mps) < MAX_DISAGREEMENT_MPS
        )
        self._source_sample, self._sampled_s = sample if is_usable else None, -math.inf

    def create_sample(self) -> SpeedSample | None:
        """Call after each tracked pose."""
        odometer, source_sample = self._odometer, self._source_sample
        if not (source_sample and odometer.uses_tracking):
            return None
        newest = odometer.history[-1]
        exposure_s, speed_mps = newest.exposure_s, odometer.get_speed_mps(newest.exposure_s)
        if exposure_s < max(self._sampled_s, source_sample.measured_s) + SAMPLE_INTERVAL_S or not (
            odometer.machine.has_pose_at(exposure_s)
        ):
            return None
        predicted_mps = odometer.machine.motion.predict_speed_mps(exposure_s)
        speed_mps = speed_mps if abs(speed_mps) > STANDSTILL_MPS else 0.0
        if min(abs(predicted_mps), abs(odometer.machine.motion.speed_mps)) > STANDSTILL_MPS:
            self._last_moving_s = exposure_s
        elif speed_mps:
            start_pose = odometer.get_pose_at(max(self._last_moving_s, source_sample.measured_s))
            if math.copysign(1, speed_mps) * (newest.pose.travel_m - start_pose.travel_m) < MIN_START_TRAVEL_M:
                return None
        if self._sampled_s == -math.inf and abs(speed_mps - predicted_mps) < MIN_PREDICTION_ERROR_MPS:
            return None
        self._sampled_s = exposure_s
        return replace(
            source_sample,
            at_s=newest.event.at_s,
            measured_s=exposure_s,
            speed_mps=speed_mps,
            noise_mps=NOISE_MPS,
            yaw_rate_rps=None,
            unconfirmed_m=0.0,
        )
