"""The host's side of the valve board."""

import random
import struct
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hil.bench.boards import RealBoard
from hil.bench.device import Device
from hil.bench.wire import FakeSerialPort
from sprayerd.core.scheduling.plan import Edge
from sprayerd.valves import board_protocol as protocol
from sprayerd.valves.board_clock import BoardClock


@given(st.floats(-0.01, 0.01), st.integers(0, 2**32), st.integers(0, 1000))
def test_the_clock_fits_rate_and_offset_through_delays_and_wraps(rate_error, offset_ticks, seed):
    rng, clock = random.Random(seed), BoardClock()
    offset_ticks = rng.choice([offset_ticks, 2**32 - protocol.TICKS_PER_S])

    def to_board_ticks(host_s):
        return offset_ticks + round((host_s - 5000) * (1 + rate_error) * protocol.TICKS_PER_S)

    for step in range(600):
        sent_s = 5000 + step * 0.01
        delay_s = rng.expovariate(1 / 0.0003) + (0.02 if rng.random() < 0.1 else 0)
        clock.add_sample(sent_s, to_board_ticks(sent_s + delay_s) % 2**32)
        if step >= 100:
            error_ticks = (clock.to_ticks(sent_s + 0.03) - to_board_ticks(sent_s + 0.03) + 2**31) % 2**32 - 2**31
            assert abs(error_ticks / protocol.TICKS_PER_S) < 0.0003


def test_clock_resynchronizes_after_board_reset():
    clock = BoardClock()
    for step in range(100):
        clock.add_sample(step / 100, 1_000_000 + step * 2500)
    assert clock.is_synchronized
    clock.add_sample(1.0, 50)
    assert not clock.is_synchronized
    assert clock.to_ticks(1.0) == 50


def encode_status(version=protocol.VERSION, valve_count=12, sequence=0, flags=0, ticks=0):
    return protocol.encode_frame(
        struct.pack("<BBBBIHHI", version, valve_count, sequence, flags, ticks, 0xDBC0, 0xDCDB, 0)
    )


@given(st.lists(st.binary(max_size=300), max_size=5), st.integers(0, 2**32 - 1), st.integers(1, 40))
def test_reader_parses_statuses_between_garbage_at_any_chunk_size(garbage, ticks, chunk_size):
    stream, reader = encode_status(ticks=ticks).join(garbage), protocol.BoardStatusReader()
    statuses = [
        status
        for start in range(0, len(stream), chunk_size)
        for status in reader.feed(stream[start : start + chunk_size])
    ]
    assert [(status.ticks, status.wheel_pulse_count) for status in statuses] == [(ticks, 0xDBC0)] * max(
        0, len(garbage) - 1
    )


@pytest.fixture
def fake_port(tmp_path):
    """A serial port with no firmware attached."""
    device = Device(4)
    device.received = bytearray()
    device.serial_port = FakeSerialPort(tmp_path / "board", lambda data, _: device.received.extend(data))
    device.table = {"driver": "board", "port": str(device.serial_port.link), "board": "uno", "active_low": False}
    yield device
    device.serial_port.unplug()


def test_host_sends_only_stop_after_random_and_mutated_bytes(fake_port, harness_factory):
    rng, harness = random.Random(4), harness_factory(fake_port, ready=False, master_switch=True)
    for _ in range(1000):
        frame = bytearray(encode_status(sequence=rng.randrange(256), flags=0xFF, ticks=rng.getrandbits(32)))
        for index in rng.sample(range(1, len(frame) - 1), rng.randint(1, 3)):
            frame[index] ^= rng.randrange(1, 256)
        fake_port.serial_port.write(rng.randbytes(rng.randrange(400)) + frame)
        harness.driver.send([Edge(time.monotonic(), 0, True)])
        time.sleep(0.0005)
        report = harness.driver.poll(time.monotonic())
        assert report.error_message
        assert not report.inputs
    assert fake_port.received == protocol.encode_command(protocol.BoardOpcode.STOP, 0)


