"""State that persists across a restart: the job, its settings, the alarm and the tank's level."""

import json
import os
import signal
import time

import msgspec
import pytest

from sprayerd.config.file import load_config_file, load_wiring
from sprayerd.core.events import JobResumed
from sprayerd.daemon import state_store
from sprayerd.daemon.state_store import StateStore
from sprayerd.ipc.control_client import send_command
from tests.rigs import write_config

TABLES = {
    "job": {"name": "North", "growing": "fallow", "tank_l": 100},
    "nozzles": {"flow_lpm": 1},
    "valves": {"driver": "virtual"},
    "cab": {"enabled": False},
    "record": {"enabled": False},
}


def get_fault_codes(status):
    return {fault["code"] for fault in status["faults"]}


@pytest.fixture
def config_path(tmp_path, long_video, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "state"))
    return write_config(tmp_path, camera={"source": long_video}, **TABLES)


def test_refill_totals_and_unacknowledged_alarm_persist_after_kill(config_path, start_daemon):
    wiring, daemon = load_wiring(config_path), start_daemon(config_path, "--arm")
    status = daemon.wait_until(lambda status: status["totals"]["sprayed_m2"] > 0)
    assert (status["tank_left_l"], "tank_unknown" in get_fault_codes(status)) == (None, True)
    previous_status = send_command(wiring, "set", mode="broadcast", sensitivity=2, min_weed_mm=5)
    send_command(wiring, "refill", litres=60)  # returns once a checkpoint later than `previous_status` is on disk
    for stop_signal in (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM):
        daemon.process.send_signal(stop_signal)
        daemon.process.wait()
        daemon = start_daemon(config_path)
        status = daemon.wait_until(bool)
        assert (status["armed"], status["alarm"], "restarted" in get_fault_codes(status)) == (False, True, True)
        assert (status["mode"], status["sensitivity"], status["min_weed_mm"], status["job_id"]) == (
            "broadcast",
            2,
            5,
            previous_status["job_id"],
        )
        assert status["totals"]["sprayed_m2"] >= 0.9 * previous_status["totals"]["sprayed_m2"]
        assert status["tank_left_l"] == pytest.approx(60, abs=0.1)
    assert not send_command(wiring, "disarm")["alarm"]
    assert daemon.stop()["totals"]["unmeasured_s"] > 0

    status = start_daemon(config_path).wait_until(bool)
    assert (status["alarm"], status["mode"], status["totals"]["sprayed_m2"]) == (False, "spot", 0)
    assert status["tank_left_l"] == pytest.approx(60, abs=0.1)


def test_unwritable_state_directory_raises_fault(config_path, start_daemon, tmp_path):
    (tmp_path / "state").write_text("")
    status = start_daemon(config_path).wait_until(lambda status: "state_not_saved" in get_fault_codes(status))
    assert status["tank_left_l"] is None


def write_checkpoint(config_path, **changes):
    fields = {
        "job_id": "j",
        "job_name": "North",
        "run_index": 0,
        "boot_id": state_store.read_boot_id(),
        "monotonic_s": time.monotonic() - 5,
        "unix_s": time.time() - 5,
        "mode": "spot",
        "sensitivity": "high",
        "was_armed": True,
        "was_moving": True,
        "totals": {"litres": 7.0},
        "anchor": None,
    }
    store = StateStore(load_config_file(config_path), starts_armed=False)
    store._synced_path.parent.mkdir(exist_ok=True)
    store._synced_path.write_bytes(msgspec.json.encode(state_store.JobCheckpoint(**fields | changes)))
    return store._tank_path


@pytest.mark.parametrize(
    ("changes", "starts_armed", "continues", "raises_alarm"),
    [
        ({}, False, True, True),
        ({"was_armed": False}, False, True, False),
        ({"was_armed": False, "has_stopped_in_order": True}, False, False, False),
        ({"has_stopped_in_order": True}, True, False, False),
        ({"job_name": "South"}, False, False, True),
        ({"monotonic_s": -1000.0}, False, False, True),
        ({"boot_id": "earlier"}, False, True, True),
        ({"boot_id": "earlier", "was_moving": False}, False, False, True),
        ({"boot_id": "earlier", "unix_s": 0.0}, False, False, True),
    ],
    ids=str,
)
def test_job_resumption_conditions(config_path, monkeypatch, changes, starts_armed, continues, raises_alarm):
    monkeypatch.setattr(time, "monotonic", lambda: 40.0)
    write_checkpoint(config_path, **changes)
    store = StateStore(load_config_file(config_path), starts_armed=starts_armed)
    resumptions = [event for event in store.restore_events() if isinstance(event, JobResumed)]
    assert (store.job_id == "j", any(event.totals for event in resumptions)) == (continues, continues)
    assert any(event.was_armed for event in resumptions) == raises_alarm


def get_restored_level_l(config_path):
    events = StateStore(load_config_file(config_path), starts_armed=False).restore_events()
    return next((event.litres for event in events if getattr(event, "action", None) == "refill"), None)


@pytest.mark.parametrize("text", ["", "\0" * 40, '{"version": 1}', '{"version": 1, "left_l": -1}', "[]"])
def test_corrupt_tank_record_gives_unknown_level(config_path, text):
    write_checkpoint(config_path).write_text(text)
    assert get_restored_level_l(config_path) is None


def test_tank_level_is_unknown_after_another_configuration_uses_the_same_valves(config_path, tmp_path):
    tables = TABLES | {"valves": {"driver": "modbus", "port": "/dev/ttyUSB9"}}
    path = write_config(tmp_path, **tables)
    write_checkpoint(path).write_text(
        json.dumps({"version": 1, "left_l": 50, "devices": load_config_file(path).get_lock_names()})
    )
    assert get_restored_level_l(path) == 50
    assert get_restored_level_l(path.copy(tmp_path / "other.toml")) is None
    assert get_restored_level_l(path) is None


def test_tank_level_is_corrected_by_later_checkpoint_and_unknown_if_possibly_stale(config_path, monkeypatch):
    tank_record = {"version": 1, "left_l": 50, "job_id": "j", "job_litres": 6.5}
    write_checkpoint(config_path).write_text(json.dumps(tank_record))
    assert get_restored_level_l(config_path) == 49.5
    assert get_restored_level_l(config_path.copy(config_path.with_name("renamed.toml"))) is None

    def fail_to_sync(descriptor):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(os, "fsync", fail_to_sync)
    assert get_restored_level_l(config_path) is None
