"""The fault matrix: each row is injected into a daemon that has every valve open.

Each scenario asserts the expected behaviour and returns the closing latency. Both hil/test_faults.py and
benchmarks/fault_matrix.py run them.
"""

import fcntl
import os
import random
import resource
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hil.bench import field
from hil.bench.device import wait_until
from hil.bench.devices import DRIVERS, SERIAL_DRIVERS
from hil.bench.model import write_model
from hil.bench.sprayer import SprayerHarness

VALVE_COUNT = len(field.NOZZLES_RIGHT_M)
STAYS_CLOSED_S = 0.25
WATCHDOG_S = 2.0  # WatchdogSec in systemd/sprayerd.service


class ScenarioUnavailableError(Exception):
    """This row cannot be run here."""


class FaultResult(NamedTuple):
    closed_s: float | None  # from the fault to the last valve closing; None if spraying must continue
    intervention: str = ""  # the external action needed, if any
    interruption_count: int = 0


class FaultScenario(NamedTuple):
    name: str
    run: Callable[[Path, object], FaultResult]
    drivers: tuple[str, ...] = DRIVERS
    timeout_s: float = 0.0  # the nominal timeout, at default settings


def start_spraying(sprayer, *options, **keywords):
    sprayer.start("--arm", *options, **keywords)
    sprayer.valves.wait_open()
    sprayer.find_processes()
    # A low update rate is assumed until the receiver's second sentence.
    # A random delay lets repeated runs cover each phase of the timers.
    time.sleep(0.11 + random.uniform(0, 0.1))
    sprayer.valves.wait_open()


def measure_close_time_s(valves, since_s, stays_closed=True):
    def get_first_off_times_s():
        times_s = {valve: at_s for at_s, valve, on in valves.changes[::-1] if not on and at_s > since_s}
        return times_s if len(times_s) == VALVE_COUNT else None

    closed_s = max(wait_until(get_first_off_times_s, "every valve to close").values())
    if stays_closed:
        time.sleep(STAYS_CLOSED_S)
        assert not valves.open_valves
        assert not valves.list_on_edges(closed_s)
    return closed_s - since_s


def inject_signal(signal_number, names, directory, valves):
    with SprayerHarness(directory, valves) as sprayer:
        start_spraying(sprayer)
        since_s = time.monotonic()
        if len(names) == 2 and signal_number == signal.SIGKILL:
            sprayer.send_signal(signal.SIGSTOP, *names)  # otherwise one could react to the other's exit
        sprayer.send_signal(signal_number, *names)
        if len(names) == 2 and signal_number != signal.SIGTERM and valves.table["driver"] != "board":
            sprayer.send_signal(signal.SIGKILL, *names)  # emulates systemd: the watchdog's kill, then ExecStopPost
            sprayer.process.wait()
            assert sprayer.run_cli("valves", "off").returncode == 0
            return FaultResult(
                measure_close_time_s(valves, since_s) + WATCHDOG_S * (signal_number == signal.SIGSTOP), "systemd"
            )
        closed_s = measure_close_time_s(valves, since_s, stays_closed="main" in names)
        if signal_number == signal.SIGSTOP:
            sprayer.send_signal(signal.SIGCONT, *names)
        if signal_number == signal.SIGSTOP or "main" not in names:
            valves.wait_open()
        return FaultResult(closed_s)


def assert_closure_alarm_and_recovery(sprayer, code, inject, recover):
    """`inject` may return the time at which the fault began."""
    start_spraying(sprayer)
    since_s = time.monotonic()
    since_s = inject() or since_s
    # Before its timeout the daemon may close and reopen, as after a lease expiry, so use the last off edge.
    wait_until(
        lambda: not sprayer.valves.open_valves and code in sprayer.get_fault_codes(), f"closed valves and {code}"
    )
    raised_s = time.monotonic()
    time.sleep(STAYS_CLOSED_S)
    assert not sprayer.valves.open_valves
    assert not sprayer.valves.list_on_edges(raised_s)
    closed_s = sprayer.valves.changes[-1].at_s - since_s
    if sprayer.valves.has_alarm:
        wait_until(lambda: sprayer.valves.alarm, "the alarm")
    if recover:
        recover()
        sprayer.valves.wait_open()
    return FaultResult(closed_s)


