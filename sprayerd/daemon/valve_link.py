"""Supervises the valve process: starts it, renews its lease, and closes the valves if it fails."""

import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import structlog

from sprayerd.config.valves import ValvesConfig, VirtualConfig
from sprayerd.core.events import Event, FaultChange, Inputs, LiquidReading, ValveEdgesFired
from sprayerd.core.faults import Fault
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import LEASE_S, Edge, Plan
from sprayerd.daemon.emergency_shutoff import EXIT_TIMEOUT_S, close_valves, has_opposite_polarity
from sprayerd.daemon.valve_process.isolated_driver import isolate_config
from sprayerd.daemon.valve_process.priority import CORE_PRIORITY, enable_realtime
from sprayerd.daemon.wiring_store import WiringRecord, load_wirings, save_wiring
from sprayerd.errors import SprayerError
from sprayerd.ipc import device_locks
from sprayerd.ipc.valve_messages import Channel, LeaseRenewal, ValveProcessInit, ValveProcessStatus
from sprayerd.plugins import is_builtin
from sprayerd.valves.driver import InputName, WheelCount
from sprayerd.valves.factory import load_driver

# The process is hung once both limits are reached, so that a system-wide stall does not cause a restart.
STATUS_TIMEOUT_S = 0.04
TIMEOUT_TICK_COUNT = 3
START_TIMEOUT_S = 10.0
STOP_TIMEOUT_S = 0.5
RETRY_INTERVAL_S = 0.5
log = structlog.get_logger()


class _ValveProcess:
    def __init__(self, init: ValveProcessInit) -> None:
        local_socket, remote_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.channel = Channel(local_socket)
        self.channel.send(init._replace(drivers=[isolate_config(driver) for driver in init.drivers]))
        with remote_socket:
            # A new session isolates it from Ctrl-C and Ctrl-Z: lease expiry closes the valves instead.
            self.process = subprocess.Popen(
                [sys.executable, "-m", "sprayerd.daemon.valve_process", str(remote_socket.fileno())],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                pass_fds=[remote_socket.fileno()],
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        response = None
        if select.select([self.channel.socket], [], [], START_TIMEOUT_S)[0]:
            with suppress(EOFError):
                response = self.channel.receive()
        if not isinstance(response, ValveProcessStatus):
            self.kill()
            raise SprayerError(response or "the valve process did not start")

    def kill(self) -> None:
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_TIMEOUT_S)
        self.channel.socket.close()


def _close_abandoned_valves(init: ValveProcessInit) -> None:
    """Close valves that a killed run left open under other wiring than `init`, before its record is replaced."""
    for record, owner_uid, load_errors in load_wirings(init.lock_names[-1:]):
        if owner_uid != os.geteuid() or record.valves_closed:
            continue
        for cause in load_errors:
            log.error("cannot close the valves of the previous wiring", cause=cause)
        for driver in record.drivers:
            if driver in init.drivers or any(has_opposite_polarity(driver, current) for current in init.drivers):
                continue
            with suppress(SprayerError), ExitStack() as stack:  # a device that another daemon locks is skipped
                for lock in device_locks.acquire_device_locks(
                    [name for name in driver.get_lock_names() if name not in init.lock_names]
                ):
                    stack.enter_context(lock)
                for cause in close_valves([driver]).values():
                    log.error("cannot close the valves of the previous wiring", cause=cause)


