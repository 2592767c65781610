"""The Jetson camera on real GStreamer, with videotestsrc in place of NVIDIA's elements."""

import subprocess
import time
from contextlib import closing

import pytest

from sprayerd.cameras import argus
from sprayerd.cameras.factory import open_camera
from sprayerd.errors import SprayerError
from tests.rigs import build_config

GSTREAMER_PROBE = [argus.SYSTEM_PYTHON, "-c", "import gi; gi.require_version('Gst', '1.0')"]


def format_listing(*modes):
    """The layout of `v4l2-ctl --list-formats-ext`."""
    return "ioctl: VIDIOC_ENUM_FMT\n\tType: Video Capture\n\n\t[0]: 'RG10' (10-bit Bayer RGRG/GBGB)\n" + "".join(
        f"\t\tSize: Discrete {size}\n\t\t\tInterval: Discrete {1 / fps:.3f}s ({fps:.3f} fps)\n" for size, fps in modes
    )


IMX219 = format_listing(("3280x2464", 21), ("3280x1848", 28), ("1920x1080", 30), ("1640x1232", 30), ("1280x720", 60))
IMX477 = format_listing(("3840x2160", 30), ("1920x1080", 60))


def build_camera_config(**keys):
    return build_config(camera={"source": "argus:1", "size_px": None, **keys}).camera[0]


@pytest.mark.parametrize(
    ("listing", "fps", "expected_number"),
    [(IMX219, 30, 3), (IMX219, 60, 3), (IMX219, 15, 0), (IMX477, 30, 0), (IMX477, 60, 1)],
)
def test_only_modes_that_see_the_whole_sensor_are_selected(listing, fps, expected_number):
    assert argus.select_sensor_mode(listing, fps).number == expected_number


def test_settings_are_passed_to_the_pipeline_or_rejected(monkeypatch):
    config = build_camera_config(longest_exposure_ms=1.5, gain=2)
    pipeline = argus.build_source_pipeline(config, argus.select_sensor_mode(IMX219, 30), 30)
    for expected in ("sensor-id=1 sensor-mode=3", '"34000 1500000"', 'gainrange="2 2"', "width=1640,height=1232"):
        assert expected in pipeline
    with pytest.raises(SprayerError, match="jetson-io"):
        open_camera(build_camera_config(source="argus:9"))
    monkeypatch.setattr(argus, "read_mode_listing", lambda index: IMX477)
    with pytest.raises(SprayerError, match=r"stretched to 640×480; use \[640, 360\]"):
        open_camera(build_camera_config(size_px=[640, 480]))


def test_frames_and_timestamps_come_from_gstreamer(monkeypatch):
    if subprocess.run(GSTREAMER_PROBE, capture_output=True).returncode:
        pytest.skip("needs python3-gi, gir1.2-gstreamer-1.0 and gstreamer1.0-plugins-base")
    monkeypatch.setattr(argus, "read_mode_listing", lambda index: IMX477)
    with pytest.raises(SprayerError, match=r"nvarguscamerasrc.*restart nvargus-daemon"):
        open_camera(build_camera_config())
    source = "videotestsrc is-live=true num-buffers={} pattern=solid-color foreground-color=0xff10c030"
    monkeypatch.setattr(argus, "build_source_pipeline", lambda *_: source.format(-1))
    start_s = time.monotonic()
    with closing(open_camera(build_camera_config(delay_ms=1000))) as camera:
        arrival_s = camera.grab() + 1 + argus.PIPELINE_DELAY_FRAMES / 30
        assert start_s < arrival_s <= time.monotonic()
        image = camera.decode()
    assert (image.shape, image[-1, -1].tolist()) == ((360, 640, 3), [0x30, 0xC0, 0x10])
    monkeypatch.setattr(argus, "build_source_pipeline", lambda *_: source.format(1))
    with closing(open_camera(build_camera_config())) as camera, pytest.raises(SprayerError, match="has stopped"):
        camera.grab()
