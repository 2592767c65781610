"""End-to-end passes, scored by the wetted ground."""

import numpy as np
import pytest

from benchmarks.speed_scenes import (
    CAMERA,
    build_disc_field,
    build_rig_config,
    simulate_bounce,
    simulate_nmea,
    simulate_spraying,
    simulate_surge,
    simulate_turn,
)
from sprayerd.core.mapping.margins import Margins
from sprayerd.simulation.drive import Drive, build_triangle_speed_profile
from sprayerd.simulation.field import generate_disc_field
from tests.core.harness import CoreHarness

LOW_RESOLUTION_CAMERA = CAMERA | {"size_px": [320, 240]}
UNTRACKED_CAMERA = LOW_RESOLUTION_CAMERA | {"follow_height": False}


def test_a_lagging_noisy_receiver_hits_within_eight_centimetres(tmp_path):
    results = [simulate_surge(tmp_path, False, seed=seed, camera=UNTRACKED_CAMERA) for seed in range(3)]
    assert np.mean([result.hit_pct for result in results]) >= 95
    assert 40 < max(max(result.margins_mm) for result in results) <= 80


@pytest.mark.parametrize(
    "speed_profile",
    [[(0, 0.8)], [(0, 0), (2, 0), (4, 1.0)], [(0, 0), (2, 0), (2.2, 0.35)]],
    ids=["already moving", "accelerating", "low speed"],
)
def test_weeds_detected_before_motion_is_confirmed_are_sprayed_once_at_their_position(tmp_path, speed_profile):
    drive = Drive.from_length(2.5, speed_profile)
    (path := tmp_path / "start.nmea").write_text(simulate_nmea(drive))
    config = build_rig_config({"source": "nmea", "path": str(path), "lag_ms": 0}, [LOW_RESOLUTION_CAMERA])
    discs = [(0.8, -0.4, 0.02), (1.0, 0.0, 0.02), (1.2, 0.4, 0.02)]
    result = simulate_spraying(generate_disc_field(6, 1.5, discs), drive, config)
    assert result.hit_pct == 100
    for nozzle, on_s, off_s in result.pulses:
        ahead_m, _ = drive.to_field_frame((on_s + off_s) / 2, 0, 0)
        disc = min(discs, key=lambda disc: abs(disc[1] - config.nozzles.right_m[nozzle - 1]))
        assert ahead_m == pytest.approx(disc[0], abs=0.1)


def test_weeds_detected_before_a_stop_are_hit_after_it(tmp_path):
    drive = Drive.from_length(5, [(0, 1), (3, 1), (4, 0), (6, 0), (8, 1)])  # stationary at 3.5 m
    (path := tmp_path / "stop.nmea").write_text(simulate_nmea(drive))
    config = build_rig_config({"source": "nmea", "path": str(path), "lag_ms": 0}, [LOW_RESOLUTION_CAMERA])
    discs = [(3.8 + 0.1 * index, 0.2 * index - 0.5, 0.02) for index in range(6)]
    assert simulate_spraying(generate_disc_field(8, 1.5, discs), drive, config).hit_pct == 100


def test_vision_fusion_hits_within_three_centimetres(tmp_path):
    result = simulate_surge(tmp_path, True, camera=LOW_RESOLUTION_CAMERA)
    assert result.hit_pct >= 95
    assert max(result.margins_mm) <= 30


def test_vision_alone_hits_every_weed_at_varying_speed():
    drive = Drive.from_length(13.5, build_triangle_speed_profile(1.5, 3.5, 4, 10))
    assert (
        simulate_spraying(
            build_disc_field(10, 0), drive, build_rig_config({"source": "vision"}, [LOW_RESOLUTION_CAMERA])
        ).hit_pct
        == 100
    )


@pytest.mark.parametrize("heading_from", ["ROT", "vision"])
def test_both_tips_of_a_wide_boom_hit_in_a_turn(heading_from, tmp_path):
    hits = simulate_turn(tmp_path, heading_from, seconds=5).hits
    assert min(np.mean(hits[::2]), np.mean(hits[1::2])) >= 0.95


def test_height_tolerance_preserves_hit_rate_with_oscillating_boom():
    assert (
        simulate_bounce(0, camera=LOW_RESOLUTION_CAMERA).hit_pct
        < 95
        <= simulate_bounce(100, camera=LOW_RESOLUTION_CAMERA).hit_pct
    )


def test_a_height_tolerance_widens_the_outer_lanes_most():
    margins = CoreHarness(spray={"height_tolerance_mm": 100}).drive(2, 0.2).feed_observation().core.planner.margins
    assert margins.along_m == pytest.approx(0.01 + 0.048, abs=0.001)
    assert margins.per_nozzle_across_m[:6] == pytest.approx([0.055, 0.045, 0.035, 0.025, 0.015, 0.005])
    assert CoreHarness().drive(2, 0.2).feed_observation().core.planner.margins == Margins(0.01, 0)


def test_strict_protection_adds_position_uncertainty_to_crop_clearance():
    def measure_wet_start_m(tolerance_mm):
        harness = CoreHarness(spray={"height_tolerance_mm": tolerance_mm, "crop_protection": "strict"}).drive(2, 0.1)
        harness.feed_observation([(1.2, 1.4, 0.02, 0.03)], crop=[(1.1, 1.2, 0.02, 0.03)]).drive(2, 1)
        return min(start_m for _, start_m, _ in harness.get_wet_intervals_m(2))

    assert measure_wet_start_m(100) - measure_wet_start_m(0) == pytest.approx(0.048, abs=0.006)


def test_unsigned_speed_source_causes_no_spraying_in_reverse(tmp_path):
    drive = Drive([(0, 2), (2, 2), (3.5, -1), (5, -1), (6.5, 2)], 9)
    (tmp_path / "a.nmea").write_text(simulate_nmea(drive, noise_mps=0.03))
    result = simulate_spraying(
        build_disc_field(5, 0),
        drive,
        build_rig_config({"source": "nmea", "path": str(tmp_path / "a.nmea")}, [LOW_RESOLUTION_CAMERA]),
    )
    assert result.hit_pct >= 90
    assert all(drive.get_speed_mps(at_s) > 0 for pulse in result.pulses for at_s in pulse[1:])
