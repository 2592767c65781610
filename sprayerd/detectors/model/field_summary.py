"""A summary of the images that a model was trained on, and a frame's distance from it. Importable without torch.

A network describes a frame with one vector, the field descriptor: the mean of an inner feature map. The summary is a
Gaussian over the descriptors of the training images, in varied light.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from sprayerd.detectors.detector import Image
from sprayerd.detectors.model.lighting import randomize_lighting
from sprayerd.errors import SprayerError

Descriptor = NDArray[np.float32]

DESCRIPTOR_OUTPUT_NAME = "field_descriptor"
VIEW_COUNT = 400
MIN_VIEW_FRACTION = 0.7  # of an image's side
FOLD_COUNT = 5
VARIANCE_FLOOR = 0.02  # of a standardized feature; directions in which few images vary would otherwise dominate
LIMIT_FACTOR = 2.0  # the distance with a novelty of 1, over the median distance of held-out training images


class FieldSummary(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    mean: tuple[float, ...] = Field(min_length=1)
    whitening: tuple[tuple[float, ...], ...]  # square; maps a descriptor minus `mean` to a vector of length `novelty`

    @model_validator(mode="after")
    def check_shape(self) -> Self:
        if {len(self.whitening), *map(len, self.whitening)} != {len(self.mean)}:
            raise ValueError(f"whitening must be {len(self.mean)} by {len(self.mean)}, the length of mean")
        return self

    @cached_property
    def _arrays(self) -> tuple[Descriptor, Descriptor]:
        return np.array(self.mean, np.float32), np.array(self.whitening, np.float32)

    def compute_novelty(self, descriptor: Descriptor) -> float:
        """Return the Mahalanobis distance from the training images, scaled so that over 1 is unfamiliar."""
        mean, whitening = self._arrays
        if descriptor.shape != mean.shape:
            raise SprayerError(
                f"the field descriptor must have the summary's shape {mean.shape}, got {descriptor.shape}"
            )
        return float(np.linalg.norm((descriptor - mean) @ whitening))


def summarize_field(describe_image: Callable[[Image], Descriptor], images: Sequence[Image]) -> FieldSummary:
    """Call `describe_image` on VIEW_COUNT random views of `images`, which are in the order of their exposure."""
    rng = np.random.default_rng(0)
    views = (
        _sample_view(images[index * len(images) // VIEW_COUNT], rng, has_random_lighting=index % 3 > 0)
        for index in range(VIEW_COUNT)
    )
    return fit_field_summary(np.array([describe_image(view) for view in views]))


def fit_field_summary(descriptors: NDArray[np.float32]) -> FieldSummary:
    """Adjacent rows are held out together to set the scale, since neighbouring frames of a video are correlated."""
    held_out_distances = []
    for rows in np.array_split(np.arange(len(descriptors)), FOLD_COUNT):
        mean, whitening = _fit_gaussian(np.delete(descriptors, rows, 0))
        held_out_distances += np.linalg.norm((descriptors[rows] - mean) @ whitening, axis=1).tolist()
    mean, whitening = _fit_gaussian(descriptors)
    whitening /= LIMIT_FACTOR * (float(np.median(held_out_distances)) or 1)
    return FieldSummary(mean=mean.round(5).tolist(), whitening=whitening.round(5).tolist())


def _fit_gaussian(descriptors: NDArray[np.float32]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    mean, deviations = descriptors.mean(0, np.float64), descriptors.std(0, np.float64)
    deviations += 0.1 * deviations.mean() + 1e-6  # a channel may be constant
    standardized = (descriptors - mean) / deviations
    variances, directions = np.linalg.eigh(standardized.T @ standardized / len(descriptors))
    return mean, directions / np.sqrt(variances + VARIANCE_FLOOR) / deviations[:, None]


def _sample_view(image: Image, rng: np.random.Generator, has_random_lighting: bool) -> Image:
    height, width = (math.ceil(side * rng.uniform(MIN_VIEW_FRACTION, 1)) for side in image.shape[:2])
    top, left = rng.integers(np.subtract(image.shape[:2], (height, width)) + 1)
    view = np.ascontiguousarray(image[top : top + height, left : left + width][:: rng.choice([-1, 1])])
    return np.asarray(randomize_lighting(view, rng), np.uint8) if has_random_lighting else view
