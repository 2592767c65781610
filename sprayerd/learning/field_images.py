"""The images to learn from, at the student's scale, with their plants divided into segments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.image_sequence import ImageSequence
from sprayerd.detectors.dense import compute_input_size_px
from sprayerd.detectors.detector import Detector, Image, View, resize_image
from sprayerd.errors import SprayerError
from sprayerd.learning.taps import Tap
from sprayerd.learning.teacher import PATCH_PX

M_PER_PX = 0.0025  # of the student's input
FEATURE_STRIDE_PX, MASK_STRIDE_PX = 8, 4
THRESHOLD = 0.35  # of a plant score, and of a learned model
MAX_UNTAPPED_IMAGE_COUNT, MAX_TAPPED_IMAGE_COUNT = 60, 200
MAX_TOTAL_AREA_M2 = 110.0  # untapped images are added up to this
MAX_IMAGE_AREA_M2 = 16.0
MIN_SIDE_M = 0.15
SEGMENT_SIDE_CELLS = 6
MAX_TAP_ERROR_CELLS = 3
# Across the long side of a phone's main camera, whose field of view is about 69°.
PHONE_WIDTH_PER_HEIGHT = 1.37


class ImageScale(NamedTuple):
    m_per_px: float | None = None
    phone_height_m: float = 1.0  # used if `m_per_px` is None

    def get_m_per_px(self, size_px: tuple[int, int]) -> float:
        return self.m_per_px or PHONE_WIDTH_PER_HEIGHT * self.phone_height_m / max(size_px)


@dataclass(frozen=True)
class FieldImage:
    index: int  # in the image sequence
    source_size_px: tuple[int, int]
    teacher_pixels: Image  # at the teacher's scale, or the source's if that is coarser
    pixels: Image  # at M_PER_PX
    plant_scores: NDArray[np.float32]  # from 0 to 1, for each mask cell
    # For each mask cell, its connected component and its segment; -1 without a plant.
    component_map: NDArray[np.int32]
    segment_map: NDArray[np.int32]

    @property
    def segment_count(self) -> int:
        return int(self.segment_map.max()) + 1

    @property
    def patch_mask(self) -> NDArray[np.bool_]:
        """The feature cells that contain a plant."""
        row_count, column_count = self.segment_map.shape
        return np.asarray((self.segment_map >= 0).reshape(row_count // 2, 2, column_count // 2, 2).any(axis=(1, 3)))

    def find_plant_cell(self, tap: Tap) -> tuple[int, int] | None:
        """Return the row and column of the plant cell nearest to `tap`, or None if it is too far from every one."""
        cells = np.argwhere(self.segment_map >= 0)
        point = np.array([tap.y_px, tap.x_px]) / self.source_size_px[::-1] * self.segment_map.shape
        distances = np.linalg.norm(cells + 0.5 - point, axis=1)
        if not (distances <= MAX_TAP_ERROR_CELLS).any():
            return None
        row, column = cells[distances.argmin()].tolist()
        return row, column


def load_field_images(
    sequence: ImageSequence, taps: Sequence[Tap], scale: ImageScale, detector: Detector
) -> Iterator[FieldImage]:
    """Yield every tapped image and an even sample of the rest, in sequence order."""
    tapped_indices = {tap.image_index for tap in taps}
    if len(tapped_indices) > MAX_TAPPED_IMAGE_COUNT:
        raise SprayerError(f"taps must be in at most {MAX_TAPPED_IMAGE_COUNT} images, got {len(tapped_indices)}")
    ((_, first_image),) = sequence.read_images([0])
    first_size_px = first_image.shape[1], first_image.shape[0]
    area_m2 = first_size_px[0] * first_size_px[1] * scale.get_m_per_px(first_size_px) ** 2
    sampled_indices = sequence.sample_indices(min(MAX_UNTAPPED_IMAGE_COUNT, max(1, int(MAX_TOTAL_AREA_M2 / area_m2))))
    for index, image in sequence.read_images([*tapped_indices, *sampled_indices]):
        size_px = image.shape[1], image.shape[0]
        for tap in taps:
            if tap.image_index == index:
                tap.check_bounds(sequence.names[index], size_px)
        width_m, height_m = (side_px * scale.get_m_per_px(size_px) for side_px in size_px)
        if width_m * height_m > MAX_IMAGE_AREA_M2 or min(width_m, height_m) < MIN_SIDE_M:
            raise SprayerError(
                f"image {sequence.names[index]} would cover {width_m:.2f} × {height_m:.2f} m, but must be at least "
                f"{MIN_SIDE_M} m on each side and at most {MAX_IMAGE_AREA_M2:g} m²; check --mm-per-px or --height-m"
            )
        yield _prepare_image(index, image, compute_input_size_px(width_m / M_PER_PX, height_m / M_PER_PX), detector)


def _prepare_image(index: int, image: Image, size_px: tuple[int, int], detector: Detector) -> FieldImage:
    pixels = np.asarray(resize_image(image, *size_px), np.uint8)
    width_px, height_px = (side_px * PATCH_PX // FEATURE_STRIDE_PX for side_px in size_px)
    teacher_pixels = (
        np.asarray(resize_image(image, width_px, height_px), np.uint8) if image.shape[1] > width_px else image
    )
    plant_scores = _score_plants(pixels, detector)
    plant_mask = plant_scores >= THRESHOLD
    component_map = np.asarray(cv2.connectedComponents(plant_mask.view(np.uint8))[1], np.int32) - 1
    # A segment is the part of a component within one square of a grid.
    keys = np.column_stack([component_map[plant_mask], np.argwhere(plant_mask) // SEGMENT_SIDE_CELLS])
    segment_map = np.full_like(component_map, -1)
    segment_map[plant_mask] = np.unique(keys, axis=0, return_inverse=True)[1]
    return FieldImage(
        index, (image.shape[1], image.shape[0]), teacher_pixels, pixels, plant_scores, component_map, segment_map
    )


def _score_plants(pixels: Image, detector: Detector) -> NDArray[np.float32]:
    """Return the mean of the detector's scores over four flips, which is less noisy than any one."""
    size = pixels.shape[1] // MASK_STRIDE_PX, pixels.shape[0] // MASK_STRIDE_PX
    total = np.zeros(size[::-1], np.float32)
    for axes in ((), (0,), (1,), (0, 1)):
        scores = detector.detect(np.ascontiguousarray(np.flip(pixels, axes)), View(M_PER_PX)).target
        total += np.flip(cv2.resize(scores, size, interpolation=cv2.INTER_AREA), axes)
    scores = total / np.float32(4 * 255)
    floor = min(float(scores.min()), THRESHOLD)  # `green` gives bare soil a score above 0
    return np.asarray((scores - floor) / (1 - floor), np.float32)
