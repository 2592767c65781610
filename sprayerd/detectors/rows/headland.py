"""Distinguishes a gap in the rows, where spraying continues, from crop that runs in another direction."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.detectors.rows.ground_grid import CoverCounts

# Fractions of the usual cover in the rows.
MAX_REMAINING_COVER, MIN_CROSSING_COVER = 0.6, 0.5
MIN_DISPLACED_FRACTION = 0.4  # of the crop that has left the rows, and appears between them
MIN_CROSSING_TO_WEED_RATIO = 3.0
MIN_CROSSING_OCCUPANCY = 0.6  # the fraction of the view's width over which a crossing row has plants
OCCUPANCY_COLUMN_COUNT = 15


class RowCover(NamedTuple):
    """The plant fraction of the ground in the rows and between them."""

    in_rows: float
    between_rows: float
    row_area_ratio: float  # the area in the rows over the area between them


def measure_row_cover(counts: CoverCounts, in_row: NDArray[np.bool_]) -> RowCover:
    (plant_in, plant_between), (area_in, area_between) = (
        (float(values[in_row].sum()), float(values[~in_row].sum())) for values in counts
    )
    return RowCover(plant_in / (area_in + 1), plant_between / (area_between + 1), area_in / (area_between + 1))


def has_crop_left_rows(cover: RowCover, usual: RowCover) -> bool:
    """True if the rows have emptied, and the ground between them has gained the plants."""
    lost_cover = (usual.in_rows - cover.in_rows) * usual.row_area_ratio
    return (
        cover.in_rows < MAX_REMAINING_COVER * usual.in_rows
        and cover.between_rows - usual.between_rows > MIN_DISPLACED_FRACTION * lost_cover
    )


def find_crossing_bands(counts: CoverCounts, in_row: NDArray[np.bool_], usual: RowCover) -> NDArray[np.bool_]:
    """Return the bands in which plants as dense as the crop span the ground between the rows, and their neighbours."""
    plant, observed = (values * ~in_row for values in counts)
    areas = observed.sum(axis=1) + 1
    is_occupied = cv2.dilate(plant, np.ones((1, OCCUPANCY_COLUMN_COUNT), np.uint8)) > 0
    min_cover = max(MIN_CROSSING_COVER * usual.in_rows, MIN_CROSSING_TO_WEED_RATIO * usual.between_rows)
    is_crossed = (plant.sum(axis=1) > min_cover * areas) & (
        (observed * is_occupied).sum(axis=1) > MIN_CROSSING_OCCUPANCY * areas
    )
    return np.convolve(is_crossed, np.ones(3))[1:-1] > 0
