"""Height estimation for a simulated camera that is not at its nominal height."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.core.events import GroundDisplacement, Inputs, OperatorCommand, SpeedSample
from sprayerd.core.faults import Fault
from sprayerd.core.status import Status
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive, build_triangle_speed_profile
from sprayerd.simulation.field import generate_disc_field
from tests.rigs import build_config, build_lanes, simulate_pass

LOG_SPEED = {"source": "log", "path": "speed.csv"}
DISCS = [(5 + 0.2 * i, right_m, 0.014) for i, right_m in enumerate(np.random.default_rng(1).uniform(-0.38, 0.38, 25))]
FIELD = generate_disc_field(11, 2.4, DISCS)
STEADY_DRIVE = Drive.from_length(10.5, [(0, 2)])


def build_test_config(speed=LOG_SPEED, **camera):
    return build_config(camera=camera, nozzles=build_lanes(20, 0.04), speed=speed)


@pytest.mark.parametrize("height_m", [0.8, 1.2])
@pytest.mark.parametrize(
    ("mount", "drive"),
    [
        ({}, STEADY_DRIVE),
        (
            {"pitch_deg": 25, "ahead_m": 0.7, "right_m": 0.05},
            Drive.from_length(10.5, build_triangle_speed_profile(1.5, 3.5, 4, 8)),
        ),
        ({"rotation_deg": 180, "mirrored": True}, Drive.from_length(10.5, [(0, 5.5)])),
    ],
    ids=["steady", "pitched and accelerating", "inverted and fast"],
)
def test_projection_uses_measured_height(height_m, mount, drive):
    result = simulate_pass(
        FIELD, drive, build_test_config(**mount), truth=build_test_config(height_m=height_m, **mount)
    )
    assert result.controller.planner.get_height_m(0) == pytest.approx(height_m, abs=0.01)
    assert result.score.hit_pct == 100
    assert result.controller.faults.is_active(Fault.HEIGHT_OFF, 0)


@pytest.mark.parametrize(
    "config",
    [build_test_config(follow_height=False), build_test_config({"source": "fixed", "kmh": 7.2})],
    ids=["off", "fixed speed"],
)
def test_nominal_height_is_used_when_estimation_is_disabled(config):
    result = simulate_pass(FIELD, STEADY_DRIVE, config, truth=build_test_config(height_m=0.8))
    assert result.controller.planner.get_height_m(0) == 1
    assert result.score.hit_pct < 60


def test_tracking_a_rigid_boom_wets_the_same_ground():
    tracked, untracked = (
        simulate_pass(FIELD, STEADY_DRIVE, build_test_config(follow_height=on)) for on in (True, False)
    )
    assert tracked.score.hit_pct == untracked.score.hit_pct == 100
    assert (tracked.wet & untracked.wet).sum() > 0.85 * (tracked.wet | untracked.wet).sum()


def test_unmeasured_yaw_does_not_change_height():
    class StraightSpeedSource:
        is_recorded = True

        def generate_readings(self, start_s):
            return (SpeedSample(step / 10, step / 10, 2, 0.5) for step in range(100))

    outer_config = build_config(camera={"right_m": -3}, nozzles={"right_m": [-3.1, -3, -2.9]}, speed=LOG_SPEED)
    result = simulate_pass(
        generate_disc_field(9, 8, []), Drive([(0, 2)], 2.5, [(0, 7)]), outer_config, speeds=[StraightSpeedSource()]
    )
    assert Status.from_controller(result.controller).cameras[0].height_m == pytest.approx(1, abs=0.02)
    assert result.controller.planner.get_height_m(0) == 1


@pytest.mark.parametrize("height_m", [1.0, 1.2])
def test_crop_canopy_does_not_bias_height(height_m):
    leaves = replace(
        FIELD, image=cv2.transform(generate_disc_field(11, 2.4, [], seed=5).image, np.diag([0.7, 1.5, 0.6]))
    )
    leaves.image[:, np.arange(leaves.image.shape[1]) % 250 > 150] = 0

    class CanopyCamera(FieldCamera):
        def decode(self):
            canopy._frame_index = self._frame_index
            canopy_image = canopy.decode()
            return np.where(canopy_image[..., 1:2] > 40, canopy_image, super().decode())

    canopy = FieldCamera(leaves, STEADY_DRIVE, build_test_config(height_m=height_m - 0.25).camera[0])
    result = simulate_pass(
        FIELD,
        STEADY_DRIVE,
        build_test_config(),
        cameras=[CanopyCamera(FIELD, STEADY_DRIVE, build_test_config(height_m=height_m).camera[0])],
    )
    assert result.controller.planner.get_height_m(0) == pytest.approx(height_m, abs=0.01)


def record_heights_m(ratios, initial_events=None, **speed):
    """Return the planner's height after each reading. `ratios` are fractions of the nominal 1 m."""
    controller, heights_m = Controller(build_rig(build_test_config())), []
    for event in initial_events or [OperatorCommand(0, "arm")]:
        controller.step(event)
    controller.step(SpeedSample(0, 0, 2, 1, **speed))
    for step, ratio in enumerate(ratios, 1):
        now_s = step / 4
        controller.step(GroundDisplacement(now_s, 0, now_s - 0.1, now_s, 0.2 / ratio, 0))
        controller.step(SpeedSample(now_s, now_s, 2, 1, **speed))
        heights_m.append(controller.planner.get_height_m(0))
        assert controller.faults.is_active(Fault.HEIGHT_OFF, 0) == (heights_m[-1] != 1)
    return heights_m


def test_three_readings_change_height_and_two_restore_it():
    assert record_heights_m([0.8, 0.8, 0.8, 1, 1]) == [1, 1, 0.8, 0.8, 1]


@pytest.mark.parametrize(
    "ratios",
    [[1.04] * 9, [1, 1, 0.7, 1, 1, 1.3, 1], [2] * 9, 1 + 0.1 * np.sin(1.6 * np.arange(200))],
    ids=["small", "outliers", "folded", "oscillating"],
)
def test_small_outlying_or_oscillating_readings_keep_nominal_height(ratios):
    assert set(record_heights_m(ratios)) == {1}


@pytest.mark.parametrize(
    "state",
    [
        {"basis": "drive"},
        {"source": 1},
        {"noise_mps": 0.2},
        {"initial_events": [OperatorCommand(0, "disarm")]},
        {"initial_events": [OperatorCommand(0, "arm"), Inputs(0, boom_raised=True)]},
    ],
    ids=["slipping wheels", "fallback source", "noisy", "disarmed", "raised"],
)
def test_readings_are_ignored_in_unreliable_states(state):
    assert set(record_heights_m([0.8] * 6, **state)) == {1}
