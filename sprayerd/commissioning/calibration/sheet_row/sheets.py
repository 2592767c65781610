"""The sheets of the row. Each has two ArUco markers, whose identifiers encode its position across the boom."""

from functools import cache

import cv2
import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.commissioning import calibration_sheets
from sprayerd.commissioning.calibration.least_squares import FloatArray
from sprayerd.commissioning.calibration_sheets import PX_PER_MM
from sprayerd.config.rig import build_rig
from sprayerd.config.root import Config
from sprayerd.errors import SprayerError

MARKER_MM, MARKER_PITCH_MM = 112, 136
CENTRE_FROM_EDGE_MM = 105  # from the paper's edge that lies against the tape
GRID_M, CENTRE_INDEX = 0.1, 250  # a sheet's index counts grid steps across the boom
SHEET_OFFSET_FRACTION = 0.22  # of a camera's view, to each side of its centre
MIN_SEPARATION_STEPS = 3
FAR_EDGE_CLEARANCE_FRACTION = 0.2  # of the view's depth
# Corner offsets from a sheet's centre, in OpenCV's order: ahead + 1j * right. The left marker comes first.
MARKER_CENTRES_M = np.repeat([-0.5j, 0.5j], 4) * MARKER_PITCH_MM / 1000
CORNER_OFFSETS_M = np.tile([1 - 1j, 1 + 1j, -1 + 1j, -1 - 1j], 2) * MARKER_MM / 2000

SheetView = dict[int, FloatArray]  # by sheet index, its eight corners in pixels


def get_sheet_right_m(sheet_index: int) -> float:
    return (sheet_index - CENTRE_INDEX) * GRID_M


def plan_sheet_indices(config: Config) -> list[int]:
    """Return two sheets for each camera, from the left. Cameras that overlap share them."""
    indices = set()
    for camera in build_rig(config).cameras:
        sides_m = camera.outline.imag
        for fraction in (0.5 - SHEET_OFFSET_FRACTION, 0.5 + SHEET_OFFSET_FRACTION):
            indices.add(CENTRE_INDEX + round((sides_m.min() + fraction * np.ptp(sides_m)) / GRID_M))
    if not 0 <= min(indices) <= max(indices) < 2 * CENTRE_INDEX:
        raise SprayerError(f"the sheets serve cameras up to {CENTRE_INDEX * GRID_M:g} m from the boom's centre")
    separated: list[int] = []
    for index in sorted(indices):
        if not separated or index - separated[-1] >= MIN_SEPARATION_STEPS:
            separated.append(index)
    return separated


def propose_tape_ahead_m(config: Config) -> float:
    """Return the tape's distance from the nozzles that puts the sheets near the far edge of every view."""
    near_m, far_m = np.array([camera.depth_range_m for camera in build_rig(config).cameras]).T
    centre_m = far_m.min() - FAR_EDGE_CLEARANCE_FRACTION * (far_m - near_m).min()
    return round(float(centre_m) - CENTRE_FROM_EDGE_MM / 1000, 1)


@cache
def _get_dictionary() -> cv2.aruco.Dictionary:
    return cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_5X5_1000)


def render_sheet(paper: str, sheet_index: int) -> Image:
    right_m = get_sheet_right_m(sheet_index)
    side_text = f"{abs(right_m):.1f} m {'left' if right_m < 0 else 'right'} of" if right_m else "on"
    page = calibration_sheets.render_blank_page(
        paper, f"This edge forward. Middle {side_text} the boom's centre. Ruler's edge against the tape."
    )
    side_px = MARKER_MM * PX_PER_MM
    top_px = page.shape[0] - CENTRE_FROM_EDGE_MM * PX_PER_MM - side_px // 2
    for side in (0, 1):
        left_px = (page.shape[1] - side_px + (2 * side - 1) * MARKER_PITCH_MM * PX_PER_MM) // 2
        marker = cv2.aruco.generateImageMarker(_get_dictionary(), 2 * sheet_index + side, side_px)
        page[top_px : top_px + side_px, left_px : left_px + side_px] = marker[..., None]
    return page


def find_sheets(image: Image, *, is_mirrored: bool = False) -> SheetView:
    """Return the sheets of which both markers are in view."""
    parameters = cv2.aruco.DetectorParameters()
    parameters.cornerRefinementMethod = cv2.aruco.CORNER_REFINE_SUBPIX
    parameters.relativeCornerRefinmentWinSize = 0.7
    # The default merges a marker with the paper's outline, which is near it.
    parameters.minMarkerDistanceRate = 0.03
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    corners, marker_ids, _ = cv2.aruco.ArucoDetector(_get_dictionary(), parameters).detectMarkers(
        cv2.flip(grey, 1) if is_mirrored else grey
    )
    markers = dict(zip(map(int, np.ravel(marker_ids) if corners else []), corners, strict=True))
    view: SheetView = {}
    for marker_id in markers:
        if marker_id % 2 == 0 and marker_id + 1 in markers:
            points = np.array([markers[marker_id], markers[marker_id + 1]], float).reshape(8, 2)
            view[marker_id // 2] = points * [-1, 1] + [image.shape[1] - 1, 0] if is_mirrored else points
    return view
