"""Converts one nozzle's spans to the time of its next edge."""

import math
from typing import NamedTuple

from sprayerd.core.scheduling.dose_limiter import DoseLimiter
from sprayerd.core.scheduling.interlock import InterlockResult, evaluate_interlocks
from sprayerd.core.scheduling.motion import Motion
from sprayerd.core.scheduling.nozzle import Nozzle, SpeedEnvelope
from sprayerd.core.scheduling.plan import Edge, Plan
from sprayerd.core.scheduling.sprayed_intervals import MERGE_GAP_M, SprayedIntervals

# A new observation may move the start of the span being sprayed by this much without the valve closing.
SPAN_TOLERANCE_M = 0.011
# Where spans end at the crop, a pulse may run past its span by this much, plus this fraction of its length.
OVERRUN_M, OVERRUN_FRACTION = 0.005, 0.06
# Added to a threshold's crossing time, so that rounding cannot reverse the decision.
EPSILON_S = 1e-6
METERING_ITERATION_COUNT, METERING_TOLERANCE_S = 6, 0.002


class _Landing(NamedTuple):
    """When and where one end of a pulse reaches the ground."""

    at_s: float
    travel_m: float


_NO_LANDING = _Landing(-math.inf, math.inf)  # the start of priming, which doses no span


class ValveTimer:
    def __init__(self, index: int, nozzle: Nozzle) -> None:
        self.index, self.nozzle, self._nominal_nozzle = index, nozzle, nozzle
        self.is_open = False
        self.due_s = math.inf
        self._last_edge_s = -math.inf
        self._sprayed = SprayedIntervals(nozzle.width_m)
        self.planned_motion = self._motion = Motion()  # of the newest plan: its camera's axle, and this nozzle
        self._pulse_start = _NO_LANDING
        self._planned_start_m = math.inf  # `_pulse_start` before any correction; identifies the current span
        self._unconfirmed_pulses: list[tuple[_Landing, _Landing]] = []  # landing after the newest speed sample
        self._is_resuming = False  # from a standstill until the nozzle exceeds `standstill_mps` again
        self._dose_limiter = DoseLimiter(nozzle.metering) if nozzle.metering else None
        self._metered_flow_s = math.inf  # the flow time that metering allows this pulse
        self._pause_m = 0.0  # the dry travel after this pulse
        self._blanket_flow_s = 0.0  # not 0 if this pulse is of the dual mode's blanket
        self._wet_end_m = -math.inf  # where the last pulse ended

    def set_rate(self, rate_ratio: float) -> None:
        self.nozzle = self._nominal_nozzle.with_rate(rate_ratio)
        if self._dose_limiter and self.nozzle.metering:
            self._dose_limiter.set_metering(self.nozzle.metering)

    def schedule_next_edge(self, plan: Plan, leased: bool, now_s: float) -> None:
        """Set `due_s` from the newest plan. An edge already dispatched is not revoked."""
        self._update_motion(plan.get_lane_motion(self.index))
        if not (self.is_open or plan.spans[self.index] or plan.permits.priming or plan.dose.blanket_ratio):
            self.due_s, self._is_resuming = math.inf, False
            return
        now_s = max(now_s, self._last_edge_s)
        envelope = self._get_envelope(plan)
        speed_mps = envelope.predict_speed_mps(now_s)
        # A closed nozzle that is accelerating may schedule for the time at which it reaches `min_speed_mps`.
        if not self.is_open and envelope.expected.accel_mps2 > 0 < envelope.expected.speed_mps:
            speed_mps = max(speed_mps, self.nozzle.min_speed_mps)
        # A camera shows a stop or a reversal before the speed source does.
        if plan.lane_motions and self._motion.predict_speed_mps(now_s + self.nozzle.off_lag_s) <= 0:
            speed_mps = 0.0
        interlock = evaluate_interlocks(plan.permits, self.index, self.nozzle, speed_mps, leased=leased, now_s=now_s)
        if not self.is_open:
            self._blanket_flow_s = 0.0
        if interlock is InterlockResult.SPRAY:
            self.due_s = (self._compute_closing_s if self.is_open else self._compute_opening_s)(plan, envelope, now_s)
            if plan.dose.blanket_ratio and not self.is_open:
                self._insert_blanket_pulse(plan.dose.blanket_ratio, envelope, now_s)
        elif interlock is InterlockResult.PRIME:
            self.due_s = plan.permits.priming_until_s if self.is_open else now_s
        else:
            self.due_s = now_s if self.is_open else math.inf
        if interlock is InterlockResult.STOPPED:
            self._is_resuming = self.nozzle.min_speed_mps == self.nozzle.standstill_mps
        elif interlock is not InterlockResult.SPRAY or envelope.predict_speed_mps(now_s) >= self.nozzle.standstill_mps:
            self._is_resuming = False

    def fire_edge(self, plan: Plan, at_s: float) -> Edge:
        nozzle, motion = self.nozzle, self._motion
        if self.is_open:
            self._wet_end_m = motion.predict_travel_m(at_s + nozzle.off_lag_s)
        if self.is_open and self._blanket_flow_s:
            self._sprayed.add(self._pulse_start.travel_m, self._wet_end_m, 2 * nozzle.pattern_m)
        elif self.is_open:
            if self._pulse_start is not _NO_LANDING:
                # The fan reaches half a pause to either side of a metered pulse, so a run of them doses all its ground.
                end = _Landing(at_s + nozzle.off_lag_s, self._wet_end_m + self._pause_m / 2)
                start_m, _ = self._sprayed.add(self._pulse_start.travel_m, end.travel_m, self._pause_m + MERGE_GAP_M)
                self._unconfirmed_pulses.append((self._pulse_start._replace(travel_m=start_m), end))
            if self._dose_limiter:
                speed_mps = nozzle.get_speed_envelope(plan.motion).predict_speed_mps(at_s)
                self._dose_limiter.record_flow(self._last_edge_s + nozzle.open_s, at_s + nozzle.close_s, speed_mps)
        elif self.index in plan.permits.priming and at_s < plan.permits.priming_until_s:
            self._pulse_start, self._planned_start_m = _NO_LANDING, math.inf
        else:
            self._planned_start_m = motion.predict_travel_m(at_s + nozzle.on_lag_s)
            self._pulse_start = _Landing(at_s + nozzle.on_lag_s, self._planned_start_m)
            self._is_resuming = False
        self.is_open, self._last_edge_s = not self.is_open, at_s
        return Edge(at_s, self.index, self.is_open)

    def _update_motion(self, axle: Motion) -> None:
        if axle != self.planned_motion:
            self.planned_motion, motion = axle, axle.get_point_motion(self.nozzle.right_m)
            if self.is_open or self._unconfirmed_pulses:
                self._correct_sprayed_intervals(self._motion, motion)
            self._motion = motion
            self._sprayed.track_motion(motion)

    def _correct_sprayed_intervals(self, previous: Motion, motion: Motion) -> None:
        """Move the ends of recent pulses from the positions predicted by `previous` to those given by `motion`."""
        error_m = motion.travel_m - previous.predict_travel_m(motion.at_s)

        def correct_landing(landing: _Landing) -> _Landing:
            at_s, travel_m = landing
            if at_s <= previous.at_s:
                return landing
            if at_s >= motion.at_s:
                return _Landing(at_s, travel_m + motion.predict_travel_m(at_s) - previous.predict_travel_m(at_s))
            # An error in acceleration grows with the square of time. Forward travel never passes its end.
            travel_m += error_m * ((at_s - previous.at_s) / (motion.at_s - previous.at_s)) ** 2
            return _Landing(at_s, min(travel_m, motion.travel_m) if motion.speed_mps >= 0 else travel_m)

        if self.is_open:
            self._pulse_start = correct_landing(self._pulse_start)
        for start, end in self._unconfirmed_pulses:
            self._sprayed.remove(start.travel_m, end.travel_m)
        corrected = [(correct_landing(start), correct_landing(end)) for start, end in self._unconfirmed_pulses]
        for start, end in corrected:
            self._sprayed.add(start.travel_m, end.travel_m, self._pause_m + MERGE_GAP_M)
        self._unconfirmed_pulses = [(start, end) for start, end in corrected if end.at_s > motion.at_s]

    def _get_envelope(self, plan: Plan) -> SpeedEnvelope:
        envelope, spans = self.nozzle.get_speed_envelope(plan.motion), plan.spans[self.index]
        # Broadcast has no individual weed to miss, and creeping would overdose the ground where the boom stops.
        return envelope._replace(creep_mps=math.inf) if spans and spans[0][1] == math.inf else envelope

    def _compute_opening_s(self, plan: Plan, envelope: SpeedEnvelope, now_s: float) -> float:
        in_range_from_s, in_range_until_s = envelope.find_interval_above(self.nozzle.min_speed_mps)
        earliest_s = max(now_s, self._last_edge_s + self.nozzle.min_gap_s, in_range_from_s + EPSILON_S)
        if earliest_s == math.inf:
            return math.inf
        on_s = self._find_opening_s(plan, earliest_s, earliest_s, in_range_until_s)
        # No sample may arrive before the pulse, so it is metered for the speed at its own time if that is lower.
        for _ in range(METERING_ITERATION_COUNT if self._dose_limiter else 0):
            if on_s == math.inf or (metered_at_s := on_s) < earliest_s + EPSILON_S:
                break
            speed_now_mps, speed_at_pulse_mps = (
                self.nozzle.get_metering_speed_mps(plan.motion, at_s + self.nozzle.on_lag_s)
                for at_s in (earliest_s, metered_at_s)
            )
            if speed_at_pulse_mps >= speed_now_mps and self._metered_flow_s < math.inf:
                break
            on_s = max(on_s, self._find_opening_s(plan, earliest_s, metered_at_s, in_range_until_s))
            if on_s < metered_at_s + METERING_TOLERANCE_S:
                break
        return on_s

    def _insert_blanket_pulse(self, blanket_ratio: float, envelope: SpeedEnvelope, now_s: float) -> None:
        """Schedule a pulse of the blanket instead, if its whole cycle ends before the spot that is due."""
        nozzle, motion = self.nozzle, self._motion
        in_range_from_s, in_range_until_s = envelope.find_interval_above(nozzle.min_speed_mps)
        on_s = max(now_s, self._last_edge_s + nozzle.min_gap_s, in_range_from_s + EPSILON_S)
        if on_s == math.inf or (speed_mps := motion.predict_speed_mps(on_s + nozzle.on_lag_s)) <= 0:
            return
        cycle = nozzle.compute_blanket_cycle(blanket_ratio, speed_mps)
        start_m = landing_m = motion.predict_travel_m(on_s + nozzle.on_lag_s)
        if self._wet_end_m < landing_m + nozzle.pattern_m:  # otherwise the machine has reversed
            start_m = max(landing_m, self._wet_end_m + cycle.dry_m)
        if interval := self._sprayed.find_first_unsprayed(((-math.inf, math.inf),), start_m, cycle.dry_m):
            if interval[0] > landing_m:
                on_s = max(on_s, motion.predict_arrival_s(interval[0]) - nozzle.on_lag_s)
            pulse_s = cycle.flow_s + nozzle.open_s - nozzle.close_s
            next_s = on_s + max(pulse_s + nozzle.min_gap_s, cycle.flow_s + cycle.dry_m / speed_mps)
            if next_s <= self.due_s and on_s + pulse_s + nozzle.off_lag_s < in_range_until_s:
                self.due_s, self._blanket_flow_s = on_s, cycle.flow_s

    def _find_opening_s(self, plan: Plan, earliest_s: float, metered_at_s: float, in_range_until_s: float) -> float:
        nozzle, motion, spans = self.nozzle, self._motion, plan.spans[self.index]
        lookback_m, landing_s = 0.0, metered_at_s + nozzle.on_lag_s
        self._metered_flow_s, self._pause_m = math.inf, 0.0
        if self._dose_limiter and (cycle := nozzle.compute_metering_cycle(plan.motion, landing_s)):
            self._metered_flow_s, self._pause_m = cycle
            metering_mps = nozzle.get_speed_envelope(plan.motion).predict_speed_mps(landing_s)
            paused_until_s = self._dose_limiter.get_next_flow_s(cycle, metering_mps) - nozzle.open_s
            if paused_until_s >= earliest_s:
                # The fan reaches half a pause back, so a span that ends in the pause's second half gets one more pulse.
                earliest_s, lookback_m = paused_until_s, cycle.dry_m / 2
        landing_m = motion.predict_travel_m(earliest_s + nozzle.on_lag_s)
        from_m, speed_mps = landing_m - lookback_m, motion.predict_speed_mps(earliest_s + nozzle.on_lag_s)
        if self._is_resuming and not plan.permits.strict:
            # A span that passed while the machine counted as stationary is still under the spray pattern.
            from_m = landing_m - nozzle.pattern_m / 2
        while interval := self._sprayed.find_first_unsprayed(spans, from_m, self._pause_m / 2):
            # A motion that began at rest gives no time for ground behind it.
            start_s = motion.predict_arrival_s(interval[0]) if interval[0] > landing_m else -math.inf
            on_s = max(earliest_s, start_s - nozzle.on_lag_s)
            earliest_dry_s = on_s + nozzle.min_pulse_s + nozzle.off_lag_s
            if earliest_dry_s >= in_range_until_s:
                break
            allowed_m = interval[1] + OVERRUN_M + OVERRUN_FRACTION * nozzle.min_flow_s * speed_mps
            if not plan.permits.strict or motion.predict_travel_m(earliest_dry_s) <= allowed_m:
                return on_s
            from_m = interval[1]
        return math.inf

    def _compute_closing_s(self, plan: Plan, envelope: SpeedEnvelope, now_s: float) -> float:
        nozzle, motion = self.nozzle, self._motion
        if self._blanket_flow_s:
            pulse_s = max(nozzle.min_pulse_s, self._blanket_flow_s + nozzle.open_s - nozzle.close_s)
            return max(now_s, self._last_edge_s + pulse_s)
        landing_m = max(self._planned_start_m, motion.predict_travel_m(now_s + nozzle.off_lag_s))
        interval = self._sprayed.find_first_unsprayed(plan.spans[self.index], landing_m)
        off_s = now_s
        if interval and interval[0] <= landing_m + SPAN_TOLERANCE_M:
            off_s = motion.predict_arrival_s(interval[1]) - nozzle.off_lag_s
        cycle = nozzle.compute_metering_cycle(plan.motion, now_s + nozzle.on_lag_s)
        flow_s = min(self._metered_flow_s, cycle.flow_s if cycle else math.inf)
        if flow_s < math.inf:
            off_s = min(off_s, self._last_edge_s + flow_s + nozzle.open_s - nozzle.close_s)
        elif nozzle.metering:
            open_until_s = nozzle.get_open_valve_envelope(plan.motion).find_interval_above(nozzle.overdose_mps)[1]
            off_s = min(off_s, open_until_s - nozzle.off_lag_s)
        off_s = max(off_s, self._last_edge_s + nozzle.min_pulse_s)
        return max(now_s, min(off_s, envelope.find_interval_above(nozzle.min_speed_mps)[1] - nozzle.off_lag_s))
