"""Non-maximum suppression, for the detectors that predict boxes."""

import cv2
import numpy as np
from numpy.typing import NDArray


def suppress_non_maxima(
    boxes_px: NDArray[np.floating], scores: NDArray[np.floating], min_probability: float, max_iou: float
) -> list[int]:
    """Return the indices of the retained boxes in descending score order."""
    rectangles = np.hstack([boxes_px[:, :2], boxes_px[:, 2:] - boxes_px[:, :2]])
    return [int(index) for index in cv2.dnn.NMSBoxes(rectangles.tolist(), scores.tolist(), min_probability, max_iou)]
