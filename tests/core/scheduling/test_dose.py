import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprayerd.config.rig import build_rig
from sprayerd.core.events import OperatorCommand
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.replay.virtual_run import VirtualRun
from sprayerd.simulation.dose import compute_doses_l_ha
from sprayerd.simulation.drive import Drive, IdealSpeedSource
from tests.core.harness import CoreHarness
from tests.rigs import build_config, build_lanes

# 120 L/ha at 12 km/h, 180 at 8 km/h and 90 at 16 km/h.
JOB = {"growing": "fallow", "target_l_ha": 120, "allowed_l_ha": [90, 180], "tank_l": 1}
BOOM = {**build_lanes(24, 0.25), "flow_lpm": 0.6, "behind_axle_m": 1.5}
WIDE_CAMERA = {"height_m": 3, "hfov_deg": 100}
RELAYS, BOARD = {"driver": "lcus", "port": "x"}, {"driver": "board", "port": "x", "board": "mega", "active_low": True}


def build_broadcast_tables(valves=RELAYS, **nozzles):
    return {
        "job": JOB,
        "nozzles": BOOM | nozzles,
        "valves": valves,
        "spray": {"mode": "broadcast"},
        "camera": WIDE_CAMERA,
    }


def simulate_doses(drive, **tables):
    config, pulses = build_config(**tables), []
    run = VirtualRun(build_rig(config), [PulseObserver(pulses.append)])
    run.feed_event(OperatorCommand(0, "arm"))
    for sample in IdealSpeedSource(drive).generate_readings(0):
        if sample.at_s > drive.duration_s:
            break
        run.feed_event(sample)
    run.finish(drive.duration_s)
    return compute_doses_l_ha(drive, config.nozzles, pulses), run.core


@pytest.mark.parametrize("valves", [RELAYS, BOARD])
def test_no_spot_is_overdosed_from_2_to_15_kmh_with_a_turn(valves):
    knots = [(0, 2 / 3.6), (2, 2 / 3.6), (8, 15 / 3.6), (10, 15 / 3.6), (12, 9 / 3.6), (16, 9 / 3.6), (18, 2 / 3.6)]
    drive = Drive(knots, 20, [(0, 0), (9, 0), (10, 20), (16, 20), (17, 0)], 1.5)
    doses_by_nozzle, core = simulate_doses(drive, **build_broadcast_tables(valves))
    assert 110 < max(doses.max() for doses in doses_by_nozzle) <= 180
    assert (core.coverage.totals.too_slow_m2 > 10) == (valves is RELAYS)


@settings(max_examples=12)
@given(st.lists(st.floats(0.5, 4.2), min_size=3, max_size=3), st.floats(-8, 8), st.sampled_from([RELAYS, BOARD]))
def test_narrow_dose_range_is_not_exceeded_at_low_acceleration(speeds_mps, yaw_rate_dps, valves):
    drive = Drive([(6 * i, speed_mps) for i, speed_mps in enumerate(speeds_mps)], 12, [(4, 0), (7, yaw_rate_dps)])
    tables = build_broadcast_tables(valves, right_m=[-2, 0, 2]) | {"job": JOB | {"allowed_l_ha": [90, 140]}}
    assert max(doses.max() for doses in simulate_doses(drive, **tables)[0]) <= 140


@pytest.mark.parametrize("speed_kmh", [1, 2, 3.3, 5, 7])
def test_pwm_maintains_the_target_dose_at_both_boom_ends_in_a_turn(speed_kmh):
    drive = Drive([(0, speed_kmh / 3.6)], 4, [(0, np.degrees(speed_kmh / 3.6 / 20))], 1.5)
    doses_by_nozzle, _ = simulate_doses(drive, **build_broadcast_tables(BOARD))
    for doses in (doses_by_nozzle[0], doses_by_nozzle[-1]):
        steady_doses = doses[len(doses) // 4 : -len(doses) // 4]
        assert (steady_doses.mean(), steady_doses.max()) == pytest.approx((120, 120), rel=0.02)


def test_pwm_frequency_and_pattern_length_are_configurable():
    def count_pulses_per_nozzle(**nozzles):
        return len(CoreHarness(**build_broadcast_tables(BOARD, **nozzles)).drive(0.5, 2).pulses) / 24

    assert count_pulses_per_nozzle(pwm_hz=6) == pytest.approx(10, abs=1)
    assert count_pulses_per_nozzle(pwm_hz=11) == pytest.approx(20, abs=1)
    assert count_pulses_per_nozzle(pwm_hz=6, pattern_m=0.25) == pytest.approx(12, abs=1)
    assert count_pulses_per_nozzle(pwm_hz=3, pattern_m=0.25) == pytest.approx(4, abs=1)


def test_pwm_sprays_a_small_weed():
    harness = (
        CoreHarness(job=JOB, nozzles=BOOM, valves=BOARD)
        .drive(0.5)
        .feed_observation([(1.0, 1.03, 0.1, 0.13)])
        .drive(0.5, 3)
    )
    assert harness.pulses
    assert all(
        nozzle == 13 and 0.985 < start_m < end_m < 1.06 for nozzle, start_m, end_m in harness.get_wet_intervals_m(0.5)
    )


def test_low_speed_closes_valves_and_high_speed_raises_underdose():
    harness = CoreHarness(**build_broadcast_tables()).send_command("refill").drive(1, 1)
    assert (harness.open_nozzles, harness.faults) == ([], {"too_slow"})
    assert harness.core.coverage.totals.too_slow_m2 == pytest.approx(6, rel=0.11)
    assert len(harness.drive(5, 2.5).open_nozzles) == 24
    assert "underdose" in harness.faults


def test_tank_level_decreases_and_raises_faults():
    harness = CoreHarness(**build_broadcast_tables()).drive(0, 0.2)
    assert (harness.core.tank.get_remaining_l(0), harness.faults) == (None, {"tank_unknown"})
    harness.send_command("refill").drive(3, 2).drive(0, 1)  # 0.24 L/s
    assert harness.core.tank.get_remaining_l(harness.core.coverage.totals.litres) == pytest.approx(0.52, abs=0.03)
    assert "tank_low" in harness.drive(3, 2).faults
    assert "tank_empty" in harness.drive(3, 0.5).faults
    assert harness.send_command("refill").drive(3, 0.2).faults == set()


def test_reversing_does_not_spray_pwm_gaps():
    harness = (
        CoreHarness(job=JOB, nozzles=BOOM, valves=BOARD)
        .drive(0.8)
        .feed_observation([(0.8, 1.1, 0.1, 0.13)])
        .drive(0.8, 1.5)
    )
    pulse_count = len(harness.pulses)
    assert pulse_count > 5
    assert len(harness.drive(0, 0.2).drive(-0.8, 0.6).drive(0, 0.2).drive(0.8, 1.5).pulses) == pulse_count
