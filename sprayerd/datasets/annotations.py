"""The format-independent annotation model. Coordinates are fractions of the EXIF-oriented image size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

Polygon = NDArray[np.float32]  # n × (x, y)
Box = tuple[float, float, float, float]  # left, top, right, bottom

SUBPIXEL_BITS = 4


@dataclass(frozen=True, eq=False)
class PlantAnnotation:
    label: str
    box: Box
    outline: tuple[Polygon, ...] = ()  # empty where only a box was drawn; a polygon inside another is a hole

    @classmethod
    def from_box(cls, label: str, corners: Sequence[float]) -> PlantAnnotation:
        return cls(label, _compute_bounds(np.reshape(corners, (2, 2))))

    @classmethod
    def from_outline(cls, label: str, outline: Sequence[NDArray[np.floating]]) -> PlantAnnotation:
        return cls(label, _compute_bounds(np.concatenate(outline)), tuple(part.astype(np.float32) for part in outline))

    @classmethod
    def from_mask(
        cls, label: str, mask: NDArray[np.uint8], origin_px: tuple[int, int], size_px: tuple[int, int]
    ) -> PlantAnnotation:
        """`origin_px` is the top left corner of `mask` in an image of `size_px`."""
        contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=origin_px)
        left, top, width, height = cv2.boundingRect(np.concatenate(contours))
        box = _compute_bounds(np.array([[left, top], [left + width, top + height]]) / size_px)
        return cls(label, box, tuple(((part[:, 0] + 0.5) / size_px).astype(np.float32) for part in contours))

    @property
    def has_area(self) -> bool:
        return self.box[2] > self.box[0] and self.box[3] > self.box[1]

    def draw(self, canvas: NDArray[np.uint8], value: int) -> None:
        """Fill the outline, or else the box, on a `canvas` that spans the whole image."""
        left, top, right, bottom = self.box
        size_px = np.array(canvas.shape[1::-1])
        if self.outline:
            parts = [np.round((part * size_px - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32) for part in self.outline]
            cv2.fillPoly(canvas, parts, (value,), shift=SUBPIXEL_BITS)
        else:
            x0, y0 = np.minimum(np.round(size_px * (left, top)), size_px - 1).astype(int)
            x1, y1 = np.round(size_px * (right, bottom)).astype(int)
            canvas[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)] = value

    def find_pixels(self, blank_canvas: NDArray[np.uint8]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the rows and columns that `draw` fills. Only the box is scanned, and it is left blank."""
        self.draw(blank_canvas, 1)
        height_px, width_px = blank_canvas.shape
        left, top = max(0, int(self.box[0] * width_px) - 2), max(0, int(self.box[1] * height_px) - 2)
        region = blank_canvas[top : int(self.box[3] * height_px) + 3, left : int(self.box[2] * width_px) + 3]
        rows, columns = region.nonzero()
        region[:] = 0
        return rows + top, columns + left


@dataclass(frozen=True, eq=False)
class LabelledImage:
    path: Path
    plants: tuple[PlantAnnotation, ...] = ()
    label: str | None = None  # image-level class from a class directory; `plants` is then empty

    @property
    def labels(self) -> list[str]:
        return [self.label] if self.label else [plant.label for plant in self.plants]

    def rename_labels(self, canonical_names: Mapping[str, str]) -> LabelledImage:
        """`canonical_names` maps a case-folded label to its replacement."""
        plants = (
            replace(plant, label=canonical_names.get(plant.label.casefold(), plant.label)) for plant in self.plants
        )
        return LabelledImage(
            self.path, tuple(plants), self.label and canonical_names.get(self.label.casefold(), self.label)
        )

    def render_class_map(self, classes: Sequence[str], size_px: tuple[int, int]) -> NDArray[np.uint8]:
        """Return a map of `size_px` (width, height): 0 for the ground, 1 + the index in `classes` for a plant."""
        canvas = np.zeros(size_px[::-1], np.uint8)
        # Draw in order of decreasing area, so that large plants do not occlude small ones.
        for plant in sorted(
            self.plants, key=lambda plant: (plant.box[0] - plant.box[2]) * (plant.box[3] - plant.box[1])
        ):
            if plant.label in classes:
                plant.draw(canvas, 1 + classes.index(plant.label))
        return canvas


def list_classes(labelled_images: Sequence[LabelledImage]) -> tuple[str, ...]:
    return tuple(sorted({label for labelled_image in labelled_images for label in labelled_image.labels}))


def _compute_bounds(points: NDArray[np.floating]) -> Box:
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a finite number")
    (left, top), (right, bottom) = points.min(0).clip(0, 1), points.max(0).clip(0, 1)
    return float(left), float(top), float(right), float(bottom)
