"""Damaged, missing, renamed and duplicate files: every readable message is read, and every loss is reported."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.core import events
from sprayerd.core.scheduling.plan import Edge
from sprayerd.errors import SprayerError
from sprayerd.ipc.service_messages import BoomJob, EventGap, RunInfo, StepResult
from sprayerd.recording import recorder
from sprayerd.recording.discovery import open_recordings
from sprayerd.recording.factory import create_recorder_factory
from sprayerd.recording.reader import RecordingReader
from sprayerd.simulation.drive import Drive
from tests.recording.test_format import MESSAGE_TYPES

BLOCK_BYTES = 4096
START_S, PART_DURATION_S = 100, 10
RELEASED_PATH = Path(__file__).with_name("format-1-killed.mcap")  # written by release 0.1.0; never regenerate it


def read_raw_messages(recording):
    return [(raw.topic, raw.log_ns, bytes(raw.data)) for _, _, raw in recording.read_raw_messages(*MESSAGE_TYPES)]


def locate_messages(expected, data):
    """Return the byte range of each message record, by searching `data` for its payload."""
    ranges, end = [], 0
    for _, _, payload in expected:
        start = data.index(payload, end)
        end = start + len(payload)
        ranges.append((start - 31, end))
    return ranges


def assert_losses_reported(recording, lost_messages):
    run_start = recording.run_start
    for topic, log_ns, _ in lost_messages:
        if topic in ("/speed_sample", "/position", "/switched"):
            at_s = run_start.start_s + log_ns / 1e9 - run_start.start_unix_s
            assert any(from_s - 1e-3 <= at_s <= to_s + 1e-3 for from_s, to_s in recording.damaged_intervals_s)
    assert not lost_messages or "is damaged" in recording.warnings[0]


@pytest.mark.parametrize("fill", ["zeros", "ones", "noise"])
def test_any_damaged_block_loses_only_its_own_messages(recorded_job, tmp_path, fill):
    data, expected = recorded_job[1].read_bytes(), read_raw_messages(RecordingReader(recorded_job[1]))
    ranges, rng, path = locate_messages(expected, data), np.random.default_rng(0), tmp_path / "job.mcap"
    for start in [*range(0, len(data), BLOCK_BYTES), *rng.integers(0, len(data), 20)]:
        end = min(start + BLOCK_BYTES, len(data))
        block = {"zeros": bytes(end - start), "ones": b"\xff" * (end - start), "noise": rng.bytes(end - start)}[fill]
        path.write_bytes(data[:start] + block + data[end:])
        recording = RecordingReader(path)
        actual = read_raw_messages(recording)
        intact = [message for message, (low, high) in zip(expected, ranges, strict=True) if high <= start or low >= end]
        # An observation that directly precedes the damage cannot be verified.
        assert set(actual) <= set(intact) and len(intact) - 1 <= len(actual) <= len(intact), start
        assert recording.job == RecordingReader(recorded_job[1]).job
        assert_losses_reported(recording, set(expected) - set(actual))
        assert sum(to_s - from_s for from_s, to_s in recording.damaged_intervals_s) < 1.5


@pytest.mark.parametrize("damage", ["flip", "delete", "insert"])
def test_corruption_causes_no_invalid_message_or_unreported_loss(recorded_job, tmp_path, damage):
    data, expected = recorded_job[1].read_bytes(), read_raw_messages(RecordingReader(recorded_job[1]))
    rng, path = np.random.default_rng(1), tmp_path / "job.mcap"
    for offset in rng.integers(100, len(data), 60):
        flipped = bytes([data[offset] ^ 1 << rng.integers(8)])
        tail = {"flip": flipped + data[offset + 1 :], "delete": data[offset + 512 :]}.get(damage)
        path.write_bytes(data[:offset] + (rng.bytes(512) + data[offset:] if tail is None else tail))
        recording = RecordingReader(path)
        actual = read_raw_messages(recording)
        assert set(actual) <= set(expected) and len(expected) - 40 < len(actual) <= len(expected), offset
        assert_losses_reported(recording, set(expected) - set(actual))


@pytest.mark.parametrize("block_index", [0, 1, 4])
def test_unclosed_format_1_recording_is_readable_with_a_zeroed_block(tmp_path, block_index):
    data, expected = bytearray(RELEASED_PATH.read_bytes()), read_raw_messages(RecordingReader(RELEASED_PATH))
    start, end = block_index * BLOCK_BYTES, (block_index + 1) * BLOCK_BYTES
    ranges = locate_messages(expected, data)
    intact = [message for message, (low, high) in zip(expected, ranges, strict=True) if high <= start or low >= end]
    data[start:end] = bytes(BLOCK_BYTES)
    (tmp_path / "job.mcap").write_bytes(data)
    assert read_raw_messages(RecordingReader(tmp_path / "job.mcap")) == intact != []


def test_export_of_damaged_recording_reports_lost_intervals(recorded_job, tmp_path, sprayerd):
    data = bytearray(recorded_job[1].read_bytes())
    data[8 * BLOCK_BYTES : 9 * BLOCK_BYTES] = bytes(BLOCK_BYTES)
    (tmp_path / "job.mcap").write_bytes(data)
    result = sprayerd("export", tmp_path / "job.mcap", "--out", tmp_path / "map.csv")
    assert int(result.stdout.split()[1]) > 0.85 * len(recorded_job[0].pulses)
    assert "job.mcap is damaged: messages are lost from " in result.stderr and "not closed" not in result.stderr


def record_parts(path, part_count=3, *, with_restarts=False, section=None, start_unix_s=1.8e9, job_id=None):
    """Write an event every 0.1 s, and start a new part every PART_DURATION_S by a restart or by the time limit."""
    table = {"sections": ["left", "right"], "section": section, "broker": "localhost"}
    tables = {"boom": table | {"username": "a", "password_file": "b"}} if section else {}
    simulated_job = SimulatedJob(Drive([(0, 2)], 1), build_boom_tables(record={"keep_free_gb": 0}, **tables))
    open_recorder = create_recorder_factory(simulated_job.config, simulated_job.rig, path)
    writer = open_recorder(RunInfo(START_S, start_unix_s))
    if job_id:
        writer.write(BoomJob(START_S, job_id))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "MAX_PART_DURATION_S", PART_DURATION_S - 0.15)
        for step in range(10 * PART_DURATION_S * part_count):
            at_s = START_S + step / 10
            if with_restarts and step and step % (10 * PART_DURATION_S) == 0:
                writer.close()
                writer = open_recorder(RunInfo(START_S, start_unix_s))
                writer.write(EventGap(at_s - 0.1, at_s))
            writer.write(StepResult(events.ValveEdgesFired(at_s, (Edge(at_s, 0, step % 2 == 0),), (at_s,))))
            is_part_end = (step + 1) % (10 * PART_DURATION_S) == 0
            if step % 5 == 4 and not (is_part_end and (with_restarts or step + 1 == 10 * PART_DURATION_S * part_count)):
                writer.flush()  # at the end of a part, this starts the next
    writer.close()
    return [path, *(path.with_suffix(f".part{number}.mcap") for number in range(2, part_count + 1))]


def read_step_indices(recording):
    return [round(10 * (event.at_s - START_S)) for event in recording.read_messages(events.ValveEdgesFired)]


@pytest.mark.parametrize("with_restarts", [False, True])
@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize("missing_index", [None, 0, 1])
def test_parts_are_joined_across_directories_and_a_missing_one_is_reported(
    tmp_path, with_restarts, is_renamed, missing_index
):
    paths = record_parts(tmp_path / "job.mcap", with_restarts=with_restarts)
    if missing_index is not None:
        paths.pop(missing_index).unlink()
    if is_renamed:
        for name in "cab":
            (tmp_path / name).mkdir()
        paths = [path.rename(tmp_path / name / "copy.mcap") for path, name in zip(paths, "cab", strict=False)]
    (recording,) = open_recordings(paths[::-1] if is_renamed else paths[-1:])
    assert read_step_indices(recording) == [step for step in range(300) if step // 100 != missing_index]
    if missing_index is None:
        assert recording.warnings == recording.damaged_intervals_s == []
    else:
        from_s = START_S + PART_DURATION_S * missing_index
        assert recording.damaged_intervals_s == [pytest.approx((from_s, from_s + PART_DURATION_S), abs=0.11)]
        assert "is missing" in recording.warnings[0]


@pytest.mark.parametrize("block_index", range(5))
def test_a_later_part_with_a_damaged_header_and_no_copy_is_read(tmp_path, block_index):
    paths = record_parts(tmp_path / "job.mcap")
    data = bytearray(paths[1].read_bytes().replace(b"sprayerd.header", b"xxxxxxxx.header"))
    data[block_index * BLOCK_BYTES : (block_index + 1) * BLOCK_BYTES] = bytes(BLOCK_BYTES)
    paths[1].write_bytes(data)
    (recording,) = open_recordings(paths)
    steps = read_step_indices(recording)
    assert steps == sorted(set(steps)) and len(steps) > 250
    for step in set(range(300)) - set(steps):
        assert any(from_s <= START_S + step / 10 <= to_s for from_s, to_s in recording.damaged_intervals_s)


def test_a_truncated_middle_part_is_reported(tmp_path):
    paths = record_parts(tmp_path / "job.mcap")
    paths[1].write_bytes(paths[1].read_bytes()[: paths[1].stat().st_size // 2])
    recording = RecordingReader(paths[0])
    lost_steps = set(range(300)) - set(read_step_indices(recording))
    assert lost_steps and lost_steps < set(range(100, 200)) and "job.part2.mcap is truncated" in str(recording.warnings)
    for step in lost_steps:
        assert any(from_s <= START_S + step / 10 <= to_s + 1e-6 for from_s, to_s in recording.damaged_intervals_s)


@pytest.mark.parametrize("content", [b"", b"\x89MCAP", bytes(BLOCK_BYTES)], ids=["empty", "truncated", "zeroed"])
def test_an_empty_last_part_is_reported(recorded_job, tmp_path, sprayerd, content):
    paths = [shutil.copy(recorded_job[1], tmp_path / "job.mcap"), tmp_path / "job.part2.mcap"]
    paths[1].write_bytes(content)
    for arguments in ([tmp_path], paths, paths[:1], paths[1:]):
        assert "job.part2.mcap is empty" in sprayerd("report", *arguments, "--out", tmp_path / "job.html").stderr


def test_an_empty_newer_job_is_reported(tmp_path):
    paths = [*record_parts(tmp_path / "a.mcap", 1), tmp_path / "b.mcap"]
    paths[1].touch()
    for arguments in (paths, [tmp_path]):
        (recording,) = open_recordings(arguments)
        assert "b.mcap ends" in recording.warnings[0]
    with pytest.raises(SprayerError, match="nothing can be read"):
        open_recordings(paths[1:])


def test_duplicate_recordings_resolve_to_most_complete_copy(tmp_path):
    (path,) = record_parts(tmp_path / "job.mcap", 1)
    (tmp_path / "truncated.mcap").write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (recording,) = open_recordings(
        [tmp_path / "truncated.mcap", path, shutil.copy(path, tmp_path / "copy.mcap"), tmp_path]
    )
    assert read_step_indices(recording) == list(range(100)) and recording.warnings == []


@pytest.mark.parametrize(
    ("job_ids", "offset_s", "is_one_job"),
    [((None, None), 5, True), ((None, None), 86400, False), (("a", "a"), 86400, True), (("a", "b"), 5, False)],
)
def test_a_directory_selects_all_sections_of_its_newest_job(tmp_path, job_ids, offset_s, is_one_job):
    record_parts(tmp_path / "left.mcap", 2, section="left", start_unix_s=1.8e9 + offset_s, job_id=job_ids[0])
    record_parts(tmp_path / "right.mcap", 1, section="right", job_id=job_ids[1])
    record_parts(tmp_path / "older.mcap", 1, section="left", start_unix_s=1.7e9)
    recordings = open_recordings([tmp_path])
    assert [recording.path.name for recording in recordings] == ["left.mcap", "right.mcap"][: 1 + is_one_job]
    assert is_one_job != ("section right is left out" in str(recordings[0].warnings))


def test_rotating_a_recording_keeps_every_part(tmp_path):
    record_parts(tmp_path / "job.1.mcap", 2)[0].unlink()
    record_parts(tmp_path / "job.mcap", start_unix_s=1.81e9)[1].unlink()
    record_parts(tmp_path / "job.mcap", 1, start_unix_s=1.82e9)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["job.1.part2.mcap", "job.2.mcap", "job.2.part3.mcap", "job.mcap"]
