"""The real daemon with virtual valves. The bench in hil/ injects faults into each real driver."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest

from hil.bench.device import wait_until
from hil.bench.relays import LcusBoard
from hil.bench.wire import FakeSerialPort
from sprayerd.config.file import load_wiring
from sprayerd.ipc import device_locks
from sprayerd.ipc.device_locks import is_authorized
from sprayerd.pipeline.log_writer import encode_journal_fields
from tests.rigs import write_config

VALVES = {"driver": "virtual", "trace": "trace.csv"}


@pytest.fixture
def broadcast_config_path(tmp_path, long_video):
    return write_config(tmp_path, camera={"source": long_video}, valves=VALVES, spray={"mode": "broadcast"})


def read_valve_trace(path):
    """Return the channels that are open at the end of the trace, and whether any ever opened."""
    rows = [line.split(",") for line in (path.parent / "trace.csv").read_text().splitlines()]
    return [channel for channel, on in {row[1]: row[2] for row in rows}.items() if on == "1"], any(
        row[2] == "1" for row in rows
    )


def are_all_nozzles_open(status):
    return len(status["open_nozzles"]) == 12


def read_pulses(path):
    with path.open() as file:
        return np.array(sorted([float(value) for value in row.values()] for row in csv.DictReader(file)))


def test_run_and_replay_give_the_same_pulses(tmp_path, short_video, sprayerd):
    path = write_config(tmp_path, camera={"source": short_video}, valves=VALVES)
    assert sprayerd("replay", path, "--pulses", tmp_path / "replay.csv").returncode == 0
    assert not (tmp_path / "trace.csv").exists()
    completed = sprayerd("run", path, "--arm", "--json", "--pulses", tmp_path / "run.csv")
    assert completed.returncode == 0
    replay_pulses, live_pulses = read_pulses(tmp_path / "replay.csv"), read_pulses(tmp_path / "run.csv")
    assert len(replay_pulses) == 26
    assert read_valve_trace(path) == ([], True)
    if json.loads(completed.stdout)["totals"]["lease_lapses"] or "valve_process_lost" in completed.stderr:
        pytest.skip("the computer stalled, and the lease correctly closed the valves")
    # The benchmark measures the jitter. This tolerance is for a loaded host with no real-time priority.
    assert live_pulses == pytest.approx(replay_pulses, abs=0.05)
    assert np.median(abs(live_pulses - replay_pulses)[:, 1:]) < 0.005


def test_daemon_starts_disarmed_and_executes_commands(broadcast_config_path, start_daemon, sprayerd):
    daemon = start_daemon(broadcast_config_path)
    daemon.wait_until(lambda status: status["totals"]["looks"] > 1)
    assert read_valve_trace(broadcast_config_path) == ([], False)
    assert sprayerd("status", broadcast_config_path).stdout.startswith("DISARMED")
    assert sprayerd("arm", broadcast_config_path).stdout.startswith("ARMED")
    daemon.wait_until(are_all_nozzles_open)
    assert "standstill" in sprayerd("prime", broadcast_config_path).stderr
    assert (
        "spot, high sensitivity"
        in sprayerd("set", broadcast_config_path, "--mode", "spot", "--sensitivity", "HIGH").stdout
    )
    settings_result = sprayerd("set", broadcast_config_path, "--sensitivity", "6", "--min-weed-mm", "25")
    assert "spot, sensitivity 6, weeds from 25 mm" in settings_result.stdout
    assert sprayerd("disarm", broadcast_config_path).stdout.startswith("DISARMED")
    daemon.wait_until(lambda status: not status["open_nozzles"])
    assert not daemon.stop()["armed"]
    assert "no daemon is running" in sprayerd("arm", broadcast_config_path).stderr


def test_second_daemon_is_rejected(broadcast_config_path, start_daemon, sprayerd):
    daemon = start_daemon(broadcast_config_path, "--arm")
    second_run = sprayerd("run", broadcast_config_path)
    assert (second_run.returncode, "another sprayerd" in second_run.stderr) == (1, True)
    daemon.wait_until(are_all_nozzles_open)


def test_valves_off_disarms_a_live_daemon(broadcast_config_path, start_daemon, sprayerd):
    daemon = start_daemon(broadcast_config_path, "--arm")
    daemon.wait_until(are_all_nozzles_open)
    assert sprayerd("valves", "off", broadcast_config_path).returncode == 0
    assert read_valve_trace(broadcast_config_path) == ([], True)
    sprayerd("arm", broadcast_config_path)
    daemon.wait_until(are_all_nozzles_open)
    broadcast_config_path.write_text("invalid TOML")
    assert sprayerd("valves", "off", broadcast_config_path).returncode == 0
    assert read_valve_trace(broadcast_config_path) == ([], True)


def test_valves_off_closes_valves_when_both_processes_hang(broadcast_config_path, start_daemon, sprayerd):
    daemon = start_daemon(broadcast_config_path, "--arm")
    status = daemon.wait_until(are_all_nozzles_open)
    os.kill(status["valve_pid"], signal.SIGSTOP)
    os.kill(status["pid"], signal.SIGSTOP)
    assert "killed" in sprayerd("valves", "off", broadcast_config_path).stdout
    assert read_valve_trace(broadcast_config_path) == ([], True)
    assert daemon.process.wait(5) == -signal.SIGKILL


def test_lease_expiry_closes_valves_is_counted_and_recovers(broadcast_config_path, start_daemon):
    daemon = start_daemon(broadcast_config_path, "--arm")
    pid = daemon.wait_until(are_all_nozzles_open)["pid"]
    os.kill(pid, signal.SIGSTOP)
    time.sleep(0.4)
    assert read_valve_trace(broadcast_config_path) == ([], True)
    os.kill(pid, signal.SIGCONT)
    daemon.wait_until(lambda status: status["totals"]["lease_lapses"] and are_all_nozzles_open(status))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_lost_valve_process_is_replaced(broadcast_config_path, start_daemon, signal_number):
    daemon = start_daemon(broadcast_config_path, "--arm")
    initial_pid = daemon.wait_until(are_all_nozzles_open)["valve_pid"]
    os.kill(initial_pid, signal_number)
    daemon.wait_until(lambda status: status["valve_pid"] not in (None, initial_pid) and are_all_nozzles_open(status))


def test_board_unplugged_during_recovery_is_never_reported_closed(
    tmp_path, long_video, start_daemon, sprayerd, request
):
    def build_fault_predicate(code):
        return lambda status: code in [fault["code"] for fault in status["faults"]]

    drivers = [{"driver": "lcus", "port": "relays", "nozzles": [1]}, VALVES | {"nozzles": [*range(2, 13)]}]
    path = write_config(tmp_path, camera={"source": long_video}, valves=drivers, spray={"mode": "broadcast"})
    received = bytearray()
    port = FakeSerialPort(tmp_path / "relays", lambda data, at_s: received.extend(data))
    request.addfinalizer(port.unplug)
    daemon = start_daemon(path, "--arm")
    initial_pid = daemon.wait_until(are_all_nozzles_open)["valve_pid"]
    port.unplug()
    daemon.wait_until(build_fault_predicate("valve_link_lost"))
    os.kill(initial_pid, signal.SIGKILL)
    daemon.wait_until(
        lambda status: status["valve_pid"] not in (None, initial_pid) and len(status["open_nozzles"]) == 11
    )
    assert "cut the valves' power" in sprayerd("valves", "off", path).stderr
    received.clear()
    port.plug()
    daemon.wait_until(lambda status: not build_fault_predicate("valve_link_lost")(status))
    assert wait_until(lambda: received[:4], "a command") == bytes([0xA0, 1, 0, 0xA1])


def test_command_reaches_daemon_of_its_configuration_after_ports_are_renumbered(tmp_path, long_video, start_daemon):
    directories, daemons = [tmp_path / "left", tmp_path / "right"], []
    with ExitStack() as stack:
        for directory in directories:
            directory.mkdir()
            board = stack.enter_context(LcusBoard(directory, 12))
            path = write_config(directory, camera={"source": long_video}, valves=board.table, cab={"enabled": False})
            daemons.append(start_daemon(path))
        left_link, right_link = (directory / "relays" for directory in directories)
        left_link.rename(tmp_path / "swap")
        right_link.rename(left_link)
        (tmp_path / "swap").rename(right_link)
        assert [daemon.wait_until(bool)["pid"] for daemon in daemons] == [daemon.process.pid for daemon in daemons]


def test_missing_camera_faults_only_its_own_nozzles(tmp_path, long_video, start_daemon):
    cameras = [{"source": long_video}, {"source": "/dev/no-such-camera", "right_m": 1.2}]
    path = write_config(tmp_path, camera=cameras, valves=VALVES, nozzles={"right_m": [-0.45, 1.2]})
    status = start_daemon(path, "--arm").wait_until(lambda status: status["totals"]["pulses"])
    assert status["faulted_nozzles"] == [2]
    assert any(fault["number"] == 2 and "/dev/no-such-camera" in fault["detail"] for fault in status["faults"])


def test_systemd_receives_ready_and_watchdog_notifications(broadcast_config_path, start_daemon, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0sprayerd-test-{os.getpid()}")
        systemd.settimeout(20)
        start_daemon(
            broadcast_config_path,
            env=os.environ | {"NOTIFY_SOCKET": f"@sprayerd-test-{os.getpid()}", "WATCHDOG_USEC": "400000"},
        )
        assert [systemd.recv(99) for _ in range(4)][1:] == [b"READY=1", b"WATCHDOG_USEC=400000", b"WATCHDOG=1"]


def test_tank_level_persists_across_restart(tmp_path, long_video, start_daemon, sprayerd):
    job = {"growing": "fallow", "tank_l": 50}
    path = write_config(tmp_path, camera={"source": long_video}, valves=VALVES, job=job, nozzles={"flow_lpm": 1})
    daemon = start_daemon(path)
    assert "20 L in the tank" in sprayerd("refill", path, "--litres", 20).stdout
    daemon.stop()
    assert start_daemon(path).wait_until(bool)["tank_left_l"] == 20


def test_malformed_control_requests_are_rejected(broadcast_config_path, start_daemon):
    daemon = start_daemon(broadcast_config_path)
    for line in (
        b"",
        b"arm",
        b"[]",
        b'{"action": "open"}',
        b"[" * 16000,
        b'{"action": "prime", "seconds": "x"}',
        b"\xff",
    ):
        with device_locks.connect_to_holder(load_wiring(broadcast_config_path).get_lock_names(), 10) as connection:
            connection.sendall(line + b"\n")
            assert "error" in json.loads(connection.recv(999))
    assert not daemon.wait_until(bool)["armed"]


def test_only_own_user_or_group_is_authorized():
    assert is_authorized(device_locks.PeerCredentials(1, os.getuid(), os.getgid()))
    assert not is_authorized(device_locks.PeerCredentials(1, 65534, 65534))


def test_a_line_break_cannot_forge_a_journal_field():
    fields = (
        encode_journal_fields({"event": "fault", "level": "warning", "detail": "a\nPRIORITY=0"}).decode().splitlines()
    )
    assert [field for field in fields if field.startswith("PRIORITY")] == ["PRIORITY=4"]
    assert "SPRAYERD_DETAIL=a PRIORITY=0" in fields


def test_valves_off_imports_no_numerical_libraries(broadcast_config_path):
    command = [sys.executable, "-X", "importtime", "-m", "sprayerd", "valves", "off", broadcast_config_path]
    imported_modules = {
        line.rpartition("|")[2].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "sprayerd.daemon.emergency_shutoff" in imported_modules
    assert not imported_modules & {"numpy", "cv2", "onnxruntime", "torch"}
