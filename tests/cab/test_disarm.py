"""Commands that are queued or reordered while live processes are stopped with SIGSTOP."""

import json
import socket
import ssl
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import trustme

from hil.bench.cab import NOZZLE_COUNT, CabHarness, suspend_processes, wait_until
from hil.bench.header import FakeGpioHeader
from sprayerd.config.file import load_wiring
from sprayerd.errors import SprayerError
from sprayerd.ipc import control_client, device_locks

# Exceeds the latency with which a spurious on edge after a stall appears in the trace.
OBSERVATION_S = 0.3


@pytest.fixture(scope="module")
def shared_sprayer(start_module_sprayer):
    # In broadcast mode valves open without waiting for a new frame.
    sprayer = start_module_sprayer()
    sprayer.wait_for_page()
    sprayer.send_command("set", mode="broadcast")
    return sprayer


@pytest.fixture
def sprayer(shared_sprayer):
    shared_sprayer.get_view()
    shared_sprayer.send_command("disarm")
    shared_sprayer.valves.wait_closed()
    return shared_sprayer


def get_pids(sprayer, *keys):
    status = sprayer.send_command("status")
    return [status[key] for key in keys]


def send_control_request(sprayer, action, **details):
    """Send a request with no issue time. Return a function that reads the response."""
    connection = device_locks.connect_to_holder(load_wiring(sprayer.config_path).get_lock_names(), 20)
    connection.sendall(json.dumps({"action": action, **details}).encode() + b"\n")

    def read_response():
        with closing(connection), connection.makefile("rb") as lines:
            return json.loads(lines.readline())

    return read_response


def assert_closed_since(sprayer, since_s):
    wait_until(lambda: not sprayer.armed, "the Disarm")
    time.sleep(OBSERVATION_S)
    assert not sprayer.armed
    assert sprayer.valves.list_on_edges(since_s) == []


@pytest.mark.parametrize(
    ("path", "stalled_pids"),
    [("control", ["pid"]), ("http", ["pid"]), ("http", ["pid", "valve_pid", "service_pid"])],
    ids=["control socket", "HTTP", "HTTP with every process stalled"],
)
def test_a_queued_disarm_takes_effect_before_any_valve_reopens(sprayer, path, stalled_pids):
    sprayer.send_command("arm")
    sprayer.valves.wait_open()
    with suspend_processes(*get_pids(sprayer, *stalled_pids)):
        read_setting = sprayer.begin_http_command("set", sensitivity="medium")  # pending, ahead of the Disarm
        time.sleep(0.7)
        read_response = (
            sprayer.begin_http_command("disarm") if path == "http" else send_control_request(sprayer, "disarm")
        )
        resumed_s = time.monotonic()
    read_setting(), read_response()
    assert_closed_since(sprayer, resumed_s)


def test_spraying_resumes_after_a_stall_even_if_the_service_process_is_hung(sprayer):
    sprayer.send_command("arm")
    sprayer.valves.wait_open()
    main_pid, service_pid = get_pids(sprayer, "pid", "service_pid")
    with suspend_processes(service_pid):
        with suspend_processes(main_pid):
            sprayer.valves.wait_closed()
        sprayer.valves.wait_open()
        assert "service_lost" not in sprayer.get_fault_codes()


def test_disarm_is_queued_even_if_the_control_socket_backlog_is_full(sprayer, monkeypatch):
    monkeypatch.setattr(control_client, "RESPONSE_TIMEOUT_S", 0.05)
    lock_names = load_wiring(sprayer.config_path).get_lock_names()
    send_control_request(sprayer, "arm")()
    sprayer.valves.wait_open()
    with suspend_processes(sprayer.process.pid):
        with pytest.raises(device_locks.DaemonUnresponsiveError):
            for _ in range(2 * socket.SOMAXCONN):
                with device_locks.connect_to_holder(lock_names, 0.05) as connection:
                    connection.sendall(b'{"action": "status"}\n')
        with pytest.raises(SprayerError) as exc_info:
            sprayer.send_command("disarm")
        resumed_s = time.monotonic()
    monkeypatch.undo()
    wait_until(sprayer._poll_status, "the backlog to drain")
    assert_closed_since(sprayer, resumed_s)
    assert "Disarm is queued" in str(exc_info.value)


