"""Arbitration between speed sources, tested through the controller."""

import math
from dataclasses import replace

import numpy as np
import pytest

from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.core.events import CameraPose, OperatorCommand, SpeedSample, Tick
from sprayerd.core.faults import Fault
from tests.rigs import build_config


def build_samples(priority, speed, start_s=0.0, end_s=10.0, step_s=0.1, lag_s=0.0, scatter_mps=0.0, **fields):
    rng, fields = np.random.default_rng(priority), {"basis": "ground", "noise_mps": 0.02} | fields
    return [
        SpeedSample(
            at_s + lag_s,
            at_s,
            (speed(at_s) if callable(speed) else speed) + rng.normal(0, scatter_mps),
            0.5,
            source=priority,
            **fields,
        )
        for at_s in np.arange(start_s, end_s, step_s).tolist()
    ]


def run_controller(*streams, until_s=10.0):
    """Return the controller, and the travel, speed and active source at every 10 ms tick."""
    controller, trace = Controller(build_rig(build_config())), []
    events = [sample for samples in streams for sample in samples if sample.at_s < until_s]
    for event in sorted(events + [Tick(step / 100) for step in range(round(100 * until_s))], key=lambda e: e.at_s):
        motion = controller.step(event).motion
        if isinstance(event, Tick):
            trace.append(
                (
                    motion.predict_travel_m(event.at_s),
                    motion.predict_speed_mps(event.at_s),
                    controller.speed_arbiter.active_source,
                )
            )
    return controller, *np.array(trace, float).T


def compute_sine_mps(at_s):
    return 2 + 0.5 * math.sin(at_s)


def test_failover_and_recovery_keep_travel_continuous():
    primary = build_samples(0, compute_sine_mps, end_s=4) + build_samples(0, compute_sine_mps, start_s=7)
    secondary = build_samples(1, lambda at_s: 1.1 * compute_sine_mps(at_s), start_s=0.03, lag_s=0.05, basis="drive")
    _, travel_m, _, source = run_controller(primary, secondary)
    times_s = np.arange(1000) / 100
    error_m = travel_m - (2 * times_s + 0.5 - 0.5 * np.cos(times_s))
    assert source[[300, 600, 900]].tolist() == [0, 1, 0]
    assert np.abs(np.diff(error_m[300:])).max() < 0.003
    assert np.ptp(error_m[300:]) < 0.02  # uncorrected, the slip alone would add 0.5 m


def test_lower_priority_source_does_not_affect_travel():
    assert (
        run_controller(build_samples(0, 2.0), build_samples(1, 3.0))[1].tolist()
        == run_controller(build_samples(0, 2.0))[1].tolist()
    )


def test_speed_is_lost_when_all_sources_time_out():
    controller, _, speed_mps, _ = run_controller(
        build_samples(0, 2.0, end_s=1), build_samples(1, 2.0, end_s=2), until_s=3
    )
    assert (speed_mps[235], speed_mps[245]) == (pytest.approx(2), 0)
    assert controller.faults.is_active(Fault.SPEED_LOST)


@pytest.mark.parametrize("implausible_mps", [40, math.nan, 9.5])
def test_implausible_sample_is_discarded(implausible_mps):
    primary = build_samples(0, lambda at_s: implausible_mps if round(10 * at_s) == 20 else 2.0)
    assert np.nanmax(run_controller(primary, build_samples(1, 2.0), until_s=3)[2]) == pytest.approx(2)
    assert run_controller(primary, until_s=2.05)[0].faults.is_active(Fault.SPEED_ABSURD)


@pytest.mark.parametrize("basis", ["pulses", "drive", "ground", "camera"])
def test_source_stuck_at_zero_is_reported_and_excluded(basis):
    stuck_samples = build_samples(0, lambda at_s: 0.0 if 2 < at_s < 6 else 2.0, basis=basis)
    controller, _, speed_mps, source = run_controller(stuck_samples, build_samples(1, 2.0), until_s=5)
    assert (source[-1], speed_mps[-1]) == (1, pytest.approx(2, abs=0.02))
    assert controller.faults.is_active(Fault.SPEED_SOURCE_DOWN, 0)
    controller, _, _, source = run_controller(stuck_samples, build_samples(1, 2.0))
    assert source[-1] == 0
    assert not controller.faults.active


@pytest.mark.parametrize(("primary", "other"), [("ground", "pulses"), ("pulses", "drive"), ("pulses", "stated")])
def test_wheel_spin_and_fixed_speed_never_override_stop(primary, other):
    assert not run_controller(build_samples(0, 0.0, basis=primary), build_samples(1, 2.0, basis=other), until_s=4)[
        2
    ].any()


