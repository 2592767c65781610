"""Classified ground on the Web Mercator pixel grid, which every run and section of a job shares with no origin.

A pixel is a complex number: the real part is east and the imaginary part is south.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

ZOOM = 21  # a pixel is 75 mm at the equator, and 50 mm at 48 degrees
TILE_PX = 256
WORLD_PX = TILE_PX * 2**ZOOM
MAX_LATITUDE_DEG = 85.0
SAMPLE_SPACING_PX = 0.65  # under 1 / sqrt(2), so that a grid at any angle hits every pixel
# Undosed patches grow by this much, so that the dosed pixels around a small one cannot hide it.
UNDOSED_PADDING_PX = 1.5
MAX_SAMPLE_COUNT = 2_000_000
# A cell is its `GroundClass` shifted by QUALITY_BITS, plus a quality: the index of its position's margin of error.
QUALITY_BITS = 5
MARGINS_M = np.array([math.inf, *(0.03 * 1.2 ** np.arange(30, -1, -1))])
SPRAYED_FLAG = 1 << QUALITY_BITS  # in a cell of `to_dosed_cells`
FLAG_BLOCK_PX = 16

Pixels = NDArray[np.complex128]
Cells = NDArray[np.uint8]
Corner = tuple[float, float]


class GroundClass(IntEnum):
    """Where passes overlap, the greater value applies."""

    HELD_OFF = 0
    MISSED = 1
    CLEAN = 2
    SPRAYED = 3


class Patch(NamedTuple):
    """A rectangle of a swath, in fractions of its width and length."""

    ground_class: int
    left: float
    right: float
    start: float
    end: float


class Swath(NamedTuple):
    """The ground between two positions of the boom. It is clean, except for its patches, which are drawn in order."""

    corners: tuple[Corner, Corner, Corner, Corner]  # pixels: start left, start right, end left, end right
    quality: int
    patches: tuple[Patch, ...]

    @property
    def is_valid(self) -> bool:
        """Check this of a swath from another computer."""
        coordinates = [coordinate for corner in self.corners for coordinate in corner]
        return (
            0 <= self.quality < len(MARGINS_M)
            and all(0 <= coordinate <= WORLD_PX for coordinate in coordinates)
            and all(patch[0] in GroundClass and all(0 <= edge <= 1 for edge in patch[1:]) for patch in self.patches)
        )

    def rasterize(self) -> tuple[Pixels, Cells]:
        """Return sample points and their cells, without those that were held off."""
        corners = np.array([complex(*corner) for corner in self.corners])
        width_px, length_px = measure_quad_px(corners)
        row_count, column_count = (math.ceil(size_px / SAMPLE_SPACING_PX) + 1 for size_px in (length_px, width_px))
        if row_count * column_count > MAX_SAMPLE_COUNT:  # a false fix, or the antimeridian
            return corners[:0], np.zeros(0, np.uint8)
        classes = np.full((row_count, column_count), GroundClass.CLEAN, np.uint8)
        for ground_class, left, right, start, end in self.patches:
            padding = UNDOSED_PADDING_PX / SAMPLE_SPACING_PX * (ground_class != GroundClass.SPRAYED)
            classes[_to_slice(start, end, row_count, padding), _to_slice(left, right, column_count, padding)] = (
                ground_class
            )
        is_drawn = classes > GroundClass.HELD_OFF
        cells: Cells = classes[is_drawn] << QUALITY_BITS | np.uint8(self.quality)
        return sample_quad(corners, row_count, column_count)[is_drawn], cells


def get_quality(margin_m: float) -> int:
    """Return the index of the least of MARGINS_M that is at least `margin_m`."""
    return max(0, int(np.count_nonzero(margin_m <= MARGINS_M)) - 1)


def to_dosed_cells(cells: Cells) -> Cells:
    """Return the quality of each clean cell, that plus SPRAYED_FLAG for each sprayed cell, and 0 for the others."""
    min_cell = np.uint8(GroundClass.CLEAN << QUALITY_BITS)
    return np.maximum(cells, min_cell) - min_cell


def to_dosed_tile(cells: Cells) -> Cells:
    """As `to_dosed_cells`, but a block with a clean cell has no SPRAYED_FLAG, since single spots compress poorly."""
    blocks = cells.reshape(TILE_PX // FLAG_BLOCK_PX, FLAG_BLOCK_PX, -1, FLAG_BLOCK_PX)
    has_clean = (blocks >> QUALITY_BITS == GroundClass.CLEAN).any(axis=(1, 3), keepdims=True)
    dosed_cells = to_dosed_cells(blocks)
    return np.where(has_clean, dosed_cells % SPRAYED_FLAG, dosed_cells).ravel()


def measure_quad_px(corners: Pixels) -> tuple[float, float]:
    """Return the greatest width and length."""
    return float(np.abs(corners[1::2] - corners[::2]).max()), float(np.abs(corners[2:] - corners[:2]).max())


def sample_quad(corners: Pixels, row_count: int, column_count: int) -> Pixels:
    """Return the centres of a grid over `corners`, which are ordered as in `Swath`."""
    across, along = (np.arange(column_count) + 0.5) / column_count, (np.arange(row_count) + 0.5) / row_count
    start, end = corners[0] + across * (corners[1] - corners[0]), corners[2] + across * (corners[3] - corners[2])
    return np.asarray(start + along[:, None] * (end - start))


def to_pixels(latitude_deg: ArrayLike, longitude_deg: ArrayLike) -> Pixels:
    latitude_rad = np.radians(np.asarray(latitude_deg, float).clip(-MAX_LATITUDE_DEG, MAX_LATITUDE_DEG))
    northing = np.arcsinh(np.tan(latitude_rad))
    return np.asarray(WORLD_PX * (np.asarray(longitude_deg) / 360 + 0.5 + 1j * (0.5 - northing / math.tau)))


def to_longitude_latitude(x_px: float, y_px: float) -> tuple[float, float]:
    return 360 * (x_px / WORLD_PX - 0.5), math.degrees(math.atan(math.sinh(math.tau * (0.5 - y_px / WORLD_PX))))


def _to_slice(start: float, end: float, count: int, padding: float) -> slice:
    """A patch covers at least one sample."""
    first = min(max(0, round(start * count - padding)), count - 1)
    return slice(first, max(first + 1, round(end * count + padding)))