def inject_camera_fault(state, code, directory, valves):
    with SprayerHarness(directory, valves) as sprayer:
        inject, recover = partial(sprayer.set_camera, state), partial(sprayer.set_camera, "green")
        return assert_closure_alarm_and_recovery(sprayer, code, inject, recover)


def inject_model_fault(fault_name, code, directory, valves):
    with SprayerHarness(directory, valves, detector={"model": str(write_model(directory / "bench.onnx"))}) as sprayer:

        def inject():
            sprayer.set_camera(fault_name)
            path = directory / "fault-times"
            return float(wait_until(lambda: path.exists() and path.read_text(), "a frame to be used").split()[0])

        recover = None if fault_name == "hang" else partial(sprayer.set_camera, "green")
        return assert_closure_alarm_and_recovery(sprayer, code, inject, recover)


def inject_speed_fault(attribute, value, code, directory, valves):
    with SprayerHarness(directory, valves) as sprayer:
        set_value = partial(setattr, sprayer.receiver, attribute)
        recover = partial(set_value, getattr(sprayer.receiver, attribute))
        return assert_closure_alarm_and_recovery(sprayer, code, partial(set_value, value), recover)


def unplug_receiver(directory, valves):
    with SprayerHarness(directory, valves) as sprayer:
        return assert_closure_alarm_and_recovery(sprayer, "speed_lost", sprayer.receiver.unplug, sprayer.receiver.plug)


def interrupt_link(interrupt, restore, directory, valves):
    """Disarm while the link is down. A relay board must close once the link is restored."""
    with SprayerHarness(directory, valves) as sprayer:
        if valves.table["driver"] == "board":
            return assert_closure_alarm_and_recovery(
                sprayer, "valve_link_lost", partial(interrupt, valves), partial(restore, valves)
            )
        start_spraying(sprayer)
        interrupt(valves)
        if not (
            valves.table["driver"] == "lcus" and valves.serial_port.noise_fraction
        ):  # it never replies, so noise is undetectable
            wait_until(lambda: "valve_link_lost" in sprayer.get_fault_codes(), "the fault")
            assert sprayer.send_command("status")["alarm"]
        sprayer.send_command("disarm")
        time.sleep(STAYS_CLOSED_S)
        since_s = time.monotonic()
        restore(valves)
        return FaultResult(measure_close_time_s(valves, since_s), "link back")


def replug_link(directory, valves):
    with SprayerHarness(directory, valves) as sprayer:
        start_spraying(sprayer)
        since_s = time.monotonic()
        valves.unplug()
        valves.plug()
        closed_s = measure_close_time_s(valves, since_s, stays_closed=False)
        valves.wait_open()
        return FaultResult(closed_s)


def inject_board_fault(method_name, directory, valves):
    if not hasattr(valves, method_name):
        raise ScenarioUnavailableError("needs the simulated board")
    with SprayerHarness(directory, valves) as sprayer:
        start_spraying(sprayer)
        since_s = time.monotonic()
        getattr(valves, method_name)()
        closed_s = measure_close_time_s(valves, since_s, stays_closed=False)
        valves.wait_open()
        return FaultResult(closed_s)


def assert_spraying_continues(sprayer, inject_fault):
    """Call `inject_fault` for at least 1 s while the daemon logs, then check that it still executes a Disarm."""
    since_s = time.monotonic()
    for step in range(20):
        inject_fault(step)
        sprayer.send_command("set", mode=("broadcast", "spot")[step % 2])
        time.sleep(0.05)
    interruption_count = sum(
        change.valve == 0 for change in sprayer.valves.changes if change.at_s > since_s and not change.on
    )
    sprayer.valves.wait_open()
    sprayer.send_command("disarm")
    sprayer.valves.wait_closed()
    return FaultResult(None, interruption_count=interruption_count)


