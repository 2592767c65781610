"""The public API, and the examples of docs/api.md."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import sprayerd
from sprayerd import SprayerError

CONFIG = """
camera = {{ source = "{video_path}", height_m = 1.0, ahead_m = 1.2, hfov_deg = 65.24 }}
detector = {{ model = "green" }}
nozzles = {{ right_m = [-0.25, 0.0, 0.25], width_m = 0.26, open_ms = 12, close_ms = 8, flight_ms = 30 }}
speed = {{ source = "fixed", kmh = 7.2 }}
valves = {{ driver = "virtual" }}
cab = {{ enabled = false }}
"""
SOIL_BGR, LEAF_BGR = (70, 90, 110), (40, 170, 50)


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch, short_video):
    monkeypatch.chdir(tmp_path)
    Path("sprayer.toml").write_text(CONFIG.format(video_path=short_video))
    image = np.full((240, 320, 3), SOIL_BGR, np.uint8)
    image[40:80, 200:280] = LEAF_BGR
    cv2.imwrite("weed.png", image)


def test_import_is_lazy_and_every_public_name_resolves():
    program = """
import os, sys, sprayerd
assert not [name for name in sys.modules if name.startswith(("sprayerd.", "numpy", "pydantic", "msgspec"))]
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and not hasattr(sprayerd, "misspelled")
assert set(sprayerd.__all__) <= set(dir(sprayerd))
from sprayerd import *
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_documented_examples_run(start_daemon, long_video):
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert all(f"`{name}`" in page for name in sprayerd.__all__)
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "DaemonClient(" in example:
            Path("sprayer.toml").write_text(CONFIG.format(video_path=long_video))
            start_daemon(Path("sprayer.toml"))
        exec(example, namespace)
    assert (namespace["status"].state, namespace["status"].sensitivity) == ("armed", "high")
    client = namespace["client"]
    assert client.is_running()
    assert not client.get_status().armed
    with pytest.raises(SprayerError, match="standstill"):
        client.prime_nozzles(1, [1])
    features = json.loads(Path("applied.geojson").read_text())["features"]
    assert namespace["exported"].feature_count == len(features) > 0


def test_replay_recording_and_csv_have_equal_pulses(capfd):
    config = sprayerd.load_config("sprayer.toml")
    result = sprayerd.replay_job(config, pulses_path="pulses.csv", record_path=Path("job.mcap"))
    rows = list(csv.reader(Path("pulses.csv").read_text().splitlines()))[1:]
    assert result.pulses == [(int(nozzle), float(on_s), float(off_s)) for nozzle, on_s, off_s in rows]
    assert len(result.pulses) == result.status.totals.pulses > 5

    job = sprayerd.open_recording(".")
    assert job.runs[0].read_pulses() == result.pulses == sprayerd.replay_job("job.mcap").pulses
    assert vars(job.totals) == pytest.approx(vars(result.status.totals), abs=1e-5)
    times_s = [event.at_s for event in job.runs[0].read_events()]
    assert times_s == sorted(times_s)
    assert capfd.readouterr() == ("", "")


def test_detection_is_in_image_coordinates():
    detector = sprayerd.load_detector("sprayer.toml")
    expected_mask = np.zeros((240, 320), bool)
    expected_mask[40:80, 200:280] = True
    for image in ("weed.png", cv2.imread("weed.png")):
        detection = detector.detect(image, mm_per_px=2)
        assert np.count_nonzero(detection.target_mask ^ expected_mask) < 0.2 * expected_mask.sum()
        assert detection.valid_mask.all()
        assert not detection.protect_mask.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sprayerd.load_config("missing.toml"), "no configuration file"),
        (lambda: sprayerd.load_config("sprayer.toml", {"spray.mode": "all"}), "spray.mode"),
        (lambda: sprayerd.load_detector("missing.onnx"), "there is no model"),
        (lambda: sprayerd.load_detector("green").detect(np.zeros((8, 8), np.uint8)), "BGR"),
        (lambda: sprayerd.load_detector("green").detect(np.zeros((8, 8, 3))), "float64"),
        (lambda: sprayerd.load_detector("green").detect(None), "BGR"),
        (lambda: sprayerd.load_detector("green").detect("weed.png", mm_per_px=0), "mm_per_px"),
        (lambda: sprayerd.replay_job("sprayer.toml", latency_ms=float("nan")), "latency_ms"),
        (lambda: sprayerd.replay_job("sprayer.toml", pulses_path="sprayer.toml"), "an input"),
        (lambda: sprayerd.replay_job(sprayerd.load_config("sprayer.toml"), model="soy"), "need a path"),
        (lambda: sprayerd.open_recording("missing.mcap"), "no recording"),
        (lambda: sprayerd.export_map("job.mcap", "map.png"), "geojson"),
        (lambda: sprayerd.export_map("job.mcap", "map.csv", kind="weeds"), "kind"),
        (lambda: sprayerd.export_map("job.mcap", "map.csv", cell_m=0), "cell_m"),
        (lambda: sprayerd.DaemonClient("sprayer.toml").arm(), "no daemon"),
    ],
)
def test_invalid_input_raises_sprayer_error(call, message):
    with pytest.raises(SprayerError, match=message):
        call()
