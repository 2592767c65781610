"""Selects the speed samples for the odometer, and rescales them to the highest-priority source."""

import math
from dataclasses import replace

from sprayerd.core.events import SpeedSample
from sprayerd.core.odometry.speed_cross_check import MAX_REVERSAL_SPEED_MPS, REVERSAL_ACCEL_MPS2, SpeedCrossCheck
from sprayerd.core.odometry.speed_stream import SpeedStream

MAX_SPEED_MPS = 20.0
MAX_YAW_RATE_RPS = 3.0
# A speed change is plausible up to this jump, plus this acceleration over the time since the source's last sample.
MAX_SPEED_JUMP_MPS = 5.0
MAX_PLAUSIBLE_ACCEL_MPS2 = 10.0
# Fail over to the next source once a sample is this many intervals late, well before the timeout.
OVERDUE_FACTOR = 1.5
MAX_FUSED_DRIFT_MPS = 0.15
SIGNED_OVERRIDE_TIMEOUT_S = 1.0
YAW_RATE_DEADBAND_SIGMAS = 2.5  # a yaw rate within its noise is treated as zero


class SpeedSourceArbiter:
    def __init__(self) -> None:
        self.active_source: int | None = None
        self.is_implausible = False  # no source is active, and the last sample was implausible
        self.cross_check = SpeedCrossCheck()
        self._streams: dict[int, SpeedStream] = {}
        self._live_streams: list[SpeedStream] = []  # in priority order
        self._image_direction = 0  # the last that the images showed, until the source may have changed direction
        self._image_direction_s = -math.inf

    @property
    def active_sample(self) -> SpeedSample | None:
        """The last sample of the active source."""
        return self._live_streams[0].last_sample if self._live_streams else None

    def process_sample(self, sample: SpeedSample, image_direction: int = 0) -> SpeedSample | None:
        """Return the corrected sample for the odometer, or None if it is not to be used.

        `image_direction` is 1 or -1 if the cameras showed the direction of travel when `sample` was measured.
        """
        if abs(sample.speed_mps) <= MAX_SPEED_MPS:
            sample = self.cross_check.check_sample(sample, image_direction)
        stream = self._streams.get(sample.source)
        if image_direction:
            self._image_direction, self._image_direction_s = image_direction, sample.at_s
        elif stream and sample.source == self.active_source and self._may_have_reversed(sample, stream):
            self._image_direction = 0
        is_plausible = _is_plausible(sample, stream.last_sample if stream else None)
        if stream is None:
            stream = SpeedStream(sample)
            self._streams = dict(sorted({**self._streams, sample.source: stream}.items()))
        stream.last_sample, stream.valid_until_s = sample, sample.at_s + sample.timeout_s if is_plausible else -math.inf
        if is_plausible:
            stream.add_sample(sample)
        self.select_source(sample.at_s)
        self.is_implausible = self.active_source is None and not is_plausible
        if stream not in self._live_streams:
            return None
        for other in self._live_streams[1:]:
            if other.last_sample.basis != "stated":
                other.compare_with(self._live_streams[0])
        return self._correct_sample(sample, stream) if self._should_use_stream(stream, sample.at_s) else None

    def _may_have_reversed(self, sample: SpeedSample, stream: SpeedStream) -> bool:
        """Return whether the direction that the images last showed may no longer hold at `sample`."""
        step_s = abs(sample.measured_s - stream.last_sample.measured_s)
        return (
            abs(sample.speed_mps) < MAX_REVERSAL_SPEED_MPS + REVERSAL_ACCEL_MPS2 * step_s
            or sample.speed_mps * stream.sign < 0
            or (sample.signed and sample.at_s > self._image_direction_s + SIGNED_OVERRIDE_TIMEOUT_S)
        )

    def select_source(self, now_s: float) -> None:
        self.cross_check.expire_mismatches(now_s)
        self._live_streams = [
            stream
            for source, stream in self._streams.items()
            if stream.valid_until_s > now_s and source not in self.cross_check.stuck_sources
        ]
        self.active_source = self._live_streams[0].last_sample.source if self._live_streams else None

    def _should_use_stream(self, stream: SpeedStream, now_s: float) -> bool:
        higher_priority_streams = self._live_streams[: self._live_streams.index(stream)]
        if not higher_priority_streams:
            return True
        if stream.last_sample.basis == "stated" or stream.drift_mps > MAX_FUSED_DRIFT_MPS:
            return False
        return stream.last_sample.basis == "camera" or all(
            now_s - other.last_sample.at_s > OVERDUE_FACTOR * other.interval_s for other in higher_priority_streams
        )

    def _correct_sample(self, sample: SpeedSample, stream: SpeedStream) -> SpeedSample:
        speed_mps, noise_mps = sample.speed_mps * stream.ratio, stream.get_noise_mps(sample)
        if self._image_direction or not sample.signed:
            speed_mps = abs(speed_mps) * (self._image_direction or self._infer_sign()) + 0.0
        if stream is not self._live_streams[0]:
            noise_mps = math.hypot(noise_mps, stream.compute_drift_noise_mps())
        candidates = (
            sample if other is stream else other.find_sample_after(sample.measured_s) for other in self._live_streams
        )
        yaw_sample = min(
            (candidate for candidate in candidates if candidate.yaw_rate_rps is not None),
            key=_get_yaw_rate_noise,
            default=sample,
        )
        is_straight = (
            yaw_sample.yaw_rate_rps is not None
            and abs(yaw_sample.yaw_rate_rps) < YAW_RATE_DEADBAND_SIGMAS * yaw_sample.yaw_rate_noise_rps
        )
        return replace(
            sample,
            speed_mps=speed_mps,
            noise_mps=noise_mps,
            scale_noise=math.hypot(sample.scale_noise, stream.ratio_noise),
            yaw_rate_rps=0.0 if is_straight else yaw_sample.yaw_rate_rps,
            yaw_rate_noise_rps=yaw_sample.yaw_rate_noise_rps,
        )

    def _infer_sign(self) -> float:
        """Return the sign of the highest-priority signed source; without one, -1 if any source infers reverse."""
        measured_streams = [stream for stream in self._live_streams if stream.last_sample.basis != "stated"]
        known_signs = [
            stream.sign for stream in measured_streams if stream.last_sample.signed and stream.last_sample.speed_mps
        ]
        return (
            known_signs[0]
            if known_signs
            else min((stream.sign for stream in measured_streams or self._live_streams), default=1.0)
        )


def _get_yaw_rate_noise(sample: SpeedSample) -> float:
    return sample.yaw_rate_noise_rps


def _is_plausible(sample: SpeedSample, previous: SpeedSample | None) -> bool:
    if not (abs(sample.speed_mps) <= MAX_SPEED_MPS and abs(sample.yaw_rate_rps or 0) <= MAX_YAW_RATE_RPS):
        return False
    if previous is None or sample.speed_mps == 0:
        return True
    max_change_mps = MAX_SPEED_JUMP_MPS + MAX_PLAUSIBLE_ACCEL_MPS2 * abs(sample.measured_s - previous.measured_s)
    if not sample.signed:  # a source may revise its guess of the direction at any speed
        return abs(abs(sample.speed_mps) - abs(previous.speed_mps)) <= max_change_mps
    return abs(sample.speed_mps - previous.speed_mps) <= max_change_mps
