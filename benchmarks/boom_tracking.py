"""Weeds hit from a moving boom, with and without tracking, while the ground is occluded. All simulated.

python -m benchmarks.boom_tracking [FIRST_SEED [SEED_COUNT]]
"""

import sys

import cv2
import numpy as np

from benchmarks.boom_scenes import (
    TRACKING_HAZARDS,
    build_boom_config,
    generate_weeds,
    limit_degrader,
    simulate_boom_pass,
)
from sprayerd.simulation.drive import ROUGH_SWING, Drive

LENGTH_M, SPEED_MPS = 24, 3.0
HAZARD_INTERVAL_S = 3.0, 6.0


def summarize_passes(seeds, degrade, is_tracked):
    results = [
        simulate_boom_pass(
            generate_weeds(LENGTH_M, seed),
            Drive.from_length(LENGTH_M, [(0, SPEED_MPS)], ROUGH_SWING._replace(seed=seed)),
            build_boom_config({"follow_height": is_tracked}),
            degrade=degrade and limit_degrader(degrade, *HAZARD_INTERVAL_S),
        )
        for seed in seeds
    ]
    hit_pct, unreported_pct, bare_pct = np.mean([result[1:4] for result in results], axis=0)
    faults = sorted({code for result in results for code in result.faults})
    return f"{hit_pct:5.1f}% hit, {unreported_pct:4.1f}% missed unreported, {bare_pct:4.1f}% of bare ground {faults}"


def main(first_seed=0, seed_count=5):
    cv2.setNumThreads(1)
    seeds = range(first_seed, first_seed + seed_count)
    for name, degrade in {"clear": None, **TRACKING_HAZARDS}.items():
        print(f"{name:<7} tracked   {summarize_passes(seeds, degrade, True)}", flush=True)
        print(f"{'':<7} untracked {summarize_passes(seeds, degrade, False)}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
