"""A low-resolution, illumination-normalized bird's-eye view of the ground.

Positions in the view are complex: column + 1j * row. Rays are complex too: the distance ahead of the lens, plus 1j
times that to its right, for each metre below it.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.track import Points

Uint8Image = NDArray[np.uint8]
FloatValues = NDArray[np.float64]

VIEW_CELLS = 192 * 144
# Range from the view's centre, in camera heights. Beyond it the viewing angle is too oblique.
MAX_RANGE_HEIGHTS = 0.9
TEXTURE_CELLS = 5
SMOOTHING_CELLS = 0.7
CONTRAST_CELLS = 9
DARK_OFFSET = 8.0  # grey levels; keeps the logarithm of a black pixel's noise small
# Fractions of the brightness. Detail below the minimum is not amplified, as it may be noise.
MIN_DETAIL, MAX_DETAIL = 0.003, 0.05
MIN_LOCAL_CONTRAST = 0.7  # grey levels
MID_GREY, GREY_PER_CONTRAST = 128, 60
CORRECTION_STEP = 0.01
CORRECTION_PER_STEP, MAX_INVERSION_STEP_COUNT = 0.02, 4
_LOG_TABLE = np.log(np.arange(256, dtype=np.float32) + DARK_OFFSET)
_LEAF_KERNEL = np.ones((3, 3), np.uint8)


class RenderedView(NamedTuple):
    texture: Uint8Image
    greenness: MatLike  # above 0 for a leaf
    illumination: MatLike
    soil_texture: MatLike  # flat where there are leaves
    leaf_fraction: float


class BirdsEyeView:
    """The row index increases backwards, and the column index to the right."""

    def __init__(self, camera: Camera) -> None:
        outline, range_m = camera.outline, MAX_RANGE_HEIGHTS * camera.height_m
        nearest = outline[np.abs(outline - camera.nadir).argmin()]
        centre = complex(camera.to_ground(np.array([0.5]), np.array([0.5]))[0])
        if abs(centre - camera.nadir) > abs(nearest - camera.nadir) + range_m:
            centre = nearest + (centre - nearest) * range_m / abs(centre - nearest)
        back_m, front_m = np.clip(
            [outline.real.min(), outline.real.max()], centre.real - range_m, centre.real + range_m
        )
        left_m, right_m = np.clip(
            [outline.imag.min(), outline.imag.max()], centre.imag - range_m, centre.imag + range_m
        )
        cell_m = max(math.sqrt((front_m - back_m) * (right_m - left_m) / VIEW_CELLS), 1e-4)
        self.shape = max(2, int((front_m - back_m) / cell_m)), max(2, int((right_m - left_m) / cell_m))
        self.ray_per_cell = cell_m / camera.height_m
        self._first_ray = (complex(front_m - cell_m / 2, left_m + cell_m / 2) - camera.nadir) / camera.height_m
        rows, columns = np.indices(self.shape)
        x, y = camera.to_image(camera.nadir + camera.height_m * self.to_rays(columns + 1j * rows))
        self.valid_mask: Uint8Image = ((abs(x - 0.5) <= 0.5) & (abs(y - 0.5) <= 0.5)).view(np.uint8)
        self._scan_phases = y - 0.5
        fractions = x.clip(0, 1).ravel(), y.clip(0, 1).ravel()
        corrected_rays = replace(camera, radial_correction=CORRECTION_STEP).compute_ground_rays(*fractions)
        gradients = ((corrected_rays - camera.compute_ground_rays(*fractions)) / CORRECTION_STEP).reshape(self.shape)
        self._radial_gradients = gradients.astype(np.complex64).view(np.float32).reshape(*self.shape, 2)

        # Downsampling by two is fast and prevents aliasing.
        self.reduction = 1 << max(0, math.floor(math.log2(cell_m / camera.m_per_px) + 0.1))
        self._frame_width_px = camera.size_px[0]
        x_px, y_px = (
            (fraction * size_px / self.reduction - 0.5).astype(np.float32)
            for fraction, size_px in zip((x, y), camera.size_px, strict=True)
        )
        self._maps = x_px, y_px

    def to_rays(self, cells: Points) -> Points:
        return self._first_ray + 1j * self.ray_per_cell * cells

    def to_cells(self, rays: Points) -> Points:
        return (rays - self._first_ray) / (1j * self.ray_per_cell)

    def get_scan_phases(self, cells: Points) -> FloatValues:
        """Return when a rolling shutter exposes each cell: -0.5 for the frame's top row, 0.5 for its bottom row."""
        indices = np.rint(cells.imag) * self.shape[1] + np.rint(cells.real)
        return np.asarray(self._scan_phases.take(indices.astype(np.intp), mode="clip"))

    def get_radial_gradients(self, cells: Points) -> Points:
        """Return the derivative of each cell's ray by the camera's `radial_correction`."""
        positions = cells.astype(np.complex64).view(np.float32).reshape(1, -1, 2)
        gradients = cv2.remap(
            self._radial_gradients, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        return np.asarray(gradients.view(np.complex64).reshape(cells.shape), complex)

    def correct_rays(self, cells: Points, radial_correction: float) -> Points:
        return self.to_rays(cells) + radial_correction * self.get_radial_gradients(cells)

    def find_cells(self, rays: Points, radial_correction: float) -> Points:
        """The inverse of `correct_rays`."""
        cells = self.to_cells(rays)
        for _ in range(min(MAX_INVERSION_STEP_COUNT, round(abs(radial_correction) / CORRECTION_PER_STEP))):
            cells = self.to_cells(rays - radial_correction * self.get_radial_gradients(cells))
        return cells

    def is_blank(self, view: RenderedView) -> bool:
        """Fixed-pattern noise and JPEG banding are static like the ground at a standstill, but lower in contrast."""
        local_mean = cv2.blur(view.illumination, (CONTRAST_CELLS, CONTRAST_CELLS))
        return cv2.mean(cv2.absdiff(view.illumination, local_mean), self.valid_mask)[0] < MIN_LOCAL_CONTRAST

    def render_view(self, image: MatLike) -> RenderedView:
        """`image` is a frame, or one already downsampled by a power of two up to `reduction`."""
        for _ in range(round(math.log2(image.shape[1] * self.reduction / self._frame_width_px))):
            cropped = image[: image.shape[0] & ~1, : image.shape[1] & ~1]
            image = cv2.resize(cropped, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        warped = cv2.remap(image, *self._maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        blue, green, red = cv2.split(warped)
        greenness = cv2.subtract(green, cv2.addWeighted(blue, 0.54, red, 0.54, 0))
        grey = cv2.cvtColor(warped, cv2.COLOR_BGR2GRAY)
        # A median filter preserves edges, so its residual is the ground texture without the shadows.
        illumination = cv2.medianBlur(grey, TEXTURE_CELLS)
        texture = _normalize_contrast(cv2.subtract(cv2.LUT(grey, _LOG_TABLE), cv2.LUT(illumination, _LOG_TABLE)))
        leaves = cv2.dilate(cv2.medianBlur(greenness, 3), _LEAF_KERNEL)
        soil_texture = cv2.copyTo(np.full_like(texture, MID_GREY), leaves, texture.copy())
        return RenderedView(texture, greenness, illumination, soil_texture, cv2.countNonZero(leaves) / leaves.size)


def _normalize_contrast(log_ratios: MatLike) -> Uint8Image:
    """Give sunlit and shaded ground equal weight."""
    detail = cv2.GaussianBlur(np.clip(log_ratios, -MAX_DETAIL, MAX_DETAIL), (3, 3), SMOOTHING_CELLS)
    contrast = np.maximum(cv2.blur(np.abs(detail), (CONTRAST_CELLS, CONTRAST_CELLS)), MIN_DETAIL)
    ratios = cv2.divide(cv2.subtract(detail, cv2.blur(detail, (TEXTURE_CELLS, TEXTURE_CELLS))), contrast)
    return np.asarray(cv2.addWeighted(ratios, GREY_PER_CONTRAST, ratios, 0, MID_GREY, dtype=cv2.CV_8U), np.uint8)
