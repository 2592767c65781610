"""Excludes the ground that glare or a part of the machine hides from a detection, so that it counts as unseen."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE, DetectionResult
from sprayerd.core.spray_settings import SCORE_THRESHOLDS


def exclude_hidden_ground(detection: DetectionResult, hidden_mask: NDArray[np.uint8]) -> DetectionResult:
    """`hidden_mask` spans the frame, at any resolution. Plants that were detected within it stay valid."""
    valid_mask = cv2.resize(hidden_mask, detection.target.shape[::-1], interpolation=cv2.INTER_NEAREST) == 0
    valid_mask |= detection.target >= min(SCORE_THRESHOLDS)
    if detection.protect is not None:
        valid_mask |= detection.protect >= THRESHOLD_SCORE
    return replace(
        detection, valid_mask=valid_mask if detection.valid_mask is None else valid_mask & detection.valid_mask
    )
