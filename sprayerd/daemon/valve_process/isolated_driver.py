"""Runs a plug-in's valve driver in a dedicated host process, which is restarted if it blocks, raises or exits.

A thread is insufficient: it cannot be killed to release the device, and it can hold the GIL.
"""

import math
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import sprayerd
from sprayerd.config.valves import ValvesConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.daemon.valve_process.priority import CORE_PRIORITY, enable_realtime
from sprayerd.errors import SprayerError
from sprayerd.ipc.valve_messages import Channel
from sprayerd.plugins import format_exception_line, is_builtin
from sprayerd.valves.driver import DriverReport, FiredEdge, ValveDriver, WheelCount
from sprayerd.valves.factory import load_driver
from sprayerd.valves.valve_state import ValveStateTracker

HOST_PRIORITY = CORE_PRIORITY - 1  # a busy loop in a plug-in must not preempt the daemon
IPC_LEAD_S = 0.002
POLL_INTERVAL_S = 0.005
OPEN_TIMEOUT_S = 5.0
CLOSE_TIMEOUT_S = 2.0
RESPONSE_TIMEOUT_S = 0.2  # for any other call, and for the report of an edge that is due
MAX_POLL_GAP_S = 0.02  # a longer gap is a stall of this process, and does not count toward the timeout
RESTART_INTERVAL_S = 0.5
# The fault lasts this long after the device is reopened. The duration doubles while failures recur.
MIN_BACKOFF_S, MAX_BACKOFF_S = 1.0, 30.0


@dataclass(frozen=True, kw_only=True)
class IsolatedConfig(ValvesConfig):
    """A plug-in's configuration, kept serialized so that the valve process imports none of its code."""

    backend: ClassVar[str] = f"{__name__}:IsolatedDriver"

    pickled_config: bytes
    import_paths: tuple[str, ...]
    edge_error_s: float


def isolate_config(config: ValvesConfig) -> ValvesConfig:
    """Return a configuration that opens `config` in a host process. A built-in driver's is returned unchanged."""
    if is_builtin(config):
        return config
    return IsolatedConfig(
        driver=config.driver,
        nozzles=config.nozzles,
        pickled_config=pickle.dumps(config),
        import_paths=tuple(str(Path(path).absolute()) for path in sys.path),
        edge_error_s=config.get_max_edge_error_s(len(config.nozzles or ())),
    )


class _HostProcess:
    """The host sends the driver's `lead_s`, then timestamped reports, then True once closed. A string is an error."""

    def __init__(self, config: IsolatedConfig, valve_count: int) -> None:
        local_socket, remote_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.channel = Channel(local_socket)
        self.channel.send((config.import_paths, config.pickled_config, valve_count))
        with remote_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(remote_socket.fileno())],
                cwd=Path(sprayerd.__file__).parents[1],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is reserved for results
                pass_fds=[remote_socket.fileno()],
            )
        with suppress(OSError):  # imports must not run at the inherited real-time priority
            os.sched_setscheduler(self._process.pid, os.SCHED_OTHER, os.sched_param(0))

    def receive_message(self) -> Any:
        try:
            message = self.channel.receive()
        except EOFError:
            raise SprayerError("its process exited") from None
        if isinstance(message, str):
            raise SprayerError(message)
        return message

    def wait_for_result(self, operation: str, timeout_s: float) -> float:
        """Return the next message that is not a report."""
        deadline_s = time.monotonic() + timeout_s
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            select.select([self.channel.socket], [], [], remaining_s)
            if isinstance(message := self.receive_message(), float | bool):
                return message
        raise SprayerError(f"it did not {operation} within {timeout_s:g} s")

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSE_TIMEOUT_S)
        self.channel.socket.close()


