"""Removes the targets that are smaller than the minimum weed size from one observation's votes."""

import cv2
import numpy as np

from sprayerd.core.mapping.projection import Grid, VotePatch

_KERNEL = np.ones((3, 3), np.uint8)


def suppress_small_targets(patch: VotePatch | None, grid: Grid, min_size_m: float) -> VotePatch | None:
    """A target's size is its length along or across the track, whichever is greater."""
    if patch is None or not min_size_m:
        return patch
    votes = patch.target
    labels, stats = (
        np.asarray(values, np.int32) for values in cv2.connectedComponentsWithStats((votes > 0).view(np.uint8))[1:3]
    )
    sizes_m = np.maximum(stats[:, cv2.CC_STAT_WIDTH] * grid.column_m, stats[:, cv2.CC_STAT_HEIGHT] * grid.cell_m)
    is_small = sizes_m < min_size_m - 1e-9
    is_small[0] = False
    if not is_small.any():
        return patch
    # The erosion discards single zero votes, which are scores at the threshold and not unobserved ground.
    unobserved = cv2.erode(np.pad(votes == 0, 2, constant_values=True).view(np.uint8), _KERNEL)
    is_truncated = np.zeros_like(is_small)
    is_truncated[labels[cv2.dilate(unobserved, _KERNEL, iterations=2)[2:-2, 2:-2] > 0]] = True
    # A truncated target may be part of a large weed. It gets the weakest positive vote, which any other view overrides.
    small_votes = np.where(is_truncated[labels], np.int16(1), -votes)
    filtered = np.where(is_small[labels], small_votes, votes)
    return patch._replace(target=filtered)
