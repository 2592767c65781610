"""The camera step: position and orientation, from chessboards on the ground or from tape measurements."""

import cmath
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.commissioning import drawing
from sprayerd.commissioning.calibration.chessboard import Chessboard, find_corners
from sprayerd.commissioning.calibration.image_capture import get_camera_config, get_image_size
from sprayerd.commissioning.calibration.least_squares import FloatArray
from sprayerd.commissioning.calibration.lens import MAX_REPROJECTION_FRACTION
from sprayerd.commissioning.calibration.pose import PoseFit, fit_pose
from sprayerd.commissioning.calibration.result import CalibrationResult, PoorFitError
from sprayerd.config.editing import Changes
from sprayerd.config.rig import build_camera
from sprayerd.config.root import Config
from sprayerd.core.mapping.camera import Camera, Lens
from sprayerd.errors import SprayerError

MAX_BOARD_IMAGES = 12
# Above the maximum sigma the fit is rejected; above the warning sigma, more images are recommended.
MAX_ANGLE_SIGMA_DEG, WARNING_ANGLE_SIGMA_DEG = 0.35, 0.1
# A board whose lines all stay within this many pixels of a pixel row or column is sampled at one phase along each line.
# The tilt is then valid only if the optics blur each edge, so that the corners fit to this error.
MAX_ALIGNED_DRIFT_PX, MAX_ALIGNED_ERROR_PX, MIN_EDGE_WIDTH_PX = 1.5, 0.06, 0.5
SIGNIFICANCE_SIGMAS = 4.0  # significance at which a fitted lens term overrides the configured lens
MAX_ERROR_RATIO = 0.7
MAX_LOG_FOCAL_ERROR, MAX_DISTORTION_K1 = 0.05, 0.6
# Manual accuracy of positioning a board on a mark, and of a tape measurement to the lens.
BOARD_POSITION_SIGMA_M, BOARD_YAW_SIGMA_RAD, TAPE_SIGMA_M = 0.002, math.radians(0.5), 0.003
MAX_POSITION_RESIDUAL_M = 0.015
MAX_YAW_CHANGE_DEG = 45.0
WARNING_HEIGHT_CHANGE_FRACTION = 0.25
_DECIMAL_PLACES = {"height_m": 4, "pitch_deg": 2, "roll_deg": 2, "yaw_deg": 2, "ahead_m": 4, "right_m": 4}


class BoardImage(NamedTuple):
    name: str
    image: Image
    board_centre: complex | None = None  # metres ahead of the nozzle line + 1j * metres right


def calibrate_camera_from_boards(
    config: Config, camera_index: int, board_images: Sequence[BoardImage], board: Chessboard, thickness_m: float
) -> CalibrationResult:
    camera_config = get_camera_config(config, camera_index)
    if len(board_images) > MAX_BOARD_IMAGES or len({board_image.image.shape for board_image in board_images}) != 1:
        raise SprayerError(f"expected 1 to {MAX_BOARD_IMAGES} images of equal size, got {len(board_images)}")
    nominal_camera = build_camera(camera_config, get_image_size(board_images[0].image))
    views = [_require_corners(board_image, board) for board_image in board_images]
    pose, notes = fit_pose(nominal_camera, views, board), list[str]()
    try:
        if camera_config.lens is None:
            pose, notes = _fit_lens_terms(pose, views, board)
        _check_pose_fit(pose)
        _check_pixel_alignment(pose, board_images, views, board)
        camera, sigmas = _fit_position_and_yaw(pose, board_images)
    except SprayerError as error:
        raise PoorFitError(str(error), _draw_overlay(board_images[0].image, nominal_camera, views)) from error
    camera = replace(camera, height_m=camera.height_m + thickness_m)
    height_sigma_m, pitch_sigma_deg, roll_sigma_deg = pose.sigmas[:3]
    if max(pitch_sigma_deg, roll_sigma_deg) > WARNING_ANGLE_SIGMA_DEG:
        notes.append("A larger board, or more images with it in other positions, would reduce the angle error.")
    if abs(camera.height_m / camera_config.height_m - 1) > WARNING_HEIGHT_CHANGE_FRACTION:
        notes.append(f"height_m was {camera_config.height_m:g}. If that was right, measure the board's squares again.")
    if not sigmas:
        notes.append("The camera's yaw and position on the boom are unchanged; --at measures them.")
    sigmas |= {"height_m": height_sigma_m, "pitch_deg": pitch_sigma_deg, "roll_deg": roll_sigma_deg}
    return CalibrationResult(
        f"The lens is {camera.height_m:.3f} m up (±{2000 * height_sigma_m:.1f} mm), "
        f"pitched {_format_degrees(camera.pitch_deg)} (±{2 * pitch_sigma_deg:.2f}°) "
        f"and rolled {_format_degrees(camera.roll_deg)} (±{2 * roll_sigma_deg:.2f}°)",
        compute_ground_error_mm(camera, [{key: sigma} for key, sigma in sigmas.items()]),
        build_mount_changes(camera_index, camera, sigmas),
        _draw_overlay(board_images[0].image, camera, views),
        notes,
    )


