"""The contract of live and recorded speed sources."""

import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from itertools import islice, pairwise
from types import SimpleNamespace

import pytest

from benchmarks.speed_scenes import build_rig_config, format_gga, format_position, format_rmc
from sprayerd.config.rig import build_camera
from sprayerd.core.events import FaultChange, SpeedSample
from sprayerd.daemon.speed_thread import run_speed_reader
from sprayerd.errors import SprayerError
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field
from sprayerd.testing import SpeedSourceContract
from sprayerd.visual_odometry.tracker import PoseTracker
from tests.speed import senders
from tests.speed.senders import open_source, wait_until

LIVE_SENDERS = [
    "SerialSender",
    "PositionOnlySender",
    "TcpSender",
    "UdpSender",
    "gpsd",
    "IsobusSender",
    "J1939Sender",
    "FakeAgOpenGps",
    "FakeBoardWheel",
    "FakeGpioWheel",
]
CALIBRATION_KEYS = {"scale": 1.25, "lag_ms": 400, "noise_mps": 0.07, "timeout_s": 0.2}


@pytest.fixture(params=LIVE_SENDERS)
def sender(request, monkeypatch):
    with ExitStack() as stack:
        if request.param == "FakeGpioWheel":
            yield stack.enter_context(senders.FakeGpioWheel(monkeypatch))
        elif request.param == "gpsd":
            if not (gpsd := shutil.which("gpsd") or shutil.which("gpsd", path="/usr/sbin")):
                pytest.skip("sudo apt install gpsd")
            receiver, port = stack.enter_context(senders.TcpSender()), senders.find_free_port()
            command = [gpsd, "-N", "-n", "-b", "-S", str(port), f"tcp://{senders.HOST}:{receiver.port}"]
            stack.callback(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill)
            receiver.table = {"source": "nmea", "gpsd": port}
            yield receiver
        else:
            yield stack.enter_context(getattr(senders, request.param)())


def assert_calibration_applied(samples, true_mps):
    for sample in samples:
        assert sample.speed_mps == pytest.approx(1.25 * true_mps, abs=0.03)
        assert sample.at_s - sample.measured_s >= 0.4 - 1e-9
        assert sample.noise_mps == pytest.approx(0.07, abs=0.01)
        assert 0.2 <= sample.timeout_s < 0.25
        assert sample.source == 3
    assert min(sample.at_s - sample.measured_s for sample in samples) < 0.7
    assert all(earlier.at_s <= later.at_s for earlier, later in pairwise(samples))


class TestBuiltinSources(SpeedSourceContract):
    @pytest.fixture(params=["fixed", "log", "SerialSender", "UdpSender", "IsobusSender", "FakeAgOpenGps"])
    def table(self, request, tmp_path):
        if request.param == "fixed":
            yield {"source": "fixed", "kmh": 7.2}
        elif request.param == "log":
            (path := tmp_path / "speed.csv").write_text("time_s,speed_mps\n0,2\n0.1,2\n0.2,2\n0.3,2\n")
            yield {"source": "log", "path": path}
        else:
            with getattr(senders, request.param)() as sender:
                sender.speed_mps = 2.0
                yield sender.table

    @pytest.fixture
    def expected_mps(self):
        return 2.0


def test_live_source_reports_speed_stop_timeout_and_recovery(sender, start_reader):
    reader = start_reader(sender.table | CALIBRATION_KEYS, priority=3)
    sender.attach_source(reader.source)
    assert not reader.source.is_recorded

    def wait_for_speed(speed_mps):
        sender.speed_mps, start_index = speed_mps, len(reader.get_events(SpeedSample))

        def get_converged_samples():
            latest_samples = reader.get_events(SpeedSample)[start_index:][-3:]
            return (
                len(latest_samples) == 3
                and all(abs(sample.speed_mps - 1.25 * speed_mps) < 0.03 for sample in latest_samples)
                and latest_samples
            )

        return wait_until(get_converged_samples)

    assert_calibration_applied(wait_for_speed(2.0), 2.0)
    assert time.monotonic() - reader.get_events(SpeedSample)[-1].at_s < 5
    assert wait_for_speed(0.0)[-1].speed_mps == 0
    if not isinstance(sender, senders.FakeGpioWheel):  # a pin with no pulses is a wheel at rest
        sender.speed_mps = None
        wait_until(lambda: any(change.active and change.subject == 3 for change in reader.get_events(FaultChange)[-1:]))
    sender.sends_malformed_data = True
    assert_calibration_applied(wait_for_speed(3.0), 3.0)
    wait_until(lambda: not any(change.active for change in reader.get_events(FaultChange)[-1:]))


