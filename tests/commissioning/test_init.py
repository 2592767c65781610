"""`init` for a wide boom."""

import tempfile
from pathlib import Path

import pytest

from sprayerd.cli.commands import init
from sprayerd.commissioning.config_check import check_config
from sprayerd.config.file import load_config_file
from sprayerd.config.rig import build_rig
from sprayerd.core.mapping.footprint import Footprint, find_partly_visible_nozzles
from sprayerd.errors import SprayerError

BOARD_OPTIONS = ("--driver", "board", "--active-high")


@pytest.fixture
def run_init(harness):
    def create_config(*options):
        output = harness.invoke_cli("init", harness.directory / "new.toml", *options).output
        return load_config_file(harness.directory / "new.toml"), output

    return create_config


@pytest.mark.parametrize(
    ("options", "camera_count", "nozzle_count"),
    [
        (("--width-m", 12), 8, 48),
        (("--nozzles", 48), 8, 48),
        (("--width-m", 12, "--cameras", 4, "--spacing-m", 0.5), 4, 24),
        (("--width-m", 12, "--nozzles", 96, "--height-m", 1), 8, 96),
        (("--width-m", 24, "--hfov-deg", 50), 16, 96),
        (("--width-m", 2), 1, 8),
    ],
)
def test_proposed_layout_covers_every_nozzle_with_the_boom_ten_percent_low(
    run_init, options, camera_count, nozzle_count
):
    config, output = run_init(*options, *BOARD_OPTIONS)
    assert (len(config.camera), len(config.nozzles.right_m)) == (camera_count, nozzle_count)
    lowered = [camera.model_copy(update={"height_m": 0.9 * camera.height_m}) for camera in config.camera]
    rig = build_rig(config.model_copy(update={"camera": lowered}))
    assert not find_partly_visible_nozzles([Footprint(camera, rig.nozzles) for camera in rig.cameras], rig.nozzles)
    assert "Warning" not in output


def test_each_camera_and_board_is_kept_in_order(run_init):
    cameras = [option for index in (6, 0, 2, 4) for option in ("--camera", f"/dev/video{index}")]
    ports = ("--valve-port", "/dev/left", "--valve-port", "/dev/right")
    config, _ = run_init("--nozzles", 48, *cameras, *ports, *BOARD_OPTIONS)
    assert [(camera.source[-1], camera.right_m) for camera in config.camera] == [
        ("6", -4.5),
        ("0", -1.5),
        ("2", 1.5),
        ("4", 4.5),
    ]
    assert [(board.port, board.nozzles) for board in config.valves] == [
        ("/dev/left", tuple(range(1, 25))),
        ("/dev/right", tuple(range(25, 49))),
    ]


def test_missing_device_is_a_placeholder_and_unseen_ground_is_a_warning(run_init):
    config, output = run_init("--width-m", 12, "--cameras", 2, "--valve-port", "/dev/ttyUSB1", *BOARD_OPTIONS)
    assert config.valves[1].port == "/dev/replace-with-valve-port-2"
    assert config.valves[1].port in output
    assert "leaves ground unseen" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--width-m", 12, "--nozzles", 48, "--spacing-m", 0.5), "spray 24 m, not 12"),
        (("--cameras", 1, "--camera", "/dev/video0", "--camera", "/dev/video2"), "got 2 --camera"),
        (("--camera", "/dev/video0", "--camera", "/dev/video0"), "given twice"),
        (("--camera", "rtsp://127.0.0.1/a", "--camera", "rtsp://127.0.0.1/a"), "given twice"),
        (("--width-m", 12, "--spacing-m", 0), "must be a positive number"),
    ],
)
def test_contradictory_options_are_rejected(run_init, options, message):
    with pytest.raises(SprayerError, match=message):
        run_init(*options)


@pytest.fixture
def link_directory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:  # only a source under /dev is a device
        yield Path(name)


def test_several_devices_are_named_by_their_usb_port_or_else_check_warns(run_init, link_directory, monkeypatch):
    for name in ("video90", "video92", "ttyUSB90"):
        (link_directory / f"port-of-{name}").symlink_to(f"/dev/{name}")
    monkeypatch.setattr(init, "CAMERA_LINK_DIRECTORY", link_directory)
    monkeypatch.setattr(init, "SERIAL_LINK_DIRECTORY", link_directory)
    cameras = ("--camera", "/dev/video92", "--camera", "/dev/video90")
    ports = ("--valve-port", "/dev/ttyUSB90", "--valve-port", "/dev/ttyUSB91")
    config, _ = run_init("--nozzles", 8, "--model", "green", *cameras, *ports, *BOARD_OPTIONS)
    assert [camera.source for camera in config.camera] == [f"{link_directory}/port-of-video{n}" for n in (92, 90)]
    assert [board.port for board in config.valves] == [f"{link_directory}/port-of-ttyUSB90", "/dev/ttyUSB91"]
    assert any("numbers of /dev/ttyUSB91 may swap" in warning for warning in check_config(config).warnings)
