"""Runs the detector on a decoded frame and builds an `Observation`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sprayerd.cameras.image_quality import assess_image_quality
from sprayerd.cameras.source import Image
from sprayerd.config.root import Config
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation
from sprayerd.core.mapping.footprint import Footprint
from sprayerd.core.mapping.hidden_ground import exclude_hidden_ground
from sprayerd.core.rig import Rig
from sprayerd.detectors.detector import Detector, View, detect_frames
from sprayerd.detectors.factory import describe_missing_target, open_detector
from sprayerd.errors import SprayerError

MAX_SCALE_DIFFERENCE = 0.1  # between cameras that share one input shape on a GPU
WARM_UP_PLANT_BGR = (40, 160, 40)


def build_footprint(rig: Rig, camera: int, size_px: tuple[int, int], height_m: float | None = None) -> Footprint:
    nominal = rig.cameras[camera]
    return Footprint(replace(nominal, size_px=size_px, height_m=height_m or nominal.height_m), rig.nozzles)


class FrameContext(NamedTuple):
    """Odometry estimates for one frame."""

    height_m: float  # the camera's mean height
    travel_m: float | None = None
    occlusion_mask: Image | None = None  # nonzero where the machine or dirt hides the ground


class CameraFrame(NamedTuple):
    camera: int
    exposure_s: float
    image: Image
    context: FrameContext | None = None


class FrameProcessor:
    def __init__(self, rig: Rig, detector: Detector) -> None:
        self.detector, self._rig = detector, rig
        self._get_view = lru_cache(maxsize=2 * len(rig.cameras))(self._build_view)
        self._gpu_session: Any = getattr(detector, "session", None) if detector.provider != "cpu" else None
        self._gpu_scales: dict[tuple[int, tuple[int, int]], float] = {}  # m_per_px by camera and frame size

    @classmethod
    def open(cls, config: Config, rig: Rig) -> FrameProcessor:
        processor = cls(rig, open_detector(config.detector, config.directory))
        processor.check_job(config)
        return processor

    def check_job(self, config: Config) -> None:
        """Raise SprayerError if the detector is unfit for `config.job`."""
        detector = self.detector
        if config.endangers_crop and not detector.spares_crop:
            raise SprayerError(
                f"detector.model: {config.detector.model} sprays every plant, and the product is not selective"
            )
        if not detector.can_spray and config.detector.spray is None and config.spray.mode == "spot":
            raise SprayerError(f"detector.model: {describe_missing_target(config.detector)}")
        # A turf model treats turf as background, with no class. A crop can be protected only if it is detected.
        in_crop = config.endangers_crop and config.job and config.job.growing == "crop"
        if in_crop and "protect" not in self.status_fields["classes"].values():
            raise SprayerError(
                f"detector.model: {config.detector.model} has no class to protect, and the product is not selective"
            )

    @property
    def status_fields(self) -> dict[str, Any]:
        """The detector's execution provider, and the role of each of its classes."""
        model = getattr(self.detector, "model", self.detector)
        return {"provider": self.detector.provider, "classes": getattr(model, "roles", {"plant": "spray"})}

    def process_frame(
        self,
        camera: int,
        exposure_s: float,
        image: Image,
        at_s: float,
        context: FrameContext | None = None,
    ) -> Observation:
        return self.process_frames([CameraFrame(camera, exposure_s, image, context)], at_s)[0]

    @property
    def max_batch_size(self) -> int:
        """On the CPU a batch is no faster, and would delay the observation of its first frame."""
        return len(self._rig.cameras) if self._gpu_session and hasattr(self.detector, "detect_frames") else 1

    def warm_up(self, sizes_px: Sequence[tuple[int, int]]) -> None:
        """Run every input shape that the cameras will produce: the first run of each is slow, on TensorRT minutes."""
        frames = []
        for camera, (width_px, height_px) in enumerate(sizes_px):
            image = np.zeros((height_px, width_px, 3), np.uint8)
            image[height_px // 3 : height_px // 2, width_px // 3 : width_px // 2] = WARM_UP_PLANT_BGR  # for `hash`
            frames.append(CameraFrame(camera, 0, image))
        with self._gpu_session.pin_input_shapes() if self._gpu_session else nullcontext():
            for frame in frames:
                self.process_frames([frame], 0)
            if self.max_batch_size > 1:
                self.process_frames(frames, 0)

    def process_frames(self, frames: Sequence[CameraFrame], at_s: float) -> list[Observation]:
        detections = detect_frames(self.detector, [(frame.image, self._get_frame_view(frame)) for frame in frames])
        return [self._build_observation(*pair, at_s) for pair in zip(frames, detections, strict=True)]

    def _get_frame_view(self, frame: CameraFrame) -> View:
        size_px = frame.image.shape[1], frame.image.shape[0]
        context = frame.context or FrameContext(self._rig.cameras[frame.camera].height_m)
        view = replace(self._get_view(frame.camera, size_px, context.height_m), travel_m=context.travel_m)
        return replace(view, m_per_px=self._get_gpu_scale(frame.camera, size_px)) if self._gpu_session else view

    def _get_gpu_scale(self, camera: int, size_px: tuple[int, int]) -> float:
        """Return an `m_per_px` that ignores the tracked height, and that similar cameras share: it sets the shape."""
        if (camera, size_px) not in self._gpu_scales:
            scale = build_footprint(self._rig, camera, size_px).camera.m_per_px
            similar = (other for other in self._gpu_scales.values() if abs(other / scale - 1) < MAX_SCALE_DIFFERENCE)
            self._gpu_scales[camera, size_px] = next(similar, scale)
        return self._gpu_scales[camera, size_px]

    def _build_observation(self, frame: CameraFrame, detection: DetectionResult, at_s: float) -> Observation:
        camera, exposure_s, image, context = frame
        size_px, occlusion_mask = (image.shape[1], image.shape[0]), context.occlusion_mask if context else None
        model: Any = getattr(self.detector, "model", None)
        if model and model.field_encoder:
            detection = replace(detection, novelty=model.compute_novelty(model.field_encoder.describe_field(image)))
        image_quality, fingerprint, clipped_mask = assess_image_quality(image)
        for hidden_mask in (mask for mask in (clipped_mask, occlusion_mask) if mask is not None):
            detection = exclude_hidden_ground(detection, hidden_mask)
        return Observation(at_s, camera, exposure_s, size_px, detection, image_quality, fingerprint)

    def _build_view(self, camera: int, size_px: tuple[int, int], height_m: float) -> View:
        footprint = build_footprint(self._rig, camera, size_px, height_m)
        return View(footprint.camera.m_per_px, footprint.compute_lane_polygons_px(), footprint.camera, camera)
