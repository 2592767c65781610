"""Simulation of the area that a boom of narrow nozzles sprays, given an image's score maps."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE, ScoreMap
from sprayerd.core.mapping.spans import MAX_CROP_TO_WEED_RATIO
from sprayerd.training.dense.samples import SegmentationSample

# At 2.5 mm per pixel, these are the planner's default cell size and margin, and 4 cm lanes.
CELL_PX = 2
LANE_CELLS = 8
MARGIN_CELLS = 2


class SprayMetrics(NamedTuple):
    weeds_hit: float  # fraction of weeds that are at least half sprayed
    crop_wetted: float  # fractions of area
    bare_wetted: float


class LaneAreas:
    """The weed, crop and soil areas of one image, per lane and row."""

    def __init__(self, sample: SegmentationSample, is_weed: NDArray[np.bool_], min_weed_area_px: float = 0) -> None:
        height, width = sample.image.shape[:2]
        self._grid_size = max(1, round(width / CELL_PX / LANE_CELLS)), max(1, round(height / CELL_PX))
        bare, crop = np.ones((height, width), np.float32), np.zeros((height, width), np.float32)
        self._weeds = []
        for plant in sample.plants:
            layer = np.zeros_like(crop) if is_weed[plant.label] else crop
            layer[plant.box][plant.mask > 0], bare[plant.box][plant.mask > 0] = 1, 0
            if is_weed[plant.label] and plant.area_px >= min_weed_area_px:
                self._weeds.append(self._resample_to_lanes(layer))
        self._crop, self._bare = self._resample_to_lanes(crop), self._resample_to_lanes(bare)

    def _resample_to_lanes(self, mask: Any) -> NDArray[np.float32]:
        return np.asarray(cv2.resize(mask, self._grid_size, interpolation=cv2.INTER_AREA), np.float32)

    def _threshold_cells(self, scores: ScoreMap) -> NDArray[np.bool_]:
        return np.asarray(cv2.resize(scores, (self._grid_size[0] * LANE_CELLS, self._grid_size[1])) >= THRESHOLD_SCORE)

    def count_sprayed(self, target: ScoreMap, protect: ScoreMap) -> NDArray[np.float64]:
        """Return (sprayed, total) rows for weed count, crop area and bare ground area."""
        weed_cells = self._threshold_cells(target)
        weed, crop = (
            self._resample_to_lanes(cells.astype(np.float32))
            for cells in (weed_cells, self._threshold_cells(protect) & ~weed_cells)
        )
        is_allowed = crop <= MAX_CROP_TO_WEED_RATIO * weed
        is_requested = (is_allowed & (weed > 0)).view(np.uint8)
        is_sprayed = is_allowed & (cv2.dilate(is_requested, np.ones((2 * MARGIN_CELLS + 1, 1), np.uint8)) > 0)
        hit_count = sum(2 * areas[is_sprayed].sum() >= areas.sum() for areas in self._weeds)
        area_rows = [(areas[is_sprayed].sum(), areas.sum()) for areas in (self._crop, self._bare)]
        return np.array([(hit_count, len(self._weeds)), *area_rows])


def compute_spray_metrics(lane_areas: Sequence[LaneAreas], scores: Iterable[tuple[ScoreMap, ScoreMap]]) -> SprayMetrics:
    sprayed, totals = np.sum([areas.count_sprayed(*maps) for areas, maps in zip(lane_areas, scores, strict=True)], 0).T
    return SprayMetrics(*(sprayed / totals.clip(1e-9)).tolist())
