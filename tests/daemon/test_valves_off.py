"""`valves off`, verified on fake relays whose state is independent of the daemon."""

import json
import os
import pwd
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from hil.bench.device import wait_until
from hil.bench.relays import LcusBoard
from tests.rigs import write_config

VALVE_COUNT = 12
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to own files as another user")


@pytest.fixture
def relays(tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "state"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with LcusBoard(tmp_path, VALVE_COUNT) as board:
        yield board


@pytest.fixture
def other_relays(tmp_path):
    (tmp_path / "other").mkdir()
    with LcusBoard(tmp_path / "other", VALVE_COUNT) as board:
        yield board


@pytest.fixture
def config_factory(tmp_path, long_video):
    tables = {"camera": {"source": long_video}, "spray": {"mode": "broadcast"}, "cab": {"enabled": False}}
    return lambda valves: write_config(tmp_path, valves=valves, **tables)


def open_relays(board):
    with Path(board.table["port"]).open("wb", buffering=0) as port:
        port.write(b"".join(bytes([0xA0, channel, 1, 0xA1 + channel]) for channel in range(1, VALVE_COUNT + 1)))
    board.wait_open()


def suspend_daemon(daemon, board, *, kill=False):
    """Suspend or kill both processes, so that neither closes the valves, and leave every relay on."""
    status = daemon.wait_until(lambda status: status["open_nozzles"] and status["valve_pid"])
    daemon.process.send_signal(signal.SIGSTOP)
    if kill:
        for child in psutil.Process(status["pid"]).children():
            child.kill()
        daemon.process.kill()
        daemon.process.wait()
    else:  # not the service process: nothing would resume or kill it
        os.kill(status["valve_pid"], signal.SIGSTOP)
    open_relays(board)


def test_a_hung_daemon_is_killed_when_its_configuration_has_a_syntax_error(
    relays, config_factory, start_daemon, sprayerd
):
    path = config_factory(relays.table)
    daemon = start_daemon(path, "--arm")
    suspend_daemon(daemon, relays)
    path.write_text("name = North paddock\n")
    result = sprayerd("valves", "off", path)
    assert (result.returncode, "killed" in result.stdout) == (0, True), result.stderr
    assert daemon.process.wait(5) == -signal.SIGKILL
    relays.wait_closed()


def test_stored_wiring_is_closed_after_config_is_edited_or_deleted(
    relays, other_relays, config_factory, start_daemon, sprayerd
):
    target = config_factory(relays.table)
    (path := target.with_name("link.toml")).symlink_to(target)
    suspend_daemon(start_daemon(path, "--arm"), relays, kill=True)
    text = path.read_text()
    open_relays(other_relays)
    edits = [
        lambda: config_factory(other_relays.table),
        lambda: path.write_text(text + "[job]\nname = North paddock\n"),
        lambda: path.write_text(""),
        path.unlink,
    ]
    for edit in edits:
        edit()
        result = sprayerd("valves", "off", path)
        assert result.returncode == 0, result.stderr
        relays.wait_closed()
        other_relays.wait_closed()
        open_relays(relays)


def test_an_unwritable_state_directory_loses_no_wiring(relays, config_factory, start_daemon, sprayerd, tmp_path):
    (tmp_path / "state").write_text("not a directory")
    path = config_factory(relays.table)
    suspend_daemon(start_daemon(path, "--arm"), relays, kill=True)
    path.unlink()
    assert sprayerd("valves", "off", path).returncode == 0
    relays.wait_closed()


def test_start_with_new_wiring_closes_open_valves_of_killed_daemon(
    relays, other_relays, config_factory, start_daemon, sprayerd
):
    suspend_daemon(start_daemon(config_factory(relays.table), "--arm"), relays, kill=True)
    daemon = start_daemon(config_factory(other_relays.table), "--arm")
    relays.wait_closed()
    open_relays(relays)
    assert "disarmed" in sprayerd("valves", "off", config_factory(relays.table)).stdout
    relays.wait_closed()
    other_relays.wait_closed()
    assert not daemon.wait_until(bool)["armed"]


def write_record(directory, config_path, table, owner=None, **fields):
    directory.mkdir(exist_ok=True)
    record = {"version": 1, "claims": [str(config_path)], "drivers": [table | {"nozzles": [*range(1, 13)]}], **fields}
    (path := directory / "wiring-0.json").write_text(json.dumps(record))
    path.chmod(0o640)
    if owner:
        os.chown(path, owner.pw_uid, owner.pw_gid)
    return path


def test_invalid_records_are_ignored_and_missing_wiring_is_an_error(relays, config_factory, sprayerd, tmp_path):
    path = config_factory(relays.table)
    write_record(tmp_path / "state", path, relays.table).chmod(0o666)
    (tmp_path / "state/wiring-1.json").write_text("{")
    os.mkfifo(tmp_path / "state/wiring-2.json")
    open_relays(relays)
    assert sprayerd("valves", "off", path).returncode == 0
    relays.wait_closed()
    path.unlink()
    assert "cut the valves' power" in sprayerd("valves", "off", path).stderr


@pytest.mark.parametrize(("valves_closed", "active_low"), [(False, True), (True, False)])
def test_changed_polarity_sends_only_one_off_level(
    relays, config_factory, monkeypatch, tmp_path, valves_closed, active_low
):
    from sprayerd.daemon import valves_off

    table, closed_drivers = {"driver": "board", "board": "uno", "port": relays.table["port"]}, []
    path = config_factory(table | {"active_low": False})
    write_record(tmp_path / "state", path, table | {"active_low": True}, valves_closed=valves_closed)
    monkeypatch.setattr(valves_off, "close_valves", lambda drivers: closed_drivers.extend(drivers) or {})
    assert "active_low has changed" in valves_off.shut_off_valves(path)
    assert [driver.active_low for driver in closed_drivers] == [active_low]


@requires_root
def test_root_uses_the_services_record_with_the_services_privileges(relays, monkeypatch, tmp_path):
    from sprayerd.daemon import valves_off, wiring_store
    from sprayerd.errors import SprayerError

    user, path, port = pwd.getpwnam("nobody"), tmp_path / "deleted.toml", os.path.realpath(relays.table["port"])
    monkeypatch.setattr(wiring_store, "SERVICE_DIRECTORIES", (tmp_path / "run", tmp_path / "lib"))
    write_record(tmp_path / "lib", path, relays.table | {"port": port}, user)
    open_relays(relays)
    with pytest.raises(SprayerError, match="Permission denied"):
        valves_off.shut_off_valves(path)
    assert (os.geteuid(), len(relays.open_valves)) == (0, VALVE_COUNT)
    os.chown(port, user.pw_uid, -1)
    valves_off.shut_off_valves(path)
    wait_until(lambda: not relays.open_valves, "the valves to close")
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory).chmod(0o777)
        write_record(tmp_path / "lib", path, {"driver": "virtual", "trace": f"{directory}/trace"}, user)
        valves_off.shut_off_valves(path)
        assert not list(Path(directory).iterdir())
