import numpy as np
import pytest

from sprayerd.core.detection_result import GroundContact
from tests.core.harness import CoreHarness, draw_score_map

LANE_7 = (0.02, 0.08)  # inside the band of nozzle 7, which runs from 0 to 0.1 m
WEED = (1.0, 1.1, *LANE_7)


def simulate_spray(weeds=(WEED,), speed_mps=1.0, crop=None, score=255, contacts=(), **tables):
    harness = CoreHarness(**tables).drive(speed_mps).feed_observation(weeds, crop, score, contacts=contacts)
    return harness.drive(speed_mps, 2.5 / speed_mps).get_wet_intervals_m(speed_mps)


def test_weed_is_sprayed_with_margin():
    assert simulate_spray() == [(7, 0.99, 1.11)]
    assert simulate_spray(spray={"margin_along_mm": 50}) == [(7, 0.95, 1.15)]


def test_long_margin_persists_after_observation_leaves_footprint():
    harness = CoreHarness(spray={"margin_along_mm": 900}).drive(1).feed_observation([(1.6, 1.65, *LANE_7)])
    for _ in range(12):
        harness.drive(1, 0.25).feed_observation(valid_mask=np.zeros((192, 256), bool))
    assert harness.get_wet_intervals_m(1) == [pytest.approx((7, 0.7, 2.55), abs=0.002)]


def test_lateral_margin_extends_to_adjacent_lanes():
    assert sorted(nozzle for nozzle, *_ in simulate_spray(spray={"margin_across_mm": 30})) == [6, 7, 8]


def test_two_weeds_in_one_lane_are_both_sprayed():
    assert simulate_spray([(0.8, 0.85, *LANE_7), (1.5, 1.55, *LANE_7)]) == [(7, 0.79, 0.86), (7, 1.49, 1.56)]


def test_a_short_pulse_is_widened_about_the_weed():
    assert simulate_spray(speed_mps=2, nozzles={"shortest_pulse_ms": 104}) == [(7, 0.95, 1.15)]


def test_short_gap_is_merged():
    weeds = [WEED, (1.2, 1.3, *LANE_7)]
    assert len(simulate_spray(weeds)) == 2
    assert simulate_spray(weeds, nozzles={"shortest_gap_ms": 100}) == [(7, 0.99, 1.31)]


def test_nozzle_with_forward_offset_opens_earlier():
    assert simulate_spray(nozzles={"ahead_m": 0.2}) == [(7, 0.79, 0.91)]


def test_fan_angle_and_height_set_band_width():
    fan_nozzles = {"width_m": None, "fan_deg": 40, "height_m": 0.4}  # 29 cm
    assert sorted(nozzle for nozzle, *_ in simulate_spray(nozzles=fan_nozzles)) == [6, 7, 8]


def test_larger_cells_give_coarser_edges():
    ((_, start_m, end_m),) = simulate_spray([(1.01, 1.09, *LANE_7)], spray={"cell_mm": 50, "margin_along_mm": 0})
    assert (start_m, end_m) == (1.0, 1.1)


@pytest.mark.parametrize(
    ("score", "sensitivities"), [(90, ""), (110, "high"), (150, "high medium"), (200, "high medium low")]
)
def test_sensitivity_sets_score_threshold(score, sensitivities):
    for sensitivity in ("high", "medium", "low"):
        assert bool(simulate_spray(score=score, spray={"sensitivity": sensitivity})) == (sensitivity in sensitivities)


def test_sensitivity_change_applies_to_buffered_observations():
    harness = CoreHarness().drive(1).feed_observation([WEED], score=110).send_command("set", sensitivity="high")
    assert len(harness.drive(1, 2).pulses) == 1


def test_negative_observation_outweighs_only_low_score():
    for score, pulse_count in ((140, 0), (255, 1)):
        harness = (
            CoreHarness().drive(1).feed_observation([(1.4, 1.5, *LANE_7)], score=score).drive(1, 0.3).feed_observation()
        )
        assert len(harness.drive(1, 2).pulses) == pulse_count


def test_invalid_pixels_count_as_unobserved_and_do_not_vote():
    harness = CoreHarness().drive(1).feed_observation([(1.4, 1.5, *LANE_7)], score=140).drive(1, 0.3)
    harness.feed_observation([(0.8, 0.9, -0.5, -0.4)], valid_mask=draw_score_map([]) > 0)
    assert [pulse.nozzle for pulse in harness.drive(1, 2).pulses] == [7]
    harness.run.finish(harness.now_s)
    assert harness.core.coverage.totals.unseen_m2 == pytest.approx((2.342 - 1.68) * 1.2, abs=0.02)


def test_margins_stop_at_the_crop():
    assert simulate_spray(crop=[(1.1, 1.2, 0, 0.1)]) == [(7, 0.99, 1.1)]


