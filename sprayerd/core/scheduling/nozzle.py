"""One nozzle and its valve, and the speed estimates for its dose limits."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from sprayerd.core.scheduling.motion import Motion


class SpeedEnvelope(NamedTuple):
    expected: Motion
    lower_bound: Motion | None = None  # the speed if unobserved braking has begun
    # While the machine passes through a stop, a speed from `creep_mps` to `standstill_mps` counts as `standstill_mps`.
    creep_mps: float = math.inf
    standstill_mps: float = 0.0

    def predict_speed_mps(self, at_s: float) -> float:
        speed_mps = self.expected.predict_speed_mps(at_s)
        if self.lower_bound:
            speed_mps = min(speed_mps, self.lower_bound.predict_speed_mps(at_s))
        return self.standstill_mps if self.creep_mps <= speed_mps < self.standstill_mps else speed_mps

    def find_interval_above(self, speed_mps: float) -> tuple[float, float]:
        """Return the start and end of the time interval in which `predict_speed_mps` is at least `speed_mps`."""
        if speed_mps <= self.standstill_mps:
            speed_mps = min(speed_mps, self.creep_mps)
        from_s, until_s = self.expected.find_interval_above(speed_mps)
        if self.lower_bound:
            until_s = min(until_s, self.lower_bound.find_interval_above(speed_mps)[1])
        return from_s, until_s


DOSE_HEADROOM = 1.05  # `overdose_mps` over the speed at which an open valve gives the maximum dose
# The deceleration that may begin just after any speed sample, unobserved until the next.
UNOBSERVED_BRAKING_MPS2 = 1.0
# The predicted loss of speed before the next sample that counts as deceleration: this many sigmas, plus a floor.
DECELERATION_SIGMAS, MIN_SPEED_LOSS_MPS = 3.0, 0.02
# A sample that covers the start of braking shows only part of the deceleration: allow for this much more, to a limit.
ONSET_GAIN, HARD_BRAKING_MPS2 = 3.0, 2.0
SLACK_FRACTION = 0.95  # of the dose range that the allowance may use; the rest is for a sample that arrives late
MAX_METERED_SLACK_FRACTION = 0.5  # of the speed
MAX_SAMPLE_AGE_S = 7.5  # above any sensor's interval; a sparser log has nominal speeds, and no allowance
# Through a stop, spans are followed below `standstill_mps` if that range is crossed in this time, down to this speed.
MAX_CREEP_S, MIN_CREEP_MPS = 1.5, 0.02
MAX_CREEP_SAMPLE_AGE_S = 0.3  # a sensor's older sample cannot predict the stop time
STOPPING_SIGMAS, STARTING_SIGMAS = 2.0, 6.0  # of the speed's noise; drift at a standstill must not count as a start


class MeteringCycle(NamedTuple):
    flow_s: float
    dry_m: float


@dataclass(frozen=True)
class Metering:
    """Pulse-width modulation that maintains the target dose at low speed."""

    target_mps: float  # the speed at which an open valve gives the target dose
    pattern_m: float  # the length of the spray pattern along the track, over which pulses blend
    max_frequency_hz: float


@dataclass(frozen=True)
class Nozzle:
    right_m: float
    width_m: float
    ahead_m: float = 0.0
    open_s: float = 0.0
    close_s: float = 0.0
    flight_s: float = 0.0
    min_pulse_s: float = 0.01  # both between commands
    min_gap_s: float = 0.01
    flow_lps: float = 0.0  # 0 if unknown
    standstill_mps: float = 0.14  # a lower speed counts as a standstill
    overdose_mps: float = 0.0  # below this speed an open valve exceeds the maximum dose
    underdose_mps: float = math.inf
    metering: Metering | None = None
    target_mps: float = 0.0  # the speed at which an open valve gives the target dose; 0 if the job sets none
    pattern_m: float = 0.0  # the length of the spray pattern along the track
    edge_error_s: float = 0.0  # how much earlier the driver's link may open the valve, or later close it

    @cached_property
    def on_lag_s(self) -> float:
        """The delay from the command to the first liquid on the ground."""
        return self.open_s + self.flight_s

    @cached_property
    def off_lag_s(self) -> float:
        return self.close_s + self.flight_s

    @cached_property
    def min_flow_s(self) -> float:
        return max(0.0, self.min_pulse_s - self.open_s + self.close_s)

    @cached_property
    def min_dry_s(self) -> float:
        return max(0.0, self.min_gap_s + self.open_s - self.close_s)

    @cached_property
    def min_speed_mps(self) -> float:
        """The valve stays closed below this."""
        return self.standstill_mps if self.metering else max(self.standstill_mps, self.overdose_mps)

    def with_rate(self, rate_ratio: float) -> Nozzle:
        """Return this nozzle metered for `DoseSetting.rate_ratio`."""
        if not (rate_ratio and self.metering):
            return self
        target_mps = max(self.underdose_mps / rate_ratio, self.overdose_mps)
        return replace(self, target_mps=target_mps, metering=replace(self.metering, target_mps=target_mps))

    def compute_blanket_cycle(self, blanket_ratio: float, speed_mps: float) -> MeteringCycle:
        """An integer number of cycles fits in `pattern_m`, so the pulses blend to an even dose."""
        assert self.metering
        pattern_flow_s = self.pattern_m * blanket_ratio / self.underdose_mps
        max_cycle_count = min(
            self.pattern_m * self.metering.max_frequency_hz / speed_mps, pattern_flow_s / max(self.min_flow_s, 1e-3)
        )
        cycle_count = max(1, math.floor(max_cycle_count))
        flow_s = pattern_flow_s / cycle_count
        return MeteringCycle(flow_s, max(0.0, self.pattern_m / cycle_count - flow_s * speed_mps))

    def get_speed_envelope(self, axle: Motion) -> SpeedEnvelope:
        """Return the speed estimate for the interlocks."""
        if self.overdose_mps:
            return (
                SpeedEnvelope(axle.get_slowest_point_motion(self.right_m))
                if self.metering
                else self.get_open_valve_envelope(axle)
            )
        expected = axle.get_point_motion(self.right_m)
        is_in_stop = min(axle.braked_from_mps, abs(axle.accel_mps2) * MAX_CREEP_S) >= self.standstill_mps
        if not is_in_stop or (axle.speed_noise_mps and axle.max_age_s > MAX_CREEP_SAMPLE_AGE_S):
            return SpeedEnvelope(expected)
        noise_mps = (STOPPING_SIGMAS if axle.accel_mps2 < 0 else STARTING_SIGMAS) * axle.speed_noise_mps
        return SpeedEnvelope(expected, None, max(MIN_CREEP_MPS, noise_mps), self.standstill_mps)

    def get_open_valve_envelope(self, axle: Motion) -> SpeedEnvelope:
        """Return the speed that must exceed `overdose_mps` for the valve to stay open. A steady `target_mps` does."""
        slack_mps = self.target_mps - self.overdose_mps / DOSE_HEADROOM
        speed_loss_mps = -axle.accel_mps2 * axle.max_age_s
        is_decelerating = speed_loss_mps > DECELERATION_SIGMAS * axle.speed_noise_mps + MIN_SPEED_LOSS_MPS
        # Without metering the allowance closes the valve, which at a steady speed misses far more than it protects.
        braking_mps2 = UNOBSERVED_BRAKING_MPS2 if self.metering or is_decelerating else 0.0
        bound = self._compute_lower_bound(axle, braking_mps2, slack_mps, DOSE_HEADROOM)
        return SpeedEnvelope(axle.get_slowest_point_motion(self.right_m), bound)

    def get_metering_speed_mps(self, axle: Motion, at_s: float) -> float:
        """Return the speed to pulse for: the expected one, or less where unobserved braking would exceed the dose."""
        assert self.metering
        expected = axle.get_slowest_point_motion(self.right_m)
        speed_mps, max_dose_mps = expected.predict_speed_mps(at_s), self.overdose_mps / DOSE_HEADROOM
        gain = self.metering.target_mps / max_dose_mps
        # If no braking occurs, the reduced dose must still be above the minimum.
        slack_mps = expected.speed_mps * min(1 - max_dose_mps / self.underdose_mps, MAX_METERED_SLACK_FRACTION)
        bound = self._compute_lower_bound(axle, UNOBSERVED_BRAKING_MPS2 - max(0.0, axle.accel_mps2), slack_mps, gain)
        shortfall_m = -bound.accel_mps2 / gain * (at_s - bound.at_s) ** 2 / 2
        if shortfall_m <= (gain - 1) * self.metering.pattern_m / 2:  # the spray pattern averages this out
            return speed_mps
        return min(speed_mps, max(bound.predict_speed_mps(at_s), self.standstill_mps))

    def _compute_lower_bound(self, axle: Motion, braking_mps2: float, slack_mps: float, gain: float) -> Motion:
        """Return `gain` times the lowest speed to allow for. At a steady speed it is at most `slack_mps` lower."""
        expected = axle.get_slowest_point_motion(self.right_m)
        scale = abs(1 - self.right_m * axle.curvature_per_m)
        slack_mps = SLACK_FRACTION * max(0.0, slack_mps) if axle.max_age_s <= MAX_SAMPLE_AGE_S else 0.0
        noise_mps = min(axle.speed_noise_mps, slack_mps)
        horizon_s = max(axle.max_age_s + self.off_lag_s + self.edge_error_s, 1e-3)
        unobserved_mps2 = min(braking_mps2 * scale, (slack_mps - noise_mps) / horizon_s)
        onset_mps2 = min(ONSET_GAIN * axle.braking_onset_mps2 - axle.accel_mps2, HARD_BRAKING_MPS2)
        deceleration_mps2 = max(0.0, unobserved_mps2, onset_mps2 * scale, -expected.accel_mps2)
        speed_mps = max(0.0, expected.speed_mps - noise_mps)
        return Motion(axle.at_s - self.edge_error_s, 0.0, gain * speed_mps, -gain * deceleration_mps2)

    def compute_metering_cycle(self, axle: Motion, at_s: float) -> MeteringCycle | None:
        """Return None if the valve should stay open. An integer number of cycles fits in `pattern_m`."""
        if (
            self.metering is None
            or (speed_mps := axle.get_slowest_point_motion(self.right_m).predict_speed_mps(at_s)) <= 0
        ):
            return None
        target_mps, pattern_m = self.metering.target_mps, self.metering.pattern_m
        dry_fraction = 1 - speed_mps / target_mps
        max_cycle_count = min(
            pattern_m * self.metering.max_frequency_hz / speed_mps,
            pattern_m / target_mps / max(self.min_flow_s, 1e-3),
            pattern_m * dry_fraction / speed_mps / max(self.min_dry_s, 1e-3),
        )
        if max_cycle_count < 1 and self.get_open_valve_envelope(axle).predict_speed_mps(at_s) > self.overdose_mps:
            return None
        cycle_m = pattern_m / max(1, math.floor(max_cycle_count))
        # A lower dose shortens the flow first, as a longer pause could leave dry ground between two patterns.
        metering_mps = self.get_metering_speed_mps(axle, at_s)
        full_flow_s = cycle_m / target_mps
        flow_s = max(full_flow_s * metering_mps / speed_mps, min(self.min_flow_s, full_flow_s))
        return MeteringCycle(flow_s, flow_s * speed_mps * max(0.0, target_mps / metering_mps - 1))
