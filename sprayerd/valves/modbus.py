"""Modbus RTU relay boards. pymodbus blocks until each response, so a dedicated thread does the I/O."""

import logging
import math
import select
import termios
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from pymodbus.client import ModbusSerialClient
from pymodbus.exceptions import ModbusException, ModbusIOException

from sprayerd.config.valves import ModbusConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.errors import SprayerError
from sprayerd.valves.driver import DriverReport, InputName
from sprayerd.valves.serial_link import PORT_HINT, RETRY_INTERVAL_S
from sprayerd.valves.switches import SwitchDebouncer
from sprayerd.valves.valve_state import EdgeQueue, ValveStateTracker


class BatchEdgeQueue(EdgeQueue):
    """Schedules edges on a link where one write sets every relay."""

    def get_first_edge_s(self) -> float:
        return min((edges[0].at_s for edges in self._pending_edges if edges), default=math.inf)

    def pop(self, effect_s: float, next_effect_s: float) -> list[Edge]:
        """Return the edges for a write effective at `effect_s`. The next cannot take effect before `next_effect_s`."""
        changes = []
        for edges in self._pending_edges:
            change = edges.popleft() if edges and edges[0].on and edges[0].at_s < next_effect_s else None
            while len(edges) >= 2 and edges[1].on and edges[1].at_s < next_effect_s:
                edges.popleft()  # the gap is shorter than the link's resolution
                edges.popleft()
            if change is None and edges and not edges[0].on and edges[0].at_s <= effect_s:
                change = edges.popleft()
            if change:
                changes.append(change)
        return changes


RESPONSE_MARGIN_S = 0.02  # added to the exchange duration, for USB adapters
MAX_TOLERATED_FAILURES = 1
REFRESH_INTERVAL_S = 0.1  # periodic writes detect a disconnected board and restore the coils after its restart
INPUT_POLL_INTERVAL_S = 0.06
HANGUP_POLL_INTERVAL_S = 0.015
MAX_ATTEMPTS = 3  # on open and close: a crashed process may have left a frame on the bus
CLOSE_TIMEOUT_S = 0.5

logging.getLogger("pymodbus").setLevel(logging.CRITICAL)  # a log write could block the thread


