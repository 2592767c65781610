"""The flow meter and the pressure sensor, against the valves' edges."""

import math

import pytest

from benchmarks.liquid import simulate_liquid
from sprayerd.core.events import LiquidReading
from sprayerd.core.faults import Fault
from sprayerd.core.status import Status
from tests.core.harness import CoreHarness

NOZZLES = {"right_m": [-0.25, 0.25], "width_m": 0.5, "open_ms": 10, "close_ms": 10, "flight_ms": 30, "flow_lpm": 0.6}
NOMINAL_LPS = 0.02  # of both nozzles


def start_broadcast():
    harness = CoreHarness(nozzles=NOZZLES, spray={"mode": "broadcast"}, job={"growing": "fallow", "tank_l": 10})
    return harness.send_command("refill")


def drive_with_sensors(harness, duration_s, flow_lps=None, pressure_bar=None):
    for _ in range(round(2 * duration_s)):
        harness.drive(2, 0.5)
        litres = None if flow_lps is None else flow_lps / 2
        harness.feed_event(LiquidReading, harness.now_s - 0.5, harness.now_s, litres, 0.001, pressure_bar, 3.0)
    return Status.from_controller(harness.core)


@pytest.mark.parametrize(
    ("sensors", "ratio", "expected_faults"),
    [
        ({"flow_lps": 1.15 * NOMINAL_LPS}, 1.15, set()),
        ({"flow_lps": 0.7 * NOMINAL_LPS}, 0.7, {"flow_mismatch"}),
        ({"pressure_bar": 3.63}, 1.1, set()),
        ({"pressure_bar": 1.47}, 0.7, {"pressure_mismatch"}),
        ({"pressure_bar": 1.47, "flow_lps": 0.7 * NOMINAL_LPS}, 0.7, {"pressure_mismatch"}),
        ({"pressure_bar": math.nan}, 1.0, {"pressure_mismatch"}),
    ],
)
def test_litres_follow_the_sensors(sensors, ratio, expected_faults):
    harness = start_broadcast()
    status = drive_with_sensors(harness, 20, **sensors)
    assert harness.faults == expected_faults
    assert status.totals.litres == pytest.approx(20 * ratio * NOMINAL_LPS, rel=0.025)
    assert status.tank_left_l == pytest.approx(10 - 20 * ratio * NOMINAL_LPS, abs=0.01)
    assert status.totals.missed_m2 < 0.5


@pytest.mark.parametrize(("key", "normal"), [("flow_lps", NOMINAL_LPS), ("pressure_bar", 3.0)])
def test_ground_without_liquid_is_missed_until_it_flows_again(key, normal):
    harness = start_broadcast()
    drive_with_sensors(harness, 3, **{key: normal})
    dry = drive_with_sensors(harness, 10, **{key: 0.0})
    assert dry.alarm
    assert 12 < dry.totals.faulted_m2 < 20  # of 20 m², less the time to detect it
    recovered = drive_with_sensors(harness, 6, **{key: normal})
    assert not harness.faults
    assert recovered.totals.sprayed_m2 - dry.totals.sprayed_m2 > 7


def test_leak_with_closed_valves_is_an_alarm_and_empties_the_tank():
    harness = start_broadcast().send_command("disarm")
    status = drive_with_sensors(harness, 10, flow_lps=0.05)
    assert harness.faults == {"flow_mismatch"}
    assert (status.totals.litres, status.flow_lpm, status.metered_l) == pytest.approx((0, 3, 0.5))
    assert status.tank_left_l == pytest.approx(9.5, abs=0.03)


def test_only_the_blocked_tip_is_reported():
    result = simulate_liquid(8, 0.3, 2000, 120, blocked_s=30)
    assert result.fault_times_s.keys() - {Fault.FLOW_MISMATCH} == {Fault.NOZZLE_BLOCKED, 0}
    assert result.fault_times_s[0] > 30
    assert result.litres_ratio == pytest.approx(1, abs=0.02)


def test_worn_tips_raise_no_fault():
    assert not simulate_liquid(24, 0.05, 450, 200, flow_ratio=1.1).fault_times_s


def test_lines_that_fill_raise_no_fault_and_scale_no_litres():
    harness = start_broadcast().send_command("disarm")
    drive_with_sensors(harness, 1, flow_lps=0.3)
    for _ in range(8):
        drive_with_sensors(harness, 0.5, flow_lps=0.0)
        assert not harness.faults
    status = drive_with_sensors(harness.send_command("arm"), 10, flow_lps=NOMINAL_LPS)
    assert status.totals.litres == pytest.approx(10 * NOMINAL_LPS, rel=0.03)
    assert status.tank_left_l == pytest.approx(10 - 0.3 - 10 * NOMINAL_LPS, abs=0.01)


def test_leak_alarm_clears_when_the_leak_stops():
    harness = start_broadcast().send_command("disarm")
    drive_with_sensors(harness, 10, flow_lps=0.002)
    assert harness.faults == {"flow_mismatch"}
    drive_with_sensors(harness, 4, flow_lps=0.0)
    assert not harness.faults


@pytest.mark.parametrize(
    ("sensors", "ratio"),
    [
        ({"pressure_bar": 0.48}, 0.4),
        ({"flow_lps": 0.4 * NOMINAL_LPS}, 0.4),
        ({"pressure_bar": 0.0, "flow_lps": NOMINAL_LPS}, 1.0),
    ],
)
def test_litres_on_ground_that_counts_as_missed_are_counted(sensors, ratio):
    status = drive_with_sensors(start_broadcast(), 20, **sensors)
    assert status.totals.faulted_m2 > 30
    assert status.totals.litres == pytest.approx(20 * ratio * NOMINAL_LPS, abs=0.03)
    assert status.tank_left_l == pytest.approx(10 - 20 * ratio * NOMINAL_LPS, abs=0.02)


def prime_nozzle(harness, nozzle, flow_lps):
    """Prime for 10 s at a standstill, then wait for 3 s."""
    harness.drive(0, 0.5).send_command("prime", nozzles=(nozzle,), seconds=10)
    for step in range(26):
        harness.drive(0, 0.5)
        harness.feed_event(LiquidReading, harness.now_s - 0.5, harness.now_s, (step < 20) * flow_lps / 2, 0.0005)
    return harness.faults


def test_priming_alone_raises_and_clears_the_blocked_nozzle_fault():
    harness = CoreHarness(nozzles=NOZZLES)
    assert not prime_nozzle(harness, 1, NOMINAL_LPS / 2)
    assert prime_nozzle(harness, 0, 0.0) == {"nozzle_blocked"}
    assert not prime_nozzle(harness, 0, NOMINAL_LPS / 2)
