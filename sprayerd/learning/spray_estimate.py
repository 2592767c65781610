"""Estimates what a student would spray, from its predictions on images that it was not trained on."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.mapping.spans import MAX_CROP_TO_WEED_RATIO
from sprayerd.detectors.dense import compute_weed_likelihood
from sprayerd.learning.backbone import LOGIT_GAIN
from sprayerd.learning.field_images import THRESHOLD, FieldImage
from sprayerd.learning.taps import CROP, GROUND, WEED, Tap
from sprayerd.learning.verdict import MAX_CROP_WETTED_PCT

FloatMap = NDArray[np.float32]

OFFSETS = np.arange(-3, 2.1, 0.25)  # candidates for the offset of the student's weed logit
BAND_CELLS = 4  # the width that one nozzle wets: 4 cm
MARGIN_KERNEL = np.ones((3, 1), np.uint8)  # the default margin of 1 cm along the track
MIN_WEED_CELLS = 4  # 4 cm²
TAPPED_RADIUS_CELLS = 5
OUTLINE_KERNEL = np.ones((3, 3), np.uint8)  # a weed's outline includes the gaps between its leaves
CERTAIN_PROBABILITY, CERTAIN_PLANT_SCORE = 0.85, 0.6
# The teacher's weeds are many but omit those that it misses, so their hit rate is discounted, and counts as a few taps.
LABELLED_DISCOUNT, LABELLED_TAP_COUNT = 0.85, 15
# The folds' students have fewer taps than the final one, which was measured to wet this fraction as much crop.
CROP_DISCOUNT = 0.75
CROP_COST = 0.1  # in points of hit rate, of one point of crop wetted, and of one unit of offset


class SprayCounts(NamedTuple):
    """Each field has one element for each of OFFSETS, followed by the total."""

    tapped_weeds: NDArray[np.float64]  # hit
    labelled_weeds: NDArray[np.float64]  # hit, of those that the teacher found
    crop_cells: NDArray[np.float64]  # wetted


def sum_counts(counts: Sequence[SprayCounts]) -> SprayCounts:
    return SprayCounts(*np.sum(counts, axis=0))


def simulate_spray(probabilities: FloatMap, offset: float) -> NDArray[np.bool_]:
    """Return the wetted mask cells, for travel along the image's columns and the planner's default rules."""
    weights = probabilities * np.exp(np.float32(LOGIT_GAIN * offset) * (np.arange(3) == WEED))[:, None, None]
    plant = (1 - probabilities[GROUND]) / (weights[CROP] + weights[WEED] + np.float32(1e-9))
    target = compute_weed_likelihood(probabilities[GROUND], weights[WEED] * plant, 1) >= THRESHOLD
    protect = (weights[CROP] * plant >= 0.5) & ~target
    weed_counts, crop_counts = (mask.reshape(len(mask), -1, BAND_CELLS).sum(2) for mask in (target, protect))
    is_allowed = crop_counts <= MAX_CROP_TO_WEED_RATIO * weed_counts
    is_sprayed = cv2.dilate(((weed_counts > 0) & is_allowed).view(np.uint8), MARGIN_KERNEL) > 0
    return np.asarray((is_sprayed & is_allowed).repeat(BAND_CELLS, 1))


def count_spray(image: FieldImage, probabilities: FloatMap, label_map: FloatMap, taps: Sequence[Tap]) -> SprayCounts:
    """`probabilities` is the student's output, and `label_map` the teacher's rows × columns × classes."""
    wet_masks = np.array(
        [*(simulate_spray(probabilities, offset) for offset in OFFSETS), np.ones(image.segment_map.shape, bool)]
    )
    is_total = np.arange(len(wet_masks)) == len(OFFSETS)
    tapped_weeds, labelled_weeds = np.zeros((2, len(wet_masks)))
    outlines = cv2.morphologyEx((label_map[..., WEED] > 0.5).view(np.uint8), cv2.MORPH_CLOSE, OUTLINE_KERNEL)
    outline_map = np.asarray(cv2.connectedComponents(outlines)[1], np.int32)
    for tap in taps:
        if tap.image_index == image.index and tap.class_index == WEED:
            if (cell := image.find_plant_cell(tap)) is None:
                tapped_weeds += is_total
            else:
                tapped_weeds += wet_masks[:, _select_plant(image, outline_map, cell)].mean(1) >= 0.5
    is_weed = (label_map[..., WEED] > CERTAIN_PROBABILITY) & (image.plant_scores > CERTAIN_PLANT_SCORE)
    _, weed_map, statistics, _ = cv2.connectedComponentsWithStats(is_weed.view(np.uint8))
    for label in 1 + np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= MIN_WEED_CELLS):
        # Most components are fragments, which are easier to hit than whole plants, so each is weighted by its width.
        is_hit = wet_masks[:, weed_map == label].mean(1) >= 0.5
        labelled_weeds += is_hit * statistics[label, cv2.CC_STAT_AREA] ** 0.5
    return SprayCounts(tapped_weeds, labelled_weeds, wet_masks[:, label_map[..., CROP] > 0.5].sum(1, float))


def _select_plant(image: FieldImage, outline_map: NDArray[np.int32], cell: tuple[int, int]) -> NDArray[np.bool_]:
    """Return the whole weed as the teacher outlines it, or at least the plant cells near `cell`."""
    rows, columns = np.indices(image.component_map.shape)
    is_near = np.hypot(rows - cell[0], columns - cell[1]) <= TAPPED_RADIUS_CELLS
    is_outlined = (outline_map == outline_map[cell]) & (outline_map > 0)
    return np.asarray(is_outlined | is_near & (image.component_map == image.component_map[cell]))


def choose_operating_point(interleaved: SprayCounts, contiguous: SprayCounts) -> tuple[float, float, float]:
    """Return the offset of the weed logit, and the percentages of weeds hit and of crop wetted that it gives.

    The students of the `interleaved` folds resemble the final one, so they set its offset. They have also seen the
    held-out plants' neighbours, so the hit rate is limited to that of the `contiguous` folds within the crop limit.
    """
    hit, crop = _compute_percentages(interleaved)
    crop *= CROP_DISCOUNT
    benefits = hit - CROP_COST * (crop + np.abs(OFFSETS))
    index = int(np.argmax(np.where(crop <= MAX_CROP_WETTED_PCT, benefits, -100 - crop)))
    distant_hit, distant_crop = _compute_percentages(contiguous)
    distant_index = min(index, int(np.flatnonzero(distant_crop <= MAX_CROP_WETTED_PCT).max(initial=0)))
    hit_pct = min(hit[index], distant_hit[distant_index])
    return float(OFFSETS[index]), round(float(hit_pct), 1), round(float(crop[index]), 1)


def _compute_percentages(counts: SprayCounts) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the weeds hit and the crop wetted at each of OFFSETS."""
    tapped, labelled, crop = (100 * values[:-1] / max(values[-1], 1) for values in counts)
    tap_count = counts.tapped_weeds[-1]
    tapped_weight = tap_count / (tap_count + LABELLED_TAP_COUNT) if counts.labelled_weeds[-1] else 1
    return tapped_weight * tapped + (1 - tapped_weight) * LABELLED_DISCOUNT * labelled, crop
