"""The valve process: sleeps until the next edge, and closes every valve when its lease expires."""

import gc
import select
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress

from sprayerd.core.scheduling.plan import TICK_S
from sprayerd.core.scheduling.scheduler import Scheduler
from sprayerd.daemon.valve_process.priority import VALVE_PRIORITY, enable_realtime, lock_memory
from sprayerd.daemon.valve_process.valve_bank import ValveBank
from sprayerd.errors import SprayerError
from sprayerd.ipc import device_locks
from sprayerd.ipc.thread_errors import exit_on_thread_error
from sprayerd.ipc.valve_messages import Channel, ValveProcessInit, ValveProcessStatus

# Wake-up latency: the loop busy-waits for this long before an edge.
BUSY_WAIT_S = 0.00015
# IPC is deferred while an edge is due within this window, for at most one tick.
EDGE_PRIORITY_WINDOW_S = 0.001
# So is the dispatch of later edges, for at most this long: every driver takes its edges further ahead than that.
DISPATCH_WINDOW_S = 0.0005
MAX_UNSENT_EDGE_COUNT = 2000
ALARM_AFTER_LAPSE_S = 0.5


class ValveLoop:
    def __init__(self, channel: Channel, init: ValveProcessInit, bank: ValveBank, realtime: bool) -> None:
        self.is_stopping = False
        self._channel, self._bank = channel, bank
        self._scheduler = Scheduler(init.nozzles, bank.lead_times_s)
        self._status = ValveProcessStatus(realtime)
        self._last_ipc_s = self._stale_since_s = self._reported_s = self._lease_until_s = 0.0
        self._is_alarm_on = self._had_lease = False

    def run(self) -> None:
        with suppress(EOFError):
            while not self.is_stopping:
                self._fire_due_edges()
                self._wait_for_next_event()

    def send_final_status(self) -> None:
        self._bank.close_all_valves()
        self._bank.poll(time.monotonic(), self._status)
        self._channel.send(self._status)

    def _fire_due_edges(self) -> None:
        now_s = time.monotonic()
        if self._scheduler.has_lease and now_s >= self._lease_until_s:
            self._receive_renewals(now_s)  # a renewal may be waiting
        scheduler, bank = self._scheduler, self._bank
        if now_s >= self._lease_until_s and self._had_lease:
            self._status.lapse_count += scheduler.plan.permits.armed
            scheduler.renew_lease(now_s, self._lease_until_s)
            self._close_all_valves(now_s)
        self._had_lease = scheduler.has_lease
        if scheduler.stale_timers and now_s >= self._stale_since_s + TICK_S:  # edges have left no time between them
            scheduler.renew_lease(now_s, self._lease_until_s)
        if now_s >= self._get_dispatch_s(bank.get_next_poll_s()) and (edges := scheduler.pop_due_edges(now_s)):
            bank.send(edges)
        previous_errors = self._status.driver_errors
        bank.poll(time.monotonic(), self._status)
        for driver in previous_errors.keys() ^ self._status.driver_errors.keys():
            scheduler.record_external_close(bank.nozzles_by_driver[driver], now_s)

    def _get_dispatch_s(self, poll_s: float) -> float:
        """Return when to dispatch the scheduler's next edge: after a driver's edge at `poll_s` that it could delay."""
        due_s = self._scheduler.get_next_due_s()
        return poll_s + BUSY_WAIT_S if due_s <= poll_s < due_s + DISPATCH_WINDOW_S else due_s

    def _wait_for_next_event(self) -> None:
        scheduler, now_s, poll_s = self._scheduler, time.monotonic(), self._bank.get_next_poll_s()
        wake_s, descriptors = min(self._get_dispatch_s(poll_s), poll_s - BUSY_WAIT_S), []
        if poll_s - now_s >= EDGE_PRIORITY_WINDOW_S or now_s >= self._last_ipc_s + TICK_S:
            self._last_ipc_s = now_s
            self._send_status(now_s)
            if self._receive_renewals(now_s):
                return
            wake_s = min(wake_s, self._reported_s + TICK_S)
            descriptors = [self._channel.socket.fileno(), *self._bank.get_descriptors()]
        # A new plan takes milliseconds to apply to 320 nozzles, so it is applied between the edges.
        while scheduler.stale_timers and (now_s := time.monotonic()) < wake_s:
            wake_s = min(wake_s, scheduler.reschedule_stale_timer(now_s))
        sleep_s = wake_s - time.monotonic()
        # A driver's own thread may close its descriptor concurrently.
        with suppress(OSError):
            if sleep_s > 0 and select.select(descriptors, [], [], sleep_s)[0]:
                return
        if poll_s - time.monotonic() <= BUSY_WAIT_S:
            while time.monotonic() < poll_s:
                pass

    def _receive_renewals(self, now_s: float) -> bool:
        """Apply the latest plan and lease. Return True if a renewal was received."""
        lease_until_s, plan = None, None
        while renewal := self._channel.receive():
            lease_until_s, plan = renewal.lease_until_s, renewal.plan or plan
            if renewal.nozzles:
                self._close_all_valves(now_s)
                self._scheduler = Scheduler(renewal.nozzles, self._bank.lead_times_s)
        if lease_until_s is None:
            return False
        scheduler = self._scheduler
        if not scheduler.stale_timers:
            self._stale_since_s = now_s
        previous_permits, self._lease_until_s = scheduler.plan.permits, lease_until_s
        scheduler.renew_lease(now_s, lease_until_s, plan, defer=True)
        permits = scheduler.plan.permits
        are_all_faulted = len(permits.faulted) == len(scheduler.plan.spans) > len(previous_permits.faulted)
        if previous_permits.armed > permits.armed or are_all_faulted:
            self._close_all_valves(now_s)
        return True

    def _close_all_valves(self, now_s: float) -> None:
        """Faster than an off edge for each valve, as it also cancels a slow link's queued edges."""
        self._bank.close_all_valves()
        self._scheduler.record_external_close(range(len(self._bank.lead_times_s)), now_s)

    def _send_status(self, now_s: float) -> None:
        if now_s < self._reported_s + TICK_S:
            return
        self._reported_s, status, permits = now_s, self._status, self._scheduler.plan.permits
        if self._channel.send(status):
            self._status = ValveProcessStatus(status.realtime, driver_errors=status.driver_errors, inputs=status.inputs)
        else:
            del status.fired[:-MAX_UNSENT_EDGE_COUNT], status.wheel_counts[:-1], status.liquid_samples[:-1]
        alarm = permits.alarm or (permits.armed and now_s > self._lease_until_s + ALARM_AFTER_LAPSE_S)
        if alarm != self._is_alarm_on:
            self._is_alarm_on = alarm
            self._bank.set_alarm(alarm)


def main(descriptor: int) -> None:
    threading.excepthook = exit_on_thread_error
    channel = Channel(socket.socket(fileno=descriptor))
    select.select([descriptor], [], [])
    init: ValveProcessInit = channel.receive()
    sys.setswitchinterval(0.0002)
    with ExitStack() as stack:
        try:
            for lock in device_locks.acquire_device_locks(
                [device_locks.VALVE_PROCESS_PREFIX + name for name in init.lock_names]
            ):
                stack.enter_context(lock)
            realtime = enable_realtime(VALVE_PRIORITY, inherited=True)
            loop = ValveLoop(channel, init, ValveBank(init.drivers, dict(init.unavailable_drivers), stack), realtime)
        except SprayerError as error:
            channel.send(str(error))
            return
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGABRT):
            signal.signal(signal_number, lambda *_: setattr(loop, "is_stopping", True))
        gc.freeze()
        lock_memory()
        loop.run()
        loop.send_final_status()


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except SprayerError:  # a driver did not confirm closing; the main process retries and reports it
        sys.exit(1)
