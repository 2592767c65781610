"""The weed-density map: the fraction of each grid cell that the detector classified as weed, sprayed or not."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.track import Points
from sprayerd.errors import SprayerError
from sprayerd.export.layer import FEATURES_PER_BATCH, FeatureBatch, FeatureGroup, MapLayer
from sprayerd.export.section_recording import SectionRecording
from sprayerd.export.trajectory import FloatArray
from sprayerd.recording.messages import TILES_PER_SIDE

COLUMNS = {"weed_pct": 2, "samples": 0}
_KEY_STRIDE = 2**31  # cell key = north index * _KEY_STRIDE + east index + _KEY_STRIDE // 2
_UNIT_CELL_CORNERS = np.array([0, 1, 1 + 1j, 1j])

CellSums = tuple[NDArray[np.int64], FloatArray]  # cell keys, and rows of weed area, observed area and sample count


def build_density_layer(sections: Sequence[SectionRecording], cell_m: float) -> MapLayer:
    if paths_without_gnss := [
        section.time_series.recording.path for section in sections if section.trajectory.projection is None
    ]:
        raise SprayerError(f"a density map needs positions, and {paths_without_gnss[0]} has no GNSS track")
    text_attributes = {
        "field": ", ".join(dict.fromkeys(section.time_series.job.name for section in sections)),
        "targets": ", ".join(
            dict.fromkeys(name for section in sections for name in section.time_series.get_class_names("spray"))
        ),
    }
    return MapLayer(
        "density",
        tuple(text_attributes),
        COLUMNS,
        [FeatureGroup(text_attributes, sections[0].trajectory.projection, _build_cells(sections, cell_m))],
    )


def _build_cells(sections: Sequence[SectionRecording], cell_m: float) -> Iterator[FeatureBatch]:
    if not (partial_sums := [sums for section in sections for sums in _sum_observed_tiles(section, cell_m)]):
        return
    keys, sums = _sum_by_key(
        np.concatenate([keys for keys, _ in partial_sums]), np.hstack([sums for _, sums in partial_sums])
    )
    for start_index in range(0, len(keys), FEATURES_PER_BATCH):
        north, east = np.divmod(keys[start_index : start_index + FEATURES_PER_BATCH], _KEY_STRIDE)
        weed_m2, observed_m2, sample_counts = sums[:, start_index : start_index + FEATURES_PER_BATCH]
        corners = cell_m * ((north + 1j * (east - _KEY_STRIDE // 2))[:, None] + _UNIT_CELL_CORNERS)
        yield FeatureBatch(corners, {"weed_pct": 100 * weed_m2 / observed_m2, "samples": sample_counts})


def _sum_observed_tiles(section: SectionRecording, cell_m: float) -> Iterator[CellSums]:
    for (camera_index, size_px), (exposures_s, permille) in section.time_series.weed_covers.items():
        centres, areas_m2 = _project_tiles(replace(section.time_series.job.rig.cameras[camera_index], size_px=size_px))
        for start_index in range(0, len(exposures_s), FEATURES_PER_BATCH):
            batch_slice = np.s_[start_index : start_index + FEATURES_PER_BATCH]
            valid_mask = (permille[batch_slice] >= 0) & (areas_m2 > 0)
            cells = section.trajectory.to_map(exposures_s[batch_slice], centres)[valid_mask] / cell_m
            keys = (
                np.floor(cells.real).astype(np.int64) * _KEY_STRIDE
                + np.floor(cells.imag).astype(np.int64)
                + _KEY_STRIDE // 2
            )
            observed_m2 = np.broadcast_to(areas_m2, valid_mask.shape)[valid_mask]
            yield _sum_by_key(
                keys,
                np.array([observed_m2 * permille[batch_slice][valid_mask] / 1000, observed_m2, np.ones(len(keys))]),
            )


def _project_tiles(camera: Camera) -> tuple[Points, FloatArray]:
    """Return the tiles' centres in the machine frame, and their areas, which are 0 beyond `camera.max_range_m`."""
    x, y = np.meshgrid(*[np.linspace(0, 1, TILES_PER_SIDE + 1)] * 2)
    nodes = camera.to_ground(x.ravel(), y.ravel()).reshape(x.shape)
    corners = np.array([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]]).reshape(4, -1)
    areas_m2 = np.abs(((corners[2] - corners[0]) * (corners[3] - corners[1]).conj()).imag) / 2
    in_range = np.abs(corners - camera.nadir).max(axis=0) < 0.999 * camera.max_range_m
    return corners.mean(axis=0), areas_m2 * in_range


def _sum_by_key(keys: NDArray[np.int64], values: FloatArray) -> CellSums:
    unique_keys, key_indices = np.unique(keys, return_inverse=True)
    return unique_keys, np.array([np.bincount(key_indices, row, len(unique_keys)) for row in values])