def calibrate_camera_from_tape(
    config: Config, camera_index: int, lengths_m: dict[str, float], image: Image | None
) -> CalibrationResult:
    """`lengths_m` has any of height_m, ahead_m, right_m, and aim_m: from the nadir to the image centre."""
    camera = build_camera(get_camera_config(config, camera_index), None if image is None else get_image_size(image))
    position_m = {key: length_m for key, length_m in lengths_m.items() if key != "aim_m"}
    camera, sigmas = _replace_fields(camera, position_m), dict.fromkeys(position_m, TAPE_SIGMA_M)
    if not (camera.height_m > 0 and all(abs(length_m) < 100 for length_m in lengths_m.values())):
        raise SprayerError(f"lengths must be under 100 m, with a height above 0, got {lengths_m}")
    if "aim_m" in lengths_m:
        camera = replace(camera, pitch_deg=math.degrees(math.atan2(lengths_m["aim_m"], camera.height_m)))
        sigmas["pitch_deg"] = math.degrees(TAPE_SIGMA_M / camera.height_m)
    background = np.full((*camera.size_px[::-1], 3), 90, np.uint8) if image is None else image
    return CalibrationResult(
        f"The lens is {camera.height_m:.3f} m up and {camera.ahead_m:.3f} m ahead, "
        f"pitched {_format_degrees(camera.pitch_deg)}",
        compute_ground_error_mm(camera, [{key: sigma} for key, sigma in sigmas.items()]),
        build_mount_changes(camera_index, camera, sigmas),
        draw_ground_grid(background, camera),
        [f"The error assumes a tape read to {1000 * TAPE_SIGMA_M:.0f} mm, and that the other angles are right."],
    )


def draw_ground_grid(image: Image, camera: Camera) -> Image:
    return _draw_overlay(image, camera, [])


def _require_corners(board_image: BoardImage, board: Chessboard) -> FloatArray:
    corners = find_corners(board_image.image, board)
    if corners is None:
        raise PoorFitError(
            f"no board with {board} inner corners is in {board_image.name}. Count the corners where four squares meet, "
            "keep the whole board in view and out of glare, or use a larger one",
            board_image.image,
        )
    return corners


def _fit_lens_terms(pinhole_fit: PoseFit, views: Sequence[FloatArray], board: Chessboard) -> tuple[PoseFit, list[str]]:
    """Fit distortion and focal length, because an error in either is otherwise absorbed as tilt."""
    distorted, free_focal = (fit_pose(pinhole_fit.camera, views, board, lens_term_count) for lens_term_count in (1, 2))
    has_lower_error = free_focal.rms_error_px < min(
        MAX_ERROR_RATIO * distorted.rms_error_px, MAX_REPROJECTION_FRACTION * free_focal.camera.size_px[0]
    )
    if has_lower_error and abs(free_focal.fit.values[4]) > max(
        MAX_LOG_FOCAL_ERROR, SIGNIFICANCE_SIGMAS * free_focal.sigmas[4]
    ):
        hfov_deg = 2 * math.degrees(math.atan(0.5 / free_focal.camera.lens.focal_x))
        raise SprayerError(
            f"the board does not fit hfov_deg: it suggests about {hfov_deg:.0f}°, unless it is bent. "
            "Run `sprayerd calibrate lens` first"
        )
    if not SIGNIFICANCE_SIGMAS * distorted.sigmas[3] < abs(distorted.fit.values[3]) < MAX_DISTORTION_K1:
        return pinhole_fit, ["The error assumes a correct hfov_deg and a centred lens; `calibrate lens` checks both."]
    undistorted = replace(distorted.camera, lens=Lens(distorted.camera.lens.focal_x, distorted.camera.lens.focal_y))
    edge_shift_mm = 1000 * np.median(np.abs(undistorted.outline - distorted.camera.outline))
    return distorted, [
        f"The lens bends lines, by {edge_shift_mm:.0f} mm at the image edge; `calibrate lens` corrects that."
    ]


def _check_pose_fit(pose: PoseFit) -> None:
    if not pose.rms_error_px <= MAX_REPROJECTION_FRACTION * pose.camera.size_px[0]:
        raise SprayerError(
            f"the board's reprojection error is {pose.rms_error_px:.1f} pixels; "
            "lay it flat on level ground, and run `sprayerd calibrate lens` if that does not help"
        )
    if not (sigma_deg := pose.sigmas[1:3].max()) <= MAX_ANGLE_SIGMA_DEG:
        raise SprayerError(
            f"the board is too small in the image, or too square-on, to give the pitch: ±{2 * sigma_deg:.1f}°. "
            "Use a larger board, or several images with it in different positions"
        )


