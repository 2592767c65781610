"""Finds the straight lines along which one frame's plant cover exceeds that of the ground beside them."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from sprayerd.detectors.rows.ground_grid import COLUMN_M, CoverCounts, FloatMap, GroundGrid

BACKGROUND_SIGMA_M = 0.15
BACKGROUND_WEIGHT = 1.25  # above 1, so that a line through uniformly dense weeds has a negative contrast
MAX_SLOPE = 0.36  # 20° from the track
SLOPE_STEP_M = 0.025  # the displacement at each end of the view between adjacent slopes
MAX_SLOPE_COUNT = 31
SLOPE_PRIOR_SIGMA = 0.3
MIN_SEPARATION_M = 0.09
# A line's cover must exceed the lowest cover within this distance on each side, which rejects the edge of a patch.
VALLEY_RANGE_M, MIN_PEAK_TO_VALLEY = 0.3, 1.6
MIN_CONTRAST = 0.002
MIN_SIGNIFICANCE = 1.0


class Line(NamedTuple):
    column: float  # at the view's centre
    slope: float  # metres right per metre ahead
    contrast: float  # mean cover in excess of the background
    # sum(contrast) / norm(contrast) over the bands. It is the square root of the number of bands that support the
    # line, so it is independent of plant size, and one large weed scores low.
    significance: float


class LineFinder:
    def __init__(self, grid: GroundGrid) -> None:
        self._grid = grid
        step_count = min(math.ceil(MAX_SLOPE * grid.length_m / 2 / SLOPE_STEP_M), MAX_SLOPE_COUNT // 2)
        self._slopes = np.linspace(-MAX_SLOPE, MAX_SLOPE, 2 * step_count + 1)
        band_count, column_count = grid.shape
        shifts = np.rint(grid.band_offsets_m[:, None] * self._slopes / COLUMN_M).astype(int)
        columns = shifts[:, :, None] + np.arange(column_count)
        # Indexed by band, slope and column. -1 selects the zero that `_sample_lines` appends.
        self._indices = np.where(
            (columns >= 0) & (columns < column_count), columns + column_count * np.arange(band_count)[:, None, None], -1
        )

    def find_lines(
        self, counts: CoverCounts, sigma_m: float, expected_slope: float
    ) -> tuple[list[Line], FloatMap, FloatMap]:
        """Return the lines in descending contrast, and each cell's cover and contrast at the scale `sigma_m`."""
        cover, is_observed = counts.compute_cover(sigma_m)
        contrast_map = (cover - BACKGROUND_WEIGHT * counts.compute_cover(BACKGROUND_SIGMA_M)[0]) * is_observed
        samples = self._sample_lines(contrast_map)
        sums = samples.sum(axis=0)
        prior = np.exp(-0.5 * ((self._slopes - expected_slope) / SLOPE_PRIOR_SIGMA) ** 2)
        weighted_sums = np.maximum(sums, 0) * prior[:, None]
        best_slopes, profile = weighted_sums.argmax(axis=0), weighted_sums.max(axis=0)
        is_peak = profile >= cv2.dilate(profile[None], np.ones((1, 7), np.uint8))[0]
        columns = np.flatnonzero(is_peak & (profile > MIN_CONTRAST * len(samples)))
        columns = columns[np.argsort(-profile[columns])]
        slope_indices = best_slopes[columns]
        peak_sums = sums[slope_indices, columns]
        significances = peak_sums / np.linalg.norm(samples[:, slope_indices, columns], axis=0)
        observed_counts = self._sample_lines(is_observed.astype(np.float32)).sum(axis=0)
        mean_covers = self._sample_lines(cover).sum(axis=0) / np.maximum(observed_counts, 1)
        lines: list[Line] = []
        for column, slope_index, contrast, significance in zip(
            columns.tolist(), slope_indices, (peak_sums / len(samples)).tolist(), significances.tolist(), strict=True
        ):
            line = Line(column, float(self._slopes[slope_index]), contrast, significance)
            if (
                significance >= MIN_SIGNIFICANCE
                and all(self._are_separate(line, other, sigma_m) for other in lines)
                and _is_prominent(mean_covers[slope_index], column)
            ):
                lines.append(line)
        return lines, cover, contrast_map

    def _sample_lines(self, values: FloatMap) -> FloatMap:
        return np.asarray(np.append(values, np.float32(0)).take(self._indices))

    def _are_separate(self, first: Line, second: Line, sigma_m: float) -> bool:
        convergence_m = abs(first.slope - second.slope) * self._grid.length_m / 2
        return abs(first.column - second.column) * COLUMN_M - convergence_m >= max(MIN_SEPARATION_M, 3 * sigma_m)


def _is_prominent(mean_covers: FloatMap, column: int) -> bool:
    """A side that ends at the edge of the view within the range is not tested."""
    valley_range_columns = round(VALLEY_RANGE_M / COLUMN_M)
    sides = [
        mean_covers[start : start + valley_range_columns]
        for start in (column - valley_range_columns, column)
        if start >= 0
    ]
    valleys = [float(side.min()) for side in sides if len(side) == valley_range_columns]
    return bool(mean_covers[column] >= MIN_PEAK_TO_VALLEY * max(valleys, default=float(mean_covers.min())))
