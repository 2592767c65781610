"""The latest travel, speed and acceleration, and their extrapolation."""

import math
from typing import NamedTuple


class Motion(NamedTuple):
    """The state of the axle's centre, or of one nozzle. Headings and curvature are positive to the right."""

    at_s: float = 0.0
    travel_m: float = 0.0
    speed_mps: float = 0.0
    accel_mps2: float = 0.0
    heading_rad: float = 0.0
    curvature_per_m: float = 0.0
    yaw_rate_uncertainty_rps: float = 0.0  # max yaw rate error while the steering is changing
    # The remaining fields are set for the axle only.
    max_age_s: float = 0.0  # the time after `at_s` at which the next sample is expected to arrive
    speed_noise_mps: float = 0.0  # one standard deviation of `speed_mps`
    braking_onset_mps2: float = 0.0  # the increase in deceleration at the newest sample, beyond its noise
    braked_from_mps: float = 0.0  # the speed at which the latest uninterrupted deceleration began
    # These two are set for a tracked camera, in place of the curvature: a boom also swings at a standstill.
    yaw_rate_rps: float = 0.0
    yaw_accel_rps2: float = 0.0

    def get_point_motion(self, right_m: float) -> Motion:
        """Return the forward motion of a point on the boom: slower on the inside of a turn, possibly negative."""
        if not (self.heading_rad or self.curvature_per_m or self.yaw_rate_uncertainty_rps or self.yaw_rate_rps):
            return self
        speed_ratio = 1 - right_m * self.curvature_per_m
        travel_m = self.travel_m - right_m * self.heading_rad
        speed_mps = self.speed_mps * speed_ratio - right_m * self.yaw_rate_rps
        accel_mps2 = self.accel_mps2 * speed_ratio - right_m * self.yaw_accel_rps2
        return Motion(self.at_s, travel_m, speed_mps, accel_mps2, self.heading_rad)

    def get_slowest_point_motion(self, right_m: float) -> Motion:
        """Return `get_point_motion` at the lower bound of its speed, which the dose limit uses."""
        point = self.get_point_motion(right_m)
        if not self.yaw_rate_uncertainty_rps or point.speed_mps <= 0:
            return point
        return point._replace(speed_mps=max(0.0, point.speed_mps - abs(right_m) * self.yaw_rate_uncertainty_rps))

    def _get_moving_time_s(self, at_s: float) -> float:
        """Return the time in motion until `at_s`. Braking ends at rest: a change of direction is never predicted."""
        elapsed_s = at_s - self.at_s
        if self.accel_mps2 and self.speed_mps * self.accel_mps2 <= 0:
            return min(elapsed_s, -self.speed_mps / self.accel_mps2)
        return elapsed_s

    def predict_speed_mps(self, at_s: float) -> float:
        return self.speed_mps + self.accel_mps2 * self._get_moving_time_s(at_s)

    def predict_travel_m(self, at_s: float) -> float:
        moving_s = self._get_moving_time_s(at_s)
        return self.travel_m + (self.speed_mps + self.accel_mps2 * moving_s / 2) * moving_s

    def predict_arrival_s(self, travel_m: float) -> float:
        """Return when forward motion reaches `travel_m`; infinity if it stops before."""
        distance_m = travel_m - self.travel_m
        if self.speed_mps <= 0 or distance_m == math.inf:
            return math.inf
        arrival_speed_squared = self.speed_mps**2 + 2 * self.accel_mps2 * distance_m
        if arrival_speed_squared < 0:
            return math.inf if distance_m > 0 else -math.inf
        return self.at_s + 2 * distance_m / (self.speed_mps + math.sqrt(arrival_speed_squared))

    def find_interval_above(self, speed_mps: float) -> tuple[float, float]:
        """Return the start and end of the time interval in which the forward speed is at least `speed_mps`."""
        if self.speed_mps <= 0 or (not self.accel_mps2 and self.speed_mps < speed_mps):
            return math.inf, -math.inf
        if not self.accel_mps2:
            return -math.inf, math.inf
        crossing_s = self.at_s + (speed_mps - self.speed_mps) / self.accel_mps2
        return (crossing_s, math.inf) if self.accel_mps2 > 0 else (-math.inf, crossing_s)
