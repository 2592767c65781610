"""Proposes plants to tap: the one that the classifier is least certain of, or those that the rows imply."""

from collections.abc import Collection, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.detectors.rows.classifier import CROP_SCORE, RowClassifier
from sprayerd.detectors.rows.ground_grid import GroundGrid
from sprayerd.errors import SprayerError
from sprayerd.learning.field_images import M_PER_PX
from sprayerd.learning.segment_classifier import KERNEL_SHARPNESS, PlantSegmentClassifier, find_neighbours
from sprayerd.learning.taps import CROP, WEED, Tap

MIN_SEGMENT_CELLS = 6  # a smaller segment is hard to identify
CANDIDATE_COUNT = 400
MAX_SKIPPED_SIMILARITY = 0.9
ROW_TAPS_PER_CLASS = 30
MIN_ROW_TAPS_PER_CLASS = 8
MAX_WEED_AREA_RATIO = 0.4
VOTER_COUNT, MIN_AGREEMENT = 8, 0.75
MIN_CROP_DISTANCE_CELLS = 5  # a plant nearer than this to the crop may be a crop leaf


def find_uncertain_segment(
    classifier: PlantSegmentClassifier, probabilities: NDArray[np.float32], skipped_segments: Collection[int]
) -> int | None:
    """Of the least certain segments, return the most typical, whose tap resolves the most others."""
    skipped_similarities = classifier.embeddings @ classifier.embeddings[list(skipped_segments)].T
    is_eligible = (classifier.cell_counts >= MIN_SEGMENT_CELLS) & (skipped_similarities < MAX_SKIPPED_SIMILARITY).all(1)
    # Shuffled, since before the first tap all are equally uncertain.
    eligible = np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))
    if not len(eligible):
        return None
    candidate_count = min(CANDIDATE_COUNT, 1 + len(eligible) // 10)
    candidates = eligible[np.argsort(probabilities[eligible].max(1), kind="stable")[:candidate_count]]
    embeddings = classifier.embeddings[candidates]
    return int(candidates[np.exp(KERNEL_SHARPNESS * embeddings @ embeddings.T).sum(1).argmax()])


def derive_row_taps(classifier: PlantSegmentClassifier) -> list[Tap]:
    """Return crop taps in the rows and weed taps between them."""
    candidates: dict[int, list[int]] = {CROP: [], WEED: []}
    for first_segment, image in zip(classifier.first_segments, classifier.images, strict=False):
        height_m, width_m = np.multiply(image.pixels.shape[:2], M_PER_PX)
        grid = GroundGrid.from_extent(width_m, height_m, image.segment_map.shape)
        result = RowClassifier().classify_plants((image.segment_map >= 0) * np.uint8(255), grid, None)
        assert result.protect is not None
        is_crop = result.protect == CROP_SCORE
        crop_distances = cv2.distanceTransform((~is_crop).view(np.uint8), cv2.DIST_L2, 3)
        is_weed = (result.target >= THRESHOLD_SCORE) & (crop_distances > MIN_CROP_DISTANCE_CELLS)
        # For each cell, the area of its plant. A row that was not found has plants as large as the crop's.
        areas = np.bincount(image.component_map.ravel() + 1)[image.component_map + 1]
        is_weed &= areas < MAX_WEED_AREA_RATIO * (np.median(areas[is_crop]) if is_crop.any() else 0)
        for class_index, mask, min_cell_count in (
            (CROP, is_crop, 4 * MIN_SEGMENT_CELLS),
            (WEED, is_weed, MIN_SEGMENT_CELLS),
        ):
            cell_counts = np.bincount(image.segment_map[mask & (image.segment_map >= 0)])
            candidates[class_index] += (first_segment + np.flatnonzero(cell_counts >= min_cell_count)).tolist()
    candidates = _select_consistent(classifier, candidates)
    if min(map(len, candidates.values())) < MIN_ROW_TAPS_PER_CLASS:
        raise SprayerError(
            "the images show too few plants in and between rows that run from top to bottom "
            f"({len(candidates[CROP])} and {len(candidates[WEED])}); tap the plants instead"
        )
    return [
        classifier.locate_segment(segment, class_index)
        for class_index, segments in candidates.items()
        for segment in _sample_evenly(segments, ROW_TAPS_PER_CLASS)
    ]


def _select_consistent(classifier: PlantSegmentClassifier, candidates: dict[int, list[int]]) -> dict[int, list[int]]:
    """Keep the segments whose most similar candidates agree. This rejects crop in a row that was not found."""
    segments = np.array([*candidates[CROP], *candidates[WEED]], int)
    if len(segments) <= VOTER_COUNT:
        return {CROP: [], WEED: []}
    is_weed, embeddings = np.arange(len(segments)) >= len(candidates[CROP]), classifier.embeddings[segments]
    agreements = (is_weed[find_neighbours(embeddings, VOTER_COUNT)] == is_weed[:, None]).mean(1)
    return {
        index: segments[(agreements >= MIN_AGREEMENT) & (is_weed == (index == WEED))].tolist() for index in candidates
    }


def _sample_evenly(values: Sequence[int], max_count: int) -> Sequence[int]:
    return values[:: -(-len(values) // max_count)]
