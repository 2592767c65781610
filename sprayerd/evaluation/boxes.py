"""Instance-level evaluation of bounding-box detectors."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation, list_classes
from sprayerd.datasets.images import read_image
from sprayerd.detectors.model.metadata import Role
from sprayerd.detectors.plant_detections import InstanceDetector, PlantDetection
from sprayerd.evaluation.image_detection import estimate_view
from sprayerd.evaluation.report import (
    GROUND,
    EvaluationReport,
    Misprediction,
    compute_precision_recall,
    compute_ratio,
    list_classes_with_role,
)

MATCH_IOU = 0.5
MIN_PROBABILITY = 0.01  # average precision needs the low-confidence boxes too

ImageDetections = list[tuple[LabelledImage, list[PlantDetection]]]


def detect_plants(
    detector: InstanceDetector, samples: Sequence[LabelledImage], m_per_px: float | None = None
) -> ImageDetections:
    min_probability = min(MIN_PROBABILITY, detector.model.info.threshold)
    images = (read_image(sample.path) for sample in samples)
    return [
        (sample, detector.detect_plants(image, estimate_view(image, detector, m_per_px), min_probability))
        for sample, image in zip(samples, images, strict=True)
    ]


def evaluate_boxes(
    detector: InstanceDetector,
    samples: Sequence[LabelledImage],
    roles: Mapping[str, Role],
    m_per_px: float | None = None,
) -> EvaluationReport:
    image_detections = detect_plants(detector, samples, m_per_px)
    report = tally_detections(image_detections, detector.model.info.threshold)
    precisions = compute_average_precisions(image_detections)
    classes = report.compute_class_metrics()["classes"]
    report.metrics = {
        "plants": sum(len(sample.plants) for sample in samples),
        **report.compute_weed_metrics(list_classes_with_role(roles, "spray")),
        "ap50": compute_ratio(sum(precisions.values()), len(precisions)),
        "all_plants": compute_plant_metrics(report),
        "classes": {name: {**classes[name], "ap50": precision} for name, precision in precisions.items()},
    }
    return report


def compute_plant_metrics(report: EvaluationReport) -> dict[str, float]:
    """Micro-averaged over all classes; a match must also have the correct class."""
    confusion_items = report.confusion.items()
    return compute_precision_recall(
        sum(count for (true_label, predicted_label), count in confusion_items if true_label == predicted_label),
        sum(count for (_, predicted_label), count in confusion_items if predicted_label != GROUND),
        sum(count for (true_label, _), count in confusion_items if true_label != GROUND),
    )


def tally_detections(image_detections: ImageDetections, threshold: float) -> EvaluationReport:
    report = EvaluationReport()
    for sample, detections in image_detections:
        accepted = [detection for detection in detections if detection.probability >= threshold]
        for plant, detection in match_detections(sample.plants, accepted):
            true_label = plant.label if plant else GROUND
            predicted_label = detection.plant.label if detection else GROUND
            report.confusion[true_label, predicted_label] += 1
            if detection and true_label != predicted_label:
                report.mispredictions.append(
                    Misprediction(detection.probability, sample.path, detection.plant.box, true_label, predicted_label)
                )
            elif plant and not detection:
                # The severity of a false negative increases with the plant's size.
                longest_side = max(plant.box[2] - plant.box[0], plant.box[3] - plant.box[1])
                report.mispredictions.append(
                    Misprediction(min(1, 0.7 + longest_side), sample.path, plant.box, true_label, predicted_label)
                )
    return report


def match_detections(
    plants: Sequence[PlantAnnotation], detections: Sequence[PlantDetection]
) -> Iterator[tuple[PlantAnnotation | None, PlantDetection | None]]:
    """Match greedily by descending probability: each detection takes the unmatched plant with the highest IoU."""
    detections = sorted(detections, key=lambda detection: -detection.probability)
    is_unmatched = np.ones(len(plants), bool)
    for detection, ious in zip(
        detections, _compute_ious([detection.plant for detection in detections], plants), strict=True
    ):
        if (ious * is_unmatched).max(initial=0) >= MATCH_IOU:
            index = int((ious * is_unmatched).argmax())
            is_unmatched[index] = False
            yield plants[index], detection
        else:
            yield None, detection
    yield from ((plant, None) for plant, unmatched in zip(plants, is_unmatched, strict=True) if unmatched)


def compute_average_precisions(image_detections: ImageDetections) -> dict[str, float]:
    """Return the AP of each labelled class at `MATCH_IOU`, computed by pycocotools."""
    names = list_classes([sample for sample, _ in image_detections])

    def build_coco(rows: list[tuple[int, PlantAnnotation, float]]) -> Any:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image_id} for image_id in range(len(image_detections))],
            "categories": [{"id": category_id} for category_id in range(len(names))],
            "annotations": [
                {"id": annotation_id, "image_id": image_id, "category_id": names.index(plant.label), "score": score}
                | {"bbox": _to_xywh(plant), "area": 1, "iscrowd": 0}
                for annotation_id, (image_id, plant, score) in enumerate(rows, 1)
                if plant.label in names
            ],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(
            build_coco(
                [
                    (image_id, plant, 1)
                    for image_id, (sample, _) in enumerate(image_detections)
                    for plant in sample.plants
                ]
            ),
            build_coco(
                [
                    (image_id, detection.plant, detection.probability)
                    for image_id, (_, detections) in enumerate(image_detections)
                    for detection in detections
                ]
            ),
            "bbox",
        )
        evaluator.params.iouThrs, evaluator.params.maxDets = np.array([MATCH_IOU]), [100]
        evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 2]], ["all"]
        evaluator.evaluate()
        evaluator.accumulate()
    return {name: round(float(evaluator.eval["precision"][0, :, i].mean()), 4) for i, name in enumerate(names)}


def _to_xywh(plant: PlantAnnotation) -> list[float]:
    left, top, right, bottom = plant.box
    return [left, top, right - left, bottom - top]


def _compute_ious(
    first_plants: Sequence[PlantAnnotation], second_plants: Sequence[PlantAnnotation]
) -> NDArray[np.float64]:
    if not first_plants or not second_plants:
        return np.zeros((len(first_plants), len(second_plants)))
    first_boxes, second_boxes = (
        np.array([_to_xywh(plant) for plant in plants]) for plants in (first_plants, second_plants)
    )
    return np.asarray(mask.iou(first_boxes, second_boxes, [0] * len(second_plants)))