def test_vision_is_rescaled_to_primary_and_reduces_latency():
    def compute_braking_speed_mps(at_s):
        return 3 - 2 * max(0.0, at_s - 8)

    gnss = build_samples(0, compute_braking_speed_mps, lag_s=0.2, scatter_mps=0.05, noise_mps=0.05)
    overscaled_vision = build_samples(
        1, lambda at_s: 1.2 * compute_braking_speed_mps(at_s), step_s=1 / 30, lag_s=0.03, basis="camera", noise_mps=0.01
    )
    _, travel_m, speed_mps, _ = run_controller(gnss, overscaled_vision, until_s=9)
    assert travel_m[800] - travel_m[500] == pytest.approx(9, rel=0.01)
    assert speed_mps[820] == pytest.approx(2.6, abs=0.05)
    assert run_controller(gnss, until_s=9)[2][820] > 2.8


def test_drifting_vision_source_is_excluded():
    vision = build_samples(1, lambda at_s: 2 + math.sin(4 * at_s), step_s=1 / 30, basis="camera", noise_mps=0.005)
    assert np.abs(run_controller(build_samples(0, 2.0), vision)[2][300:] - 2).max() < 0.05


@pytest.mark.parametrize("sign_source", [{"basis": "camera"}, {"basis": "ground", "signed": False}])
def test_an_unsigned_source_takes_its_sign_from_another(sign_source):
    wheel, fixed = build_samples(0, 1.0, basis="pulses", signed=False), build_samples(2, 1.0, basis="stated")
    assert run_controller(wheel, build_samples(1, -1.0, **sign_source), fixed, until_s=2)[2][-1] == pytest.approx(
        -1, abs=0.02
    )


def test_signed_source_overrides_inferred_reverse():
    assert run_controller(build_samples(0, -1.0, signed=False), build_samples(1, 1.0, basis="drive"), until_s=2)[2][
        -1
    ] == pytest.approx(1, abs=0.02)


def test_yaw_rate_comes_from_lowest_noise_source():
    noisy_samples = build_samples(1, 2.0, yaw_rate_rps=0.2, yaw_rate_noise_rps=0.02)
    precise_samples = build_samples(2, 2.0, yaw_rate_rps=0.1, yaw_rate_noise_rps=0.001)
    assert run_controller(build_samples(0, 2.0), noisy_samples, precise_samples, until_s=3)[
        0
    ].odometry.motion.curvature_per_m == pytest.approx(0.05, rel=0.01)
    assert (
        run_controller(build_samples(0, 2.0, yaw_rate_rps=0.01, yaw_rate_noise_rps=0.01), until_s=1)[
            0
        ].odometry.motion.heading_rad
        == 0
    )


def test_margins_widen_with_measured_noise():
    def measure_margin_m(speed=compute_sine_mps, **fields):
        return run_controller(build_samples(0, speed, noise_mps=0, basis="stated", **fields))[0].planner.margins.along_m

    assert measure_margin_m() == 0.01
    assert measure_margin_m(lambda at_s: 1.5 + abs(at_s % 4 - 2)) == 0.01
    assert 0.015 < measure_margin_m(scatter_mps=0.05) < measure_margin_m(scatter_mps=0.15)


def build_poses(speed, end_s=10.0):
    times_s = np.arange(0.1, end_s, 0.05).tolist()
    return [
        CameraPose(at_s, 0, at_s, at_s - 0.05, 0.05 * speed(at_s), 0, 0, 1, speed_mps=speed(at_s)) for at_s in times_s
    ]


def test_only_source_is_lost_while_it_reads_zero_and_the_camera_moves():
    events = build_samples(0, lambda at_s: 2.0 * (at_s < 2)), build_poses(lambda at_s: 2.0 * (at_s < 6))
    faults = run_controller(*events, until_s=3.3)[0].faults
    assert faults.is_active(Fault.SPEED_LOST)
    assert faults.is_active(Fault.SPEED_SOURCE_DOWN, 0)
    assert run_controller(*events, until_s=7)[0].is_stationary


def test_camera_at_a_standstill_prevents_failover_to_a_moving_source():
    events = build_samples(0, 0.0, basis="drive"), build_samples(1, 1.0), build_poses(lambda _: 0.0)
    assert not run_controller(*events, until_s=4)[2].any()