@pytest.mark.parametrize("log_format", ["log", "rmc", "gga", "isobus", "j1939"])
def test_recording_is_repeatable_from_any_start_time(log_format, tmp_path):
    source, format_line = {
        "log": ("log", lambda at_s: "time_s,speed_mps\n" * (not at_s) + f"{at_s},2\n"),
        "rmc": ("nmea", lambda at_s: format_rmc(5000 + at_s, 2)),
        "gga": ("nmea", lambda at_s: format_gga(5000 + at_s, format_position(2 * at_s))),
        "isobus": ("isobus", lambda at_s: f"({5000 + at_s}) can0 0CFE48F0#{senders.encode_isobus(2).hex()}\n"),
        "j1939": ("j1939", lambda at_s: f"({5000 + at_s}) can0 18FEF100#{senders.encode_j1939(2).hex()}\n"),
    }[log_format]
    (path := tmp_path / "recording").write_text("".join(format_line(step / 10) for step in range(11)))
    table = {"source": source, "path": path} | CALIBRATION_KEYS
    recording = open_source(table, 3)
    samples = [reading for reading in recording.generate_readings(100.0) if isinstance(reading, SpeedSample)]
    assert recording.is_recorded
    assert samples[-1].at_s == pytest.approx(101)
    assert_calibration_applied(samples, 2.0)
    assert list(recording.generate_readings(100.0)) == list(recording.generate_readings(100.0))
    if source != "log":
        assert senders.read_samples(table | {"start_s": 7})[-1].at_s == pytest.approx(8)

    path.write_text("nothing of use\n")
    with pytest.raises(SprayerError, match="recording"):
        open_source(table)
    with pytest.raises(SprayerError, match="there is no file"):
        open_source(table | {"path": tmp_path / "missing"})


def test_vision_applies_calibration_keys():
    table, source = (
        build_rig_config({"source": "vision"}).camera[0],
        open_source({"source": "vision"} | CALIBRATION_KEYS, 3),
    )
    simulated_camera, geometry = (
        FieldCamera(generate_disc_field(3, 1.4, []), Drive([(0, 2)], 0.2), table),
        build_camera(table),
    )
    tracker = PoseTracker(0, geometry)
    poses = [tracker.process_frame(at_s, simulated_camera.decode(), at_s) for at_s in iter(simulated_camera.grab, None)]
    assert_calibration_applied([source.create_sample(pose, 0) for pose in poses[1:]], 2.0)


def test_fixed_speed_never_times_out():
    first_sample, second_sample = islice(open_source({"source": "fixed", "kmh": 7.2}, 3).generate_readings(5.0), 2)
    assert (first_sample.at_s, first_sample.speed_mps, first_sample.source) == (5.0, 2.0, 3)
    assert second_sample.at_s < first_sample.at_s + first_sample.timeout_s


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"source": "nmea", "port": "no-such-port"}, "no-such-port"),
        ({"source": "isobus", "interface": "no-such-adapter"}, "no-such-adapter"),
    ],
)
def test_fault_names_the_missing_device(table, message, start_reader):
    reader = start_reader(table)
    assert message in wait_until(lambda: reader.get_events(FaultChange))[0].detail


def test_missing_library_raises_a_single_line_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "sprayerd.speed.can_bus", None)
    with pytest.raises(SprayerError, match=r'^the "isobus" speed source cannot load [^\n]*$'):
        open_source({"source": "isobus"})


def test_excessive_reading_rate_is_limited_and_reported():
    flooding_source = SimpleNamespace(
        is_recorded=False, generate_readings=lambda _: (SpeedSample(1, 1, 2, 1) for _ in range(5000))
    )
    events, stop = [], threading.Event()

    def post_event(event):
        events.append(event)
        if isinstance(event, FaultChange):
            stop.set()

    run_speed_reader(0, flooding_source, 0, post_event, stop)
    assert len(events) == 500
    assert "over 500 readings" in events[-1].detail


def test_closed_connection_is_reopened(start_reader):
    with senders.TcpSender() as receiver:
        receiver.speed_mps, reader = 2.0, start_reader(receiver.table)
        wait_until(lambda: reader.get_events(SpeedSample))
        receiver.close_client()
        wait_until(lambda: [change.active for change in reader.get_events(FaultChange)][-2:] == [True, False])
