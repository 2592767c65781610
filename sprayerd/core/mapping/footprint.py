"""The lanes that a camera covers, and the visible depth of each."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.mapping.camera import Camera
from sprayerd.core.scheduling.nozzle import Nozzle

STEP_M = 0.005
# A camera serves a lane whose centre is visible. The depth is that of the central 80% of the band, if that is visible.
BAND_OFFSETS = np.array([-0.4, 0.0, 0.4])
# Serving a lane that only clips the image's corner would require processing every frame.
MIN_DEPTH_FRACTION = 0.3
LANE_SAMPLE_COUNT = 32
# Strict protection does not spray a band with more than this fraction unobserved, as it may contain crop.
MAX_UNOBSERVED_FRACTION = 0.25


class Footprint:
    """`near_m` and `far_m` are ahead of each nozzle in `lanes`."""

    def __init__(self, camera: Camera, nozzles: Sequence[Nozzle]) -> None:
        self.camera = camera
        outline = camera.outline
        self._nozzles = nozzles
        candidate_lanes = [
            i for i, nozzle in enumerate(nozzles) if outline.imag.min() < nozzle.right_m < outline.imag.max()
        ]
        right_m = np.array([nozzles[i].right_m + nozzles[i].width_m * BAND_OFFSETS for i in candidate_lanes]).reshape(
            -1, 3
        )
        ahead_m = np.arange(outline.real.min() + STEP_M / 2, outline.real.max() + STEP_M, STEP_M)
        x, y = camera.to_image(ahead_m[:, None, None] + 1j * right_m)
        is_centre_visible, is_band_visible = (in_frame := _is_in_frame(x, y))[:, :, 1], in_frame.all(axis=2)
        in_view = np.where(
            2 * is_band_visible.sum(axis=0) > is_centre_visible.sum(axis=0), is_band_visible, is_centre_visible
        )
        step_counts = in_view.sum(axis=0)
        offset_m = np.array([nozzles[i].ahead_m for i in candidate_lanes])
        near_m = ahead_m[in_view.argmax(axis=0)] - STEP_M / 2 - offset_m
        far_m = near_m + step_counts * STEP_M
        is_served = (step_counts > MIN_DEPTH_FRACTION * step_counts.max(initial=0)) & (far_m > 0)
        self.lanes: NDArray[np.intp] = np.array(candidate_lanes, np.intp)[is_served]
        self.near_m: NDArray[np.float64] = near_m[is_served]
        self.far_m: NDArray[np.float64] = far_m[is_served]
        self.right_m = np.array([nozzles[i].right_m for i in self.lanes])
        self.lag_s = np.array([nozzles[i].on_lag_s for i in self.lanes])

    def compute_usable_depth_m(self, speed_mps: float, delay_s: float) -> float:
        """Return the depth of one observation that can still be sprayed if planned `delay_s` after exposure."""
        reachable_m = np.maximum(self.near_m, speed_mps * (delay_s + self.lag_s))
        return float((self.far_m - reachable_m).min(initial=np.inf))

    def compute_max_speed_mps(self, observation_interval_s: float, delay_s: float) -> float:
        """Above this speed, ground is missed between observations or is observed too late to spray."""
        if not len(self.lanes):
            return np.inf
        coverage_limit_mps = (self.far_m - self.near_m) / observation_interval_s
        latency_limit_mps = self.far_m / (observation_interval_s + delay_s + self.lag_s)
        return float(np.minimum(coverage_limit_mps, latency_limit_mps).min())

    def is_visible(self, right_m: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether ground at each lateral offset in `right_m` passes through the image."""
        ahead_m = np.linspace(self.camera.outline.real.min(), self.camera.outline.real.max(), LANE_SAMPLE_COUNT)
        return np.asarray(_is_in_frame(*self.camera.to_image(np.add.outer(ahead_m, 1j * right_m))).any(axis=0))

    def compute_lane_polygons_px(self) -> tuple[NDArray[np.float32], ...]:
        """Return the four corners of each served lane, in pixels."""
        polygons = []
        for index, near_m, far_m in zip(self.lanes, self.near_m, self.far_m, strict=True):
            nozzle = self._nozzles[index]
            corners = np.array([near_m, far_m, far_m, near_m]) + 0.5j * nozzle.width_m * np.array([-1, -1, 1, 1])
            x, y = self.camera.to_image(corners + complex(nozzle.ahead_m, nozzle.right_m))
            polygons.append((np.column_stack([x, y]) * self.camera.size_px).astype(np.float32))
        return tuple(polygons)


def find_partly_visible_nozzles(footprints: Sequence[Footprint], nozzles: Sequence[Nozzle]) -> list[int]:
    """Return the indices of the nozzles with more than MAX_UNOBSERVED_FRACTION of their band out of view."""
    band_offsets = (np.arange(LANE_SAMPLE_COUNT) + 0.5) / LANE_SAMPLE_COUNT - 0.5
    right_m = np.array([nozzle.right_m + nozzle.width_m * band_offsets for nozzle in nozzles])
    visible = np.zeros(right_m.shape, bool)
    for footprint in footprints:
        sides_m = footprint.camera.outline.imag
        in_range = (right_m >= sides_m.min()) & (right_m <= sides_m.max())
        visible[in_range] |= footprint.is_visible(right_m[in_range])
    return [int(index) for index in np.flatnonzero(1 - visible.mean(axis=1) > MAX_UNOBSERVED_FRACTION)]


def _is_in_frame(x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray((abs(x - 0.5) <= 0.5) & (abs(y - 0.5) <= 0.5))
