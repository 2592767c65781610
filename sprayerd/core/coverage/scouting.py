"""Measures the ground that would have been sprayed on a drive made while disarmed."""

from collections.abc import Sequence

from sprayerd.core.coverage.strips import BoomStrips
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Plan, Spans

MAX_STEP_M = 1.0  # spans further behind the boom may have been discarded


class ScoutingMeter:
    def __init__(self, nozzles: Sequence[Nozzle]) -> None:
        self.scouted_m2 = self.target_m2 = 0.0
        self._nozzles, self._lane_width_m = nozzles, float(BoomStrips(nozzles).widths_m.sum()) / len(nozzles)
        self._travels_m: dict[int, float] = {}

    def measure_travel(self, now_s: float, plan: Plan, spans: Spans) -> None:
        """Count each lane's travel since the last call, unless a fault or a zone closes it."""
        previous_travels_m, self._travels_m, permits = self._travels_m, {}, plan.permits
        if permits.armed or plan.motion.predict_speed_mps(now_s) < self._nozzles[0].standstill_mps:
            return
        for index, nozzle in enumerate(self._nozzles):
            if index not in permits.faulted and index not in permits.zoned:
                motion = plan.get_lane_motion(index).get_point_motion(nozzle.right_m)
                end_m = self._travels_m[index] = motion.predict_travel_m(now_s)
                start_m = previous_travels_m.get(index, end_m)
                if 0 < end_m - start_m < MAX_STEP_M:
                    self.scouted_m2 += self._lane_width_m * (end_m - start_m)
                    for from_m, to_m in spans[index]:
                        length_m = max(0.0, min(to_m, end_m) - max(from_m, start_m))
                        if start_m < to_m <= end_m:
                            length_m += _compute_overrun_m(nozzle, plan, to_m - from_m, now_s)
                        self.target_m2 += self._lane_width_m * length_m


def _compute_overrun_m(nozzle: Nozzle, plan: Plan, span_m: float, now_s: float) -> float:
    """A metered span is dosed in whole cycles."""
    if not (cycle := nozzle.with_rate(plan.dose.rate_ratio).compute_metering_cycle(plan.motion, now_s)):
        return 0.0
    cycle_m = cycle.dry_m + cycle.flow_s * nozzle.get_metering_speed_mps(plan.motion, now_s)
    return ((span_m + cycle.dry_m / 2) // cycle_m + 1) * cycle_m - span_m
