"""A Kalman filter of the images' scale, and of the boom's fore-and-aft deflection, from the speed source.

The boom flexes against the machine as a damped oscillator, so only its mean speed is the speed source's.
"""

import math

import numpy as np

from sprayerd.visual_odometry.birds_eye_view import FloatValues

SCALE, DEFLECTION, DEFLECTION_RATE = range(3)
DEFLECTION_RATE_RPS, DEFLECTION_DAMPING = 4.5, 0.3
# The deflection's rate is at least this fraction of the speed, with this decay, until its amplitude is measured.
INITIAL_RATE_FRACTION, INITIAL_RATE_DECAY_S = 0.08, 0.45
AMPLITUDE_TIME_CONSTANT_S, MAX_SAMPLE_WEIGHT_S = 3.0, 0.1
MIN_DECORRELATION = 0.01
CHANGE_VARIANCE_GAIN = 3.0  # a slower swing than the model's changes less between samples
# Corrections of one sign mean that the scale drifts faster than the surface explains, as with an uncalibrated lens.
DRIFT_TIME_CONSTANT_S, DRIFT_VARIANCE_M = 4.0, 8.0
SETTLED_SIGMA = 0.015
WRONG_HEIGHT_ERROR = 0.15  # a larger first relative error widens the prior of the scale


class ScaleFilter:
    """Each update returns the factor by which to correct the scale, so the state's scale error is always zero."""

    def __init__(self, sigma: float) -> None:
        self._variances = np.zeros(2)
        self._previous_excess_mps = math.nan
        self._state, self._covariance = np.zeros(3), np.diag([sigma**2, 0, 0])
        self._weight_s, self._drift_per_m = 0.0, 0.0

    @property
    def sigma(self) -> float:
        return math.sqrt(max(0.0, self._covariance[SCALE, SCALE]))

    @property
    def excess_variance(self) -> float:
        """That of the speed source around the images' speed."""
        return float(self._variances.min())

    def add_variance(self, variance: float) -> None:
        self._covariance[SCALE, SCALE] += variance

    def update_scale(self, relative_error: float, variance: float) -> float:
        return self._update(np.array([1.0, 0, 0]), relative_error, variance)

    def update_speed(self, step_s: float, camera_mps: float, excess_mps: float, variance: float) -> float:
        """Apply the speed source's excess over the images' speed, measured `step_s` after the previous one."""
        if not self._weight_s and abs(excess_mps / camera_mps) > WRONG_HEIGHT_ERROR:
            self.add_variance(2 * (excess_mps / camera_mps) ** 2)
        weight_s = min(step_s, MAX_SAMPLE_WEIGHT_S)
        self._weight_s = min(self._weight_s + weight_s, AMPLITUDE_TIME_CONSTANT_S)
        transition = _build_transition(step_s)
        # The excess overstates the amplitude by the scale's error, and its change by the noise of the speed.
        change_mps = excess_mps - self._previous_excess_mps
        decorrelation = max(2 * (1 - transition[DEFLECTION_RATE, DEFLECTION_RATE]), MIN_DECORRELATION)
        estimates = np.array([excess_mps**2, CHANGE_VARIANCE_GAIN * change_mps**2 / decorrelation])
        self._variances += weight_s / self._weight_s * np.nan_to_num(estimates - self._variances)
        initial_mps = INITIAL_RATE_FRACTION * camera_mps * math.exp((weight_s - self._weight_s) / INITIAL_RATE_DECAY_S)
        rate_variance = max(self.excess_variance - variance / 2, initial_mps**2)
        stationary = np.diag([0, rate_variance / DEFLECTION_RATE_RPS**2, rate_variance])
        self._state = transition @ self._state
        self._covariance = transition @ (self._covariance - stationary) @ transition.T + stationary
        distance_m = max(abs(camera_mps) * step_s, 1e-2)
        self.add_variance(DRIFT_VARIANCE_M * self._drift_per_m**2 * distance_m)
        factor = self._update(np.array([camera_mps, 0, -1]), excess_mps, variance)
        self._previous_excess_mps = excess_mps - (factor - 1) * camera_mps
        if self.sigma < SETTLED_SIGMA:
            gain = min(1.0, step_s / DRIFT_TIME_CONSTANT_S)
            self._drift_per_m += gain * (math.log(factor) / distance_m - self._drift_per_m)
        return factor

    def _update(self, jacobian: FloatValues, measurement: float, variance: float) -> float:
        column = self._covariance @ jacobian
        gains = column / (jacobian @ column + variance)
        self._state += gains * (measurement - jacobian @ self._state)
        self._covariance -= np.outer(gains, column)
        correction, self._state[SCALE] = float(self._state[SCALE]), 0.0
        return min(max(1 + correction, 0.5), 2.0)


def _build_transition(step_s: float) -> FloatValues:
    decay_per_s = DEFLECTION_DAMPING * DEFLECTION_RATE_RPS
    rate_rps = math.sqrt(DEFLECTION_RATE_RPS**2 - decay_per_s**2)
    generator = np.array([[decay_per_s, 1], [-(DEFLECTION_RATE_RPS**2), -decay_per_s]]) / rate_rps
    transition = np.eye(3)
    transition[DEFLECTION:, DEFLECTION:] = math.exp(-decay_per_s * step_s) * (
        math.cos(rate_rps * step_s) * np.eye(2) + math.sin(rate_rps * step_s) * generator
    )
    return transition
