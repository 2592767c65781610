"""Compares the flow meter and the pressure sensor with the valves' fired edges."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.events import LiquidReading, ValveEdgesFired
from sprayerd.core.faults import Fault, FaultRegistry
from sprayerd.core.scheduling.nozzle import Nozzle

FloatArray = NDArray[np.float64]

EDGE_REPORT_DELAY_S = 0.1  # a reading waits this long for the edges of the slowest driver
READING_TIMEOUT_S = 2.0
FAULT_DELAY_S = 1.5
# The measured flow over the expected flow. Below the first, ground does not count as sprayed.
DRY_FLOW_RATIO, MIN_FLOW_RATIO, MAX_FLOW_RATIO = 0.5, 0.8, 1.25
# That ratio is a moving average over this time and this many pulses, whichever takes longer.
RATIO_TIME_CONSTANT_S, RATIO_PULSE_COUNT = 2.0, 20
MIN_PRESSURE_RATIO, MAX_PRESSURE_RATIO = 0.75, 1.33
# Flow this long after every valve has closed is a leak, or fills the lines. A leak ends after this long with no pulse.
IDLE_DELAY_S, LEAK_TIMEOUT_S, MIN_LEAK_PULSE_COUNT = 2.0, 2.0, 10
# The filter of each nozzle's relative flow. The variances grow with each second for which valves are open.
INITIAL_NOZZLE_SIGMA, NOZZLE_VARIANCE_PER_S, COMMON_VARIANCE_PER_S = 0.2, 0.003, 0.0005
# The meter's lag moves liquid between readings. It is fitted, as a multiple of the liquid in this last part of each.
LAG_WINDOW_S = 0.15
# The rest of its error is a sum over pulses, so the variance is proportional to the litres. That factor is measured.
INITIAL_VARIANCE_PER_L, VARIANCE_GAIN = 1e-3, 0.03
BLOCKED_FLOW_RATIO, CLEARED_FLOW_RATIO, BLOCKED_SIGMAS = 0.4, 0.7, 3.5


class NozzleFlowFilter:
    """A Kalman filter of each nozzle's flow over its nominal one, and of the lag. It needs the open nozzles to vary."""

    def __init__(self, nozzle_count: int) -> None:
        self._state = np.append(np.ones(nozzle_count), 0.0)
        self._covariance = np.eye(nozzle_count + 1)
        self._covariance[:-1, :-1] = INITIAL_NOZZLE_SIGMA**2 * (np.eye(nozzle_count) + 1)
        self._variance_per_l, self._previous_tail_l = INITIAL_VARIANCE_PER_L, 0.0

    def update(self, reading: LiquidReading, open_s: FloatArray, expected_l: FloatArray, tail_l: float) -> None:
        """`tail_l` is the part of `expected_l` that flowed in the last LAG_WINDOW_S."""
        jacobian = np.append(expected_l, self._previous_tail_l - tail_l)
        total_l, self._previous_tail_l = expected_l.sum() + self._previous_tail_l, tail_l
        if not total_l:
            return
        self._covariance[:-1, :-1] += np.diag(NOZZLE_VARIANCE_PER_S * open_s) + COMMON_VARIANCE_PER_S * open_s.max()
        total_l += reading.litres_per_pulse
        variance = max(self._variance_per_l * total_l, reading.litres_per_pulse**2 / 6)
        column, innovation_l = self._covariance @ jacobian, (reading.litres or 0.0) - jacobian @ self._state
        innovation_variance = jacobian @ column + variance
        self._state += column * (innovation_l / innovation_variance)
        self._covariance -= np.outer(column, column / innovation_variance)
        measured_variance = innovation_l**2 * variance / innovation_variance
        self._variance_per_l += VARIANCE_GAIN * (measured_variance / total_l - self._variance_per_l)

    def find_blocked_nozzles(self, previous: frozenset[int]) -> frozenset[int]:
        """A nozzle is compared with the upper median, so that an error common to all blocks none."""
        ratios, covariance = self._state[:-1], self._covariance[:-1, :-1]
        reference = max(float(np.sort(ratios)[len(ratios) // 2]), 1e-3)
        variances = covariance.diagonal() - 2 * covariance.mean(axis=0) + covariance.mean()
        is_significant = reference - ratios > BLOCKED_SIGMAS * np.sqrt(variances.clip(0))
        blocked = np.flatnonzero(is_significant & (ratios < BLOCKED_FLOW_RATIO * reference)).tolist()
        return frozenset(blocked).union(index for index in previous if ratios[index] < CLEARED_FLOW_RATIO * reference)


class LeakDetector:
    """Distinguishes a lasting flow with every valve closed from the lines filling as the pump starts."""

    def __init__(self) -> None:
        self._litres, self._first_flow_s, self._last_flow_s = 0.0, math.inf, -math.inf

    def detect_leak(self, reading: LiquidReading, *, is_idle: bool) -> bool:
        if not is_idle or reading.start_s > self._last_flow_s + LEAK_TIMEOUT_S:
            self._litres, self._first_flow_s, self._last_flow_s = 0.0, math.inf, -math.inf
        if is_idle and reading.litres:
            self._litres += reading.litres
            self._first_flow_s, self._last_flow_s = min(self._first_flow_s, reading.end_s), reading.end_s
        is_sustained = self._last_flow_s - self._first_flow_s >= FAULT_DELAY_S
        return is_sustained and self._litres > MIN_LEAK_PULSE_COUNT * reading.litres_per_pulse


class UnmappedLitres(NamedTuple):
    """Liquid that has left the tank, and is on no ground that counts as sprayed."""

    underdosed_l: float  # sprayed at under DRY_FLOW_RATIO
    leaked_l: float


class LiquidMonitor:
    def __init__(self, nozzles: Sequence[Nozzle], faults: FaultRegistry) -> None:
        self.reading: LiquidReading | None = None  # the newest, until it times out
        self.metered_l: float | None = None  # since the start of the run
        self.flow_scale = 1.0  # the actual flow over the nominal one
        self.dry_nozzles: dict[int, Fault] = {}  # their liquid does not reach the ground
        self._nozzles, self._faults = nozzles, faults
        self._nominal_lps = np.array([nozzle.flow_lps for nozzle in nozzles])
        self._flow_starts_s: dict[int, float] = {}
        self._flow_intervals: deque[tuple[int, float, float]] = deque()  # nozzle, start and end
        self._pending: deque[LiquidReading] = deque()
        self._filter: NozzleFlowFilter | None = None
        self._blocked_nozzles: frozenset[int] = frozenset()
        self._measured_sum_l = self._expected_sum_l = self._unattributed_l = self._underdosed_l = 0.0
        self._leak_detector, self._last_open_s = LeakDetector(), -math.inf
        self._flow_ratio = 1.0
        self._deviating_since_s: dict[str, float] = {}

    def add_reading(self, reading: LiquidReading) -> None:
        self.reading = reading
        self._pending.append(reading)
        if reading.litres is not None:
            self.metered_l = (self.metered_l or 0.0) + reading.litres

    def record_edges(self, event: ValveEdgesFired) -> None:
        for at_s, index, on in event.edges:
            if on:
                self._flow_starts_s.setdefault(index, at_s + self._nozzles[index].open_s)
            elif (start_s := self._flow_starts_s.pop(index, None)) is not None:
                self._flow_intervals.append((index, start_s, at_s + self._nozzles[index].close_s))
        while self._flow_intervals and self._flow_intervals[0][2] < event.at_s - READING_TIMEOUT_S:
            self._flow_intervals.popleft()

    def process_readings(self, now_s: float, *, is_armed: bool) -> UnmappedLitres:
        """Return the litres since the last call."""
        while self._pending and now_s >= self._pending[0].end_s + EDGE_REPORT_DELAY_S:
            self._process_reading(self._pending.popleft(), is_armed=is_armed)
        if self.reading and now_s > self.reading.at_s + READING_TIMEOUT_S:
            self.reading = None
        litres = UnmappedLitres(self._underdosed_l, max(0.0, self._unattributed_l))
        self._underdosed_l, self._unattributed_l = 0.0, min(0.0, self._unattributed_l)
        return litres

    def _process_reading(self, reading: LiquidReading, *, is_armed: bool) -> None:
        pressure_ratio = 1.0 if reading.pressure_bar is None else reading.pressure_bar / reading.working_bar
        pressure_scale = 1.0 if math.isnan(pressure_ratio) else math.sqrt(pressure_ratio)  # flow through an orifice
        open_s = self._measure_open_times_s(reading.start_s, reading.end_s)
        expected_l = open_s * self._nominal_lps * pressure_scale
        self._last_open_s = reading.end_s if open_s.any() else self._last_open_s
        is_idle = reading.end_s > self._last_open_s + IDLE_DELAY_S
        if reading.litres is not None and not is_idle:
            self._compare_flow(reading, reading.litres, open_s, expected_l)
        self.flow_scale = pressure_scale * self._flow_ratio

        has_wrong_pressure = is_armed and not MIN_PRESSURE_RATIO < pressure_ratio < MAX_PRESSURE_RATIO
        pressure_detail = (
            "the sensor's signal is out of range"
            if math.isnan(pressure_ratio)
            else f"{reading.pressure_bar or 0:.1f} bar, not {reading.working_bar:g}"
        )
        has_wrong_pressure = self._debounce_deviation("pressure", has_wrong_pressure, reading.end_s)
        self._faults.set_active(Fault.PRESSURE_MISMATCH, has_wrong_pressure, detail=pressure_detail)
        has_wrong_flow = self._debounce_deviation(
            "flow", not MIN_FLOW_RATIO < self._flow_ratio < MAX_FLOW_RATIO, reading.end_s
        )
        has_leak = self._leak_detector.detect_leak(reading, is_idle=is_idle)
        flow_detail = (
            "liquid flows with every valve closed"
            if has_leak
            else f"the meter reads {100 * self._flow_ratio:.0f}% of the expected flow"
        )
        self._faults.set_active(Fault.FLOW_MISMATCH, has_wrong_flow or has_leak, detail=flow_detail)

        self.dry_nozzles = dict.fromkeys(self._blocked_nozzles, Fault.NOZZLE_BLOCKED)
        if self._debounce_deviation("dry", self.flow_scale < DRY_FLOW_RATIO, reading.end_s):
            fault = Fault.FLOW_MISMATCH if self._flow_ratio < pressure_scale else Fault.PRESSURE_MISMATCH
            self.dry_nozzles = dict.fromkeys(range(len(self._nozzles)), fault)
        attributed_l = self._flow_ratio * np.delete(expected_l, list(self.dry_nozzles)).sum()
        remainder_l = float((expected_l.sum() if reading.litres is None else reading.litres) - attributed_l)
        if self.flow_scale < DRY_FLOW_RATIO and not is_idle:
            self._underdosed_l += max(0.0, remainder_l)
        else:
            self._unattributed_l += remainder_l

    def _measure_open_times_s(self, start_s: float, end_s: float) -> FloatArray:
        open_s = np.zeros(len(self._nozzles))
        open_intervals = ((index, from_s, math.inf) for index, from_s in self._flow_starts_s.items())
        for index, from_s, until_s in (*self._flow_intervals, *open_intervals):
            open_s[index] += max(0.0, min(until_s, end_s) - max(from_s, start_s))
        return open_s

    def _compare_flow(self, reading: LiquidReading, litres: float, open_s: FloatArray, expected_l: FloatArray) -> None:
        duration_s, window_l = reading.end_s - reading.start_s, RATIO_PULSE_COUNT * reading.litres_per_pulse
        total_l = float(np.delete(expected_l, list(self._blocked_nozzles)).sum())
        if total_l or not open_s[list(self._blocked_nozzles)].any():  # a cleaned tip, primed alone, is no excess flow
            decay = math.exp(-min(duration_s / RATIO_TIME_CONSTANT_S, max(litres, total_l) / window_l))
            self._measured_sum_l = decay * self._measured_sum_l + litres
            self._expected_sum_l = decay * self._expected_sum_l + total_l
        if max(self._measured_sum_l, self._expected_sum_l) > window_l / 2:
            self._flow_ratio = min(self._measured_sum_l / max(self._expected_sum_l, 1e-9), 2 * MAX_FLOW_RATIO)

        if self._filter is None or self._flow_ratio < DRY_FLOW_RATIO / 2:  # no flow: the tips are unobservable
            self._filter = NozzleFlowFilter(len(self._nozzles))
        tail_l = self._measure_open_times_s(reading.end_s - LAG_WINDOW_S, reading.end_s) @ self._nominal_lps
        self._filter.update(reading, open_s, expected_l, float(tail_l))
        if (blocked := self._filter.find_blocked_nozzles(self._blocked_nozzles)) != self._blocked_nozzles:
            self._blocked_nozzles = blocked
            self._measured_sum_l, self._expected_sum_l, self._flow_ratio = 0.0, 0.0, 1.0  # they were of other nozzles
            numbers = ", ".join(str(index + 1) for index in sorted(blocked))
            self._faults.set_active(Fault.NOZZLE_BLOCKED, False)
            self._faults.set_active(Fault.NOZZLE_BLOCKED, bool(blocked), detail=f"nozzle {numbers}")

    def _debounce_deviation(self, name: str, is_deviating: bool, at_s: float) -> bool:
        if not is_deviating:
            self._deviating_since_s.pop(name, None)
        return is_deviating and at_s - self._deviating_since_s.setdefault(name, at_s) >= FAULT_DELAY_S
