"""Derives labelled points from the rows in one image, as training examples."""

from typing import Literal, NamedTuple

import cv2
import numpy as np

from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.detectors.detector import Detector, Image, View
from sprayerd.detectors.rows.classifier import CROP_SCORE

MIN_WEED_CLEARANCE_M = 0.06  # a plant nearer to the crop may be one of its leaves
MIN_GROUND_CLEARANCE_M = 0.04
MIN_TAP_SEPARATION_M = 0.12


class RowTap(NamedTuple):
    x_px: int
    y_px: int
    label: Literal["crop", "weed", "ground"]


def propose_taps(detector: Detector, image: Image, m_per_px: float, max_count_per_label: int = 3) -> list[RowTap]:
    """Return no taps if `image` shows no rows. `detector` is "rows"; the rows must run from top to bottom.

    A weed in a row may be labelled as crop, and a crop plant between the rows as a weed.
    """
    result = detector.detect(image, View(m_per_px))
    if result.has_no_rows or result.protect is None or result.valid_mask is None:
        return []
    scale_x, scale_y = np.divide(image.shape[1::-1], result.target.shape[::-1])
    pixel_m = scale_x * m_per_px

    def compute_depths_m(mask: np.ndarray) -> np.ndarray:
        """Return each pixel's distance from the outside of `mask`."""
        return np.asarray(cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1] * pixel_m)

    crop_clearances_m = compute_depths_m(result.protect < THRESHOLD_SCORE)
    weed_mask = result.target >= THRESHOLD_SCORE
    ground_depths_m = compute_depths_m(result.valid_mask & ~weed_mask & (crop_clearances_m > MIN_WEED_CLEARANCE_M))
    depths_by_label: dict[Literal["crop", "weed", "ground"], tuple[np.ndarray, float]] = {
        "crop": (compute_depths_m(result.protect == CROP_SCORE), 0.0),
        "weed": (compute_depths_m(weed_mask) * (crop_clearances_m > MIN_WEED_CLEARANCE_M), 0.0),
        "ground": (ground_depths_m, MIN_GROUND_CLEARANCE_M),
    }
    taps = []
    for label, (depths_m, min_depth_m) in depths_by_label.items():
        for _ in range(max_count_per_label):
            _, depth_m, _, (x, y) = cv2.minMaxLoc(depths_m)
            if depth_m <= min_depth_m:
                break
            taps.append(RowTap(int((x + 0.5) * scale_x), int((y + 0.5) * scale_y), label))
            cv2.circle(depths_m, (x, y), round((depth_m + MIN_TAP_SEPARATION_M) / pixel_m), (0,), cv2.FILLED)
    return taps
