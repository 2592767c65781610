"""Choosing a model's threshold on validation data."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

CANDIDATE_THRESHOLDS = 1 / (1 + np.exp(-np.linspace(-4, 4, 41)))  # uniform in log-odds, from 0.018 to 0.982


def select_threshold(objective: Callable[[float], float]) -> float:
    """Return the candidate that maximises `objective`; the median one if several tie."""
    objective_values = np.array([objective(float(candidate)) for candidate in CANDIDATE_THRESHOLDS])
    best_indices = np.flatnonzero(objective_values == objective_values.max())
    return round(float(CANDIDATE_THRESHOLDS[best_indices[len(best_indices) // 2]]), 4)


def select_f1_threshold(probability: ArrayLike, is_target: ArrayLike) -> float:
    probabilities, targets = np.asarray(probability), np.asarray(is_target, bool)
    return select_threshold(
        lambda threshold: (
            2
            * np.sum(targets & (probabilities >= threshold))
            / max(1, np.sum(probabilities >= threshold) + targets.sum())
        )
    )