@pytest.mark.parametrize(
    ("status", "expected_message"), [({"version": 2}, "has firmware 2"), ({"valve_count": 2}, "only 2 valves")]
)
def test_incompatible_board_is_reported(fake_port, harness_factory, status, expected_message):
    harness = harness_factory(fake_port, ready=False)
    fake_port.serial_port.write(encode_status(**status))
    harness.run_until(lambda: expected_message in harness.report.error_message)


def test_the_wheel_is_counted_and_timed_across_a_reset(device_factory, harness_factory):
    board = device_factory("board", 4)
    harness = harness_factory(board, wheel_encoder=True)
    board.set_wheel_hz(230)
    harness.run_for(1.0)
    first_count, last_count = (
        next(count for count in harness.wheel_counts if count.pulse_count > 20),
        harness.wheel_counts[-1],
    )
    while harness.wheel_counts[-2].pulse_count == last_count.pulse_count:
        harness.step()
        last_count = harness.wheel_counts[-1]
    assert (last_count.pulse_count - first_count.pulse_count) / (last_count.at_s - first_count.at_s) == pytest.approx(
        230, rel=0.02
    )

    reset_s = time.monotonic()
    board.reset()
    harness.run_until(
        lambda: harness.error_messages and harness.wheel_counts[-1].pulse_count > last_count.pulse_count + 20
    )
    assert harness.wheel_counts[-1].pulse_count - last_count.pulse_count <= 230 * (time.monotonic() - reset_s + 0.1)


def test_close_time_is_reported_after_host_stall(device_factory, harness_factory):
    board = device_factory("board", 4)
    harness = harness_factory(board)
    harness.open_valves([0])
    harness.run_until(lambda: harness.fired_edges)
    time.sleep(0.3)
    harness.run_until(lambda: harness.error_messages and not harness.report.error_message)
    assert harness.fired_edges[1].edge == (pytest.approx(board.changes[1].at_s, abs=0.02), 0, False)


def test_the_bench_reads_a_real_board_through_its_status_frames(device_factory, harness_factory, tmp_path_factory):
    board = device_factory("board", 4, board="uno")
    with RealBoard(tmp_path_factory.mktemp("tap"), 4, board.table["port"]) as tap:
        harness = harness_factory(tap)
        harness.open_valves([3])
        harness.run_until(lambda: tap.open_valves == board.open_valves == {3})
        harness.close()
        tap.wait_closed()


def test_firmware_without_liquid_sensors_is_not_started_when_they_are_configured(fake_port, harness_factory):
    harness = harness_factory(fake_port, ready=False, flow_pulses_per_l=450)
    fake_port.serial_port.write(encode_status())
    harness.run_until(lambda: "cannot read flow or pressure" in harness.report.error_message)
    harness.run_until(lambda: fake_port.received)
    assert fake_port.received == protocol.encode_command(protocol.BoardOpcode.STOP, 0)


@pytest.mark.parametrize("board_name", ["uno", "mega"])
def test_flow_and_pressure_are_measured(device_factory, harness_factory, board_name):
    board = device_factory("board", 4, board=board_name, active_low=True)
    board.set_flow_hz(1, 100)
    board.set_pressure_signal(1.7)
    harness = harness_factory(board, flow_pulses_per_l=500, pressure_sensor_bar=10, working_bar=3)

    def has_sample_with_open_valve():
        if not board.open_valves:  # also after a stall has let the lease expire
            harness.open_valves([1])
        samples = harness.report.liquid_samples
        return samples and board.changes[-1].on and samples[0].start_s > board.changes[-1].at_s

    harness.run_until(has_sample_with_open_valve)
    sample = harness.report.liquid_samples[0]
    assert sample.litres / (sample.end_s - sample.start_s) == pytest.approx(0.2, rel=0.2)
    assert sample.pressure_bar == pytest.approx(3, abs=0.05)
    if board_name == "uno":
        assert [board.levels[valve] for valve in (9, 10, 11)] == ["1", "z", "z"]
