"""Bundle adjustment of one camera: its mount, each sheet's pose on the ground, and the boom's pose in each view.

The first view, at rest, ties the camera to the tape. The sheets then cross the image, and their change of scale gives
the tilt that one square-on view cannot.
"""

import cmath
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sprayerd.commissioning.calibration.least_squares import FloatArray, solve_least_squares
from sprayerd.commissioning.calibration.sheet_row import sheets
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.track import Points

MOUNT_KEYS = ("height_m", "pitch_deg", "roll_deg", "yaw_deg", "ahead_m", "right_m")
CORNER_SIGMA_PX = 0.15
# A corner may be refined to another one nearby. Each round excludes the worst beyond this multiple of the median.
OUTLIER_MEDIAN_RATIO, OUTLIER_ROUND_COUNT = 6.0, 4
# Priors, as standard deviations. A sheet is laid by hand: ahead, right and yaw.
SHEET_SIGMAS = (0.002, 0.003, math.radians(1.5))
# The boom moves freely over the ground, sways a little in height, pitch and roll, and a rolling shutter shears it.
VIEW_SIGMAS = (10.0, 0.1, 0.1, 0.002, math.radians(0.1), math.radians(0.1), 0.02)
PRINT_SCALE_SIGMA, MARKER_GROWTH_SIGMA = 0.002, 0.05  # blur and glare move a marker's edges, but not its centre
UNKNOWN_RADIAL_SIGMA, KNOWN_RADIAL_SIGMA = 0.3, 0.005


class RowFit(NamedTuple):
    camera: Camera
    sigmas: dict[str, float]  # by the mount's keys
    error_modes: list[dict[str, float]]  # independent errors of the mount, as those of its keys are correlated
    rms_error_px: float
    sheet_error_m: float  # the largest distance of a sheet from its nominal position
    travel_m: float
    radial_correction: float


def fit_camera_to_row(
    camera: Camera, views: Sequence[sheets.SheetView], row_ahead_m: float, print_scale: float
) -> RowFit:
    """`row_ahead_m` is from the nozzle line to the sheets' centres in the first view."""
    problem = _RowProblem(camera, views, row_ahead_m, print_scale)
    fit = solve_least_squares(problem.compute_residuals, problem.estimate_initial_values())
    for _ in range(OUTLIER_ROUND_COUNT):
        if not problem.exclude_outliers(fit.residuals):
            break
        fit = solve_least_squares(problem.compute_residuals, fit.values)
    mount, (radial_correction, _, _), sheet_poses, view_poses = problem.split_values(fit.values)
    errors_px = CORNER_SIGMA_PX * fit.residuals[: problem.corner_residual_count]
    sigmas = fit.compute_sigmas(min_residual_std=1.0)
    modes = np.linalg.cholesky(fit.unit_covariance[:6, :6]) * max(fit.residual_std, 1.0)
    return RowFit(
        replace(problem.build_camera(mount), yaw_deg=math.remainder(mount[3], 360)),
        dict(zip(MOUNT_KEYS, sigmas.tolist(), strict=False)),
        [dict(zip(MOUNT_KEYS, mode, strict=True)) for mode in modes.T.tolist()],
        math.sqrt(2 * np.mean(errors_px**2)),
        float(np.hypot(sheet_poses[:, 0], sheet_poses[:, 1]).max()),
        float(view_poses[:, 0].max()),
        radial_correction,
    )


