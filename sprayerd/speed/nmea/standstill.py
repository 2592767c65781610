"""Distinguishes a slow machine from a GNSS receiver that drifts at a standstill.

Drift is bounded in speed and in distance, and motion is not. Noise estimates may delay a detection only within those
bounds, so no history of samples can suppress motion. Vectors are complex: north plus 1j times east.
"""

import cmath
import math
from collections import deque
from dataclasses import dataclass
from itertools import islice, takewhile
from statistics import fmean, median

from sprayerd.speed.nmea.position_velocity import Velocity, compute_offset_m
from sprayerd.speed.nmea.sentences import GeoPosition

MAX_DRIFT_MPS = 1.0
MAX_DRIFT_M, MAX_RTK_DRIFT_M, RTK_ACCURACY_M = 1.6, 0.5, 0.1
# Within those bounds, motion must exceed a multiple of the median speed at rest.
DRIFT_MEDIAN_FACTOR, MIN_BASELINE_SAMPLES, MIN_BASELINE_S = 5.0, 3, 0.85
DRIVING_MPS, CREEP_MPS = 0.45, 0.25
CREEP_DISTANCE_M, UNCALIBRATED_CREEP_DISTANCE_M = 0.25, 0.5
CREEP_MEAN_S, MIN_CREEP_MEAN_MPS, CREEP_DIP_FRACTION = 2.5, 0.22, 0.5
STEADY_TOLERANCE = 0.25  # RMS deviation of the velocity, as a fraction of its mean
START_SIGMAS, STOP_SIGMAS, JITTER_SIGMAS = 4.0, 2.0, 6.0
MIN_JITTER_SAMPLES = 6
MAX_JITTER_M = 1.0  # at 1 Hz, turns inflate the jitter estimate
MIN_COURSE_COSINE = math.cos(math.radians(50))
SINGLE_SAMPLE_INTERVAL_S = 0.5  # at shorter intervals, one fast sample is treated as an outlier
STALL_WINDOW_S, STALL_FRACTION, MATCH_FRACTION = 0.95, 0.35, 0.7
UNCONFIRMED_SPEED_FRACTION = 0.25  # of the confirmed speed; slower samples before a start may be drift
MIN_RAMP_ACCEL_MPS2 = 0.2  # a start or stop with lower acceleration is not extrapolated
MAX_RESOLUTION_M = 0.5  # coarser positions cannot confirm a low speed
POSITION_TIMEOUT_S = 3.0
HISTORY_S, MAX_SAMPLES, JITTER_SAMPLE_COUNT = 20.0, 1000, 60
HALF_NORMAL_MEDIAN = 0.6745


@dataclass(slots=True)
class _Sample:
    time_s: float
    speed_mps: float
    direction: complex  # unit vector; 0 without a course
    odometer_m: float = 0.0  # integral of the reported speed
    position: complex | None = None
    is_moving: bool = False
    is_stalled: bool = False
    may_be_drift: bool = True

    @property
    def velocity(self) -> complex:
        return self.speed_mps * (self.direction or 1)


