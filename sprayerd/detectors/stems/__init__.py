"""`stems`: detects seedlings in a side view, and protects or sprays each stem (Liu et al.)."""

from dataclasses import replace

import numpy as np

from sprayerd.core.detection_result import DetectionResult, GroundContact
from sprayerd.detectors.boxes import BoxesDetector
from sprayerd.detectors.detector import Image, View
from sprayerd.detectors.green import GreenDetector
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.plant_detections import PlantDetection, Stem
from sprayerd.detectors.stems.quadtree import Binariser, binarise_by_blocks
from sprayerd.detectors.stems.stem_lines import find_stem

STEM_CLASS = "stem"  # the dataset class of ground-truth stems, used for evaluation
# Fractions of the frame. A box within these margins may be truncated, with its stem base out of view.
SIDE_MARGIN = 0.03
BOTTOM_MARGIN = 0.1  # the predicted box of a truncated seedling ends above the edge


class StemsDetector(BoxesDetector):
    def __init__(self, model: Model, binarise: Binariser = binarise_by_blocks) -> None:
        super().__init__(model)
        self.config, self.binarise = model.config.stems, binarise
        self.use_paper_rule = self.config.rule == "paper"

    @property
    def can_spray(self) -> bool:
        return super().can_spray or self.config.between != "nothing"

    def detect_plants(self, image: Image, view: View, min_probability: float) -> list[PlantDetection]:
        """Detections below the model's threshold are returned without a stem."""
        return [
            replace(seedling, stem=find_stem(image, seedling.plant.box, self.use_paper_rule, self.binarise))
            if seedling.probability >= self.model.info.threshold
            else seedling
            for seedling in super().detect_plants(image, view, min_probability)
        ]

    def detect(self, image: Image, view: View) -> DetectionResult:
        contacts = []
        for seedling in self.detect_plants(image, view, self.model.info.threshold):
            role, (left, top, right, bottom) = self.model.roles[seedling.plant.label], seedling.plant.box
            # Protection falls back to the box centre if no stem was found; spraying requires a stem.
            if role == "protect" or (role == "spray" and seedling.stem):
                stem = seedling.stem or Stem(((left + right) / 2, bottom), ((left + right) / 2, top))
                is_base_visible = bottom < 1 - BOTTOM_MARGIN and left > SIDE_MARGIN and right < 1 - SIDE_MARGIN
                contacts.append(GroundContact(*stem.base, role == "spray", self.config.radius_m, is_base_visible))
        if self.config.between == "green":
            target = GreenDetector().detect(image, view).target
        else:
            target = np.full((2, 2), 255 if self.config.between == "everything" else 0, np.uint8)
        return DetectionResult(target, contacts=tuple(contacts))


create_detector = StemsDetector
