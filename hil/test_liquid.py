"""The liquid sensors, from the firmware's pins to the daemon's status."""

import pytest

from hil.bench.device import wait_until
from hil.bench.faults import VALVE_COUNT
from hil.bench.sprayer import SprayerHarness


def test_a_dry_boom_is_an_alarm_and_its_ground_is_missed(device_factory, tmp_path, monkeypatch):
    monkeypatch.setattr(SprayerHarness, "has_service_process", False)
    board = device_factory("board", VALVE_COUNT, board="uno")
    board.table |= {"flow_pulses_per_l": 1500, "pressure_sensor_bar": 10, "working_bar": 3}
    board.set_pressure_signal(1.7)
    for valve in range(VALVE_COUNT):
        board.set_flow_hz(valve, 10)  # 0.4 L/min
    with SprayerHarness(tmp_path, board) as sprayer:

        def get_status_at_full_flow():
            status = sprayer.send_command("status")
            return status["flow_lpm"] == pytest.approx(0.4 * VALVE_COUNT, rel=0.05) and status

        sprayer.start("--arm")
        assert wait_until(get_status_at_full_flow, "the full flow")["pressure_bar"] == pytest.approx(3, abs=0.05)
        for valve in range(VALVE_COUNT):
            board.set_flow_hz(valve, 0)
        wait_until(lambda: "flow_mismatch" in sprayer.get_fault_codes() and board.alarm, "the alarm")
        faulted_m2 = sprayer.send_command("status")["totals"]["faulted_m2"]
        wait_until(lambda: sprayer.send_command("status")["totals"]["faulted_m2"] > faulted_m2 + 0.5, "missed ground")
        board.wait_open()