class StandstillDetector:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=MAX_SAMPLES)  # newest first
        self._positions: deque[complex] = deque(maxlen=3)
        self._position_time_s = -math.inf
        self._last_position: GeoPosition | None = None
        self._position_residuals_m: deque[float] = deque(maxlen=JITTER_SAMPLE_COUNT)

    @property
    def jitter_m(self) -> float:
        """Standard deviation of the positions about a smooth path."""
        return median(self._position_residuals_m or [0.0]) / HALF_NORMAL_MEDIAN

    @property
    def has_measured_jitter(self) -> bool:
        return len(self._position_residuals_m) >= MIN_JITTER_SAMPLES

    def discard_positions(self) -> None:
        """Call when the next position may be offset from the earlier ones."""
        self._positions.clear()
        self._last_position = None
        for sample in self._samples:
            sample.position = None

    def add_position(self, time_s: float, position: GeoPosition) -> None:
        if position.resolution_m > MAX_RESOLUTION_M or time_s <= self._position_time_s:
            return
        positions = self._positions
        positions.append(
            complex(*compute_offset_m(self._last_position, position)) + positions[-1] if self._last_position else 0j
        )
        self._last_position, self._position_time_s = position, time_s
        if len(positions) == 3:
            # The cross-track component of the second difference is unaffected by braking and acceleration.
            oldest, middle, newest = positions
            residual = (oldest - 2 * middle + newest) * cmath.rect(1, -cmath.phase(newest - oldest))
            self._position_residuals_m.append(abs(residual.imag) / math.sqrt(6))
        if self._samples and self._samples[0].time_s == time_s:
            self._samples[0].position = positions[-1]

    def is_undecidable(self, velocity: Velocity) -> bool:
        """Whether `velocity`, a difference of positions, is too fast for drift but may be jitter not yet measured."""
        return (
            not self.has_measured_jitter
            and velocity.speed_mps > MAX_DRIFT_MPS
            and 2 * velocity.age_s * velocity.speed_mps < MAX_JITTER_M
        )

    def detect_motion(self, time_s: float, velocity: Velocity, noise_mps: float, accuracy_m: float | None) -> bool:
        """`time_s` is the time of the fix, and `noise_mps` the nominal standard deviation of the speed."""
        direction = 0j if velocity.course_deg is None else cmath.rect(1, math.radians(velocity.course_deg))
        sample, samples = _Sample(time_s, velocity.speed_mps, direction), self._samples
        if time_s == self._position_time_s and self._positions:
            sample.position = self._positions[-1]
        while samples and time_s - samples[-1].time_s > HISTORY_S:
            samples.pop()
        previous = samples[0] if samples else None
        if previous:
            mean_mps = (previous.speed_mps + sample.speed_mps) / 2
            sample.odometer_m = previous.odometer_m + mean_mps * (time_s - previous.time_s)
        samples.appendleft(sample)
        if previous and not previous.may_be_drift and sample.speed_mps < previous.speed_mps:
            sample.may_be_drift = False  # the end of braking
        was_moving = previous is not None and previous.is_moving
        if sample.speed_mps <= (STOP_SIGMAS if was_moving else START_SIGMAS) * noise_mps:
            return False
        # A speed that is a difference of positions includes their jitter.
        is_jitter = 0 < 2 * velocity.age_s * sample.speed_mps < self._get_jitter_limit_m()
        run = self._get_run(STOP_SIGMAS * noise_mps)
        max_drift_m = MAX_RTK_DRIFT_M if accuracy_m is not None and accuracy_m < RTK_ACCURACY_M else MAX_DRIFT_M
        if sample.speed_mps > MAX_DRIFT_MPS and not is_jitter and (not previous or previous.speed_mps > DRIVING_MPS):
            sample.is_moving = True
        elif self._has_stalled(run):
            sample.is_stalled = True
        else:
            sample.is_moving = _has_continued(run) or self._has_started(run, is_jitter, max_drift_m)
        if sample.is_moving and (
            sample.speed_mps > MAX_DRIFT_MPS
            or sample.odometer_m - run[-1].odometer_m > max_drift_m
            or not run[-1].may_be_drift
        ):
            # A run beyond the bounds of drift must not raise the drift estimate, nor must its unconfirmed start.
            for run_sample in run:
                run_sample.may_be_drift = False
        return sample.is_moving

    def measure_unconfirmed_travel(self) -> tuple[float, float]:
        """Return the distance and duration of the start or stop that the newest sample confirms, or zeros."""
        samples = self._samples
        if len(samples) < 2 or samples[0].is_moving == samples[1].is_moving:
            return 0.0, 0.0
        return self._measure_start() if samples[0].is_moving else self._measure_stop()

    def _measure_start(self) -> tuple[float, float]:
        end, *earlier = self._get_run(UNCONFIRMED_SPEED_FRACTION * self._samples[0].speed_mps)
        window = [end, *takewhile(lambda sample: not (sample.is_moving or sample.is_stalled), earlier)]
        start = window[-1]
        distance_m, duration_s = end.odometer_m - start.odometer_m, end.time_s - start.time_s
        if start.position is not None and end.position is not None:
            distance_m = min(distance_m, max(0.0, self._compute_advance_m(start, end)) / MATCH_FRACTION)
        accels_mps2 = (
            (sample.speed_mps - start.speed_mps) / (sample.time_s - start.time_s)
            for sample in (end, *window[-2:])
            if sample.time_s > start.time_s
        )
        if distance_m and (accel_mps2 := max(accels_mps2, default=0.0)) > MIN_RAMP_ACCEL_MPS2:
            # Extrapolate back to rest, through the speeds that cannot be distinguished from drift.
            ramp_s = min(start.speed_mps, CREEP_MPS) / accel_mps2
            return distance_m + accel_mps2 * ramp_s**2 / 2, duration_s + ramp_s
        return distance_m, duration_s

    def _measure_stop(self) -> tuple[float, float]:
        """Extrapolate the braking below `CREEP_MPS`, which is reported as a standstill."""
        end, previous = self._samples[0], self._samples[1]
        *_, start = takewhile(lambda sample: end.time_s - sample.time_s < SINGLE_SAMPLE_INTERVAL_S, self._samples)
        speed_loss_mps, braking_s = start.speed_mps - end.speed_mps, end.time_s - start.time_s
        if end.speed_mps > CREEP_MPS or speed_loss_mps <= MIN_RAMP_ACCEL_MPS2 * braking_s:
            return 0.0, 0.0
        remaining_m = end.speed_mps**2 * braking_s / speed_loss_mps / 2
        return end.odometer_m - previous.odometer_m + remaining_m, end.time_s - previous.time_s

    def _get_jitter_limit_m(self) -> float:
        return min(JITTER_SIGMAS * math.sqrt(2) * self.jitter_m, MAX_JITTER_M)

    def _has_positions(self) -> bool:
        return self._samples[0].time_s - self._position_time_s < POSITION_TIMEOUT_S

    def _get_run(self, min_speed_mps: float) -> list[_Sample]:
        """Return the latest consecutive samples above `min_speed_mps` that share a course, newest first."""
        run, course = [self._samples[0]], self._samples[0].direction
        for sample in islice(self._samples, 1, None):
            alignment = (sample.direction * course.conjugate()).real
            if sample.speed_mps <= min_speed_mps or alignment < MIN_COURSE_COSINE * abs(sample.direction * course):
                break
            run.append(sample)
            course += sample.direction
        return run

    def _has_stalled(self, run: list[_Sample]) -> bool:
        """Whether the positions have advanced much less than the reported speed implies."""
        positioned = [sample for sample in islice(self._samples, len(run) + 1) if sample.position is not None]
        if len(positioned) < 2 or not self._last_position or not self._has_positions():
            return False
        end = positioned[0]
        start = next((sample for sample in positioned if end.time_s - sample.time_s > STALL_WINDOW_S), positioned[-1])
        expected_m = end.odometer_m - start.odometer_m
        if not start.may_be_drift and start.time_s < run[-1].time_s:
            # Across a reversal, the travel in the old direction cancels the travel in the new one.
            return False
        return self._compute_advance_m(start, end) < STALL_FRACTION * expected_m - 2 * self._last_position.resolution_m

    def _has_started(self, run: list[_Sample], is_jitter: bool, max_drift_m: float) -> bool:
        latest, earlier = run[0], list(islice(self._samples, len(run), None))
        # The current run may be motion, so only its samples that the positions contradict count as drift.
        drift = [sample for sample in earlier if sample.may_be_drift] + [sample for sample in run if sample.is_stalled]
        drift_mps = DRIFT_MEDIAN_FACTOR * median(sample.speed_mps for sample in drift) if len(drift) > 1 else 0.0
        has_baseline = len(earlier) >= MIN_BASELINE_SAMPLES and earlier[0].time_s - earlier[-1].time_s > MIN_BASELINE_S
        is_calibrated = has_baseline and bool(latest.direction)
        threshold_mps = min(max(drift_mps, DRIVING_MPS), MAX_DRIFT_MPS) if is_calibrated else MAX_DRIFT_MPS
        if latest.speed_mps > threshold_mps and not is_jitter and len(self._samples) > 1:
            is_sparse = latest.time_s - self._samples[1].time_s >= SINGLE_SAMPLE_INTERVAL_S
            is_verifiable = bool(latest.direction) or latest.position is not None
            if (is_sparse and is_verifiable) or (len(run) > 1 and run[1].speed_mps > latest.speed_mps / 2):
                return True
        # The braking distance must not confirm the drift that follows it.
        max_speed_mps = max(CREEP_MPS, latest.speed_mps / MATCH_FRACTION)
        run = list(takewhile(lambda sample: not sample.is_moving or sample.speed_mps <= max_speed_mps, run))
        creep_m = max(CREEP_DISTANCE_M if is_calibrated else UNCALIBRATED_CREEP_DISTANCE_M, self._get_jitter_limit_m())
        if latest.speed_mps > max(drift_mps, CREEP_MPS):
            window = self._find_travel(run, creep_m)
            # A run from a low-noise baseline includes its acceleration, so only the later half must be steady.
            if window and _is_steady(window[: max(2, len(window) // 2)] if is_calibrated else window):
                return True
        return bool(self._find_travel(run, max(max_drift_m, creep_m)))

    def _find_travel(self, run: list[_Sample], distance_m: float) -> list[_Sample]:
        """Return the shortest window of `run` over which the speeds and the positions both cover `distance_m`."""
        has_positions = self._has_positions()
        candidates = [
            (index, sample) for index, sample in enumerate(run) if sample.position is not None or not has_positions
        ]
        for index, start in candidates[1:]:
            end = candidates[0][1]
            expected_m = end.odometer_m - start.odometer_m
            # Without positions or a course, noise cannot be distinguished from a low speed.
            actual_m = self._compute_advance_m(start, end) if has_positions else expected_m * abs(end.direction)
            if actual_m >= distance_m and MATCH_FRACTION * expected_m <= actual_m <= expected_m / MATCH_FRACTION:
                return run[: index + 1]
        return []

    @staticmethod
    def _compute_advance_m(start: _Sample, end: _Sample) -> float:
        step = (end.position or 0j) - (start.position or 0j)
        return (step * end.direction.conjugate()).real if end.direction else abs(step)


def _has_continued(run: list[_Sample]) -> bool:
    """Whether confirmed motion continues. It ends on slowing to below `CREEP_MPS`, where drift could prolong it."""
    if len(run) < 2 or not run[1].is_moving:
        return False
    latest = run[0]
    if latest.speed_mps > CREEP_MPS:
        return True
    # The mean over the run's last seconds prevents noise from ending low-speed motion.
    recent = takewhile(lambda sample: sample.is_moving and run[1].time_s - sample.time_s < CREEP_MEAN_S, run[1:])
    mean_mps = fmean(sample.speed_mps for sample in recent)
    return latest.speed_mps > CREEP_DIP_FRACTION * mean_mps and (
        mean_mps > MIN_CREEP_MEAN_MPS or not run[1].may_be_drift
    )


def _is_steady(samples: list[_Sample]) -> bool:
    mean_velocity = sum(sample.velocity for sample in samples) / len(samples)
    variance = sum(abs(sample.velocity - mean_velocity) ** 2 for sample in samples) / (len(samples) - 1)
    return abs(mean_velocity) > CREEP_MPS and math.sqrt(variance) < STEADY_TOLERANCE * abs(mean_velocity)
