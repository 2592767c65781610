"""Checks each speed source against the other sources and the cameras' tracked motion."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sprayerd.core.events import CameraPose, SpeedBasis, SpeedSample

MIN_MOVING_SPEED_MPS, MAX_STATIONARY_SPEED_MPS = 0.7, 0.1
CAMERA_TIMEOUT_S = 0.5
# An open circuit or a frozen image reads zero. The source is excluded once the ground has moved for this long.
STUCK_TIMEOUT_S = 1.0
MIN_GNSS_STUCK_DISTANCE_M = 2.0  # a receiver reads zero until it has distinguished motion from drift
MAX_UNREPORTED_TRAVEL_M = 3.0  # excludes the source below MIN_MOVING_SPEED_MPS too
# A sample just after a reversal is at most this fast, plus this acceleration over the source's interval.
MAX_REVERSAL_SPEED_MPS, REVERSAL_ACCEL_MPS2 = 0.3, 2.0
# Wheel slip and an uncalibrated scale stay below this difference, and a source's lag below this duration.
MAX_SPEED_RATIO, MIN_MISMATCH_MPS, MISMATCH_TIMEOUT_S = 1.4, 0.5, 3.0
DIRECTION_TIMEOUT_S = 1.0


@dataclass
class _Measurement:
    """The newest speed of one source or camera. All times but `valid_until_s` are measurement times."""

    basis: SpeedBasis
    signed: bool = True
    speed_mps: float = 0.0
    measured_s: float = -math.inf
    valid_until_s: float = -math.inf
    moving_since_s: float = math.inf  # in one direction
    zero_since_s: float = math.inf
    has_flipped: bool = False  # its sign has changed faster than a machine can reverse
    contradicted_since_s: float = math.inf
    # The cameras' travel, and its duration, since they last stood still or this source last read a speed.
    unreported_m: float = 0.0
    unreported_s: float = 0.0

    def update(self, at_s: float, measured_s: float, speed_mps: float, timeout_s: float) -> None:
        is_continuous, has_same_sign = at_s < self.valid_until_s, speed_mps * self.speed_mps > 0
        if abs(speed_mps) < MIN_MOVING_SPEED_MPS:
            self.moving_since_s = math.inf
        elif not (is_continuous and has_same_sign and self.moving_since_s < math.inf):
            self.moving_since_s = measured_s
        max_reversal_mps = MAX_REVERSAL_SPEED_MPS + REVERSAL_ACCEL_MPS2 * abs(measured_s - self.measured_s)
        if not is_continuous or min(abs(speed_mps), abs(self.speed_mps)) < max_reversal_mps:
            self.has_flipped = False
        elif not has_same_sign:
            # A source without a sign corrects a wrong guess of reverse at any speed.
            self.has_flipped = not self.has_flipped and (self.signed or speed_mps < 0)
        self.zero_since_s = math.inf if speed_mps else min(self.zero_since_s, measured_s)
        self.speed_mps, self.measured_s, self.valid_until_s = speed_mps, measured_s, at_s + timeout_s


class SpeedCrossCheck:
    def __init__(self) -> None:
        self.stuck_sources: dict[int, float] = {}  # how long each read zero over moving ground before its exclusion
        self.mismatches: dict[int, str] = {}  # by source, how it contradicts the others
        self._sources: dict[int, _Measurement] = {}
        self._cameras: dict[int, _Measurement] = {}

    def add_camera_pose(self, pose: CameraPose, camera_right_m: float) -> None:
        speed_mps = pose.speed_mps + camera_right_m * pose.yaw_rate_rps
        camera = self._cameras.setdefault(pose.camera, _Measurement("camera"))
        camera.update(pose.at_s, pose.exposure_s, speed_mps, CAMERA_TIMEOUT_S)

    def check_sample(self, sample: SpeedSample, image_direction: int) -> SpeedSample:
        """Return `sample`, with its sign restored if it flipped while another source moved on steadily."""
        source = self._sources.setdefault(sample.source, _Measurement(sample.basis))
        has_gained_sign = sample.signed and not source.signed
        step_s = sample.measured_s - source.measured_s if sample.at_s < source.valid_until_s else 0.0
        source.basis, source.signed = sample.basis, sample.signed
        source.update(sample.at_s, sample.measured_s, sample.speed_mps, sample.timeout_s)
        others = {
            index: other
            for index, other in self._sources.items()
            if other is not source
            and other.valid_until_s > sample.at_s
            and other.basis != "stated"
            and index not in self.stuck_sources
        }
        self._update_stuck_state(sample, source, list(others.values()), step_s)
        directions = [image_direction, *(other.speed_mps for other in others.values() if other.signed)]
        if has_gained_sign or any(direction * sample.speed_mps > 0 for direction in directions):
            source.has_flipped = False  # the earlier sign was the wrong one
        is_inverted = source.has_flipped and any(
            other.moving_since_s < source.moving_since_s - STUCK_TIMEOUT_S / 2 for other in others.values()
        )
        has_wrong_direction = is_inverted or (sample.signed and sample.speed_mps * image_direction < 0)
        self._update_mismatch(sample, source, others, has_wrong_direction=has_wrong_direction)
        return replace(sample, speed_mps=-sample.speed_mps) if is_inverted else sample

    def _update_stuck_state(
        self, sample: SpeedSample, source: _Measurement, others: list[_Measurement], step_s: float
    ) -> None:
        cameras = [camera for camera in self._cameras.values() if camera.valid_until_s > sample.at_s]
        is_stationary = cameras and all(abs(camera.speed_mps) < MAX_STATIONARY_SPEED_MPS for camera in cameras)
        if sample.speed_mps or is_stationary:
            source.unreported_m = source.unreported_s = 0.0
        if sample.speed_mps:
            self.stuck_sources.pop(sample.source, None)
            return
        if is_stationary:
            if not others:  # with no fallback, a confirmed standstill is better than no speed
                self.stuck_sources.pop(sample.source, None)
            return
        # A wheel may spin, and one camera of several may see a moving object, so neither is a reference.
        references = [other for other in others if other.basis in ("ground", "camera")]
        if cameras:
            references.append(max(cameras, key=lambda camera: camera.moving_since_s))
            source.unreported_m += step_s * min((camera.speed_mps for camera in cameras), key=abs)
            source.unreported_s += step_s
        for reference in references:
            start_s = max(source.zero_since_s, reference.moving_since_s)
            duration_s = min(source.measured_s, reference.measured_s) - start_s
            min_distance_m = MIN_GNSS_STUCK_DISTANCE_M if source.basis == "ground" else 0.0
            if duration_s > STUCK_TIMEOUT_S and duration_s * abs(reference.speed_mps) > min_distance_m:
                self.stuck_sources.setdefault(sample.source, max(duration_s, source.unreported_s))
        if abs(source.unreported_m) > MAX_UNREPORTED_TRAVEL_M:
            self.stuck_sources.setdefault(sample.source, source.unreported_s)

    def _update_mismatch(
        self,
        sample: SpeedSample,
        source: _Measurement,
        others: Mapping[int, _Measurement],
        *,
        has_wrong_direction: bool,
    ) -> None:
        cause, timeout_s = "", MISMATCH_TIMEOUT_S
        if has_wrong_direction:
            cause, timeout_s = "its direction is opposite to the ground's motion", DIRECTION_TIMEOUT_S
        elif source.basis not in ("stated", "camera") and sample.source not in self.stuck_sources:
            # A camera's scale is that of its height, which has its own fault.
            for index, other in others.items():
                if index > sample.source and other.basis != "camera" and _has_mismatch(source, other):
                    cause = f"{3.6 * source.speed_mps:.1f} km/h; source {index + 1} reads {3.6 * other.speed_mps:.1f}"
        source.contradicted_since_s = min(source.contradicted_since_s, sample.at_s) if cause else math.inf
        if sample.at_s - source.contradicted_since_s > timeout_s:
            self.mismatches.setdefault(sample.source, cause)
        else:
            self.mismatches.pop(sample.source, None)

    def expire_mismatches(self, now_s: float) -> None:
        for index in [index for index in self.mismatches if self._sources[index].valid_until_s <= now_s]:
            del self.mismatches[index]


def _has_mismatch(first: _Measurement, second: _Measurement) -> bool:
    slower_mps, faster_mps = sorted((abs(first.speed_mps), abs(second.speed_mps)))
    is_opposed = first.signed and second.signed and first.speed_mps * second.speed_mps < 0
    if is_opposed:
        return slower_mps > MIN_MISMATCH_MPS
    return faster_mps > max(MAX_SPEED_RATIO * slower_mps, slower_mps + MIN_MISMATCH_MPS)
