"""`green`: colour thresholding that classifies all vegetation as a target, for fallow."""

import cv2
import numpy as np
from cv2.typing import MatLike

from sprayerd.core.detection_result import THRESHOLD_SCORE, DetectionResult
from sprayerd.detectors.detector import Image, View

# Downsampling limit; the planner's cells are no finer than this.
MAX_M_PER_PX = 0.0045
MIN_SIDE_PX = 16
# A leaf pixel is positive in all three indices. Each row is BGR weights and an offset in grey levels.
LEAF_INDEX_WEIGHTS = np.array(
    [
        [-0.4, 1, -0.6, -8],  # rejects grey
        [-1, 1, 0, 0],  # rejects reflected blue sky
        [-0.4, 4, -3.6, 0],  # rejects straw; the high gain limits the effect of high sensitivity
    ]
)
SCORE_PER_LEVEL = 8  # grey stays below the threshold even at high sensitivity
SCORE_MATRIX = LEAF_INDEX_WEIGHTS * SCORE_PER_LEVEL + [0, 0, 0, THRESHOLD_SCORE]
CLOSING_KERNEL = np.ones((7, 7), np.uint8)
BORDER_PX = len(CLOSING_KERNEL) // 2
BLUR_KERNEL_SIZE = (5, 5)
MIN_SCORE = 80  # lower scores are soil texture, which would dominate the compressed size of a recording


class GreenDetector:
    provider = "cpu"
    fell_back = False
    spares_crop = False
    can_spray = True

    def detect(self, image: Image, view: View) -> DetectionResult:
        over_grey, over_blue, over_red = cv2.split(cv2.transform(downsample_image(image, view.m_per_px), SCORE_MATRIX))
        scores = cv2.min(cv2.min(over_grey, over_blue), over_red)
        # Closing joins thin leaves across glare and shadow; the blur then removes isolated pixels.
        # Without zero padding, closing would extend a plant to the frame edge and shift its spray.
        padded = cv2.copyMakeBorder(scores, BORDER_PX, BORDER_PX, BORDER_PX, BORDER_PX, cv2.BORDER_CONSTANT)
        scores = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, CLOSING_KERNEL)[BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX]
        return DetectionResult(
            np.asarray(cv2.max(cv2.GaussianBlur(scores, BLUR_KERNEL_SIZE, 0), (MIN_SCORE,)), np.uint8)
        )


def downsample_image(image: MatLike, m_per_px: float) -> MatLike:
    while 2 * m_per_px <= MAX_M_PER_PX and min(image.shape[:2]) >= 2 * MIN_SIDE_PX:
        image, m_per_px = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2)), 2 * m_per_px
    return image
