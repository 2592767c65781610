"""The base class of drivers whose outputs change immediately, so that the valve process times their edges."""

import math
import time
from abc import ABC, abstractmethod
from bisect import bisect_right, insort
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from sprayerd.core.scheduling.plan import Edge
from sprayerd.valves.driver import DriverReport, InputName
from sprayerd.valves.switches import SwitchDebouncer
from sprayerd.valves.valve_state import ValveStateTracker

_get_edge_time_s = attrgetter("at_s")


class DirectDriver(ABC):
    lead_s = 0.002  # so that the scheduler's work for an edge ends before its time

    def __init__(self, valve_count: int) -> None:
        self._queue: list[Edge] = []
        self._valve_states = ValveStateTracker(valve_count)
        self._debouncer = SwitchDebouncer()
        self._error_message: str | None = None

    @abstractmethod
    def write_outputs(self, edges: Sequence[Edge]) -> None:
        """Set these outputs now, or raise OSError."""

    def write_alarm(self, on: bool) -> None:  # noqa: B027
        """Set the alarm output, if there is one."""

    def read_contacts(self) -> dict[InputName, bool]:
        """Return whether each wired switch is closed."""
        return {}

    @abstractmethod
    def release_device(self) -> None:
        """Called by `close`, after the valves are closed."""

    def send(self, edges: Sequence[Edge]) -> None:
        if self._error_message is None:
            for edge in edges:
                insort(self._queue, edge, key=_get_edge_time_s)

    def poll(self, now_s: float) -> DriverReport:
        if self._error_message is not None:
            self.close_all_valves()
        due_edges = self._queue[: bisect_right(self._queue, now_s, key=_get_edge_time_s)]
        del self._queue[: len(due_edges)]
        inputs: dict[InputName, bool] = {}
        try:
            if due_edges:
                self.write_outputs(due_edges)
                written_s = max(now_s, time.monotonic())
                for edge in due_edges:
                    self._valve_states.record_edge(edge, written_s)
            inputs = self._debouncer.update(self.read_contacts(), now_s)
        except OSError as error:
            self.close_all_valves()
            self._error_message = f"the GPIO lines failed: {error}"
        return DriverReport(self._valve_states.drain_fired_edges(), inputs, error_message=self._error_message)

    def get_next_poll_s(self) -> float:
        return self._queue[0].at_s if self._queue else math.inf

    def fileno(self) -> int | None:
        return None

    def close_all_valves(self) -> None:
        self._queue.clear()
        now_s = time.monotonic()
        try:
            self.write_outputs([Edge(now_s, valve, False) for valve in range(len(self._valve_states.is_open))])
            self._error_message = None
        except OSError as error:
            self._error_message = f"the GPIO lines failed: {error}"
        self._valve_states.record_all_closed(now_s)

    def set_alarm(self, on: bool) -> None:
        with suppress(OSError):  # the next edge will report it
            self.write_alarm(on)

    def close(self) -> None:
        self.close_all_valves()
        self.set_alarm(False)
        self.release_device()