@pytest.mark.parametrize(
    ("crop_from_m", "protection", "pulse_count"),
    [(0.08, "balanced", 1), (0.02, "balanced", 0), (0.02, "off", 1), (0.08, "strict", 0), (0.13, "strict", 1)],
)
def test_crop_beside_a_weed_in_the_same_band(crop_from_m, protection, pulse_count):
    crop = [(0.9, 1.2, crop_from_m, 0.2)]
    assert len(simulate_spray([(1.0, 1.1, 0, 0.02)], crop=crop, spray={"crop_protection": protection})) == pulse_count


def test_crop_margin_applies_along_and_across_track():
    spray = {"crop_protection": "strict", "crop_margin_mm": 50}
    assert simulate_spray(crop=[(0.9, 1.2, 0.13, 0.2)], spray=spray) == []
    assert simulate_spray(crop=[(1.1, 1.2, 0, 0.1)], spray=spray) == [(7, 0.99, 1.05)]


def test_job_selects_crop_protection():
    weeds, crop = [(1.0, 1.1, 0, 0.04)], [(0.9, 1.2, 0.08, 0.2)]
    for selective, pulse_count in ((True, 1), (False, 0)):
        job = {"growing": "crop", "selective": selective}
        assert len(simulate_spray(weeds, crop=crop, job=job, detector={"model": "soy"})) == pulse_count


def test_strict_protection_never_merges_or_widens_over_crop():
    weeds, crop = [(1.0, 1.1, *LANE_7), (1.12, 1.4, *LANE_7)], [(1.1, 1.12, 0, 0.1), (0.8, 0.99, 0, 0.1)]
    tables = {"spray": {"crop_protection": "strict", "crop_margin_mm": 0}}
    assert simulate_spray(weeds, crop=crop, nozzles={"shortest_gap_ms": 96}, **tables) == [
        (7, 0.99, 1.1),
        (7, 1.2, 1.41),
    ]
    assert simulate_spray(weeds, crop=crop, nozzles={"shortest_pulse_ms": 204}, **tables) == [(7, 1.12, 1.41)]


def test_a_stem_is_a_keep_out_zone_or_a_target():
    x, y = 0.5 + 0.05 / 1.28, 0.5  # 1.2 m ahead, in the middle of lane 7
    ((nozzle, start_m, end_m),) = simulate_spray([], contacts=(GroundContact(x, y, True, 0.03),))
    assert (nozzle, start_m, end_m) == pytest.approx((7, 1.16, 1.24), abs=0.006)
    near_interval, far_interval = simulate_spray([(1.0, 1.4, *LANE_7)], contacts=(GroundContact(x, y, False, 0.03),))
    assert (near_interval[2], far_interval[1]) == pytest.approx((1.17, 1.23), abs=0.006)


def test_stem_with_occluded_base_is_located_by_row_offset():
    side_camera = {
        "right_m": -0.55,
        "height_m": 0.3,
        "yaw_deg": 90,
        "pitch_deg": 90,
        "hfov_deg": 90,
        "row_right_m": 0.05,
    }
    # Facing right, forward is the image's left: x = 0.25 is 0.3 m ahead at a range of 0.6 m.
    ((nozzle, start_m, end_m),) = simulate_spray(
        [], contacts=(GroundContact(0.25, 0.4, True, 0.03, False),), camera=side_camera
    )
    assert (nozzle, (start_m + end_m) / 2) == pytest.approx((7, 1.5), abs=0.006)


def test_strict_protection_skips_partly_visible_band():
    for protection, nozzles in (("balanced", [1, 2]), ("strict", [1])):
        tables = {"nozzles": {"right_m": [0.2, 0.6], "width_m": 0.4}, "spray": {"crop_protection": protection}}
        assert sorted(nozzle for nozzle, *_ in simulate_spray([(1.0, 1.1, 0.3, 0.5)], crop=[], **tables)) == nozzles


def test_late_pulse_overlapping_crop_is_skipped():
    for protection, expected_nozzles in (("strict", []), ("balanced", [7])):
        harness = CoreHarness(False, nozzles={"open_ms": 40, "close_ms": 40}, spray={"crop_protection": protection})
        harness.drive(2).feed_observation([(1.0, 1.15, *LANE_7)], [(1.18, 1.4, 0, 0.1)]).drive(2, 0.5).send_command(
            "arm"
        )
        assert [pulse.nozzle for pulse in harness.drive(2, 1).pulses] == expected_nozzles


@pytest.mark.parametrize(("ahead_m", "height_m", "speed_mps"), [(12, 1, 4), (5, 0.5, 0.5)])
def test_observation_from_camera_far_ahead_is_retained_until_sprayed(ahead_m, height_m, speed_mps):
    harness = CoreHarness(camera={"ahead_m": ahead_m, "height_m": height_m}, nozzles={"right_m": [0.025]})
    harness.drive(speed_mps).feed_observation([(1.5, 1.6, *LANE_7)])
    while harness.now_s * speed_mps < ahead_m + 1:
        harness.drive(speed_mps, 0.2).feed_observation(valid_mask=np.zeros((192, 256), bool))
    assert len(harness.pulses) == 1
