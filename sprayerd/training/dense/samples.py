"""Labelled images in the training representation of `dense`."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import DTypeLike, NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.datasets.annotations import LabelledImage
from sprayerd.datasets.images import read_image
from sprayerd.detectors.detector import Image, View, resize_image
from sprayerd.detectors.green import MAX_M_PER_PX, GreenDetector

MIN_GREEN_FRACTION = 0.1  # of a box; with fewer green pixels, the whole box is the mask


@dataclass(frozen=True)
class PlantInstance:
    label: int  # from 1; 0 is soil
    left: int
    top: int
    mask: NDArray[np.uint8]  # 0 or 1, over its bounding box
    area_px: int

    @property
    def box(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.mask.shape[0]), slice(self.left, self.left + self.mask.shape[1])


@dataclass(frozen=True)
class SegmentationSample:
    image: Image
    plants: list[PlantInstance]
    is_model_labelled: bool = False


def allocate_memmap_arrays(shapes: Sequence[tuple[int, ...]], dtype: DTypeLike, directory: Path) -> list[NDArray[Any]]:
    """Allocate arrays in an anonymous temporary file, so that a dataset can exceed memory."""
    end_offsets = np.cumsum([math.prod(shape) for shape in shapes])
    with tempfile.TemporaryFile(dir=directory) as file:
        storage = np.asarray(np.memmap(file, dtype, "w+", shape=int(end_offsets[-1])))
    return [array.reshape(shape) for array, shape in zip(np.split(storage, end_offsets[:-1]), shapes, strict=True)]


def load_samples(
    sizes_px: dict[LabelledImage, tuple[int, int]], classes: Sequence[str], directory: Path
) -> list[SegmentationSample]:
    """Load each image, resized to its (width, height) in `sizes_px`."""
    images = allocate_memmap_arrays([(height, width, 3) for width, height in sizes_px.values()], np.uint8, directory)
    for image, (labelled_image, size_px) in zip(images, sizes_px.items(), strict=True):
        image[:] = resize_image(read_image(labelled_image.path, min(size_px)), *size_px)
    return [
        SegmentationSample(image, extract_plant_instances(labelled_image, image, classes))
        for image, labelled_image in zip(images, sizes_px, strict=True)
    ]


def extract_plant_instances(labelled_image: LabelledImage, image: Image, classes: Sequence[str]) -> list[PlantInstance]:
    plants = []
    for plant in (plant for plant in labelled_image.plants if plant.label in classes):
        canvas = np.zeros(image.shape[:2], np.uint8)
        plant.draw(canvas, 1)
        left, top, width, height = cv2.boundingRect(canvas)
        if width:
            box = np.s_[top : top + height, left : left + width]
            mask = canvas[box].copy() if plant.outline else segment_leaves(image[box])
            plants.append(PlantInstance(1 + classes.index(plant.label), left, top, mask, int(mask.sum())))
    return plants


def segment_leaves(box: Image) -> NDArray[np.uint8]:
    """Return the green pixels of a box annotation, or the whole box if they are below MIN_GREEN_FRACTION."""
    is_green = GreenDetector().detect(box, View(MAX_M_PER_PX)).target >= THRESHOLD_SCORE
    return np.asarray(is_green | (is_green.mean() < MIN_GREEN_FRACTION), np.uint8)
