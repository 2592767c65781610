"""Overlays and charts of calibration results."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from sprayerd.cameras.source import Image
from sprayerd.commissioning.calibration.least_squares import FloatArray
from sprayerd.core.mapping.camera import Camera

Colour = tuple[int, int, int]
DARK_GREY, WHITE, GREY = (30, 30, 30), (255, 255, 255), (190, 190, 190)
BLUE, ORANGE, YELLOW = (190, 110, 0), (0, 120, 235), (80, 235, 255)
OVERLAY_WIDTH_PX = 800
CHART_SIZE_PX = (640, 360)
GRID_STEP_M = 0.1


def draw_text(
    image: Image, text: str, x: float, y: float, colour: Colour = DARK_GREY, font_scale: float = 0.5, anchor: float = 0
) -> None:
    """`anchor` is the fraction of the text width that lies left of `x`."""
    thickness = max(1, round(1.5 * font_scale))
    width_px = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, font_scale, thickness)[0][0]
    origin_px = round(x - anchor * width_px), round(y)
    cv2.putText(image, text, origin_px, cv2.FONT_HERSHEY_SIMPLEX, font_scale, colour, thickness, cv2.LINE_AA)


def draw_polyline(image: Image, points_px: ArrayLike, colour: Colour, thickness: int = 1) -> None:
    cv2.polylines(
        image, [np.rint(np.asarray(points_px, float)).astype(np.int32)], False, colour, thickness, cv2.LINE_AA
    )


def draw_points(image: Image, points_px: ArrayLike, colour: Colour, radius_px: int = 2) -> None:
    for x, y in np.rint(np.asarray(points_px, float)).astype(int).tolist():
        cv2.circle(image, (x, y), radius_px, colour, -1, cv2.LINE_AA)


class GroundOverlay:
    """A camera image resized for display, with drawing methods that take ground coordinates in metres."""

    def __init__(self, image: Image, camera: Camera) -> None:
        self.scale = OVERLAY_WIDTH_PX / image.shape[1]
        self.image = np.asarray(cv2.resize(image, None, fx=self.scale, fy=self.scale), np.uint8)
        self._camera = camera

    def project_to_px(self, points: ArrayLike) -> FloatArray:
        fractions = np.column_stack(self._camera.to_image(np.atleast_1d(np.asarray(points, complex))))
        return np.asarray(np.clip(fractions, -2, 3) * self.image.shape[1::-1] - 0.5)

    def draw_label(self, text: str, point: complex) -> None:
        x, y = self.project_to_px(point)[0]
        cv2.rectangle(
            self.image,
            (round(x) - 4 - 5 * len(text), round(y) - 9),
            (round(x) + 4 + 5 * len(text), round(y) + 9),
            DARK_GREY,
            -1,
        )
        draw_text(self.image, text, x, y + 5, WHITE, anchor=0.5)

    def draw_grid(self) -> None:
        """Draw a 10 cm grid, the boom's centre line, distances ahead of the nozzles, and the principal point."""
        outline = self._camera.outline
        ahead_m, right_m = (
            GRID_STEP_M * np.arange(math.floor(values.min() / GRID_STEP_M), math.ceil(values.max() / GRID_STEP_M) + 1)
            for values in (outline.real, outline.imag)
        )
        intersections = ahead_m[:, None] + 1j * right_m
        for points in (*intersections, *intersections.T):
            draw_polyline(self.image, self.project_to_px(points), YELLOW, 2 if not points.imag.any() else 1)
        label_right_m = outline.imag.mean() - np.ptp(outline.imag) / 4
        for distance_m in ahead_m[np.rint(ahead_m / GRID_STEP_M) % 2 == 0]:
            self.draw_label(f"{distance_m:.1f} m", complex(distance_m, label_right_m))
        lens = self._camera.lens
        x, y = np.array([lens.centre_x, lens.centre_y]) * self.image.shape[1::-1]
        cv2.drawMarker(self.image, (round(x), round(y)), ORANGE, cv2.MARKER_CROSS, 30, 2)


class Chart:
    """A plot whose axes span the values `x` and `y`."""

    def __init__(self, x_title: str, x: ArrayLike, y_title: str, y: ArrayLike) -> None:
        width_px, height_px = CHART_SIZE_PX
        self.image: Image = np.full((height_px, width_px, 3), WHITE, np.uint8)
        x_ticks, y_ticks = _compute_ticks(x), _compute_ticks(y)
        self._x_mapping = (x_ticks[0], x_ticks[-1]), (60, width_px - 25)
        self._y_mapping = (y_ticks[0], y_ticks[-1]), (height_px - 50, 40)
        self._legend_x_px = width_px - 25.0
        for tick in x_ticks:
            self.plot_line([tick, tick], self._y_mapping[0], GREY, 1)
            draw_text(self.image, f"{tick:g}", self._to_px([tick], [0])[0, 0], height_px - 32, anchor=0.5)
        for tick in y_ticks:
            self.plot_line(self._x_mapping[0], [tick, tick], GREY if tick else DARK_GREY, 1)
            draw_text(self.image, f"{tick:g}", 52, self._to_px([0], [tick])[0, 1] + 5, anchor=1)
        draw_text(self.image, x_title, width_px / 2, height_px - 10, anchor=0.5)
        draw_text(self.image, y_title, 10, 22)

    def plot_line(self, x: ArrayLike, y: ArrayLike, colour: Colour, thickness: int = 2) -> None:
        draw_polyline(self.image, self._to_px(x, y), colour, thickness)

    def plot_points(self, x: ArrayLike, y: ArrayLike, colour: Colour) -> None:
        draw_points(self.image, self._to_px(x, y), colour, 5)

    def add_legend(self, text: str, colour: Colour) -> None:
        draw_text(self.image, text, self._legend_x_px, 22, colour, anchor=1)
        self._legend_x_px -= 20 + cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.5, 1)[0][0]

    def _to_px(self, x: ArrayLike, y: ArrayLike) -> FloatArray:
        return np.column_stack(
            [np.interp(np.asarray(x, float), *self._x_mapping), np.interp(np.asarray(y, float), *self._y_mapping)]
        )


def _compute_ticks(values: ArrayLike) -> Sequence[float]:
    array = np.asarray(values, float)
    min_value, max_value = float(array.min()), float(array.max())
    min_step = max(max_value - min_value, 0.01) / 7
    decade = 10.0 ** math.floor(math.log10(min_step))
    step = next(decade * multiplier for multiplier in (1, 2, 5, 10) if decade * multiplier >= min_step)
    return [round(step * n, 9) for n in range(math.floor(min_value / step), math.floor(max_value / step) + 2)]
