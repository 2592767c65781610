"""The report's map, as the parts of an SVG drawing whose units are metres."""

import base64
import cmath
import math
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from sprayerd.core.odometry.track import Points

# A layer with more shapes than this slows a browser, so it is rasterized.
MAX_VECTOR_SHAPE_COUNT = 40_000
SHAPES_PER_PATH = 64  # a browser skips a path that is off screen
RASTER_SIZE_PX = 3000
SUBPIXEL_BITS = 4
MARGIN_FRACTION, MIN_MARGIN_M = 0.03, 1.0
MIN_ASPECT_RATIO = 0.22  # height over width


class SvgLayer(NamedTuple):
    label: str
    colour: str
    paths: Sequence[str] = ()  # SVG path data
    png_base64: str = ""  # set instead of `paths` for a rasterized layer


class SvgCanvas:
    def __init__(self, shapes: Sequence[Points]) -> None:
        """Align the principal axis of `shapes` with the page width, with north as near to the top as that allows."""
        points = np.concatenate([np.zeros(0, complex), *(shape.ravel() for shape in shapes)])
        points = points if len(points) else np.zeros(1, complex)
        self._centre = complex(points.mean())
        principal_axis_rad = cmath.phase(complex(((points - self._centre) ** 2).mean())) / 2
        self._rotation = cmath.rect(1, -principal_axis_rad - (math.pi if principal_axis_rad < -1e-6 else 0))
        self.north_deg = math.degrees(cmath.phase(self._rotation)) + 90  # clockwise from the top of the page
        page_points = self._transform_points(points)
        margin_m = max(MIN_MARGIN_M, MARGIN_FRACTION * float(np.ptp(page_points.real)))
        self.width_m = float(np.ptp(page_points.real)) + 2 * margin_m
        self.height_m = max(float(np.ptp(page_points.imag)) + 2 * margin_m, MIN_ASPECT_RATIO * self.width_m)
        self.left_m = float(page_points.real.min()) - margin_m
        self.top_m = float(page_points.imag.min() + page_points.imag.max() - self.height_m) / 2
        # The map zooms toward this point, since the centre of its bounds may be blank.
        distances_m = np.abs(page_points - complex(self.left_m + self.width_m / 2, self.top_m + self.height_m / 2))
        self.focus = complex(page_points[distances_m.argmin()])

    def draw_quads(self, label: str, colour: str, corners: Points) -> SvgLayer:
        page_points = self._transform_points(corners)
        if len(page_points) <= MAX_VECTOR_SHAPE_COUNT:
            rows = np.stack([page_points.real, page_points.imag], axis=-1).reshape(-1, 8).tolist()
            template = "M" + " ".join(["%.3f"] * 8) + "z"
            batches = batched((template % tuple(row) for row in rows), SHAPES_PER_PATH, strict=False)
            return SvgLayer(label, colour, ["".join(batch) for batch in batches])
        px_per_m = RASTER_SIZE_PX / max(self.width_m, self.height_m)
        mask = np.zeros((round(self.height_m * px_per_m), round(self.width_m * px_per_m)), np.uint8)
        page_points -= complex(self.left_m, self.top_m)
        page_points *= px_per_m * 2**SUBPIXEL_BITS
        quads = np.stack([page_points.real.astype(np.int32), page_points.imag.astype(np.int32)], axis=-1)
        # Most spots of a large field are under a pixel across, and their corners alone draw them.
        is_small = np.abs(page_points[:, :2] - page_points[:, 2:]).max(axis=1) < 2**SUBPIXEL_BITS
        x, y = (quads[is_small].reshape(-1, 2) + 2 ** (SUBPIXEL_BITS - 1) >> SUBPIXEL_BITS).T
        is_inside = (x >= 0) & (x < mask.shape[1]) & (y >= 0) & (y < mask.shape[0])
        mask[y[is_inside], x[is_inside]] = 255
        for quad in quads[~is_small]:
            cv2.fillConvexPoly(mask, quad, (255,), shift=SUBPIXEL_BITS)
        image = cv2.merge([*(np.full_like(mask, level) for level in bytes.fromhex(colour[1:])[::-1]), mask])
        png = cv2.imencode(".png", image, [cv2.IMWRITE_PNG_COMPRESSION, 4])[1]
        return SvgLayer(label, colour, png_base64=base64.b64encode(png.tobytes()).decode())

    def draw_polygon(self, label: str, colour: str, geometry: BaseGeometry) -> SvgLayer:
        rings = []
        for ring in shapely.get_rings(shapely.get_parts(geometry)):
            page_points = self._transform_points(shapely.get_coordinates(ring) @ np.array([1, 1j]))
            rings.append("M" + " ".join(f"{point.real:.2f} {point.imag:.2f}" for point in page_points.tolist()) + "z")
        return SvgLayer(label, colour, rings)

    def _transform_points(self, points: Points) -> Points:
        """On the map and on the page alike, the imaginary axis is 90° clockwise from the real one."""
        return np.asarray((points - self._centre) * self._rotation)
