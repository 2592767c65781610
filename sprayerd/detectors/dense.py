"""`dense`: semantic segmentation of the frame into soil, crop and weed classes in one forward pass."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from sprayerd.core.detection_result import DetectionResult
from sprayerd.detectors.detector import Image, View, convert_to_scores, resize_image
from sprayerd.detectors.model.field_summary import Descriptor
from sprayerd.detectors.model.model_detector import Model, ModelDetector
from sprayerd.detectors.plant_detections import read_extras
from sprayerd.errors import SprayerError

ProbabilityMap = NDArray[np.float32]

POOLING_KERNEL_SIZE = (7, 7)
PEAK_KERNEL = np.ones((3, 3), np.uint8)
EPSILON = 1e-4
MAX_STRIDE_PX = 32
MAX_INPUT_PIXELS = 2**23  # 33 square metres at 2 mm per pixel


def compute_input_size_px(width_px: float, height_px: float) -> tuple[int, int]:
    """Return the nearest valid input size. Resizing instead of padding keeps the output aligned with the frame."""
    scale_factor = min(1, math.sqrt(MAX_INPUT_PIXELS / (width_px * height_px)))
    width, height = (
        max(1, round(side * scale_factor / MAX_STRIDE_PX)) * MAX_STRIDE_PX for side in (width_px, height_px)
    )
    return width, height


def prepare_input(image: Image, scale_factor: float) -> NDArray[np.uint8]:
    scaled = resize_image(image, *compute_input_size_px(image.shape[1] * scale_factor, image.shape[0] * scale_factor))
    return np.asarray(cv2.cvtColor(scaled, cv2.COLOR_BGR2BGRA), np.uint8)[None]


class DenseExtras(BaseModel):
    soil_weight: float = Field(1, gt=0, le=1000)  # weight of soil relative to crop in the likelihood's denominator


def compute_weed_likelihood(soil: ProbabilityMap, weed: ProbabilityMap, soil_weight: float) -> ProbabilityMap:
    plant = np.maximum(1 - soil, EPSILON)
    # Adjacent leaf pixels usually belong to one plant, so their class probabilities are pooled.
    weed_fraction = cv2.GaussianBlur(weed, POOLING_KERNEL_SIZE, 1) / cv2.GaussianBlur(plant, POOLING_KERNEL_SIZE, 1)
    likelihood = weed_fraction * plant / (plant + soil_weight * soil)
    # Suppress non-peak values: a threshold low enough for weak detections would otherwise dilate strong ones.
    peak_ratio = likelihood / (cv2.dilate(likelihood, PEAK_KERNEL) + EPSILON)
    return np.asarray(likelihood * peak_ratio * peak_ratio, np.float32)


class DenseDetector(ModelDetector):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._extras = read_extras(model, DenseExtras)
        self._spray_channels, self._protect_channels = (
            1 + np.flatnonzero(model.get_role_mask(role)) for role in ("spray", "protect")
        )

    def detect(self, image: Image, view: View) -> DetectionResult:
        return self.build_result(*self.run_network(image, view))

    def detect_frames(self, frames: Sequence[tuple[Image, View]]) -> list[DetectionResult]:
        return [self.build_result(*outputs) for outputs in self._run_frames(frames)]

    def build_result(self, probabilities: NDArray[np.float32], descriptor: Descriptor) -> DetectionResult:
        weed = compute_weed_likelihood(
            probabilities[0], probabilities[self._spray_channels].sum(0), self._extras.soil_weight
        )
        target = convert_to_scores(weed, self.model.info.threshold)
        protect = probabilities[self._protect_channels]
        novelty = self.model.compute_novelty(descriptor)
        return DetectionResult(target, convert_to_scores(protect.sum(0)) if len(protect) else None, novelty=novelty)

    def predict_class_probabilities(self, image: Image, view: View) -> NDArray[np.float32]:
        """Return one probability map for soil and one per class, each spanning the frame."""
        return self.run_network(image, view)[0]

    def describe_field(self, image: Image, view: View) -> Descriptor:
        return self.run_network(image, view)[1]

    def run_network(self, image: Image, view: View) -> tuple[NDArray[np.float32], Descriptor]:
        return self._run_frames([(image, view)])[0]

    def _run_frames(self, frames: Sequence[tuple[Image, View]]) -> list[tuple[NDArray[np.float32], Descriptor]]:
        inputs = [prepare_input(image, self._compute_scale_factor(image, view)) for image, view in frames]
        return [self._validate_outputs(outputs) for outputs in self.session.run_frames(inputs)]

    def _validate_outputs(self, outputs: list[NDArray[np.float32]]) -> tuple[NDArray[np.float32], Descriptor]:
        (probabilities,), descriptor = self.model.split_outputs(outputs)
        if probabilities.ndim != 4 or probabilities.shape[1] != 1 + len(self.model.roles):
            raise SprayerError(
                f"{self.model.path.name} must output one map for soil and one per class, got {probabilities.shape}"
            )
        return np.asarray(probabilities[0], np.float32), descriptor

    def _compute_scale_factor(self, image: Image, view: View) -> float:
        info = self.model.info
        if info.m_per_px:
            return view.m_per_px / info.m_per_px
        # Without m_per_px, assume that the frame covers the same ground area as a training image.
        return max(info.input_size) / max(image.shape[0], image.shape[1]) if info.input_size else 1


create_detector = DenseDetector
