"""`load_detector`: a detector for single images, which needs no camera geometry."""

import os
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.api import StrPath
from sprayerd.api.configuration import load_config
from sprayerd.config.detector import DetectorConfig
from sprayerd.config.root import Config
from sprayerd.core.detection_result import THRESHOLD_SCORE, GroundContact, ScoreMap
from sprayerd.datasets.images import MAX_PIXELS, read_image
from sprayerd.detectors.detector import Detector, Image
from sprayerd.detectors.factory import open_detector
from sprayerd.errors import SprayerError
from sprayerd.evaluation.image_detection import estimate_view

MIN_MM_PER_PX, MAX_MM_PER_PX = 0.01, 100


@dataclass(frozen=True)
class ImageDetection:
    """Each array has the image's height and width. Scores are 0 to 255, and 128 is the model's threshold."""

    target_scores: ScoreMap
    protect_scores: ScoreMap
    valid_mask: NDArray[np.bool_]  # the pixels that have a score
    contacts: tuple[GroundContact, ...]  # where plants meet the ground, if the model locates that

    @property
    def target_mask(self) -> NDArray[np.bool_]:
        return (self.target_scores >= THRESHOLD_SCORE) & self.valid_mask

    @property
    def protect_mask(self) -> NDArray[np.bool_]:
        return (self.protect_scores >= THRESHOLD_SCORE) & self.valid_mask


@dataclass(frozen=True)
class ImageDetector:
    backend: Detector

    def detect(self, image: Image | StrPath, mm_per_px: float | None = None) -> ImageDetection:
        """`image` is a file or a BGR array. `mm_per_px` is its ground resolution; the default is the model's own."""
        if isinstance(image, str | os.PathLike):
            image = read_image(Path(image))
        image = np.ascontiguousarray(image)
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not 0 < image.size <= 3 * MAX_PIXELS:
            raise SprayerError(
                f"image must be a uint8 BGR array of shape (height, width, 3) with 1 to {MAX_PIXELS} pixels, "
                f"got {image.dtype} of shape {image.shape}"
            )
        if mm_per_px is not None and not MIN_MM_PER_PX <= mm_per_px <= MAX_MM_PER_PX:
            raise SprayerError(f"mm_per_px must be {MIN_MM_PER_PX} to {MAX_MM_PER_PX}, got {mm_per_px}")
        result = self.backend.detect(image, estimate_view(image, self.backend, mm_per_px and mm_per_px / 1000))
        shape = image.shape[:2]

        def resize_map(values: ScoreMap | NDArray[np.bool_] | None, default: int) -> ScoreMap:
            if values is None:
                return np.full(shape, default, np.uint8)
            resized = cv2.resize(values.astype(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            return np.asarray(resized, np.uint8)

        valid_mask = resize_map(result.valid_mask, 1).astype(np.bool_)
        return ImageDetection(resize_map(result.target, 0), resize_map(result.protect, 0), valid_mask, result.contacts)


def load_detector(model: StrPath | Config) -> ImageDetector:
    """`model` is a name as in `detector.model`, an ONNX file, or a configuration or its .toml file."""
    if not isinstance(model, Config):
        if not os.fspath(model).lower().endswith(".toml"):
            return ImageDetector(open_detector(DetectorConfig(model=os.fspath(model)), Path()))
        model = load_config(model)
    return ImageDetector(open_detector(model.detector, model.directory))
