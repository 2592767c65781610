"""The daemon from outside, over videos of a drawn field: parity with `replay`, four rigs at 25 km/h, and start-up.

python -m benchmarks.live [parity] [boom] [start]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tomlkit

from sprayerd.commissioning.boom_layout import list_positions_m
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.demo import SWINGING_HEIGHT_M, build_demo_config
from sprayerd.simulation.drive import ROUGH_SWING, BoomSwing, Drive
from sprayerd.simulation.field import add_soil_verges
from sprayerd.simulation.synthetic_field import WIDTH_M, generate_synthetic_field

SPRAYERD = [sys.executable, "-m", "sprayerd"]


def write_rig(
    directory: Path,
    rigs: int,
    kmh: float,
    duration_s: float,
    model: str,
    swing: BoomSwing | None = None,
    rig_nozzle_count: int = 32,
    **camera: Any,
) -> Path:
    """Side by side, each rig is one 640×480 camera over `rig_nozzle_count` nozzles. They share one video."""
    drive, truth = Drive([(0, kmh / 3.6)], duration_s, swing=swing), build_demo_config(model).camera[0]
    source = FieldCamera(
        add_soil_verges(generate_synthetic_field(duration_s * kmh / 3.6, seed=5)),
        drive,
        truth.model_copy(update=camera),
    )
    video = cv2.VideoWriter(str(directory / "pass.avi"), cv2.VideoWriter.fourcc(*"MJPG"), source.fps, source.size_px)
    while source.grab() is not None:
        video.write(source.decode())
    video.release()
    mount = truth.model_dump(include={"height_m", "ahead_m", "hfov_deg"}) | {"source": "pass.avi"} | camera
    spacing_m = WIDTH_M / rig_nozzle_count
    positions_m = list_positions_m(rig_nozzle_count * rigs, spacing_m)
    tables = {
        "camera": [mount | {"right_m": WIDTH_M * (i - (rigs - 1) / 2)} for i in range(rigs)],
        "detector": {"model": model},
        "nozzles": {"right_m": positions_m, "width_m": spacing_m, "open_ms": 12, "close_ms": 8, "flight_ms": 30},
        "speed": {"source": "fixed", "kmh": kmh},
        "valves": {"driver": "virtual", "trace": "trace.csv"},
        "cab": {"port": 0},
    }
    (directory / "rig.toml").write_text(tomlkit.dumps(tables))
    return directory / "rig.toml"


def _build_environment(path: Path) -> dict[str, str]:
    return os.environ | {"XDG_STATE_HOME": str(path.parent)}


def read_pulses(path: Path) -> np.ndarray[Any, Any]:
    """Return the rows of a `--pulses` file, sorted by nozzle and then by time."""
    return np.array(sorted(np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2).tolist()))


def _run_command(command: str, path: Path, *options: str) -> tuple[dict[str, Any], np.ndarray[Any, Any]]:
    pulses = path.with_name(f"{command}.csv")
    arguments = [*SPRAYERD, command, str(path), "--json", "--pulses", str(pulses), *options]
    status = json.loads(subprocess.run(arguments, check=True, capture_output=True, env=_build_environment(path)).stdout)
    return status, read_pulses(pulses)


def read_edge_errors_ms(path: Path) -> np.ndarray[Any, Any]:
    """Of each opening, and each closing that follows one, in the virtual driver's trace."""
    is_open, errors_ms = set(), []
    for line in path.with_name("trace.csv").read_text().splitlines():
        at_s, channel, on, planned_s = line.split(",")
        if (on == "1") != (channel in is_open):
            is_open ^= {channel}
            errors_ms.append(1000 * abs(float(at_s) - float(planned_s)))
    return np.array(errors_ms)


def measure_wide_boom(directory: Path) -> dict[str, Any]:
    """A swinging boom, with and without tracking. The memory is the main process's, after each quarter of the run."""
    path, duration_s = write_rig(directory, 4, 25, 30, "soy", ROUGH_SWING, height_m=SWINGING_HEIGHT_M), 30
    results = {}
    for name, is_tracked in (("tracked", True), ("untracked", False)):
        tables = tomlkit.loads(path.read_text()).unwrap()
        cameras = [camera | {"follow_height": is_tracked} for camera in tables["camera"]]
        path.write_text(tomlkit.dumps(tables | {"camera": cameras}))
        path.with_name("trace.csv").unlink(missing_ok=True)
        before, memory_mb = os.times(), []
        command = [*SPRAYERD, "run", str(path), "--json", "--arm"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=_build_environment(path)
        ) as daemon:
            for _ in range(4):
                time.sleep(duration_s / 4)
                resident_pages = int(Path(f"/proc/{daemon.pid}/statm").read_text().split()[1])
                memory_mb.append(round(resident_pages * os.sysconf("SC_PAGE_SIZE") / 1e6))
            totals = json.loads(daemon.communicate()[0])["totals"]
        selected = ("looks", "pulses", "unseen_m2", "late_sprays", "frames_dropped", "lease_lapses", "covered_m2")
        results[name] = {key: round(totals[key], 2) for key in selected} | {
            "cores_used": round((sum(os.times()[2:4]) - sum(before[2:4])) / duration_s, 2),
            "edge_error_ms_p50_p99": np.percentile(read_edge_errors_ms(path), [50, 99]).round(3).tolist(),
            "memory_mb": memory_mb,
        }
    return results


def measure_parity(directory: Path) -> dict[str, Any]:
    """`run` against `replay`, on the same frames."""
    path = write_rig(directory, 1, 7.2, 20, "drawn")
    (_, live), (_, replayed) = _run_command("run", path, "--arm"), _run_command("replay", path)
    metrics: dict[str, Any] = {"run_pulses": len(live), "replay_pulses": len(replayed)}
    if len(live) == len(replayed):
        # The run's last pulses are ended by its stop, not by the plan.
        differences_ms = 1000 * abs(live - replayed)[replayed[:, 2] < 19.9, 1:]
        metrics |= {"difference_ms_p99": round(np.percentile(differences_ms, 99), 3)}
    return metrics


def measure_startup(directory: Path) -> dict[str, Any]:
    """From launching the command to its `ready` line."""
    path, times_s = write_rig(directory, 1, 7.2, 5, "soy"), []
    for _ in range(5):
        start_s = time.monotonic()
        command = [*SPRAYERD, "run", str(path)]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, env=_build_environment(path)
        ) as daemon:
            next(line for line in daemon.stderr or () if b"ready" in line)
            times_s.append(time.monotonic() - start_s)
            daemon.terminate()
    return {"start_to_ready_s": round(statistics.median(times_s), 2)}


BENCHMARKS = {"parity": measure_parity, "boom": measure_wide_boom, "start": measure_startup}


def main(names: list[str]) -> None:
    for name in names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            print(name, json.dumps(BENCHMARKS[name](Path(directory))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
