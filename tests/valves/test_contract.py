"""The valve driver contract, verified at each emulated device."""

import time

import pytest

from hil.bench.devices import DRIVERS, SERIAL_DRIVERS
from sprayerd.core.scheduling.plan import Edge
from sprayerd.errors import SprayerError
from sprayerd.testing.valve_contract import ALL_VALVES, VALVE_COUNT, ValveDriverContract

serial_drivers = pytest.mark.parametrize("driver", SERIAL_DRIVERS)


class TestBuiltinDrivers(ValveDriverContract):
    @pytest.fixture(params=[*DRIVERS, "virtual"])
    def device(self, request, device_factory):
        return device_factory(request.param, VALVE_COUNT)

    @pytest.fixture
    def harness(self, device, harness_factory):
        return harness_factory(device)

    def can_observe_short_pulses(self, device):
        return device.table["driver"] != "gpiod"  # a late poll writes both edges at once

    def abandon_driver(self, device, harness):
        if device.table["driver"] == "modbus":  # stop its thread without the final off command, as SIGKILL would
            harness.driver._flush_coils = lambda: None
            harness.close()
            assert device.open_valves == ALL_VALVES


@pytest.mark.parametrize("active_low", [False, True])
@pytest.mark.parametrize("driver", ["board", "gpiod", "rpi-gpio"])
def test_either_polarity_opens_only_the_requested_valve(device_factory, harness_factory, driver, active_low):
    device = device_factory(driver, VALVE_COUNT, active_low=active_low)
    for _ in range(2):
        harness = harness_factory(device)
        harness.open_valves([2])
        harness.run_until(lambda: device.open_valves == {2})
        harness.close()
        device.wait_closed()
    assert [change.valve for change in device.list_on_edges()] == [2, 2]
    assert not device.alarm


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_alarm_sounds_until_cleared_or_closed(device_factory, harness_factory, driver):
    device = device_factory(driver, VALVE_COUNT)
    harness = harness_factory(device)
    for on in (True, False, True):
        harness.driver.set_alarm(on)
        harness.run_until(lambda: device.alarm == on)  # noqa: B023
    harness.close()
    time.sleep(0.1)
    assert not device.alarm
    assert not device.list_on_edges()


@pytest.mark.parametrize("driver", ["board", "gpiod", "rpi-gpio", "modbus"])
def test_a_switch_permits_spraying_only_when_closed(device_factory, harness_factory, driver):
    device = device_factory(driver, VALVE_COUNT, switches=True)
    harness = harness_factory(device)
    assert harness.config.has_master_switch
    open_circuit_inputs = {"master_switch": False, "pressure_ok": False, "boom_raised": True}
    harness.run_until(lambda: harness.report.inputs == open_circuit_inputs)
    for bit, name in enumerate(open_circuit_inputs):
        device.set_contacts(1 << bit)
        harness.run_until(lambda: harness.report.inputs == open_circuit_inputs | {name: not open_circuit_inputs[name]})  # noqa: B023


@serial_drivers
def test_replugging_closes_first_and_drops_stale_edges(device_factory, harness_factory, driver):
    device = device_factory(driver, VALVE_COUNT)
    harness = harness_factory(device)
    harness.open_valves([0])
    harness.run_until(lambda: device.open_valves == {0})
    harness.driver.send([Edge(time.monotonic() + 1.0, 1, True)])
    stale_s = time.monotonic() + 1.0
    device.unplug()
    harness.run_until(lambda: harness.report.error_message and not harness.get_reported_open_valves())
    assert device.table["port"] in harness.report.error_message
    harness.driver.send([Edge(time.monotonic(), 2, True)])
    device.plug()
    harness.run_until(
        lambda: not harness.report.error_message and not device.open_valves and time.monotonic() > stale_s + 0.1
    )
    assert [change.valve for change in device.list_on_edges()] == [0]
    harness.open_all_valves(device)


@serial_drivers
def test_corrupted_off_command_does_not_leave_a_valve_open(device_factory, harness_factory, driver):
    device = device_factory(driver, VALVE_COUNT)
    harness = harness_factory(device)
    harness.open_all_valves(device)
    device.set_noise(1.0)
    harness.schedule_edges([Edge(time.monotonic() + 0.06, valve, False) for valve in ALL_VALVES])
    harness.run_for(0.2)
    device.set_noise(0.0)
    harness.run_until(lambda: not device.open_valves and not harness.report.error_message)
    assert len(device.list_on_edges()) == VALVE_COUNT


@serial_drivers
def test_missing_port_is_reported(device_factory, harness_factory, driver):
    with pytest.raises(SprayerError, match=r"cannot open the valves' port .*missing.*dialout"):
        device = device_factory(driver, VALVE_COUNT)
        harness_factory(device, port=device.table["port"] + "-missing")
