"""Speed and course for a receiver that sends positions only."""

import cmath
import math
from collections import deque
from typing import NamedTuple

import pyproj

from sprayerd.speed.nmea.sentences import GeoPosition

WGS84 = pyproj.Geod(ellps="WGS84")
ROUNDING_SIGMAS = 6**-0.5  # of the difference of two rounded positions, in units of their last digit
# The baseline between compared fixes is chosen to limit quantization noise to this value.
TARGET_NOISE_MPS = 0.04
MIN_BASELINE_S, MAX_BASELINE_S = 0.19, 1.9
# The baseline is also extended, up to this duration, until the displacement exceeds the jitter of the positions.
MAX_JITTER_BASELINE_S, JITTER_SIGMAS = 0.95, 10.0
MAX_GAP_S = 5.0
MAX_FIXES = 200
# A position further than this from its prediction has jumped: a floor, an acceleration, and a multiple of the noise.
MIN_JUMP_M, MAX_ACCEL_MPS2, JUMP_SIGMAS = 0.2, 3.0, 15.0
MAX_JUMP_COUNT = 2  # consecutive: an outlier and the return from it. After that the prediction is wrong


class Velocity(NamedTuple):
    speed_mps: float
    course_deg: float | None
    age_s: float = 0.0  # time from the measurement to the fix
    noise_mps: float = 0.0


class VelocityEstimator:
    def __init__(self) -> None:
        self._fixes: deque[tuple[float, GeoPosition]] = deque(maxlen=MAX_FIXES)
        self._quality: int | None = None
        self._step_velocity: complex | None = None  # between the last two positions
        self._jump_count = 0

    def reset(self) -> None:
        self._fixes.clear()
        self._step_velocity = None

    def detect_jump(self, fix_s: float, position: GeoPosition, jitter_m: float) -> bool:
        """Call before `add_position`. After a jump, `position` starts a new baseline."""
        if not self._fixes or (step_s := fix_s - self._fixes[-1][0]) <= 0:
            return False
        step_m = complex(*compute_offset_m(self._fixes[-1][1], position))
        noise_m = math.hypot(jitter_m, position.resolution_m * ROUNDING_SIGMAS)
        limit_m = MIN_JUMP_M + MAX_ACCEL_MPS2 * step_s**2 + JUMP_SIGMAS * noise_m
        if (
            self._step_velocity is not None
            and self._jump_count < MAX_JUMP_COUNT
            and abs(step_m - self._step_velocity * step_s) > limit_m
        ):
            self._jump_count += 1
            self._fixes.clear()
            return True
        self._step_velocity, self._jump_count = step_m / step_s, 0
        return False

    def add_position(
        self, fix_s: float, position: GeoPosition, quality: int | None, jitter_m: float
    ) -> Velocity | None:
        # The position jumps when the fix quality changes.
        if quality != self._quality or (self._fixes and not 0 <= fix_s - self._fixes[-1][0] <= MAX_GAP_S):
            self.reset()
        self._quality = quality
        if self._fixes and fix_s == self._fixes[-1][0]:
            return None
        self._fixes.append((fix_s, position))
        rounding_m = position.resolution_m * ROUNDING_SIGMAS
        baseline_s = min(max(rounding_m / TARGET_NOISE_MPS, MIN_BASELINE_S), MAX_BASELINE_S)
        for earlier_s, earlier in reversed(self._fixes):
            if (elapsed_s := fix_s - earlier_s) >= baseline_s:
                north_m, east_m = compute_offset_m(earlier, position)
                is_noise = math.hypot(north_m, east_m) < JITTER_SIGMAS * jitter_m
                if is_noise and elapsed_s < MAX_JITTER_BASELINE_S and earlier_s > self._fixes[0][0]:
                    continue
                course_deg = math.degrees(math.atan2(east_m, north_m)) % 360
                return Velocity(
                    math.hypot(north_m, east_m) / elapsed_s, course_deg, elapsed_s / 2, rounding_m / elapsed_s
                )
        return None


def compute_offset_m(start: GeoPosition, end: GeoPosition) -> tuple[float, float]:
    """Return the north and east offsets on the WGS 84 ellipsoid."""
    azimuth_deg, _, distance_m = WGS84.inv(start.longitude_deg, start.latitude_deg, end.longitude_deg, end.latitude_deg)
    offset_m = cmath.rect(distance_m, math.radians(azimuth_deg)) if distance_m else 0j  # -0.0 has a course of 180°
    return offset_m.real, offset_m.imag
