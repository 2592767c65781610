"""Training images at the network's working size, with their bounding boxes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.annotations import LabelledImage
from sprayerd.datasets.images import read_image, read_oriented_size_px
from sprayerd.detectors.detector import Image
from sprayerd.detectors.plant_detections import resize_to, round_to_stride
from sprayerd.training.augment import augment_lighting, build_crop_matrix, transform_boxes, warp_image

CACHE_BYTES = 3_000_000_000
SIZE_SAMPLE_COUNT = 25
PLANT_CENTRED_FRACTION = 0.4  # of the random crops; the others are positioned uniformly


class DetectionSample(NamedTuple):
    image: Image
    boxes_px: NDArray[np.float64]  # plants × (left, top, right, bottom)
    labels: NDArray[np.int64]


class DetectionSampleLoader:
    def __init__(self, images: Sequence[LabelledImage], classes: Sequence[str], short_side_px: int) -> None:
        """Images smaller than `short_side_px` are not upsampled."""
        self.images, self.classes = images, classes
        sizes = [read_oriented_size_px(image.path) for image in images[:: -(-len(images) // SIZE_SAMPLE_COUNT)]]
        median_size_px = sorted(sizes, key=min)[len(sizes) // 2]
        self.short_side_px = round_to_stride(min(short_side_px, *median_size_px))
        self.scale_factor = self.short_side_px / min(median_size_px)
        width_px, height_px = (round_to_stride(side_px * self.scale_factor) for side_px in median_size_px)
        self.size_px = (width_px, height_px)
        self.load_sample = lru_cache(CACHE_BYTES // (3 * self.size_px[0] * self.size_px[1]))(self._read_sample)

    def _read_sample(self, index: int) -> DetectionSample:
        labelled_image = self.images[index]
        image = read_image(labelled_image.path, self.short_side_px)
        width, height = (round(side * self.short_side_px / min(image.shape[:2])) for side in image.shape[1::-1])
        plants = [plant for plant in labelled_image.plants if plant.label in self.classes]
        return DetectionSample(
            resize_to(image, (width, height)),
            np.reshape([plant.box for plant in plants], (-1, 4)) * (width, height, width, height),
            np.array([self.classes.index(plant.label) for plant in plants], np.int64),
        )

    def load_random_sample(self, rng: np.random.Generator) -> DetectionSample:
        return self.load_sample(int(rng.integers(len(self.images))))


def crop_randomly(
    sample: DetectionSample,
    size_px: tuple[int, int],
    rng: np.random.Generator,
    keep_upright: bool = False,
    scale_factor: float = 1,
) -> DetectionSample:
    """Randomly crop, scale, rotate and relight. Boxes are not clipped. Side views need `keep_upright`."""
    scale_factors = scale_factor * np.exp(rng.normal(0, 0.1 if keep_upright else 0.22) + rng.normal(0, 0.07, 2))
    angle_rad = rng.normal(0, 0.03) if keep_upright else rng.normal(0, 0.06) + rng.integers(4) * np.pi / 2
    image_size_px = np.array(sample.image.shape[1::-1])
    half_extent_px = np.minimum(np.divide(size_px if keep_upright else min(size_px), scale_factors), image_size_px) / 2
    centre_px = rng.uniform(0.8 * half_extent_px, image_size_px - 0.8 * half_extent_px)
    if len(sample.boxes_px) and rng.random() < PLANT_CENTRED_FRACTION:
        # Classes are sampled uniformly, to oversample small, rare weeds.
        box = rng.choice(sample.boxes_px[sample.labels == rng.choice(np.unique(sample.labels))])
        jittered_centre_px = (box[:2] + box[2:]) / 2 + rng.uniform(-1, 1, 2) * half_extent_px
        centre_px = jittered_centre_px.clip(0.8 * half_extent_px, image_size_px - 0.8 * half_extent_px)
    matrix = build_crop_matrix(
        centre_px, size_px, (scale_factors[0] * rng.choice([-1, 1]), scale_factors[1]), angle_rad
    )
    image = warp_image(sample.image, matrix, size_px)
    return DetectionSample(
        augment_lighting(image, rng) if rng.random() < 0.7 else image,
        transform_boxes(sample.boxes_px, matrix),
        sample.labels,
    )
