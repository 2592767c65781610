"""Row paths. A path is a row's column in every band of the grid."""

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.detectors.rows.ground_grid import COLUMN_M, CoverCounts, FloatMap, GroundGrid

# Costs are in bands of crop: of a lateral step between bands, up to a maximum, and of an offset from the line.
STEP_COST_PER_M, MAX_STEP_COST, OFFSET_COST_PER_M = 10.0, 1.2, 1.0
MIN_HALF_WIDTH_M, MAX_HALF_WIDTH_M = 0.03, 0.25
CANOPY_EDGE_FRACTION = 0.25  # of the peak excess cover


def compute_distances_m(grid: GroundGrid, paths: NDArray[np.float64]) -> FloatMap:
    return np.asarray(COLUMN_M * np.abs(np.arange(grid.shape[1]) - paths[:, :, None]).min(axis=0), np.float32)


def sample_beside_paths(values: FloatMap, paths: NDArray[np.float64], offsets: NDArray[np.intp]) -> FloatMap:
    """Return `values` by path, band and offset; 0 outside the grid."""
    columns = np.rint(paths).astype(int)[:, :, None] + offsets
    is_inside = (columns >= 0) & (columns < values.shape[1])
    return np.asarray(values[np.arange(len(values))[:, None], columns * is_inside] * is_inside, np.float32)


def trace_paths(support_map: FloatMap, range_m: float, lines: NDArray[np.float64]) -> NDArray[np.float64]:
    """Bend each line onto its plants with the Viterbi algorithm. `support_map` is 1 at the crop's mean contrast."""
    offsets = np.arange(-round(range_m / COLUMN_M), round(range_m / COLUMN_M) + 1)
    rewards = np.tanh(sample_beside_paths(support_map, lines, offsets)) - OFFSET_COST_PER_M * COLUMN_M * np.abs(offsets)
    step_costs = np.minimum(STEP_COST_PER_M * COLUMN_M * np.abs(offsets[:, None] - offsets), MAX_STEP_COST)
    totals = [rewards[:, 0]]
    for band in range(1, len(support_map)):
        totals.append((totals[-1][:, None, :] - step_costs).max(axis=2) + rewards[:, band])
    states = [totals.pop().argmax(axis=1)]
    while totals:
        states.append((totals.pop() - step_costs[states[-1]]).argmax(axis=1))
    return np.asarray(np.rint(lines) + offsets[np.array(states[::-1]).T])


def measure_half_width_m(counts: CoverCounts, paths: NDArray[np.float64], spacing_m: float) -> float:
    """Return the distance from a path at which the excess cover ends."""
    reach = max(1, round(min(MAX_HALF_WIDTH_M, spacing_m / 2) / COLUMN_M))
    plant, observed = (
        sample_beside_paths(values, paths, np.arange(-reach, reach + 1)).sum(axis=(0, 1)) for values in counts
    )
    plant, observed = (cv2.blur((sums + sums[::-1])[None], (3, 1))[0, reach:] for sums in (plant, observed))
    cover = plant / np.maximum(observed, 1)
    half_width = int(np.argmax(cover <= cover.min() + CANOPY_EDGE_FRACTION * np.ptp(cover)))
    return max(MIN_HALF_WIDTH_M, half_width * COLUMN_M)
