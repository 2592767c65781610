"""The reference embeddings of a `hash` model, and their coarse-to-fine nearest-neighbour search."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.config.detector import HashConfig, TieRule

GALLERY_KEY = "sprayerd.gallery"


@dataclass(frozen=True)
class Gallery:
    codes: NDArray[np.uint8]  # entries × bytes; zero columns without a hash layer
    features: NDArray[np.float16]  # entries × dimensions; rows have unit norm
    labels: NDArray[np.int64]  # class indices

    @classmethod
    def from_features(cls, features: NDArray[np.float32], codes: NDArray[np.uint8], labels: Sequence[int]) -> Gallery:
        return cls(codes, features.astype(np.float16), np.array(labels, np.int64))

    @classmethod
    def from_base64(cls, text: str) -> Gallery:
        buffer = io.BytesIO(base64.b64decode(text))
        gallery = cls(np.load(buffer), np.load(buffer), np.load(buffer))
        code_count, feature_count, label_count = len(gallery.codes), len(gallery.features), len(gallery.labels)
        if not code_count == feature_count == label_count > 0:
            raise ValueError(
                f"arrays must have equal, nonzero lengths: {code_count=}, {feature_count=}, {label_count=}"
            )
        return gallery

    def to_base64(self) -> str:
        buffer = io.BytesIO()
        for array in (self.codes, self.features, self.labels):
            np.save(buffer, array)
        return base64.b64encode(buffer.getvalue()).decode()

    def __add__(self, other: Gallery) -> Gallery:
        return Gallery(
            np.concatenate([self.codes, other.codes]),
            np.concatenate([self.features, other.features]),
            np.concatenate([self.labels, other.labels]),
        )

    def find_best_match(
        self, feature: NDArray[np.float32], code: NDArray[np.uint8], config: HashConfig
    ) -> tuple[int, float]:
        """Return the majority label of the nearest neighbours, and the distance to its nearest entry."""
        shortlist = np.arange(len(self.labels))
        if code.size and len(shortlist) > config.shortlist:
            _, nearest_indices = cv2.batchDistance(
                code[None], self.codes, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=config.shortlist
            )
            shortlist = np.asarray(nearest_indices[0], np.int64)
        distances = np.linalg.norm(self.features[shortlist] - feature, axis=1)
        neighbour_indices = np.argsort(distances, kind="stable")[: config.voters]
        ranked_labels = self.labels[shortlist[neighbour_indices]].tolist()
        best_label = select_majority_label(ranked_labels, config.tie_rule)
        return best_label, float(distances[neighbour_indices[ranked_labels.index(best_label)]])


def select_majority_label(ranked_labels: Sequence[int], tie_rule: TieRule) -> int:
    """Return the most frequent of `ranked_labels`, which are in ascending order of distance."""
    counts = Counter(ranked_labels)
    max_count = max(counts.values())
    tied_labels = [label for label, count in counts.items() if count == max_count]  # in order of their best rank
    if tie_rule == "best_rank":
        return tied_labels[0]
    return min(tied_labels, key=lambda label: sum(rank for rank, other in enumerate(ranked_labels) if other == label))
