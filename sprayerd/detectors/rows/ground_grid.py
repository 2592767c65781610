"""A score map's plant cover on the ground, in narrow columns along the track and coarse bands across it."""

import math
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.track import Points

FloatMap = NDArray[np.float32]

COLUMN_M = 0.01
SIDE_TOLERANCE_M = 0.05
BAND_COUNT = 12
MIN_BAND_M, MAX_BAND_M = 0.05, 0.1
# Ground farther than this from the nearest edge of the view, or from its centre line, is not analysed.
MAX_LENGTH_M, MAX_HALF_WIDTH_M = 4.0, 4.0


class CoverCounts(NamedTuple):
    """Pixel counts for each band and column."""

    plant: FloatMap
    observed: FloatMap

    def compute_cover(self, sigma_m: float) -> tuple[FloatMap, NDArray[np.bool_]]:
        """Return the plant fraction, blurred across the track, and where enough ground was observed to define it."""
        sigma = sigma_m / COLUMN_M
        plant, observed = (
            cv2.GaussianBlur(counts, (2 * math.ceil(2.5 * sigma) + 1, 1), sigma, borderType=cv2.BORDER_CONSTANT)
            for counts in self
        )
        is_observed = observed > 0.2 * observed.max(axis=1, keepdims=True)
        return np.asarray(plant / (observed + 1e-6) * is_observed, np.float32), is_observed


class GroundGrid:
    def __init__(self, points: Points) -> None:
        """`points` is the ground position of each score pixel, as ahead + 1j × right; NaN if it shows no ground."""
        ahead_m, right_m = points.real, points.imag
        near_m, centre_m = np.nanmin(ahead_m), np.nanmedian(right_m)
        self.in_range = (ahead_m - near_m < MAX_LENGTH_M) & (np.abs(right_m - centre_m) < MAX_HALF_WIDTH_M)
        self.length_m = max(float(np.ptp(ahead_m[self.in_range])), MIN_BAND_M)
        band_count = round(self.length_m / np.clip(self.length_m / BAND_COUNT, MIN_BAND_M, MAX_BAND_M))
        self.band_m, self.left_m = self.length_m / band_count, float(right_m[self.in_range].min())
        self.shape = band_count, int((right_m[self.in_range].max() - self.left_m) / COLUMN_M) + 1
        self.band_offsets_m = (np.arange(band_count) + 0.5) * self.band_m - self.length_m / 2  # from the view's centre
        bands, columns = (
            np.where(self.in_range, coordinate, 0)
            for coordinate in ((ahead_m - near_m) / self.band_m, (right_m - self.left_m) / COLUMN_M)
        )
        self._cell_indices = np.minimum(bands.astype(int), band_count - 1) * self.shape[1] + columns.astype(int)
        self._observed_counts = self._count_pixels(self.in_range)
        self.pixel_m2 = float(np.count_nonzero(self._observed_counts) / self.in_range.sum()) * self.band_m * COLUMN_M
        self._sample_maps = np.dstack([columns - 0.5, bands - 0.5]).astype(np.float32)
        # For each pixel, the distance across the track to the nearer side of the view, and whether it is on that side.
        is_observed = cv2.dilate(self._observed_counts, np.ones((1, 5), np.uint8)) > 0
        left_columns, right_columns = is_observed.argmax(axis=1), self.shape[1] - is_observed[:, ::-1].argmax(axis=1)
        centres = np.arange(self.shape[1]) + 0.5
        side_distances = np.minimum(centres - left_columns[:, None], right_columns[:, None] - centres)
        self.side_distances_m = self.to_image((side_distances * COLUMN_M).astype(np.float32))
        self.side_mask = self.side_distances_m < SIDE_TOLERANCE_M
        self.side_mask[1:-1, 1:-1] = False

    @classmethod
    def from_camera(cls, camera: Camera, shape: tuple[int, ...]) -> Self:
        y, x = (np.indices(shape).reshape(2, -1) + 0.5) / np.array(shape)[:, None]
        points = camera.to_ground(x, y)
        is_clipped = np.abs(points - camera.nadir) > 0.999 * camera.max_range_m
        return cls((points if is_clipped.all() else np.where(is_clipped, np.nan, points)).reshape(shape))

    @classmethod
    def from_extent(cls, width_m: float, length_m: float, shape: tuple[int, ...]) -> Self:
        """For an image that is taken straight down, with forward at its top."""
        y, x = (np.indices(shape) + 0.5) / np.array(shape)[:, None, None]
        return cls((1 - y) * length_m + 1j * (x - 0.5) * width_m)

    def count_cover(self, plant_mask: NDArray[np.bool_]) -> CoverCounts:
        return CoverCounts(self._count_pixels(plant_mask & self.in_range), self._observed_counts)

    def to_image(self, values: FloatMap) -> FloatMap:
        """Interpolate a map of bands and columns at each score pixel."""
        image = cv2.remap(values, self._sample_maps, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return np.asarray(image, np.float32)

    def _count_pixels(self, mask: NDArray[np.bool_]) -> FloatMap:
        counts = np.bincount(self._cell_indices[mask], minlength=math.prod(self.shape))
        return counts.reshape(self.shape).astype(np.float32)