def fill_disk(directory, valves):
    with SprayerHarness(directory, valves) as sprayer:
        start_spraying(sprayer, "--pulses", directory / "pulses.csv")
        for pid in sprayer.list_pids():
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))  # every write to a file now fails
        result = assert_spraying_continues(sprayer, lambda _: None)
        assert "log_blocked" in sprayer.get_fault_codes()
        return result


def block_log(directory, valves):
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "w"), SprayerHarness(directory, valves) as sprayer:
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)  # the pipe is never read
        start_spraying(sprayer, stderr=writer)

        def generate_log_lines(_):
            for mode in ("broadcast", "spot") * 12:
                sprayer.send_command("set", mode=mode)

        result = assert_spraying_continues(sprayer, generate_log_lines)
        assert "log_blocked" in sprayer.get_fault_codes()
        return result


def step_wall_clock(directory, valves):
    with SprayerHarness(directory, valves) as sprayer:
        sprayer.popen = subprocess.Popen  # sitecustomize must patch `time` before any import
        sprayer.set_file("clock", "0")
        sprayer.environment["BENCH_CLOCK"] = str(directory / "clock")
        start_spraying(sprayer)
        return assert_spraying_continues(
            sprayer, lambda step: sprayer.set_file("clock", "18000" if step < 10 else "-18000")
        )


PROCESSES = {"main process": ("main",), "valve process": ("valve",), "both": ("valve", "main")}
PROCESS_ROWS = [
    FaultScenario(f"{signal_number.name}, {label}", partial(inject_signal, signal_number, names))
    for signal_number in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP)
    for label, names in PROCESSES.items()
]
SENSOR_ROWS = [
    FaultScenario("Camera hung", partial(inject_camera_fault, "hung", "camera_lost"), timeout_s=0.5),
    FaultScenario("Camera dead", partial(inject_camera_fault, "dead", "camera_lost")),
    FaultScenario("Camera frozen", partial(inject_camera_fault, "frozen", "camera_frozen"), timeout_s=20 / field.FPS),
    FaultScenario("Model hung", partial(inject_model_fault, "hang", "model_hung"), timeout_s=1.0),
    FaultScenario("Model crashes", partial(inject_model_fault, "crash", "model_failed")),
    FaultScenario("Model gives NaN", partial(inject_model_fault, "nan", "model_failed")),
    FaultScenario("Speed unplugged", unplug_receiver, timeout_s=0.5),
    FaultScenario("Speed silent", partial(inject_speed_fault, "state", "silent", "speed_lost"), timeout_s=0.5),
    # A fix may repeat for a second before the usual timeout starts.
    FaultScenario(
        "Speed repeats one sentence", partial(inject_speed_fault, "state", "repeating", "speed_lost"), timeout_s=1.5
    ),
    FaultScenario("Speed has no fix", partial(inject_speed_fault, "state", "no fix", "speed_lost"), timeout_s=0.5),
    FaultScenario(
        "Speed absurd", partial(inject_speed_fault, "speed_mps", 90.0, "speed_absurd"), timeout_s=0.1
    ),  # its next sentence
]
LINK_ROWS = [
    FaultScenario(
        "Serial unplugged",
        partial(interrupt_link, lambda device: device.unplug(), lambda device: device.plug()),
        SERIAL_DRIVERS,
    ),
    FaultScenario("Serial replugged at once", replug_link, SERIAL_DRIVERS),
    FaultScenario(
        "Serial corrupted",
        partial(interrupt_link, lambda device: device.set_noise(1), lambda device: device.set_noise(0)),
        SERIAL_DRIVERS,
    ),
    FaultScenario("Board reset", partial(inject_board_fault, "reset"), ("board",)),
    FaultScenario("Firmware hung", partial(inject_board_fault, "hang"), ("board",)),
]
NON_STOPPING_ROWS = [
    FaultScenario("Disk full", fill_disk),
    FaultScenario("Log blocked", block_log),
    FaultScenario("Wall clock jumps", step_wall_clock),
]
ROWS = PROCESS_ROWS + SENSOR_ROWS + LINK_ROWS + NON_STOPPING_ROWS
