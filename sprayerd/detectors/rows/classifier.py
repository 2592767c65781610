"""Splits a plant score map into crop and weeds by the rows."""

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE, DetectionResult, ScoreMap
from sprayerd.detectors.rows.ground_grid import GroundGrid
from sprayerd.detectors.rows.lines import LineFinder
from sprayerd.detectors.rows.tracker import RowTracker

# Distances from a row, in half-widths of its canopy. Every plant in the core is crop. So is foliage within the leaf
# range that is joined to the core, or that reaches the canopy and is as large as a crop leaf.
CORE_HALF_WIDTHS, CANOPY_HALF_WIDTHS, LEAF_HALF_WIDTHS = 0.7, 1.0, 2.5
MIN_CORE_M = 0.03
MIN_LEAF_HALF_WIDTHS = 0.5  # the square root of a leaf's area
EDGE_HALF_WIDTHS = 1.5
CENTRE_LINE_M = 0.012  # protected even where no plant is detected
MAX_ROW_DISTANCE_M = 0.8  # ground farther than this from every confirmed row is not classified
CROP_SCORE, CENTRE_LINE_SCORE = np.uint8(255), np.uint8(192)
_KERNEL = np.ones((3, 3), np.uint8)


class RowClassifier:
    """Holds the rows of one camera."""

    def __init__(self) -> None:
        self._tracker = RowTracker()
        self._grid: GroundGrid | None = None

    def classify_plants(self, plant_scores: ScoreMap, grid: GroundGrid, travel_m: float | None) -> DetectionResult:
        """If there are no rows, no pixel is valid. `travel_m` is None for a single image."""
        if grid is not self._grid:
            self._grid, self._finder = grid, LineFinder(grid)
        plant_mask = plant_scores >= THRESHOLD_SCORE
        layout = self._tracker.update_rows(grid, self._finder, grid.count_cover(plant_mask), travel_m)
        if layout is None:
            zeros = np.zeros_like(plant_scores)
            return DetectionResult(zeros, zeros, zeros.view(np.bool_), has_no_rows=True)
        confirmed_distances_m, distances_m = map(grid.to_image, (layout.confirmed_distances_m, layout.distances_m))
        half_width_m = layout.half_width_m
        min_leaf_px = (MIN_LEAF_HALF_WIDTHS * half_width_m) ** 2 / grid.pixel_m2
        in_core = distances_m < max(MIN_CORE_M, CORE_HALF_WIDTHS * half_width_m)
        foliage_mask = plant_mask & (distances_m < LEAF_HALF_WIDTHS * half_width_m)
        crop_mask = (plant_mask & in_core) | _select_components(
            foliage_mask, (in_core, 0), (distances_m < CANOPY_HALF_WIDTHS * half_width_m, min_leaf_px)
        )
        # Foliage that enters the view from a side may belong to a row just outside it.
        side_foliage_mask = plant_mask & ~crop_mask & (grid.side_distances_m < EDGE_HALF_WIDTHS * half_width_m)
        crop_mask |= _select_components(side_foliage_mask, (grid.side_mask, min_leaf_px))
        valid_mask = grid.in_range & (confirmed_distances_m < MAX_ROW_DISTANCE_M)
        if layout.is_crossed.any():
            valid_mask &= grid.to_image(np.broadcast_to(layout.is_crossed[:, None], grid.shape).astype(np.float32)) == 0
        # The dilation covers the crop's faint edge, which a high sensitivity would spray.
        is_excluded = in_core | (cv2.dilate(crop_mask.view(np.uint8), _KERNEL) > 0)
        protect = np.maximum(crop_mask * CROP_SCORE, (confirmed_distances_m < CENTRE_LINE_M) * CENTRE_LINE_SCORE)
        return DetectionResult(plant_scores * (valid_mask & ~is_excluded), protect * grid.in_range, valid_mask)


def _select_components(mask: NDArray[np.bool_], *criteria: tuple[NDArray[np.bool_], float]) -> NDArray[np.bool_]:
    """Return the connected components of `mask` that meet a criterion: a region to overlap, and a minimum area."""
    component_count, label_image = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    labels, is_selected = np.asarray(label_image, np.int32), np.zeros(component_count, bool)
    areas_px = np.bincount(labels[mask], minlength=component_count)
    for region, min_area_px in criteria:
        candidates = labels[mask & region]
        is_selected[candidates[areas_px[candidates] >= min_area_px]] = True
    return np.asarray(is_selected.take(labels))
