"""Printable sheets: a chessboard with a scale ruler, and a green marker for the timing passes."""

from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from sprayerd.cameras.source import Image
from sprayerd.commissioning.calibration.chessboard import MIN_SQUARE_MM, Chessboard
from sprayerd.commissioning.drawing import draw_text
from sprayerd.errors import SprayerError

PAPER_SIZES_MM = {"a4": (297, 210), "letter": (279, 216), "a3": (420, 297), "tabloid": (432, 279), "a2": (594, 420)}
PX_PER_MM = 5
BORDER_MM = 17  # white margin that contains the text; printers leave about 5 mm of it blank
RULER_MM = 200
MARKER_MM = (200, 120)
BLACK, GREEN = (0, 0, 0), (60, 170, 40)


def select_board(paper: str, corners: str, square_mm: int | None) -> Chessboard:
    """If `square_mm` is None, use the largest multiple of 5 mm that fits the paper."""
    if paper not in PAPER_SIZES_MM:
        raise SprayerError(f"paper must be one of {', '.join(PAPER_SIZES_MM)}, got {paper!r}")
    board = Chessboard.parse(corners, MIN_SQUARE_MM)
    long_side_mm, short_side_mm = (side_mm - 2 * BORDER_MM for side_mm in PAPER_SIZES_MM[paper])
    max_square_mm = min(long_side_mm // (board.column_count + 1), short_side_mm // (board.row_count + 1))
    if (square_mm or MIN_SQUARE_MM) > max_square_mm:
        raise SprayerError(f"--square-mm must be at most {max_square_mm} for a {board} board on {paper} paper")
    return Chessboard.parse(corners, square_mm or max_square_mm // 5 * 5)


def compute_print_scale(ruler_mm: float | None) -> float:
    scale = (RULER_MM if ruler_mm is None else ruler_mm) / RULER_MM
    if not 0.5 <= scale <= 2:
        raise SprayerError(f"ruler length must be {RULER_MM // 2} to {2 * RULER_MM} mm, got {ruler_mm}")
    return scale


def write_sheets(path: Path, paper: str, board: Chessboard) -> None:
    write_pdf(path, [_render_board_page(paper, board), _render_marker_page(paper)])


def write_pdf(path: Path, pages: list[Image]) -> None:
    """A page without colour is stored as bilevel, which is lossless."""
    images = [PIL.Image.fromarray(page[..., ::-1].copy()) for page in pages]
    first, *others = (
        image if np.ptp(page, axis=2).any() else image.convert("1", dither=PIL.Image.Dither.NONE)
        for page, image in zip(pages, images, strict=True)
    )
    first.save(path, "PDF", resolution=25.4 * PX_PER_MM, save_all=True, append_images=others)


def _render_board_page(paper: str, board: Chessboard) -> Image:
    square_mm = round(1000 * board.square_m)
    page = render_blank_page(
        paper, f"--board {board} --square-mm {square_mm}     Print at 100%. Long side along the boom."
    )
    is_white = np.indices((board.row_count + 1, board.column_count + 1)).sum(axis=0) % 2
    _get_centre_region(page, np.array(is_white.shape[::-1]) * square_mm)[:] = (
        255 * is_white.repeat(square_mm * PX_PER_MM, 0).repeat(square_mm * PX_PER_MM, 1)[..., None]
    )
    return page


def _render_marker_page(paper: str) -> Image:
    page = render_blank_page(
        paper, f"Timing marker, {MARKER_MM[0]} mm. Drive along the long side. Measure from the middle line."
    )
    patch = _get_centre_region(page, np.array(MARKER_MM))
    centre_px = page.shape[1] // 2
    cv2.line(page, (centre_px, 20 * PX_PER_MM), (centre_px, page.shape[0] - 20 * PX_PER_MM), BLACK, 3)
    patch[:] = GREEN
    return page


def _get_centre_region(page: Image, size_mm: NDArray[np.int_]) -> Image:
    left, top = (np.array(page.shape[1::-1]) - size_mm * PX_PER_MM) // 2
    return page[top : top + size_mm[1] * PX_PER_MM, left : left + size_mm[0] * PX_PER_MM]


def render_blank_page(paper: str, title: str) -> Image:
    """Draw the title, a ruler, and an alignment tick at the centre of each edge."""
    width_px, height_px = (PX_PER_MM * side_mm for side_mm in PAPER_SIZES_MM[paper])
    page = np.full((height_px, width_px, 3), 255, np.uint8)
    edge_px, tick_px = 6 * PX_PER_MM, 2 * PX_PER_MM
    draw_text(page, title, width_px / 2, edge_px + tick_px + 18, BLACK, 0.7, anchor=0.5)
    page[edge_px : edge_px + tick_px, width_px // 2 - 1 : width_px // 2 + 1] = 0
    for start_px in (edge_px, width_px - edge_px - tick_px):
        page[height_px // 2 - 1 : height_px // 2 + 1, start_px : start_px + tick_px] = 0
    left_px, baseline_px = (width_px - RULER_MM * PX_PER_MM) // 2, height_px - edge_px
    page[baseline_px - 2 : baseline_px, left_px : left_px + RULER_MM * PX_PER_MM] = 0
    for offset_mm in range(0, RULER_MM + 1, 10):
        x, length_px = left_px + offset_mm * PX_PER_MM, tick_px * (1 if offset_mm % 100 else 2)
        page[baseline_px - length_px : baseline_px, x - 1 : x + 1] = 0
    draw_text(page, "Must be", left_px - 10, baseline_px, BLACK, 0.7, anchor=1)
    draw_text(page, f"{RULER_MM} mm", left_px + RULER_MM * PX_PER_MM + 10, baseline_px, BLACK, 0.7)
    return page
