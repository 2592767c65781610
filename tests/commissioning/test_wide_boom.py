"""Calibration of several cameras and many nozzles."""

import json
import re
import shutil
import subprocess
import threading
import time

import cv2
import numpy as np
import pytest

from benchmarks.calibration_row import measure_ground_error_mm, render_drive, simulate_sheet_poses
from hil.bench.calibration_scene import Optics, build_mount
from sprayerd.commissioning import prompts
from sprayerd.commissioning.calibration.chessboard import Chessboard
from sprayerd.commissioning.calibration.result import CalibrationResult, run_calibration_step
from sprayerd.commissioning.calibration.sheet_row import capture, sheets
from sprayerd.commissioning.calibration.wizard import plan_steps
from sprayerd.commissioning.measured_values import find_uncalibrated

TAPE_AHEAD_M, PRINT_SCALE = 1.4, 0.96
# The cameras are listed in the wrong order, and the second is upside down.
TRUE_OPTICS = [
    Optics(build_mount(height_m=1.05, ahead_m=1.25, right_m=0.53, pitch_deg=3, roll_deg=-2, yaw_deg=2)),
    Optics(build_mount(height_m=0.97, ahead_m=1.22, right_m=-0.48, rotation_deg=180)),
]


@pytest.fixture(scope="module")
def drives():
    rng = np.random.default_rng(1)
    pages = simulate_sheet_poses([242, 248, 252, 258], TAPE_AHEAD_M, rng, PRINT_SCALE)
    return [list(render_drive(optics, pages, np.arange(0, 0.6, 0.09), rng)) for optics in TRUE_OPTICS]


@pytest.fixture
def boom(harness):
    harness.config_path.unlink()
    cameras = ("--camera", "a.avi", "--camera", "b.avi")
    harness.invoke_cli("init", harness.config_path, "--width-m", 2, *cameras, "--model", "green")
    return harness


def write_videos(harness, drives, rest_frame_count=3):
    for name, frames in zip(("a.avi", "b.avi"), drives, strict=True):
        video = cv2.VideoWriter(str(harness.directory / name), cv2.VideoWriter.fourcc(*"MJPG"), 5, (640, 480))
        for frame in [frames[0]] * rest_frame_count + frames[1:]:
            video.write(frame)
        video.release()


def assert_cameras_are_calibrated(harness):
    for camera, optics in zip(harness.config.camera, TRUE_OPTICS, strict=True):
        assert measure_ground_error_mm(camera, optics) < 7
        assert camera.height_m == pytest.approx(optics.mount.height_m, rel=0.005)


def test_one_drive_calibrates_swapped_and_rotated_cameras(boom, drives):
    write_videos(boom, drives)
    boom.assert_rejected("from their nominal spacing", "cameras", "--tape-ahead-m", TAPE_AHEAD_M, "--ruler-mm", 215)
    report = boom.calibrate("cameras", "--tape-ahead-m", TAPE_AHEAD_M, "--ruler-mm", 200 * PRINT_SCALE)
    assert "listed in another order" in report["notes"][0]
    assert_cameras_are_calibrated(boom)
    assert find_uncalibrated(boom.config).keys() == {"lens", "speed", "nozzles", "timing", "flow"}


def test_live_cameras_are_read_while_the_operator_drives(boom, drives, monkeypatch):
    is_driving, finished = threading.Event(), threading.Semaphore(0)

    class FakeCamera:
        is_recorded = False

        def __init__(self, config):
            self._frames, self._time_s = list(drives[config.source.endswith("b")]), 0.0

        def grab(self):
            time.sleep(0.005)
            if is_driving.is_set() and len(self._frames) > 1:
                self._frames.pop(0)
            elif is_driving.is_set() and self._frames:
                finished.release()
                return None
            self._time_s += 0.2
            return self._time_s

        def decode(self):
            return self._frames[0]

        def close(self):
            pass

    def simulate_drive(question):
        is_driving.set()
        assert all(finished.acquire(timeout=60) for _ in drives)

    boom.edit_config('"a.avi"', '"/dev/a"')
    boom.edit_config('"b.avi"', '"/dev/b"')
    monkeypatch.setattr(capture, "open_camera", FakeCamera)
    monkeypatch.setattr(prompts, "prompt_text", simulate_drive)
    boom.calibrate("cameras", "--tape-ahead-m", TAPE_AHEAD_M, "--ruler-mm", 200 * PRINT_SCALE)
    assert_cameras_are_calibrated(boom)


