"""Spaces one nozzle's pulses so that no point under its fan exceeds the target dose."""

import math
from collections import deque
from typing import NamedTuple

from sprayerd.core.scheduling.nozzle import Metering, MeteringCycle

PULSE_HISTORY_LENGTH = 32


class _FlowRecord(NamedTuple):
    end_s: float
    duration_s: float
    speed_mps: float


class DoseLimiter:
    """Works in time, not distance, so a correction to the odometer cannot shorten a pause."""

    def __init__(self, metering: Metering) -> None:
        self._flows: deque[_FlowRecord] = deque(maxlen=PULSE_HISTORY_LENGTH)
        self.set_metering(metering)

    def set_metering(self, metering: Metering) -> None:
        self._pattern_m = metering.pattern_m
        self._budget_s = metering.pattern_m / metering.target_mps  # max flow time within one spray pattern length

    def record_flow(self, start_s: float, end_s: float, speed_mps: float) -> None:
        self._flows.appendleft(_FlowRecord(end_s, end_s - start_s, speed_mps))

    def get_next_flow_s(self, cycle: MeteringCycle, speed_mps: float) -> float:
        """Return the earliest time at which the next pulse's flow may start."""
        earliest_s, total_flow_s = -math.inf, cycle.flow_s
        for index, flow in enumerate(self._flows):
            # A pulse truncated by a stop has no representative speed.
            slower_mps = min(speed_mps, flow.speed_mps) if flow.speed_mps > speed_mps / 2 else speed_mps / 2
            if index == 0:
                earliest_s = flow.end_s + cycle.dry_m / slower_mps
            total_flow_s += flow.duration_s
            if total_flow_s > self._budget_s + 1e-6:  # `flow` must first be outside the spray pattern
                return max(earliest_s, flow.end_s + self._pattern_m / slower_mps - cycle.flow_s)
        return earliest_s
