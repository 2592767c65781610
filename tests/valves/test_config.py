"""The [valves] tables, and the errors on opening a driver."""

import subprocess
import sys
from pathlib import Path

import pytest

from sprayerd.config.root import VALVE_DRIVERS
from sprayerd.errors import SprayerError
from sprayerd.valves.factory import open_driver
from sprayerd.valves.switches import SwitchDebouncer

GPIO = {"driver": "gpiod", "pins": [17, 27], "active_low": False}


@pytest.mark.parametrize(
    ("table", "valve_count", "expected_error"),
    [
        (GPIO, 3, "2 pins for 3 nozzles"),
        (GPIO | {"pins": [17, 17]}, 2, "pin 17 is used twice"),
        (GPIO | {"alarm_pin": 27}, 2, "pin 27 is used twice"),
        (GPIO | {"master_switch_pin": 5, "boom_raised_pin": 5}, 2, "pin 5 is used twice"),
        (GPIO | {"pins": [8, 17]}, 2, "pin 8 is high while"),
        (GPIO | {"pins": [4, 17], "chip": "pinctrl-bcm2711"}, 2, "pin 4 is high while"),
        (GPIO | {"pins": [4, 17], "driver": "rpi-gpio"}, 2, "pin 4 is high while"),
        (GPIO | {"pins": [37, 17]}, 2, "not physical pin numbers"),
        (GPIO | {"pins": [8, 17], "active_low": True}, 2, None),
        (GPIO | {"pins": [4, 105], "chip": "tegra234-gpio"}, 2, None),
        ({"driver": "lcus", "port": "x", "alarm_channel": 2}, 2, "is a valve's relay"),
        ({"driver": "lcus", "port": "x"}, 33, "add another"),
        ({"driver": "modbus", "port": "x", "master_switch_input": 1, "pressure_ok_input": 1}, 2, "input 1 is used"),
        ({"driver": "board", "port": "x", "board": "nano", "active_low": False}, 13, "drives 12 valves"),
        ({"driver": "board", "port": "x", "board": "mega", "active_low": False}, 32, None),
    ],
)
def test_validation_errors(table, valve_count, expected_error):
    errors = VALVE_DRIVERS.parse_table(table).list_errors(valve_count)
    assert [expected_error in text for text in errors] == ([True] if expected_error else [])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"driver": "gpiod", "pins": [17]}, "active_low"),
        (GPIO | {"chip": "/dev/gpiochip0"}, "give the label"),
        (GPIO | {"nozzles": [1, 1]}, "nozzle 1 twice"),
    ],
)
def test_invalid_tables_are_rejected(table, message):
    with pytest.raises(ValueError, match=message):
        VALVE_DRIVERS.parse_table(table)


def test_aliases_of_one_device_share_a_lock_name(tmp_path):
    (tmp_path / "by-path").symlink_to(tmp_path / "ttyUSB0")
    alias_config, device_config = (
        VALVE_DRIVERS.parse_table({"driver": "lcus", "port": port}).resolve_paths(tmp_path)
        for port in ("by-path", "ttyUSB0")
    )
    assert set(alias_config.get_lock_names()) & set(device_config.get_lock_names())
    assert (
        VALVE_DRIVERS.parse_table(GPIO | {"chip": "pinctrl-rp1"}).get_lock_names()
        == VALVE_DRIVERS.parse_table(GPIO | {"driver": "rpi-gpio"}).get_lock_names()
    )
    assert not set(VALVE_DRIVERS.parse_table(GPIO).get_lock_names()) & set(
        VALVE_DRIVERS.parse_table(GPIO | {"chip": "tegra234-gpio"}).get_lock_names()
    )


def test_a_trace_is_relative_to_the_configuration():
    assert (
        VALVE_DRIVERS.parse_table({"driver": "virtual", "trace": "a.csv"}).resolve_paths(Path("/rig")).trace
        == "/rig/a.csv"
    )


def test_modbus_is_more_precise_when_faster_and_less_with_parity_or_inputs():
    def get_edge_error_s(**overrides):
        return VALVE_DRIVERS.parse_table({"driver": "modbus", "port": "x", **overrides}).get_max_edge_error_s(8)

    assert (
        get_edge_error_s(baud=115200)
        < get_edge_error_s()
        < get_edge_error_s(parity="even")
        < get_edge_error_s(master_switch_input=1)
    )


def test_missing_library_gives_single_line_error(monkeypatch, fresh_gpio_imports):
    monkeypatch.setitem(sys.modules, "RPi", None)
    with pytest.raises(SprayerError, match=r'^the "rpi-gpio" valve driver cannot load .* it needs RPi.GPIO[^\n]*$'):
        open_driver(VALVE_DRIVERS.parse_table(GPIO | {"driver": "rpi-gpio"}), 2)


def test_a_chip_is_chosen_by_label(device_factory, harness_factory):
    header = device_factory("gpiod", 2)
    with pytest.raises(SprayerError, match=r'no chip "tegra234-gpio".*pinctrl-rp1'):
        harness_factory(header, chip="tegra234-gpio")
    with pytest.raises(SprayerError, match="busy"):
        harness_factory(header, chip="gpio-brcmstb@107d508500")


def test_modbus_board_responds_only_at_its_address(device_factory, harness_factory):
    board = device_factory("modbus", 2, address=7, baud=115200)
    with pytest.raises(SprayerError, match=r"no response .* address"):
        harness_factory(board, address=1)
    with pytest.raises(SprayerError, match="too few relays"):
        harness_factory(board, alarm_channel=9)
    harness_factory(board)


def test_noise_on_a_switch_is_ignored():
    debouncer = SwitchDebouncer()
    readings = [(0.0, False), (0.01, True), (0.02, False), (0.03, True), (0.04, True), (0.06, True)]
    states = [debouncer.update({"master_switch": closed}, now_s)["master_switch"] for now_s, closed in readings]
    assert states == [False] * 5 + [True]


def test_drivers_import_neither_numpy_nor_pydantic():
    modules = "factory, board, lcus, modbus, virtual; import sprayerd.valves.gpio.gpiod_driver"
    code = f"import sys; from sprayerd.valves import {modules}; print({{'numpy', 'pydantic'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