def test_camera_without_a_usable_drive_is_reported_and_unchanged(boom, drives):
    options = ("--tape-ahead-m", TAPE_AHEAD_M, "--ruler-mm", 200 * PRINT_SCALE)
    write_videos(boom, drives, rest_frame_count=1)
    boom.assert_rejected("did not see two whole sheets at rest", "cameras", *options)
    write_videos(boom, [drives[0], drives[1][:2]])
    assert "Camera 2 is not calibrated: it has 2 views" in boom.calibrate("cameras", *options)["notes"][0]
    assert find_uncalibrated(boom.config)["position"] == [2]


@pytest.mark.skipif(not shutil.which("pdftoppm"), reason="poppler-utils is not installed")
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_printed_sheet_has_its_position_and_scale(boom, is_mirrored):
    boom.invoke_cli("calibrate", "sheets", boom.config_path, "--out", boom.directory / "row.pdf", "--paper", "Letter")
    subprocess.run(["pdftoppm", "-r", "50.8", "-png", "-singlefile", "row.pdf", "row"], cwd=boom.directory, check=True)
    page = cv2.imread(str(boom.directory / "row.png"))
    ((index, corners_px),) = sheets.find_sheets(page[:, :: -1 if is_mirrored else 1], is_mirrored=is_mirrored).items()
    assert sheets.get_sheet_right_m(index) == pytest.approx(-0.8)
    left_px, right_px = corners_px.reshape(2, 4, 2).mean(axis=1)
    assert (right_px - left_px) / 2 == pytest.approx([-136 if is_mirrored else 136, 0], abs=0.5)
    assert (len(page) - left_px[1]) / 2 == pytest.approx(105, abs=1)


def test_twelve_metre_boom_takes_six_steps(harness):
    harness.config_path.unlink()
    harness.invoke_cli("init", harness.config_path, "--width-m", 12, "--driver", "board", "--active-high")
    steps = plan_steps(harness.config, Chessboard(9, 6, 0.025), 1.0)
    assert [name for name, _, _ in steps] == ["lens1", "cameras", "nozzles", "speed1", "timing1", "flow"]


def test_one_measurement_applies_to_every_nozzle_and_camera(boom):
    boom.calibrate("flow", "--all", "--ml", 250)
    boom.calibrate("timing", "--all", "--pass", "3.6,-70,150", "--pass", "10.8,-30,190")
    boom.calibrate("nozzles", "--order", "1-3, 8-4")
    config = boom.config
    assert config.nozzles.flow_lpm == [0.5]
    assert config.nozzles.open_ms == pytest.approx([32], abs=1)
    assert [camera.ahead_m for camera in config.camera] == pytest.approx([1.18, 1.18], abs=0.002)
    assert config.valves[0].nozzles == (1, 2, 3, 8, 7, 6, 5, 4)


def test_check_names_what_is_not_calibrated_or_was_edited(harness):
    assert "Not calibrated: the lens of camera 1; the height and tilt of camera 1;" in (
        harness.invoke_cli("check", harness.config_path).stdout
    )
    harness.calibrate("camera", "--height-m", 0.9, "--aim-m", 0.1, "--ahead-m", 1.1, "--right-m", 0)
    harness.calibrate("flow", "--all", "--ml", 250, "--dry-run")
    uncalibrated = json.loads(harness.invoke_cli("check", harness.config_path, "--json").stdout)["uncalibrated"]
    assert uncalibrated == {"lens": [1], "nozzles": [], "timing": [], "flow": []}
    harness.edit_config("height_m = 0.9", "height_m = 0.8")
    assert find_uncalibrated(harness.config)["camera"] == [1]


def test_wizard_shares_no_lens_between_different_fields_of_view(boom):
    boom.config_path.write_text(boom.config_path.read_text().replace("hfov_deg = 65.0", "hfov_deg = 90.0", 1))
    steps = plan_steps(boom.config, Chessboard(9, 6, 0.025), 1.0)
    assert [name for name, _, _ in steps[:3]] == ["lens1", "lens2", "cameras"]


@pytest.mark.parametrize(("source", "is_calibrated"), [("nmea", True), ("isobus", False)])
def test_lag_alone_calibrates_only_a_gnss_source(boom, source, is_calibrated):
    if source == "isobus":
        boom.config_path.write_text(
            re.sub(r'source = "nmea".*\n.*\n.*', 'source = "isobus"', boom.config_path.read_text())
        )
    result = CalibrationResult("lag", None, {("speed", 0, "lag_ms"): 100}, np.zeros((1, 1, 3), np.uint8))
    run_calibration_step(boom.config_path, "speed1", lambda _: result, dry_run=False)
    assert ("speed" not in find_uncalibrated(boom.config)) == is_calibrated
