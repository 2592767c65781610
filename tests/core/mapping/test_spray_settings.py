import numpy as np
import pytest

from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation
from sprayerd.core.spray_settings import parse_sensitivity
from sprayerd.errors import SprayerError
from tests.core.harness import CoreHarness, draw_score_map

SCORES = (230, 205, 180, 160, 135, 120, 100, 92, 86)
SMALL_WEED, LARGE_WEED = (1.0, 1.02, 0.04, 0.06), (1.3, 1.36, 0.04, 0.06)


def get_pulse_starts_m(harness):
    return [start_m for _, start_m, _ in harness.drive(1, 2.5).get_wet_intervals_m(1)]


def test_each_level_sprays_a_superset_of_the_level_below():
    weeds_by_score = {score: (0.75 + 0.1 * index, 0.79 + 0.1 * index, 0.02, 0.08) for index, score in enumerate(SCORES)}
    pulse_counts = []
    for level in range(1, 10):
        harness = CoreHarness(spray={"sensitivity": level}).drive(1)
        target = np.max([draw_score_map([weed], score) for score, weed in weeds_by_score.items()], axis=0)
        harness.feed_event(Observation, 0, 0.0, (320, 240), DetectionResult(target))
        pulse_counts.append(len(get_pulse_starts_m(harness)))
    assert pulse_counts == list(range(1, 10))


@pytest.mark.parametrize(("value", "expected"), [("HIGH", "high"), (7, "high"), ("3", "low"), (4, 4), ("9", 9)])
def test_equal_sensitivities_have_one_representation(value, expected):
    assert parse_sensitivity(value) == expected


@pytest.mark.parametrize("value", [0, 10, 4.5, True, None, "max"])
def test_an_invalid_sensitivity_is_rejected(value):
    with pytest.raises(SprayerError, match="must be 1 to 9"):
        parse_sensitivity(value)


@pytest.mark.parametrize(("min_weed_mm", "expected_m"), [(0, [0.99, 1.29]), (15, [0.99, 1.29]), (30, [1.29]), (70, [])])
def test_weeds_below_the_minimum_size_are_not_sprayed(min_weed_mm, expected_m):
    harness = CoreHarness(spray={"min_weed_mm": min_weed_mm}).drive(1).feed_observation([SMALL_WEED, LARGE_WEED])
    assert get_pulse_starts_m(harness) == expected_m


def test_a_minimum_size_change_applies_to_buffered_observations():
    harness = CoreHarness(spray={"min_weed_mm": 100}).drive(1).feed_observation([SMALL_WEED, LARGE_WEED])
    assert get_pulse_starts_m(harness.send_command("set", min_weed_mm=0)) == [0.99, 1.29]


@pytest.mark.parametrize("has_complete_view", [False, True])
def test_a_truncated_weed_is_sprayed_unless_another_view_shows_it_to_be_small(has_complete_view):
    harness = CoreHarness(spray={"min_weed_mm": 50}).drive(1)
    harness.feed_observation([SMALL_WEED], valid_mask=draw_score_map([(0.5, 1.01, -1, 1)]) > 0)
    if has_complete_view:
        harness.feed_observation([SMALL_WEED])
    assert len(get_pulse_starts_m(harness)) == (0 if has_complete_view else 1)


def test_a_rejected_command_changes_no_setting():
    harness = CoreHarness()
    with pytest.raises(SprayerError, match="min_weed_mm must be 0 to 300, got nan"):
        harness.send_command("set", mode="broadcast", sensitivity=9, min_weed_mm=float("nan"))
    assert (harness.core.mode, harness.core.planner.ground_map.sensitivity) == ("spot", "medium")
