"""The page's server, under a real daemon."""

import io
import json
import os
import socket
import ssl
import stat
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import cv2
import numpy as np
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from hil.bench.cab import wait_until
from sprayerd.cab.access import is_operator, load_token
from sprayerd.cab.http_server import MAX_CONNECTIONS
from sprayerd.cab.links import print_links
from sprayerd.cab.server import parse_command
from sprayerd.errors import SprayerError

NOBODY_ID = 65534
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")


@pytest.fixture(scope="module")
def shared_sprayer(start_module_sprayer):
    sprayer = start_module_sprayer()
    sprayer.wait_for_page()
    return sprayer


@pytest.fixture
def sprayer(shared_sprayer):
    shared_sprayer.get_view()
    shared_sprayer.send_command("disarm")
    return shared_sprayer


def get_address(sprayer):
    return "127.0.0.1", urlsplit(sprayer.url).port


def test_view_and_metrics_match_the_daemon_status(sprayer):
    assert sprayer.post_command("arm").json["state"] == "armed"
    wait_until(lambda: sprayer.get_view()["sections"][0]["nozzles"] == "s" * 8, "the nozzle bar")
    wait_until(lambda: sprayer.get_view()["commanded_l"] > 0.01, "commanded_l to exceed 0.01")
    sprayer.post_command("disarm")
    sprayer.valves.wait_closed()
    wait_until(lambda: sprayer.get_view()["sections"][0]["nozzles"] == "." * 8, "the nozzle bar")
    wait_until(
        lambda: sprayer.get_view()["commanded_l"] == sprayer.send_command("status")["totals"]["litres"],
        "commanded_l to equal the total",
    )
    view, status = sprayer.get_view(), sprayer.send_command("status")
    assert view["covered_ha"] == status["totals"]["covered_m2"] / 10_000 > 0
    assert view["saved_pct"] == pytest.approx(status["saved_pct"])
    assert view["tank_left_l"] == pytest.approx(100 - view["commanded_l"])
    assert view["speed_kmh"] == pytest.approx(2.88)
    assert 5 < view["top_speed_kmh"] < 100
    assert sprayer.post_command("refill").json["tank_left_l"] == pytest.approx(100)

    families = text_string_to_metric_families(sprayer.request("/metrics").body.decode())
    metrics = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert metrics["sprayerd_commanded_liters_total",] == pytest.approx(view["commanded_l"])
    assert metrics["sprayerd_speed_meters_per_second",] == pytest.approx(0.8)
    assert metrics["sprayerd_armed",] == metrics["sprayerd_faults", "camera_lost"] == 0


def test_the_camera_image_has_the_weed_overlay(sprayer):
    wait_until(lambda: sprayer.get_view()["sections"][0]["cameras"][0], "a camera image")
    image = Image.open(io.BytesIO(sprayer.request("/api/picture/1/1").body))
    red, green, _ = image.getpixel((160, 120))
    assert image.size == (320, 240)
    assert red > 2 * green
    assert {sprayer.request(f"/api/picture/{indexes}").status for indexes in ("0/1", "1/0", "2/1", "1/2")} == {404}


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),  # through a tunnel
    ],
)
def test_cross_origin_commands_are_rejected(sprayer, headers, expected_status):
    response = sprayer.request("/api/command", {"action": "arm"}, **headers)
    assert (response.status, sprayer.armed) == (expected_status, expected_status == 200)
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


@needs_root
def test_an_unauthorized_user_can_read_only_metrics(sprayer):
    def request_as_nobody(request):
        script = 'exec 3<>"/dev/tcp/127.0.0.1/$0"; printf %s "$1" >&3; head -1 <&3'
        argv = ["bash", "-c", script, str(get_address(sprayer)[1]), request]
        return subprocess.run(argv, user=NOBODY_ID, group=NOBODY_ID, cwd="/", capture_output=True).stdout.split()[1]

    head = "HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    assert request_as_nobody(f'POST /api/command {head}Content-Length: 16\r\n\r\n{{"action":"arm"}}') == b"403"
    assert request_as_nobody(f"GET /api/state {head}\r\n") == b"403"
    assert request_as_nobody(f"GET /metrics {head}\r\n") == b"200"
    assert not sprayer.armed


