import numpy as np
import pytest

from hil.bench.calibration_scene import build_mount
from sprayerd.commissioning.calibration.speed import calibrate_speed_from_run, fit_lag
from sprayerd.errors import SprayerError
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field

RUN_PROFILE = [(0, 0), (0.5, 0), (2.5, 3), (3.5, 1), (4.5, 3), (6.5, 0)]
RUN_M = 10.0


def build_trace(knots, duration_s, rate_hz, noise_mps, lag_s=0.0):
    times_s = np.arange(0, duration_s, 1 / rate_hz)
    errors_mps = np.random.default_rng(rate_hz).normal(0, noise_mps, len(times_s))
    return np.array([times_s, np.interp(times_s - lag_s, *np.transpose(knots)) + errors_mps])


@pytest.fixture
def log_harness(harness):
    harness.edit_config('source = "fixed"\nkmh = 0', 'source = "log"\npath = "speed.csv"\nscale = 1.1\nlag_ms = 50')
    return harness


def test_recorded_run_determines_scale_and_lag(log_harness):
    log_harness.edit_config("/dev/no-such-camera", "pass.avi")
    log_harness.record_video(
        FieldCamera(generate_disc_field(13, 1.4, []), Drive(RUN_PROFILE, 7.5), build_mount(size_px=(320, 240)))
    )
    rows = [f"{at_s:.1f},{speed_mps / 1.04:.4f}\n" for at_s, speed_mps in build_trace(RUN_PROFILE, 7.5, 10, 0, 0.18).T]
    (log_harness.directory / "speed.csv").write_text("time_s,speed_mps\n" + "".join(rows))
    log_harness.calibrate("speed", "--measured-m", RUN_M)
    assert log_harness.config.speed[0].scale == pytest.approx(1.04, abs=0.002)
    assert log_harness.config.speed[0].lag_ms == pytest.approx(180, abs=5)


@pytest.mark.parametrize("lag_s", [-0.1, 0.0, 0.23, 0.9])
def test_lag_fit_tolerates_noise_and_camera_gaps(lag_s):
    profile = [(2 * i, 3.5 if i % 2 else 1.0) for i in range(12)]
    camera_trace = build_trace(profile, 22, 30, 0.02)
    fitted_lag_s, sigma_s = fit_lag(build_trace(profile, 22, 10, 0.05, lag_s), camera_trace[:, camera_trace[0] % 5 < 4])
    assert abs(fitted_lag_s - lag_s) < 3 * sigma_s < 0.015


def test_lag_fit_rejects_constant_speed_or_empty_camera_trace():
    constant_profile = [(0, 2)]
    with pytest.raises(SprayerError, match="changed too little"):
        fit_lag(build_trace(constant_profile, 20, 10, 0.05), build_trace(constant_profile, 20, 30, 0.02))
    with pytest.raises(SprayerError, match="could not track the ground"):
        fit_lag(build_trace(RUN_PROFILE, 8, 10, 0), np.zeros((2, 0)))


def test_run_with_nonzero_initial_speed_or_sample_gap_is_rejected(log_harness):
    full_trace = build_trace(RUN_PROFILE, 7, 10, 0)
    with pytest.raises(SprayerError, match="start and end at a standstill"):
        calibrate_speed_from_run(log_harness.config, 0, full_trace[:, 15:], None, RUN_M)
    with pytest.raises(SprayerError, match="sample gap"):
        calibrate_speed_from_run(log_harness.config, 0, np.delete(full_trace, np.s_[20:50], axis=1), None, RUN_M)


def test_entered_distances_multiply_scale(log_harness):
    log_harness.assert_rejected("a scale error over", "speed", "--measured-m", 50, "--shown-m", 164)
    log_harness.assert_rejected("must be 10 to", "speed", "--measured-m", 2, "--shown-m", 2)
    log_harness.calibrate("speed", "--measured-m", 50, "--shown-m", 55)
    assert log_harness.config.speed[0].scale == 1


def test_fixed_speed_source_is_rejected(harness):
    harness.assert_rejected("not a sensor", "speed", "--measured-m", 50)
