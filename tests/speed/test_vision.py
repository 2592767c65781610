import math

import cv2
import numpy as np
import pytest

from benchmarks.speed_scenes import (
    CAMERA,
    build_image_strip,
    create_sensor_degrader,
    create_shadow_degrader,
    measure_vision_speeds,
)
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field

LOW_RESOLUTION_CAMERA = CAMERA | {"size_px": [320, 240]}


@pytest.fixture(scope="module")
def soil():
    return generate_disc_field(8, 4, [])


def measure_speeds_mps(*arguments, **options):
    return [sample and sample.speed_mps for sample in measure_vision_speeds(*arguments, **options)]


@pytest.mark.parametrize("dataset", ["soy", "lawn"])
@pytest.mark.parametrize("kmh", [1, 20])
def test_distance_over_real_images_is_within_one_percent(dataset, kmh, shared):
    strip = build_image_strip(shared / "data" / dataset / "val", 7)
    measured_mps = measure_speeds_mps(strip, Drive([(0, kmh / 3.6)], 0.7), degrade=create_sensor_degrader(kmh / 3.6))
    assert np.mean(measured_mps) == pytest.approx(kmh / 3.6, rel=0.01)


@pytest.mark.parametrize(
    "mount",
    [{}, {"pitch_deg": 35, "ahead_m": 0.5}, {"rotation_deg": 90, "mirrored": True}, {"yaw_deg": 20, "height_m": 0.5}],
)
def test_any_mount_reads_forward_and_reverse(mount, soil):
    drive = Drive([(0, 2), (0.5, 2), (1.5, -1)], 1.7)
    for sample in measure_vision_speeds(soil, drive, LOW_RESOLUTION_CAMERA | mount):
        assert sample.speed_mps == pytest.approx(drive.get_speed_mps(sample.measured_s), abs=0.05)


def test_offset_camera_measures_centre_speed_and_yaw_rate(soil):
    samples = measure_vision_speeds(
        soil, Drive([(0, 2)], 1.5, [(0, 8)], behind_axle_m=2), LOW_RESOLUTION_CAMERA | {"right_m": -1.2}
    )
    assert np.mean([sample.speed_mps for sample in samples]) == pytest.approx(2, rel=0.01)
    assert samples[-1].yaw_rate_rps == pytest.approx(math.radians(8), rel=0.06)


@pytest.mark.parametrize("pattern_type", ["edge", "bars", "leaves"])
def test_a_moving_shadow_at_rest_reads_zero(pattern_type, soil):
    assert set(
        measure_speeds_mps(
            soil, Drive([(0, 0)], 0.6), degrade=create_shadow_degrader(pattern_type, 2, create_sensor_degrader(0))
        )
    ) == {0}


def test_static_shadow_does_not_bias_the_speed(soil):
    measured_mps = measure_speeds_mps(
        soil, Drive([(0, 0.28)], 0.7), LOW_RESOLUTION_CAMERA, create_shadow_degrader("bars", math.inf)
    )
    assert np.mean(measured_mps) == pytest.approx(0.28, rel=0.01)


@pytest.mark.parametrize("pattern_type", ["grey", "black", "white", "noise", "fixed pattern", "banded", "furrows"])
def test_blank_frame_yields_no_speed(pattern_type, soil):
    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[-1:1:480j, -1:1:640j]
    fixed_pattern = rng.normal(0, 2, rows.shape)

    def render_blank_frame(frame, at_s):
        level = {
            "grey": 128,
            "black": 0,
            "white": 255,
            "noise": rng.normal(100, 8, rows.shape),
            "fixed pattern": rng.normal(100, 1, rows.shape) + fixed_pattern,
            "banded": 128 - 40 * (rows**2 + columns**2),
            "furrows": rng.normal(110, 2, rows.shape) + 40 * np.sin(60 * columns),
        }[pattern_type]
        return cv2.imdecode(cv2.imencode(".jpg", np.full(rows.shape, level).astype(np.uint8))[1], cv2.IMREAD_COLOR)

    assert set(measure_speeds_mps(soil, Drive([(0, 2)], 0.2), degrade=render_blank_frame)) == {None}


def test_recovers_after_blank_frames_and_ignores_frozen_frames(soil):
    frames = []

    def inject_faults(frame, at_s):
        frames.append(frames[-1] if 0.6 < at_s < 0.7 else frame * (not 0.2 < at_s < 0.4))
        return frames[-1]

    measured_mps = measure_speeds_mps(soil, Drive([(0, 2)], 1), LOW_RESOLUTION_CAMERA, inject_faults)
    assert 7 <= measured_mps.count(None) <= 10
    assert all(speed_mps == pytest.approx(2, rel=0.02) for speed_mps in measured_mps if speed_mps is not None)


def test_frames_without_overlap_yield_no_speed(soil):
    assert set(measure_speeds_mps(soil, Drive([(0, 5)], 1), LOW_RESOLUTION_CAMERA | {"fps": 5})) == {None}


def test_redundant_frames_are_not_decoded(soil):
    assert len(measure_vision_speeds(soil, Drive([(0, 2)], 1), LOW_RESOLUTION_CAMERA | {"fps": 120})) < 35
    assert len(measure_vision_speeds(soil, Drive([(0, 8)], 0.5), LOW_RESOLUTION_CAMERA | {"fps": 60})) == 29
