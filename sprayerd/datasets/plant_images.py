"""Square crops of single plants, from images with any kind of label."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.annotations import Box, LabelledImage
from sprayerd.datasets.images import read_image

CROP_SCALE = 1.3  # ratio of the crop's side to the longer side of the box


class PlantImage(NamedTuple):
    image: NDArray[np.uint8]
    label: str
    source: LabelledImage


def crop_square(image: NDArray[np.uint8], box: Box = (0, 0, 1, 1)) -> NDArray[np.uint8]:
    """Crop a square around `box`, shifted and if necessary shrunk to fit inside `image`."""
    size_px = np.array(image.shape[1::-1])
    start, end = np.reshape(box, (2, 2)) * size_px
    side_px = int(np.clip(CROP_SCALE * (end - start).max(), 1, size_px.min()))
    left, top = np.clip((start + end - side_px) / 2, 0, size_px - side_px).astype(int)
    return image[top : top + side_px, left : left + side_px]


def extract_plant_images(labelled_images: Iterable[LabelledImage], side_px: int) -> Iterator[PlantImage]:
    for labelled_image in labelled_images:
        if labelled_image.label:
            yield PlantImage(
                crop_square(read_image(labelled_image.path, side_px)), labelled_image.label, labelled_image
            )
        elif labelled_image.plants:
            image = read_image(labelled_image.path)
            yield from (
                PlantImage(crop_square(image, plant.box), plant.label, labelled_image)
                for plant in labelled_image.plants
            )
