"""The student's training rows: backbone features of sampled cells, in random views of each image."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from sprayerd.detectors.dense import compute_input_size_px
from sprayerd.detectors.model.lighting import randomize_lighting
from sprayerd.learning.backbone import Backbone
from sprayerd.learning.field_images import FEATURE_STRIDE_PX, MASK_STRIDE_PX, FieldImage

VIEW_COUNT, MAX_VIEWS_PER_IMAGE = 420, 16
ROWS_PER_VIEW = 350
SCALE_SIGMA = 0.15  # of the natural logarithm
MAX_SHIFT_PX = 16
AUGMENTED_LIGHTING_FRACTION = 0.7
GROUND_PRIORITY = 0.07  # in the mask's rows, that of a cell of a plant with 200 mask cells


class TrainingSet(NamedTuple):
    class_features: NDArray[np.float32]
    segments: NDArray[np.intp]
    mask_features: NDArray[np.float32]
    mask_targets: NDArray[np.float32]  # the plant scores of each row's 2 × 2 mask cells


def sample_training_set(image: FieldImage, first_segment: int, backbone: Backbone, image_count: int) -> TrainingSet:
    rng, parts = np.random.default_rng(image.index), []
    # A small plant has few cells, and matters as much as a large one. The last element is for segment -1.
    plant_mask, priorities = image.segment_map >= 0, np.zeros(image.segment_count + 1)
    components = image.component_map[plant_mask]
    priorities[image.segment_map[plant_mask]] = np.bincount(components)[components] ** -0.5

    def sample_cells(weights: NDArray[np.floating]) -> NDArray[np.intp]:
        cells = np.flatnonzero(weights)
        order = np.argsort(rng.exponential(size=len(cells)) / weights[cells])
        return np.asarray(cells[order[:ROWS_PER_VIEW]], np.intp)

    for _ in range(min(MAX_VIEWS_PER_IMAGE, max(2, VIEW_COUNT // image_count))):
        pixels, segment_map, plant_scores = _sample_view(image, rng)
        stages = [maps.reshape(len(maps), -1) for maps in backbone.extract_features(pixels)]
        segments = segment_map.ravel().astype(np.intp)
        class_cells = sample_cells(priorities[segments])
        mask_cells = sample_cells(np.maximum(priorities[segments], GROUND_PRIORITY))
        mask_targets = plant_scores.reshape(len(segment_map), 2, -1, 2).swapaxes(1, 2).reshape(-1, 4)[mask_cells]
        class_features = np.hstack([stage[:, class_cells].T for stage in stages])
        mask_features = np.hstack([stage[:, mask_cells].T for stage in stages[:2]])
        parts.append(TrainingSet(class_features, first_segment + segments[class_cells], mask_features, mask_targets))
    return concatenate_training_sets(parts)


def concatenate_training_sets(parts: Sequence[TrainingSet]) -> TrainingSet:
    return TrainingSet(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _sample_view(
    image: FieldImage, rng: np.random.Generator
) -> tuple[NDArray[np.uint8], NDArray[np.int32], NDArray[np.float32]]:
    """Return an augmented image, its segments at FEATURE_STRIDE_PX, and its plant scores at MASK_STRIDE_PX."""
    height_px, width_px = np.multiply(image.pixels.shape[:2], np.exp(rng.normal(0, SCALE_SIGMA)))
    size_px = compute_input_size_px(width_px, height_px)
    (top_px, left_px), (is_transposed, *flips) = rng.integers(MAX_SHIFT_PX, size=2).tolist(), rng.random(3) < 0.5

    def transform_array(array: MatLike, interpolation: int) -> MatLike:
        resized = cv2.resize(array, size_px, interpolation=interpolation)
        array = cv2.copyMakeBorder(resized, top_px, 0, left_px, 0, cv2.BORDER_REFLECT)[: size_px[1], : size_px[0]]
        for axis in np.flatnonzero(flips).tolist():
            array = cv2.flip(array, axis)
        return cv2.transpose(array) if is_transposed else array

    pixels = transform_array(image.teacher_pixels, cv2.INTER_LINEAR)
    if rng.random() < AUGMENTED_LIGHTING_FRACTION:
        pixels = randomize_lighting(pixels, rng)
    centres = np.s_[FEATURE_STRIDE_PX // 2 :: FEATURE_STRIDE_PX]
    segment_map = transform_array(image.segment_map, cv2.INTER_NEAREST)[centres, centres]
    scores = transform_array(image.plant_scores, cv2.INTER_LINEAR)
    scores = cv2.resize(scores, None, fx=1 / MASK_STRIDE_PX, fy=1 / MASK_STRIDE_PX)
    return np.asarray(pixels, np.uint8), np.asarray(segment_map, np.int32), np.asarray(scores, np.float32)
