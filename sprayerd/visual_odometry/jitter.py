"""Measures the noise of a camera's timestamps, which the pose filter must not take for acceleration."""

import math

MAX_SAMPLE_COUNT = 60
MAX_CHANGE_FRACTION = 0.45  # a larger change of the interval is a dropped frame


class JitterMeter:
    def __init__(self) -> None:
        self.sigma_s = 0.0
        self._previous_s = self._interval_s = math.nan
        self._sample_count = 0

    def add_timestamp(self, exposure_s: float) -> None:
        """Call for every frame, as a sensor's true interval is constant."""
        interval_s, previous_interval_s = exposure_s - self._previous_s, self._interval_s
        self._previous_s, self._interval_s = exposure_s, interval_s
        if abs(change_s := interval_s - previous_interval_s) < MAX_CHANGE_FRACTION * max(
            interval_s, previous_interval_s
        ):
            self._sample_count = min(self._sample_count + 1, MAX_SAMPLE_COUNT)
            # A second difference has six times the variance of white noise.
            self.sigma_s = math.sqrt(self.sigma_s**2 + (change_s**2 / 6 - self.sigma_s**2) / self._sample_count)
