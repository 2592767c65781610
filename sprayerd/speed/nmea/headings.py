"""Estimates the direction of travel and the yaw rate from courses and headings."""

import math
from collections import deque

from sprayerd.speed.source import YawRate

MAX_SWAY_MPS = 0.45
MAX_ALIGNED_DEG, MIN_OPPOSED_DEG = 60.0, 120.0
MAX_REVERSAL_GAP_S = 3.0  # after a longer outage, the machine may have made a U-turn
MAX_REVERSE_MPS = 1.6  # a higher speed after such an outage is taken to be forward
# The first movement is assumed to be forward. If the machine then reverses beyond a limit, the directions are swapped.
# Forward travel raises the limit, up to the maximum.
INITIAL_REVERSE_LIMIT_M, MAX_REVERSE_LIMIT_M = 20.0, 60.0

MIN_FIT_S, MAX_FIT_S = 0.3, 2.0
TARGET_YAW_RATE_NOISE_RPS = math.radians(0.25)
MAX_YAW_RATE_NOISE_RPS = math.radians(2)
MAX_HEADINGS = 200


def compute_angle_deg(first_deg: float, second_deg: float) -> float:
    """Return the clockwise angle from `first_deg` to `second_deg`, in [-180, 180)."""
    return (second_deg - first_deg + 180) % 360 - 180


class DirectionEstimator:
    """A machine cannot rotate in place, so a course reversal is a change between forward and reverse."""

    def __init__(self) -> None:
        self.sign = 1
        self._heading_deg: float | None = None
        self._last_received_s = -math.inf
        self._reverse_limit_m = INITIAL_REVERSE_LIMIT_M

    def record_standstill(self, at_s: float) -> None:
        self._last_received_s = at_s

    def record_motion(self, at_s: float, speed_mps: float, course_deg: float, heading_deg: float | None) -> bool:
        """Update `sign`. Return True if `heading_deg` determined it."""
        elapsed_s, self._last_received_s = at_s - self._last_received_s, at_s
        heading_error_deg = 90.0 if heading_deg is None else abs(compute_angle_deg(heading_deg, course_deg))
        is_certain = not MAX_ALIGNED_DEG < heading_error_deg < MIN_OPPOSED_DEG
        if is_certain:
            self.sign, self._reverse_limit_m = 1 if heading_error_deg < 90 else -1, MAX_REVERSE_LIMIT_M
        elif elapsed_s > MAX_REVERSAL_GAP_S and speed_mps > MAX_REVERSE_MPS:
            self.sign, self._reverse_limit_m = 1, INITIAL_REVERSE_LIMIT_M
        elif self._heading_deg is not None:
            course_change_deg = abs(compute_angle_deg(self._heading_deg, course_deg))
            if elapsed_s > MAX_REVERSAL_GAP_S:
                self._reverse_limit_m = min(self._reverse_limit_m, INITIAL_REVERSE_LIMIT_M)
            elif MAX_ALIGNED_DEG < course_change_deg < MIN_OPPOSED_DEG and speed_mps < MAX_SWAY_MPS:
                return False  # the antenna is swaying
            self.sign = -1 if course_change_deg > (MIN_OPPOSED_DEG if self.sign > 0 else MAX_ALIGNED_DEG) else 1
            distance_m = speed_mps * min(elapsed_s, MAX_REVERSAL_GAP_S)
            self._reverse_limit_m = min(self._reverse_limit_m + self.sign * distance_m, MAX_REVERSE_LIMIT_M)
            if self._reverse_limit_m < 0:
                self.sign, self._reverse_limit_m = 1, MAX_REVERSE_LIMIT_M
        self._heading_deg = course_deg + (180 if self.sign < 0 else 0)
        return is_certain


class YawRateEstimator:
    """Fits a slope to recent headings by weighted least squares, over the shortest window that their noise allows."""

    def __init__(self) -> None:
        self._headings: deque[tuple[float, float, float]] = deque(maxlen=MAX_HEADINGS)

    def add_heading(self, at_s: float, heading_deg: float, noise_rad: float) -> None:
        if self._headings:
            last_s, last_deg, _ = self._headings[-1]
            if at_s <= last_s:
                return
            heading_deg = last_deg + compute_angle_deg(last_deg, heading_deg)
        self._headings.append((at_s, heading_deg, noise_rad))

    def estimate_yaw_rate(self, now_s: float) -> YawRate | None:
        total_weight = sum_t = sum_h = sum_tt = sum_th = 0.0
        yaw_rate = None
        for index, (at_s, heading_deg, noise_rad) in enumerate(reversed(self._headings)):
            age_s, heading_rad, weight = now_s - at_s, math.radians(heading_deg), noise_rad**-2
            if age_s > MAX_FIT_S:
                break
            total_weight, sum_t, sum_h = total_weight + weight, sum_t + weight * age_s, sum_h + weight * heading_rad
            sum_tt, sum_th = sum_tt + weight * age_s**2, sum_th + weight * age_s * heading_rad
            if index and (time_sum_of_squares := sum_tt - sum_t**2 / total_weight) > 0:
                yaw_rate = YawRate(
                    (sum_t * sum_h / total_weight - sum_th) / time_sum_of_squares, time_sum_of_squares**-0.5
                )
                if age_s >= MIN_FIT_S and yaw_rate.noise_rps <= TARGET_YAW_RATE_NOISE_RPS:
                    break
        return yaw_rate if yaw_rate and yaw_rate.noise_rps <= MAX_YAW_RATE_NOISE_RPS else None
