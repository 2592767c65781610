"""Writes the recording of a long job, then times each export of it and takes its peak memory.

python -m benchmarks.records_day DIRECTORY [HOURS]

The job is synthetic, not run through the core: a 12 m boom of 48 nozzles at 16.7 km/h, over 200 ha, with a 10 Hz
receiver, 8 observations and 20 pulses a second. DIRECTORY needs 2 GB for 10 hours, and caches the recording.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.core.coverage.updates import SprayedArea
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation, Position, RunEnded, SpeedSample, ValveEdgesFired
from sprayerd.core.scheduling.plan import Edge
from sprayerd.recording import messages
from sprayerd.recording.codec import encode_message
from sprayerd.recording.factory import build_job_record
from sprayerd.recording.mcap_writer import McapWriter
from sprayerd.simulation.drive import Drive

NOZZLE_COUNT, SPEED_MPS, PASS_M, BOOM_M = 48, 16.7 / 3.6, 1200, 12
STEP_S, PULSES_PER_STEP, OBSERVATIONS_PER_S = 0.1, 2, 8
COMMANDS = {
    "as-applied, GeoJSON": ["export", "--out", "applied.geojson"],
    "as-applied, shapefile": ["export", "--out", "applied.zip"],
    "as-applied, CSV": ["export", "--out", "applied.csv"],
    "density, GeoJSON": ["export", "--map", "density", "--out", "density.geojson"],
    "report": ["report", "--out", "report.html"],
}


def write_day(path: Path, hours: float) -> None:
    times_s = np.arange(0, 3600 * hours, STEP_S)
    lap, along_m = np.divmod(SPEED_MPS * times_s, PASS_M + np.pi * BOOM_M / 2)
    turned_rad = np.maximum(0, along_m - PASS_M) / (BOOM_M / 2)
    heading_rad = np.where(lap % 2, np.pi - turned_rad, turned_rad)
    position = np.cumsum(SPEED_MPS * STEP_S * np.exp(1j * heading_rad))
    values = build_boom_tables(
        NOZZLE_COUNT, BOOM_M / NOZZLE_COUNT, nozzles={"flow_lpm": 0.6}, job={"name": "Long day", "growing": "fallow"}
    )
    simulated_job = SimulatedJob(Drive([(0, 0)], 0), values)
    longitude, latitude = simulated_job.to_degrees(position.real, position.imag)
    job = build_job_record(simulated_job.config, simulated_job.rig, is_live=True)
    rng = np.random.default_rng(0)
    # As large as the observations of the soy model over real photographs.
    observation = encode_message(
        Observation(0, 0, 0, (640, 480), DetectionResult(rng.integers(0, 256, (48, 68), np.uint8)))
    )
    covers = [tuple(row) for row in rng.poisson(3, (100, messages.TILES_PER_SIDE**2)).tolist()]
    writer = McapWriter(
        os.open(path, os.O_WRONLY | os.O_CREAT, 0o666),
        messages.RunStartRecord(0, 1.8e9),
        encode_message(job),
        is_durable=False,
    )
    writer.write_message(messages.DetectorRecord("cpu", {"grassy weed": "spray"}), 0)
    writer.write_message(messages.StateRecord(0, True, "spot", "medium", ()), 0)
    lanes = rng.integers(0, NOZZLE_COUNT // PULSES_PER_STEP, (len(times_s), PULSES_PER_STEP)) * PULSES_PER_STEP
    spots: list[SprayedArea] = []
    for step, at_s in enumerate(times_s.tolist()):
        pose = position[step].real, position[step].imag, heading_rad[step], SPEED_MPS * at_s
        writer.write_message(SpeedSample(at_s, at_s, SPEED_MPS, 0.5), at_s)
        writer.write_message(Position(at_s, at_s, latitude[step], longitude[step]), at_s)
        writer.write_message(messages.PoseRecord(at_s, *(round(float(value), 5) for value in pose)), at_s)
        for pulse, lane in enumerate(lanes[step].tolist()):
            for on in (True, False):
                edge_s = at_s + 0.05 * pulse + (0 if on else 0.035)
                writer.write_message(ValveEdgesFired(edge_s, (Edge(edge_s, lane + pulse, on),), (edge_s,)), edge_s)
            start_s = at_s + 0.05 * pulse
            spots.append(SprayedArea(lane + pulse, round(start_s, 6), round(start_s + 0.035, 6), 0.00035, 0.029167))
        if step % 10 < OBSERVATIONS_PER_S:
            writer.write_message(messages.WeedCoverRecord(at_s, 0, (640, 480), covers[step % len(covers)]), at_s)
            writer.write_encoded(Observation, observation, at_s)
        if step % 10 == 0:
            totals = {"covered_m2": SPEED_MPS * at_s * BOOM_M, "pulses": step * PULSES_PER_STEP}
            writer.write_message(messages.TotalsRecord(at_s, totals), at_s)
        if step % 5 == 0:
            writer.write_message(messages.CoverageRecord(at_s, (), tuple(spots)), at_s)
            spots.clear()
            writer.flush()
    writer.write_message(RunEnded(at_s), at_s)
    writer.close()


def main(directory: Path, hours: float) -> None:
    path = directory.absolute() / f"{hours:g}-hours.mcap"
    if not path.exists():
        # In a process of its own: a child's peak memory starts from its parent's.
        code = f"from {__spec__.name} import *; write_day(Path(sys.argv[1]), {hours})"
        subprocess.run([sys.executable, "-c", code, path], check=True)
    print(
        f"{hours:g} hours, {36_000 * hours * PULSES_PER_STEP:,.0f} pulses, {path.stat().st_size / 1e6:.0f} MB recorded"
    )
    for name, arguments in COMMANDS.items():
        start_s = time.monotonic()
        child = subprocess.Popen(
            [sys.executable, "-m", "sprayerd", *arguments, path], cwd=directory, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        written_bytes = (directory / arguments[-1]).stat().st_size
        print(
            f"{name:22} {time.monotonic() - start_s:5.1f} s, {usage.ru_utime + usage.ru_stime:5.1f} s of CPU, "
            f"{usage.ru_maxrss * 1024 / 1e6:4.0f} MB of memory, {written_bytes / 1e6:5.1f} MB written",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 10)
