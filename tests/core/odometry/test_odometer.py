import cmath
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.core.events import SpeedSample
from sprayerd.core.odometry.odometer import Odometry, OdometryUncertainty


def build_odometry(times_s, speeds_mps, lag_s=0.0, **fields):
    odometry = Odometry()
    for at_s, speed_mps in zip(times_s, np.broadcast_to(speeds_mps, len(times_s)).tolist(), strict=True):
        odometry.add_sample(SpeedSample(at_s + lag_s, at_s, speed_mps, 1, **fields))
    return odometry


@given(st.lists(st.floats(-5, 5), min_size=2, max_size=25), st.floats(0, 1))
def test_noiseless_speed_is_interpolated_linearly(speeds_mps, fraction):
    times_s = np.arange(len(speeds_mps)) / 10
    grid_s = np.linspace(0, fraction * times_s[-1], 4001)
    travel_m = np.interp((grid_s[1:] + grid_s[:-1]) / 2, times_s, speeds_mps).sum() * grid_s[1]
    odometry = build_odometry(times_s, speeds_mps)
    assert odometry.get_pose_at(grid_s[-1]).travel_m == pytest.approx(travel_m, abs=1e-4)
    assert odometry.estimate_uncertainty(0.6, 0.04) == OdometryUncertainty(0, 0)


@given(st.permutations(range(1, 8)))
def test_late_samples_correct_the_history(order):
    steps = np.array([0, *order])
    reference_odometry = build_odometry(np.arange(8) / 10, 1 + np.arange(8) ** 2 / 100, noise_mps=0.05)
    assert build_odometry(steps / 10, 1 + steps**2 / 100, noise_mps=0.05).motion == reference_odometry.motion


def test_simultaneous_samples_add_no_travel():
    assert build_odometry([0.0] * 200, 5.0).motion.travel_m == 0


def test_constant_yaw_rate_follows_circle():
    pose = build_odometry(np.arange(0, 10.01, 0.1), 2.0, yaw_rate_rps=0.1).get_pose_at(10.3)
    assert abs(pose.position - (20j - 20j * cmath.exp(1.03j))) < 1e-6
    assert pose.heading_rad == pytest.approx(1.03)


def test_held_yaw_rate_expires():
    odometry = build_odometry([0.0], 2.0, yaw_rate_rps=0.1)
    for step in range(1, 40):
        odometry.add_sample(SpeedSample(step / 10, step / 10, 2.0, 1))
    assert odometry.motion.curvature_per_m == 0


def test_reset_freezes_pose_and_next_sample_resumes_from_it():
    odometry = build_odometry([0, 0.1], 2.0)
    odometry.reset_history(0.6)
    assert not odometry.has_pose_at(0.6)
    odometry.add_sample(SpeedSample(9, 9, 1.0, 1))
    assert odometry.get_pose_at(9.5).travel_m == pytest.approx(1.7)


def test_uncertainty_bounds_error_and_grows_with_noise_and_lag():
    rng, times_s, errors_m = np.random.default_rng(0), np.arange(0, 2.01, 0.1), []
    for _ in range(100):
        odometry = build_odometry(times_s, rng.normal(2, 0.05, len(times_s)), 0.2, noise_mps=0.05)
        errors_m.append(odometry.get_pose_at(2.29).travel_m - odometry.get_pose_at(1.69).travel_m - 1.2)
    uncertainty_m = odometry.estimate_uncertainty(0.6, 0.04).travel_m
    assert uncertainty_m / 2 < np.std(errors_m) < uncertainty_m
    assert (
        build_odometry(times_s, 2, 0.2, noise_mps=0.01).estimate_uncertainty(0.6, 0.04).travel_m < 0.7 * uncertainty_m
    )
    assert (
        build_odometry(times_s, 2, 0.0, noise_mps=0.05).estimate_uncertainty(0.6, 0.04).travel_m < 0.7 * uncertainty_m
    )
    assert build_odometry(times_s, 2, yaw_rate_noise_rps=0.01).estimate_uncertainty(
        0.6, 0.04
    ).heading_rad == pytest.approx(0.006)


def test_noisy_stop_never_predicts_reverse():
    odometry = build_odometry(np.arange(6) / 10, [1, 0.8, 0.6, 0.4, 0.2, 0], noise_mps=0.1)
    assert odometry.motion.predict_speed_mps(math.pi) == 0
