"""Evaluates any detector's score maps: per pixel, or per image for class directories."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.datasets.annotations import LabelledImage
from sprayerd.datasets.images import prefetch_items, read_image
from sprayerd.detectors.dense import DenseDetector
from sprayerd.detectors.detector import Detector, Image, View
from sprayerd.detectors.model.metadata import Role
from sprayerd.detectors.plant_detections import compute_map_shape
from sprayerd.evaluation.image_detection import estimate_view
from sprayerd.evaluation.report import (
    FULL_IMAGE_BOX,
    GROUND,
    EvaluationReport,
    Misprediction,
    compute_ratio,
    list_classes_with_role,
)

SPRAYED, SPARED = "(sprayed)", "(spared)"  # predicted labels of a detector that has no classes
MIN_HIT_FRACTION = 0.2  # of a plant's pixels


def predict_class_map(
    detector: Detector, image: Image, view: View, size_px: tuple[int, int]
) -> tuple[NDArray[np.uint8], list[str]]:
    """Return per-pixel class indexes and the class names. Index 0 is the ground."""

    names, role_indices = [GROUND, SPRAYED, SPARED], [np.ones((1, 1), np.uint8), np.full((1, 1), 2, np.uint8)]
    if isinstance(detector, DenseDetector):
        # The score maps determine a pixel's role; its class is the most probable one with that role.
        probabilities, descriptor = detector.run_network(image, view)
        detection, names = detector.build_result(probabilities, descriptor), [GROUND, *detector.model.roles]
        role_indices = [
            1 + (probabilities[1:] * detector.model.get_role_mask(role)[:, None, None]).argmax(0).astype(np.uint8)
            for role in ("spray", "protect")
        ]
    else:
        detection = detector.detect(image, view)
    class_map = np.zeros(size_px[::-1], np.uint8)
    for scores, indices in zip((detection.protect, detection.target), role_indices[::-1], strict=True):
        if scores is not None:
            mask = cv2.threshold(cv2.resize(scores, size_px), THRESHOLD_SCORE - 1, 1, cv2.THRESH_BINARY)[1]
            cv2.copyTo(cv2.resize(indices, size_px, interpolation=cv2.INTER_NEAREST_EXACT), mask, class_map)
    return class_map, names


def count_class_pixels(class_map: NDArray[np.uint8], class_count: int) -> list[int]:
    """Several times faster than `np.bincount`."""
    return [int(count) for count in cv2.calcHist([class_map], [0], None, [class_count], [0, class_count]).ravel()]


def evaluate_maps(
    detector: Detector, samples: Sequence[LabelledImage], roles: Mapping[str, Role], m_per_px: float | None = None
) -> EvaluationReport:
    report, weed_classes, classes = EvaluationReport(), [SPRAYED, *list_classes_with_role(roles, "spray")], list(roles)
    hit_flags = []
    for sample, image in prefetch_items((sample, read_image(sample.path)) for sample in samples):
        size_px = compute_map_shape(image)[::-1]
        predicted_map, names = predict_class_map(detector, image, estimate_view(image, detector, m_per_px), size_px)
        if sample.label:
            counts = np.array(count_class_pixels(predicted_map, len(names)))
            predicted_label = names[1 + counts[1:].argmax()] if counts[1:].any() else GROUND
            report.confusion[sample.label, predicted_label] += 1
            if (predicted_label in weed_classes) != (sample.label in weed_classes):
                report.mispredictions.append(
                    Misprediction(
                        counts[1:].sum() / counts.sum(), sample.path, FULL_IMAGE_BOX, sample.label, predicted_label
                    )
                )
            continue
        true_map = sample.render_class_map(classes, size_px)
        class_counts = [1 + len(classes), len(names)]
        pair_counts = cv2.calcHist(
            [true_map, predicted_map], [0, 1], None, class_counts, [0, class_counts[0], 0, class_counts[1]]
        ).reshape(class_counts)
        for true_index, predicted_index in np.argwhere(pair_counts).tolist():
            pair = [GROUND, *classes][true_index], names[predicted_index]
            report.confusion[pair] += int(pair_counts[true_index, predicted_index])
        is_weed_class, canvas = np.isin(names, weed_classes), np.zeros_like(predicted_map)
        for plant in sample.plants:
            plant_pixels = is_weed_class[predicted_map[plant.find_pixels(canvas)]]
            is_weed, is_hit = (
                plant.label in weed_classes,
                bool(plant_pixels.size and plant_pixels.mean() >= MIN_HIT_FRACTION),
            )
            hit_flags += [is_hit] if is_weed else []
            if is_weed != is_hit:
                severity = (np.sum(plant_pixels != is_weed) / canvas.size) ** 0.5
                report.mispredictions.append(
                    Misprediction(severity, sample.path, plant.box, plant.label, SPRAYED if is_hit else GROUND)
                )
    report.metrics = {"photographs": len(samples), **report.compute_weed_metrics(weed_classes)}
    if not samples[0].label:
        report.metrics |= {
            "weeds_hit": compute_ratio(sum(hit_flags), len(hit_flags)),
            "crop_marked": _compute_sprayed_fraction(report, list_classes_with_role(roles, "protect"), weed_classes),
            "ground_marked": _compute_sprayed_fraction(report, [GROUND], weed_classes),
        }
    return report


def _compute_sprayed_fraction(
    report: EvaluationReport, true_labels: Sequence[str], weed_classes: Sequence[str]
) -> float:
    counts = [
        (predicted_label in weed_classes, count)
        for (true_label, predicted_label), count in report.confusion.items()
        if true_label in true_labels
    ]
    return compute_ratio(sum(count for is_weed, count in counts if is_weed), sum(count for _, count in counts))
