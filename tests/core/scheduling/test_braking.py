"""The dose under braking, at each sample rate and lag."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprayerd.core.events import SpeedSample
from sprayerd.simulation.dose import compute_doses_l_ha
from sprayerd.simulation.drive import Drive
from tests.core.scheduling.test_dose import BOARD, RELAYS, build_broadcast_tables
from tests.core.simulated_pass import run_events, sample_speed
from tests.rigs import build_config

MAX_L_HA, TARGET_MPS, MAX_DOSE_MPS = 180, 12 / 3.6, 8 / 3.6
VALVES = pytest.mark.parametrize("valves", [RELAYS, BOARD], ids=["relays", "board"])
SOURCES = [(0.05, 0.0), (0.1, 0.1), (0.2, 0.3), (0.5, 0.2), (1.0, 0.0), (1.0, 0.3), (2.0, 0.0)]  # interval_s, lag_s


def simulate_doses_l_ha(drive, valves, samples):
    config = build_config(**build_broadcast_tables(valves, right_m=[0.0]))
    pulses, core = run_events(config, drive, samples)
    return compute_doses_l_ha(drive, config.nozzles, pulses)[0], core


def build_stop(speed_mps, start_s, braking_mps2):
    rest_s = start_s + speed_mps / braking_mps2
    return Drive([(start_s, speed_mps), (rest_s, 0)], rest_s + 1)


@VALVES
@pytest.mark.parametrize("start_s", [2.0, 2.3, 2.6, 2.9])
def test_a_stop_from_the_target_speed_at_1_hz_stays_within_the_maximum_dose(valves, start_s):
    drive = build_stop(TARGET_MPS, start_s, 1.0)
    doses_l_ha, _ = simulate_doses_l_ha(drive, valves, sample_speed(drive, 1.0))
    assert 120 <= doses_l_ha.max() <= MAX_L_HA


@settings(max_examples=30)
@given(st.sampled_from(SOURCES), st.floats(2.3, 4.4), st.floats(0, 1), st.floats(0.5, 1))
def test_braking_within_the_documented_limit_never_exceeds_the_maximum_dose(source, speed_mps, phase, fraction):
    interval_s, lag_s = source
    limit_mps2 = min(1.0, 0.9 * (min(speed_mps, TARGET_MPS) - MAX_DOSE_MPS) / (interval_s + lag_s + 0.043))
    drive = build_stop(speed_mps, 2 + phase * interval_s, fraction * limit_mps2)
    doses_l_ha, _ = simulate_doses_l_ha(drive, RELAYS, sample_speed(drive, interval_s, lag_s))
    assert doses_l_ha.max() <= MAX_L_HA


@VALVES
@pytest.mark.parametrize(("interval_s", "lag_s"), SOURCES)
def test_a_steady_target_speed_is_never_interrupted(valves, interval_s, lag_s):
    drive = Drive([(0, TARGET_MPS)], 6)
    doses_l_ha, core = simulate_doses_l_ha(drive, valves, sample_speed(drive, interval_s, lag_s))
    assert doses_l_ha[400:-400] == pytest.approx(120, rel=0.01)
    assert core.coverage.totals.pulses == 1


@pytest.mark.parametrize("speed_kmh", [9, 10, 11])
@pytest.mark.parametrize(("interval_s", "lag_s"), SOURCES)
def test_a_steady_speed_within_the_dose_range_is_never_interrupted(speed_kmh, interval_s, lag_s):
    drive = Drive([(0, speed_kmh / 3.6)], 6)
    doses_l_ha, core = simulate_doses_l_ha(drive, RELAYS, sample_speed(drive, interval_s, lag_s))
    assert doses_l_ha[400:-400] == pytest.approx(120 * 12 / speed_kmh, rel=0.01)
    assert core.coverage.totals.pulses == 1


@pytest.mark.parametrize("speed_mps", [0.5, 1.5, 2.5])
def test_pulsing_at_1_hz_keeps_a_steady_speed_within_the_dose_range(speed_mps):
    drive = Drive([(0, speed_mps)], 6)
    doses_l_ha, _ = simulate_doses_l_ha(drive, BOARD, sample_speed(drive, 1.0))
    steady_doses_l_ha = doses_l_ha[len(doses_l_ha) // 4 : -len(doses_l_ha) // 4]
    assert 90 <= steady_doses_l_ha.min() <= steady_doses_l_ha.max() <= MAX_L_HA


def test_sparse_speed_log_needs_no_braking_allowance():
    drive = Drive([(0, 2.5)], 5)
    doses_l_ha, _ = simulate_doses_l_ha(drive, RELAYS, [SpeedSample(at_s, at_s, 2.5, 150) for at_s in (0, 0.01)])
    assert doses_l_ha[100:-300] == pytest.approx(160, rel=0.01)