class IsolatedDriver:
    """The proxy for a driver in a host process. A new host closes the valves as it opens the device."""

    def __init__(self, config: IsolatedConfig, valve_count: int) -> None:
        self._config, self._valve_count = config, valve_count
        self._valve_states = ValveStateTracker(valve_count)
        self._unconfirmed_edges = [deque[Edge]() for _ in range(valve_count)]
        self._last_report = DriverReport()
        self._failure: str | None = None
        self._is_alarm_on = False
        self._unresponsive_s = self._polled_s = self._resume_s = self._backoff_s = 0.0
        self._closing = threading.Event()
        self._restart_thread: threading.Thread | None = None
        self._host: _HostProcess | None = None
        self._host, self.lead_s = self._start_host()

    def send(self, edges: Sequence[Edge]) -> None:
        if edges and not (self._failure or self._last_report.error_message):
            for edge in edges:
                self._unconfirmed_edges[edge.valve].append(edge)
            self._call_driver("send", list(edges))

    def poll(self, now_s: float) -> DriverReport:
        wheel_count = None
        if host := self._host:
            self._unresponsive_s += min(now_s - self._polled_s, MAX_POLL_GAP_S)
            try:
                while message := host.receive_message():
                    self._apply_report(*message)
                    wheel_count = self._last_report.wheel_count or wheel_count
                if self._unresponsive_s > RESPONSE_TIMEOUT_S:
                    raise SprayerError(f"it did not respond within {RESPONSE_TIMEOUT_S:g} s")
            except SprayerError as error:
                self._handle_failure(host, error, now_s)
        self._polled_s = now_s
        error_message = self._failure or self._last_report.error_message
        return DriverReport(
            self._valve_states.drain_fired_edges(), self._last_report.inputs, wheel_count, error_message
        )

    def get_next_poll_s(self) -> float:
        return math.inf

    def fileno(self) -> int | None:
        return host.channel.socket.fileno() if (host := self._host) else None

    def close_all_valves(self) -> None:
        now_s = time.monotonic()
        for valve, edges in enumerate(self._unconfirmed_edges):
            # An earlier off keeps its deadline, so that repeated calls cannot postpone the timeout.
            off_s = min([now_s, *(edge.at_s for edge in edges if not edge.on)])
            self._unconfirmed_edges[valve] = deque([Edge(off_s, valve, False)])
        self._call_driver("close_all_valves")

    def set_alarm(self, on: bool) -> None:
        self._is_alarm_on = on
        self._call_driver("set_alarm", on)

    def close(self) -> None:
        """Raises SprayerError unless the driver confirms that it has closed."""
        self._closing.set()
        if self._restart_thread:
            self._restart_thread.join()
        host, self._host = self._host, None
        if host is None:
            raise SprayerError(self._failure)
        try:
            host.channel.socket.shutdown(socket.SHUT_WR)
            host.wait_for_result("close", CLOSE_TIMEOUT_S)
        except SprayerError as error:
            raise SprayerError(self._describe_failure(error)) from error
        finally:
            host.kill()

    def _call_driver(self, method_name: str, *arguments: object) -> None:
        if (host := self._host) and not host.channel.send((method_name, arguments)):
            self._handle_failure(host, SprayerError("its process accepts no commands"), time.monotonic())

    def _apply_report(self, polled_s: float, report: DriverReport) -> None:
        self._last_report, self._unresponsive_s = report, 0.0
        if polled_s >= self._resume_s:
            self._failure = None
        for (at_s, valve, on), planned_s in report.fired_edges:
            self._valve_states.record_edge(Edge(planned_s, valve, on), at_s)
            edges = self._unconfirmed_edges[valve]
            while edges and edges[0].at_s <= planned_s:
                edges.popleft()
        timeout_s = RESPONSE_TIMEOUT_S + self._config.edge_error_s
        for edges in self._unconfirmed_edges:
            while edges and (report.error_message or edges[0].at_s + timeout_s < polled_s):
                _, valve, on = edges.popleft()
                if not report.error_message and self._valve_states.is_open[valve] != on:
                    raise SprayerError(f"it reported no edge for channel {valve + 1} within {timeout_s:.2f} s")

    def _handle_failure(self, host: _HostProcess, error: SprayerError, now_s: float) -> None:
        is_recurring = now_s < self._resume_s + MAX_BACKOFF_S
        self._backoff_s = min(max(2 * self._backoff_s * is_recurring, MIN_BACKOFF_S), MAX_BACKOFF_S)
        delay_s = RESTART_INTERVAL_S if self._failure else 0.0
        self._host, self._failure, self._last_report = None, self._describe_failure(error), DriverReport()
        self._valve_states.record_all_closed(now_s)
        for edges in self._unconfirmed_edges:
            edges.clear()
        self._restart_thread = threading.Thread(target=self._restart_host, args=[host, delay_s], daemon=True)
        self._restart_thread.start()

    def _restart_host(self, failed_host: _HostProcess, delay_s: float) -> None:
        failed_host.kill()
        while not self._closing.wait(delay_s):
            with suppress(SprayerError, OSError):  # `_failure` stays set, so the fault remains active
                host, _ = self._start_host()
                host.channel.send(("set_alarm", (self._is_alarm_on,)))
                self._unresponsive_s, self._resume_s = 0.0, time.monotonic() + self._backoff_s
                self._host = host
                return
            delay_s = RESTART_INTERVAL_S

    def _start_host(self) -> tuple[_HostProcess, float]:
        host = _HostProcess(self._config, self._valve_count)
        try:
            return host, host.wait_for_result("open", OPEN_TIMEOUT_S) + IPC_LEAD_S
        except SprayerError as error:
            host.kill()
            raise SprayerError(self._describe_failure(error)) from error

    def _describe_failure(self, error: SprayerError) -> str:
        return f'the "{self._config.driver}" valve driver failed: {error}'