@pytest.mark.parametrize(
    ("server_host", "client_host"), [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_a_connection_is_authorized_only_while_open(server_host, client_host):
    """The kernel reports a closed socket with UID 0, so any user could otherwise send a command and disconnect."""
    family = socket.AF_INET6 if ":" in server_host else socket.AF_INET
    with socket.create_server((server_host, 0), family=family) as server:
        with socket.create_connection((client_host, server.getsockname()[1])):
            connection, client_address = server.accept()
            endpoints = client_address[:2], server.getsockname()[:2]
            assert is_operator(*endpoints)
            assert not is_operator(("127.0.0.2", client_address[1]), endpoints[1])
        with connection:
            assert not is_operator(*endpoints)


def test_concurrent_callers_create_one_private_token(tmp_path):
    path = tmp_path / "state" / "token"
    with ThreadPoolExecutor(8) as executor:
        tokens = set(executor.map(load_token, [path] * 8))
    assert tokens == {path.read_text().strip()}
    assert [(entry, entry.stat().st_mode & 0o777) for entry in path.parent.iterdir()] == [(path, 0o600)]


def test_an_expired_command_may_disarm_but_not_arm(sprayer):
    stale_s = sprayer.get_view()["at_s"] - 10
    assert "expired" in sprayer.post_command("arm", seen_s=stale_s).json["error"]
    assert sprayer.post_command("arm", seen_s=sprayer.get_view()["at_s"]).json["state"] == "armed"
    assert sprayer.post_command("disarm", seen_s=stale_s).json["state"] == "disarmed"


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"\xff", b"[" * 1000, b'{"action":"prime"}', b'{"action":"set","mode":["spot"]}', b" " * 5000],
    ids=lambda body: repr(body[:20]),
)
def test_a_malformed_command_is_rejected(sprayer, body):
    assert sprayer.request("/api/command", body, **{"Content-Type": "application/json"}).status in (400, 413)


@given(
    st.dictionaries(
        st.sampled_from(["mode", "sensitivity", "min_weed_mm", "seen_s", "litres"]),
        st.none() | st.booleans() | st.floats() | st.text(st.characters(exclude_characters="123456789")),
    )
)
def test_parse_command_rejects_invalid_field_values(fields):
    try:
        command, _ = parse_command(json.dumps({"action": "set", **fields}).encode(), 1.0)
    except ValueError, SprayerError:
        return
    assert command.mode is command.sensitivity is command.litres is None
    assert command.min_weed_mm is None or 0 <= command.min_weed_mm <= 300


def test_idle_and_stalled_connections_cannot_block_disarm(sprayer):
    sprayer.send_command("arm")
    with ExitStack() as stack:
        idle_connections = [
            stack.enter_context(socket.create_connection(get_address(sprayer), 20)) for _ in range(2 * MAX_CONNECTIONS)
        ]
        idle_connections[-1].sendall(b"GET /cab.css HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000)
        assert sprayer.post_command("disarm").json["state"] == "disarmed"
        assert idle_connections[0].recv(1) == b""


def test_non_loopback_listener_requires_the_token_except_for_static_files(start_sprayer):
    sprayer = start_sprayer(cab={"listen": "0.0.0.0", "port": 0})
    sprayer.wait_for_page()
    token_file = sprayer.directory / "cab-token"
    token = token_file.read_text().strip()
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    assert f"/#token={token}\n" in sprayer.run_cli("cab").stdout
    assert sprayer.request("/").status == 200
    for sprayer.headers in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {token[:-1]}é"}):
        assert {sprayer.request(path).status for path in ("/api/state", "/api/picture/1/1", "/metrics")} == {401}
        assert sprayer.post_command("arm").status == 401
    sprayer.headers = {"Authorization": f"Bearer {token}", "Host": "sprayer.local"}
    sprayer.get_view()
    assert sprayer.request("/api/command", {"action": "arm"}, Origin="http://other.example").status == 403
    assert sprayer.post_command("arm").json["state"] == "armed"
    assert token not in str(sprayer.send_command("status"))
    sprayer.stop()
    output_paths = [path for path in sprayer.directory.rglob("*") if path.is_file() and path != token_file]
    assert not any(token.encode() in path.read_bytes() for path in output_paths)
    assert load_token(token_file) == token


def test_https_with_a_custom_token(start_sprayer, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "certificate")
    (tmp_path / "token").write_text("a custom test token\r\n", "utf-8-sig")
    files = {f"{name}_file": str(tmp_path / name) for name in ("certificate", "key", "token")}
    sprayer = start_sprayer(cab={"port": 0, **files})
    wait_until(lambda: "cab_unavailable" in sprayer.get_fault_codes(), "the missing-key fault")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    assert sprayer.wait_for_page().startswith("https://")
    request = urllib.request.Request(sprayer.url + "metrics", headers={"Authorization": "Bearer a custom test token"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    with opener.open(request) as response:
        assert b"sprayerd_armed 0" in response.read()


@pytest.mark.parametrize("text", ["", "short", "two lines of text\nare not a token"])
def test_a_weak_token_is_rejected(tmp_path, text):
    (tmp_path / "token").write_text(text)
    with pytest.raises(SprayerError, match="must hold one line"):
        load_token(tmp_path / "token")


def test_the_qr_code_decodes_to_the_link(capsys):
    print_links("http://192.0.2.7:8420/", "192.0.2.7", "a-token of 16/ch")
    link, *rows = capsys.readouterr().out.splitlines()
    modules = [[character in half for character in row] for row in rows for half in ("█▀", "█▄")]
    image = np.kron(np.array(modules, np.uint8) * 255, np.ones((6, 6), np.uint8))
    assert (
        cv2.QRCodeDetector().detectAndDecode(image)[0] == link == "http://192.0.2.7:8420/#token=a-token%20of%2016%2Fch"
    )
