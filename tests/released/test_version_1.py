"""Files written by release 0.1.0 (commit 03c3839) load completely. Never regenerate them."""

import csv
import hashlib
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.config.file import load_config_file
from sprayerd.config.rig import build_rig
from sprayerd.daemon.state_store import StateStore
from sprayerd.simulation.drive import Drive
from tests import rigs
from tests.detectors.harness import run_cli, run_cli_json

DIRECTORY = Path(__file__).parent
# live.mcap is of `sprayerd run` on this drive: a 2 m boom at 120 L/ha, over these weeds (time, metres right).
DRIVE = Drive([(0, 2)], 12, ((0, 0), (3, 0), (3.5, 45), (7, 45), (7.5, 0)))
WEEDS = [(2, -0.75), (2.5, 0.25), (9, -0.75), (10, -0.75), (11, -0.25)]


def test_calibrated_configuration_loads():
    (camera,) = build_rig(load_config_file(DIRECTORY / "calibrated.toml")).cameras
    assert (camera.height_m, camera.pitch_deg, camera.roll_deg) == (0.9002, 14.96, 0.99)
    assert camera.lens.distortion[:2] == (-0.2501, 0.06998)


def test_model_loads_with_its_roles(tmp_path):
    cv2.imwrite(str(tmp_path / "frame.png"), np.zeros((64, 128, 3), np.uint8))
    detections = run_cli_json("detect", DIRECTORY / "model.onnx", tmp_path / "frame.png", "--out", tmp_path)["found"]
    assert [(detection["label"], detection["role"], detection["box_px"]) for detection in detections] == [
        ("weed", "spray", [24, 16, 56, 32]),
        ("soy", "protect", [24, 16, 56, 32]),
    ]


def test_saved_tank_level_is_restored(tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path))
    path = rigs.write_config(tmp_path, job={"growing": "fallow", "tank_l": 100}, nozzles={"flow_lpm": 1})
    shutil.copy(
        DIRECTORY / "tank.json", tmp_path / f"tank-{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}.json"
    )
    (refill,) = StateStore(load_config_file(path), starts_armed=False).restore_events()
    assert (refill.action, refill.litres) == ("refill", pytest.approx(99.9928, abs=1e-4))


def test_a_live_recording_has_its_poses_recovered(tmp_path):
    run_cli("export", DIRECTORY / "live.mcap", "--out", tmp_path / "map.csv")
    rows = list(csv.DictReader((tmp_path / "map.csv").read_text().splitlines()))
    longitude, latitude, along_m, dose_l_ha = (
        np.array([float(row[key]) for row in rows]) for key in ("longitude", "latitude", "along_m", "l_ha")
    )
    at_s, right_m = np.transpose(WEEDS)
    expected_ahead_m, expected_right_m = DRIVE.to_field_frame(at_s, 0, right_m)
    errors_m = np.abs(
        SimulatedJob(DRIVE, build_boom_tables()).to_field(longitude, latitude)
        - expected_ahead_m
        - 1j * expected_right_m
    )
    assert errors_m.max() < 0.15
    assert (along_m, dose_l_ha) == (pytest.approx(2 * at_s, abs=0.15), pytest.approx(120, rel=0.03))

    run_cli("report", DIRECTORY / "live.mcap", "--out", tmp_path / "job.html")
    page = (tmp_path / "job.html").read_text()
    totals_by_id = {name: float(value) for name, value in re.findall(r'<div id="(\w+)"><b>([\d.]+)', page)}
    assert (totals_by_id["covered"], totals_by_id["dose"]) == pytest.approx((2 * 24, 120), rel=0.02)
    assert 'class="caution"' not in page


def test_a_live_recording_replays():
    assert run_cli_json("replay", DIRECTORY / "live.mcap", "--json")["totals"]["pulses"] == len(WEEDS)
