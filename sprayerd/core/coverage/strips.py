"""Divides the boom's width into strips, so that ground under overlapping bands is counted once."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.scheduling.nozzle import Nozzle

MAX_STRIP_WIDTH_M = 0.02  # the resolution of a camera's edge across the boom
EDGE_DECIMALS = 6


class BoomStrips:
    """No band's edge falls inside a strip. A gap between bands is one strip with a width of zero."""

    def __init__(self, nozzles: Sequence[Nozzle]) -> None:
        bands_m = np.round(
            [[nozzle.right_m - nozzle.width_m / 2, nozzle.right_m + nozzle.width_m / 2] for nozzle in nozzles],
            EDGE_DECIMALS,
        )
        edges_m = [float(bands_m.min())]
        for left_m, right_m in pairwise(np.unique(bands_m)):
            is_gap = not ((bands_m[:, 0] <= left_m) & (right_m <= bands_m[:, 1])).any()
            strip_count = 1 if is_gap else math.ceil((right_m - left_m) / MAX_STRIP_WIDTH_M)
            edges_m += np.linspace(left_m, right_m, strip_count + 1)[1:].tolist()
        self.bands_m: NDArray[np.float64] = bands_m
        self.edges_m: NDArray[np.float64] = np.round(edges_m, EDGE_DECIMALS)
        self.centres_m: NDArray[np.float64] = (self.edges_m[1:] + self.edges_m[:-1]) / 2
        # Each nozzle's strips, as a half-open range.
        self.start_indices, self.stop_indices = np.searchsorted(self.centres_m, bands_m.T)
        layers: list[list[int]] = [[] for _ in self.centres_m]
        for index, (start, stop) in enumerate(zip(self.start_indices, self.stop_indices, strict=True)):
            for strip_nozzles in layers[start:stop]:
                strip_nozzles.append(index)
        self.nozzle_counts = np.array([len(strip_nozzles) for strip_nozzles in layers])
        self.widths_m: NDArray[np.float64] = np.diff(self.edges_m) * (self.nozzle_counts > 0)
        # Row k contains each strip's k-th nozzle, or its last if it has fewer.
        self.nozzle_indices = np.array(
            [
                [
                    strip_nozzles[min(layer_index, len(strip_nozzles) - 1)] if strip_nozzles else 0
                    for strip_nozzles in layers
                ]
                for layer_index in range(self.nozzle_counts.max())
            ]
        )

    def compute_strip_maxima(self, by_nozzle: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return, for each strip, the maximum over its nozzles. Nozzles and strips are the last axis."""
        by_strip = by_nozzle.take(self.nozzle_indices[0], axis=-1)
        for layer in self.nozzle_indices[1:]:
            np.maximum(by_strip, by_nozzle.take(layer, axis=-1), out=by_strip)
        return by_strip

    def compute_areas_m2(self, distance_m: float, yaw_rad: float) -> NDArray[np.float64]:
        """Return the area that each strip sweeps. In a tight turn the inner tip moves backwards and sweeps none."""
        return self.widths_m * np.maximum(0, distance_m - self.centres_m * yaw_rad)

    def split_wet_areas_m2(self, wet: NDArray[np.bool_], areas_m2: NDArray[np.float64]) -> NDArray[np.float64]:
        """Divide each strip's area among its wet nozzles, and return each nozzle's sum. `wet` is rows by nozzles."""
        wet_counts = sum(
            wet.take(layer, axis=1) * (self.nozzle_counts > layer_index)
            for layer_index, layer in enumerate(self.nozzle_indices)
        )
        cumulative_m2 = np.zeros((len(wet), len(areas_m2) + 1))
        np.cumsum(areas_m2 / np.maximum(wet_counts, 1), axis=1, out=cumulative_m2[:, 1:])
        return np.asarray(
            (cumulative_m2.take(self.stop_indices, axis=1) - cumulative_m2.take(self.start_indices, axis=1)) * wet
        )
