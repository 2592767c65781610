"""The recorder under the real daemon: killed, and on a disk that is full or blocked."""

import json
import os
import resource
import subprocess
import time
from contextlib import suppress

import cv2
import numpy as np
import psutil
import pytest

from hil.bench.device import wait_until
from hil.bench.fork_server import COMMAND_PREFIX, ForkedProcess
from hil.bench.simulated_job import to_lon_lat, write_area
from sprayerd.config.file import load_wiring
from sprayerd.errors import SprayerError
from sprayerd.export.job_time_series import JobTimeSeries
from sprayerd.ipc import control_client
from sprayerd.recording.reader import RecordingReader
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field
from tests import rigs

FPS, DURATION_S = 5, 120


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    """A weed every half metre, at 1 m/s."""
    path = tmp_path_factory.mktemp("video") / "pass.avi"
    field = generate_disc_field(6, 1.4, [(0.5 * i, (-0.35, 0.05)[i % 2], 0.04) for i in range(12)])
    camera = FieldCamera(
        field, Drive([(0, 1)], 1), rigs.build_config(camera={"fps": FPS, "size_px": [160, 120]}).camera[0]
    )
    frames = [camera.decode() for _ in iter(camera.grab, None)]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), FPS, camera.size_px)
    for step in range(FPS * DURATION_S):
        writer.write(frames[step % FPS] + np.uint8(step % 7))
    writer.release()
    return path


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class DaemonHarness:
    def __init__(self, directory, video_path, *options, **tables):
        tables = {"speed": {"kmh": 3.6}, "valves": {"driver": "virtual"}, "cab": {"enabled": False}} | tables
        config = rigs.write_config(directory, camera={"source": str(video_path), "size_px": None}, **tables)
        self._wiring = load_wiring(config)
        command = [*COMMAND_PREFIX, "run", config, "--arm", "--json", *options]
        self.process = ForkedProcess(
            command, env=os.environ | {"STATE_DIRECTORY": str(directory)}, stdout=subprocess.PIPE
        )
        self.service_pid = wait_until(lambda: self.get_status().get("service_pid"), "the daemon", 60)
        self._service = psutil.Process(self.service_pid)

    def get_status(self):
        assert self.process.poll() is None
        try:
            return control_client.send_command(self._wiring, "status")
        except SprayerError:
            return {}

    def wait_for_pulses(self):
        expected_count = self.get_status()["totals"]["pulses"] + 3
        wait_until(lambda: self.get_status()["totals"]["pulses"] >= expected_count, "more pulses", 30)

    def wait_for_fault(self, code, is_active=True):
        wait_until(lambda: (code in {fault["code"] for fault in self.get_status()["faults"]}) == is_active, code, 40)

    def stop(self):
        self.process.terminate()
        status = json.loads(self.process.communicate(timeout=40)[0])
        wait_until(lambda: has_exited(self._service), "the service process to exit", 30)
        return status

    def kill(self):
        self.process.kill()
        with suppress(psutil.NoSuchProcess):
            self._service.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def test_job_is_recorded_by_default_and_readable_after_sigkill(tmp_path, video_path, sprayerd):
    with DaemonHarness(tmp_path, video_path) as daemon:
        daemon.wait_for_pulses()
        (path,) = wait_until(
            lambda: list(tmp_path.glob("jobs/*.frames")) and list(tmp_path.glob("jobs/*.mcap")),
            "the recording files",
            40,
        )
        pulse_count, request_s = daemon.get_status()["totals"]["pulses"], time.monotonic()
        wait_until(
            lambda: JobTimeSeries(RecordingReader(path)).end_s > request_s,
            "the recording to reach the request time",
            30,
        )
        daemon.kill()
    time_series = JobTimeSeries(RecordingReader(path))
    assert len(time_series.sprayed) >= pulse_count and time_series.job.is_live and time_series.recording.frame_paths
    assert "was not closed" in sprayerd("export", path.parent, "--out", tmp_path / "map.csv").stderr
    assert json.loads(sprayerd("replay", path, "--json").stdout)["totals"]["pulses"] > 0


def count_spots(time_series):
    """A spot that spans a flush is stored as two contiguous records."""
    ends = {(nozzle, end_s) for nozzle, start_s, end_s, *_ in time_series.sprayed if end_s > start_s}
    return sum((nozzle, start_s) not in ends for nozzle, start_s, *_ in time_series.sprayed)


def test_spraying_continues_while_the_disk_is_full_and_no_pulse_is_lost(tmp_path, video_path):
    with DaemonHarness(tmp_path, video_path, "--record", tmp_path / "job.mcap") as daemon:
        wait_until((tmp_path / "job.frames").exists, "the recorder", 40)
        limits = resource.prlimit(daemon.service_pid, resource.RLIMIT_FSIZE)
        resource.prlimit(daemon.service_pid, resource.RLIMIT_FSIZE, (1, limits[1]))
        daemon.wait_for_fault("not_recording")
        daemon.wait_for_pulses()
        resource.prlimit(daemon.service_pid, resource.RLIMIT_FSIZE, limits)
        daemon.wait_for_fault("not_recording", False)
        status = daemon.stop()
    time_series = JobTimeSeries(RecordingReader(tmp_path / "job.mcap"))
    assert count_spots(time_series) == status["totals"]["pulses"] == time_series.totals["pulses"]
    assert time_series.warnings == [] and any(
        fault.code == "not_recording" for state in time_series.states for fault in state.faults
    )


def test_the_valve_process_does_not_spray_in_a_no_spray_zone(tmp_path, video_path):
    times_s = np.arange(0, DURATION_S, 0.1)
    rows = np.column_stack([times_s, np.ones_like(times_s), *to_lon_lat(times_s, 0 * times_s)])
    np.savetxt(tmp_path / "speed.csv", rows, "%.8f", ",", header="time_s,speed_mps,longitude,latitude", comments="")
    zones = {"no_spray": write_area(tmp_path / "left.json", [(-9, -9), (200, -9), (200, -0.3), (-9, -0.3)])}
    tables = {"speed": {"source": "log", "path": "speed.csv"}, "zones": zones | {"margin_m": 0.05}}
    tables["gnss"] = {"ahead_m": 0}
    with DaemonHarness(tmp_path, video_path, "--record", tmp_path / "job.mcap", **tables) as daemon:
        daemon.wait_for_pulses()
        daemon.stop()
    assert set(JobTimeSeries(RecordingReader(tmp_path / "job.mcap")).sprayed[:, 0]) == {
        6
    }  # the weeds on the left are in lane 2


def test_spraying_continues_while_a_write_blocks(tmp_path, video_path):
    os.mkfifo(tmp_path / "job.mcap")
    with DaemonHarness(tmp_path, video_path, "--record", tmp_path / "job.mcap") as daemon:
        daemon.wait_for_fault("not_recording")
        daemon.wait_for_pulses()
        with (tmp_path / "copy.mcap").open("wb") as copy:
            reader = subprocess.Popen(["cat", tmp_path / "job.mcap"], stdout=copy)
        daemon.wait_for_fault("not_recording", False)
        status = daemon.stop()
        reader.wait(30)
    assert count_spots(JobTimeSeries(RecordingReader(tmp_path / "copy.mcap"))) == status["totals"]["pulses"]
