"""Camera images with detection overlays. Each is rendered once, and only while the page has a viewer."""

import io
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from sprayerd.core.detection_result import THRESHOLD_SCORE, DetectionResult
from sprayerd.core.events import Observation
from sprayerd.ipc.service_messages import Frame

MAX_SIDE_PX = 640
JPEG_QUALITY = 70
# Total over all cameras, so that the rendering cost is independent of the camera count.
IMAGES_PER_S = 10
MAX_IMAGES_PER_CAMERA_PER_S = 6
VIEWER_TIMEOUT_S = 2.0
MAX_BUFFERED_OBSERVATIONS = 16
# Distinct from soil and leaves, and from each other with red-green colour blindness.
WEED_RGB, CROP_RGB, INVALID_RGB = (255, 32, 176), (0, 200, 255), (40, 40, 40)
WEED_OPACITY, CROP_OPACITY, INVALID_OPACITY = 200, 150, 150
CONTACT_RADIUS_PX = 9


class CameraImage(NamedTuple):
    created_s: float
    jpeg: bytes


def render_overlay(image: NDArray[np.uint8], detection: DetectionResult, threshold: int) -> bytes:
    height_px, width_px = image.shape[:2]
    # Subsample first, to bound the cost of a large frame.
    step = max(1, max(width_px, height_px) // MAX_SIDE_PX)
    subsampled = np.ascontiguousarray(image[::step, ::step])
    overlay = Image.frombytes("RGB", subsampled.shape[1::-1], subsampled.data, "raw", "BGR")
    overlay.thumbnail((MAX_SIDE_PX, MAX_SIDE_PX), Image.Resampling.BILINEAR)

    def apply_tint(scores: NDArray[np.uint8], min_score: int, colour: tuple[int, int, int], opacity: int) -> None:
        mask = Image.fromarray(scores).resize(overlay.size, Image.Resampling.BILINEAR)
        overlay.paste(colour, mask=mask.point([0] * min_score + [opacity] * (256 - min_score)))

    if detection.protect is not None:
        apply_tint(detection.protect, THRESHOLD_SCORE, CROP_RGB, CROP_OPACITY)
    apply_tint(detection.target, threshold, WEED_RGB, WEED_OPACITY)
    if detection.valid_mask is not None:
        apply_tint((~detection.valid_mask).astype(np.uint8), 1, INVALID_RGB, INVALID_OPACITY)
    canvas = ImageDraw.Draw(overlay)
    for contact in detection.contacts:
        x_px, y_px = contact.x * overlay.width, contact.y * overlay.height
        box = x_px - CONTACT_RADIUS_PX, y_px - CONTACT_RADIUS_PX, x_px + CONTACT_RADIUS_PX, y_px + CONTACT_RADIUS_PX
        canvas.ellipse(box, WEED_RGB if contact.is_target else CROP_RGB, "white", 2)
    jpeg = io.BytesIO()
    overlay.save(jpeg, "JPEG", quality=JPEG_QUALITY)
    return jpeg.getvalue()


class CameraImageRenderer:
    """Pairs frames with observations, which arrive on different threads in either order."""

    def __init__(self, camera_count: int, on_rendered: Callable[[int, bytes], None]) -> None:
        self.threshold = THRESHOLD_SCORE
        self.last_viewed_s = -math.inf
        self._interval_s = max(camera_count / IMAGES_PER_S, 1 / MAX_IMAGES_PER_CAMERA_PER_S)
        self._on_rendered = on_rendered
        self._observations: deque[Observation] = deque(maxlen=MAX_BUFFERED_OBSERVATIONS + camera_count)
        self._frames: dict[int, Frame] = {}
        self._last_exposure_s: dict[int, float] = {}
        self._condition = threading.Condition()

    @property
    def has_viewer(self) -> bool:
        return time.monotonic() - self.last_viewed_s < VIEWER_TIMEOUT_S

    @property
    def frame_interval_s(self) -> float:
        return self._interval_s if self.has_viewer else math.inf

    def put_observation(self, observation: Observation) -> None:
        if self.has_viewer:
            with self._condition:
                self._observations.append(observation)
                self._condition.notify()

    def put_frame(self, frame: Frame) -> None:
        if (
            self.has_viewer
            and frame.exposure_s - self._last_exposure_s.get(frame.camera, -math.inf) >= self._interval_s
        ):
            self._last_exposure_s[frame.camera] = frame.exposure_s
            with self._condition:
                self._frames[frame.camera] = frame
                self._condition.notify()

    def run(self) -> None:
        while True:
            with self._condition:
                while not (pair := self._pop_matching_pair()):
                    self._condition.wait()
            frame, observation = pair
            self._on_rendered(frame.camera, render_overlay(frame.image, observation.detection, self.threshold))

    def _pop_matching_pair(self) -> tuple[Frame, Observation] | None:
        for observation in self._observations:
            frame = self._frames.get(observation.camera)
            if frame and frame.exposure_s == observation.exposure_s:
                return self._frames.pop(observation.camera), observation
        return None
