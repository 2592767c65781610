"""Anchor shapes of the region proposal network, as rows of width and height in pixels."""

import cv2
import numpy as np
from numpy.typing import NDArray

DEFAULT_SIDES_PX = (128, 256, 512)  # from the original Faster R-CNN
DEFAULT_RATIOS = (0.5, 1, 2)
PAPER_RATIOS = (1, 2)  # height over width
PAPER_SIDE_COUNT = 4
FITTED_ANCHOR_COUNT = 9


def build_default_anchors() -> NDArray[np.float32]:
    return _build_anchor_shapes(np.array(DEFAULT_SIDES_PX), DEFAULT_RATIOS)


def fit_anchors(sizes_px: NDArray[np.floating], use_paper_settings: bool) -> NDArray[np.float32]:
    """Run k-means on the log box sizes. The paper fixes the ratios and clusters only the sides."""
    log_sizes = np.log(np.maximum(sizes_px, 2))
    if use_paper_settings:
        return _build_anchor_shapes(
            np.exp(_find_cluster_centres(log_sizes.mean(1, keepdims=True), PAPER_SIDE_COUNT)).ravel(), PAPER_RATIOS
        )
    return np.exp(_find_cluster_centres(log_sizes, FITTED_ANCHOR_COUNT))


def _build_anchor_shapes(sides_px: NDArray[np.floating], ratios: tuple[float, ...]) -> NDArray[np.float32]:
    return np.array([(side / ratio**0.5, side * ratio**0.5) for side in sides_px for ratio in ratios], np.float32)


def _find_cluster_centres(points: NDArray[np.floating], cluster_count: int) -> NDArray[np.float32]:
    sorted_points = np.tile(points[np.argsort(points.sum(1))], (-(-cluster_count // len(points)), 1)).astype(np.float32)
    # Initialising from size quantiles is deterministic, which resuming from a checkpoint requires.
    initial_labels = (np.arange(len(sorted_points)) * cluster_count // len(sorted_points)).astype(np.int32)[:, None]
    termination_criteria = (cv2.TERM_CRITERIA_MAX_ITER, 50, 0.0)
    cv2.setRNGSeed(0)
    return np.asarray(
        cv2.kmeans(
            sorted_points, cluster_count, initial_labels, termination_criteria, 1, cv2.KMEANS_USE_INITIAL_LABELS
        )[2],
        np.float32,
    )
