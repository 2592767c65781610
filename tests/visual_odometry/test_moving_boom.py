"""Whole passes of a boom that bounces and whips, scored by the simulator."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from benchmarks.boom_scenes import (
    SceneCamera,
    build_boom_config,
    create_lens_degrader,
    generate_weeds,
    simulate_boom_pass,
)
from benchmarks.speed_scenes import build_rig_config
from sprayerd.core.status import Status
from sprayerd.simulation.drive import ROUGH_SWING, BoomSwing, Drive, IdealSpeedSource, build_triangle_speed_profile

LENGTH_M = 9
WEEDS = generate_weeds(LENGTH_M)
STEADY_SPEED = [(0, 3.0)]
SURGING_SPEED = build_triangle_speed_profile(2.0, 4.0, 3, 12)


def create_drive(swing=ROUGH_SWING, speeds_mps=STEADY_SPEED):
    return Drive.from_length(LENGTH_M, speeds_mps, swing)


class AlteredSpeedSource(IdealSpeedSource):
    def __init__(self, drive, alter_sample):
        super().__init__(drive)
        self._alter_sample = alter_sample

    def generate_readings(self, start_s):
        return map(self._alter_sample, super().generate_readings(start_s))


@pytest.mark.parametrize(
    ("swing", "camera", "speeds_mps"),
    [
        (BoomSwing(heave_m=0.1, pitch_deg=1.5, roll_deg=1.0), {}, STEADY_SPEED),
        (BoomSwing(flex_m=0.08), {}, STEADY_SPEED),
        (ROUGH_SWING, {"readout_ms": 25}, SURGING_SPEED),
        (
            ROUGH_SWING,
            {"pitch_deg": 25, "ahead_m": 0.7, "rotation_deg": 180, "readout_ms": 25, "size_px": [640, 480]},
            STEADY_SPEED,
        ),
    ],
    ids=["bounce", "flex", "rough", "rough and pitched"],
)
def test_every_weed_is_hit_where_a_rigid_model_misses(swing, camera, speeds_mps):
    # Longer than the others, as the margins are wide until the scale is measured.
    drive, weeds = Drive.from_length(14, speeds_mps, swing), generate_weeds(14)
    result = simulate_boom_pass(weeds, drive, build_boom_config(camera))
    assert (result.hit_pct, result.faults) == (100, {})
    assert result.bare_wetted_pct < 3
    assert result.controller.coverage.totals.late_m2 < 0.01
    assert 1 < result.controller.coverage.totals.placement_uncertainty_mm < 25
    assert simulate_boom_pass(weeds, drive, build_boom_config(camera | {"follow_height": False})).hit_pct < 90


def test_each_wing_follows_its_own_camera():
    right_m = [round(side * (1.5 + 0.04 * index), 2) for side in (-1, 1) for index in range(-9, 10)]
    config = build_boom_config({"right_m": -1.5}, {"right_m": 1.5})
    config = config.model_copy(update={"nozzles": config.nozzles.model_copy(update={"right_m": sorted(right_m)})})
    weeds = [
        (ahead_m, 0.8 * right_m + 1.5 * (-1) ** i, radius_m) for i, (ahead_m, right_m, radius_m) in enumerate(WEEDS)
    ]
    drive = create_drive(BoomSwing(whip_deg=1.0, flex_m=0.06))
    assert simulate_boom_pass(weeds, drive, config, width_m=4.6).hit_pct == 100


def test_neighbouring_cameras_agree_on_the_lanes_between_them():
    config = build_rig_config(
        {"source": "log", "path": "simulated"},
        [
            dict(build_boom_config().camera[0].model_dump(exclude_unset=True), right_m=right_m)
            for right_m in (-0.5, 0.5)
        ],
        nozzles=5,
        spacing_m=0.25,
    )
    drive = create_drive(BoomSwing(heave_m=0.05, whip_deg=1.5, flex_m=0.06))
    assert simulate_boom_pass(generate_weeds(LENGTH_M, half_width_m=0.11), drive, config, width_m=2.8).hit_pct == 100


@pytest.mark.parametrize("height_m", [0.1, 0.25])
def test_a_tall_weed_is_sprayed_where_it_stands(height_m):
    result = simulate_boom_pass(WEEDS, create_drive(), build_boom_config(), weed_height_m=height_m)
    assert result.hit_pct == 100
    assert result.bare_wetted_pct < 3


@pytest.mark.parametrize("barrel", [-0.06, 0.06, 0.3])
def test_an_uncalibrated_lens_is_not_taken_for_a_tilt(barrel):
    result = simulate_boom_pass(WEEDS, create_drive(), build_boom_config(), degrade=create_lens_degrader(barrel))
    assert (result.hit_pct, result.faults) == (100, {})
    assert result.bare_wetted_pct < 3


def test_slipping_wheels_do_not_give_the_scale():
    drive = create_drive(BoomSwing())
    speed = AlteredSpeedSource(drive, lambda sample: replace(sample, speed_mps=1.1 * sample.speed_mps, basis="drive"))
    assert simulate_boom_pass(WEEDS, drive, build_boom_config(), speed=speed).hit_pct == 100


def test_status_gives_the_height_of_the_bouncing_boom():
    errors_m, drive = [], create_drive()

    class HeightObserver:
        on_start = on_frame_processed = lambda *_: None

        def on_step(self, event, controller):
            if hasattr(event, "height_m") and event.exposure_s > 1:
                true_height_m = 1 + drive.compute_swing(event.exposure_s)[0]
                errors_m.append(Status.from_controller(controller).boom_height_m - true_height_m)

    simulate_boom_pass(WEEDS, drive, build_boom_config(), observers=[HeightObserver()])
    assert len(errors_m) > 50
    assert np.abs(errors_m).max() < 0.015


@pytest.mark.parametrize(("true_ms", "tolerance_ms"), [(0, 0), (25, 6)])
def test_an_unstated_readout_time_is_estimated_from_changes_of_speed(true_ms, tolerance_ms):
    drive = Drive.from_length(30, build_triangle_speed_profile(2.0, 5.0, 4, 12), BoomSwing(heave_m=0.03))
    truth = build_boom_config({"readout_ms": true_ms})
    controller = simulate_boom_pass(WEEDS, drive, build_boom_config(), truth).controller
    assert Status.from_controller(controller).cameras[0].readout_ms == pytest.approx(true_ms, abs=tolerance_ms)


@pytest.mark.parametrize(
    "alter_sample",
    [
        lambda sample: replace(sample, speed_mps=abs(sample.speed_mps), signed=False),
        lambda sample: replace(sample, speed_mps=abs(sample.speed_mps)),
        lambda sample: replace(sample, speed_mps=-sample.speed_mps),
    ],
    ids=["unsigned", "always forward", "inverted"],
)
def test_reversing_opens_no_valve_and_doses_no_ground_twice(alter_sample):
    drive = Drive(
        [(0, 2), (2.2, 2), (2.8, 0), (3.1, 0), (3.7, -2), (4.7, -2), (5.3, 0), (6.2, 2.5)],
        8.6,
        swing=ROUGH_SWING._replace(flex_m=0),
    )
    result = simulate_boom_pass(WEEDS, drive, build_boom_config(), speed=AlteredSpeedSource(drive, alter_sample))
    assert result.hit_pct == 100
    assert "reversing" in result.faults
    assert all(drive.get_speed_mps(at_s) > 0 for pulse in result.pulses for at_s in (pulse.on_s, pulse.off_s))
    pulses_m = [(pulse.nozzle, drive.to_field_frame(pulse.on_s, 0, 0)[0], pulse.on_s > 3) for pulse in result.pulses]
    for (nozzle, first_m, is_first_retraced), (other_nozzle, second_m, is_retraced) in combinations(pulses_m, 2):
        assert nozzle != other_nozzle or is_first_retraced == is_retraced or abs(first_m - second_m) > 0.1


def test_a_fixed_speed_still_sprays_over_a_still_image_on_a_bench():
    drive = Drive([(0, 0)], 1.5)
    config = build_boom_config(speed={"source": "fixed", "kmh": 7.2})
    speed = AlteredSpeedSource(drive, lambda sample: replace(sample, speed_mps=2.0))
    result = simulate_boom_pass([(1.2, 0, 0.03)], drive, config, speed=speed)
    assert len(result.pulses) >= 4
    assert "tracking_lost" in result.faults


def test_jittering_timestamps_do_not_amplify_the_placement_error(monkeypatch):
    grab, rng = SceneCamera.grab, np.random.default_rng(0)
    monkeypatch.setattr(
        SceneCamera, "grab", lambda camera: (at_s := grab(camera)) and at_s + rng.uniform(-0.003, 0.003)
    )
    assert simulate_boom_pass(WEEDS, create_drive(), build_boom_config()).hit_pct >= 95
