"""Render a pass: a top view of the field in strips, with the sprayed area overlaid."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.simulation.field import BARE_START_M, Field, Image
from sprayerd.simulation.score import compute_weed_hits

STRIP_M = 6.0
STRIP_PX = 1500
MAX_STRIPS = 12
SPRAY_BGR, MISSED_BGR = (255, 150, 20), (40, 40, 255)
CAPTION_PX = 40


def draw_pass(field: Field, wet_mask: NDArray[np.bool_], caption: str) -> Image:
    overlay_image = field.image.copy()
    overlay_image[wet_mask] = (0.45 * overlay_image[wet_mask] + 0.55 * np.array(SPRAY_BGR)).astype(np.uint8)
    for (rows, columns), is_hit in zip(field.weeds, compute_weed_hits(field, wet_mask), strict=True):
        if not is_hit:
            radius_px = int(max(np.ptp(rows), np.ptp(columns)) / 2) + 14
            cv2.circle(overlay_image, (int(columns.mean()), int(rows.mean())), radius_px, MISSED_BGR, 4, cv2.LINE_AA)
    # Travel runs left to right, so the boom's left is at the top.
    overlay_image = overlay_image[round(BARE_START_M / field.m_per_px) :].transpose(1, 0, 2)
    strip_px = round(STRIP_M / field.m_per_px)
    image_rows = [np.full((CAPTION_PX, STRIP_PX, 3), 255, np.uint8)]
    cv2.putText(image_rows[0], caption, (10, 28), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (0, 0, 0), 1, cv2.LINE_AA)
    for index in range(min(MAX_STRIPS, math.ceil(overlay_image.shape[1] / strip_px))):
        strip = np.full((len(overlay_image) + 12, strip_px, 3), 255, np.uint8)
        part = overlay_image[:, index * strip_px : (index + 1) * strip_px]
        strip[: len(part), : part.shape[1]] = part
        scale = STRIP_PX / strip_px
        image_rows.append(
            np.asarray(cv2.resize(strip, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), np.uint8)
        )
    return np.vstack(image_rows)
