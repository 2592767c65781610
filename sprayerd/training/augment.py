"""Geometric and photometric augmentation of images and their boxes."""

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.detectors.detector import Image
from sprayerd.detectors.model.lighting import randomize_lighting


def augment_lighting(image: Image, rng: np.random.Generator) -> Image:
    return np.asarray(randomize_lighting(image, rng), np.uint8)


def build_crop_matrix(
    centre_px: NDArray[np.floating], size_px: tuple[int, int], scale_factors: tuple[float, float], angle_rad: float
) -> NDArray[np.float64]:
    """Return the affine matrix that centres `centre_px` in an output of `size_px`. A negative scale flips."""
    cos, sin = np.cos(angle_rad), np.sin(angle_rad)
    linear = np.diag(scale_factors) @ np.array([[cos, -sin], [sin, cos]])
    return np.column_stack([linear, np.divide(size_px, 2) - linear @ centre_px])


def warp_image(
    image: Image, matrix: NDArray[np.float64], size_px: tuple[int, int], reflect_border: bool = False
) -> Image:
    # OpenCV's origin is the centre of the first pixel; the boxes' origin is its corner.
    pixel_centre_matrix = np.column_stack([matrix[:, :2], matrix[:, 2] + (matrix[:, :2].sum(1) - 1) / 2])
    border = cv2.BORDER_REFLECT if reflect_border else cv2.BORDER_CONSTANT
    return np.asarray(
        cv2.warpAffine(image, pixel_centre_matrix, size_px, borderMode=border, borderValue=(114,) * 3), np.uint8
    )


def transform_boxes(boxes_px: NDArray[np.floating], matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """Transform each box as its inscribed ellipse, which approximates a plant better than the corners do."""
    centres = (boxes_px[:, :2] + boxes_px[:, 2:]) / 2 @ matrix[:, :2].T + matrix[:, 2]
    half_sizes = np.sqrt(((boxes_px[:, 2:] - boxes_px[:, :2]) / 2) ** 2 @ matrix[:, :2].T ** 2)
    return np.hstack([centres - half_sizes, centres + half_sizes])
