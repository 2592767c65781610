"""How far exported spots are from the simulated truth, and how close spray comes to a no-spray zone.

python -m benchmarks.records_accuracy
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import shapely

from hil.bench.simulated_job import SimulatedJob, build_boom_tables, write_area
from sprayerd.export.maps import write_map
from sprayerd.recording.reader import RecordingReader
from sprayerd.simulation.drive import Drive, build_triangle_speed_profile

BEHIND_AXLE_M = 1.5
TRACTOR = {"gnss": {"ahead_m": 2.5, "right_m": 0.3}, "nozzles": {"behind_axle_m": BEHIND_AXLE_M}}
STRAIGHT = ((0, 0),)
BEND = ((0, 0), (5, 0), (7, 8), (14, 8), (16, 0))  # of about 20 m radius
# Turns, and how the machine is sensed.
MAP_CASES = {
    "straight, 10 Hz": (STRAIGHT, {}),
    "straight, 1 Hz": (STRAIGHT, {"fix_interval_s": 1.0}),
    "straight, 10 Hz, 1 cm of noise": (STRAIGHT, {"fix_noise_m": 0.01}),
    "bend, turn rate, 1 Hz": (BEND, {"measures_turn": True, "fix_interval_s": 1.0}),
    "bend, turn rate, 10 Hz, 1 cm of noise": (BEND, {"measures_turn": True, "fix_noise_m": 0.01}),
    "bend, positions only, 10 Hz": (BEND, {}),
    "bend, positions only, 10 Hz, 1 cm of noise": (BEND, {"fix_noise_m": 0.01}),
    "bend, positions only, 1 Hz": (BEND, {"fix_interval_s": 1.0}),
}


def measure_map_errors_m(simulated_job: SimulatedJob, directory: Path) -> np.ndarray:
    """From the centre of each pulse's true footprint to the centre of its spot."""
    simulated_job.run(directory / "job.mcap")
    write_map(
        [RecordingReader(directory / "job.mcap")], "applied", 1, directory / "map.geojson", directory / "map.geojson"
    )
    features = json.loads((directory / "map.geojson").read_text())["features"]
    corners = np.array([feature["geometry"]["coordinates"][0][:4] for feature in features])
    centres = simulated_job.to_field(corners[..., 0], corners[..., 1]).mean(axis=1)
    nozzles = np.array([feature["properties"]["nozzle"] for feature in features])
    return np.array(
        [
            abs(centres[nozzles == item.nozzle] - simulated_job.compute_wetted_band(item).mean()).min()
            for item in simulated_job.pulses
        ]
    )


def build_zone_job(seed: int, directory: Path, margin_m: float = 0.05) -> tuple[SimulatedJob, shapely.Polygon]:
    """A random machine, broadcasting along a random path past a random triangle."""
    rng = np.random.default_rng(seed)
    speeds = [(2.0 * step, rng.uniform(1.5, 5)) for step in range(6)]
    turns = [(2.0 * step, rng.uniform(-8, 8)) for step in range(6)]
    drive = Drive(speeds, 9, turns, BEHIND_AXLE_M)
    triangle = np.array(drive.to_field_frame(rng.uniform(3, 6), 0, rng.uniform(-2, 2))) + rng.uniform(-3, 3, (3, 2))
    lags = {name: rng.uniform(5, 300, 12).tolist() for name in ("open_ms", "close_ms")}
    zones = {"no_spray": write_area(directory / "zone.geojson", triangle.tolist()), "margin_m": margin_m}
    values = build_boom_tables(
        gnss=TRACTOR["gnss"], nozzles=TRACTOR["nozzles"] | lags, spray={"mode": "broadcast"}, zones=zones
    )
    sensing = {"fix_interval_s": (0.1, 0.2, 1.0)[seed % 3], "measures_turn": bool(seed % 2), "fix_noise_m": 0.01}
    return SimulatedJob(drive, values, weeds_per_observation=0, seed=seed, **sensing), shapely.Polygon(triangle)


def compute_wetted_ground(simulated_job: SimulatedJob) -> shapely.Geometry:
    bands = [
        simulated_job.compute_wetted_band(pulse, 2 + int(20 * (pulse.off_s - pulse.on_s)))
        for pulse in simulated_job.pulses
    ]
    rings = [np.concatenate([item[:, 0], item[::-1, 1]]) for item in bands]
    return shapely.union_all([shapely.Polygon(np.column_stack([item.real, item.imag])).buffer(0) for item in rings])


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        print("A 6 m boom, 2.5 m behind its antenna, surging from 7 to 13 km/h. Error in mm: median, p95, worst")
        for name, (turns, sensing) in MAP_CASES.items():
            simulated_job = SimulatedJob(
                Drive(build_triangle_speed_profile(2, 3.5, 6, 22), 22, turns, BEHIND_AXLE_M),
                build_boom_tables(**TRACTOR),
                **sensing,
            )
            errors_mm = 1000 * measure_map_errors_m(simulated_job, Path(temporary_directory))
            print(f"{name:45} {len(errors_mm):4} spots", np.percentile(errors_mm, [50, 95, 100]).round(1))
        clearances_m = []
        for seed in range(60):
            simulated_job, zone = build_zone_job(seed, Path(temporary_directory))
            simulated_job.run()
            clearances_m.append(compute_wetted_ground(simulated_job).distance(zone))
        print(
            f"Zones, with a 5 cm margin: {sum(item == 0 for item in clearances_m)} of {len(clearances_m)} wetted. "
            f"Nearest spray in m, least and median: {min(clearances_m):.2f}, {np.median(clearances_m):.2f}"
        )


if __name__ == "__main__":
    main()
