"""`hash`: nearest-neighbour classification of each plant against a gallery (Jiang et al.)."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from sprayerd.core.detection_result import DetectionResult
from sprayerd.datasets.annotations import PlantAnnotation
from sprayerd.datasets.plant_images import crop_square
from sprayerd.detectors.detector import Image, View
from sprayerd.detectors.gallery import GALLERY_KEY, Gallery
from sprayerd.detectors.model.metadata import Role
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.detectors.plant_detections import (
    InstanceDetector,
    PlantDetection,
    compute_map_shape,
    rasterize_detections,
    read_extras,
    resize_to,
)
from sprayerd.detectors.regions import PlantRegion, find_lane_regions, find_plant_regions
from sprayerd.errors import SprayerError

UNKNOWN_LABEL = "unknown"
MAX_REGIONS = 32  # bounds the time per frame; the remaining, smallest regions are excluded from valid_mask
BATCH_SIZE = 8


class HashExtras(BaseModel):
    side_px: int = Field(ge=16, le=2048)
    unknown_distance: float = Field(gt=0)


class GalleryMatch(NamedTuple):
    label: str
    distance: float


def _run_batch(session: OnnxSession, images: list[Image]) -> list[NDArray[np.float32]]:
    """On a GPU, pad to BATCH_SIZE, so that the input's shape does not depend on the number of plants."""
    padding = images[:1] * (BATCH_SIZE - len(images)) if session.provider != "cpu" else []
    return [output[: len(images)] for output in session.run(np.stack(images + padding))]


def extract_features(
    session: OnnxSession, images: Iterable[Image], side_px: int
) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """Return the feature vector and the packed binary code of each image."""
    squares = (resize_to(image, (side_px, side_px)) for image in images)
    batch_outputs = [_run_batch(session, batch) for batch in iter(lambda: list(islice(squares, BATCH_SIZE)), [])]
    features = np.concatenate([outputs[0] for outputs in batch_outputs])
    activations = (
        np.concatenate([outputs[1] for outputs in batch_outputs]) if len(batch_outputs[0]) > 1 else features[:, :0]
    )
    return features, np.packbits(activations >= 0.5, axis=1)


class HashDetector(InstanceDetector):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.config = model.config.hash
        self.extras = read_extras(model, HashExtras)
        self.classes = list(model.roles)
        try:
            self.gallery = Gallery.from_base64(model.session.metadata[GALLERY_KEY])
            if not 0 <= self.gallery.labels.min() <= self.gallery.labels.max() < len(self.classes):
                raise ValueError(f"labels must be 0 to {len(self.classes) - 1}")
        except (KeyError, ValueError, EOFError) as error:
            raise SprayerError(f"{model.path.name} has a corrupt gallery: {error}") from error
        if self.config.spray_unknown and self.spares_crop:
            raise SprayerError(
                "detector.hash.spray_unknown is for fallow, since an unknown plant may be the crop. "
                "Set it to false, or set detector.protect = [] if nothing is growing."
            )
        self.roles: dict[str, Role] = {UNKNOWN_LABEL: "spray" if self.config.spray_unknown else "ignore", **model.roles}

    def match_images(self, images: Iterable[Image]) -> list[GalleryMatch]:
        """Return the best match of each image, without applying `unknown_distance`."""
        features, codes = extract_features(self.model.session, images, self.extras.side_px)
        return [self.match_feature(*query) for query in zip(features, codes, strict=True)]

    def match_feature(self, feature: NDArray[np.float32], code: NDArray[np.uint8]) -> GalleryMatch:
        label, distance = self.gallery.find_best_match(feature, code, self.config)
        return GalleryMatch(self.classes[label], distance)

    def is_known(self, match: GalleryMatch) -> bool:
        return match.distance <= self.extras.unknown_distance

    @property
    def can_spray(self) -> bool:
        return super().can_spray or self.config.spray_unknown

    def detect_plants(self, image: Image, view: View, min_probability: float) -> list[PlantDetection]:
        return self._classify_regions(image, self._find_regions(image, view)[:MAX_REGIONS])

    def detect(self, image: Image, view: View) -> DetectionResult:
        regions = self._find_regions(image, view)
        result = rasterize_detections(self._classify_regions(image, regions[:MAX_REGIONS]), self.roles, 0.5, image)
        if len(regions) <= MAX_REGIONS:
            return result
        skipped_mask = np.zeros(compute_map_shape(image), np.uint8)
        for region in regions[MAX_REGIONS:]:
            PlantAnnotation(UNKNOWN_LABEL, region.box, region.outline).draw(skipped_mask, 1)
        return DetectionResult(result.target, result.protect, valid_mask=skipped_mask == 0)

    def _find_regions(self, image: Image, view: View) -> list[PlantRegion]:
        use_lanes = self.config.regions == "lanes" and view.lanes_px
        return find_lane_regions(image, view) if use_lanes else find_plant_regions(image, view)

    def _classify_regions(self, image: Image, regions: Sequence[PlantRegion]) -> list[PlantDetection]:
        matches = self.match_images(crop_square(image, region.box) for region in regions) if regions else []
        # A vote yields no probability; 1.0 ensures that sensitivity cannot change the classification.
        return [
            PlantDetection(
                PlantAnnotation(match.label if self.is_known(match) else UNKNOWN_LABEL, region.box, region.outline), 1.0
            )
            for region, match in zip(regions, matches, strict=True)
        ]


create_detector = HashDetector
