"""The lens step: focal length, centre and distortion, from several views of the board."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from cv2.typing import MatLike

from sprayerd.cameras.source import Image
from sprayerd.commissioning import drawing
from sprayerd.commissioning.calibration.chessboard import Chessboard, find_corners
from sprayerd.commissioning.calibration.image_capture import get_camera_config, get_image_size
from sprayerd.commissioning.calibration.least_squares import FloatArray
from sprayerd.commissioning.calibration.result import CalibrationResult, PoorFitError
from sprayerd.config.camera import LensConfig
from sprayerd.config.rig import build_camera
from sprayerd.config.root import Config
from sprayerd.errors import SprayerError

MIN_VIEWS = 5
# As a fraction of the frame width: 0.8 pixels at a width of 640.
MAX_REPROJECTION_FRACTION = 0.00125
OUTLIER_MEDIAN_RATIO = 3.0
MIN_TILT_SPREAD_DEG = 15.0
MIN_COVERAGE_FRACTION = 0.4  # area of the convex hull of all corners, as a fraction of the frame
MAX_FOCAL_RELATIVE_SIGMA = 0.01
MAX_CENTRE_SIGMA_DEG = 0.5
MAX_SHARED_FOCAL_RATIO = 1.05  # between units of one lens model
# A term is added if it reduces the error to this fraction. Redundant terms destabilize the principal point.
MAX_TERM_ERROR_RATIO = 0.9
_OPTIONAL_TERM_FLAGS = (cv2.CALIB_FIX_K3, cv2.CALIB_ZERO_TANGENT_DIST, cv2.CALIB_FIX_ASPECT_RATIO)


@dataclass(frozen=True)
class _LensFit:
    rms_error_px: float
    matrix: FloatArray
    distortion: FloatArray
    sigmas_px: FloatArray  # of the focal lengths and the centre
    view_errors_px: FloatArray
    normals: FloatArray


class LensViewCollector:
    """Collects views one at a time, keeping only their corners."""

    def __init__(self, board: Chessboard) -> None:
        self.board = board
        self.corners: list[FloatArray] = []
        self.failed_names: list[str] = []
        self.last_image: Image | None = None

    def add_view(self, name: str, image: Image) -> bool:
        if self.last_image is not None and self.last_image.shape != image.shape:
            raise SprayerError(f"{name} is not the same size as the previous images; use one camera and one size")
        self.last_image = image
        corners = find_corners(image, self.board)
        if corners is None:
            self.failed_names.append(name)
        else:
            self.corners.append(corners)
        return corners is not None


def calibrate_lens(config: Config, camera_index: int, views: LensViewCollector) -> CalibrationResult:
    camera_config, corners = get_camera_config(config, camera_index), views.corners
    if views.last_image is None:
        raise SprayerError("no images of the board were given")
    size_px = get_image_size(views.last_image)
    plot = _draw_corners(views.last_image, corners)
    if len(corners) < MIN_VIEWS:
        raise PoorFitError(
            f"a {views.board} board was found in {len(corners)} of {len(corners) + len(views.failed_names)} images, "
            f"and {MIN_VIEWS} are needed. Count its inner corners, keep it whole in view, and hold it still",
            plot,
        )
    notes = [f"No board was found in {', '.join(views.failed_names)}."] if views.failed_names else []
    fit = _select_lens_model(corners, views.board, size_px)
    inliers = fit.view_errors_px <= max(
        OUTLIER_MEDIAN_RATIO * np.median(fit.view_errors_px), MAX_REPROJECTION_FRACTION * size_px[0] / 4
    )
    if MIN_VIEWS <= inliers.sum() < len(corners):
        notes.append(f"{len(corners) - inliers.sum()} blurred or bent views were excluded.")
        corners = [view_corners for view_corners, is_inlier in zip(corners, inliers, strict=True) if is_inlier]
        fit = _select_lens_model(corners, views.board, size_px)
    if reason := _find_rejection_reason(fit, corners, size_px):
        raise PoorFitError(reason, plot)

    lens_values = {
        "size_px": list(size_px),
        "focal_px": fit.matrix.diagonal()[:2].round(2).tolist(),
        "centre_px": fit.matrix[:2, 2].round(2).tolist(),
        "distortion": fit.distortion.round(5).tolist(),
    }
    camera = build_camera(camera_config.model_copy(update={"lens": LensConfig.model_validate(lens_values)}), size_px)
    left_ray, right_ray = camera.compute_rays(np.array([0.0, 1.0]), np.full(2, camera.lens.centre_y))
    hfov_deg = math.degrees(math.acos(left_ray @ right_ray / np.linalg.norm(left_ray) / np.linalg.norm(right_ray)))
    edge_sigma_px = fit.sigmas_px[1] / fit.matrix[1, 1] * size_px[0] / 2
    return CalibrationResult(
        f"{len(corners)} views fit to {fit.rms_error_px:.2f} pixels: the field of view is {hfov_deg:.1f}° wide",
        2000 * math.hypot(fit.rms_error_px, edge_sigma_px) * camera.m_per_px,
        {("camera", camera_index, "lens"): lens_values, ("camera", camera_index, "hfov_deg"): round(hfov_deg, 2)},
        plot,
        [*notes, "Run `sprayerd calibrate camera` next: the height and angles depend on the lens."],
    )


def has_one_camera_model(config: Config) -> bool:
    return len({(camera.kind, camera.size_px) for camera in config.camera}) == 1


def has_one_lens_model(config: Config) -> bool:
    focal_lengths = [build_camera(camera).lens.focal_x for camera in config.camera]
    return has_one_camera_model(config) and max(focal_lengths) <= MAX_SHARED_FOCAL_RATIO * min(focal_lengths)


def share_lens(config: Config, camera_index: int, result: CalibrationResult) -> CalibrationResult:
    """Give the lens in `result` to every camera. Its optical centre is one unit's, so the others' is the image's."""
    lens, hfov_deg = (result.changes["camera", camera_index, key] for key in ("lens", "hfov_deg"))
    centred_lens = lens | {"centre_px": [(side_px - 1) / 2 for side_px in lens["size_px"]]}
    changes = {
        ("camera", index, key): value
        for index in range(len(config.camera))
        for key, value in (("lens", centred_lens), ("hfov_deg", hfov_deg))
    }
    note = f"All {len(config.camera)} cameras have this lens. Run `sprayerd calibrate cameras` next."
    return replace(result, changes={**changes, **result.changes}, notes=[*result.notes[:-1], note])


