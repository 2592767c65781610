"""The controller and the scheduler on a virtual clock, with ideal valves."""

from collections.abc import Sequence

from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, OperatorCommand, RunEnded, Tick, ValveEdgesFired
from sprayerd.core.rig import Rig
from sprayerd.core.scheduling.plan import LEASE_S, TICK_S
from sprayerd.core.scheduling.scheduler import Scheduler
from sprayerd.pipeline.observer import Observer


class VirtualRun:
    def __init__(self, rig: Rig, observers: Sequence[Observer] = (), start_s: float = 0.0) -> None:
        self.core = Controller(rig)
        self._scheduler = Scheduler(rig.nozzles)
        self._observers, self._start_s, self._tick_count = observers, start_s, 0
        for observer in observers:
            observer.on_start(start_s)

    def advance_clock(self, now_s: float) -> None:
        """Process every tick and valve edge that is due by `now_s`."""
        while (tick_s := self._start_s + self._tick_count * TICK_S) < now_s:
            self._tick_count += 1
            self._fire_edges(tick_s)
            self._step_controller(Tick(tick_s))
        self._fire_edges(now_s)

    def feed_event(self, event: Event) -> None:
        self.advance_clock(event.at_s)
        self._step_controller(event)

    def finish(self, now_s: float) -> None:
        self.feed_event(OperatorCommand(now_s, "disarm"))
        self.feed_event(RunEnded(now_s + 2 * TICK_S))

    def _fire_edges(self, now_s: float) -> None:
        if edges := self._scheduler.pop_due_edges(now_s):
            self._step_controller(ValveEdgesFired(now_s, tuple(edges), tuple(edge.at_s for edge in edges)))

    def _step_controller(self, event: Event) -> None:
        self._scheduler.renew_lease(event.at_s, event.at_s + LEASE_S, self.core.step(event))
        for observer in self._observers:
            observer.on_step(event, self.core)