def _check_pixel_alignment(
    pose: PoseFit, board_images: Sequence[BoardImage], views: Sequence[FloatArray], board: Chessboard
) -> None:
    """Square-on, a degree of tilt moves a corner by a fraction of a pixel, which aliasing hides from the residuals."""
    grids = np.reshape(views, (len(views), board.row_count, board.column_count, 2))
    lines_px = np.concatenate([grids[:, -1] - grids[:, 0], grids[:, :, -1] - grids[:, :, 0]], axis=1)
    if len(views) > 1 or np.abs(lines_px).min(axis=2).max() > MAX_ALIGNED_DRIFT_PX:
        return
    left, top, width_px, height_px = cv2.boundingRect(views[0].astype(np.float32))
    grey = board_images[0].image[top : top + height_px, left : left + width_px, 1]
    black, white = np.percentile(grey, [10, 90])
    edge_pixel_count = np.count_nonzero(abs(grey - (black + white) / 2) < 0.4 * (white - black))
    edge_width_px = edge_pixel_count / np.linalg.norm(lines_px, axis=2).sum()
    if pose.rms_error_px > MAX_ALIGNED_ERROR_PX or edge_width_px < MIN_EDGE_WIDTH_PX:
        raise SprayerError(
            "the board is seen square-on and in line with the pixels, so it cannot give the pitch. "
            "Add an image with it in another position or, without --at, turn it by about 10° on the ground"
        )


def _fit_position_and_yaw(pose: PoseFit, board_images: Sequence[BoardImage]) -> tuple[Camera, dict[str, float]]:
    """Align the fitted board centres with the measured ones. Return the camera and the sigmas of the fields set."""
    marked_indices = [index for index, board_image in enumerate(board_images) if board_image.board_centre is not None]
    camera = pose.camera
    if not marked_indices:
        return camera, {}
    measured_centres, fitted_centres = (
        np.array([board_images[index].board_centre for index in marked_indices]),
        pose.centres[marked_indices] - camera.nadir,
    )
    # Estimate yaw from the board positions and from each board's orientation, weighted by inverse variance.
    position_rotation = (
        complex(np.vdot(fitted_centres - fitted_centres.mean(), measured_centres - measured_centres.mean()))
        / BOARD_POSITION_SIGMA_M**2
    )
    edge_rotations = np.exp(1j * (math.pi / 2 - pose.yaws_rad[marked_indices])) / BOARD_YAW_SIGMA_RAD**2
    edge_rotations *= np.where((edge_rotations * (position_rotation or 1).conjugate()).real < 0, -1, 1)  # 180° symmetry
    weighted_rotation = position_rotation + complex(edge_rotations.sum())
    rotation = weighted_rotation / abs(weighted_rotation)
    if abs(yaw_change_deg := math.degrees(cmath.phase(rotation))) > MAX_YAW_CHANGE_DEG:
        raise SprayerError(
            f"the board is rotated {abs(yaw_change_deg):.0f}° from the configured yaw. Lay its long side along the "
            "boom, check the signs after --at, and set rotation_deg or mirrored if the image is not upright"
        )
    nadir = complex((measured_centres - fitted_centres * rotation).mean())
    if (
        not (residual_m := np.abs(nadir + fitted_centres * rotation - measured_centres).max())
        <= MAX_POSITION_RESIDUAL_M
    ):
        raise SprayerError(
            f"board positions differ from --at by {1000 * residual_m:.0f} mm; measure the marks and the squares again"
        )
    yaw_deg = math.remainder(camera.yaw_deg + yaw_change_deg, 360)
    sigma_m = max(BOARD_POSITION_SIGMA_M, residual_m) / math.sqrt(len(marked_indices))
    sigmas = {"ahead_m": sigma_m, "right_m": sigma_m, "yaw_deg": math.degrees(abs(weighted_rotation) ** -0.5)}
    return replace(camera, ahead_m=nadir.real, right_m=nadir.imag, yaw_deg=yaw_deg), sigmas


def _format_degrees(angle_deg: float) -> str:
    return f"{round(angle_deg, 1) + 0.0:.1f}°"  # never -0.0


def _replace_fields(camera: Camera, values: dict[str, float]) -> Camera:
    return replace(camera, **values)  # type: ignore[arg-type]


def compute_ground_error_mm(camera: Camera, error_modes: Sequence[dict[str, float]]) -> float:
    """Return twice the RMS ground error over the central 80% of the image. Each mode is one independent sigma."""
    x, y = np.mgrid[0.1:0.9:5j, 0.1:0.9:5j].reshape(2, -1)
    perturbed_cameras = [
        _replace_fields(camera, {key: getattr(camera, key) + sigma for key, sigma in mode.items()})
        for mode in error_modes
    ]
    shifts_m = np.abs([perturbed.to_ground(x, y) - camera.to_ground(x, y) for perturbed in perturbed_cameras])
    return 2000 * math.sqrt((shifts_m**2).sum(axis=0).mean())


def build_mount_changes(camera_index: int, camera: Camera, measured_keys: dict[str, float]) -> Changes:
    return {
        ("camera", camera_index, key): round(float(getattr(camera, key)), digits) + 0.0
        for key, digits in _DECIMAL_PLACES.items()
        if key in measured_keys
    }


def _draw_overlay(image: Image, camera: Camera, views: Sequence[FloatArray]) -> Image:
    overlay = drawing.GroundOverlay(image, camera)
    overlay.draw_grid()
    for corners in views:
        drawing.draw_points(overlay.image, (corners + 0.5) * overlay.scale - 0.5, drawing.ORANGE)
    return overlay.image
