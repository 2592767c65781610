"""The Pi camera's child process, run by the system's interpreter with a fake picamera2 that only it can import."""

import ast
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from hil.bench.device import wait_until
from sprayerd.cameras import csi_process, picamera
from sprayerd.cameras.factory import open_camera
from sprayerd.cameras.source import DamagedFrameError
from sprayerd.errors import SprayerError
from tests.rigs import build_config

pytestmark = pytest.mark.skipif(not Path(picamera.SYSTEM_PYTHON).exists(), reason="needs the system's Python")
FAKE_PICAMERA2 = """
import json, os, pathlib, sys, time
from v4l2 import IS_SYSTEM_PACKAGE

directory = pathlib.Path(__file__).parent

class Picamera2:
    sensor_modes = [
        {"crop_limits": (1000, 752, 1280, 960), "fps": 103, "size": (640, 480), "bit_depth": 10},
        {"crop_limits": (0, 0, 3280, 2464), "fps": 21, "size": (3280, 2464), "bit_depth": 10},
        {"crop_limits": (0, 0, 3280, 2464), "fps": 41, "size": (1640, 1232), "bit_depth": 10},
    ]
    create_video_configuration = dict

    def __init__(self, index):
        self.state = {"pid": os.getpid(), "interpreter": sys.executable, "model": ["imx219", "imx708"][index]}
        self.camera_properties = {"Model": self.state["model"], "PixelArraySize": (3280, 2464)}

    def save_state(self, **changes):
        self.state.update(changes)
        (directory / "state.json").write_text(json.dumps(self.state))

    def configure(self, settings):
        self.save_state(**settings)

    def camera_configuration(self):
        return self.state

    def set_controls(self, controls):
        self.save_state(controls={**self.state["controls"], **controls})

    def capture_request(self, wait):
        if (directory / "hang").exists():
            (directory / "hung").touch()
            time.sleep(60)
        self.save_state(readout_s=time.monotonic() - 0.1)
        return self

    def get_metadata(self):
        readout_s = self.state["readout_s"] + time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
        return {"SensorTimestamp": round(readout_s * 1e9), "ExposureTime": 20000}

    def make_array(self, stream):
        return memoryview(bytes([240, 250, 255]) * 320 * (100 if (directory / "truncate").exists() else 240))

    start = release = lambda self: None
"""


@pytest.fixture
def read_state(tmp_path, monkeypatch):
    (tmp_path / "picamera2.py").write_text(FAKE_PICAMERA2)
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/v4l2.py").write_text("IS_SYSTEM_PACKAGE = True")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{tmp_path}/packages")
    monkeypatch.setattr(picamera, "find_spec", lambda name: None)
    return lambda: json.loads((tmp_path / "state.json").read_text())


def open_picamera(source="picamera2", **keys):
    return closing(open_camera(build_config(camera={"source": source, **keys}).camera[0]))


def test_controls_timestamps_and_pixels_cross_the_process_boundary(read_state, tmp_path):
    with open_picamera("picamera2:1", longest_exposure_ms=3, gain=2, white_balance_k=5000, readout_ms=40) as source:
        assert source.grab() == pytest.approx(read_state()["readout_s"] + 0.02 - 0.01, abs=0.004)
        image, state = source.decode(), read_state()
        (tmp_path / "truncate").touch()
        with pytest.raises(DamagedFrameError):
            source.decode()
    assert (image.shape, image[-1, -1].tolist()) == ((240, 320, 3), [240, 250, 255])
    assert (state["interpreter"], state["model"]) == ("/usr/bin/python3", "imx708")
    assert state["sensor"]["output_size"] == [1640, 1232]
    assert [state["controls"][key] for key in ("ExposureTime", "AnalogueGain", "ColourTemperature")] == [2000, 2, 5000]
    assert not psutil.pid_exists(state["pid"])


def test_each_failure_raises_a_descriptive_error(read_state, tmp_path):
    with pytest.raises(SprayerError, match=r"IndexError.*ribbon cable"):
        open_picamera("picamera2:5")
    with open_picamera() as source, pytest.raises(SprayerError, match="its process exited"):
        os.kill(read_state()["pid"], signal.SIGKILL)
        source.grab()
    (tmp_path / "picamera2.py").write_text("import libcamera_that_is_missing")
    with pytest.raises(SprayerError, match="apt install python3-picamera2"):
        open_picamera()


# The widest and fastest mode of each sensor, as `rpicam-hello --list-cameras` gives it in Raspberry Pi's documentation.
MODULE_3 = picamera.Sensor("imx708", 4608, (4608, 2592))
MODULE_3_WIDE = picamera.Sensor("imx708_wide_noir", 4608, (4608, 2592))
MODULE_2 = picamera.Sensor("imx219", 3280, (3280, 2464))
HQ_CAMERA = picamera.Sensor("imx477", 4056, (4056, 2160))
LENS = {"size_px": [1280, 960], "focal_px": [1300, 1300], "centre_px": [640, 480]}


def select_size(sensor, **keys):
    config = build_config(camera={"source": "picamera2", "size_px": None, **keys})
    return picamera.select_size_px(config.camera[0], sensor)


@pytest.mark.parametrize(
    ("sensor", "keys", "expected_size_px"),
    [
        (MODULE_3, {"hfov_deg": 66}, (640, 360)),
        (MODULE_3, {"hfov_deg": 52}, (640, 480)),  # measured on the cropped image
        (MODULE_3, {"hfov_deg": 66, "lens": LENS}, (640, 480)),
        (MODULE_3, {"hfov_deg": 66, "size_px": [1280, 720]}, (1280, 720)),
        (MODULE_3_WIDE, {"hfov_deg": 102}, (640, 360)),
        (MODULE_2, {"hfov_deg": 62.2}, (640, 480)),
        (MODULE_2, {"hfov_deg": 120}, (640, 480)),  # another maker's lens
        (HQ_CAMERA, {"hfov_deg": 55}, (640, 340)),
    ],
)
def test_the_image_has_the_configured_field_of_view(sensor, keys, expected_size_px):
    assert select_size(sensor, **keys) == expected_size_px


def test_a_field_of_view_that_the_sensor_cannot_have_is_rejected():
    with pytest.raises(SprayerError, match=r"remove size_px, or set hfov_deg = 51\.9"):
        select_size(MODULE_3, hfov_deg=66, size_px=[640, 480])
    with pytest.raises(SprayerError, match=r"set hfov_deg = 102\.0"):
        select_size(MODULE_3_WIDE, hfov_deg=65)


def test_a_hung_child_exits_when_its_parent_is_killed(read_state, tmp_path):
    (tmp_path / "hang").touch()
    code = "from tests.cameras.test_picamera import *; picamera.find_spec = lambda name: None\n"
    code += "with open_picamera() as source: source.grab()"
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) as parent:
        wait_until((tmp_path / "hung").exists, "the child to hang")
        child = psutil.Process(read_state()["pid"])
        parent.kill()
    deadline_s = time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline_s:
            if child.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(child.pid)
            time.sleep(0.01)


def test_the_child_is_valid_python_3_10():
    assert ast.parse(Path(csi_process.__file__).read_text(), feature_version=(3, 10)).body