class ModbusDriver:
    def __init__(self, config: ModbusConfig, valve_count: int) -> None:
        self._config = config
        self._request_s, self._exchange_s = (
            config.compute_request_s(valve_count),
            config.compute_exchange_s(valve_count),
        )
        self.lead_s = self._request_s + self._exchange_s * (2 if config.inputs else 1)
        self._client = ModbusSerialClient(
            config.port,
            baudrate=config.baud,
            parity=config.parity[0].upper(),
            timeout=self._exchange_s + RESPONSE_MARGIN_S,
            retries=0,
        )
        self._written_s = self._read_s = -math.inf
        self._must_read = False
        self._failure_count = 0

        self._condition = threading.Condition()  # guards the attributes below
        self._queue = BatchEdgeQueue(valve_count)
        self._valve_states = ValveStateTracker(valve_count)
        self._debouncer = SwitchDebouncer()
        self._inputs: dict[InputName, bool] = {}
        self._is_alarm_on = self._is_closing = False
        self._must_write = True
        self._error_message: str | None = None

        self._flush_coils()
        if self._must_write:
            self._client.close()
            raise SprayerError(self._error_message)
        self._thread = threading.Thread(target=self._run_io_loop, name="modbus", daemon=True)
        self._thread.start()

    def send(self, edges: Sequence[Edge]) -> None:
        with self._condition:
            if self._error_message is None:
                self._queue.add(edges)
                self._condition.notify()

    def poll(self, now_s: float) -> DriverReport:
        with self._condition:
            return DriverReport(
                self._valve_states.drain_fired_edges(), dict(self._inputs), error_message=self._error_message
            )

    def get_next_poll_s(self) -> float:
        return math.inf

    def fileno(self) -> int | None:
        return None

    def close_all_valves(self) -> None:
        with self._condition:
            self._queue.clear()
            if any(self._valve_states.is_open):
                # The bus is half duplex, so the write waits for any response in flight.
                start_s = max(time.monotonic(), max(self._written_s, self._read_s) + self._exchange_s)
                self._valve_states.record_all_closed(start_s + self._request_s)
                self._must_write = True
                self._condition.notify()

    def set_alarm(self, on: bool) -> None:
        with self._condition:
            if on != self._is_alarm_on and self._config.alarm_channel is not None:
                self._is_alarm_on, self._must_write = on, True
                self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self.close_all_valves()
            self.set_alarm(False)
            self._is_closing = True
            self._condition.notify()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run_io_loop(self) -> None:
        while True:
            try:
                if not (exchange := self._wait_for_exchange()):
                    break
                exchange()
            except Exception as error:  # an unhandled exception would leave the relays in their last state
                self._failure_count = MAX_TOLERATED_FAILURES
                self._record_failure(f"the Modbus driver for {self._config.port} failed: {error!r}")
                self._client.close()
            if self._error_message:
                time.sleep(RETRY_INTERVAL_S)
        self._flush_coils()
        self._client.close()

    def _flush_coils(self) -> None:
        for _ in range(MAX_ATTEMPTS):
            if self._must_write:
                self._prepare_write(time.monotonic())()

    def _wait_for_exchange(self) -> Callable[[], None] | None:
        with self._condition:
            while not self._is_closing:
                now_s = time.monotonic()
                start_s = self._queue.get_first_edge_s() - self._request_s
                is_read_due = bool(self._config.inputs) and now_s >= self._read_s + INPUT_POLL_INTERVAL_S
                self._must_write |= self._has_hung_up()  # the write fails at once, which starts the recovery
                is_idle = start_s >= now_s + self._exchange_s
                if not self._must_write and (self._must_read or (is_idle and is_read_due)):
                    self._must_read, self._read_s = False, now_s
                    return self._read_inputs
                if self._must_write or start_s <= now_s:
                    # On a busy bus, a write that a read will follow must last for two exchanges.
                    self._must_read = is_read_due
                    effect_s = now_s + self._request_s
                    for edge in self._queue.pop(effect_s, effect_s + self._exchange_s * (1 + is_read_due)):
                        self._valve_states.record_edge(edge, effect_s)
                    return self._prepare_write(now_s)
                if is_idle and now_s >= self._written_s + REFRESH_INTERVAL_S:
                    return self._prepare_write(now_s)
                self._condition.wait(min(start_s - now_s, HANGUP_POLL_INTERVAL_S))
        return None

    def _has_hung_up(self) -> bool:
        """Whether the adapter was unplugged. The next periodic write would show that up to 100 ms later."""
        if not (port := self._client.socket):
            return False
        poller = select.poll()
        poller.register(port.fileno(), select.POLLHUP)
        return bool(poller.poll(0))

    def _prepare_write(self, now_s: float) -> Callable[[], None]:
        coils = self._valve_states.is_open.copy()
        if channel := self._config.alarm_channel:
            coils += [False] * (channel - len(coils) - 1) + [self._is_alarm_on]
        self._must_write, self._written_s = False, now_s
        return partial(self._write_coils, coils)

    def _write_coils(self, coils: list[bool]) -> None:
        if self._execute_request(coils) is not None:
            with self._condition:
                self._error_message = None
                if not self._config.inputs:
                    self._failure_count = 0

    def _read_inputs(self) -> None:
        if bits := self._execute_request(None):
            contacts = {name: bits[number - 1] for name, number in self._config.inputs.items()}
            with self._condition:
                self._inputs, self._failure_count = self._debouncer.update(contacts, time.monotonic()), 0

    def _execute_request(self, coils: list[bool] | None) -> list[bool] | None:
        """Write `coils`, or read the inputs if it is None. Return the response's bits, or None on failure."""
        port, address = self._config.port, self._config.address
        input_count = 0 if coils else max(self._config.inputs.values())
        try:
            if not self._client.connect():
                self._record_failure(f"cannot open the valves' port {port}; {PORT_HINT}")
                return None
            if coils:
                response = self._client.write_coils(0, coils, device_id=address)
            else:
                response = self._client.read_discrete_inputs(0, count=input_count, device_id=address)
        except (ModbusException, OSError, termios.error) as error:
            if not isinstance(error, ModbusIOException):
                self._client.close()  # otherwise a reconnected adapter gets a different device name
                self._failure_count = MAX_TOLERATED_FAILURES  # only a lost response is retried without an error
            self._record_failure(
                f"no response from the relay board on {port}; check cable, power, baud, parity and address"
            )
            return None
        bits = [] if coils or response.isError() else list(response.bits)
        if response.isError() or len(bits) < input_count:
            self._record_failure(f"the relay board on {port} has too few {'relays' if coils else 'inputs'}")
            return None
        return bits

    def _record_failure(self, error_message: str) -> None:
        """The error stays set until a write is acknowledged; that write can only close valves."""
        with self._condition:
            self._must_write = True
            self._failure_count += 1
            if self._failure_count > MAX_TOLERATED_FAILURES:
                self._error_message = error_message
                self._inputs, self._debouncer = {}, SwitchDebouncer()
                self._queue.clear()
                self._valve_states.record_all_closed(time.monotonic())
