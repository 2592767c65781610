"""A camera's height and tilt, from boards lying on the ground."""

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from sprayerd.commissioning.calibration.chessboard import Chessboard
from sprayerd.commissioning.calibration.least_squares import FloatArray, LeastSquaresFit, solve_least_squares
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.track import Points

MIN_RESIDUAL_STD_PX = 0.01
PRINT_ASPECT_SIGMA = 0.001  # standard deviation of the printed height-to-width ratio
_POSE_TERM_COUNT = 3  # height, pitch, roll; followed by the lens terms, each board's pose, and the aspect error


@dataclass(frozen=True)
class PoseFit:
    """The camera keeps its initial position and yaw; the board poses are relative to those."""

    camera: Camera
    fit: LeastSquaresFit
    lens_term_count: int  # 0: fixed lens; 1: distortion is fitted; 2: distortion and focal length are fitted
    rms_error_px: float

    @property
    def sigmas(self) -> FloatArray:
        """Standard deviations of the height, pitch, roll and lens terms."""
        return self.fit.compute_sigmas(MIN_RESIDUAL_STD_PX)[: _POSE_TERM_COUNT + self.lens_term_count]

    @property
    def centres(self) -> Points:
        return np.asarray(self._board_poses[:, 0] + 1j * self._board_poses[:, 1])

    @property
    def yaws_rad(self) -> FloatArray:
        """Angle of each board's long side from the forward direction."""
        return self._board_poses[:, 2]

    @property
    def _board_poses(self) -> FloatArray:
        return self.fit.values[_POSE_TERM_COUNT + self.lens_term_count : -1].reshape(-1, 3)


def fit_pose(camera: Camera, views: Sequence[FloatArray], board: Chessboard, lens_term_count: int = 0) -> PoseFit:
    """A small planar target has two nearly equivalent poses, so refine both and keep the lower cost."""
    problems = [
        _PoseProblem(initial_camera, views, board, lens_term_count)
        for initial_camera in _estimate_initial_poses(camera, views[0], board)
    ]
    problem, initial_fit = min(
        ((problem, problem.solve()) for problem in problems), key=lambda candidate: candidate[1].cost
    )
    return problem.solve_weighted(initial_fit)


def _normalize_pixels(camera: Camera, corners: FloatArray) -> FloatArray:
    return np.asarray(((corners + 0.5) / camera.size_px).T)


def _estimate_initial_poses(camera: Camera, corners: FloatArray, board: Chessboard) -> list[Camera]:
    level_camera = replace(camera, pitch_deg=0, roll_deg=0, yaw_deg=0)
    image_points = np.ascontiguousarray(
        (level_camera.compute_rays(*_normalize_pixels(camera, corners)) @ level_camera.axes)[:, :2]
    )
    _, rotations, translations, _ = cv2.solvePnPGeneric(
        board.object_points_m, image_points, np.eye(3), np.zeros(5), flags=cv2.SOLVEPNP_IPPE
    )
    cameras = []
    for rotation, translation in zip(rotations, translations, strict=True):
        normal = cv2.Rodrigues(rotation)[0][:, 2]
        distance_m = float(normal @ translation.ravel())
        if math.isfinite(distance_m) and distance_m:
            ahead, right, down = level_camera.axes @ normal * np.sign(distance_m)
            pitch_deg, roll_deg = np.degrees([-np.arcsin(ahead), -np.arctan2(right, down)])
            cameras.append(replace(camera, height_m=abs(distance_m), pitch_deg=pitch_deg, roll_deg=roll_deg))
    return [*cameras, replace(camera, pitch_deg=0, roll_deg=0)]  # IPPE can fail on a fronto-parallel board


