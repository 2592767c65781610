"""Label the cells of a grid as weedy, clean or unscored from bounding boxes."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

WEEDY, CLEAN, UNSCORED = 1, 0, -1
MIN_WEEDY_COVERAGE = 0.2
SAMPLES_PER_SIDE = 400


def compute_cell_coverage(boxes: ArrayLike, row_count: int, column_count: int) -> NDArray[np.float64]:
    """Return the fraction of each cell covered by `boxes`, which are in normalized coordinates."""
    cell_height, cell_width = -(-SAMPLES_PER_SIDE // row_count), -(-SAMPLES_PER_SIDE // column_count)
    canvas = np.zeros((row_count * cell_height, column_count * cell_width), np.uint8)
    edges = np.round(np.reshape(boxes, (-1, 4)).clip(0, 1) * (canvas.shape[::-1] * 2)).astype(int)
    for left, top, right, bottom in edges:
        canvas[top:bottom, left:right] = 1
    covered_counts = (
        canvas.reshape(row_count, cell_height, -1)
        .sum(1, dtype=np.int32)
        .reshape(row_count, column_count, cell_width)
        .sum(2)
    )
    return np.asarray(covered_counts / (cell_height * cell_width))


def compute_cell_labels(boxes: ArrayLike, row_count: int, column_count: int) -> NDArray[np.int8]:
    """A weedy cell contains a box's centre or is 20% covered; a clean one touches no box; the rest are unscored."""
    labels = np.full((row_count, column_count), CLEAN, np.int8)
    cell_boxes = np.reshape(boxes, (-1, 2, 2)) * (column_count, row_count)
    for start, end in cell_boxes.clip(0).round(6):
        (left, top), (right, bottom) = np.floor(start).astype(int), np.ceil(end).astype(int)
        labels[top:bottom, left:right] = UNSCORED
    for column, row in np.floor(cell_boxes.mean(1)).astype(int):
        if 0 <= row < row_count and 0 <= column < column_count:
            labels[row, column] = WEEDY
    labels[compute_cell_coverage(boxes, row_count, column_count) >= MIN_WEEDY_COVERAGE] = WEEDY
    return labels