@pytest.mark.parametrize("has_seen_s", [False, True], ids=["plain POST", "page"])
def test_an_arm_delayed_in_the_service_process_is_cancelled_by_a_later_disarm(sprayer, has_seen_s):
    details, start_s = {"seen_s": sprayer.get_view()["at_s"]} if has_seen_s else {}, time.monotonic()
    with suspend_processes(*get_pids(sprayer, "service_pid")):
        read_http_response = sprayer.begin_http_command("arm", **details)
        time.sleep(0.1)
        sprayer.send_command("disarm")
    assert read_http_response().status == 409
    assert sprayer.valves.list_on_edges(start_s) == []
    assert sprayer.post_command("arm").json["state"] == "armed"


def test_an_arm_delayed_in_the_network_is_cancelled_by_another_clients_disarm(sprayer):
    seen_s = sprayer.get_view()["at_s"]
    sprayer.post_command("disarm")
    assert sprayer.post_command("arm", seen_s=seen_s).json == {"error": "arm was cancelled by a Disarm"}


def test_a_delayed_pulse_is_cancelled_by_a_later_disarm(sprayer):
    issued_s = time.monotonic()
    sprayer.send_command("disarm")
    sprayer.send_command("arm")
    response = send_control_request(sprayer, "pulse", seconds=0.1, at_s=issued_s)()
    assert response == {"error": "pulse was cancelled by a Disarm"}


def test_commands_expire_while_the_daemon_is_stalled(sprayer):
    start_s = time.monotonic()
    with suspend_processes(*get_pids(sprayer, "pid", "service_pid")):
        read_http_response = sprayer.begin_http_command("arm")
        readers = [send_control_request(sprayer, action, seconds=0.5) for action in ("arm", "pulse", "prime")]
        with pytest.raises(SprayerError, match="does not answer"):
            sprayer.send_command("arm")
        time.sleep(0.05)
    assert read_http_response().status == 409
    assert ["expired" in read_response().get("error", "") for read_response in readers] == [True] * 3
    assert_closed_since(sprayer, start_s)


def test_an_arm_delayed_in_its_tls_handshake_is_cancelled_by_a_later_disarm(start_sprayer, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cab.pem")
    sprayer = start_sprayer(
        cab={"port": 0, **dict.fromkeys(["certificate_file", "key_file"], str(tmp_path / "cab.pem"))}
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    url, headers = sprayer.wait_for_page() + "api/command", {"Content-Type": "application/json"}

    def post_arm():
        with suppress(urllib.error.HTTPError), opener.open(urllib.request.Request(url, b'{"action": "arm"}', headers)):
            return True
        return False

    wait_until(post_arm, "a plain Arm to be accepted")
    with ThreadPoolExecutor() as executor, suspend_processes(*get_pids(sprayer, "service_pid")):
        is_accepted = executor.submit(post_arm)
        time.sleep(0.6)
        sprayer.send_command("disarm")
    assert not is_accepted.result()
    assert not sprayer.armed


def test_a_master_switch_change_during_a_stall_opens_no_valve(tmp_path):
    with FakeGpioHeader(tmp_path, NOZZLE_COUNT, "gpiod", switches=True) as valves:
        del valves.table["pressure_ok_pin"], valves.table["boom_raised_pin"]
        with CabHarness(tmp_path, valves) as sprayer:
            sprayer.start()
            sprayer.send_command("set", mode="broadcast")
            wait_until(lambda: "inputs_unknown" not in sprayer.get_fault_codes(), "the switch to be read")
            valves.set_contacts(1)
            valves.wait_open()
            with suspend_processes(sprayer.process.pid):
                valves.wait_closed()
                valves.set_contacts(0)
                time.sleep(0.2)
                resumed_s = time.monotonic()
            assert_closed_since(sprayer, resumed_s)

            with suspend_processes(sprayer.process.pid):
                valves.set_contacts(1)
                time.sleep(0.2)
                read_response = send_control_request(sprayer, "disarm")
            read_response()
            assert_closed_since(sprayer, resumed_s)