class ValveLink:
    """The constructor starts the process, which first closes the valves."""

    def __init__(self, init: ValveProcessInit) -> None:
        self.last_received_s = time.monotonic()
        self.wheel_listeners: list[Callable[[WheelCount], None]] = []
        self._init = init
        for driver in filter(is_builtin, init.drivers):
            load_driver(driver)
        _close_abandoned_valves(init)
        self._is_wiring_stored = False
        self._child: _ValveProcess | None = _ValveProcess(init)
        self._recovery_error: Exception | None = None
        self._recovery_thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._sent_plan: Plan | None = None
        self._unsent_nozzles: tuple[Nozzle, ...] | None = None
        self._missed_tick_count = 0
        self._inputs: dict[InputName, bool] = {}
        self._faults: dict[tuple[Fault, int | None], str] = {}
        self._open_nozzles: set[int] = set()

    @property
    def pid(self) -> int | None:
        child = self._child
        return child.process.pid if child else None

    def wait_until_ready(self) -> None:
        child, self._child = self._child, None
        if child:
            child.wait_until_ready()
        self._child = child
        # No valve opens before the first lease, and a start that fails must keep the previous record.
        self._store_wiring(valves_closed=False)

    def renew_lease(self, plan: Plan, now_s: float) -> None:
        child = self._child
        renewal = LeaseRenewal(now_s + LEASE_S, None if plan is self._sent_plan else plan, self._unsent_nozzles)
        if child and child.channel.send(renewal):
            self._sent_plan, self._unsent_nozzles = plan, None

    def begin_run(self, nozzles: tuple[Nozzle, ...]) -> None:
        """The next plan is of a new controller."""
        self._init, self._unsent_nozzles = self._init._replace(nozzles=nozzles), nozzles

    def poll(self, now_s: float) -> list[Event]:
        """Call once a tick."""
        if self._recovery_error:
            raise self._recovery_error
        events: list[Event] = []
        if child := self._child:
            self._missed_tick_count += 1
            is_alive = self._receive_statuses(child, now_s, events)
            if not is_alive or (
                self._missed_tick_count >= TIMEOUT_TICK_COUNT and now_s - self.last_received_s > STATUS_TIMEOUT_S
            ):
                self._child, self._sent_plan, self._missed_tick_count = None, None, 0
                self._recovery_thread = threading.Thread(target=self._run_recovery, args=[child], name="recovery")
                self._recovery_thread.start()
                self._record_all_closed(now_s, events)
                reason = "it is unresponsive" if is_alive else "it exited"
                self._update_faults({**self._faults, (Fault.VALVE_PROCESS_LOST, None): reason}, now_s, events)
        return events

    def close(self) -> list[Event]:
        """Close the valves, stop the process, and return the final events."""
        self._closing.set()
        if self._recovery_thread:
            self._recovery_thread.join()
        events: list[Event] = []
        child, self._child = self._child, None
        if child:
            child.channel.socket.shutdown(socket.SHUT_WR)
            deadline_s = time.monotonic() + STOP_TIMEOUT_S
            while self._receive_statuses(child, time.monotonic(), events) and time.monotonic() < deadline_s:
                time.sleep(0.002)
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0.0, deadline_s - time.monotonic()))
            child.kill()
        if child and child.process.returncode == 0:
            valves_closed = all(fault != Fault.VALVE_LINK_LOST for fault, _ in self._faults)
        else:
            valves_closed = bool(child or self._recovery_thread) and not self._close_valves()
        self._record_all_closed(time.monotonic(), events)
        if valves_closed and self._is_wiring_stored:
            self._store_wiring(valves_closed=True)
        return events

    def _store_wiring(self, *, valves_closed: bool) -> None:
        drivers = self._init.drivers
        if all(isinstance(driver, VirtualConfig) and not driver.trace for driver in drivers):
            return
        try:
            save_wiring(WiringRecord(claims=self._init.lock_names, drivers=drivers, valves_closed=valves_closed))
            self._is_wiring_stored = True
        except OSError as error:
            log.error("cannot store the wiring, so `valves off` needs a valid configuration", cause=str(error))

    def _receive_statuses(self, child: _ValveProcess, now_s: float, events: list[Event]) -> bool:
        try:
            while isinstance(status := child.channel.receive(), ValveProcessStatus):
                self.last_received_s, self._missed_tick_count = now_s, 0
                self._convert_status(status, now_s, events)
        except EOFError:
            return False
        return True

    def _convert_status(self, status: ValveProcessStatus, now_s: float, events: list[Event]) -> None:
        if status.fired:
            edges, planned_s = zip(*status.fired, strict=True)
            events.append(ValveEdgesFired(now_s, edges, planned_s))
            for edge in edges:
                (self._open_nozzles.add if edge.on else self._open_nozzles.discard)(edge.valve)
        if changed_inputs := {name: on for name, on in status.inputs.items() if self._inputs.get(name) != on}:
            self._inputs |= changed_inputs
            events.append(Inputs(now_s, **{str(name): on for name, on in changed_inputs.items()}))
        for wheel_count in status.wheel_counts:
            for listener in self.wheel_listeners:
                listener(wheel_count)
        events += [LiquidReading(now_s, *sample) for sample in status.liquid_samples]
        events += [FaultChange(now_s, Fault.LEASE_LAPSED, True)] * status.lapse_count
        faults: dict[tuple[Fault, int | None], str] = {} if status.realtime else {(Fault.NO_REALTIME, None): ""}
        faults |= {
            (Fault.VALVE_LINK_LOST, driver): error_message for driver, error_message in status.driver_errors.items()
        }
        if any(name not in status.inputs for driver in self._init.drivers for name in driver.inputs):
            faults[Fault.INPUTS_UNKNOWN, None] = ""
        self._update_faults(faults, now_s, events)

    def _update_faults(self, faults: dict[tuple[Fault, int | None], str], now_s: float, events: list[Event]) -> None:
        events += [FaultChange(now_s, key[0], True, key[1], faults[key]) for key in faults.keys() - self._faults.keys()]
        events += [FaultChange(now_s, key[0], False, key[1]) for key in self._faults.keys() - faults.keys()]
        self._faults = faults

    def _record_all_closed(self, now_s: float, events: list[Event]) -> None:
        if self._open_nozzles:
            edges = tuple(Edge(now_s, nozzle, False) for nozzle in sorted(self._open_nozzles))
            events.append(ValveEdgesFired(now_s, edges, (now_s,) * len(edges)))
            self._open_nozzles.clear()

    def _close_valves(self) -> dict[int, str]:
        unavailable_drivers = close_valves(self._init.drivers)
        for cause in unavailable_drivers.values():
            log.error("cannot close the valves: cut their power", cause=cause)
        return unavailable_drivers

    def _run_recovery(self, failed_child: _ValveProcess) -> None:
        try:
            self._restart_process(failed_child)
        except Exception as error:  # `poll` raises it, which stops the daemon
            self._recovery_error = error

    def _restart_process(self, failed_child: _ValveProcess) -> None:
        enable_realtime(CORE_PRIORITY, inherited=True)  # the threads that close the valves need it too
        failed_child.kill()
        unavailable_drivers = self._close_valves()
        enable_realtime(CORE_PRIORITY, inherited=False)
        while not self._closing.is_set():
            try:
                child = _ValveProcess(self._init._replace(unavailable_drivers=tuple(unavailable_drivers.items())))
                child.wait_until_ready()
            except SprayerError, OSError:
                self._closing.wait(RETRY_INTERVAL_S)
                unavailable_drivers = close_valves(self._init.drivers)
            else:
                self.last_received_s, self._child = time.monotonic(), child
                self._wait_for_reconnection(child, [self._init.drivers[index] for index in unavailable_drivers])
                return

    def _wait_for_reconnection(self, child: _ValveProcess, unavailable_drivers: list[ValvesConfig]) -> None:
        """Close each unavailable device once it reconnects, then restart the process so that it opens the device."""
        while unavailable_drivers and not self._closing.wait(RETRY_INTERVAL_S) and self._child is child:
            if len(close_valves(unavailable_drivers)) < len(unavailable_drivers):
                child.process.terminate()
                return
