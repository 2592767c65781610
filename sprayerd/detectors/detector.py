"""The `Detector` protocol, and scaling of detector inputs and scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import ArrayLike, NDArray

from sprayerd.core.detection_result import DetectionResult, ScoreMap
from sprayerd.core.mapping.camera import Camera
from sprayerd.errors import SprayerError
from sprayerd.plugins import format_exception_line


def resize_image(image: MatLike, width_px: int, height_px: int) -> MatLike:
    """Halve repeatedly, then interpolate: OpenCV's area averaging is fast only at a factor of 2."""
    while image.shape[1] >= 2 * width_px and image.shape[0] >= 2 * height_px:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return image if image.shape[:2] == (height_px, width_px) else cv2.resize(image, (width_px, height_px))


def convert_to_scores(probability: ArrayLike, threshold: float = 0.5) -> ScoreMap:
    """Scale the odds so that `threshold` maps to THRESHOLD_SCORE, 0 to 0 and 1 to 255."""
    clipped = np.clip(np.asarray(probability, np.float32), 0, 1)
    weighted = clipped * np.float32(1 - threshold)
    shifted = weighted / (weighted + (1 - clipped) * np.float32(threshold))
    return np.asarray(np.minimum(shifted * 256, 255), np.uint8)


Image = NDArray[np.uint8]  # height × width × BGR


@dataclass(frozen=True)
class View:
    """The camera geometry that is passed to a detector with each frame."""

    m_per_px: float  # ground sample distance at the centre of the footprint
    # Each nozzle's lane as a convex polygon of (x, y) frame pixels; empty for an image without a rig.
    lanes_px: tuple[NDArray[np.float32], ...] = ()
    camera: Camera | None = None  # None for an image without a rig
    camera_index: int = 0
    travel_m: float | None = None  # the machine's signed travel at the exposure; None for a single image


class Detector(Protocol):
    @property
    def provider(self) -> str:
        """The active execution provider: "tensorrt", "cuda" or "cpu"."""

    @property
    def fell_back(self) -> bool:
        """Whether a GPU was requested or is present, and could not be used."""

    @property
    def spares_crop(self) -> bool:
        """False if every plant is classified as a target."""

    @property
    def can_spray(self) -> bool:
        """False if no image can produce a target."""

    def detect(self, image: Image, view: View) -> DetectionResult:
        """Raises SprayerError if the model's output is not finite."""


def detect_frames(detector: Detector, frames: Sequence[tuple[Image, View]]) -> list[DetectionResult]:
    """Use the detector's own `detect_frames`, which may run the frames as one batch, if it has one."""
    if hasattr(detector, "detect_frames"):
        return list(detector.detect_frames(frames))
    return [detector.detect(image, view) for image, view in frames]


class CheckedDetector:
    """Wraps a plug-in's detector, so that an exception or a malformed result is a SprayerError."""

    def __init__(self, detector: Detector, label: str) -> None:
        self._detector, self._label = detector, label
        try:
            self.provider, self.fell_back = str(detector.provider), bool(detector.fell_back)
            self.spares_crop, self.can_spray = bool(detector.spares_crop), bool(detector.can_spray)
        except AttributeError as error:
            raise SprayerError(f"{label} does not implement Detector: {error}") from error
        self.roles: dict[str, str] = dict(getattr(detector, "roles", {"plant": "spray"}))

    def detect(self, image: Image, view: View) -> DetectionResult:
        try:
            result = self._detector.detect(image, view)
            _validate_result(result)
        except Exception as error:
            raise SprayerError(f"{self._label} failed: {format_exception_line(error)}") from error
        return result


def _validate_result(result: DetectionResult) -> None:
    shape = result.target.shape
    if len(shape) != 2 or 0 in shape:
        raise SprayerError(f"target must have two nonzero dimensions, got {shape}")
    for name, dtype in (("target", "uint8"), ("protect", "uint8"), ("valid_mask", "bool")):
        if (array := getattr(result, name)) is not None and (array.dtype, array.shape) != (dtype, shape):
            raise SprayerError(f"{name} must be {dtype} of shape {shape}, got {array.dtype} of shape {array.shape}")
    if not all(math.isfinite(contact.x + contact.y + contact.radius_m) for contact in result.contacts):
        raise SprayerError("contacts must have finite x, y and radius_m")
