"""Converts distance-based plans to timed valve edges, each as late as its driver allows."""

import math
from collections.abc import Iterable, Sequence

from sprayerd.core.scheduling.motion import Motion
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Edge, Permits, Plan
from sprayerd.core.scheduling.valve_timer import ValveTimer

# A tracked pose reschedules each edge that is due within this time, and a later one once half its wait has passed.
# Rescheduling all of them at frame rate would delay the edges that are due.
REFRESH_LEAD_S = 0.07


class Scheduler:
    def __init__(self, nozzles: Sequence[Nozzle], lead_times_s: Sequence[float] | None = None) -> None:
        """`lead_times_s` is how far in advance each nozzle's driver needs an edge."""
        self._timers = [ValveTimer(index, nozzle) for index, nozzle in enumerate(nozzles)]
        self._lead_times_s = list(lead_times_s or [0.0] * len(nozzles))
        self._dispatch_times_s = [math.inf] * len(nozzles)
        self._refresh_times_s = [-math.inf] * len(nozzles)
        self._lease_until_s = -math.inf
        self.stale_timers: dict[ValveTimer, None] = {}  # not yet rescheduled for the newest plan, oldest first
        self.plan = Plan(Permits(), Motion(), ((),) * len(nozzles))
        self.has_lease = False

    def renew_lease(self, now_s: float, lease_until_s: float, plan: Plan | None = None, *, defer: bool = False) -> None:
        """Extend the lease, with a new plan if there is one. With `defer`, `reschedule_stale_timer` applies it."""
        self._lease_until_s = lease_until_s
        previous, had_lease = self.plan, self.has_lease
        self.plan, self.has_lease = plan or previous, lease_until_s > now_s
        if has_new_dose := self.plan.dose != previous.dose:
            for timer in self._timers:
                timer.set_rate(self.plan.dose.rate_ratio)
        if self.has_lease != had_lease or self.plan[:2] != previous[:2] or has_new_dose:
            self.stale_timers |= dict.fromkeys(self._timers)
        elif plan and plan is not previous:
            self.stale_timers |= {
                timer: None
                for index, timer in enumerate(self._timers)
                if plan.spans[index] != previous.spans[index]
                or (now_s >= self._refresh_times_s[index] and plan.get_lane_motion(index) != timer.planned_motion)
            }
        if not defer:
            self._reschedule_timers(list(self.stale_timers), now_s)

    def reschedule_stale_timer(self, now_s: float) -> float:
        """Apply the newest plan to one of `stale_timers`, and return its dispatch time."""
        timer = next(iter(self.stale_timers))
        self._reschedule_timers([timer], now_s)
        return self._dispatch_times_s[timer.index]

    def get_next_due_s(self) -> float:
        """Return when the next edge must be dispatched or the lease expires, whichever is first."""
        return min(min(self._dispatch_times_s), self._lease_until_s if self.has_lease else math.inf)

    def pop_due_edges(self, now_s: float) -> list[Edge]:
        """Return the edges to dispatch to the drivers by `now_s`, in time order for each nozzle."""
        edges = []
        while (due_s := self.get_next_due_s()) <= now_s:
            if self.has_lease and due_s == self._lease_until_s:
                self.has_lease = False
                self._reschedule_timers(self._timers, due_s)
                continue
            timer = self._timers[self._dispatch_times_s.index(due_s)]
            if timer in self.stale_timers:  # no edge is fired from an outdated plan
                self._reschedule_timers([timer], now_s)
                continue
            edges.append(timer.fire_edge(self.plan, timer.due_s))
            self._reschedule_timers([timer], edges[-1].at_s)
        return edges

    def record_external_close(self, nozzles: Iterable[int], now_s: float) -> None:
        """Record that a driver has closed `nozzles` and dropped their queued edges."""
        timers = [self._timers[index] for index in nozzles]
        for timer in timers:
            if timer.is_open:
                timer.fire_edge(self.plan, now_s)
        self._reschedule_timers(timers, now_s)

    def _reschedule_timers(self, timers: Iterable[ValveTimer], now_s: float) -> None:
        for timer in timers:
            self.stale_timers.pop(timer, None)
            timer.schedule_next_edge(self.plan, self.has_lease, now_s)
            dispatch_s = self._dispatch_times_s[timer.index] = timer.due_s - self._lead_times_s[timer.index]
            if dispatch_s < math.inf:
                self._refresh_times_s[timer.index] = now_s + (dispatch_s - now_s - REFRESH_LEAD_S) / 2
            else:
                self._refresh_times_s[timer.index] = now_s if self.plan.spans[timer.index] else math.inf
