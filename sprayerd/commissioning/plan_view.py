"""Plan view of the camera footprints and the nozzles, with forward at the top."""

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.commissioning.config_check import ConfigReport

COLUMN_COUNT, ROW_COUNT = 70, 12
IMAGE_WIDTH_PX, BORDER_PX = 1200, 50
CAMERA_SYMBOLS = "123456789abcdefghijklmnopqrstuvw"
CAMERA_BGR = ((200, 130, 30), (40, 150, 230), (90, 170, 60), (170, 80, 160))


def _compute_extent_m(report: ConfigReport) -> tuple[float, float, float, float]:
    """Return the (left, right, back, front) bounds."""
    band_edges = [complex(n.ahead_m, n.right_m + side * n.width_m) for n in report.rig.nozzles for side in (-0.5, 0.5)]
    points = np.concatenate([band_edges, *(footprint.camera.outline for footprint in report.footprints)])
    return points.imag.min(), points.imag.max(), min(0, points.real.min()), points.real.max()


def render_plan_text(report: ConfigReport) -> str:
    left_m, right_m, _, front_m = _compute_extent_m(report)
    across_m = left_m + (np.arange(COLUMN_COUNT) + 0.5) * (right_m - left_m) / COLUMN_COUNT
    ahead_m = (np.arange(ROW_COUNT, 0, -1) - 0.5) * front_m / ROW_COUNT
    symbols = np.full((ROW_COUNT, COLUMN_COUNT), " ")
    for symbol, footprint in zip(CAMERA_SYMBOLS, report.footprints, strict=False):
        x, y = footprint.camera.to_image(ahead_m[:, None] + 1j * across_m)
        is_visible = (abs(x - 0.5) <= 0.5) & (abs(y - 0.5) <= 0.5)
        symbols[is_visible] = np.where(symbols[is_visible] == " ", symbol, "+")
    boom_row = ["-"] * COLUMN_COUNT
    for number, nozzle in enumerate(report.rig.nozzles, 1):
        column = int(np.abs(across_m - nozzle.right_m).argmin())
        boom_row[column] = "X" if number in report.uncovered_nozzles or boom_row[column] == "X" else "o"
    lines = [f"{row_m:5.2f} m {''.join(row)}".rstrip() for row_m, row in zip(ahead_m, symbols, strict=True)]
    axis_labels = f"{left_m:+.2f} m".ljust(COLUMN_COUNT - 8) + f"{right_m:+.2f} m".rjust(8)
    legend = "digit: a camera's view   +: two views   o: nozzle   X: uncovered"
    return "\n".join([*lines, "   boom " + "".join(boom_row), " " * 8 + axis_labels, " " * 8 + legend])


def render_plan_image(report: ConfigReport) -> NDArray[np.uint8]:
    left_m, right_m, back_m, front_m = _compute_extent_m(report)
    px_per_m = (IMAGE_WIDTH_PX - 2 * BORDER_PX) / max(right_m - left_m, front_m - back_m)
    size_px = [round(px_per_m * length_m) + 2 * BORDER_PX for length_m in (front_m - back_m, right_m - left_m)]
    image = np.full((*size_px, 3), 255, np.uint8)

    def project_to_px(point: complex) -> tuple[int, int]:
        return BORDER_PX + round((point.imag - left_m) * px_per_m), BORDER_PX + round((front_m - point.real) * px_per_m)

    def draw_label(text: str, point: complex, y_offset_px: int, colour: tuple[int, int, int]) -> None:
        x, y = project_to_px(point)
        cv2.putText(
            image, text, (x - 4 * len(text), y + y_offset_px), cv2.FONT_HERSHEY_SIMPLEX, 0.45, colour, 1, cv2.LINE_AA
        )

    for index, footprint in enumerate(report.footprints):
        colour, outline = CAMERA_BGR[index % len(CAMERA_BGR)], footprint.camera.outline
        filled = cv2.fillPoly(image.copy(), [np.array([project_to_px(point) for point in outline])], colour)
        cv2.addWeighted(image, 0.7, filled, 0.3, 0, dst=image)
        draw_label(f"camera {index + 1}", outline.mean(), 0, (0, 0, 0))
    label_interval = 1 + len(report.rig.nozzles) // 40
    for number, nozzle in enumerate(report.rig.nozzles, 1):
        colour = (0, 0, 230) if number in report.uncovered_nozzles else (70, 70, 70)
        position = complex(nozzle.ahead_m, nozzle.right_m)
        cv2.line(image, project_to_px(position), project_to_px(complex(front_m, nozzle.right_m)), (190, 190, 190))
        cv2.line(
            image,
            project_to_px(position - 0.47j * nozzle.width_m),
            project_to_px(position + 0.47j * nozzle.width_m),
            colour,
            4,
        )
        if number % label_interval == 0:
            draw_label(str(number), position, 24, colour)
    return image
