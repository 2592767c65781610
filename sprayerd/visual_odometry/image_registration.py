"""Matches tiles of the ground between two views. Positions are complex: column + 1j * row."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from sprayerd.core.odometry.track import Points
from sprayerd.visual_odometry.birds_eye_view import MID_GREY, FloatValues, Uint8Image

TILE_CELLS = 16
TILE_GRID = 8, 6  # columns and rows, spread over the overlap of the two views
# A tile matches if its residual is below this fraction of its contrast. Unrelated ground gives 1.4.
MAX_MISMATCH = 0.85
MIN_CONTRAST = 14  # grey levels of the view
MIN_EIGENVALUE = 0.01  # of a tile's gradient matrix; rejects furrows, which show no motion along their length
MIN_TILE_COUNT = 8
MIN_SUPPORT = 0.3  # fraction of the tiles that have contrast
MIN_SUPPORT_RATIO = 1.5  # of the best displacement to any other
SEARCH_PEAK_COUNT = 3
PEAK_CELLS = 4
MAX_DOWN_FRACTION = 0.7  # of the view's length
MAX_RIGHT_FRACTION = 0.25
# Minimum ratio of the soil's displacement to that of a higher layer: stubble or leaves.
MIN_LAYER_RATIO = 0.6
_TERMINATION_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.02)
_COLUMN_FRACTIONS, _ROW_FRACTIONS = (
    fractions.ravel() for fractions in np.meshgrid(*(np.linspace(0, 1, count) for count in TILE_GRID))
)


CellPredictor = Callable[[Points], Points]  # from positions in the old view to those expected in the new one


class TileMatches(NamedTuple):
    starts: Points
    ends: Points
    shift: complex  # the median
    support: float


class GroundMatcher:
    def __init__(self, valid_mask: Uint8Image) -> None:
        self._shape = row_count, column_count = valid_mask.shape
        self.set_valid_mask(valid_mask)
        self._centre = complex(column_count - 1, row_count - 1) / 2
        self._dft_shape = cv2.getOptimalDFTSize(int(row_count * 1.75)), cv2.getOptimalDFTSize(int(column_count * 1.3))

    def set_valid_mask(self, valid_mask: Uint8Image) -> None:
        """Only tiles that lie wholly within `valid_mask` are matched."""
        kernel = np.ones((TILE_CELLS + 1, TILE_CELLS + 1), np.uint8)
        self._valid_mask, self._valid_centres = valid_mask, cv2.erode(valid_mask, kernel, borderValue=(0,)) > 0

    def match_tiles(
        self, old_view: MatLike, new_view: MatLike, predict_cells: CellPredictor, shift: complex | None = None
    ) -> TileMatches | None:
        """Refine the prediction, which must be right to about two cells. `shift` replaces its motion at the centre."""
        predicted_shift = complex(predict_cells(np.array([self._centre]))[0]) - self._centre
        shift = predicted_shift if shift is None else shift
        tiles = self._select_tiles(shift)
        if len(tiles) < MIN_TILE_COUNT:
            return None
        # A blank view has no gradient to move a tile from its expected position, so both views need contrast.
        old_contrast = _measure_contrast(old_view, tiles)
        tile_contrast = np.minimum(old_contrast, _measure_contrast(new_view, tiles + shift))
        tiles, tile_contrast = tiles[old_contrast >= MIN_CONTRAST], tile_contrast[old_contrast >= MIN_CONTRAST]
        if len(tiles) < MIN_TILE_COUNT:
            return None
        flow = predict_cells(tiles) - tiles + (shift - predicted_shift)
        # Bilinear interpolation shifts a tile by a sine of its fractional position, which would bias the yaw by 10%.
        # The shifts of its two ends cancel if the midpoint between them is a quarter cell off the grid.
        tiles = tiles + ((0.25 - flow.view(float) / 2) % 0.5).view(complex)
        points, status, mismatch = cv2.calcOpticalFlowPyrLK(
            old_view,
            new_view,
            tiles.astype(np.complex64).view(np.float32).reshape(-1, 2),
            (tiles + flow).astype(np.complex64).view(np.float32).reshape(-1, 2),
            winSize=(TILE_CELLS, TILE_CELLS),
            maxLevel=0,
            criteria=_TERMINATION_CRITERIA,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
            minEigThreshold=MIN_EIGENVALUE,
        )
        is_matched = (status.ravel() > 0) & (mismatch.ravel() < MAX_MISMATCH * tile_contrast)
        starts, ends = tiles[is_matched], points.view(np.complex64).ravel()[is_matched].astype(complex)
        if len(starts) < max(MIN_TILE_COUNT, MIN_SUPPORT * len(tiles)):
            return None
        flow = ends - starts
        shift = complex(compute_median(flow.real), compute_median(flow.imag))
        return TileMatches(starts, ends, shift, len(starts) / len(tiles))

    def search_matches(
        self, old_view: MatLike, new_view: MatLike, predict_cells: CellPredictor, min_shift_cells: float
    ) -> TileMatches | None:
        """Return None unless one displacement of at least `min_shift_cells` is unambiguous."""
        candidates = [
            matches
            for peak in self._find_peaks(old_view, new_view)
            if abs(peak) >= min_shift_cells and (matches := self.match_tiles(old_view, new_view, predict_cells, peak))
        ]
        best_support = max((matches.support for matches in candidates), default=0)
        candidates = [matches for matches in candidates if matches.support * MIN_SUPPORT_RATIO > best_support]
        # The lowest of several layers moves least, in the same direction as the others.
        lowest = min(candidates, key=lambda matches: abs(matches.shift), default=None)
        if lowest is None or not all(_is_higher_layer(other.shift, lowest.shift) for other in candidates):
            return None
        return lowest

    def _find_peaks(self, old_view: MatLike, new_view: MatLike) -> Iterator[complex]:
        """Yield the integer displacements at the cross-correlation peaks, forward or backward."""
        row_count, column_count = self._shape
        spectra = []
        for view in (new_view, old_view):
            padded = np.zeros(self._dft_shape, np.float32)
            padded[:row_count, :column_count] = (view.astype(np.float32) - MID_GREY) * self._valid_mask
            spectra.append(cv2.dft(padded))
        correlation = cv2.idft(cv2.mulSpectrums(spectra[0], spectra[1], 0, conjB=True), flags=cv2.DFT_REAL_OUTPUT)
        max_down, max_right = int(row_count * MAX_DOWN_FRACTION), int(column_count * MAX_RIGHT_FRACTION)
        down_shifts = np.arange(-max_down, max_down + 1)
        correlation = np.roll(correlation, (max_down, max_right), (0, 1))[: len(down_shifts), : 2 * max_right + 1]
        correlation = correlation / np.sqrt(row_count - np.abs(down_shifts))[:, None]  # normalize for the overlap
        for _ in range(SEARCH_PEAK_COUNT):
            row, column = divmod(int(correlation.argmax()), correlation.shape[1])
            yield complex(column - max_right, row - max_down)
            correlation[
                max(0, row - PEAK_CELLS) : row + PEAK_CELLS + 1, max(0, column - PEAK_CELLS) : column + PEAK_CELLS + 1
            ] = -np.inf

    def _select_tiles(self, shift: complex) -> Points:
        offsets, positions = (round(shift.real), round(shift.imag)), []
        for size, offset, fractions in zip(
            self._shape[::-1], offsets, (_COLUMN_FRACTIONS, _ROW_FRACTIONS), strict=True
        ):
            start, stop = TILE_CELLS // 2 + 2 + max(0, -offset), size - TILE_CELLS // 2 - 3 - max(0, offset)
            if stop <= start + TILE_CELLS:
                return np.zeros(0, complex)
            positions.append((start + fractions * (stop - start)).astype(np.intp))
        columns, rows = positions
        is_valid = self._valid_centres[rows, columns] & self._valid_centres[rows + offsets[1], columns + offsets[0]]
        return np.asarray((columns + 1j * rows)[is_valid])


def _measure_contrast(view: MatLike, tiles: Points) -> FloatValues:
    contrast = cv2.blur(cv2.convertScaleAbs(view, beta=-MID_GREY), (TILE_CELLS, TILE_CELLS))
    return np.asarray(contrast[tiles.imag.astype(np.intp), tiles.real.astype(np.intp)], float)


def _is_higher_layer(shift: complex, lowest_shift: complex) -> bool:
    if abs(shift - lowest_shift) <= PEAK_CELLS / 2:
        return True
    ratio = lowest_shift / shift
    return ratio.real >= MIN_LAYER_RATIO and abs(ratio.imag * shift) <= PEAK_CELLS / 2


def compute_median(values: FloatValues) -> float:
    """Several times faster than `np.median` for small arrays."""
    sorted_values = np.sort(values)
    return float(sorted_values[len(values) // 2] + sorted_values[(len(values) - 1) // 2]) / 2