class _RowProblem:
    def __init__(
        self, camera: Camera, views: Sequence[sheets.SheetView], row_ahead_m: float, print_scale: float
    ) -> None:
        self._camera, self._print_scale, self._view_count = camera, print_scale, len(views)
        sheet_indices = sorted({index for view in views for index in view})
        self._nominal_centres = row_ahead_m + 1j * np.array([sheets.get_sheet_right_m(i) for i in sheet_indices])
        # One row for each sheet in each view.
        self._view_rows = np.array([number for number, view in enumerate(views) for _ in view])
        self._sheet_rows = np.array([sheet_indices.index(index) for view in views for index in view])
        x, y = ((np.vstack([corners for view in views for corners in view.values()]) + 0.5) / camera.size_px).T
        self._image_rays = (camera.compute_rays(x, y) @ camera.axes).reshape(-1, 8, 3)
        self._scan_phases = (y - 0.5).reshape(-1, 8)
        self._is_inlier = np.ones(len(x), bool)
        self.corner_residual_count = 2 * len(x)
        radial_sigma = KNOWN_RADIAL_SIGMA if camera.lens.distortion else UNKNOWN_RADIAL_SIGMA
        pose_sigmas = SHEET_SIGMAS * len(sheet_indices) + VIEW_SIGMAS * (len(views) - 1)
        self._prior_sigmas = np.array([radial_sigma, PRINT_SCALE_SIGMA, MARKER_GROWTH_SIGMA, *pose_sigmas])

    def split_values(self, values: FloatArray) -> tuple[list[float], list[float], FloatArray, FloatArray]:
        """Return the mount, the terms of the lens and the print, the sheets' offsets, and the views' offsets."""
        mount, terms, sheet_poses, view_poses = np.split(values, [6, 9, 9 + 3 * len(self._nominal_centres)])
        all_view_poses = np.append(np.zeros(len(VIEW_SIGMAS)), view_poses).reshape(self._view_count, -1)
        return mount.tolist(), terms.tolist(), sheet_poses.reshape(-1, 3), all_view_poses

    def build_camera(self, mount: Sequence[float]) -> Camera:
        return replace(self._camera, **dict(zip(MOUNT_KEYS, mount, strict=True)))  # type: ignore[arg-type]

    def estimate_initial_values(self) -> FloatArray:
        """Align the first view with the row by a similarity, so that a camera may be anywhere and at any yaw."""
        values = np.append([getattr(self._camera, key) for key in MOUNT_KEYS], np.zeros(len(self._prior_sigmas)))
        is_first = self._view_rows == 0
        observed, expected = (points[is_first].ravel() for points in self._project_corners(values))
        observed_offsets = observed - observed.mean()
        similarity = np.vdot(observed_offsets, expected - expected.mean()) / np.vdot(observed_offsets, observed_offsets)
        nadir = expected.mean() + similarity * (self._camera.nadir - observed.mean())
        values[0] *= abs(similarity)
        values[3:6] = values[3] + math.degrees(cmath.phase(similarity)), nadir.real, nadir.imag
        observed, expected = self._project_corners(values)
        for view_index in range(1, self._view_count):
            travel_m = (expected - observed)[self._view_rows == view_index].real.mean()
            values[len(VIEW_SIGMAS) * (view_index - self._view_count)] = travel_m
        return values

    def compute_residuals(self, values: FloatArray) -> FloatArray:
        observed, expected = self._project_corners(values)
        m_per_px = values[0] / (self._camera.lens.focal_x * self._camera.size_px[0])
        errors = self._is_inlier * (observed - expected).ravel() / (m_per_px * CORNER_SIGMA_PX)
        return np.concatenate([errors.real, errors.imag, values[6:] / self._prior_sigmas])

    def exclude_outliers(self, residuals: FloatArray) -> bool:
        """Return whether any corner was excluded."""
        errors = np.hypot(*residuals[: self.corner_residual_count].reshape(2, -1))
        is_outlier = errors > max(OUTLIER_MEDIAN_RATIO * float(np.median(errors)), errors.max() / 2, 1.0)
        self._is_inlier &= ~is_outlier
        return bool(is_outlier.any())

    def _project_corners(self, values: FloatArray) -> tuple[Points, Points]:
        """Return each corner on the ground: by its image, and by its sheet."""
        mount, (radial_correction, scale_error, growth), sheet_poses, view_poses = self.split_values(values)
        camera, rays = self.build_camera(mount), self._image_rays.copy()
        # As in `Camera`, the correction keeps the field of view.
        radius_squared = (rays[..., :2] ** 2).sum(axis=2, keepdims=True)
        rays[..., :2] *= 1 + radial_correction * (radius_squared - (0.5 / camera.lens.focal_x) ** 2)
        ahead, right, down = (rays @ camera.axes.T).transpose(2, 0, 1)
        travel_m, side_m, yaw_rad, rise_m, pitch_rad, roll_rad, scan_m = view_poses[self._view_rows].T[..., None]
        slopes = (ahead + 1j * right + (pitch_rad + 1j * roll_rad) * down) / (
            down - pitch_rad * ahead - roll_rad * right
        )
        offsets_m = (camera.height_m + rise_m) * slopes * np.exp(1j * yaw_rad)
        observed = camera.nadir + offsets_m + travel_m + 1j * side_m + scan_m * self._scan_phases

        sheet_ahead_m, sheet_right_m, sheet_yaw_rad = sheet_poses[self._sheet_rows].T[..., None]
        layout = (
            (sheets.MARKER_CENTRES_M + (1 + growth) * sheets.CORNER_OFFSETS_M) * self._print_scale * (1 + scale_error)
        )
        centres = self._nominal_centres[self._sheet_rows, None] + sheet_ahead_m + 1j * sheet_right_m
        return observed, centres + layout * np.exp(1j * sheet_yaw_rad)
