"""The recording format, and reading truncated or damaged files."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.writer import Writer

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.core import events
from sprayerd.core.detection_result import DetectionResult, GroundContact
from sprayerd.core.faults import Fault
from sprayerd.core.scheduling.plan import Edge
from sprayerd.errors import SprayerError
from sprayerd.recording import messages
from sprayerd.recording.codec import decode_message, encode_message
from sprayerd.recording.reader import RecordingReader
from sprayerd.simulation.drive import Drive

MESSAGE_TYPES = (
    events.SpeedSample,
    events.Position,
    events.ValveEdgesFired,
    events.Observation,
    messages.PoseRecord,
    messages.WeedCoverRecord,
)


def read_payloads(path):
    return [bytes(raw.data) for _, _, raw in RecordingReader(path).read_raw_messages(*MESSAGE_TYPES)]


def find_end_offsets(items, data):
    end_offsets = [0]
    for item in items:
        end_offsets.append(data.index(item, end_offsets[-1]) + len(item))
    return np.array(end_offsets[1:])


@pytest.mark.parametrize(
    "event",
    [
        events.SpeedSample(0.1 + 0.2, 1e-9, np.float64(2.5), math.inf, yaw_rate_rps=-math.inf, source=np.int64(1)),
        events.Position(1, 2, -33.123456789012, 147.1, None),
        events.FaultChange(1, Fault.CAMERA_LOST, True, 3, 'no "image"\n½'),
        events.Inputs(1, master_switch=False),
        events.Sections(1, frozenset({0, 5})),
        events.ValveEdgesFired(1, (Edge(0.5, 2, True),), (0.49,)),
        events.OperatorCommand(1, "pulse", nozzles=(1, 2), seconds=0.2),
        events.FramesDropped(1, 2),
    ],
    ids=lambda event: type(event).__name__,
)
def test_event_round_trips_through_strict_json(event):
    json.loads(encode_message(event), parse_constant=pytest.fail)
    assert decode_message(type(event), encode_message(event)) == event


def test_nan_speed_and_invalid_unicode_are_encoded():
    assert math.isnan(
        decode_message(events.SpeedSample, encode_message(events.SpeedSample(1, 1, math.nan, 1))).speed_mps
    )
    fault = events.FaultChange(1, Fault.CAMERA_LOST, True, 0, "/dev/caf\udce9")
    assert decode_message(events.FaultChange, encode_message(fault)).detail == "/dev/caf?"


def test_observation_round_trips():
    rng = np.random.default_rng(0)
    target, protect = rng.integers(0, 256, (2, 30, 80), np.uint8)[:, :, ::2]
    detection = DetectionResult(target, protect, target > 9, (GroundContact(np.float32(0.3), 0.5, True, 0.04, False),))
    observation = events.Observation(2, 1, 1.9, (640, 480), detection, "featureless", 2**63 + 5)
    decoded = decode_message(events.Observation, encode_message(observation))
    assert replace(decoded, detection=None) == replace(observation, detection=None)
    assert decoded.detection.contacts == detection.contacts
    for name in ("target", "protect", "valid_mask"):
        np.testing.assert_array_equal(getattr(decoded.detection, name), getattr(detection, name), strict=True)


def test_mcap_package_reads_the_recording(recorded_job):
    simulated_job, path = recorded_job
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        assert reader.get_summary().statistics.message_count > 400
        (job,) = (json.loads(message.data) for _, _, message in reader.iter_messages("/job"))
        edge_messages = list(reader.iter_messages("/switched"))
    assert (job["name"], job["model_sha256"], job["config"]["gnss"]["ahead_m"]) == ("Pré du 100% haut", "green", 2.5)
    assert sum(len(json.loads(message.data)["edges"]) for _, _, message in edge_messages) == 2 * len(
        simulated_job.pulses
    )
    assert "edges" in json.loads(edge_messages[0][0].data)["properties"]


@pytest.mark.parametrize("is_zero_filled", [False, True], ids=["truncated", "zeroed as after power loss"])
def test_truncated_recording_yields_every_message_before_the_truncation(recorded_job, tmp_path, is_zero_filled):
    data, all_payloads = recorded_job[1].read_bytes(), read_payloads(recorded_job[1])
    end_offsets, truncated_path = find_end_offsets(all_payloads, data), tmp_path / "cut.mcap"
    for size_bytes in np.random.default_rng(is_zero_filled).integers(end_offsets[0], end_offsets[-1], 150):
        truncated_path.write_bytes(data[:size_bytes] + bytes((len(data) - size_bytes) * is_zero_filled))
        expected_count = np.count_nonzero(end_offsets <= size_bytes)
        # Zero fill is indistinguishable from a message that ends in zero bytes.
        lost_count = int(is_zero_filled and all_payloads[expected_count - 1].endswith(b"\0"))
        actual = read_payloads(truncated_path)
        assert actual == all_payloads[: len(actual)] and expected_count - lost_count <= len(actual) <= expected_count


def test_every_command_reads_a_truncated_recording_or_reports_a_missing_header(recorded_job, tmp_path, sprayerd):
    data, path = recorded_job[1].read_bytes(), tmp_path / "cut.mcap"
    job_end = data.index(b'"zones":null')
    for size_bytes in (0, 5, 60, 900, job_end):
        path.write_bytes(data[:size_bytes])
        with pytest.raises(SprayerError, match="before its job's description"):
            RecordingReader(path)
    spot_counts = []
    for size_bytes in (job_end + 200, job_end + 900, job_end + 3000, len(data) // 3, len(data) // 2):
        path.write_bytes(data[:size_bytes])
        sprayerd("report", path, "--out", tmp_path / "report.html")
        sprayerd("replay", path)
        sprayerd("export", path, "--map", "missed", "--out", tmp_path / "map.csv")
        assert "was not closed" in sprayerd("export", path, "--out", tmp_path / "map.geojson").stderr
        spot_counts.append(len(json.loads((tmp_path / "map.geojson").read_text())["features"]))
    assert spot_counts == sorted(spot_counts) and spot_counts[0] == 0 < spot_counts[-1] < len(recorded_job[0].pulses)


def test_a_flipped_byte_loses_one_chunk_and_is_reported(recorded_job, tmp_path):
    data, all_payloads = bytearray(recorded_job[1].read_bytes()), read_payloads(recorded_job[1])
    data[find_end_offsets(all_payloads, data)[len(all_payloads) // 2] - 3] ^= 1
    (tmp_path / "job.mcap").write_bytes(data)
    recording = RecordingReader(tmp_path / "job.mcap")
    assert 0 < len(all_payloads) - len(list(recording.read_messages(*MESSAGE_TYPES))) < 30
    assert "job.mcap is damaged" in recording.warnings[0] and len(recording.damaged_intervals_s) == 1


def test_unsupported_files_are_rejected_with_the_cause(recorded_job, tmp_path):
    path = tmp_path / "job.mcap"
    path.write_bytes(recorded_job[1].read_bytes().replace(b"version\1\0\0\0002", b"version\1\0\0\0003"))
    with pytest.raises(SprayerError, match=r"format 3.*upgrade"):
        RecordingReader(path)
    path.write_text("nozzle,on_s,off_s\n")
    with pytest.raises(SprayerError, match="not an MCAP file"):
        RecordingReader(path)
    writer = Writer(str(path))
    writer.start()
    writer.add_message(writer.register_channel("/imu", "json", 0), 0, b"{}", 0)
    writer.finish()
    with pytest.raises(SprayerError, match="did not record"):
        RecordingReader(path)


def test_passwords_are_not_recorded(tmp_path):
    camera = {"source": "rtsp://farm:hunter2@camera.invalid/live?token=hunter3", "delay_ms": 100}
    SimulatedJob(Drive([(0, 2)], 0.5), build_boom_tables(camera=camera)).run(tmp_path / "job.mcap")
    assert b"hunter" not in (tmp_path / "job.mcap").read_bytes()


def test_format_1_recording_is_readable(tmp_path, sprayerd):
    """Never regenerate this file: it represents recordings that users already have."""
    path = Path(__file__).with_name("format-1.mcap")
    sprayerd("export", path, "--out", tmp_path / "map.csv")
    first_row = (tmp_path / "map.csv").read_text().splitlines()[1].split(",")
    assert [float(value) for value in first_row[:3]] == pytest.approx([-33.8699714, 147.1999886, 1], abs=2e-7)
    assert json.loads(sprayerd("replay", path, "--json").stdout)["totals"]["pulses"] > 0
