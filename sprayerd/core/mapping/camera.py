"""Projection between one camera's image and the ground.

Image coordinates are fractions of the frame's width and height from its top left corner, so they are independent of
resolution. Ground points are complex: metres ahead of the boom's centre, plus 1j times metres to its right.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.odometry.track import Points

NormalizedCoordinates = NDArray[np.float64]

# Ground more than this many lens heights from the nadir is viewed too obliquely to be classified.
MAX_RANGE_HEIGHTS = 3.0
MAX_RANGE_M = 8.0
MIN_SCAN_RATE = 0.1  # bounds the projection of ground that moves down the image as fast as the shutter
NEWTON_STEP_COUNT = 2
_BORDER_STEP_COUNT = 8


@dataclass(frozen=True)
class Lens:
    focal_x: float  # in frame widths
    focal_y: float
    centre_x: float = 0.5
    centre_y: float = 0.5
    distortion: tuple[float, ...] = ()  # OpenCV's k1, k2, p1, p2, k3

    @classmethod
    def from_hfov(cls, hfov_deg: float) -> Lens:
        focal_length = 0.5 / math.tan(math.radians(hfov_deg) / 2)
        return cls(focal_length, focal_length)


@dataclass(frozen=True)
class Camera:
    lens: Lens
    height_m: float
    ahead_m: float
    right_m: float = 0.0
    pitch_deg: float = 0.0  # from straight down, toward the camera's heading
    roll_deg: float = 0.0  # toward the right of the camera's heading
    yaw_deg: float = 0.0  # the camera's heading, clockwise from forward as seen from above
    rotation_deg: float = 0.0  # about the optical axis, clockwise as seen from behind
    mirrored: bool = False
    size_px: tuple[int, int] = (640, 480)
    row_right_m: float | None = None  # crop row offset, for stems whose base is out of view
    readout_s: float | None = None  # of a rolling shutter, from the top row to the bottom; None if it is not known
    # The remaining fields describe one exposure from a moving boom.
    boom_pitch_rad: float = 0.0
    boom_roll_rad: float = 0.0
    # How far the view moves over the ground from the exposure of the top row to that of the bottom row.
    scan_ahead_m: float = 0.0
    scan_right_m: float = 0.0
    # The radial distortion that the lens model lacks, as estimated from the ground's motion; positive for barrel.
    radial_correction: float = 0.0

    @cached_property
    def axes(self) -> NDArray[np.float64]:
        """Columns are the image's x axis, its y axis and the optical axis, as (ahead, right, down)."""
        yaw, pitch, roll, rotation = np.radians([self.yaw_deg, self.pitch_deg, self.roll_deg, self.rotation_deg])
        axes = np.array([[0.0, -1, 0], [-1 if self.mirrored else 1, 0, 0], [0, 0, 1]])
        boom_tilt = (-self.boom_roll_rad, self.boom_pitch_rad, 0)
        for rotation_vector in ((0, 0, rotation), (-roll, 0, 0), (0, pitch, 0), (0, 0, yaw), boom_tilt):
            axes = cv2.Rodrigues(np.array(rotation_vector, float))[0] @ axes
        return axes

    @property
    def nadir(self) -> complex:
        return complex(self.ahead_m, self.right_m)

    @property
    def max_range_m(self) -> float:
        return min(MAX_RANGE_HEIGHTS * self.height_m, MAX_RANGE_M)

    @property
    def _focal_lengths(self) -> tuple[float, float]:
        return self.lens.focal_x, self.lens.focal_y * self.size_px[0] / self.size_px[1]

    def to_image(self, points: Points) -> tuple[NormalizedCoordinates, NormalizedCoordinates]:
        """Points out of view fall outside 0 to 1."""
        x, y = self._project_offsets(points - self.nadir)
        if not (scan_m := complex(self.scan_ahead_m, self.scan_right_m)):
            return x, y
        # A point moves linearly through the image during the readout, and is exposed where it meets the scanned row.
        end_x, end_y = self._project_offsets(points - self.nadir - scan_m / 2)
        phase = (y - 0.5) / np.maximum(0.5 - (end_y - y), MIN_SCAN_RATE)
        return x + phase * (end_x - x), y + phase * (end_y - y)

    def _project_offsets(self, offset: Points) -> tuple[NormalizedCoordinates, NormalizedCoordinates]:
        x, y, depth = (
            offset.real * ahead + offset.imag * right + self.height_m * down for ahead, right, down in self._axis_rows
        )
        depth = np.maximum(depth, 1e-3)
        x, y = x / depth, y / depth
        if self.radial_correction:
            x, y = self._invert_radial_correction(x, y)
        if self.lens.distortion:
            x, y = self._apply_distortion(x, y)
        return x * self._focal_lengths[0] + self.lens.centre_x, y * self._focal_lengths[1] + self.lens.centre_y

    def compute_rays(self, x: NormalizedCoordinates, y: NormalizedCoordinates) -> NDArray[np.float64]:
        """Return one viewing ray per row, as (ahead, right, down)."""
        normalized = np.column_stack(
            [(x - self.lens.centre_x) / self._focal_lengths[0], (y - self.lens.centre_y) / self._focal_lengths[1]]
        )
        if self.lens.distortion:
            undistorted = cv2.undistortPoints(normalized[:, None], np.eye(3), np.array(self.lens.distortion))
            normalized = np.asarray(undistorted, float).reshape(-1, 2)
        if self.radial_correction:
            normalized *= self._compute_radial_gain((normalized**2).sum(axis=1, keepdims=True))
        return np.asarray(np.column_stack([normalized, np.ones(len(normalized))]) @ self.axes.T)

    def compute_ground_rays(self, x: NormalizedCoordinates, y: NormalizedCoordinates) -> Points:
        """Return each ray's offset from the nadir per metre of height, clipped to `max_range_m` on the ground."""
        ahead, right, down = self.compute_rays(x, y).T
        horizontal = ahead + 1j * right
        return np.asarray(horizontal / np.maximum(down, np.abs(horizontal) * self.height_m / self.max_range_m + 1e-12))

    def to_ground(self, x: NormalizedCoordinates, y: NormalizedCoordinates) -> Points:
        return self.nadir + self.height_m * self.compute_ground_rays(x, y) + self.compute_scan_shift_m(y)

    def compute_scan_shift_m(self, y: NormalizedCoordinates) -> Points:
        """Return how far the view has moved from the frame's timestamp to the exposure of the rows `y`."""
        return np.asarray(complex(self.scan_ahead_m, self.scan_right_m) * (y - 0.5))

    @cached_property
    def outline(self) -> Points:
        """The footprint's border."""
        return self.to_ground(*_sample_image_border())

    @cached_property
    def depth_range_m(self) -> tuple[float, float]:
        """The minimum and maximum distance of the footprint ahead of the boom."""
        return float(self.outline.real.min()), float(self.outline.real.max())

    @cached_property
    def m_per_px(self) -> float:
        """The ground resolution at the footprint's centre."""
        x, y = self.to_image(self.outline.mean() + np.array([0, 1e-3, 1e-3j]))
        x_px, y_px = (x[1:] - x[0]) * self.size_px[0], (y[1:] - y[0]) * self.size_px[1]
        return 1e-3 / math.sqrt(max(abs(x_px[0] * y_px[1] - x_px[1] * y_px[0]), 1e-12))

    @cached_property
    def _axis_rows(self) -> list[list[float]]:
        return [[float(value) for value in axis] for axis in self.axes.T]

    @cached_property
    def _max_radius_squared(self) -> float:
        lateral = (self.compute_rays(*_sample_image_border()) @ self.axes)[:, :2]
        return 1.1 * float((lateral**2).sum(axis=1).max())

    def _compute_radial_gain(self, radius_squared: NormalizedCoordinates) -> NormalizedCoordinates:
        """It is 1 at the frame's sides, so that the field of view stays as stated."""
        return 1 + self.radial_correction * (radius_squared - (0.5 / self.lens.focal_x) ** 2)

    def _invert_radial_correction(
        self, x: NormalizedCoordinates, y: NormalizedCoordinates
    ) -> tuple[NormalizedCoordinates, NormalizedCoordinates]:
        radius_squared = np.minimum(x * x + y * y, self._max_radius_squared)
        factor = 1 / self._compute_radial_gain(radius_squared)
        for _ in range(NEWTON_STEP_COUNT):
            gain = self._compute_radial_gain(factor**2 * radius_squared)
            factor -= (factor * gain - 1) / np.maximum(
                gain + 2 * self.radial_correction * factor**2 * radius_squared, 0.1
            )
        return x * factor, y * factor

    def _apply_distortion(
        self, x: NormalizedCoordinates, y: NormalizedCoordinates
    ) -> tuple[NormalizedCoordinates, NormalizedCoordinates]:
        k1, k2, p1, p2, k3 = self.lens.distortion
        # Beyond the frame's corners the polynomial is not monotonic, and would map outside points into the frame.
        r2 = np.minimum(x * x + y * y, self._max_radius_squared)
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        return (
            x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
            y * radial + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y,
        )


def _sample_image_border() -> tuple[NormalizedCoordinates, NormalizedCoordinates]:
    ramp = np.arange(_BORDER_STEP_COUNT) / _BORDER_STEP_COUNT
    x = np.concatenate([ramp, np.ones(_BORDER_STEP_COUNT), 1 - ramp, np.zeros(_BORDER_STEP_COUNT)])
    return x, np.roll(x, _BORDER_STEP_COUNT)
