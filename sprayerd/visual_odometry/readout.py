"""Estimates a rolling shutter's readout time.

The shutter stretches the ground's motion in the image by the readout time times the scan rate: the frame heights that
the ground crosses each second. At one speed that looks like a change of height, so only a change of speed measures it.
"""

import math

import numpy as np

MEAN_TIME_CONSTANT_S = 3.0
MIN_RATE_CHANGE = 0.1  # fraction of the mean scan rate; a smaller change may be the speed source's noise
MIN_RATIO_NOISE = 0.02  # allows for errors that last several samples
MAX_RATIO_NOISE = 0.04  # noisier ratios would bias the mean
PRIOR_SIGMAS_S = np.array([0.02, 0.1])  # of the readout time, and of the error in the speed source's lag
MIN_SIGMA_S = 0.0025  # older ratios are then discounted: an uncorrected shutter biases them
SIGNIFICANT_SIGMAS = 3.0
MAX_READOUT_S = 0.05
MAX_CHANGE_PER_S = 0.01  # a step would look like an acceleration to the pose filter


class ReadoutEstimator:
    def __init__(self) -> None:
        self.readout_s = 0.0
        self._information, self._weighted_sum = np.diag(PRIOR_SIGMAS_S**-2), np.zeros(2)
        self.restart()

    def restart(self) -> None:
        """The image's scale has changed, so earlier ratios cannot be compared with later ones."""
        self._means, self._mean_duration_s, self._previous_s = np.zeros(3), 0.0, math.nan

    def add_ratio(self, at_s: float, ratio: float, noise: float, scan_rate_hz: float, accel_per_s: float) -> None:
        """`ratio` is the image's speed over the source's, and `accel_per_s` the acceleration over the speed."""
        if abs(scan_rate_hz) * MAX_READOUT_S >= 1 or noise > MAX_RATIO_NOISE:
            return
        step_s = min(at_s - self._previous_s, 1.0) if self._mean_duration_s else 0.1
        self._previous_s, self._mean_duration_s = at_s, min(self._mean_duration_s + step_s, MEAN_TIME_CONSTANT_S)
        values = np.array([scan_rate_hz, accel_per_s, math.log(ratio * (1 + self.readout_s * scan_rate_hz))])
        self._means += (values - self._means) * step_s / self._mean_duration_s
        deviations = values - self._means
        if abs(deviations[0]) > MIN_RATE_CHANGE * abs(self._means[0]):
            weighted = deviations[:2] / max(noise, MIN_RATIO_NOISE) ** 2 * min(1.0, step_s / 0.1)
            self._information += np.outer(weighted, deviations[:2])
            self._weighted_sum += weighted * deviations[2]
            if (surplus := self._information[0, 0] * MIN_SIGMA_S**2) > 1:
                self._information, self._weighted_sum = self._information / surplus, self._weighted_sum / surplus
        covariance = np.linalg.inv(self._information)
        estimate_s = float(covariance[0] @ self._weighted_sum)
        if abs(estimate_s) < SIGNIFICANT_SIGMAS * math.sqrt(covariance[0, 0]) or abs(estimate_s) > MAX_READOUT_S:
            estimate_s = 0.0
        max_change_s = MAX_CHANGE_PER_S * step_s
        self.readout_s += min(max(estimate_s - self.readout_s, -max_change_s), max_change_s)
