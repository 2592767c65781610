"""Evaluates `stems` on seedling boxes, and on stem positions if a class named `stem` is annotated."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation
from sprayerd.detectors.stems import STEM_CLASS, StemsDetector
from sprayerd.evaluation.boxes import ImageDetections, compute_plant_metrics, detect_plants, tally_detections
from sprayerd.evaluation.report import FULL_IMAGE_BOX, GROUND, EvaluationReport, Misprediction, compute_ratio

BASE_TOLERANCE_FRACTION = 0.02  # lateral, of the frame width: 1 cm if the frame spans two plants 25 cm apart
BASE_HEIGHT_FRACTION = 0.05  # of a stem's height, averaged to locate its base


def evaluate_stems(
    detector: StemsDetector, samples: Sequence[LabelledImage], m_per_px: float | None = None
) -> EvaluationReport:
    image_detections = detect_plants(detector, samples, m_per_px)
    threshold = detector.model.info.threshold
    report = tally_seedlings(image_detections, list(detector.model.roles), threshold)
    report.metrics = {"photographs": len(samples), **compute_plant_metrics(report)}
    base_errors: list[float] = []
    stem_count = false_positive_count = 0
    for sample, detections in image_detections:
        bases = [detection.stem.base for detection in detections if detection.stem]
        for stem in (plant for plant in sample.plants if plant.label.casefold() == STEM_CLASS):
            stem_count += 1
            base_x = _compute_base_x(stem)
            candidates = [
                base for base in bases if abs(base[0] - base_x) <= BASE_TOLERANCE_FRACTION and base[1] >= stem.box[1]
            ]
            if candidates:
                nearest = min(candidates, key=lambda base: abs(base[1] - stem.box[3]))
                bases.remove(nearest)
                base_errors.append(abs(nearest[0] - base_x))
            else:
                report.mispredictions.append(Misprediction(1, sample.path, stem.box, STEM_CLASS, GROUND))
        false_positive_count += len(bases)
    if stem_count:
        report.metrics |= {
            "stems": stem_count,
            "stem_accuracy": compute_ratio(len(base_errors), stem_count),
            "false_stems": false_positive_count,
            "median_foot_error": round(float(np.median(base_errors or [0])), 4),  # lateral, of the frame width
        }
    return report


def tally_seedlings(
    image_detections: ImageDetections, seedling_classes: Sequence[str], threshold: float
) -> EvaluationReport:
    """For class directories, evaluate only whether each image contains a seedling."""
    seedling_detections = []
    for sample, detections in image_detections:
        plants = [PlantAnnotation(sample.label, FULL_IMAGE_BOX)] if sample.label else sample.plants
        if sample.label:
            detections = [
                replace(best, plant=PlantAnnotation(best.plant.label, FULL_IMAGE_BOX)) for best in detections[:1]
            ]
        seedling_detections.append(
            (
                LabelledImage(sample.path, tuple(plant for plant in plants if plant.label in seedling_classes)),
                detections,
            )
        )
    return tally_detections(seedling_detections, threshold)


def _compute_base_x(stem: PlantAnnotation) -> float:
    left, top, right, bottom = stem.box
    if not stem.outline:
        return (left + right) / 2
    points = np.concatenate(stem.outline)
    return float(points[points[:, 1] >= bottom - BASE_HEIGHT_FRACTION * (bottom - top), 0].mean())
