"""Evaluates `hash` on plant crops: whole images from class directories, or else each annotated plant."""

from collections.abc import Mapping, Sequence

from sprayerd.datasets.annotations import LabelledImage
from sprayerd.datasets.plant_images import extract_plant_images
from sprayerd.detectors.hash import HashDetector
from sprayerd.detectors.model.metadata import Role
from sprayerd.errors import SprayerError
from sprayerd.evaluation.report import (
    FULL_IMAGE_BOX,
    EvaluationReport,
    Misprediction,
    compute_ratio,
    list_classes_with_role,
)


def evaluate_hash(
    detector: HashDetector, samples: Sequence[LabelledImage], roles: Mapping[str, Role]
) -> EvaluationReport:
    annotations = [(sample, sample.label, FULL_IMAGE_BOX) for sample in samples if sample.label]
    annotations += [(sample, plant.label, plant.box) for sample in samples for plant in sample.plants]
    if not annotations:
        raise SprayerError("no plant is labelled in these images")
    matches = detector.match_images(crop.image for crop in extract_plant_images(samples, detector.extras.side_px))
    report = EvaluationReport()
    unknown_count = correct_known_count = 0
    for (sample, label, box), match in zip(annotations, matches, strict=True):
        report.confusion[label, match.label] += 1
        unknown_count += not detector.is_known(match)
        correct_known_count += detector.is_known(match) and match.label == label
        if match.label != label:
            report.mispredictions.append(Misprediction(1 - match.distance / 2, sample.path, box, label, match.label))
    report.metrics = {
        "plants": len(annotations),
        **report.compute_weed_metrics(list_classes_with_role(roles, "spray")),
        # `accuracy` uses the k-NN vote, as in the paper. At run time a distant match is classed as unknown.
        "unknown": compute_ratio(unknown_count, len(annotations)),
        "right_and_known": compute_ratio(correct_known_count, len(annotations)),
        **report.compute_class_metrics(),
    }
    return report