class _PoseProblem:
    """The reprojection model of the board corners, as a function of the parameter vector."""

    def __init__(
        self, initial_camera: Camera, views: Sequence[FloatArray], board: Chessboard, lens_term_count: int
    ) -> None:
        self._initial_camera, self._board, self._lens_term_count = initial_camera, board, lens_term_count
        self._observed_px = np.reshape(views, (len(views), board.row_count, board.column_count, 2))
        layouts, self._initial_values = (
            [],
            [initial_camera.height_m, initial_camera.pitch_deg, initial_camera.roll_deg, *[0.0] * lens_term_count],
        )
        nominal_layout = board.corner_grid * board.square_m
        for corners in views:
            ground_points = initial_camera.to_ground(*_normalize_pixels(initial_camera, corners))
            centre = ground_points.mean()
            # The detected corner order may be mirrored.
            correlations = [
                complex(np.vdot(layout, ground_points - centre)) for layout in (nominal_layout, nominal_layout.conj())
            ]
            is_mirrored = abs(correlations[1]) > abs(correlations[0])
            layouts.append(nominal_layout.conj() if is_mirrored else nominal_layout)
            self._initial_values += [centre.real, centre.imag, cmath.phase(correlations[is_mirrored])]
        self._layouts = np.array(layouts)
        # For each view, the image-space normals of the board's columns and rows.
        line_directions = np.stack([np.diff(self._observed_px, axis=axis).mean(axis=(1, 2)) for axis in (1, 2)], axis=2)
        self._line_normals = (
            line_directions[:, ::-1] * [[1], [-1]] / np.linalg.norm(line_directions, axis=1, keepdims=True)
        )[:, None]

    def build_camera(self, values: FloatArray) -> Camera:
        lens = self._initial_camera.lens
        if self._lens_term_count:
            focal_scale = math.exp(np.clip(values[_POSE_TERM_COUNT + 1], -2, 2)) if self._lens_term_count > 1 else 1
            distortion = (values[_POSE_TERM_COUNT], 0.0, 0.0, 0.0, 0.0)
            lens = replace(
                lens, focal_x=lens.focal_x * focal_scale, focal_y=lens.focal_y * focal_scale, distortion=distortion
            )
        return replace(self._initial_camera, lens=lens, height_m=values[0], pitch_deg=values[1], roll_deg=values[2])

    def compute_residuals_px(self, values: FloatArray, aspect_error: float = 0.0) -> FloatArray:
        """Return each corner's residuals normal to its column and its row, indexed by view, row and column."""
        ahead_m, right_m, yaw_rad = (
            values[_POSE_TERM_COUNT + self._lens_term_count :].reshape(-1, 3, 1).transpose(1, 0, 2)
        )
        layouts = self._layouts + 1j * aspect_error * self._layouts.imag
        ground_points = ahead_m + 1j * right_m + layouts * np.exp(1j * yaw_rad)
        fractions = np.column_stack(self.build_camera(values).to_image(ground_points.ravel()))
        expected_px = (fractions * self._initial_camera.size_px - 0.5).reshape(self._observed_px.shape)
        return np.asarray((expected_px - self._observed_px) @ self._line_normals)

    def solve(self) -> LeastSquaresFit:
        return solve_least_squares(lambda values: self.compute_residuals_px(values).ravel(), self._initial_values)

    def solve_weighted(self, initial_fit: LeastSquaresFit) -> PoseFit:
        """Refit with a print aspect error, and with less weight on errors common to a whole row or column.

        Printer feed and sensor sampling shift whole lines. Treated as independent, those errors would bias the tilt.
        """
        line_residuals_px, corner_residuals_px = _split_residuals(self.compute_residuals_px(initial_fit.values))
        corner_std_px = max(float(corner_residuals_px.std()), MIN_RESIDUAL_STD_PX)
        expected_line_std_px = corner_std_px * math.sqrt((1 / self._board.row_count + 1 / self._board.column_count) / 2)
        line_weight = expected_line_std_px / max(float(line_residuals_px.std()), expected_line_std_px)

        def compute_weighted_residuals_px(values: FloatArray) -> FloatArray:
            line_residuals_px, corner_residuals_px = _split_residuals(
                self.compute_residuals_px(values[:-1], values[-1])
            )
            return np.append(
                corner_residuals_px + line_weight * line_residuals_px, values[-1] * corner_std_px / PRINT_ASPECT_SIGMA
            )

        fit = solve_least_squares(compute_weighted_residuals_px, [*initial_fit.values, 0])
        return PoseFit(
            self.build_camera(fit.values), fit, self._lens_term_count, math.sqrt(2) * initial_fit.residual_std
        )


def _split_residuals(residuals_px: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the column or row mean of the residuals, and the remainder."""
    column_means_px = residuals_px[..., 0].mean(axis=1, keepdims=True)
    row_means_px = residuals_px[..., 1].mean(axis=2, keepdims=True)
    line_residuals_px = np.stack(np.broadcast_arrays(column_means_px, row_means_px), axis=-1)
    return line_residuals_px, residuals_px - line_residuals_px
