"""Plug-ins that are installed as separate packages."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from sprayerd.config import registry
from sprayerd.config.detector import DetectorConfig
from sprayerd.config.root import VALVE_DRIVERS
from sprayerd.core.scheduling.plan import Edge
from sprayerd.daemon.valve_process.isolated_driver import isolate_config
from sprayerd.detectors.detector import View
from sprayerd.detectors.factory import open_detector
from sprayerd.errors import SprayerError
from sprayerd.testing import CameraSourceContract, DetectorContract, SpeedSourceContract, ValveDriverContract
from sprayerd.testing.valve_contract import wait_until
from sprayerd.valves.factory import open_driver
from tests.daemon import conftest as daemon_fixtures
from tests.daemon.conftest import write_field_video
from tests.rigs import CAMERA, build_config, write_config

sprayerd, start_daemon = daemon_fixtures.sprayerd, daemon_fixtures.start_daemon
DIRECTORY = Path(__file__).parent
NOISE_CAMERA = {"driver": "noise", "source": "serial 7", "seed": 1}
CONSTANT_SPEED = {"source": "constant", "speed_mps": 2.0}
FAKE_ENTRY_POINTS = """
[sprayerd.cameras]
noise = fake_backends:NoiseCameraConfig
[sprayerd.speed_sources]
constant = fake_backends:ConstantSpeedConfig
[sprayerd.detectors]
float = fake_backends:FloatDetectorConfig
[sprayerd.valve_drivers]
failing = fake_backends:FailingConfig
broken = missing_module:Config
wrong-type = fake_backends:FailingDriver
lcus = missing_module:Config
"""


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    source = shutil.copytree(DIRECTORY / "example_package", tmp_path_factory.mktemp("build") / "package")
    site_directory = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site_directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    shutil.copy(DIRECTORY / "fake_backends.py", site_directory)
    (metadata_directory := site_directory / "fake_backends-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: fake-backends\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(FAKE_ENTRY_POINTS)
    return site_directory


@pytest.fixture(autouse=True)
def plugin_environment(site_directory, monkeypatch):
    """Install the plug-ins in this process. A subprocess requires the yielded environment to load them."""
    monkeypatch.syspath_prepend(site_directory)
    registry._scan_entry_points.cache_clear()
    yield lambda: os.environ | {"PYTHONPATH": os.pathsep.join([str(site_directory), str(DIRECTORY.parents[1])])}
    registry._scan_entry_points.cache_clear()


class TextFileDevice:
    def __init__(self, path):
        self.path, self.table = path, {"driver": "text-file", "path": str(path)}
        path.touch()

    @property
    def changes(self):
        states, changes = {}, []
        for line in self.path.read_text().split("\n")[:-1]:
            at_s, valve, on = json.loads(f"[{line}]")
            if states.get(valve, 0) != on:
                changes.append((at_s, valve, bool(on)))
            states[valve] = on
        return changes

    @property
    def open_valves(self):
        return {valve for valve, on in {valve: on for _, valve, on in self.changes}.items() if on}


@pytest.fixture
def device(tmp_path):
    return TextFileDevice(tmp_path / "valves.txt")


class TestExampleDriver(ValveDriverContract):
    pass


class TestDetectors(DetectorContract):
    @pytest.fixture(params=["excess-green", "green"])
    def table(self, request):
        return {"model": request.param}

    @pytest.fixture
    def target_image(self):
        image = np.full((240, 320, 3), 90, np.uint8)
        image[100:140, 100:140] = (40, 160, 50)
        return image


class TestCameras(CameraSourceContract):
    @pytest.fixture(params=["plug-in", "video"])
    def table(self, request, tmp_path):
        if request.param == "plug-in":
            return CAMERA | NOISE_CAMERA
        write_field_video(tmp_path / "pass.avi", 1)
        return CAMERA | {"source": str(tmp_path / "pass.avi")}


@pytest.mark.parametrize(("table", "expected_mps"), [(CONSTANT_SPEED | {"scale": 1.5}, 3.0)])
class TestSpeedSource(SpeedSourceContract):
    pass


def test_daemon_sprays_through_plugins_and_recording_exports_without_them(
    tmp_path,
    device,
    plugin_environment,
    sprayerd,
):
    write_field_video(tmp_path / "pass.avi", 3)
    camera, detector = {"source": str(tmp_path / "pass.avi")}, {"model": "excess-green", "threshold": 50}
    path = write_config(tmp_path, camera=camera, detector=detector, valves=device.table | {"path": device.path.name})
    result = sprayerd("run", path, "--arm", "--record", tmp_path / "job.mcap", env=plugin_environment())
    assert result.returncode == 0, result.stderr
    # The weeds are on the centre lines of these lanes.
    weed_lanes = {1, 3, 5, 7, 9}
    opened_valves = [valve for _, valve, on in device.changes if on]
    assert weed_lanes <= set(opened_valves)
    assert 11 not in opened_valves
    assert not device.open_valves

    # A forked child would inherit the plug-ins through sys.path.
    assert "install its plug-in" in sprayerd("check", path, popen=subprocess.Popen).stderr
    result = sprayerd("export", tmp_path / "job.mcap", "--out", tmp_path / "map.geojson", popen=subprocess.Popen)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "map.geojson").read_text())["features"]


@pytest.mark.parametrize(
    ("failure", "message"),
    [("block", "did not respond"), ("raise", "bus error"), ("exit", "exited"), ("silence", "reported no edge")],
)
def test_failed_driver_is_reported_and_its_valves_are_closed(device, failure, message):
    table = device.table | {"driver": "failing", "failure": failure}
    with closing(open_driver(isolate_config(VALVE_DRIVERS.parse_table(table)), 2)) as driver:
        driver.send([Edge(time.monotonic(), 1, True)])
        wait_until(lambda: driver.poll(time.monotonic()).error_message)
        assert message in driver.poll(time.monotonic()).error_message
        driver.send([Edge(time.monotonic(), 0, True)])
        wait_until(lambda: not driver.poll(time.monotonic()).error_message)
        assert [change[1:] for change in device.changes] == [(1, True), (1, False)]


def test_blocked_driver_is_isolated_and_valves_off_uses_stored_wiring(
    tmp_path,
    device,
    plugin_environment,
    start_daemon,
    sprayerd,
):
    other_device = TextFileDevice(tmp_path / "other.txt")
    valves = [
        device.table | {"driver": "failing", "failure": "block", "nozzles": [1]},
        other_device.table | {"nozzles": list(range(2, 13))},
    ]
    path = write_config(tmp_path, camera=NOISE_CAMERA, speed=CONSTANT_SPEED, valves=valves, spray={"mode": "broadcast"})
    daemon = start_daemon(path, "--arm", env=plugin_environment())
    status = daemon.wait_until(lambda status: any(fault["code"] == "valve_link_lost" for fault in status["faults"]))
    wait_until(lambda: device.changes and not device.open_valves and len(other_device.open_valves) == 11)
    assert daemon.wait_until(bool)["valve_pid"] == status["valve_pid"]
    memory_maps = Path(f"/proc/{status['valve_pid']}/maps").read_text()
    assert "numpy" not in memory_maps and "pydantic" not in memory_maps

    processes = [parent := psutil.Process(daemon.process.pid), *parent.children(recursive=True)]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for process in filter(psutil.Process.is_running, processes):
            process.send_signal(signal_number)
    daemon.process.wait()
    with other_device.path.open("a") as file:  # lease expiry may have closed the valves before SIGKILL
        file.write("0,0,1\n")
    path.unlink()
    result = sprayerd("valves", "off", path, popen=subprocess.Popen)
    assert result.returncode and 'cannot load the stored "text-file" valve driver' in result.stderr
    result = sprayerd("valves", "off", path, env=plugin_environment())
    assert result.returncode == 0, result.stderr
    assert not other_device.open_valves | device.open_valves


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"valves": {"driver": "broken"}}, r'^the plug-in "broken" .* cannot load: .*missing_module.$'),
        ({"valves": {"driver": "wrong-type"}}, r"^.* cannot load: .*expected a subclass of ValvesConfig.*$"),
        ({"valves": {"driver": "text-file", "paht": "a"}}, "valves.paht: unknown key; did you mean path"),
        ({"detector": {"model": "excess-green", "threshold": 0}}, "detector.threshold: 0 is out of range"),
        ({"camera": {"driver": "noise"}}, "camera.seed: missing"),
        ({"camera": {"driver": "gige"}}, "camera.driver: 'gige' is not known; use one of .*'noise'"),
    ],
)
def test_configuration_error_names_its_cause(tables, message):
    with pytest.raises(SprayerError, match=message):
        build_config(**tables)


def test_plugin_does_not_replace_builtin_driver():
    assert build_config(valves={"driver": "lcus", "port": "x"}).valves[0].backend.endswith("LcusDriver")


def test_malformed_detection_result_is_rejected():
    with pytest.raises(SprayerError, match="target must be uint8"):
        open_detector(DetectorConfig(model="float"), Path()).detect(np.zeros((16, 16, 3), np.uint8), View(0.002))


def test_documented_example_matches_tested_package():
    page = (DIRECTORY.parents[1] / "docs/plugins.md").read_text()
    for name in ("pyproject.toml", "sprayerd_example.py"):
        assert (DIRECTORY / "example_package" / name).read_text() in page
