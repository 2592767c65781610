"""When the ground is occluded, each weed is hit or its ground is counted as missed."""

from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pytest

from benchmarks.boom_scenes import (
    TRACKING_HAZARDS,
    add_wheel,
    build_boom_config,
    generate_weeds,
    limit_degrader,
    simulate_boom_pass,
)
from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation, OcclusionOnset, SpeedSample
from sprayerd.simulation.drive import ROUGH_SWING, BoomSwing, Drive, IdealSpeedSource

LENGTH_M = 12
WEEDS = generate_weeds(LENGTH_M, seed=1)
LARGE_SWING = BoomSwing(heave_m=0.1, pitch_deg=1.5, roll_deg=1.0, flex_m=0.1)


def simulate_hazard(name, swing, start_s, end_s=99, **camera):
    drive, degrade = (
        Drive.from_length(LENGTH_M, [(0, 3.0)], swing),
        limit_degrader(TRACKING_HAZARDS[name], start_s, end_s),
    )
    return simulate_boom_pass(WEEDS, drive, build_boom_config(camera), degrade=degrade)


@pytest.mark.parametrize("name", ["wind", "dust", "water"])
def test_lost_tracking_with_a_large_swing_raises_an_alarm_and_counts_the_ground_as_missed(name):
    result = simulate_hazard(name, LARGE_SWING, 1.7, 3.0)
    assert result.unreported_pct == 0
    assert result.faults["placement_uncertain"] == result.faults["tracking_lost"] != ""
    assert result.controller.coverage.totals.faulted_m2 > 2
    assert not result.controller.plan.permits.alarm
    assert result.controller.planner.tracks.odometers[0].is_tracking


@pytest.mark.parametrize("name", ["blur", "shadow"])
def test_tracking_continues_under_blur_and_the_booms_shadow(name):
    result = simulate_hazard(name, ROUGH_SWING, 0)
    assert result.hit_pct == 100
    assert "tracking_lost" not in result.faults


def test_ground_behind_a_wheel_is_unseen_and_the_rest_is_hit():
    result = simulate_hazard("wheel", ROUGH_SWING, 0)
    assert 60 < result.hit_pct < 90
    assert result.unreported_pct == 0
    assert "ground_unseen" in result.faults
    assert "tracking_lost" not in result.faults


@pytest.mark.parametrize(("seed", "start_s"), [(2, 1.57), (7, 1.73)])
def test_a_wheel_that_enters_the_view_hides_no_miss_and_does_not_bias_the_pose(seed, start_s):
    drive = Drive.from_length(LENGTH_M, [(0, 3.0)], ROUGH_SWING._replace(seed=seed))
    degrade = limit_degrader(TRACKING_HAZARDS["wheel"], start_s, 3.0)
    result = simulate_boom_pass(generate_weeds(LENGTH_M, seed), drive, build_boom_config(), degrade=degrade)
    assert 75 < result.hit_pct < 90
    assert result.unreported_pct == 0


@pytest.mark.parametrize(
    ("left", "right", "roughness"),
    [(0.4, 0.47, 12), (0.1, 0.9, 12), (0, 0.8, 0), (0, 1, 12)],
    ids=["hose", "most of the view", "smooth", "whole view"],
)
def test_an_occlusion_of_any_width_hides_no_miss(left, right, roughness):
    degrade = limit_degrader(partial(add_wheel, left=left, right=right, roughness=roughness), 0.9)
    drive, weeds = Drive.from_length(7, [(0, 3.0)]), generate_weeds(7, weeds_per_m=10)
    result = simulate_boom_pass(weeds, drive, build_boom_config(), degrade=degrade)
    assert result.hit_pct < 100
    assert result.unreported_pct == 0
    assert "ground_unseen" in result.faults


def test_an_occlusion_applies_to_a_frame_that_was_still_in_the_detector():
    controller = Controller(build_rig(build_boom_config()))
    controller.step(SpeedSample(0, 0, 0.0, 10))
    controller.step(OcclusionOnset(1.02, 0, 0.5, (0, 0, 0.5, 1)))
    observed_counts = []
    for exposure_s in (1.0, 1.1):
        controller.planner.drop_observations(exposure_s + 0.05)
        detection = DetectionResult(np.zeros((240, 320), np.uint8))
        controller.step(Observation(exposure_s + 0.05, 0, exposure_s, (320, 240), detection))
        observed_counts.append(controller.planner.ground_map.get_masks(range(1000))[0].sum())
    assert observed_counts[0] / observed_counts[1] == pytest.approx(0.5, abs=0.15)


def create_slow_source(drive, rate_hz=1):
    speed = IdealSpeedSource(drive)
    samples = list(islice(speed.generate_readings(0), 0, round(10 * drive.duration_s) + 10, 10 // rate_hz))
    speed.generate_readings = lambda start_s: (
        replace(sample, timeout_s=2.5, basis="ground", noise_mps=0.01) for sample in samples
    )
    return speed


def test_the_camera_shows_a_stop_and_a_start_between_the_samples_of_a_slow_source():
    drive = Drive.from_length(LENGTH_M, [(0, 2), (2, 2), (3.5, 0), (5, 0), (6.5, 2)])
    result = simulate_boom_pass(generate_weeds(LENGTH_M), drive, build_boom_config(), speed=create_slow_source(drive))
    assert result.hit_pct == 100
    assert not [pulse for pulse in result.pulses if pulse.off_s > 3.5 and pulse.on_s < 5]
    assert result.controller.odometry.motion.travel_m == pytest.approx(
        drive.to_field_frame(result.controller.odometry.motion.at_s, 0, 0)[0], abs=0.1
    )


def test_a_camera_that_never_tracks_counts_its_ground_as_missed():
    result = simulate_hazard("water", ROUGH_SWING, 0)
    assert result.hit_pct < 90
    assert result.unreported_pct == 0
    assert result.controller.coverage.totals.saved_pct < 10


@pytest.mark.parametrize(("rate_hz", "lost_s"), [(10, 1.9), (1, 1.75)])
def test_tracking_lost_just_before_a_reversal_leaves_the_direction_to_the_speed_source(rate_hz, lost_s):
    drive = Drive([(0, 2), (1, 2), (2.7, -1.5)], 4)
    speed, degrade = create_slow_source(drive, rate_hz), limit_degrader(TRACKING_HAZARDS["water"], lost_s)
    controller = simulate_boom_pass(WEEDS[:4], drive, build_boom_config(), speed=speed, degrade=degrade).controller
    assert controller.odometry.motion.speed_mps == pytest.approx(-1.5, abs=0.01)


@pytest.mark.parametrize(("start_s", "faults"), [(0, {"placement_uncertain"}), (1.7, set())])
def test_a_rigid_boom_sprays_as_if_untracked(start_s, faults):
    result = simulate_hazard("water", BoomSwing(), start_s)
    assert result.pulses == simulate_hazard("water", BoomSwing(), start_s, follow_height=False).pulses
    assert result.hit_pct == 100
    assert set(result.faults) == faults | {"tracking_lost"}