def _normalize_report(report: DriverReport, config: ValvesConfig, valve_count: int) -> DriverReport:
    """Validate `report` and convert it to built-in types, so that unpickling it imports nothing."""
    if not isinstance(report, DriverReport):
        raise SprayerError(f"poll must return a DriverReport, got {report!r:.40}")
    fired_edges = [
        FiredEdge(Edge(float(at_s), int(valve), bool(on)), float(planned_s))
        for (at_s, valve, on), planned_s in report.fired_edges
    ]
    if not all(
        0 <= edge.valve < valve_count and math.isfinite(edge.at_s + planned_s) for edge, planned_s in fired_edges
    ):
        raise SprayerError(f"fired edges must have finite times and a valve from 0 to {valve_count - 1}")
    inputs = {name: bool(report.inputs[name]) for name in config.inputs if name in report.inputs}
    wheel_count = (
        WheelCount(float(report.wheel_count.at_s), int(report.wheel_count.pulse_count)) if report.wheel_count else None
    )
    return DriverReport(fired_edges, inputs, wheel_count, str(report.error_message) if report.error_message else None)


def _serve_driver(channel: Channel, driver: ValveDriver, config: ValvesConfig, valve_count: int) -> None:
    if not 0 <= driver.lead_s <= 1:
        raise SprayerError(f"lead_s must be 0 to 1, got {driver.lead_s}")
    channel.send(float(driver.lead_s))
    reported_s = 0.0
    with suppress(EOFError):  # the proxy has closed, or its process has exited
        while True:
            signal.setitimer(signal.ITIMER_REAL, CLOSE_TIMEOUT_S)
            while call := channel.receive():
                getattr(driver, call[0])(*call[1])
            now_s = time.monotonic()
            report = _normalize_report(driver.poll(now_s), config, valve_count)
            if report.fired_edges or report.wheel_count or now_s >= reported_s + POLL_INTERVAL_S:
                reported_s = now_s
                channel.send((now_s, report))
            descriptors = [source.fileno() for source in (channel.socket, driver)]
            timeout_s = max(0.0, min(driver.get_next_poll_s() - time.monotonic(), POLL_INTERVAL_S))
            with suppress(OSError):  # a driver's thread may close its descriptor concurrently
                select.select([descriptor for descriptor in descriptors if descriptor is not None], [], [], timeout_s)


def run_host(channel: Channel) -> None:
    # On EOF, close the valves and exit. SIGALRM terminates the host if it blocks after its parent has exited.
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.setitimer(signal.ITIMER_REAL, OPEN_TIMEOUT_S + 1)

    def exit_with_error(error: BaseException | None) -> None:
        channel.send(format_exception_line(error or RuntimeError())[:500])
        os._exit(1)

    threading.excepthook = lambda arguments: exit_with_error(arguments.exc_value)
    try:
        sys.path[:], pickled_config, valve_count = channel.receive()
        config = pickle.loads(pickled_config)
        factory = load_driver(config)
        enable_realtime(HOST_PRIORITY, inherited=True)
        with closing(factory(config, valve_count)) as driver:
            _serve_driver(channel, driver, config, valve_count)
    except Exception as error:
        exit_with_error(error)
    channel.send(True)
    os._exit(0)  # a thread of the plug-in must not delay the exit


if __name__ == "__main__":
    run_host(Channel(socket.socket(fileno=int(sys.argv[1]))))
