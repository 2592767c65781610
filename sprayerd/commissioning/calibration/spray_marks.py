"""Detect wet marks on dry concrete or paper."""

import cv2
import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.track import Points

WORKING_WIDTH_PX = 640
DRY_WINDOW_M = 0.25  # larger than any mark in at least one direction, so every window contains dry ground
MIN_DARKENING = 0.12
MIN_MARK_AREA_M2 = 2e-4
MIN_AREA_FRACTION = 0.25  # of the largest mark's area; smaller regions are drips


def find_spray_marks(image: Image, camera: Camera) -> tuple[Points, Points]:
    """Return the centre and the size (length + 1j * width) of each fully visible mark."""
    scale = min(1.0, WORKING_WIDTH_PX / image.shape[1])
    grey = cv2.resize(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    grey, m_per_px = cv2.GaussianBlur(grey, (0, 0), 1.2), camera.m_per_px / scale
    kernel = np.ones((2 * round(DRY_WINDOW_M / m_per_px / 2) + 1,) * 2, np.uint8)
    darkening = 255 - cv2.divide(grey, cv2.morphologyEx(grey, cv2.MORPH_CLOSE, kernel), scale=255)
    otsu_threshold = cv2.threshold(darkening, 0, 255, cv2.THRESH_OTSU)[0]
    wet_mask = darkening > max(otsu_threshold, float(np.median(darkening)) + 255 * MIN_DARKENING)
    label_count, labels, component_stats, _ = cv2.connectedComponentsWithStats(wet_mask.view(np.uint8))
    marks = []
    for label in range(1, label_count):
        left, top, width_px, height_px, area_px = component_stats[label]
        is_inside = left > 0 and top > 0 and left + width_px < wet_mask.shape[1] and top + height_px < wet_mask.shape[0]
        if is_inside and area_px * m_per_px**2 >= MIN_MARK_AREA_M2:
            rows, columns = np.nonzero(labels[top : top + height_px, left : left + width_px] == label)
            x, y = (columns + left + 0.5) / wet_mask.shape[1], (rows + top + 0.5) / wet_mask.shape[0]
            ground_points = camera.to_ground(x, y)
            # A pixel's ground area is proportional to the cube of its depth along the optical axis.
            area_weights = camera.compute_rays(x, y)[:, 2] ** -3
            size = complex(np.ptp(ground_points.real), np.ptp(ground_points.imag))
            marks.append((np.average(ground_points, weights=area_weights), size))
    centres, sizes = np.array(marks, complex).reshape(-1, 2).T
    areas_m2 = sizes.real * sizes.imag
    is_large = areas_m2 >= MIN_AREA_FRACTION * areas_m2.max(initial=0)
    return centres[is_large], sizes[is_large]
