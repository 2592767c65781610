"""Valve access through a daemon, so that the lease and the interlocks apply during calibration."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.config.cab import CabConfig
from sprayerd.config.detector import DetectorConfig
from sprayerd.config.rig import build_rig
from sprayerd.config.root import Config
from sprayerd.config.speed import FixedConfig
from sprayerd.core.arming import MAX_TEST_PULSE_S
from sprayerd.core.faults import FAULT_TABLE
from sprayerd.core.status import Status
from sprayerd.daemon.main_loop import Daemon
from sprayerd.detectors.factory import GREEN
from sprayerd.errors import SprayerError
from sprayerd.ipc.control_client import DaemonClient, is_running
from sprayerd.pipeline.log_writer import LogWriter
from sprayerd.pipeline.observer import Observer

POLL_INTERVAL_S = 0.02
DRIVER_STATUS_DELAY_S = 0.2  # for the slowest driver to flush its queue and report its state
METER_DELAY_S = 0.8  # one reading, and the meter's lag
READY_TIMEOUT_S = 4.0  # a valve board takes up to 2 s to boot
STOP_SERVICE_HINT = "stop it with `sudo systemctl stop sprayerd`"


class _BlankCamera:
    """Test pulses need no frames, and must work without a working camera."""

    is_recorded, size_px, fps = False, (64, 48), 10.0

    def grab(self) -> float:
        time.sleep(1 / self.fps)
        return time.monotonic()

    def decode(self) -> Image:
        return np.zeros((*self.size_px[::-1], 3), np.uint8)

    def close(self) -> None:
        pass


class _StartObserver(Observer):
    def __init__(self) -> None:
        self.event = threading.Event()

    def on_start(self, start_s: float) -> None:
        self.event.set()


def require_daemon_stopped(config: Config, device_name: str, alternative: str) -> None:
    if is_running(config):
        raise SprayerError(f"the daemon holds {device_name}; {STOP_SERVICE_HINT}, {alternative}")


def build_water_test_config(config: Config) -> Config:
    """Spray anything green, with dose limits, zones, the cab page and other sections disabled."""
    spray = config.spray.model_copy(update={"mode": "spot", "when_blind": "close", "overlap_shutoff": False})
    overrides = {"job": None, "zones": None, "boom": None, "cab": CabConfig(enabled=False)}
    return config.model_copy(update={"detector": DetectorConfig(model=GREEN), "spray": spray, **overrides})


@contextmanager
def run_embedded_daemon(
    config: Config, *, arm: bool, observers: Sequence[Observer] = (), use_blank_cameras: bool = False
) -> Iterator[None]:
    """Run in this process, so that the lease expires on every exit path."""
    start_observer = _StartObserver()
    with closing(LogWriter(logging.ERROR)) as log, ThreadPoolExecutor(1, "daemon") as executor:
        daemon = Daemon(
            config,
            log,
            [*observers, start_observer],
            [_BlankCamera] * len(config.camera) if use_blank_cameras else None,
        )
        future = executor.submit(daemon.run, arm=arm)
        try:
            while not (future.done() or start_observer.event.wait(POLL_INTERVAL_S)):
                pass
            if future.done():
                future.result()
            yield
        finally:
            daemon.is_stopping = True
            future.result()


@contextmanager
def open_valve_session(config: Config, *, is_driving: bool) -> Iterator[ValveSession]:
    """Use the running daemon, which the operator must have armed, or else start an embedded one."""
    if not is_running(config):
        embedded_config = build_water_test_config(config)
        if not is_driving:  # at zero speed the interlocks allow only test pulses
            embedded_config = embedded_config.model_copy(update={"speed": [FixedConfig(source="fixed", kmh=0)]})
        with run_embedded_daemon(embedded_config, arm=True, use_blank_cameras=not is_driving):
            yield ValveSession(config, READY_TIMEOUT_S)
        return
    status = DaemonClient(config).get_status()
    if status.rig_digest != build_rig(config).digest:
        raise SprayerError(
            f"the daemon started before {config.path} last changed, or has a cab job loaded; "
            "finish the job, run `sudo systemctl restart sprayerd` and try again"
        )
    if is_driving and (config.detector.model != GREEN or config.job or status.mode != "spot"):
        raise SprayerError(f"the daemon's model, job or mode would not spray the marker exactly; {STOP_SERVICE_HINT}")
    if is_driving and status.overlap_shutoff and status.position:
        raise SprayerError(f"the daemon's overlap shut-off would spray the marker only once; {STOP_SERVICE_HINT}")
    if not status.armed:
        raise SprayerError(f"the daemon holds the valves and is disarmed; run `sprayerd arm`, or {STOP_SERVICE_HINT}")
    try:
        yield ValveSession(config, 0)
    except BaseException:
        with suppress(SprayerError):
            DaemonClient(config).disarm()
        raise


class ValveSession:
    def __init__(self, config: Config, timeout_s: float) -> None:
        self.pressures_bar: list[float] = []  # measured while a valve was held open
        self._client = DaemonClient(config)
        deadline_s = time.monotonic() + timeout_s
        time.sleep(DRIVER_STATUS_DELAY_S)
        while reason := _find_blocking_reason(self._client.get_status()):
            if time.monotonic() > deadline_s:
                raise SprayerError(reason)
            time.sleep(POLL_INTERVAL_S)

    def hold_open(self, nozzle: int, duration_s: float) -> bool:
        """Block until the valve has closed again. Return True if the flow was uninterrupted."""
        totals_before = self._client.get_status().totals
        end_s = time.monotonic() + duration_s
        action = "pulse" if duration_s <= MAX_TEST_PULSE_S else "prime"
        status = self._client.send_command(action, nozzles=[nozzle], seconds=duration_s)
        while status.state == "priming" or nozzle + 1 in status.open_nozzles:
            if reason := _find_blocking_reason(status):
                raise SprayerError(reason)
            if status.pressure_bar is not None:
                self.pressures_bar.append(status.pressure_bar)
            time.sleep(POLL_INTERVAL_S)
            status = self._client.get_status()
        if time.monotonic() < end_s:
            raise SprayerError(
                _find_blocking_reason(status) or "the machine moved, which closes the valve; keep it still"
            )
        time.sleep(DRIVER_STATUS_DELAY_S)
        totals_after = self._client.get_status().totals
        if totals_after.pulses == totals_before.pulses:
            raise SprayerError(f"nozzle {nozzle + 1} did not open; is its section switched off, or in a no-spray zone?")
        return totals_after.lease_lapses == totals_before.lease_lapses

    def read_metered_l(self) -> float:
        """Return the flow meter's total, once it includes the last pulse; 0 without a meter."""
        if self._client.get_status().metered_l is not None:
            time.sleep(METER_DELAY_S)
        return self._client.get_status().metered_l or 0.0

    def wait_for_spray(self, timeout_s: float) -> tuple[float, float, bool]:
        """Block until a stripe is sprayed. Return the speed, the effective margin, and whether it started late."""
        deadline_s = time.monotonic() + timeout_s
        status = initial_status = self._client.get_status()
        while status.totals.pulses == initial_status.totals.pulses or status.speed_kmh is None:
            if not status.armed or time.monotonic() > deadline_s:
                raise SprayerError(
                    _find_blocking_reason(status) or "nothing was sprayed; `sprayerd calibrate view` shows the view"
                )
            time.sleep(POLL_INTERVAL_S)
            status = self._client.get_status()
        speed_mps, margin_m = status.speed_kmh / 3.6, status.margin_along_mm / 1000
        while status.open_nozzles and time.monotonic() < deadline_s:
            time.sleep(POLL_INTERVAL_S)
            status = self._client.get_status()
        time.sleep(DRIVER_STATUS_DELAY_S)
        is_late = status.totals.late_sprays > initial_status.totals.late_sprays
        return speed_mps, margin_m, is_late


def _find_blocking_reason(status: Status) -> str | None:
    for fault in status.faults:
        if FAULT_TABLE[fault.code].stops_priming:
            detail = f" ({fault.detail})" if fault.detail else ""
            return f"no valve can open. {fault.text}{detail}. {fault.remedy}"
    return None if status.armed else "the sprayer is disarmed; turn the master switch on and try again"
