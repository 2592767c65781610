"""Whole passes, rendered and scored by the simulator."""

import pickle

import cv2
import numpy as np
import pytest

from sprayerd.config.camera import CameraConfig
from sprayerd.pipeline.observer import Observer
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field
from sprayerd.speed.factory import open_speed_source
from tests.core.harness import CoreHarness
from tests.rigs import CAMERA, build_config, build_lanes, simulate_pass

FINE_NOZZLES = build_lanes(20, 0.04)


def generate_discs(disc_count=25, half_width_m=0.33):
    rng = np.random.default_rng(1)
    return [(2.2 + 4 * i / disc_count, rng.uniform(-half_width_m, half_width_m), 0.014) for i in range(disc_count)]


FIELD = generate_disc_field(7, 1.28, generate_discs())
STEADY_DRIVE = Drive([(0, 2)], 3.4)


def assert_accurate_pass(result, bare_pct=2.5):
    assert result.score.hit_pct == 100
    assert result.score.bare_wetted_pct < bare_pct
    assert (result.controller.coverage.totals.unseen_m2, result.controller.coverage.totals.late_sprays) == (0, 0)


@pytest.mark.parametrize(
    "mount",
    [
        {"pitch_deg": 30, "ahead_m": 0.5},
        {"pitch_deg": -20, "ahead_m": 2.0},
        {"roll_deg": 15, "right_m": -0.25},
        {"yaw_deg": 20, "pitch_deg": 20},
        {"rotation_deg": 90, "pitch_deg": 10},
        {"rotation_deg": 180, "mirrored": True, "right_m": 0.1},
        {"height_m": 0.6, "hfov_deg": 110},
    ],
    ids=str,
)
def test_spray_is_accurate_for_any_camera_mount(mount):
    mounted_config = build_config(camera=mount, nozzles=FINE_NOZZLES)
    assert_accurate_pass(simulate_pass(FIELD, STEADY_DRIVE, mounted_config))
    assert (
        simulate_pass(FIELD, STEADY_DRIVE, build_config(nozzles=FINE_NOZZLES), truth=mounted_config).score.hit_pct < 70
    )


def test_lens_calibration_corrects_barrel_distortion():
    lens = {
        "size_px": [320, 240],
        "focal_px": [250, 252],
        "centre_px": [166, 115],
        "distortion": [-0.25, 0.05, 0, 0, 0],
    }
    matrix = np.array([[250, 0, 166], [0, 252, 115], [0, 0, 1]], float)
    pixels = np.dstack(np.meshgrid(np.arange(320.0), np.arange(240.0))).reshape(-1, 1, 2)
    # Where each distorted pixel lies in a pinhole image with a 90 degree field of view.
    sources = (cv2.undistortPoints(pixels, matrix, np.array(lens["distortion"], float)) * 320 + (319.5, 239.5)).astype(
        "f4"
    )

    class BarrelDistortionCamera(FieldCamera):
        def decode(self):
            self.size_px = (640, 480)
            frame, self.size_px = super().decode(), (320, 240)
            return cv2.remap(frame, sources.reshape(240, 320, 2), None, cv2.INTER_LINEAR)

    def measure_hit_pct(camera):
        barrel = BarrelDistortionCamera(
            field, STEADY_DRIVE, CameraConfig(**CAMERA | {"hfov_deg": 90, "size_px": [640, 480]})
        )
        barrel.size_px = (320, 240)
        return simulate_pass(
            field, STEADY_DRIVE, build_config(camera=camera, nozzles=build_lanes(30, 0.04)), cameras=[barrel]
        ).score.hit_pct

    field = generate_disc_field(7, 1.28, generate_discs(half_width_m=0.55))
    assert measure_hit_pct({"lens": lens}) == 100
    assert measure_hit_pct({}) < 80


def test_uneven_nozzles_and_one_very_slow_valve():
    nozzles = {"right_m": [-0.3, -0.1, 0, 0.25], "width_m": [0.3, 0.1, 0.1, 0.4], "open_ms": [12, 12, 12, 312]}
    assert_accurate_pass(
        simulate_pass(FIELD, STEADY_DRIVE, build_config(nozzles=nozzles | {"shortest_pulse_ms": 12})), 25
    )


