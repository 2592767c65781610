"""Evaluates `tiles` per cell. In class directories, each image is one cell."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation
from sprayerd.datasets.cells import CLEAN, UNSCORED, WEEDY, compute_cell_coverage, compute_cell_labels
from sprayerd.datasets.images import read_image
from sprayerd.detectors.model.metadata import Role
from sprayerd.detectors.tiles import TilesDetector
from sprayerd.evaluation.image_detection import estimate_view
from sprayerd.evaluation.report import (
    FULL_IMAGE_BOX,
    GROUND,
    EvaluationReport,
    Misprediction,
    compute_ratio,
    list_classes_with_role,
)


class ScoredGrid(NamedTuple):
    labelled_image: LabelledImage
    weeds: list[PlantAnnotation]
    labels: NDArray[np.int8]  # rows × columns
    probabilities: NDArray[np.float32]  # classes × rows × columns; 0 for a class that is not sprayed


def score_grids(
    detector: TilesDetector, samples: Sequence[LabelledImage], roles: Mapping[str, Role], m_per_px: float | None = None
) -> list[ScoredGrid]:
    grids = []
    for sample in samples:
        image = read_image(sample.path)
        if sample.label:
            plants, probabilities = (
                [PlantAnnotation(sample.label, FULL_IMAGE_BOX)],
                detector.classify_cells([image]).reshape(-1, 1, 1),
            )
        else:
            plants, probabilities = (
                list(sample.plants),
                detector.predict_cell_probabilities(image, estimate_view(image, detector, m_per_px)),
            )
        weeds = [plant for plant in plants if roles[plant.label] == "spray"]
        labels = compute_cell_labels([weed.box for weed in weeds], *probabilities.shape[1:])
        grids.append(
            ScoredGrid(sample, weeds, labels, probabilities * detector.model.get_role_mask("spray")[:, None, None])
        )
    return grids


def evaluate_tiles(
    detector: TilesDetector, samples: Sequence[LabelledImage], roles: Mapping[str, Role], m_per_px: float | None = None
) -> EvaluationReport:
    report, names, threshold = EvaluationReport(), list(detector.model.roles), detector.model.info.threshold
    weeds_hit, clean_cells_sprayed = [], []
    for sample, weeds, labels, probabilities in score_grids(detector, samples, roles, m_per_px):
        row_count, column_count = labels.shape
        max_probabilities = probabilities.max(0)
        species = sorted({weed.label for weed in weeds})
        coverages = np.array(
            [
                compute_cell_coverage([weed.box for weed in weeds if weed.label == name], row_count, column_count)
                for name in species
            ]
        )
        for row, column in np.argwhere(labels != UNSCORED).tolist():
            true_label = species[coverages[:, row, column].argmax()] if labels[row, column] == WEEDY else GROUND
            predicted_label = (
                names[probabilities[:, row, column].argmax()] if max_probabilities[row, column] >= threshold else GROUND
            )
            report.confusion[true_label, predicted_label] += 1
            if true_label != predicted_label:
                box = (column / column_count, row / row_count, (column + 1) / column_count, (row + 1) / row_count)
                severity = float(
                    1 - max_probabilities[row, column] if predicted_label == GROUND else max_probabilities[row, column]
                )
                report.mispredictions.append(Misprediction(severity, sample.path, box, true_label, predicted_label))
        for weed in weeds:
            column, row = (np.reshape(weed.box, (2, 2)).mean(0) * (column_count, row_count)).astype(int)
            weeds_hit.append(max_probabilities[row, column] >= threshold)
        clean_cells_sprayed += (max_probabilities[labels == CLEAN] >= threshold).tolist()
    report.metrics = {
        "cells": report.confusion.total(),
        **report.compute_weed_metrics(list_classes_with_role(roles, "spray")),
        "weeds_hit": compute_ratio(sum(weeds_hit), len(weeds_hit)),  # the cell with the weed's centre is sprayed
        "clean_wetted": compute_ratio(sum(clean_cells_sprayed), len(clean_cells_sprayed)),
        **report.compute_class_metrics(),
    }
    return report
