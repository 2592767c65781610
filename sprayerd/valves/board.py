"""The valve board: an Arduino that fires edges on its own timer, and closes the valves when its lease expires."""

import math
import time
from collections import deque
from collections.abc import Sequence
from operator import attrgetter

from sprayerd.config.valves import BoardConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.valves import board_protocol as protocol
from sprayerd.valves.board_clock import BoardClock
from sprayerd.valves.board_protocol import BoardOpcode, BoardStatus
from sprayerd.valves.driver import DriverReport, InputName, LiquidSample, WheelCount
from sprayerd.valves.liquid_sensors import LiquidSampler
from sprayerd.valves.serial_link import SerialLink
from sprayerd.valves.switches import SwitchDebouncer
from sprayerd.valves.valve_state import ValveStateTracker

LEASE_S = 0.06  # each frame renews the board's lease for this long
KEEPALIVE_INTERVAL_S = 0.01
MIN_FRAME_INTERVAL_S = 0.002  # limits the response rate to the link's bandwidth
HORIZON_S = 0.03  # later edges are buffered on the host, as the board's queue is small
STATUS_TIMEOUT_S = 0.1
BYTE_DURATION_S = 10 / protocol.BAUD

_get_edge_time_s = attrgetter("at_s")


class BoardDriver:
    lead_s = 0.015

    def __init__(self, config: BoardConfig, valve_count: int) -> None:
        self._config, self._valve_count = config, valve_count
        self._valve_states = ValveStateTracker(valve_count)
        self._reader = protocol.BoardStatusReader()
        self._clock = BoardClock()
        self._debouncer = SwitchDebouncer()
        self._inputs: dict[InputName, bool] = {}
        self._is_alarm_on = False
        self._pending_edges: list[Edge] = []
        self._transmitted_edges: list[tuple[Edge, float]] = []  # (edge, arrival time)
        self._sequence = 0
        self._arrivals_s: deque[float] = deque(maxlen=128)  # of the latest frames, assuming no delay
        self._start_sequence: int | None = None
        self._last_received_s = self._sent_s = self._link_idle_s = self._deadline_s = -math.inf
        self._wheel_count: WheelCount | None = None
        self._board_pulse_count: int | None = None
        self._pulse_count = 0
        self._liquid_sampler = LiquidSampler(config)
        self._liquid_samples: list[LiquidSample] = []
        self._error_message: str | None = self._timeout_message
        self._link = SerialLink(config.port, protocol.BAUD)
        self._link.write(protocol.encode_command(BoardOpcode.STOP, self._sequence))

    @property
    def _timeout_message(self) -> str:
        return f"no response from the valve board on {self._config.port}; check its cable, or run `sprayerd flash`"

    def send(self, edges: Sequence[Edge]) -> None:
        if self._error_message is None:
            self._pending_edges += edges
            self._pending_edges.sort(key=_get_edge_time_s)

    def poll(self, now_s: float) -> DriverReport:
        self._link.poll_reconnection()
        for status in self._reader.feed(self._link.read()):
            self._handle_status(status, now_s)
        if self._link.error_message or now_s > self._last_received_s + STATUS_TIMEOUT_S:
            self._handle_link_loss(now_s)
        elif now_s >= self.get_next_poll_s():
            self._send_next_frame()
        wheel_count, self._wheel_count = self._wheel_count, None
        liquid_samples, self._liquid_samples = self._liquid_samples, []
        return DriverReport(
            self._valve_states.drain_fired_edges(), dict(self._inputs), wheel_count, self._error_message, liquid_samples
        )

    def get_next_poll_s(self) -> float:
        if self._last_received_s == -math.inf:
            return math.inf
        due_s = min(
            self._sent_s + KEEPALIVE_INTERVAL_S,
            self._pending_edges[0].at_s - HORIZON_S if self._pending_edges else math.inf,
        )
        return max(due_s, self._sent_s + MIN_FRAME_INTERVAL_S, self._link_idle_s - MIN_FRAME_INTERVAL_S, 0.0)

    def fileno(self) -> int | None:
        return self._link.fileno()

    def close_all_valves(self) -> None:
        self._pending_edges.clear()
        if self._transmitted_edges or any(self._valve_states.is_open):
            self._record_stop(self._transmit_frame(BoardOpcode.START))

    def set_alarm(self, on: bool) -> None:
        self._is_alarm_on = on

    def close(self) -> None:
        self._is_alarm_on = False
        time.sleep(max(0.0, self._transmit_frame(BoardOpcode.STOP) - time.monotonic()))
        self._link.close()

    def _send_next_frame(self) -> None:
        if not self._clock.is_synchronized:
            self._transmit_frame(BoardOpcode.STOP)
        elif self._start_sequence is None:
            self._transmit_frame(BoardOpcode.START)
        else:
            horizon_s = time.monotonic() + HORIZON_S
            edges = [edge for edge in self._pending_edges[: protocol.MAX_EDGES] if edge.at_s <= horizon_s]
            del self._pending_edges[: len(edges)]
            arrival_s = self._transmit_frame(BoardOpcode.EDGES, edges)
            self._transmitted_edges += [(edge, arrival_s) for edge in edges]

    def _transmit_frame(self, opcode: BoardOpcode, edges: Sequence[Edge] = ()) -> float:
        """Send a frame and return its expected arrival time."""
        now_s = time.monotonic()
        self._sequence += 1
        if opcode is BoardOpcode.START:
            self._start_sequence = self._sequence
        frame = protocol.encode_command(
            opcode,
            self._sequence,
            deadline_ticks=self._clock.to_ticks(now_s + LEASE_S),
            active_low=self._config.active_low,
            alarm=self._is_alarm_on,
            has_sensors=self._config.has_liquid_sensors,
            edges=[(self._clock.to_ticks(max(edge.at_s, now_s)), edge.valve, edge.on) for edge in edges],
        )
        self._sent_s = time.monotonic()
        self._link.write(frame)
        if now_s <= self._deadline_s or opcode is BoardOpcode.START:  # an expired lease cannot be renewed
            self._deadline_s = now_s + LEASE_S
        self._link_idle_s = max(self._link_idle_s, self._sent_s) + len(frame) * BYTE_DURATION_S
        self._arrivals_s.append(self._link_idle_s)
        return self._link_idle_s

    def _handle_status(self, status: BoardStatus, now_s: float) -> None:
        if status.version != protocol.VERSION:
            self._error_message = f"the valve board has firmware {status.version}; run `sprayerd flash`"
            return
        if self._config.has_liquid_sensors and not status.sensors:
            self._error_message = "the valve board's firmware cannot read flow or pressure; run `sprayerd flash`"
            return
        if status.valve_count < self._valve_count:
            self._error_message = f"the valve board drives only {status.valve_count} valves; check valves.board"
            return
        if self._last_received_s == -math.inf:
            self._error_message = "the valve board is starting"
        self._last_received_s = now_s
        contacts = {name: status.is_contact_closed(bit) for name, bit in self._config.inputs.items()}
        self._inputs = self._debouncer.update(contacts, now_s)

        sequence_lag = (self._sequence - status.sequence) & 0xFF
        is_response = status.is_response and sequence_lag < len(self._arrivals_s)
        if is_response:
            self._clock.add_sample(self._arrivals_s[-1 - sequence_lag], status.ticks)
            self._update_wheel_count(status, self._arrivals_s[-1 - sequence_lag])
        if self._start_sequence is None or (is_response and self._sequence - sequence_lag < self._start_sequence):
            return
        if status.is_running and is_response and self._clock.is_synchronized:
            self._error_message = None
            self._record_fired_edges(arrival_s := self._arrivals_s[-1 - sequence_lag])
            if self._config.has_liquid_sensors and (
                sample := self._liquid_sampler.add_status(arrival_s, *status.sensors)
            ):
                self._liquid_samples.append(sample)
        else:
            self._handle_stop("the valve board closed its valves: it restarted, or a frame was lost or late", now_s)

    def _update_wheel_count(self, status: BoardStatus, at_s: float) -> None:
        if not self._config.wheel_encoder:
            return
        if not self._clock.is_synchronized:
            self._board_pulse_count = None  # a board that has restarted counts from zero again
            return
        new_pulse_count = (
            0 if self._board_pulse_count is None else (status.wheel_pulse_count - self._board_pulse_count) & 0xFFFF
        )
        self._board_pulse_count = status.wheel_pulse_count
        self._pulse_count += new_pulse_count
        if new_pulse_count:
            offset_ticks = (status.wheel_ticks - self._clock.to_ticks(at_s) + 0x8000) % 0x10000 - 0x8000
            self._wheel_count = WheelCount(at_s + offset_ticks / protocol.TICKS_PER_S, self._pulse_count)
        elif self._wheel_count is None:
            self._wheel_count = WheelCount(at_s, self._pulse_count)

    def _handle_link_loss(self, now_s: float) -> None:
        """Stop sending until a status arrives: a Mega's bootloader does not exit while it receives bytes."""
        if self._last_received_s != -math.inf or self._link.error_message:
            self._handle_stop(self._link.error_message or self._timeout_message, now_s)
            self._last_received_s, self._clock = -math.inf, BoardClock()
            self._inputs, self._debouncer = {}, SwitchDebouncer()

    def _handle_stop(self, error_message: str, now_s: float) -> None:
        self._error_message, self._start_sequence = error_message, None
        self._pending_edges.clear()
        self._liquid_sampler.reset()
        self._record_stop(min(now_s, self._deadline_s))

    def _record_fired_edges(self, until_s: float) -> None:
        unfired_edges = []
        for edge, arrival_s in self._transmitted_edges:
            if max(edge.at_s, arrival_s) <= until_s:
                self._valve_states.record_edge(edge, max(edge.at_s, arrival_s))
            else:
                unfired_edges.append((edge, arrival_s))
        self._transmitted_edges = unfired_edges

    def _record_stop(self, at_s: float) -> None:
        self._record_fired_edges(at_s)
        self._transmitted_edges.clear()
        self._valve_states.record_all_closed(at_s)
