"""The service process, under a real daemon."""

import os
import signal
import socket
from pathlib import Path

import pytest

from hil.bench.cab import wait_until

RECORDER_PROGRAM = ("-m", "hil.bench.line_recorder")


def read_lines(sprayer, name="recorded-0"):
    path = sprayer.directory / name
    return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def read_events(sprayer, name="recorded-0"):
    return [
        line for line in read_lines(sprayer, name) if line[0] not in ("Snapshot", "Frame", "Tick", "EventGap", "Closed")
    ]


def has_exited(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except FileNotFoundError, ProcessLookupError:
        return True


@pytest.fixture
def sprayer(start_sprayer):
    sprayer = start_sprayer(RECORDER_PROGRAM)
    sprayer.wait_for_page()
    wait_until(
        lambda: {"Frame", "ValveEdgesFired", "Snapshot"} <= {line[0] for line in read_lines(sprayer)}, "recorded events"
    )
    return sprayer


def test_blocked_disk_write_stops_neither_page_nor_spray_and_loses_no_event(sprayer):
    pid = sprayer.send_command("status")["service_pid"]
    assert os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, sprayer.process.pid)
    (sprayer.directory / "blocked").touch()
    wait_until(lambda: "not_recording" in sprayer.get_displayed_faults(), "the notice")
    sprayer.valves.wait_open()
    assert sprayer.post_command("disarm").json["state"] == "disarmed"
    (sprayer.directory / "blocked").unlink()
    wait_until(lambda: "not_recording" not in sprayer.get_fault_codes(), "the notice to clear")
    os.kill(pid, signal.SIGTERM)  # systemd signals all processes simultaneously
    sprayer.stop()
    assert read_events(sprayer) == read_lines(sprayer, "processed-events")
    assert read_lines(sprayer)[-1][0] == "Closed"


def test_killing_the_daemon_closes_the_recording_and_terminates_the_service(sprayer):
    pid = sprayer.send_command("status")["service_pid"]
    sprayer.post_command("set", sensitivity="high")
    sprayer.process.kill()
    wait_until(lambda: has_exited(pid), "the service process to end")
    recorded = read_events(sprayer)
    assert recorded == read_lines(sprayer, "processed-events")[: len(recorded)]
    assert sum(kind == "OperatorCommand" for kind, _ in recorded) == sum(
        line[0] == "OperatorCommand" for line in read_lines(sprayer, "processed-events")
    )
    assert read_lines(sprayer)[-1][0] == "Closed"


def test_a_deadlocked_service_process_does_not_outlive_the_daemon(sprayer):
    pid, trigger_path = sprayer.send_command("status")["service_pid"], sprayer.directory / "deadlocked"
    trigger_path.touch()
    wait_until(lambda: not trigger_path.exists(), "the deadlock")
    sprayer.process.kill()
    wait_until(lambda: has_exited(pid), "the service process to end")


@pytest.mark.parametrize("failure", ["killed", "hung", "broken"])
def test_the_service_restarts_and_records_a_gap(sprayer, failure):
    if failure == "broken":
        (sprayer.directory / "broken").touch()
        assert (
            wait_until(lambda: sprayer.get_displayed_faults().get("not_recording"), "the notice")["detail"]
            == "the disk is full"
        )
        (sprayer.directory / "broken").unlink()
    else:
        os.kill(
            sprayer.send_command("status")["service_pid"], signal.SIGKILL if failure == "killed" else signal.SIGSTOP
        )
        wait_until(lambda: "service_lost" in sprayer.get_fault_codes(), "the notice")
    wait_until(lambda: not sprayer.get_fault_codes() & {"service_lost", "not_recording"}, "the notice to clear")
    sprayer.wait_for_page()
    assert sprayer.get_view()["state"] == "armed"
    sprayer.stop()
    recording_names = [path.name for path in sprayer.directory.glob("recorded-*")]
    gaps = [
        (float(line[2]), float(line[1]))
        for name in recording_names
        for line in read_lines(sprayer, name)
        if line[0] == "EventGap"
    ]
    recorded_events = [event for name in recording_names for event in read_events(sprayer, name)]
    assert len(recording_names) > 1
    for event in read_lines(sprayer, "processed-events"):
        assert event in recorded_events or any(start_s <= float(event[1]) <= end_s for start_s, end_s in gaps)


def test_a_busy_port_is_a_notice_until_it_is_free(start_sprayer):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        sprayer = start_sprayer(cab={"port": port})
        wait_until(lambda: "cab_unavailable" in sprayer.get_fault_codes(), "the notice")
        assert f"port {port}: address already in use" in sprayer.run_cli("cab").stderr
        sprayer.send_command("arm")
        sprayer.valves.wait_open()
    assert sprayer.wait_for_page() == f"http://127.0.0.1:{port}/"
    wait_until(lambda: "cab_unavailable" not in sprayer.get_fault_codes(), "the notice to clear")


def test_no_service_process_starts_if_page_and_recording_are_disabled(start_sprayer):
    sprayer = start_sprayer(cab={"enabled": False}, record={"enabled": False})
    assert "cab.enabled is false" in sprayer.run_cli("cab").stderr
    assert sprayer.send_command("status")["service_pid"] is None
    sprayer.stop()
