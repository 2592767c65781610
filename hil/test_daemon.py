"""Starting, stopping, arming and spraying, verified at the valve outputs."""

import signal
import time

import pytest

from hil.bench import field
from hil.bench.device import wait_until
from hil.bench.faults import VALVE_COUNT, start_spraying
from hil.bench.sprayer import LAGS_MS, SprayerHarness
from sprayerd.pipeline.pulses import pair_edges

WIRINGS = [
    *((driver, {"active_low": low}) for driver in ("board", "gpiod", "rpi-gpio") for low in (False, True)),
    ("lcus", {}),
    ("modbus", {}),
]


@pytest.mark.parametrize(("driver", "options"), WIRINGS, ids=str)
def test_no_on_edge_at_boot_start_restart_or_stop(device_factory, tmp_path, driver, options):
    """The sprayer moves over solid green throughout, so only the disarmed state keeps the valves closed."""
    valves = device_factory(driver, VALVE_COUNT, **options)
    with SprayerHarness(tmp_path, valves) as sprayer:
        sprayer.start()
        wait_until(
            lambda: sprayer.send_command("status")["totals"]["looks"] and not sprayer.get_fault_codes(),
            "an observation and no faults",
        )
        old_pids = sprayer.find_processes()
        sprayer.send_signal(signal.SIGKILL, "valve")
        wait_until(
            lambda: sprayer.send_command("status")["valve_pid"] not in (None, old_pids["valve"]), "a new valve process"
        )
        if driver == "board":
            valves.reset()
        time.sleep(0.3)
        sprayer.process.kill()
        sprayer.process.wait()
        assert sprayer.run_cli("valves", "off").returncode == 0
        sprayer.start()
        time.sleep(0.3)
        assert not valves.list_on_edges()

        sprayer.send_command("arm")
        valves.wait_open()
        armed_edges = valves.list_on_edges()
        sprayer.stop()
        valves.wait_closed()
        assert valves.list_on_edges() == armed_edges


@pytest.mark.parametrize("driver", ["board", "gpiod", "modbus"])
def test_master_switch_arms_only_on_a_rising_edge_and_each_switch_closes_valves(device_factory, tmp_path, driver):
    valves = device_factory(driver, VALVE_COUNT, switches=True)
    master, pressure, boom_down = 1, 2, 4
    all_contacts = master | pressure | boom_down
    valves.set_contacts(all_contacts)
    with SprayerHarness(tmp_path, valves) as sprayer:
        sprayer.start()
        time.sleep(0.7)
        assert not valves.list_on_edges()
        valves.set_contacts(all_contacts - master)
        time.sleep(0.4)
        for open_contact in (pressure, boom_down, master):
            valves.set_contacts(all_contacts)
            valves.wait_open()
            valves.set_contacts(all_contacts - open_contact)
            valves.wait_closed()
        assert not sprayer.send_command("status")["armed"]


def test_a_second_daemon_is_rejected_without_affecting_the_first(device_factory, tmp_path):
    valves = device_factory("board", VALVE_COUNT)
    (tmp_path / "second").mkdir()
    with SprayerHarness(tmp_path, valves) as first, SprayerHarness(tmp_path / "second", valves) as second:
        start_spraying(first)
        result = second.run_cli("run")
        assert result.returncode != 0
        assert "already using" in result.stderr
        assert first.send_command("status")["armed"]
        valves.wait_open()


@pytest.mark.parametrize("hung", [False, True])
def test_valves_off_disarms_a_live_daemon_and_kills_a_hung_one(device_factory, tmp_path, hung):
    valves = device_factory("lcus", VALVE_COUNT)
    with SprayerHarness(tmp_path, valves) as sprayer:
        start_spraying(sprayer)
        if hung:
            sprayer.send_signal(signal.SIGSTOP, "valve", "main")
        assert sprayer.run_cli("valves", "off").returncode == 0
        valves.wait_closed()
        assert sprayer.process.wait(5) == -signal.SIGKILL if hung else not sprayer.send_command("status")["armed"]


def test_zero_speed_closes_the_valves_and_motion_reopens_them(device_factory, tmp_path):
    valves = device_factory("board", VALVE_COUNT)
    with SprayerHarness(tmp_path, valves) as sprayer:
        start_spraying(sprayer)
        sprayer.receiver.speed_mps = 0.0
        valves.wait_closed()
        stopped_s = time.monotonic()
        time.sleep(0.5)
        assert not valves.list_on_edges(stopped_s)
        sprayer.receiver.speed_mps = field.SPEED_MPS
        valves.wait_open()


def list_wetted_intervals_m(valves, nozzle, since_s):
    """Return the interval wetted by each completed pulse of `nozzle`, from the pin trace."""
    on_lag_s, off_lag_s = ((LAGS_MS[lag] + LAGS_MS["flight_ms"]) / 1000 for lag in ("open_ms", "close_ms"))
    return [
        (field.SPEED_MPS * (pulse.on_s + on_lag_s), field.SPEED_MPS * (pulse.off_s + off_lag_s))
        for pulse in pair_edges(valves.changes, {})
        if pulse.nozzle == nozzle + 1 and pulse.on_s > since_s
    ]


@pytest.mark.parametrize("driver", ["board", "gpiod", "lcus", "modbus"])
def test_each_weed_is_wetted_by_its_nozzle_with_bounded_margins(device_factory, tmp_path, driver):
    valves = device_factory(driver, VALVE_COUNT)
    with SprayerHarness(tmp_path, valves) as sprayer:
        sprayer.set_camera("weeds")
        sprayer.start("--arm")
        wait_until(lambda: sprayer.send_command("status")["speed_kmh"], "the receiver's motion to be confirmed")
        wait_until(lambda: sprayer.send_command("status")["margin_along_mm"] < 35, "the camera's scale to be measured")
        settled_s = time.monotonic() + 0.2
        wait_until(
            lambda: all(list_wetted_intervals_m(valves, nozzle, settled_s) for nozzle in range(VALVE_COUNT)),
            "a spot in each lane",
        )
    hit_count = 0
    for nozzle, along_m in field.WEEDS:
        from_m, to_m = list_wetted_intervals_m(valves, nozzle, settled_s)[0]
        leading_m = (along_m - from_m) % field.REPEAT_M
        trailing_m = to_m - from_m - leading_m
        hit_count += all(0.8 * field.WEED_RADIUS_M < margin_m < 0.12 for margin_m in (leading_m, trailing_m))
    assert hit_count >= VALVE_COUNT - 1  # a system-wide stall may truncate one pulse
