"""Measures a day from the cab: its totals, the overlap shut-off, and the live map of a long job.

python -m benchmarks.cab_day day | boom | overlap | map
"""

import os
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from hil.bench.day import Farm, HttpOperator, check_day, measure_day, run_day
from hil.bench.overlap import build_overlap_job, count_doses, generate_random_points
from hil.bench.simulated_job import to_lon_lat
from sprayerd.core.overlap.swath import TILE_PX, ZOOM, GroundClass, Patch, Swath, to_pixels
from sprayerd.jobs.map_store import MIN_ZOOM, MapStore

AREA_M2, BOOM_M, SWATH_M, SPOTS_PER_SWATH = 2_000_000, 12.0, 0.93, 4  # 16.7 km/h, with 20 pulses a second
BLOCK_TILE_COUNT = 8  # along each side of the square that is painted, and then copied


def measure_live_day(directory, *, is_boom):
    with Farm(directory, is_boom=is_boom) as farm:
        day = run_day(farm, HttpOperator(farm.sections[0]))
        truth = measure_day(day)
        print(f"the power cut lost {truth.lost_s:.2f} s of spray; a lease lapsed: {day.was_overloaded}")
        for entry, job, lost in zip(day.entries, truth.jobs, ((truth.lost_m2, truth.lost_l), (0, 0)), strict=True):
            area_error = 10_000 * entry["sprayed_ha"] / (job.sprayed_m2 - lost[0]) - 1
            litres_error = entry["litres"] / (job.litres - lost[1]) - 1
            print(f"{job.sprayed_m2:.0f} m² sprayed: {area_error:+.2%}; {job.litres:.2f} L: {litres_error:+.2%}")
        check_day(day)


def measure_overlap():
    overlap_points, field_points = (
        generate_random_points((8, 32), (1, 3), 20_000),
        generate_random_points((1, 38), (-2.9, 6.9), 50_000),
    )
    cases = {
        "shut-off disabled": {"tables": {"spray": {"mode": "broadcast", "overlap_shutoff": False}}},
        "2 cm": {"fix_noise_m": 0.014},
        "2 cm, no yaw rate": {"fix_noise_m": 0.014, "measures_turn": False},
        "2 cm, 1 Hz": {"fix_noise_m": 0.014, "fix_interval_s": 1.0},
        "2 cm, antenna not set": {"fix_noise_m": 0.014, "tables": {"gnss": {}}},
        "10 cm": {"fix_noise_m": 0.07},
        "50 cm": {"fix_noise_m": 0.35},
    }
    for name, options in cases.items():
        job, start_s = build_overlap_job(pass_m=40.0, **options), time.process_time()
        job.run()
        cpu_pct = 100 * (time.process_time() - start_s) / job.drive.duration_s
        twice, never = np.mean(count_doses(job, overlap_points) > 1), np.mean(count_doses(job, field_points) == 0)
        print(f"{name:22} dosed twice {twice:4.0%}, never dosed {never:.3%}, {cpu_pct:.1f}% of a core", flush=True)


def build_swaths(origin_px, px_per_m, side_m):
    rng = np.random.default_rng(0)
    for left_m in np.arange(0, side_m, BOOM_M):
        for start_m in np.arange(0, side_m, SWATH_M):
            corners_m = [complex(left_m + x_m, start_m + y_m) for y_m in (0, SWATH_M) for x_m in (0, BOOM_M)]
            spots = zip(rng.integers(0, 48, SPOTS_PER_SWATH) / 48, rng.uniform(0, 0.8, SPOTS_PER_SWATH), strict=True)
            patches = tuple(
                Patch(GroundClass.SPRAYED, left, left + 1 / 48, start, start + 0.17) for left, start in spots
            )
            corners = [origin_px + px_per_m * corner_m for corner_m in corners_m]
            yield Swath(tuple((corner.real, corner.imag) for corner in corners), int(rng.integers(22, 25)), patches)


def measure_map(directory):
    os.environ["STATE_DIRECTORY"] = str(directory)
    store, (start_px, end_px) = MapStore(), to_pixels(*to_lon_lat(np.array([0.0, 1.0]), np.zeros(2))[::-1])
    px_per_m = abs(end_px - start_px)
    x, y, tile_m = int(start_px.real // TILE_PX), int(start_px.imag // TILE_PX), TILE_PX / px_per_m
    swaths = list(build_swaths(TILE_PX * complex(x, y), px_per_m, BLOCK_TILE_COUNT * tile_m))
    start_s = time.process_time()
    for index in range(0, len(swaths), 2):
        store.paint_swaths("job", swaths[index : index + 2])
    print(f"painting takes {100 * (time.process_time() - start_s) / (0.2 * len(swaths)):.1f}% of a core")
    side_count = int(np.ceil(np.sqrt(AREA_M2) / tile_m))
    with sqlite3.connect(directory / "maps.sqlite3") as connection:
        for right, down in np.ndindex(side_count, side_count):
            connection.execute(
                "REPLACE INTO tiles SELECT job_id, zoom, ?, ?, dosed, data FROM tiles "
                "WHERE job_id = 'job' AND zoom = ? AND x = ? AND y = ?",
                (x + right, y + down, ZOOM, x + right % BLOCK_TILE_COUNT, y + down % BLOCK_TILE_COUNT),
            )
        for shift in range(1, ZOOM - MIN_ZOOM + 1):
            connection.execute(
                "REPLACE INTO tiles SELECT DISTINCT job_id, zoom - ?1, x >> ?1, y >> ?1, NULL, NULL FROM tiles "
                "WHERE zoom = ?2",
                (shift, ZOOM),
            )
    store.refresh_overviews("job")
    for zoom in (16, 17, 21):
        store.paint_swaths("job", swaths[:75])  # the 15 s for which the overviews may be stale
        start_s, store = time.process_time(), MapStore()
        left, top = (index >> ZOOM - zoom for index in store.read_bounds("job")[:2])
        tiles = [store.render_tile("job", zoom, left + right, top + down) or b"" for right, down in np.ndindex(5, 4)]
        print(
            f"20 tiles at zoom {zoom}: {time.process_time() - start_s:.2f} CPU s, {len(b''.join(tiles)) / 1e6:.2f} MB"
        )
    start_s, tiles = time.process_time(), store.read_dosed_tiles("job")
    print(
        f"{len(tiles) * tile_m**2 / 1e4:.0f} ha: {(directory / 'maps.sqlite3').stat().st_size / 1e6:.0f} MB on disk; "
        f"a restart reads {sum(len(tile[2]) for tile in tiles) / 1e6:.1f} MB in {time.process_time() - start_s:.2f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        if sys.argv[1] in ("day", "boom"):
            measure_live_day(Path(directory), is_boom=sys.argv[1] == "boom")
        else:
            measure_map(Path(directory)) if sys.argv[1] == "map" else measure_overlap()
