"""The introductory commands: demo, init, replay, check and bench."""

import json
import os
import pty
import subprocess
import sys

import cv2
import numpy as np
import pytest

from sprayerd.config.file import load_config_file
from sprayerd.simulation.synthetic_field import write_dataset
from tests.rigs import build_lanes, write_config


def test_demo_sprays_weeds_and_avoids_crop_without_torch(tmp_path, sprayerd):
    (tmp_path / "torch.py").write_text("raise ImportError")
    completed = sprayerd("demo", "--length-m", 6, "--json", cwd=tmp_path, popen=subprocess.Popen)
    result = json.loads(completed.stdout)
    assert "Synthetic field" in completed.stderr
    assert "km/h" in completed.stderr
    assert result["hit_pct"] > 80
    assert result["crop_wetted_pct"] < 8
    assert result["saved_pct"] > 90
    assert cv2.imread(str(tmp_path / "demo.png")).shape[1] > 1000


def test_demo_runs_on_labelled_images(tmp_path, sprayerd):
    write_dataset(tmp_path, train_count=0, val_count=3)
    completed = sprayerd("demo", "--field", tmp_path / "val", "--model", "drawn", "--json", cwd=tmp_path)
    assert json.loads(completed.stdout)["hit_pct"] > 70


def test_init_from_video_then_replay_renders_overlay(tmp_path, short_video, sprayerd):
    assert sprayerd("init", "--video", short_video, "--kmh", 7.2, cwd=tmp_path).returncode == 0
    completed = sprayerd("replay", "sprayerd.toml", "--video-out", "overlay.avi", "--json", cwd=tmp_path)
    assert json.loads(completed.stdout)["totals"]["pulses"] > 20
    video = cv2.VideoCapture(str(tmp_path / "overlay.avi"))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == 90
    video.set(cv2.CAP_PROP_POS_FRAMES, 30)
    blue, green, red = cv2.split(video.read()[1][30:].astype(int))
    # Every weed has the spray overlay, which turns its green to teal, and is outlined in red.
    assert np.count_nonzero((blue > 120) & (green > 140) & (red < 80)) > 800
    assert np.count_nonzero((blue < 80) & (green > 140) & (red < 100)) < 20
    assert np.count_nonzero((red > 200) & (green < 90)) > 200
    assert "no [valves] table" in sprayerd("run", "sprayerd.toml", cwd=tmp_path).stderr


def test_replay_never_overwrites_its_input(tmp_path, short_video, sprayerd):
    path = write_config(tmp_path, camera={"source": short_video})
    assert "is an input" in sprayerd("replay", path, "--video-out", short_video).stderr
    assert "is an input" in sprayerd("replay", path, "--pulses", path).stderr


def test_high_latency_causes_late_sprays(tmp_path, short_video, sprayerd):
    path = write_config(tmp_path, camera={"source": short_video, "fixed_stride": True})
    totals = json.loads(sprayerd("replay", path, "--latency-ms", 600, "--json").stdout)["totals"]
    assert totals["late_sprays"] > 0 < totals["unseen_m2"]


@pytest.mark.parametrize("driver", ["virtual", "lcus", "modbus", "board", "gpiod", "rpi-gpio"])
def test_init_writes_valid_config_without_fixed_speed(tmp_path, sprayerd, driver):
    camera = 'a "b" \\ c.avi'
    assert sprayerd("init", "--driver", driver, "--active-high", "--camera", camera, cwd=tmp_path).returncode == 0
    config = load_config_file(tmp_path / "sprayerd.toml")
    assert (config.speed[0].source, config.valves[0].driver) == ("nmea", driver)
    assert config.camera[0].source == str(tmp_path / camera)


def test_init_accepts_rtsp_camera(tmp_path, sprayerd):
    sprayerd("init", "--camera", "rtsp://localhost/a", cwd=tmp_path)
    assert load_config_file(tmp_path / "sprayerd.toml").camera[0].delay_ms == 200


def test_init_rejects_unsafe_options_and_preserves_existing_file(tmp_path, sprayerd):
    assert "--active-low" in sprayerd("init", "--driver", "gpiod", cwd=tmp_path).stderr
    assert "not selective" in sprayerd("init", "--growing", "crop", "--model", "green", cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())
    (tmp_path / "sprayerd.toml").write_text("existing")
    assert "already exists" in sprayerd("init", cwd=tmp_path).stderr
    assert (tmp_path / "sprayerd.toml").read_text() == "existing"


def test_init_prompts_for_job_settings_on_a_terminal(tmp_path):
    master_descriptor, slave_descriptor = pty.openpty()
    os.write(
        master_descriptor, b"\n6\n0.5\n\n/dev/video4\nlcus\n/dev/relays\n\nwheat\nCrop\ny\n\n0.8\n150\n\n200\n400\n"
    )
    subprocess.run(
        [sys.executable, "-m", "sprayerd", "init"], stdin=slave_descriptor, cwd=tmp_path, check=True, timeout=60
    )
    config = load_config_file(tmp_path / "sprayerd.toml")
    assert (config.job.growing, config.job.selective, config.job.allowed_l_ha) == ("crop", True, (100, 200))
    assert [camera.source for camera in config.camera] == ["/dev/video0", "/dev/video4"]
    assert (config.nozzles.flow_lpm, config.job.tank_l, config.detector.model) == ([0.8], 400, "soy")


def test_check_reports_coverage_max_speed_dose_and_edge_error(tmp_path, short_video, sprayerd):
    job = {"growing": "fallow", "target_l_ha": 120, "allowed_l_ha": [90, 180]}
    tables = {
        "nozzles": build_lanes(8, 0.25) | {"flow_lpm": 0.6},
        "job": job,
        "valves": {"driver": "lcus", "port": "x"},
    }
    path = write_config(tmp_path, camera={"source": short_video, "fixed_stride": True}, **tables)
    text = sprayerd("check", path, "--picture", tmp_path / "rig.png").stdout
    assert "Uncovered nozzles: 1, 8" in text
    assert "band of nozzle 2, 7 is out of view" in text
    assert "Top speed: 10.4 km/h" in text  # 0.96 m in each tenth frame at 30 fps
    assert "allowed from 8.4 to 16.0 km/h" in text
    assert "edges within 63 ms" in text
    assert cv2.imread(str(tmp_path / "rig.png")) is not None


def test_bench_reports_frame_latency(sprayerd):
    metrics = json.loads(sprayerd("bench", "--model", "soy", "--size", "320x240", "--frames", 5, "--json").stdout)
    assert 0 < metrics["plan_ms_p50"] < metrics["frame_ms_p50"] <= metrics["frame_ms_p99"]
    assert "like 640x480" in sprayerd("bench", "--size", "big").stderr
