"""A Kalman filter over travel, speed and acceleration."""

import math
from typing import NamedTuple

from sprayerd.core.events import SpeedSample

# Random walk of a field machine's acceleration, in (m/s²)² per second. It sets the smoothing of noisy sources.
ACCEL_PROCESS_NOISE = 4.0
INITIAL_ACCEL_VAR = 1.0
# A larger acceleration is a step in the signal, and is not extrapolated.
MAX_ACCEL_MPS2 = 6.0
NOISE_TIME_CONSTANT_S = 1.0
MIN_NOISE_VAR = 1e-12


class SpeedEstimate(NamedTuple):
    """The covariances are named by their pair of travel (x), speed (v) and acceleration (a)."""

    speed_mps: float
    accel_mps2: float = 0.0
    vv: float = 0.0
    va: float = 0.0
    aa: float = INITIAL_ACCEL_VAR
    xv: float = 0.0
    xa: float = 0.0
    # Exponentially decaying sums of the sample intervals and of the inverse noise variances.
    interval_sum_s: float = 0.0
    inverse_variance_sum: float = 0.0

    @classmethod
    def from_sample(cls, sample: SpeedSample) -> SpeedEstimate:
        return cls(sample.speed_mps, vv=sample.noise_mps**2)

    def apply_sample(self, sample: SpeedSample, step_s: float) -> tuple[float, SpeedEstimate]:
        """Return the distance travelled and the new estimate. Noiseless samples are interpolated linearly."""
        noise_var, decay = sample.noise_mps**2, math.exp(-step_s / NOISE_TIME_CONSTANT_S)
        sums = (
            self.interval_sum_s * decay + step_s,
            self.inverse_variance_sum * decay + 1 / max(noise_var, MIN_NOISE_VAR),
        )
        aa = self.aa + ACCEL_PROCESS_NOISE * step_s
        va = self.va + aa * step_s
        vv = self.vv + (self.va + va) * step_s
        xa = self.xa + (self.va + va) / 2 * step_s
        xv = self.xv + (self.vv + self.va * step_s / 2 + xa) * step_s
        innovation_mps = sample.speed_mps - self.speed_mps - self.accel_mps2 * step_s
        travel_gain, speed_gain, accel_gain = xv / (vv + noise_var), vv / (vv + noise_var), va / (vv + noise_var)
        prior_weight = 1 - speed_gain
        covariances = (
            vv * prior_weight,
            va * prior_weight,
            max(0.0, aa - accel_gain * va),
            xv * prior_weight,
            xa - travel_gain * va,
        )
        if sample.speed_mps == 0:  # zero speed bypasses the filter
            # Extrapolate a sensor's deceleration to rest, which may precede this sample. A log is interpolated
            # linearly.
            is_braking = noise_var and self.speed_mps * self.accel_mps2 < 0
            moving_s = min(step_s, -self.speed_mps / self.accel_mps2) if is_braking else step_s
            return self.speed_mps * moving_s / 2, SpeedEstimate(0.0, 0.0, *covariances, *sums)
        speed_mps = sample.speed_mps - prior_weight * innovation_mps
        accel_mps2 = self.accel_mps2 + accel_gain * innovation_mps
        if abs(accel_mps2) > MAX_ACCEL_MPS2 or speed_mps * sample.speed_mps < 0:
            speed_mps, accel_mps2 = sample.speed_mps, 0.0
            distance_m = (self.speed_mps + speed_mps) / 2 * step_s
        else:
            distance_m = (self.speed_mps + self.accel_mps2 * step_s / 2) * step_s + travel_gain * innovation_mps
        return distance_m, SpeedEstimate(speed_mps, accel_mps2, *covariances, *sums)

    def compute_travel_variance(self, measured_s: float, prediction_s: float) -> float:
        """Return the variance of the travel over `measured_s` of samples followed by `prediction_s` of prediction."""
        measured_var = (
            measured_s * self.interval_sum_s / self.inverse_variance_sum if self.inverse_variance_sum else 0.0
        )
        prediction_var = self.vv * prediction_s**2 + self.va * prediction_s**3 + self.aa * prediction_s**4 / 4
        return max(0.0, measured_var + prediction_var + ACCEL_PROCESS_NOISE * prediction_s**5 / 20)
