"""One source's recent samples, with their measured noise and their scale relative to a higher-priority source."""

import bisect
import math
from collections import deque

from sprayerd.core.events import SpeedSample

MAX_SAMPLE_COUNT = 128
RATE_SAMPLE_COUNT = 8

# Scatter is a sample's residual from the parabola through the previous three. Its median rejects changes of
# acceleration. Samples further apart than this are not used.
MAX_SCATTER_STEP_S = 0.26
MAX_SCATTER_COUNT, MIN_SCATTER_COUNT, SCATTER_UPDATE_COUNT = 100, 20, 10
SIGMAS_PER_MEDIAN = 1.48
MIN_SCATTER_MPS = 0.004
SCATTER_OVERRIDE_RATIO = 1.5  # the scatter replaces the nominal noise above this ratio

INITIAL_RATIO_NOISE = 0.05
RATIO_PROCESS_NOISE = 1e-5  # variance per second
MIN_RATIO, MAX_RATIO = 0.5, 2.0
MIN_COMPARISON_SPEED_MPS = 0.3
# Drift is a residual that is correlated between consecutive comparisons, as when the boom bounces under a camera.
DRIFT_TIME_CONSTANT_S = 3.0
DRIFT_CORRELATION_S = 0.4
DRIFT_NOISE_FLOOR = 0.3  # fraction of the noise variance


class SpeedStream:
    def __init__(self, first_sample: SpeedSample) -> None:
        self.last_sample = first_sample  # plausible or not
        self.valid_until_s = -math.inf
        self.sign = 1.0  # of the last nonzero speed
        self.ratio = 1.0  # reference speed / this source's speed
        self.drift_mps = 0.0
        self._samples: list[SpeedSample] = []
        self._times_s: list[float] = []
        self._scatters_mps: deque[float] = deque(maxlen=MAX_SCATTER_COUNT)
        self._scatter_count = 0
        self._scatter_mps = 0.0
        self._ratio_var = INITIAL_RATIO_NOISE**2
        self._compared_s = -math.inf
        self._residual_mps = self._drift_var = 0.0

    def add_sample(self, sample: SpeedSample) -> None:
        index = bisect.bisect(self._times_s, sample.measured_s)
        self._samples.insert(index, sample)
        self._times_s.insert(index, sample.measured_s)
        del self._samples[:-MAX_SAMPLE_COUNT], self._times_s[:-MAX_SAMPLE_COUNT]
        if sample.speed_mps:
            self.sign = math.copysign(1, sample.speed_mps)
            self._measure_scatter()

    @property
    def interval_s(self) -> float:
        recent_s = self._times_s[-RATE_SAMPLE_COUNT:]
        return (recent_s[-1] - recent_s[0]) / (len(recent_s) - 1) if len(recent_s) > 1 else math.inf

    @property
    def ratio_noise(self) -> float:
        return math.sqrt(self._ratio_var) if self._compared_s > -math.inf else 0.0

    def get_noise_mps(self, sample: SpeedSample) -> float:
        return self._scatter_mps if self._scatter_mps > SCATTER_OVERRIDE_RATIO * sample.noise_mps else sample.noise_mps

    def compute_drift_noise_mps(self) -> float:
        """Return the white noise that would cause the same odometry error as the drift."""
        return self.drift_mps * math.sqrt(DRIFT_CORRELATION_S / min(max(self.interval_s, 1e-3), DRIFT_CORRELATION_S))

    def find_sample_after(self, at_s: float) -> SpeedSample:
        """Return the first sample measured at or after `at_s`, or else the newest."""
        return self._samples[min(bisect.bisect_left(self._times_s, at_s), len(self._samples) - 1)]

    def compare_with(self, reference: SpeedStream) -> None:
        """Update the ratio from each new sample of `reference` that lies between two samples of this stream."""
        first_index = bisect.bisect(reference._times_s, max(self._compared_s, self._times_s[0]))
        for sample in reference._samples[first_index : bisect.bisect(reference._times_s, self._times_s[-1])]:
            index = bisect.bisect_left(self._times_s, sample.measured_s)
            earlier, later = self._samples[index - 1], self._samples[index]
            span_s = later.measured_s - earlier.measured_s
            if span_s <= earlier.timeout_s:
                fraction = (sample.measured_s - earlier.measured_s) / span_s
                speed_mps = abs(earlier.speed_mps + fraction * (later.speed_mps - earlier.speed_mps))
                noise_var = reference.get_noise_mps(sample) ** 2 + self.get_noise_mps(later) ** 2 + MIN_SCATTER_MPS**2
                self._update_ratio(sample.measured_s, speed_mps, abs(sample.speed_mps) * reference.ratio, noise_var)

    def _update_ratio(self, at_s: float, speed_mps: float, reference_mps: float, noise_var: float) -> None:
        step_s, self._compared_s = min(at_s - self._compared_s, 1.0), at_s
        if max(speed_mps, reference_mps) < MIN_COMPARISON_SPEED_MPS:
            return
        residual_mps = reference_mps - self.ratio * speed_mps
        self._drift_var += (residual_mps * self._residual_mps - self._drift_var) * step_s / DRIFT_TIME_CONSTANT_S
        self._residual_mps = residual_mps
        self.drift_mps = math.sqrt(max(0.0, self._drift_var - DRIFT_NOISE_FLOOR * noise_var))
        self._ratio_var = min(self._ratio_var + RATIO_PROCESS_NOISE * step_s, INITIAL_RATIO_NOISE**2)
        if MIN_RATIO * speed_mps < reference_mps < MAX_RATIO * speed_mps:
            gain = self._ratio_var * speed_mps / (self._ratio_var * speed_mps**2 + noise_var + self.drift_mps**2)
            self.ratio += gain * residual_mps
            self._ratio_var *= 1 - gain * speed_mps

    def _measure_scatter(self) -> None:
        times_s, samples = self._times_s[-4:], self._samples[-4:]
        if len(set(times_s)) < 4 or times_s[-1] - times_s[0] > 3 * MAX_SCATTER_STEP_S:
            return
        weights = [1 / math.prod(sample_s - at_s for at_s in times_s if at_s != sample_s) for sample_s in times_s]
        weighted_sum = sum(weight * sample.speed_mps for weight, sample in zip(weights, samples, strict=True))
        self._scatters_mps.append(abs(weighted_sum) / math.hypot(*weights))
        self._scatter_count += 1
        if self._scatter_count >= MIN_SCATTER_COUNT and self._scatter_count % SCATTER_UPDATE_COUNT == 0:
            scatter_mps = SIGMAS_PER_MEDIAN * sorted(self._scatters_mps)[len(self._scatters_mps) // 2]
            self._scatter_mps = scatter_mps if scatter_mps > MIN_SCATTER_MPS else 0.0
