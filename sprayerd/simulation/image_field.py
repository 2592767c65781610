"""A field of concatenated labelled images."""

from collections.abc import Collection, Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from sprayerd.datasets.annotations import LabelledImage, list_classes
from sprayerd.datasets.images import read_image, read_oriented_size_px
from sprayerd.datasets.reader import read_split
from sprayerd.errors import SprayerError
from sprayerd.simulation.field import BARE_START_M, M_PER_PX, Field, PixelIndices, generate_soil_image

WIDTH_PX = 640


class ImageLayout(NamedTuple):
    """The images lie in rows across the field, after a strip of bare soil."""

    image_width_px: int = WIDTH_PX
    images_per_row: int = 1
    m_per_px: float = M_PER_PX
    bare_start_m: float = BARE_START_M

    def compute_height_px(self, labelled_image: LabelledImage) -> int:
        width_px, height_px = read_oriented_size_px(labelled_image.path)
        return max(1, round(self.image_width_px * height_px / width_px))


def load_image_field(directory: Path, weed_labels: Collection[str] | None, max_length_m: float) -> Field:
    """Each image is assumed 1.28 m wide. Without `weed_labels`, a weed is a class with "weed" in its name."""
    layout, labelled_images, length_m = ImageLayout(), [], 0.0
    for labelled_image in read_split(directory).images:
        if length_m >= max_length_m:
            break
        labelled_images.append(labelled_image)
        length_m += layout.compute_height_px(labelled_image) * layout.m_per_px
    classes = set(list_classes(labelled_images))
    weed_labels = weed_labels or {name for name in classes if "weed" in name.lower()}
    field = build_image_field(labelled_images, weed_labels, classes.difference(weed_labels), layout)
    if not field.weeds:
        raise SprayerError(f"{directory} has no weed polygon or box annotations, so there is nothing to score")
    return field


def build_image_field(
    labelled_images: Iterable[LabelledImage],
    weed_labels: Collection[str],
    crop_labels: Collection[str],
    layout: ImageLayout,
) -> Field:
    rows: list[Sequence[LabelledImage]] = list(batched(labelled_images, layout.images_per_row, strict=False))
    rng, width_px = np.random.default_rng(0), layout.images_per_row * layout.image_width_px
    top_px = round(layout.bare_start_m / layout.m_per_px)
    strips = [generate_soil_image(top_px, width_px, rng)]
    crop_masks, weeds = [np.zeros((top_px, width_px), np.uint8)], list[PixelIndices]()
    for row in rows:
        heights_px = [layout.compute_height_px(labelled_image) for labelled_image in row]
        shape = max(heights_px), width_px
        is_filled = heights_px == [shape[0]] * layout.images_per_row
        strips.append(np.empty((*shape, 3), np.uint8) if is_filled else generate_soil_image(*shape, rng))
        crop_masks.append(np.zeros(shape, np.uint8))
        for index, (labelled_image, height_px) in enumerate(zip(row, heights_px, strict=True)):
            left_px, size_px = index * layout.image_width_px, (layout.image_width_px, height_px)
            crop_mask, canvas = np.zeros((2, *size_px[::-1]), np.uint8)
            # The top of an image is forward, and a field's rows run forward.
            for plant in labelled_image.plants:
                if plant.label in crop_labels:
                    plant.draw(crop_mask, 1)
                elif plant.label in weed_labels and (pixels := plant.find_pixels(canvas))[0].size:
                    weeds.append((top_px + height_px - 1 - pixels[0], left_px + pixels[1]))
            region = np.s_[:height_px, left_px : left_px + layout.image_width_px]
            strips[-1][region] = cv2.resize(read_image(labelled_image.path), size_px, interpolation=cv2.INTER_AREA)[
                ::-1
            ]
            crop_masks[-1][region] = crop_mask[::-1]
        top_px += shape[0]
    return Field(np.vstack(strips), weeds, np.vstack(crop_masks) > 0, layout.m_per_px)