def _select_lens_model(corners: Sequence[FloatArray], board: Chessboard, size_px: tuple[int, int]) -> _LensFit:
    flags = sum(_OPTIONAL_TERM_FLAGS)
    best_fit = _fit_lens(corners, board, size_px, flags)
    for term_flag in _OPTIONAL_TERM_FLAGS:
        candidate = _fit_lens(corners, board, size_px, flags - term_flag)
        is_fallback = _is_non_monotonic(best_fit, size_px) and candidate.rms_error_px <= best_fit.rms_error_px
        if (
            candidate.rms_error_px < MAX_TERM_ERROR_RATIO * best_fit.rms_error_px or is_fallback
        ) and not _is_non_monotonic(candidate, size_px):
            best_fit, flags = candidate, flags - term_flag
    return best_fit


def _fit_lens(corners: Sequence[FloatArray], board: Chessboard, size_px: tuple[int, int], flags: int) -> _LensFit:
    image_points = [view_corners.astype(np.float32) for view_corners in corners]
    try:
        rms_error_px, matrix, distortion, rotations, _, sigmas, _, view_errors = cv2.calibrateCameraExtended(
            [board.object_points_m] * len(image_points), image_points, size_px, np.eye(3), np.zeros(5), flags=flags
        )
    except cv2.error as error:
        raise SprayerError("the lens fit failed for these views; tilt the board a different way in each") from error
    normals = np.array([cv2.Rodrigues(rotation)[0][:, 2] for rotation in rotations], float)
    return _LensFit(
        rms_error_px,
        np.asarray(matrix, float),
        _flatten_array(distortion),
        _flatten_array(sigmas)[:4],
        _flatten_array(view_errors),
        normals,
    )


def _flatten_array(values: MatLike) -> FloatArray:
    return np.asarray(values, float).ravel()


def _is_non_monotonic(fit: _LensFit, size_px: tuple[int, int]) -> bool:
    """Return whether the radial distortion stops increasing before the farthest corner of the frame."""
    k1, k2, _, _, k3 = fit.distortion
    radius = np.linspace(0, 4, 400)
    distorted_radius = radius * (1 + k1 * radius**2 + k2 * radius**4 + k3 * radius**6)
    max_radius_px = np.hypot(*np.maximum(fit.matrix[:2, 2], size_px - fit.matrix[:2, 2]))
    is_increasing = np.logical_and.accumulate(np.diff(distorted_radius) > 0)
    return bool(distorted_radius[1:][is_increasing].max(initial=0) < max_radius_px / fit.matrix[0, 0])


def _find_rejection_reason(fit: _LensFit, corners: Sequence[FloatArray], size_px: tuple[int, int]) -> str | None:
    spread_deg = math.degrees(math.acos(min(1.0, np.abs(fit.normals @ fit.normals.T).min())))
    coverage = cv2.contourArea(cv2.convexHull(np.vstack(corners).astype(np.float32))) / math.prod(size_px)
    focal_sigma, centre_sigma = fit.sigmas_px[:2].max() / fit.matrix[1, 1], fit.sigmas_px[2:].max() / fit.matrix[1, 1]
    if not fit.rms_error_px <= MAX_REPROJECTION_FRACTION * size_px[0]:
        return (
            f"reprojection error is {fit.rms_error_px:.1f} pixels; glue the board to something flat, and hold it still"
        )
    if spread_deg < MIN_TILT_SPREAD_DEG:
        return f"the board's tilt differs by only {spread_deg:.0f}° between views; tilt it about 30° each way"
    if coverage < MIN_COVERAGE_FRACTION or _is_non_monotonic(fit, size_px):
        return f"the views cover {100 * coverage:.0f}% of the image; add some with the board in its corners"
    if not (focal_sigma <= MAX_FOCAL_RELATIVE_SIGMA and math.degrees(centre_sigma) <= MAX_CENTRE_SIGMA_DEG):
        return "the lens parameters are too uncertain; add views with the board closer, and tilted further"
    return None


def _draw_corners(image: Image, corners: Sequence[FloatArray]) -> Image:
    scale = drawing.OVERLAY_WIDTH_PX / image.shape[1]
    plot = np.asarray(cv2.resize(image, None, fx=scale, fy=scale), np.uint8)
    for view_corners in corners:
        drawing.draw_points(plot, (view_corners + 0.5) * scale - 0.5, drawing.ORANGE)
    return plot
