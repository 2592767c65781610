"""Ground speed from a spray camera's tracked poses. The camera's reader supplies them."""

import math
from collections.abc import Iterator, Sequence

from sprayerd.config.speed import VisionConfig
from sprayerd.core.events import CameraPose, SpeedSample
from sprayerd.speed.source import Reading, Sampler, SpeedSource, YawRate

# Hysteresis: a slower step starts a standstill, and this displacement ends it.
STOP_THRESHOLD_MPS, START_THRESHOLD_M = 0.03, 0.004
STANDSTILL_DRIFT_S = 0.25  # the displacement at a standstill decays with this time constant
YAW_RATE_SMOOTHING_S = 0.15
YAW_RATE_ERROR_FRACTION = 0.03
# Of one step, at a height of 1 m.
STEP_NOISE_M, STEP_YAW_NOISE_RAD = 0.0003, 0.0002


class VisionSpeed:
    is_recorded = True  # it opens no device, so `replay` can use it

    def __init__(self, config: VisionConfig, priority: int) -> None:
        self.camera_index = config.camera - 1
        self._sampler = Sampler(config, priority, "camera")
        self._yaw_rate_rps = self._pitch_rad = 0.0
        self._standstill_m: float | None = 0.0  # the displacement since the standstill began; None while moving

    def generate_readings(self, start_s: float) -> Iterator[Reading | None]:
        """Yield nothing: `create_sample` returns the samples."""
        return iter(())

    def create_sample(self, pose: CameraPose, camera_right_m: float) -> SpeedSample:
        """Return the mean motion of the machine's centre line over the step of `pose`."""
        duration_s = pose.exposure_s - pose.previous_s
        yaw_rate_rps = pose.step_yaw_rad / duration_s
        speed_mps = pose.step_ahead_m / duration_s + yaw_rate_rps * camera_right_m
        # Noise trades travel against pitch, which moves the image alike, so travel counts only if the image moves too.
        image_step_m = pose.step_ahead_m + pose.height_m * (pose.pitch_rad - self._pitch_rad)
        step_m, self._pitch_rad = min(pose.step_ahead_m, image_step_m, key=abs), pose.pitch_rad
        if self._standstill_m is None:
            self._standstill_m = 0.0 if abs(pose.step_ahead_m) < STOP_THRESHOLD_MPS * duration_s else None
        else:
            moved_m = self._standstill_m * math.exp(-duration_s / STANDSTILL_DRIFT_S) + step_m
            self._standstill_m = moved_m if abs(moved_m) < START_THRESHOLD_M else None
        if self._standstill_m is not None:
            speed_mps = yaw_rate_rps = 0.0
        gain = 1 - math.exp(-duration_s / YAW_RATE_SMOOTHING_S)
        self._yaw_rate_rps += gain * (yaw_rate_rps - self._yaw_rate_rps)
        yaw_rate_noise_rps = math.hypot(
            STEP_YAW_NOISE_RAD / duration_s * math.sqrt(gain / (2 - gain)), YAW_RATE_ERROR_FRACTION * self._yaw_rate_rps
        )
        return self._sampler.create_sample(
            pose.at_s,
            pose.exposure_s - duration_s / 2,
            speed_mps,
            noise_mps=math.hypot(STEP_NOISE_M * pose.height_m, STEP_YAW_NOISE_RAD * camera_right_m) / duration_s,
            yaw_rate=YawRate(self._yaw_rate_rps, yaw_rate_noise_rps),
            extra_timeout_s=duration_s,
        )


def get_vision_sources(sources: Sequence[SpeedSource], camera_index: int) -> list[VisionSpeed]:
    return [source for source in sources if isinstance(source, VisionSpeed) and source.camera_index == camera_index]
