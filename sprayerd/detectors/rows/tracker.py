"""Follows one camera's crop rows from frame to frame.

The operator steers along the rows, so they are nearly stationary across the view even in a curve, and only the distance
travelled is needed. Evidence is weighted by new ground, so a standstill confirms nothing.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_high, median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sprayerd.detectors.rows.ground_grid import COLUMN_M, CoverCounts, FloatMap, GroundGrid
from sprayerd.detectors.rows.headland import RowCover, find_crossing_bands, has_crop_left_rows, measure_row_cover
from sprayerd.detectors.rows.lines import Line, LineFinder
from sprayerd.detectors.rows.paths import compute_distances_m, measure_half_width_m, sample_beside_paths, trace_paths

# Evidence accumulates the significance above this value, which the best lines through scattered weeds reach.
CHANCE_SIGNIFICANCE = 1.6
CONFIRM_EVIDENCE, MAX_EVIDENCE = 1.3, 3.0
STILL_CONFIRM_EVIDENCE = 0.4  # a single image has no later frame to confirm it, and opens no valve
GAP_EVIDENCE_PER_M = 0.75  # the loss while a row has no plants
MEMORY_M = 3.0
MAX_STEP_M = 5.0  # after more travel than this between frames, tracking restarts
# The largest lateral movement between frames: of all rows together, and of one relative to the others.
MAX_SHIFT_M, GATE_M = 0.25, 0.06
SHIFT_COST_PER_M = 2.0
# Fractions of the crop's contrast: the minimum for a row, and for an unconfirmed line to be protected.
MIN_ROW_CONTRAST, MIN_SUSPECT_CONTRAST = 0.25, 0.5
SUSPECT_SIGNIFICANCE, MIN_SUSPECT_COVER = 1.8, 0.65
INITIAL_HALF_WIDTH_M = 0.05
SIGMA_PER_HALF_WIDTH = 0.45
PATH_RANGE_M = 0.2  # the most by which a path may leave its line


@dataclass(eq=False)
class _Track:
    right_m: float
    slope: float
    contrast: float
    evidence: float = 0.0
    is_confirmed: bool = False
    line: Line | None = None  # its match in the current frame


class RowLayout(NamedTuple):
    """Distances are across the track, from each cell of the grid."""

    confirmed_distances_m: FloatMap  # to the nearest confirmed row
    distances_m: FloatMap  # to the nearest row that is confirmed, suspected or implied by the spacing
    half_width_m: float  # of the canopy
    is_crossed: NDArray[np.bool_]  # for each band, whether a row runs across the track in it


class RowTracker:
    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._travel_m: float | None = None
        self._half_width_m, self._slope = INITIAL_HALF_WIDTH_M, 0.0
        self._spacing_m, self._spacing_age_m = math.inf, 0.0
        self._cover: RowCover | None = None  # a moving average

    def update_rows(
        self, grid: GroundGrid, finder: LineFinder, counts: CoverCounts, travel_m: float | None
    ) -> RowLayout | None:
        """Return None if no row is confirmed. `travel_m` is None for a single image."""
        step_m = grid.length_m if travel_m is None or self._travel_m is None else abs(travel_m - self._travel_m)
        self._travel_m = travel_m
        if step_m > MAX_STEP_M:
            self._tracks = []
        if not self._tracks:
            self._half_width_m, self._slope, self._spacing_m = INITIAL_HALF_WIDTH_M, 0.0, math.inf
        lines, cover_map, contrast_map = finder.find_lines(
            counts, SIGMA_PER_HALF_WIDTH * self._half_width_m, self._slope
        )
        self._match_lines(grid, lines)
        self._update_evidence(step_m, grid, STILL_CONFIRM_EVIDENCE if travel_m is None else CONFIRM_EVIDENCE)
        rows = [track for track in self._tracks if track.is_confirmed]
        if not rows:
            self._cover = None
            return None
        contrast = median_high(row.contrast for row in rows)
        self._update_spacing(rows, step_m)
        range_m = min(PATH_RANGE_M, self._spacing_m / 3)  # a path must not reach the next row
        paths = trace_paths(contrast_map / contrast, range_m, np.array([_get_columns(grid, row) for row in rows]))
        is_visible = np.array([row.line is not None for row in rows])
        gain = 1 - math.exp(-step_m / MEMORY_M) if self._cover else 1.0
        if is_visible.any():
            self._half_width_m += gain * (
                measure_half_width_m(counts, paths[is_visible], self._spacing_m) - self._half_width_m
            )
            self._slope += min(1, step_m) * (median(row.slope for row in rows) - self._slope)
        suspected_paths = (
            self._list_suspected_paths(grid, rows, contrast),
            self._find_dense_paths(grid, cover_map, rows),
        )
        layout = RowLayout(
            compute_distances_m(grid, paths),
            compute_distances_m(grid, np.vstack([paths, *suspected_paths])),
            self._half_width_m,
            np.zeros(grid.shape[0], bool),
        )
        in_row = layout.distances_m <= self._half_width_m
        cover = measure_row_cover(counts, in_row)
        self._cover = self._cover or cover
        if has_crop_left_rows(cover, self._cover):
            return None
        is_crossed = find_crossing_bands(counts, in_row, self._cover)
        if not is_crossed.any():
            self._cover = RowCover(*(mean + gain * (new - mean) for mean, new in zip(self._cover, cover, strict=True)))
        return layout._replace(is_crossed=is_crossed)

    def _update_spacing(self, rows: list[_Track], step_m: float) -> None:
        min_contrast = MIN_SUSPECT_CONTRAST * max(row.contrast for row in rows)
        positions_m = sorted(row.right_m for row in rows if row.contrast >= min_contrast and row.line)
        self._spacing_age_m += step_m
        if len(positions_m) > 1:
            self._spacing_m = median_low(right - left for left, right in pairwise(positions_m))
            self._spacing_age_m = 0.0
        elif self._spacing_age_m > MEMORY_M:
            self._spacing_m = math.inf

    def _match_lines(self, grid: GroundGrid, lines: list[Line]) -> None:
        """Assign each track its line, and start a track for each other line."""
        positions_m = np.array([grid.left_m + line.column * COLUMN_M for line in lines])
        shift_m = self._estimate_shift_m(lines, positions_m)
        free_indices = list(range(len(lines)))
        self._tracks.sort(key=lambda track: (not track.is_confirmed, -track.evidence))
        tracks: list[_Track] = []
        for track in self._tracks:
            track.right_m += shift_m
            track.line = None
            if any(abs(track.right_m - other.right_m) < GATE_M for other in tracks):
                continue
            tracks.append(track)
            for index in free_indices:
                line = lines[index]
                if abs(positions_m[index] - track.right_m) <= GATE_M and (
                    line.contrast >= MIN_ROW_CONTRAST * track.contrast
                ):
                    track.line, track.right_m, track.slope = line, float(positions_m[index]), line.slope
                    free_indices.remove(index)
                    break
            else:
                track.slope = self._slope
        self._tracks = tracks + [
            _Track(float(positions_m[index]), lines[index].slope, lines[index].contrast, line=lines[index])
            for index in free_indices
        ]

    def _estimate_shift_m(self, lines: list[Line], positions_m: NDArray[np.float64]) -> float:
        """Return the lateral movement of the camera that best aligns the confirmed rows with `lines`."""
        rows = [track for track in self._tracks if track.is_confirmed]
        if not (rows and lines):
            return 0.0
        offsets_m = positions_m - np.array([[row.right_m] for row in rows])
        support = np.minimum([[line.contrast / row.contrast for line in lines] for row in rows], 1)
        support *= [line.significance >= CHANCE_SIGNIFICANCE for line in lines]
        shifts_m = np.append(offsets_m[np.abs(offsets_m) < min(MAX_SHIFT_M, self._spacing_m / 2)], 0.0)
        alignment = np.maximum(0, 1 - ((offsets_m - shifts_m[:, None, None]) / GATE_M) ** 2)
        gains = (alignment * support).max(axis=2).sum(axis=1) - SHIFT_COST_PER_M * np.abs(shifts_m)
        return float(shifts_m[gains.argmax()])

    def _update_evidence(self, step_m: float, grid: GroundGrid, confirm_evidence: float) -> None:
        new_fraction, decay = min(1.0, step_m / grid.length_m), math.exp(-step_m / MEMORY_M)
        gap_loss = GAP_EVIDENCE_PER_M * step_m
        for track in self._tracks:
            if track.line is None:
                track.evidence -= gap_loss
            else:
                change = max(new_fraction * (track.line.significance - CHANCE_SIGNIFICANCE), -gap_loss)
                track.evidence = min(track.evidence * (decay if change <= 0 else 1) + change, MAX_EVIDENCE)
                track.contrast += (1 - decay) * (track.line.contrast - track.contrast)
        self._tracks = [track for track in self._tracks if track.evidence > 0]
        # Weeds may line up too, in a wheel track or an old row, but they are rarely as dense as the crop.
        credible_tracks = [
            track for track in self._tracks if track.is_confirmed or track.evidence >= confirm_evidence / 2
        ]
        min_contrast = MIN_ROW_CONTRAST * max((track.contrast for track in credible_tracks), default=0.0)
        credible_tracks = [track for track in credible_tracks if track.contrast >= min_contrast]
        for track in self._tracks:
            track.is_confirmed = track in credible_tracks and (
                track.is_confirmed or track.evidence >= confirm_evidence or len(credible_tracks) > 2
            )

    def _find_dense_paths(self, grid: GroundGrid, cover_map: FloatMap, rows: list[_Track]) -> NDArray[np.float64]:
        """Return the lines parallel to `rows` that have as much cover. Rows that touch each other have no contrast."""
        columns = np.arange(grid.shape[1])
        row_columns, slopes = np.array(sorted(((row.right_m - grid.left_m) / COLUMN_M, row.slope) for row in rows)).T
        paths = columns[:, None] + np.interp(columns, row_columns, slopes)[:, None] * grid.band_offsets_m / COLUMN_M
        samples = sample_beside_paths(cover_map, paths, np.zeros(1, int))[:, :, 0]
        row_indices = np.clip(row_columns.round().astype(int), 0, len(columns) - 1)
        # Clipping each band to the crop's cover requires a continuous line: one large weed does not suffice.
        profile = np.minimum(samples, median(samples[row_indices].mean(axis=1).tolist())).mean(axis=1)
        is_dense = profile > MIN_SUSPECT_COVER * max(
            median(profile[row_indices].tolist()), self._cover.in_rows if self._cover else 0
        )
        is_apart = np.abs(columns - row_columns[:, None]).min(axis=0) * COLUMN_M > 2 * self._half_width_m
        return np.asarray(paths[is_dense & is_apart])

    def _list_suspected_paths(self, grid: GroundGrid, rows: list[_Track], contrast: float) -> NDArray[np.float64]:
        suspects = [
            track
            for track in self._tracks
            if not track.is_confirmed
            and track.line
            and track.line.significance >= SUSPECT_SIGNIFICANCE
            and track.line.contrast >= MIN_SUSPECT_CONTRAST * contrast
        ]
        paths = [_get_columns(grid, track) for track in suspects]
        if math.isfinite(self._spacing_m):
            spacing = self._spacing_m / COLUMN_M
            row_paths = [_get_columns(grid, row) for row in sorted(rows, key=lambda row: row.right_m)]
            for left, right in pairwise(row_paths):
                paths += list(np.linspace(left, right, max(1, round(float(np.mean(right - left)) / spacing)) + 1)[1:-1])
            for offset in spacing * np.arange(1, grid.shape[1] / spacing + 1):
                paths += [row_paths[0] - offset, row_paths[-1] + offset]
        return np.reshape(paths, (-1, grid.shape[0]))


def _get_columns(grid: GroundGrid, track: _Track) -> NDArray[np.float64]:
    return np.asarray((track.right_m - grid.left_m + track.slope * grid.band_offsets_m) / COLUMN_M)
