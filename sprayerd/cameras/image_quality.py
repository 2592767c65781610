"""Classifies a frame as clear, dark, glare or featureless."""

import zlib
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.cameras.source import Image
from sprayerd.core.events import ImageQuality

SAMPLE_PX = (64, 48)
DARK_LEVEL = 20
GLARE_LEVEL = 245
MAX_SATURATED_FRACTION = 0.9
# Mean absolute difference of neighbouring samples. Sensor noise alone gives about 2, and smooth soil 8 or more.
MIN_MEAN_GRADIENT = 2.5
# A clipped patch of this size may hide a plant. A smaller one is a stone or a clod's shadow.
BLACK_LEVEL, WHITE_LEVEL = 8, 250
MIN_PATCH_KERNEL = np.ones((7, 7), np.uint8)


class ImageAssessment(NamedTuple):
    quality: ImageQuality
    fingerprint: int  # sensor noise changes it in every live frame
    clipped_mask: NDArray[np.uint8] | None  # low resolution; spans the frame


def assess_image_quality(image: Image) -> ImageAssessment:
    sample = cv2.resize(image, SAMPLE_PX, interpolation=cv2.INTER_NEAREST)
    grey = cv2.cvtColor(sample, cv2.COLOR_BGR2GRAY)
    clipped_pixels = cv2.bitwise_not(cv2.inRange(grey, (BLACK_LEVEL + 1,), (WHITE_LEVEL - 1,)))
    clipped_mask = np.asarray(cv2.morphologyEx(clipped_pixels, cv2.MORPH_OPEN, MIN_PATCH_KERNEL), np.uint8)
    clipped_count = cv2.countNonZero(clipped_mask)
    quality: ImageQuality = "clear"
    if cv2.countNonZero(cv2.inRange(grey, (0,), (DARK_LEVEL,))) > MAX_SATURATED_FRACTION * grey.size:
        quality = "dark"
    elif cv2.countNonZero(cv2.inRange(grey, (GLARE_LEVEL,), (255,))) > MAX_SATURATED_FRACTION * grey.size:
        quality = "glare"
    elif cv2.norm(grey[:, 1:], grey[:, :-1], cv2.NORM_L1) < MIN_MEAN_GRADIENT * (grey.size - clipped_count):
        quality = "featureless"
    return ImageAssessment(quality, zlib.crc32(sample.data), clipped_mask if clipped_count else None)
