"""The `rows` detector: a plant mask, and a row classifier for each camera."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from sprayerd.config.detector import DetectorConfig
from sprayerd.core.detection_result import DetectionResult
from sprayerd.detectors.detector import Detector, Image, View, detect_frames
from sprayerd.detectors.factory import open_detector
from sprayerd.detectors.rows.classifier import RowClassifier
from sprayerd.detectors.rows.ground_grid import GroundGrid
from sprayerd.errors import SprayerError

PLANT_MODEL = "plants"
INPUT_SCALE = 0.9  # of the plant model's own resolution; the time saved pays for the row tracking
MAX_CACHED_GRIDS = 32


class RowsDetector:
    spares_crop = True
    can_spray = True

    def __init__(self, plant_detector: Detector) -> None:
        self.provider, self.fell_back = plant_detector.provider, plant_detector.fell_back
        self.roles = {"between rows": "spray", "in rows": "protect"}
        self._plant_detector, self.session = plant_detector, getattr(plant_detector, "session", None)
        self._classifiers = defaultdict[int, RowClassifier](RowClassifier)
        self._get_camera_grid = lru_cache(MAX_CACHED_GRIDS)(GroundGrid.from_camera)

    def detect(self, image: Image, view: View) -> DetectionResult:
        return self.detect_frames([(image, view)])[0]

    def detect_frames(self, frames: Sequence[tuple[Image, View]]) -> list[DetectionResult]:
        scaled_frames = [(image, replace(view, m_per_px=INPUT_SCALE * view.m_per_px)) for image, view in frames]
        results = detect_frames(self._plant_detector, scaled_frames)
        return [self._classify_plants(plants, *frame) for plants, frame in zip(results, frames, strict=True)]

    def _classify_plants(self, plants: DetectionResult, image: Image, view: View) -> DetectionResult:
        scores = plants.target
        if view.camera:
            grid = self._get_camera_grid(view.camera, scores.shape)
        else:
            grid = GroundGrid.from_extent(image.shape[1] * view.m_per_px, len(image) * view.m_per_px, scores.shape)
        classifier = RowClassifier() if view.travel_m is None else self._classifiers[view.camera_index]
        return replace(classifier.classify_plants(scores, grid, view.travel_m), novelty=plants.novelty)


def open_rows(config: DetectorConfig, config_directory: Path) -> Detector:
    if config.spray is not None or config.protect is not None:
        raise SprayerError('the "rows" detector classifies by position: remove detector.spray and detector.protect')
    plant_config = DetectorConfig(model=PLANT_MODEL, provider=config.provider, threads=config.threads)
    return RowsDetector(open_detector(plant_config, config_directory))
