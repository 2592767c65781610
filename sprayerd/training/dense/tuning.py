"""Selection of a `dense` model's threshold and soil weight on the validation images."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sprayerd.detectors.dense import ProbabilityMap, compute_weed_likelihood
from sprayerd.detectors.detector import convert_to_scores
from sprayerd.training.dense.lanes import LaneAreas, SprayMetrics, compute_spray_metrics

# Slightly below the fractions in Jiang et al.'s field trial.
MAX_CROP_WETTED = 0.061
MAX_BARE_WETTED = 0.0175
# In fallow, every threshold wets the ground around dense weeds, and a low one also wets unfamiliar soil.
MIN_FALLOW_HIT = 0.95
MIN_FALLOW_WEED_AREA_M2 = 4e-4  # smaller weeds do not count towards MIN_FALLOW_HIT
SOIL_WEIGHTS = (1, 1.5, 2, 3, 4)
THRESHOLDS = np.geomspace(0.01, 0.5, 128).round(4).tolist()


class OperatingPoint(NamedTuple):
    soil_weight: float
    threshold: float
    metrics: SprayMetrics


def tune_operating_point(
    lane_areas: Sequence[LaneAreas],
    probability_maps: Sequence[ProbabilityMap],
    is_weed: NDArray[np.bool_],
    is_fallow: bool = False,
) -> OperatingPoint:
    """Maximise `weeds_hit` subject to MAX_CROP_WETTED and MAX_BARE_WETTED.

    If `is_fallow`, minimise `bare_wetted` subject to MIN_FALLOW_HIT instead.
    """
    protect = [convert_to_scores(probabilities[1:][~is_weed[1:]].sum(0)) for probabilities in probability_maps]

    def tune_threshold(soil_weight: float) -> OperatingPoint:
        likelihoods = [
            compute_weed_likelihood(probabilities[0], probabilities[is_weed].sum(0), soil_weight)
            for probabilities in probability_maps
        ]

        @cache
        def get_metrics(threshold: float) -> SprayMetrics:
            targets = (convert_to_scores(likelihood, threshold) for likelihood in likelihoods)
            return compute_spray_metrics(lane_areas, zip(targets, protect, strict=True))

        def is_within_limits(threshold: float) -> bool:
            metrics = get_metrics(threshold)
            return metrics.crop_wetted <= MAX_CROP_WETTED and metrics.bare_wetted <= MAX_BARE_WETTED

        def find_first_index_below(weeds_hit: float, start_index: int) -> int:
            return bisect_left(
                THRESHOLDS, True, lo=start_index, key=lambda threshold: get_metrics(threshold).weeds_hit < weeds_hit
            )

        if is_fallow:
            threshold = THRESHOLDS[find_first_index_below(MIN_FALLOW_HIT, 1) - 1]
            return OperatingPoint(soil_weight, threshold, get_metrics(threshold))
        # If no threshold satisfies the limits, the search ends at 0.5.
        start_index = bisect_left(THRESHOLDS, True, hi=len(THRESHOLDS) - 1, key=is_within_limits)
        # If several thresholds tie on weeds_hit, the median has the largest margin.
        end_index = find_first_index_below(get_metrics(THRESHOLDS[start_index]).weeds_hit, start_index)
        threshold = THRESHOLDS[(start_index + end_index - 1) // 2]
        return OperatingPoint(soil_weight, threshold, get_metrics(threshold))

    points = map(tune_threshold, SOIL_WEIGHTS)
    if is_fallow:
        return min(points, key=lambda point: (point.metrics.weeds_hit < MIN_FALLOW_HIT, point.metrics.bare_wetted))
    return max(points, key=lambda point: point.metrics.weeds_hit)
