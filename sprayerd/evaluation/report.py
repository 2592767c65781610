"""The evaluation report, and the metrics that all methods share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sprayerd.datasets.annotations import Box

GROUND = "(ground)"  # the background class
FULL_IMAGE_BOX: Box = (0, 0, 1, 1)


class Misprediction(NamedTuple):
    severity: float  # from 0 to 1
    path: Path
    box: Box
    true_label: str
    predicted_label: str


@dataclass
class EvaluationReport:
    metrics: dict[str, Any] = field(default_factory=dict)
    confusion: Counter[tuple[str, str]] = field(default_factory=Counter)  # by (true label, predicted label)
    mispredictions: list[Misprediction] = field(default_factory=list)
    roles: Mapping[str, str] = field(default_factory=dict)  # of the labelled classes

    def build_confusion_matrix(self) -> tuple[list[str], list[list[int]]]:
        """Return the class names and the matrix: rows are true classes, columns are predicted classes."""
        names = sorted({name for pair in self.confusion for name in pair})
        return names, [
            [self.confusion[true_label, predicted_label] for predicted_label in names] for true_label in names
        ]

    def compute_class_metrics(self) -> dict[str, Any]:
        """Return the overall accuracy, the mean recall, and per-class metrics."""
        names, rows = self.build_confusion_matrix()
        counts = np.array(rows).reshape(len(names), len(names))
        by_class = {
            name: compute_precision_recall(rows[i][i], int(counts[:, i].sum()), sum(rows[i]))
            for i, name in enumerate(names)
            if counts[i].any()
        }
        return {
            "accuracy": compute_ratio(int(counts.trace()), int(counts.sum())),
            "mean_accuracy": compute_ratio(sum(metrics["recall"] for metrics in by_class.values()), len(by_class)),
            "classes": by_class,
        }

    def compute_weed_metrics(self, weed_classes: Sequence[str]) -> dict[str, float]:
        """Return binary precision, recall and F1. Confusion between two `weed_classes` counts as correct."""
        rows = [
            (true_label in weed_classes, predicted_label in weed_classes, count)
            for (true_label, predicted_label), count in self.confusion.items()
        ]
        return compute_precision_recall(
            sum(count for is_weed, is_sprayed, count in rows if is_weed and is_sprayed),
            sum(count for _, is_sprayed, count in rows if is_sprayed),
            sum(count for is_weed, _, count in rows if is_weed),
        )


def compute_ratio(numerator: float, denominator: float) -> float:
    return round(float(numerator / denominator), 4) if denominator else 0.0


def compute_precision_recall(correct_count: float, predicted_count: float, actual_count: float) -> dict[str, float]:
    return {
        "precision": compute_ratio(correct_count, predicted_count),
        "recall": compute_ratio(correct_count, actual_count),
        "f1": compute_ratio(2 * correct_count, predicted_count + actual_count),
    }


def list_classes_with_role(roles: Mapping[str, str], role: str) -> list[str]:
    return [name for name, class_role in roles.items() if class_role == role]
