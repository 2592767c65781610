"""One live run: how far the file lags behind the daemon, how its replay compares, and what zones cost the core.

python -m benchmarks.records_live
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import tomlkit

from benchmarks.live import read_pulses
from hil.bench.simulated_job import SimulatedJob, build_boom_tables, write_area
from sprayerd.core.events import SpeedSample
from sprayerd.core.geofence.geofence_monitor import GeofenceMonitor
from sprayerd.errors import SprayerError
from sprayerd.recording.reader import RecordingReader
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field

SECONDS, SPEED_MPS = 15, 2.0
BOUNDARY_POINTS = 100_000


def write_pass(directory: Path) -> Path:
    values = build_boom_tables(12, 0.1, speed={"kmh": 3.6 * SPEED_MPS}, valves={"driver": "virtual"}, cab={"port": 0})
    values["camera"] = {"source": "pass.avi", "height_m": 1.0, "ahead_m": 1.2, "hfov_deg": 65.24}
    rng, drive = np.random.default_rng(0), Drive([(0, SPEED_MPS)], SECONDS)
    discs = [(ahead_m, rng.uniform(-0.5, 0.5), 0.03) for ahead_m in np.arange(3, SECONDS * SPEED_MPS - 1, 0.3)]
    camera = FieldCamera(
        generate_disc_field(SECONDS * SPEED_MPS + 2, 1.4, discs), drive, SimulatedJob(drive, values).config.camera[0]
    )
    video = cv2.VideoWriter(str(directory / "pass.avi"), cv2.VideoWriter.fourcc(*"MJPG"), camera.fps, camera.size_px)
    while camera.grab() is not None:
        video.write(camera.decode())
    video.release()
    (directory / "rig.toml").write_text(tomlkit.dumps(values))
    return directory / "rig.toml"


def measure_live_run(directory: Path) -> None:
    command, job, lags_s = [sys.executable, "-m", "sprayerd"], directory / "job.mcap", []
    arguments = ["run", write_pass(directory), "--arm", "--record", job, "--pulses", directory / "live.csv"]
    daemon = subprocess.Popen([*command, *arguments], stdout=subprocess.DEVNULL)
    while daemon.poll() is None:
        time.sleep(0.17)
        now_s = time.monotonic()
        with suppress(SprayerError):
            recording = RecordingReader(job)
            newest_s = max(
                (sample.at_s for sample in recording.read_messages(SpeedSample)), default=recording.run_start.start_s
            )
            if now_s < recording.run_start.start_s + SECONDS:
                lags_s.append(now_s - newest_s)
    print(f"The file lags the daemon by {np.median(lags_s):.2f} s, and at most {max(lags_s):.2f} s")
    subprocess.run(
        [*command, "replay", job, "--pulses", directory / "replay.csv"], stdout=subprocess.DEVNULL, check=True
    )
    fired, replayed = read_pulses(directory / "live.csv"), read_pulses(directory / "replay.csv")
    print(f"{len(fired)} pulses live, {len(replayed)} replayed")
    errors_ms = 1000 * np.abs(fired - replayed)[:, 1:]
    print("Their edges differ in ms: median, p99, worst", np.percentile(errors_ms, [50, 99, 100]).round(3))


def measure_zone_checks(directory: Path) -> None:
    angles = np.linspace(0, 2 * np.pi, BOUNDARY_POINTS, endpoint=False)
    ring = 1000 * np.column_stack([np.sin(angles), 1 - np.cos(angles)]) - (0, 3)
    values = build_boom_tables(48, 0.25, zones={"boundary": write_area(directory / "field.json", ring.tolist())})
    times_ms, find_blocked_nozzles = [], GeofenceMonitor._find_blocked_nozzles

    def time_check(monitor: GeofenceMonitor, now_s: float) -> frozenset[int]:
        start_s = time.thread_time()
        zoned = find_blocked_nozzles(monitor, now_s)
        times_ms.append(1000 * (time.thread_time() - start_s))
        return zoned

    GeofenceMonitor._find_blocked_nozzles = time_check
    SimulatedJob(Drive([(0, 3)], 10), values, weeds_per_observation=0).run()
    print(f"One check of 48 nozzles along a boundary of {BOUNDARY_POINTS:,} points, in ms: median, worst", end=" ")
    print(np.percentile(times_ms, [50, 100]).round(2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_zone_checks(Path(temporary_directory))
        measure_live_run(Path(temporary_directory))
