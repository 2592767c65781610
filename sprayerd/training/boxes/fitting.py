"""Fitting and exporting a Faster R-CNN, for `boxes` and for the seedlings of `stems`."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from sprayerd.detectors.plant_detections import STRIDE_PX, resize_to
from sprayerd.training.boxes.network import PADDING_LABEL, FasterRcnn
from sprayerd.training.export import export_to_onnx
from sprayerd.training.samples import DetectionSample, DetectionSampleLoader

MIN_VISIBLE_FRACTION = 0.3  # of a truncated box's area; a box with less is background
MIN_SIDE_PX = 3
COMPARED_ROW_COUNT = 10
EXPORT_TOLERANCE = 5e-3


def compute_class_weights(loader: DetectionSampleLoader) -> NDArray[np.float32]:
    """Weeds are often a few percent of the plants; without weighting, the network predicts only crop."""
    counts = Counter(label for labelled_image in loader.images for label in labelled_image.labels)
    plant_counts = np.array([max(1, counts[name]) for name in loader.classes])
    return np.asarray(np.sqrt(plant_counts.max() / plant_counts), np.float32)


def make_batch_sampler(
    sample_crop: Callable[[np.random.Generator], DetectionSample], batch_size: int, weights: NDArray[np.float32]
) -> Callable[[np.random.Generator], list[Any]]:
    def sample_batch(rng: np.random.Generator) -> list[NDArray[Any]]:
        samples = [_clip_boxes(sample_crop(rng)) for _ in range(batch_size)]
        max_box_count = max(1, *(len(sample.labels) for sample in samples))
        boxes = np.zeros((batch_size, max_box_count, 4), np.float32)
        labels = np.full((batch_size, max_box_count), PADDING_LABEL)
        for index, sample in enumerate(samples):
            boxes[index, : len(sample.labels)], labels[index, : len(sample.labels)] = sample.boxes_px, sample.labels
        return [np.stack([sample.image for sample in samples]), boxes, labels, np.insert(weights, 0, 1)]

    return sample_batch


def get_box_sizes_px(loader: DetectionSampleLoader) -> NDArray[np.float64]:
    boxes = [plant.box for image in loader.images for plant in image.plants if plant.label in loader.classes]
    return np.asarray(np.diff(np.reshape(boxes, (-1, 2, 2)), axis=1)[:, 0] * loader.size_px)


def export_faster_rcnn(network: FasterRcnn, loader: DetectionSampleLoader) -> onnx.ModelProto:
    width_px, height_px = loader.size_px
    sizes = ((width_px, height_px), (width_px + 3 * STRIDE_PX, height_px + STRIDE_PX))
    frames = [resize_to(loader.load_sample(0).image, size)[None] for size in sizes]
    return export_to_onnx(network, frames, {1: "height", 2: "width"}, compare_outputs=_are_top_rows_close)


def _are_top_rows_close(expected: NDArray[Any], actual: NDArray[Any]) -> bool:
    """Compare only the top rows, in any order: rounding reorders proposals with nearly equal scores."""
    top_rows = expected[np.argsort(-expected[:, 4:].max(1))[:COMPARED_ROW_COUNT]]
    return bool(np.median(np.abs(top_rows[:, None] - actual).max(2).min(1)) < EXPORT_TOLERANCE)


def _clip_boxes(sample: DetectionSample) -> DetectionSample:
    def get_side_lengths(boxes: NDArray[np.float64]) -> Sequence[NDArray[np.float64]]:
        return boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]

    clipped = sample.boxes_px.clip(0, sample.image.shape[1::-1] * 2)
    full_areas = np.multiply(*get_side_lengths(sample.boxes_px))
    is_visible = np.multiply(*get_side_lengths(clipped)) >= MIN_VISIBLE_FRACTION * full_areas
    is_retained = is_visible & (np.minimum(*get_side_lengths(clipped)) >= MIN_SIDE_PX)
    return DetectionSample(sample.image, clipped[is_retained], sample.labels[is_retained])
