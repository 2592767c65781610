"""Stem localisation in a seedling's box by thresholding, morphology and contour selection (Liu et al.)."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.annotations import Box
from sprayerd.detectors.detector import Image
from sprayerd.detectors.plant_detections import Stem, resize_to
from sprayerd.detectors.stems.quadtree import Binariser, GreyImage, Mask, binarise_by_blocks, binarise_by_otsu

HEIGHT_PX = 200  # seedlings are resized to this height, so the sizes below are relative to it
MAX_WIDTH_PX = 4 * HEIGHT_PX
MIN_VERTICAL_RUN_PX = 19  # excludes arching leaves
MIN_STEM_WIDTH_PX = 3  # excludes grass blades
MAX_STEM_WIDTH_PX = 19  # excludes weed clusters
MAX_GAP_PX = 9
MIN_CONTOUR_HEIGHT_PX = 40
SLOPES = np.linspace(-0.2, 0.2, 17)  # horizontal offset per unit of height
RELATIVE_HEIGHTS = 1 - (np.arange(HEIGHT_PX, dtype=np.float32)[:, None] + 0.5) / HEIGHT_PX
ROW_WEIGHTS = np.exp(-((RELATIVE_HEIGHTS / 0.55) ** 4))  # downweights the top, which is mostly leaves
STRIP_WEIGHT = 0.7  # additional weight of a pixel in a narrow vertical strip
OFF_CENTRE_PENALTY = 0.3  # fractional score reduction at the sides of the box


class StemLine(NamedTuple):
    base_x_px: float
    slope: float
    top_px: float


def find_stem(image: Image, box: Box, use_paper_rule: bool, binarise: Binariser = binarise_by_blocks) -> Stem | None:
    """Use brightness and the narrowest contour if `use_paper_rule`, else greenness and the best-scoring line."""
    size_px = np.array(image.shape[1::-1])
    (left, top), (right, bottom) = np.floor(size_px * box[:2]).astype(int), np.ceil(size_px * box[2:]).astype(int)
    width_px = int(np.clip(HEIGHT_PX * (right - left) / (bottom - top), MAX_STEM_WIDTH_PX, MAX_WIDTH_PX))
    seedling = resize_to(image[top:bottom, left:right], (width_px, HEIGHT_PX))
    greenness = compute_greenness(seedling)
    if use_paper_rule:
        line = find_narrowest_contour(
            binarise(np.asarray(cv2.cvtColor(seedling, cv2.COLOR_BGR2GRAY), np.uint8), greenness)
        )
    else:
        # A block that contains only plant has no contrast, so the global Otsu mask is included.
        line = find_best_line(binarise(greenness, greenness) | binarise_by_otsu(greenness, greenness))
    if line is None:
        return None

    def get_frame_point(y_px: float) -> tuple[float, float]:
        x_px = np.clip(line.base_x_px + line.slope * (HEIGHT_PX - y_px), 0, width_px)
        return (
            float((left + x_px / width_px * (right - left)) / size_px[0]),
            float((top + y_px / HEIGHT_PX * (bottom - top)) / size_px[1]),
        )

    # Weeds often occlude the base, so the line is extrapolated to the bottom of the box.
    return Stem(base=get_frame_point(HEIGHT_PX), top=get_frame_point(line.top_px))


def compute_greenness(image: Image) -> GreyImage:
    """Return excess green normalised by brightness, which is nearly invariant to shade."""
    blue, green, red = cv2.split(cv2.GaussianBlur(image, (3, 3), 0).astype(np.float32))
    return np.asarray(64 + 255 * (2 * green - red - blue) / (blue + green + red + 20)).clip(0, 255).astype(np.uint8)


def _extract_vertical_strips(mask: Mask) -> Mask:
    def apply_opening(source: Mask, height: int, width: int) -> Mask:
        return np.asarray(cv2.morphologyEx(source, cv2.MORPH_OPEN, np.ones((height, width), np.uint8)), np.uint8)

    vertical = apply_opening(mask, MIN_VERTICAL_RUN_PX, MIN_STEM_WIDTH_PX)
    narrow = apply_opening(vertical - apply_opening(vertical, 1, MAX_STEM_WIDTH_PX), MAX_GAP_PX, MIN_STEM_WIDTH_PX)
    return np.asarray(cv2.morphologyEx(narrow, cv2.MORPH_CLOSE, np.ones((MAX_GAP_PX, 1), np.uint8)), np.uint8)


def find_narrowest_contour(mask: Mask) -> StemLine | None:
    contours, _ = cv2.findContours(_extract_vertical_strips(mask), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    boxes = [box for box in map(cv2.boundingRect, contours) if box[3] >= MIN_CONTOUR_HEIGHT_PX]
    if not boxes:
        return None
    left, top, width, _ = min(boxes, key=lambda box: box[2] / box[3])
    return StemLine(left + width / 2, 0, top)


def find_best_line(mask: Mask) -> StemLine | None:
    """Return the line that covers the most plant pixels, which tolerates a contour fragmented by occlusion."""
    strips, width_px = _extract_vertical_strips(mask), mask.shape[1]
    if not strips.any():
        return None
    weights = cv2.blur(mask + np.float32(STRIP_WEIGHT) * strips, (2 * MIN_STEM_WIDTH_PX + 1, 1)) * ROW_WEIGHTS

    def sum_along_lines(slope: float) -> NDArray[np.float32]:
        shear = np.array([[1, -slope, slope * HEIGHT_PX], [0, 1, 0]])
        sheared = cv2.warpAffine(weights, shear, mask.shape[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        return np.asarray(sheared.sum(0), np.float32)

    column_weights = 1 - OFF_CENTRE_PENALTY * np.linspace(-1, 1, width_px) ** 2
    line_scores = np.array([sum_along_lines(slope) for slope in SLOPES]) * column_weights
    slope_index, column = np.unravel_index(line_scores.argmax(), line_scores.shape)
    return StemLine(float(column) + 0.5, float(SLOPES[slope_index]), HEIGHT_PX / 2)
