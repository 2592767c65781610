import numpy as np
import pytest

from sprayerd.learning.field_images import FieldImage
from sprayerd.learning.spray_estimate import OFFSETS, SprayCounts, choose_operating_point, count_spray
from sprayerd.learning.taps import CLASSES, CROP, GROUND, WEED, Tap

SIDE_CELLS = 48
ZERO_OFFSET_INDEX = int(np.abs(OFFSETS).argmin())


def build_counts(hit_pct, crop_wetted_pct):
    """Each argument is a scalar, or has one element for each of OFFSETS."""
    tapped, crop = (np.append(np.broadcast_to(values, OFFSETS.shape), 100.0) for values in (hit_pct, crop_wetted_pct))
    return SprayCounts(tapped, np.zeros_like(tapped), crop)


def encode_one_hot(class_map):
    return np.eye(len(CLASSES), dtype=np.float32)[class_map]


@pytest.mark.parametrize(("predicted_margin_cells", "expected_count"), [(4, 1), (16, 0)])
def test_a_large_weed_is_hit_only_if_half_of_it_is_wetted(predicted_margin_cells, expected_count):
    class_map = np.pad(np.full((SIDE_CELLS - 8,) * 2, WEED), 4, constant_values=GROUND)
    plant_mask = class_map == WEED
    predicted_map = np.where(plant_mask, CROP, GROUND)
    window = slice(predicted_margin_cells, -predicted_margin_cells)
    predicted_map[window, window] = WEED
    component_map = plant_mask.astype(np.int32) - 1
    image = FieldImage(0, (SIDE_CELLS,) * 2, None, None, plant_mask.astype(np.float32), component_map, component_map)
    taps = [Tap(0, SIDE_CELLS // 2, SIDE_CELLS // 2, WEED)]
    counts = count_spray(image, encode_one_hot(predicted_map).transpose(2, 0, 1), encode_one_hot(class_map), taps)
    assert counts.tapped_weeds[[ZERO_OFFSET_INDEX, -1]].tolist() == [expected_count, 1]


@pytest.mark.parametrize(("contiguous_hit_pct", "expected_pct"), [(40, 40), (99, 90)])
def test_the_estimate_is_the_lower_hit_rate_of_the_two_splits(contiguous_hit_pct, expected_pct):
    assert choose_operating_point(build_counts(90, 0), build_counts(contiguous_hit_pct, 0)) == (0, expected_pct, 0)


def test_hits_that_contiguous_folds_reach_only_by_wetting_the_crop_do_not_count():
    contiguous = build_counts(np.where(OFFSETS > -1, 95, 30), np.where(OFFSETS > -1, 50, 2))
    assert choose_operating_point(build_counts(90, 0), contiguous) == (0, 30, 0)
