"""A threshold for each block of a quadtree, refined by fitting two Gaussians (Liu et al.)."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

GreyImage = NDArray[np.uint8]
Mask = NDArray[np.uint8]
Binariser = Callable[[GreyImage, GreyImage], Mask]  # (grey image, greenness) to a mask in which 1 is plant

GREY_LEVELS = np.arange(256, dtype=np.float64)
MIN_BLOCK_PX = 24
REFIT_COUNT = 2
MIN_SEPARATION = 4.0  # Ashman's D; a block with better separated modes is not subdivided
MIN_CONTRAST = 14  # grey levels between the modes; a block with less contains no stem


class GaussianMixtureFit(NamedTuple):
    threshold: int
    separation: float
    contrast: float


def fit_two_gaussians(block: GreyImage) -> GaussianMixtureFit:
    """Start from Otsu's threshold, then iteratively move it to the intersection of the two classes' Gaussians."""
    histogram = np.bincount(block.ravel(), minlength=len(GREY_LEVELS))
    moments = np.cumsum(histogram * GREY_LEVELS ** np.arange(3)[:, None], axis=1)
    fit = GaussianMixtureFit(int(cv2.threshold(block, 0, 1, cv2.THRESH_OTSU)[0]), 0, 0)
    for _ in range(REFIT_COUNT):
        lower_moments = moments[:, fit.threshold]
        pixel_counts, sums, square_sums = np.column_stack([lower_moments, moments[:, -1] - lower_moments])
        if not pixel_counts.all():
            break
        means = sums / pixel_counts
        variances = 1 + square_sums / pixel_counts - means**2
        candidate_levels = GREY_LEVELS[int(means[0]) : int(np.ceil(means[1])), None]
        log_likelihoods = np.log(pixel_counts / variances**0.5) - (candidate_levels - means) ** 2 / (2 * variances)
        intersection = int(candidate_levels[np.abs(np.diff(log_likelihoods)).argmin(), 0])
        contrast = float(means[1] - means[0])
        fit = GaussianMixtureFit(intersection, contrast / float(variances.mean()) ** 0.5, contrast)
    return fit


def binarise_by_blocks(grey: GreyImage, greenness: GreyImage) -> Mask:
    mask = np.zeros_like(grey)

    def binarise_block(rows: slice, columns: slice, depth: int) -> None:
        block = grey[rows, columns]
        fit = fit_two_gaussians(block)
        if fit.contrast < MIN_CONTRAST:
            return
        if (depth and fit.separation >= MIN_SEPARATION) or min(block.shape) < 2 * MIN_BLOCK_PX:
            mask[rows, columns] = _select_greener_class(block > fit.threshold, greenness[rows, columns])
            return
        for half_rows in _bisect_slice(rows):
            for half_columns in _bisect_slice(columns):
                binarise_block(half_rows, half_columns, depth + 1)

    binarise_block(slice(0, grey.shape[0]), slice(0, grey.shape[1]), 0)
    return mask


def binarise_by_otsu(grey: GreyImage, greenness: GreyImage) -> Mask:
    """Apply one global threshold: the paper's baseline."""
    return _select_greener_class(cv2.threshold(grey, 0, 1, cv2.THRESH_OTSU)[1] > 0, greenness)


def _select_greener_class(is_bright: NDArray[np.bool_], greenness: GreyImage) -> Mask:
    """A stem may be brighter or darker than its background."""
    if is_bright.all() or not is_bright.any():
        return np.zeros(is_bright.shape, np.uint8)
    return np.asarray(is_bright == (greenness[is_bright].mean() >= greenness[~is_bright].mean()), np.uint8)


def _bisect_slice(index_range: slice) -> tuple[slice, slice]:
    midpoint = (index_range.start + index_range.stop) // 2
    return slice(index_range.start, midpoint), slice(midpoint, index_range.stop)
