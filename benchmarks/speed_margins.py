"""Hits and margins with an uncertain odometer, in a turn, and with a bouncing boom. All simulated.

python -m benchmarks.speed_margins [SEEDS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.speed_scenes import simulate_bounce, simulate_surge, simulate_turn


def print_summary(name, results, tips=False):
    hits = np.concatenate([result.hits for result in results])
    margins_mm = np.concatenate([result.margins_mm for result in results])
    hit = f"outer {hits[::2].mean():.1%}, inner {hits[1::2].mean():.1%}" if tips else f"{hits.mean():.1%}"
    print(
        f"{name:<42} {len(hits)} weeds, hit {hit} (worst pass {min(result.hit_pct for result in results):.0f}%); "
        f"margin median {np.median(margins_mm):.0f} mm, widest {margins_mm.max():.0f} mm; "
        f"bare ground wetted {np.mean([result.bare_wetted_pct for result in results]):.1f}%",
        flush=True,
    )


def main(seeds):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        print_summary("surge, GNSS", [simulate_surge(directory, False, seed=seed) for seed in seeds])
        print_summary("surge, GNSS and vision", [simulate_surge(directory, True, seed=seed) for seed in seeds])
        for heading_from in ("ROT", "HDT", "course", "vision", None):
            print_summary(
                f"turn, rate from {heading_from}",
                [simulate_turn(directory, heading_from, seed=seed) for seed in seeds],
                True,
            )
        for tolerance_mm in (0, 100):
            print_summary(
                f"bounce, tolerance {tolerance_mm} mm", [simulate_bounce(tolerance_mm, seed=seed) for seed in seeds]
            )
        combined = [simulate_surge(directory, True, seed=seed, swing_m=0.1, height_tolerance_mm=100) for seed in seeds]
        print_summary("surge and bounce, GNSS and vision", combined)


if __name__ == "__main__":
    main(range(int(sys.argv[1]) if sys.argv[1:] else 5))
