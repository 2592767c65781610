"""The base class of detectors that output plant instances or cells, and their conversion to score maps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ValidationError

from sprayerd.core.detection_result import DetectionResult
from sprayerd.datasets.annotations import PlantAnnotation
from sprayerd.detectors import detector
from sprayerd.detectors.detector import Image, View, convert_to_scores
from sprayerd.detectors.model.metadata import ModelInfo, Role
from sprayerd.detectors.model.model_detector import Model, ModelDetector
from sprayerd.errors import SprayerError

MAX_MAP_SIDE_PX = 640
STRIDE_PX = 16  # feature map stride of `tiles`, `boxes` and `stems`
MAX_WORKING_PX = 2048
MAX_PROTECT_THRESHOLD = 0.25  # the model's threshold is tuned for weeds; low-confidence crop is still protected


class Stem(NamedTuple):
    base: tuple[float, float]
    top: tuple[float, float]


@dataclass(frozen=True)
class PlantDetection:
    plant: PlantAnnotation
    probability: float
    stem: Stem | None = None


class InstanceDetector(ModelDetector, ABC):
    @abstractmethod
    def detect_plants(self, image: Image, view: View, min_probability: float) -> list[PlantDetection]:
        """Return the detections with a probability of at least `min_probability`."""

    def detect(self, image: Image, view: View) -> DetectionResult:
        threshold = self.model.info.threshold
        # Include detections below the threshold, since high sensitivity sprays them.
        detections = self.detect_plants(image, view, min_probability=min(threshold / 3, MAX_PROTECT_THRESHOLD))
        return rasterize_detections(detections, self.model.roles, threshold, image)


def rasterize_detections(
    detections: Sequence[PlantDetection], roles: Mapping[str, Role], threshold: float, image: Image
) -> DetectionResult:
    shape = compute_map_shape(image)
    maps = {role: np.zeros(shape, np.uint8) for role in ("spray", "protect")}
    for detection in sorted(detections, key=lambda detection: detection.probability):
        role = roles.get(detection.plant.label, "ignore")
        if role in maps:
            role_threshold = min(threshold, MAX_PROTECT_THRESHOLD) if role == "protect" else threshold
            detection.plant.draw(maps[role], int(convert_to_scores(detection.probability, role_threshold)))
    return DetectionResult(maps["spray"], maps["protect"] if "protect" in roles.values() else None)


def compute_map_shape(image: Image) -> tuple[int, int]:
    scale_factor = min(1, MAX_MAP_SIDE_PX / max(image.shape[:2]))
    return max(1, round(image.shape[0] * scale_factor)), max(1, round(image.shape[1] * scale_factor))


def resize_to(image: Image, size_px: tuple[int, int]) -> Image:
    return np.asarray(detector.resize_image(image, *size_px), np.uint8)


def read_extras[Extras: BaseModel](model: Model, extras_type: type[Extras]) -> Extras:
    try:
        return extras_type.model_validate(model.info.extras)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise SprayerError(
            f"{model.path.name} has invalid metadata: {first_error['loc']}: {first_error['msg']}"
        ) from error


def compute_working_size_px(image: Image, view: View, info: ModelInfo) -> tuple[int, int]:
    """Return the frame size at `info.m_per_px` or, without one, at the shorter side of `info.input_size`."""
    height, width = image.shape[:2]
    if info.m_per_px:
        scale_factor = view.m_per_px / info.m_per_px
    else:
        scale_factor = min(info.input_size or (width, height)) / min(width, height)
    scale_factor = min(scale_factor, MAX_WORKING_PX / max(width, height))
    return round_to_stride(width * scale_factor), round_to_stride(height * scale_factor)


def round_to_stride(length_px: float) -> int:
    return STRIDE_PX * max(4, round(length_px / STRIDE_PX))
