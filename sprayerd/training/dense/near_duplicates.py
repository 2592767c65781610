"""Counting of near-duplicate images, such as video frames from a stationary or slow rig."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.training.dense.samples import SegmentationSample

THUMBNAIL_PX = 32
MIN_DUPLICATE_CORRELATION = 0.6
NEIGHBOUR_COUNT = 40  # in each direction; a video's frames are adjacent in sorted order


def count_near_duplicates(samples: Sequence[SegmentationSample]) -> NDArray[np.int64]:
    """Return the number of near-duplicates of each sample, including itself."""
    thumbnails = np.array([_compute_thumbnail(sample) for sample in samples])
    counts = np.ones(len(samples), np.int64)
    for offset in range(1, min(NEIGHBOUR_COUNT + 1, len(samples))):
        is_duplicate = np.einsum("ij,ij->i", thumbnails[offset:], thumbnails[:-offset]) > MIN_DUPLICATE_CORRELATION
        counts[offset:] += is_duplicate
        counts[:-offset] += is_duplicate
    return counts


def _compute_thumbnail(sample: SegmentationSample) -> NDArray[np.float32]:
    """Return a unit-norm vector, high-pass filtered to remove shading that is common to one camera's images."""
    downsampled = cv2.resize(sample.image, (THUMBNAIL_PX, THUMBNAIL_PX), interpolation=cv2.INTER_AREA)
    grey = cv2.cvtColor(downsampled, cv2.COLOR_BGR2GRAY).astype(np.float32)
    detail = (grey - cv2.blur(grey, (9, 9))).ravel()
    return np.asarray(detail / (np.linalg.norm(detail) + 1e-6), np.float32)
