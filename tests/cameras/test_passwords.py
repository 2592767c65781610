import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.errors import SprayerError
from tests.rigs import build_config, write_config

TEMPLATES = [
    "rtsp://admin:{}@10.0.0.5:554/live",
    "RTSPS://admin:{}@[fe80::1]/live",
    "rtsp://10.0.0.5/live?user=admin&password={}",
    "rtsp://10.0.0.5:554/user=admin_password={}_channel=1.sdp",
    "rtsp://10.0.0.5?token={}",
]


def load_camera(source):
    return build_config(camera={"source": source, "delay_ms": 200}).camera[0]


@given(st.sampled_from(TEMPLATES), st.lists(st.sampled_from(["secret", "987", *"@/?#:%& "]), min_size=1))
def test_no_part_of_a_password_is_in_the_name(template, parts):
    camera = load_camera(template.format("".join(parts)))
    assert "secret" not in camera.name + repr(camera)
    assert "987" not in camera.name
    assert load_camera(camera.name).name == camera.name


def test_name_preserves_the_host_and_non_url_sources():
    sources = [TEMPLATES[0].format("p@ss"), TEMPLATES[3].format("x"), "/dev/video0", "/a/b@c?.avi", "picamera2:1"]
    assert [load_camera(source).name for source in sources] == ["rtsp://10.0.0.5:554"] * 2 + sources[2:]


@pytest.mark.parametrize(
    "source",
    [
        "http://admin:secret@10.0.0.5/video",
        " rtsp://10.0.0.5/secret",
        "rtsp:/admin:secret@10.0.0.5",
        "admin:secret@10.0.0.5/live",
        "10.0.0.5/live?pwd=secret",
        ["rtsp://admin:secret@10.0.0.5"],
    ],
)
def test_malformed_url_is_rejected_without_being_quoted(source):
    with pytest.raises(SprayerError, match=r"camera\.source") as raised:
        load_camera(source)
    assert "secret" not in str(raised.value)


def test_no_command_prints_the_password_of_an_unreachable_camera(tmp_path):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        source = f"rtsp://admin:secret@{address}/secret?password=secret"
        path = write_config(tmp_path, camera={"source": source, "delay_ms": 200})
        for command in ("check", "doctor"):
            argv = [sys.executable, "-m", "sprayerd", command, path]
            output = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
            assert address in output
            assert "secret" not in output
