"""Checks each camera's fit to the row of sheets, and combines them in one result."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.commissioning import drawing
from sprayerd.commissioning.calibration.camera import (
    MAX_ANGLE_SIGMA_DEG,
    build_mount_changes,
    compute_ground_error_mm,
    draw_ground_grid,
)
from sprayerd.commissioning.calibration.image_capture import get_image_size
from sprayerd.commissioning.calibration.lens import MAX_REPROJECTION_FRACTION
from sprayerd.commissioning.calibration.result import CalibrationResult, PoorFitError
from sprayerd.commissioning.calibration.sheet_row.adjustment import RowFit, fit_camera_to_row
from sprayerd.commissioning.calibration.sheet_row.capture import MIN_REST_S, SheetViewCollector
from sprayerd.commissioning.calibration.sheet_row.sheets import CENTRE_FROM_EDGE_MM
from sprayerd.config.editing import Key
from sprayerd.config.rig import build_camera
from sprayerd.config.root import Config
from sprayerd.errors import SprayerError

MIN_VIEW_COUNT = 4
MIN_TRAVEL_FRACTION = 0.2  # of the view's depth
MAX_SHEET_ERROR_M = 0.01
MAX_TAPE_AHEAD_M = 15.0
MAX_RADIAL_CORRECTION = 0.05
WARNING_SHIFT_M = 0.3
TILE_SIZE_PX, TILE_COLUMN_COUNT = (480, 360), 4


def calibrate_cameras_from_row(
    config: Config, collectors: Sequence[SheetViewCollector], tape_ahead_m: float, print_scale: float = 1.0
) -> CalibrationResult:
    """A camera whose fit is rejected keeps its values, and is named in the notes."""
    check_tape_distance(tape_ahead_m)
    changes: dict[Key, Any] = {}
    errors_mm, failures, notes, tiles = [], [], [], []
    for index, collector in enumerate(collectors):
        image = collector.image
        try:
            fit = _fit_camera(config, index, collector, tape_ahead_m + CENTRE_FROM_EDGE_MM / 1000, print_scale)
        except SprayerError as error:
            failures.append(f"Camera {index + 1} is not calibrated: {error}")
        else:
            changes |= build_mount_changes(index, fit.camera, fit.sigmas)
            errors_mm.append(compute_ground_error_mm(fit.camera, fit.error_modes))
            image = None if image is None else draw_ground_grid(image, fit.camera)
            if abs(fit.camera.right_m - config.camera[index].right_m) > WARNING_SHIFT_M:
                notes.append(
                    f"Camera {index + 1} is at right_m = {fit.camera.right_m:.2f}, far from its earlier value. "
                    "If the cameras were listed in another order, the file now allows for it."
                )
            if abs(fit.radial_correction) > MAX_RADIAL_CORRECTION:
                notes.append(f"The lens of camera {index + 1} bends lines; run `calibrate lens`, then this step again.")
        tiles.append(_draw_tile(image, index))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % min(len(tiles), TILE_COLUMN_COUNT))
    mosaic = np.vstack([np.hstack(tiles[i : i + TILE_COLUMN_COUNT]) for i in range(0, len(tiles), TILE_COLUMN_COUNT)])
    if not errors_mm:
        raise PoorFitError(". ".join(failures), mosaic)
    heights_m = [value for (_, _, key), value in changes.items() if key == "height_m"]
    return CalibrationResult(
        f"{len(errors_mm)} of {len(collectors)} cameras are fitted, {min(heights_m):.3f} to {max(heights_m):.3f} m up",
        max(errors_mm),
        changes,
        mosaic,
        [*(f"{failure}." for failure in failures), *notes],
    )


def check_tape_distance(tape_ahead_m: float) -> None:
    if not 0 <= tape_ahead_m <= MAX_TAPE_AHEAD_M:
        raise SprayerError(f"the tape must be 0 to {MAX_TAPE_AHEAD_M:g} m ahead of the nozzles, got {tape_ahead_m:g}")


def describe_missing_static_view(collector: SheetViewCollector) -> str | None:
    """Return why the camera has no view at rest, or None if it has one."""
    if collector.has_rested:
        return None
    if collector.error_message or collector.image is None:
        return collector.error_message or "it gave no image"
    return (
        f"it did not see two whole sheets at rest for {MIN_REST_S:g} s. Keep them in its view and out of glare, "
        "and stand still first"
    )


def _fit_camera(
    config: Config, camera_index: int, collector: SheetViewCollector, row_ahead_m: float, print_scale: float
) -> RowFit:
    if (reason := describe_missing_static_view(collector)) or collector.image is None:
        raise SprayerError(reason)
    if len(collector.views) < MIN_VIEW_COUNT:
        raise SprayerError(
            collector.error_message
            or f"it has {len(collector.views)} views of the sheets, and needs {MIN_VIEW_COUNT}. Lay them near the far "
            "edge of its view, and drive forward over them at a slow walk"
        )
    camera = build_camera(config.camera[camera_index], get_image_size(collector.image))
    fit = fit_camera_to_row(camera, collector.views, row_ahead_m, print_scale)
    near_m, far_m = fit.camera.depth_range_m
    if not fit.rms_error_px <= MAX_REPROJECTION_FRACTION * camera.size_px[0]:
        raise SprayerError(
            f"the sheets' reprojection error is {fit.rms_error_px:.1f} pixels. Tape them flat, drive slower, and check "
            "the print's scale and the lens"
        )
    if fit.sheet_error_m > MAX_SHEET_ERROR_M:
        raise SprayerError(
            f"its sheets are {2000 * fit.sheet_error_m:.0f} mm from their nominal spacing. Measure their positions and "
            "the printed ruler again"
        )
    if fit.travel_m < MIN_TRAVEL_FRACTION * (far_m - near_m):
        raise SprayerError(
            f"the machine drove {fit.travel_m:.2f} m forward with the sheets in view. Check that their marked edge is "
            "forward, and drive until they leave the view"
        )
    if not (sigma_deg := math.hypot(fit.sigmas["pitch_deg"], fit.sigmas["roll_deg"])) <= MAX_ANGLE_SIGMA_DEG:
        raise SprayerError(f"the tilt uncertainty is {2 * sigma_deg:.1f}°. Drive slower, so that it gets more views")
    return fit


def _draw_tile(image: Image | None, camera_index: int) -> Image:
    tile = np.zeros((*TILE_SIZE_PX[::-1], 3), np.uint8)
    if image is not None:
        tile[:] = cv2.resize(image, TILE_SIZE_PX, interpolation=cv2.INTER_AREA)
    drawing.draw_text(tile, f"Camera {camera_index + 1}", 10, 30, drawing.ORANGE, 0.8)
    return tile
