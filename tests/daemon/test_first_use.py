"""Common command-line usage errors."""

from importlib.metadata import version

import cv2
import numpy as np
import pytest

from sprayerd.config.file import load_config_file
from sprayerd.errors import SprayerError


def test_help_section_order_and_version_output(sprayerd):
    text = sprayerd("--help").stdout
    assert text.index("Get started") < text.index("Spraying") < text.index("Models")
    assert sprayerd("--version").stdout == f"sprayerd {version('sprayerd')}\n"


@pytest.mark.parametrize(("size_px", "hfov_deg"), [((160, 90), 65), ((90, 160), 40)])
def test_init_detects_video_orientation(tmp_path, sprayerd, size_px, hfov_deg):
    video = cv2.VideoWriter(str(tmp_path / "field.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 30, size_px)
    video.write(np.zeros((*size_px[::-1], 3), np.uint8))
    video.release()
    sprayerd("init", "--video", "field.avi", "--kmh", 4, cwd=tmp_path)
    assert load_config_file(tmp_path / "sprayerd.toml").camera[0].hfov_deg == hfov_deg


def test_init_applies_or_rejects_each_option(tmp_path, sprayerd):
    (tmp_path / "notes.txt").write_text("no video")
    video = ("--video", "notes.txt", "--kmh", 4)
    assert "FFmpeg cannot decode" in sprayerd("init", *video, cwd=tmp_path).stderr
    assert "uses no device" in sprayerd("init", *video, "--driver", "lcus", cwd=tmp_path).stderr
    assert "goes with --video" in sprayerd("init", "--kmh", 4, cwd=tmp_path).stderr
    assert sprayerd("init", "no/rig.toml", cwd=tmp_path).stderr == "error: no/rig.toml: No such file or directory\n"
    sprayerd("init", "--height-m", 0.6, "--hfov-deg", 80, cwd=tmp_path)
    camera = load_config_file(tmp_path / "sprayerd.toml").camera[0]
    assert (camera.height_m, camera.hfov_deg) == (0.6, 80)


def test_missing_config_error_suggests_file_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    missing_path = tmp_path / "etc" / "sprayerd.toml"
    with pytest.raises(SprayerError, match=r"toml; write it with `sprayerd init .*/etc/sprayerd.toml`"):
        load_config_file(missing_path)
    (tmp_path / "sprayerd.toml").touch()
    with pytest.raises(SprayerError, match=r"name \./sprayerd.toml"):
        load_config_file(missing_path)