def test_two_cameras_share_a_boom():
    field = generate_disc_field(7, 2.6, generate_discs(half_width_m=1.1))
    assert_accurate_pass(
        simulate_pass(
            field,
            STEADY_DRIVE,
            build_config(camera=[{"right_m": -0.6}, {"right_m": 0.6}], nozzles=build_lanes(60, 0.04)),
        )
    )


def test_accuracy_is_independent_of_acceleration_and_inference_latency():
    drive = Drive([(0, 1), (1.5, 3), (3, 1)], 3.8)
    assert_accurate_pass(simulate_pass(FIELD, drive, build_config(nozzles=FINE_NOZZLES), latency_s=0.15))


@pytest.mark.parametrize("behind_axle_m", [0, 2])
def test_weeds_displaced_laterally_in_a_turn_are_hit(behind_axle_m):
    drive = Drive([(0, 1.5)], 4.5, [(0, 0), (1, 0), (2, 10)], behind_axle_m)
    under_boom = [
        drive.to_field_frame(at_s, 0, (-0.3, 0.05, 0.3)[i % 3]) for i, at_s in enumerate(np.arange(1.5, 4.2, 0.1))
    ]
    field = generate_disc_field(8, 5, [(float(ahead_m), float(right_m), 0.014) for ahead_m, right_m in under_boom])
    assert (
        simulate_pass(field, drive, build_config(nozzles=FINE_NOZZLES | {"behind_axle_m": behind_axle_m})).score.hit_pct
        == 100
    )
    assert (
        simulate_pass(
            field,
            drive,
            build_config(camera={"follow_height": False}, nozzles=FINE_NOZZLES | {"behind_axle_m": 2 - behind_axle_m}),
        ).score.hit_pct
        < 60
    )


class FrameIndexObserver(Observer):
    def __init__(self):
        self.frame_indices = []

    def on_frame_processed(self, camera, exposure_s, image):
        self.frame_indices.append(round(exposure_s * 30))


@pytest.mark.parametrize(
    ("speed_mps", "camera", "stride"),
    [
        (0.5, {}, 10),
        (0.5, {"every_nth_frame": 4}, 4),
        (5, {}, 4),
        (5, {"overlap_pct": 60}, 2),
        (5, {"fixed_stride": True}, 10),
        (5, {"ahead_m": 0.4}, 2),
    ],
)
def test_frame_stride_shrinks_to_keep_ground_covered(speed_mps, camera, stride):
    observer = FrameIndexObserver()
    result = simulate_pass(FIELD, Drive([(0, speed_mps)], 1.2), build_config(camera=camera), observers=[observer])
    assert set(np.diff(observer.frame_indices)) == {stride}
    assert (result.controller.coverage.totals.unseen_m2 > 0) == ("fixed_stride" in camera)


@pytest.mark.parametrize("speed_mps", [3, 0, 0.12, -1])
def test_memory_is_bounded_at_any_speed(speed_mps):
    harness, sizes = CoreHarness().drive(speed_mps), []
    for _ in range(3):
        for _ in range(120):
            harness.feed_observation([(1.0, 1.02, 0.02, 0.08)]).drive(speed_mps, 0.15)
        sizes.append(len(pickle.dumps((harness.core.planner.ground_map, harness.core.odometry, harness.core.coverage))))
    assert sizes[2] < 1.3 * sizes[0] < 1e7


@pytest.mark.parametrize("level", [0, 255])
def test_ground_in_a_clipped_image_region_is_unseen(level):
    class HalfClippedCamera(FieldCamera):
        def decode(self):
            frame = super().decode()
            frame[:, :160] = level
            return frame

    core = simulate_pass(
        FIELD, STEADY_DRIVE, build_config(), cameras=[HalfClippedCamera(FIELD, STEADY_DRIVE, build_config().camera[0])]
    ).controller
    assert core.coverage.totals.unseen_m2 == pytest.approx(6.5 * 0.6, rel=0.1)
    assert [active.fault.value for active in core.faults.active] == ["ground_unseen"]


def test_extrapolation_of_a_sparse_speed_log_is_bounded(tmp_path):
    (tmp_path / "speed.csv").write_text("time_s,speed_mps\n0,0\n1,1\n10,1\n")
    config, drive = (
        build_config(speed={"source": "log", "path": str(tmp_path / "speed.csv")}),
        Drive([(0, 0), (1, 1)], 7),
    )
    result = simulate_pass(FIELD, drive, config, speeds=[open_speed_source(config.speed[0], 0)])
    assert (result.score.hit_pct, len(result.pulses) < 40) == (100, True)