def test_late_start_of_a_receiver_is_not_a_fault():
    receiver = build_samples(0, lambda at_s: 0.8 * (at_s > 3.9), step_s=0.2, lag_s=0.4)
    controller, _, _, source = run_controller(receiver, build_poses(lambda at_s: 0.8 * (at_s > 2)), until_s=5)
    assert (source[50:] == 0).all()
    assert not controller.faults.is_active(Fault.SPEED_SOURCE_DOWN, 0)


@pytest.mark.parametrize("is_other_signed", [False, True])
def test_sign_that_flips_at_speed_is_overridden_by_a_steady_source(is_other_signed):
    flipping = build_samples(0, lambda at_s: -2.0 if 2 < at_s < 6 else 2.0, basis="drive")
    steady = build_samples(1, 2.0, signed=is_other_signed)
    assert run_controller(flipping, steady, until_s=4)[0].faults.is_active(Fault.SPEED_MISMATCH, 0)
    controller, _, speed_mps, _ = run_controller(flipping, steady)
    assert speed_mps[10:] == pytest.approx(2, abs=0.02)
    assert not controller.faults.active


@pytest.mark.parametrize("reversal_s", [0.01, 2.0])
def test_reversal_that_both_sources_show_is_accepted(reversal_s):
    def compute_speed_mps(at_s):
        return float(np.interp(at_s, [2, 2 + reversal_s], [2, -2]))

    streams = build_samples(0, compute_speed_mps), build_samples(1, compute_speed_mps, start_s=0.03, lag_s=0.2)
    controller, _, speed_mps, _ = run_controller(*streams, until_s=6)
    assert speed_mps[500:] == pytest.approx(-2, abs=0.05)
    assert not controller.faults.is_active(Fault.SPEED_MISMATCH, 0)


@pytest.mark.parametrize(("other_mps", "is_expected"), [(2.5, False), (3.7, True), (0.9, True), (-2.0, True)])
def test_lasting_difference_between_sources_is_an_alarm(other_mps, is_expected):
    streams = build_samples(0, 2.0, end_s=5), build_samples(1, other_mps, basis="drive")
    assert run_controller(*streams, until_s=4)[0].faults.is_active(Fault.SPEED_MISMATCH, 0) == is_expected
    assert not run_controller(*streams, until_s=6)[0].faults.is_active(Fault.SPEED_MISMATCH, 0)


def test_travel_before_a_stuck_source_is_excluded_counts_as_unmeasured():
    streams = build_samples(0, lambda at_s: 2.0 * (at_s < 2), basis="pulses"), build_samples(1, 2.0)
    controller = run_controller([OperatorCommand(0, "arm")], *streams, until_s=5)[0]
    assert controller.coverage.totals.unmeasured_s == pytest.approx(1.1, abs=0.15)


@pytest.mark.parametrize("step_s", [0.1, 1.0])
@pytest.mark.parametrize("speed_mps", [0.4, 0.6])
def test_source_stuck_at_zero_is_lost_at_a_low_speed(speed_mps, step_s):
    samples = build_samples(0, lambda at_s: speed_mps * (at_s < 1), end_s=11, step_s=step_s)
    samples = [replace(sample, timeout_s=2.5) for sample in samples]
    poses = build_poses(lambda _: speed_mps, end_s=11)
    controller = run_controller([OperatorCommand(0, "arm")], samples, poses, until_s=11)[0]
    assert controller.faults.is_active(Fault.SPEED_LOST)
    assert controller.coverage.totals.unmeasured_s == pytest.approx(10, abs=1.2)


def test_sway_at_a_standstill_excludes_no_source():
    poses = build_poses(lambda at_s: math.copysign(0.6, math.sin(3 * at_s)))
    assert (run_controller(build_samples(0, 0.0), poses)[3][1:] == 0).all()


def test_sign_that_flips_to_that_of_a_signed_source_is_accepted():
    corrected = build_samples(0, lambda at_s: math.copysign(2, at_s - 2), basis="drive")
    controller, _, speed_mps, _ = run_controller(corrected, build_samples(1, 2.0), until_s=5)
    assert speed_mps[-1] == pytest.approx(2, abs=0.02)
    assert not controller.faults.active


def test_first_reported_direction_is_not_a_flip():
    streams = build_samples(0, 2.0, end_s=2, signed=False), build_samples(0, -2.0, start_s=2.02)
    speed_mps = run_controller(*streams, build_samples(1, 2.0, signed=False), until_s=5)[2]
    assert speed_mps[-1] == pytest.approx(-2, abs=0.02)
