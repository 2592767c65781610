"""The as-applied map: each pulse's ground footprint, and the areas whose dose was outside the allowed range."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.coverage.updates import PulseKind
from sprayerd.export.layer import TIME_COLUMN, FeatureBatch, FeatureGroup, MapLayer
from sprayerd.export.section_recording import STANDSTILL_MPS, SectionRecording, Strips
from sprayerd.export.trajectory import FloatArray

M2_PER_HA = 10_000
UNDERDOSE, OVERDOSE = "underdose", "overdose"
MIN_DOSE_LENGTH_M = 0.25  # a spot is not split at a shorter record, which may be part of one metering pulse
MIN_DURATION_S = 1e-6
COLUMNS = {
    "nozzle": 0,
    TIME_COLUMN: 3,
    "along_m": 3,
    "right_m": 3,
    "length_m": 3,
    "area_m2": 6,
    "litres": 8,
    "l_ha": 1,
    "speed_kmh": 1,
    "from_fix_m": 1,
    "blanket": 0,
}


def build_applied_layer(sections: Sequence[SectionRecording]) -> MapLayer:
    groups = [
        FeatureGroup(
            section.text_attributes | {"targets": ", ".join(section.time_series.get_class_names("spray"))},
            section.trajectory.projection,
            _build_spots(section),
        )
        for section in sections
    ]
    return MapLayer("applied", ("field", "section", "targets"), COLUMNS, groups)


def build_dose_layer(sections: Sequence[SectionRecording]) -> MapLayer:
    groups = [
        FeatureGroup(
            section.text_attributes | {"reason": reason},
            section.trajectory.projection,
            _select_spots(section, dose_comparison),
        )
        for section in sections
        for reason, dose_comparison in ((UNDERDOSE, -1), (OVERDOSE, 1))
        if _get_allowed_l_ha(section)
    ]
    return MapLayer("dose", ("field", "section", "reason"), COLUMNS, groups)


def _get_allowed_l_ha(section: SectionRecording) -> list[float]:
    return list(section.time_series.job.config.get("job", {}).get("allowed_l_ha", ()))


def _compare_dose(section: SectionRecording, dose_l_ha: FloatArray) -> NDArray[np.int8]:
    """Return -1 below the allowed range, 1 above it, and otherwise 0."""
    min_l_ha, max_l_ha = _get_allowed_l_ha(section) or (0, np.inf)
    return np.asarray(np.subtract(dose_l_ha.round(1) > max_l_ha, dose_l_ha.round(1) < min_l_ha, dtype=np.int8))


def _select_spots(section: SectionRecording, dose_comparison: int) -> Iterator[FeatureBatch]:
    for corners, values in _build_spots(section):
        selection_mask = _compare_dose(section, values["l_ha"]) == dose_comparison
        if dose_comparison < 0:  # the dual mode's blanket is meant to be under the allowed range
            selection_mask &= values["blanket"] == 0
        yield FeatureBatch(corners[selection_mask], {name: column[selection_mask] for name, column in values.items()})


def _build_spots(section: SectionRecording) -> Iterator[FeatureBatch]:
    """A spot is a nozzle's contiguous records. Its litres and area are the coverage tracker's, not the polygon's."""
    rows = section.time_series.sprayed
    if not len(rows):
        return
    nozzle_indices, start_s, end_s, litres, area_m2, kinds = rows[np.argsort(rows[:, 0], kind="stable")].T
    start_indices = _find_spot_starts(section, nozzle_indices, start_s, end_s, litres, area_m2)
    is_blanket = kinds == PulseKind.BLANKET
    if is_blanket.any():
        start_indices = np.union1d(start_indices, np.flatnonzero(np.diff(is_blanket)) + 1)
    end_s = np.maximum(end_s, start_s + MIN_DURATION_S)
    spots = Strips(
        nozzle_indices[start_indices].astype(np.intp), start_s[start_indices], np.maximum.reduceat(end_s, start_indices)
    )
    # With all records concatenated in time, any segment of a spot is a difference of two interpolated cumulative sums.
    wet_s, cumulative_l, cumulative_m2 = (
        np.append(0, np.cumsum(amounts)) for amounts in (end_s - start_s, litres, area_m2)
    )
    bounds_s = wet_s[np.append(start_indices, len(rows))]
    has_flow = any(nozzle.flow_lps for nozzle in section.nozzles)
    for spot_index, segments, batch in section.build_segments(spots):
        scale = (bounds_s[spot_index + 1] - bounds_s[spot_index]) / (
            spots.end_s[spot_index] - spots.start_s[spot_index]
        )
        ends_s = (
            bounds_s[spot_index] + (np.array([segments.start_s, segments.end_s]) - spots.start_s[spot_index]) * scale
        )
        values = batch.values
        polygon_m2, values["area_m2"] = values["area_m2"], np.diff(np.interp(ends_s, wet_s, cumulative_m2), axis=0)[0]
        values["nozzle"] = segments.band_indices.astype(np.float64) + 1
        values["blanket"] = is_blanket[start_indices[spot_index]].astype(np.float64)
        if has_flow:
            values["litres"] = np.diff(np.interp(ends_s, wet_s, cumulative_l), axis=0)[0]
            # Spray at a standstill has zero swept area, so its dose uses the spray pattern's footprint.
            is_standstill = (values["speed_kmh"] < 3.6 * STANDSTILL_MPS) | (values["area_m2"] <= 0)
            values["l_ha"] = M2_PER_HA * values["litres"] / np.where(is_standstill, polygon_m2, values["area_m2"])
        yield batch


def _find_spot_starts(
    section: SectionRecording,
    nozzle_indices: FloatArray,
    start_s: FloatArray,
    end_s: FloatArray,
    litres: FloatArray,
    area_m2: FloatArray,
) -> NDArray[np.intp]:
    """Return the row indices at which the flow starts or the dose crosses a limit of `allowed_l_ha`."""
    is_start = np.append(True, (nozzle_indices[1:] != nozzle_indices[:-1]) | (start_s[1:] != end_s[:-1]))
    widths_m = np.array([nozzle.width_m for nozzle in section.nozzles])[nozzle_indices.astype(np.intp)]
    long_indices = np.flatnonzero(area_m2 >= MIN_DOSE_LENGTH_M * widths_m)
    dose_comparisons = _compare_dose(section, M2_PER_HA * litres[long_indices] / area_m2[long_indices])
    spot_indices = np.cumsum(is_start)[long_indices]
    is_start[
        long_indices[1:][(dose_comparisons[1:] != dose_comparisons[:-1]) & (spot_indices[1:] == spot_indices[:-1])]
    ] = True
    return np.flatnonzero(is_start)
