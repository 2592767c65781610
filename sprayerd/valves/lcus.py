"""LCUS relay boards: four bytes a command at 9600 baud, with no response."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence

from sprayerd.config.valves import LCUS_BAUD, LCUS_COMMAND_S, LcusConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.valves.driver import DriverReport
from sprayerd.valves.serial_link import SerialLink
from sprayerd.valves.valve_state import EdgeQueue, ValveStateTracker


class SequentialEdgeQueue(EdgeQueue):
    """Schedules edges on a link that carries one command at a time."""

    def __init__(self, valve_count: int, command_s: float) -> None:
        super().__init__(valve_count)
        self._command_s = command_s

    def get_next_start_s(self) -> float:
        """Return the time at which the next command must start."""
        return min(self._peek_on_edge()[0], self._peek_off_edge()[0])

    def pop(self, now_s: float) -> Edge | None:
        """Return the edge to transmit at `now_s`, if any. The link must be idle."""
        while True:
            (on_start_s, on_edge), (off_start_s, off_edge) = self._peek_on_edge(), self._peek_off_edge()
            if now_s < min(on_start_s, off_start_s):
                return None
            if off_edge and now_s + self._command_s <= on_start_s:
                return self._pending_edges[off_edge.valve].popleft()
            assert on_edge
            edges = self._pending_edges[on_edge.valve]
            if edges.popleft().on:
                return on_edge
            edges.popleft()  # the preceding off edge is still queued: drop both, so the valve stays open

    def _peek_on_edge(self) -> tuple[float, Edge | None]:
        """Return the latest start time that makes no on edge late, and the earliest on edge."""
        on_edges = sorted((edge for edges in self._pending_edges for edge in edges if edge.on), reverse=True)
        start_s = math.inf
        for edge in on_edges:
            start_s = min(start_s, edge.at_s) - self._command_s
        return start_s, on_edges[-1] if on_edges else None

    def _peek_off_edge(self) -> tuple[float, Edge | None]:
        off_edge = min((edges[0] for edges in self._pending_edges if edges and not edges[0].on), default=None)
        return off_edge.at_s - self._command_s if off_edge else math.inf, off_edge


START_BYTE = 0xA0
REFRESH_INTERVAL_S = 0.1  # an idle link resends off to one closed relay per interval


class LcusDriver:
    """Transmits one command at a time, so that buffered commands never delay an off command.

    The board sends no acknowledgement, so each off command is retransmitted when the link is idle.
    """

    def __init__(self, config: LcusConfig, valve_count: int) -> None:
        self.lead_s = (valve_count + 1) * LCUS_COMMAND_S
        self._valves = range(valve_count)
        self._alarm_channel = config.alarm_channel
        self._is_alarm_on = self._sent_alarm_state = self._has_opened_valve = False
        self._queue = SequentialEdgeQueue(valve_count, LCUS_COMMAND_S)
        self._valve_states = ValveStateTracker(valve_count)
        self._retransmit_queue: deque[int] = deque(maxlen=valve_count)
        self._refresh_cycle = itertools.cycle(self._valves)
        self._link_idle_s = 0.0
        self._link = SerialLink(config.port, LCUS_BAUD)
        self._reset_relays()

    def send(self, edges: Sequence[Edge]) -> None:
        if self._link.error_message is None:
            self._queue.add(edges)

    def poll(self, now_s: float) -> DriverReport:
        self._link.read()  # only to detect a disconnection
        if self._link.poll_reconnection():
            self._reset_relays()
        elif self._link.error_message is None and now_s >= self._link_idle_s:
            self._send_next_command(now_s)
        if self._link.error_message:
            self._queue.clear()
            self._valve_states.record_all_closed(now_s)
        return DriverReport(self._valve_states.drain_fired_edges(), error_message=self._link.error_message)

    def get_next_poll_s(self) -> float:
        return math.inf if self._link.error_message else max(self._link_idle_s, self._queue.get_next_start_s())

    def fileno(self) -> int | None:
        return self._link.fileno()

    def close_all_valves(self) -> None:
        self._queue.clear()
        self._close_valves([valve for valve in self._valves if self._valve_states.is_open[valve]])

    def set_alarm(self, on: bool) -> None:
        self._is_alarm_on = on and self._alarm_channel is not None

    def close(self) -> None:
        self.close_all_valves()
        self._is_alarm_on = False
        if self._link.poll_reconnection() or self._has_opened_valve or self._sent_alarm_state:
            self._reset_relays()
        time.sleep(max(0.0, self._link_idle_s - time.monotonic()))
        self._link.close()

    def _send_next_command(self, now_s: float) -> None:
        is_idle = self._queue.get_next_start_s() >= now_s + LCUS_COMMAND_S
        if self._is_alarm_on != self._sent_alarm_state:
            self._send_alarm(now_s)
        elif edge := self._queue.pop(now_s):
            self._send_edge(edge, now_s)
        elif is_idle and (self._retransmit_queue or now_s >= self._link_idle_s + REFRESH_INTERVAL_S):
            valve = self._retransmit_queue.popleft() if self._retransmit_queue else next(self._refresh_cycle)
            if not self._valve_states.is_open[valve]:
                self._write_command(valve + 1, False, now_s)

    def _reset_relays(self) -> None:
        self._close_valves(self._valves)
        self._send_alarm(time.monotonic())

    def _close_valves(self, valves: Iterable[int]) -> None:
        now_s = time.monotonic()
        for valve in valves:
            self._send_edge(Edge(now_s, valve, False), now_s)

    def _send_edge(self, edge: Edge, now_s: float) -> None:
        self._write_command(edge.valve + 1, edge.on, now_s)
        self._valve_states.record_edge(edge, self._link_idle_s)
        self._has_opened_valve |= edge.on
        if not edge.on:
            self._retransmit_queue.append(edge.valve)

    def _send_alarm(self, now_s: float) -> None:
        self._sent_alarm_state = self._is_alarm_on
        if self._alarm_channel is not None:
            self._write_command(self._alarm_channel, self._is_alarm_on, now_s)

    def _write_command(self, channel: int, on: bool, now_s: float) -> None:
        self._link.write(bytes([START_BYTE, channel, on, START_BYTE + channel + on]))
        self._link_idle_s = max(self._link_idle_s, now_s) + LCUS_COMMAND_S
