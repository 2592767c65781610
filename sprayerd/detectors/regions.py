"""Segmentation of a frame's vegetation into single plants, or into squares along each nozzle's lane."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.datasets.annotations import Box, PlantAnnotation, Polygon
from sprayerd.detectors.detector import Image, View
from sprayerd.detectors.green import GreenDetector
from sprayerd.detectors.plant_detections import compute_map_shape

MAX_LEAF_GAP_M = 0.01  # leaves closer than this belong to one plant
MIN_PLANT_AREA_M2 = 0.5e-4
MIN_PLANT_AREA_PX = 16


class PlantRegion(NamedTuple):
    box: Box
    outline: tuple[Polygon, ...]  # of the green pixels in `box`
    area_px: int


def compute_green_mask(image: Image, view: View) -> NDArray[np.uint8]:
    scores = cv2.resize(GreenDetector().detect(image, view).target, compute_map_shape(image)[::-1])
    return np.asarray(scores >= THRESHOLD_SCORE).astype(np.uint8)


def find_plant_regions(image: Image, view: View) -> list[PlantRegion]:
    """Return the connected green regions in descending order of area."""
    green_mask = compute_green_mask(image, view)
    m_per_px = view.m_per_px * image.shape[1] / green_mask.shape[1]
    gap_px = int(min(MAX_LEAF_GAP_M / m_per_px, len(green_mask) / 16)) | 1
    _, component_labels, stats, _ = cv2.connectedComponentsWithStats(
        cv2.dilate(green_mask, np.ones((gap_px, gap_px), np.uint8))
    )
    min_area_px = _compute_min_area_px(m_per_px)
    regions = []
    for index in 1 + np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= min_area_px):
        left, top, width, height = stats[index, :4].tolist()
        window = np.s_[top : top + height, left : left + width]
        leaf_mask = green_mask[window] & (component_labels[window] == index)
        if (area_px := int(leaf_mask.sum())) >= min_area_px:
            plant = PlantAnnotation.from_mask("", leaf_mask, (left, top), (green_mask.shape[1], green_mask.shape[0]))
            regions.append(PlantRegion(plant.box, plant.outline, area_px))
    return sorted(regions, key=lambda region: -region.area_px)


def find_lane_regions(image: Image, view: View) -> list[PlantRegion]:
    """Return the lane squares in descending order of green area, omitting those below the minimum."""
    green_mask = compute_green_mask(image, view)
    size_px = (green_mask.shape[1], green_mask.shape[0])
    scale_factor = green_mask.shape[1] / image.shape[1]
    regions = []
    for polygon in view.lanes_px:
        if len(polygon) < 3:
            continue
        lane_mask = np.zeros_like(green_mask)
        cv2.fillConvexPoly(lane_mask, np.round(polygon * scale_factor).astype(np.int32), (1,))
        left, top, width, height = cv2.boundingRect(lane_mask)
        if not width:
            continue
        column_count, row_count = max(1, round(width / height)), max(1, round(height / width))
        for row, column in np.ndindex(row_count, column_count):
            x0, x1 = (left + width * boundary // column_count for boundary in (column, column + 1))
            y0, y1 = (top + height * boundary // row_count for boundary in (row, row + 1))
            leaf_mask = green_mask[y0:y1, x0:x1] & lane_mask[y0:y1, x0:x1]
            if (area_px := int(leaf_mask.sum())) >= _compute_min_area_px(view.m_per_px / scale_factor):
                box = (x0 / size_px[0], y0 / size_px[1], x1 / size_px[0], y1 / size_px[1])
                regions.append(
                    PlantRegion(box, PlantAnnotation.from_mask("", leaf_mask, (x0, y0), size_px).outline, area_px)
                )
    return sorted(regions, key=lambda region: -region.area_px)


def _compute_min_area_px(m_per_px: float) -> float:
    return max(MIN_PLANT_AREA_PX, MIN_PLANT_AREA_M2 / m_per_px**2)
