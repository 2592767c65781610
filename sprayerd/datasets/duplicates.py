"""Detect near-duplicate images across splits, which inflate validation metrics."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.annotations import LabelledImage
from sprayerd.datasets.images import read_image

THUMBNAIL_PX = 32
FREQUENCY_COUNT = 12
MAX_HAMMING_DISTANCE = 14  # of 143; unrelated images differ in about half
BATCH_SIZE = 256


def find_near_duplicates(
    train: Sequence[LabelledImage], val: Sequence[LabelledImage]
) -> list[tuple[LabelledImage, LabelledImage]]:
    """Return (validation, nearest training) pairs. Every image is decoded, so a corrupt one raises here."""
    train_hashes = np.array([compute_perceptual_hash(labelled_image) for labelled_image in train])
    # Roboflow names each augmented copy of an image NAME.rf.HASH.jpg.
    originals = {
        labelled_image.path.name.partition(".rf.")[0]: labelled_image
        for labelled_image in train
        if ".rf." in labelled_image.path.name
    }
    pairs = []
    for start in range(0, len(val), BATCH_SIZE):
        batch = val[start : start + BATCH_SIZE]
        hamming_distances = (
            train_hashes.shape[1]
            - np.array([compute_perceptual_hash(labelled_image) for labelled_image in batch]) @ train_hashes.T
        ) / 2
        for labelled_image, distances in zip(batch, hamming_distances, strict=True):
            if distances.min() <= MAX_HAMMING_DISTANCE:
                pairs.append((labelled_image, train[distances.argmin()]))
            elif original := originals.get(labelled_image.path.name.partition(".rf.")[0]):
                pairs.append((labelled_image, original))
    return pairs


def compute_perceptual_hash(labelled_image: LabelledImage) -> NDArray[np.float32]:
    """A perceptual hash, as ±1: which of the lowest spatial frequencies are above their median."""
    grey = cv2.cvtColor(read_image(labelled_image.path, min_side_px=2 * THUMBNAIL_PX), cv2.COLOR_BGR2GRAY)
    thumbnail = cv2.resize(grey, (THUMBNAIL_PX, THUMBNAIL_PX), interpolation=cv2.INTER_AREA).astype(np.float32)
    coefficients = np.asarray(cv2.dct(thumbnail), np.float32)[:FREQUENCY_COUNT, :FREQUENCY_COUNT].ravel()[1:]
    return np.where(coefficients > np.median(coefficients), 1, -1).astype(np.float32)
