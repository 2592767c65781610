"""The chessboard, and the detection of its corners."""

import re
from dataclasses import dataclass

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from sprayerd.cameras.source import Image
from sprayerd.commissioning.calibration.least_squares import FloatArray
from sprayerd.core.odometry.track import Points
from sprayerd.errors import SprayerError

CORNER_COUNT_RANGE = range(3, 41)
MIN_SQUARE_MM, MAX_SQUARE_MM = 5, 300


@dataclass(frozen=True)
class Chessboard:
    column_count: int  # inner corners along the long side
    row_count: int
    square_m: float

    @classmethod
    def parse(cls, corners: str, square_mm: float) -> Chessboard:
        match = re.fullmatch(r"\s*(\d{1,2})\s*[xX×*]\s*(\d{1,2})\s*", corners)
        if not match or any(int(count) not in CORNER_COUNT_RANGE for count in match.groups()):
            raise SprayerError(f"--board must count the inner corners, 3 to 40 per side, such as 9x6, got {corners!r}")
        if not MIN_SQUARE_MM <= square_mm <= MAX_SQUARE_MM:
            raise SprayerError(f"--square-mm must be {MIN_SQUARE_MM} to {MAX_SQUARE_MM}, got {square_mm:g}")
        row_count, column_count = sorted(int(count) for count in match.groups())
        return cls(column_count, row_count, square_mm / 1000)

    def __str__(self) -> str:
        return f"{self.column_count}x{self.row_count}"

    @property
    def corner_grid(self) -> Points:
        """Corners in row-major order, in squares from the centre: along the long side + 1j * across it."""
        row, column = np.mgrid[: self.row_count, : self.column_count].reshape(2, -1)
        return np.asarray(column - (self.column_count - 1) / 2 + 1j * (row - (self.row_count - 1) / 2))

    @property
    def object_points_m(self) -> NDArray[np.float32]:
        """The corners as OpenCV object points."""
        points = self.corner_grid * self.square_m
        return np.column_stack([points.real, points.imag, np.zeros(len(points))]).astype(np.float32)


# Detection runs at each of these widths: a large one detects a distant board, a small one a blurred board.
SEARCH_WIDTHS_PX = (800, 1600, 400, 2400)
MAX_UPSCALE = 4
BLUR_SIGMA_PX = 0.8
PATCH_RADIUS_SQUARES = 0.6
PATCH_SAMPLE_COUNT = 800
REFINEMENT_ITERATION_COUNT = 8
MAX_CORNER_RESIDUAL_SQUARES = 0.15


def find_corners(image: Image, board: Chessboard) -> FloatArray | None:
    """Return pixels (x, y) in the order of `board.corner_grid` or its mirror image, or None if not detected."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    for width_px in SEARCH_WIDTHS_PX:
        scale = min(width_px / max(grey.shape), MAX_UPSCALE)
        resized = cv2.resize(
            grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA
        )
        for detect_corners in (_detect_saddle_points, _detect_quadrilaterals):
            is_detected, corners = detect_corners(resized, (board.column_count, board.row_count))
            if not is_detected:
                continue
            corners_px = _refine_corners(grey, (np.asarray(corners, float).reshape(-1, 2) + 0.5) / scale - 0.5, board)
            if _is_regular(corners_px, board):
                return corners_px
    return None


def _detect_saddle_points(grey: MatLike, size: tuple[int, int]) -> tuple[bool, MatLike]:
    return cv2.findChessboardCornersSB(grey, size)


def _detect_quadrilaterals(grey: MatLike, size: tuple[int, int]) -> tuple[bool, MatLike]:
    return cv2.findChessboardCorners(grey, size, flags=cv2.CALIB_CB_ADAPTIVE_THRESH | cv2.CALIB_CB_FAST_CHECK)


def _is_regular(corners: FloatArray, board: Chessboard) -> bool:
    """The detector can return an adjacent corner when the squares are only a few pixels wide."""
    fitted_corners, offsets_px = _fit_corner_surface(corners, board, np.eye(2))
    residuals = np.linalg.norm(corners - fitted_corners, axis=1) / np.linalg.norm(offsets_px[0], axis=2).min(axis=1)
    return bool(residuals.max() < MAX_CORNER_RESIDUAL_SQUARES)


def _refine_corners(grey: MatLike, corners: FloatArray, board: Chessboard) -> FloatArray:
    """Move each corner to its patch's centre of symmetry, which is invariant to blur and glare."""
    blurred = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), BLUR_SIGMA_PX)
    channels = cv2.merge([blurred, *(cv2.Sobel(blurred, -1, dx, 1 - dx, scale=1 / 8) for dx in (1, 0))])
    max_px = np.array(grey.shape[::-1]) - 1
    # Random offsets, so that interpolation errors cancel.
    offsets = np.random.default_rng(0).uniform(-PATCH_RADIUS_SQUARES, PATCH_RADIUS_SQUARES, (PATCH_SAMPLE_COUNT, 2))
    illumination_terms = np.broadcast_to(offsets, (len(corners), *offsets.shape))
    for iteration in range(REFINEMENT_ITERATION_COUNT):
        if iteration % (REFINEMENT_ITERATION_COUNT // 2) == 0:
            corners, offsets_px = _fit_corner_surface(corners, board, offsets)
        sample_points = (corners[:, None] + offsets_px).astype(np.float32)
        samples, mirrored_samples = (
            cv2.remap(channels, points[..., 0], points[..., 1], cv2.INTER_LINEAR) for points in sample_points
        )
        is_inside = ((sample_points >= 0) & (sample_points <= max_px)).all(axis=(0, 3))[..., None]
        difference = np.subtract(samples, mirrored_samples, dtype=float)
        jacobian = np.concatenate([difference[..., 1:], illumination_terms], axis=2) * is_inside
        transposed = jacobian.transpose(0, 2, 1)
        normal_matrix, gradient = transposed @ jacobian + 1e-6 * np.eye(4), transposed @ difference[..., :1]
        step = np.linalg.solve(normal_matrix, gradient)
        corners = corners - step[:, :2, 0]
    return corners


def _fit_corner_surface(corners: FloatArray, board: Chessboard, offsets: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the fitted corners, and the pixel displacements of `offsets` and `-offsets` at each corner.

    A bicubic polynomial models both perspective and lens distortion.
    """
    grid_points = np.column_stack([board.corner_grid.real, board.corner_grid.imag])
    degrees = [min(3, count - 1) for count in (board.column_count, board.row_count)]

    def compute_basis(points: FloatArray) -> FloatArray:
        return np.asarray(np.polynomial.polynomial.polyvander2d(points[..., 0], points[..., 1], degrees), float)

    coefficients = np.linalg.lstsq(compute_basis(grid_points), corners, rcond=None)[0]
    fitted_corners = compute_basis(grid_points[:, None]) @ coefficients
    return fitted_corners[:, 0], np.array(
        [compute_basis(grid_points[:, None] + sign * offsets) @ coefficients - fitted_corners for sign in (1, -1)]
    )
