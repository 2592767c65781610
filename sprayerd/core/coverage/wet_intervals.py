"""Converts fired edges to the time intervals in which each nozzle's liquid lands."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sprayerd.core.coverage.updates import PulseKind
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Edge, Plan

SPAN_TOLERANCE_M = 0.012  # the motion may have been corrected since the edge was scheduled


class WetInterval(NamedTuple):
    nozzle: int
    start_s: float
    end_s: float
    litres: float
    kind: PulseKind = PulseKind.FULL_RATE


@dataclass
class _Pulse:
    nozzle: int
    on_s: float
    start_s: float
    extension_s: float
    kind: PulseKind
    end_s: float = math.inf
    flow_s: float = math.inf
    reported_flow_s: float = 0.0


class WetIntervals:
    """A metered pulse doses the ground for half a pause on each side, as the spray pattern is longer than a pause."""

    def __init__(self, nozzles: Sequence[Nozzle]) -> None:
        self.open_pulses: dict[int, _Pulse] = {}
        self.flow_scale = 1.0  # the measured flow over the nominal one
        self.dry_nozzles: Mapping[int, str] = {}  # the fault of each nozzle that gives no liquid
        self._nozzles = nozzles
        self._pulses: list[_Pulse] = []
        self._last_pulses: dict[int, _Pulse] = {}
        self._reported_s = -math.inf

    @property
    def last_end_s(self) -> float:
        return max((pulse.end_s for pulse in self._pulses), default=-math.inf)

    def add_edge(self, edge: Edge, plan: Plan) -> None:
        nozzle, motion = self._nozzles[edge.valve], plan.motion
        if not edge.on:
            if pulse := self.open_pulses.pop(edge.valve, None):
                pulse.flow_s = max(0.0, edge.at_s + nozzle.close_s - pulse.on_s - nozzle.open_s)
                landed_s = edge.at_s + nozzle.off_lag_s + pulse.extension_s
                pulse.end_s = max(pulse.start_s, landed_s) if pulse.flow_s else pulse.start_s
        elif edge.valve not in self.open_pulses:
            start_s, extension_s, join_s = edge.at_s + nozzle.on_lag_s, 0.0, 0.0
            speed_mps = motion.get_point_motion(nozzle.right_m).predict_speed_mps(start_s)
            kind = PulseKind.PRIMING if edge.valve in plan.permits.priming else PulseKind.FULL_RATE
            if nozzle.metering and kind is PulseKind.FULL_RATE and speed_mps >= nozzle.standstill_mps:
                cycle = nozzle.with_rate(plan.dose.rate_ratio).compute_metering_cycle(motion, start_s)
                if plan.dose.blanket_ratio and not _lands_in_span(edge, nozzle, plan, cycle.dry_m if cycle else 0.0):
                    kind, cycle = PulseKind.BLANKET, nozzle.compute_blanket_cycle(plan.dose.blanket_ratio, speed_mps)
                if cycle:
                    extension_s = cycle.dry_m / 2 / speed_mps
                    join_s = (nozzle.metering.pattern_m - cycle.dry_m) / speed_mps
            start_s -= extension_s
            if (previous := self._last_pulses.get(edge.valve)) and start_s < previous.end_s + join_s:
                start_s = previous.end_s
            pulse = _Pulse(edge.valve, edge.at_s, start_s, extension_s, kind)
            self.open_pulses[edge.valve] = self._last_pulses[edge.valve] = pulse
            self._pulses.append(pulse)

    def pop_intervals_until(self, until_s: float) -> list[WetInterval]:
        """Return the intervals since the last call. A pulse's litres sum to its flow time, however late its edges."""
        intervals = []
        for pulse in self._pulses:
            if pulse.start_s < until_s or pulse.end_s <= until_s:
                start_s = max(pulse.start_s, self._reported_s)
                end_s = max(start_s, min(pulse.end_s, until_s))
                if pulse.end_s == math.inf:
                    flow_s = end_s - start_s
                else:
                    fraction = (end_s - start_s) / (pulse.end_s - start_s) if pulse.end_s > until_s else 1.0
                    flow_s = max(0.0, pulse.flow_s - pulse.reported_flow_s) * fraction
                pulse.reported_flow_s += flow_s
                if (flow_s or end_s > start_s) and pulse.nozzle not in self.dry_nozzles:
                    litres = flow_s * self._nozzles[pulse.nozzle].flow_lps * self.flow_scale
                    intervals.append(WetInterval(pulse.nozzle, start_s, end_s, litres, pulse.kind))
        self._pulses = [pulse for pulse in self._pulses if pulse.end_s > until_s]
        self._reported_s = until_s
        return intervals


def _lands_in_span(edge: Edge, nozzle: Nozzle, plan: Plan, pause_m: float) -> bool:
    """A metered span gets one more pulse if it ends in the second half of a pause."""
    motion = plan.get_lane_motion(edge.valve).get_point_motion(nozzle.right_m)
    landing_m = motion.predict_travel_m(edge.at_s + nozzle.on_lag_s)
    return any(
        start_m - SPAN_TOLERANCE_M <= landing_m <= end_m + pause_m / 2 for start_m, end_m in plan.spans[edge.valve]
    )
