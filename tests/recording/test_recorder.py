"""The recorder on a disk that fills, and the keys of [record]."""

import errno
import math
import os
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.core.controller import Controller
from sprayerd.core.coverage.updates import CoverageUpdate, SprayedArea
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation, ValveEdgesFired
from sprayerd.core.faults import Fault
from sprayerd.core.scheduling.plan import Edge
from sprayerd.core.status import Status
from sprayerd.errors import SprayerError
from sprayerd.export.job_time_series import JobTimeSeries
from sprayerd.ipc.service_messages import BoomJob, EventGap, Frame, RunInfo, Snapshot, StepResult
from sprayerd.recording import messages, recorder
from sprayerd.recording.factory import create_recorder_factory
from sprayerd.recording.paths import get_jobs_directory
from sprayerd.recording.reader import RecordingReader
from sprayerd.simulation.drive import Drive

RUN = RunInfo(100.0, 1.8e9)
NOISE_IMAGE = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)


def build_recorder_factory(path=None, **table):
    simulated_job = SimulatedJob(
        Drive([(0, 2)], 1),
        build_boom_tables(record={"keep_free_gb": 0} | table, job={"name": "../É 7", "growing": "fallow"}),
    )
    return create_recorder_factory(simulated_job.config, simulated_job.rig, path)


def build_observation_step(at_s):
    return StepResult(Observation(at_s, 0, at_s, (160, 120), DetectionResult(NOISE_IMAGE[..., 0])))


def build_edge_step(at_s, on):
    """An off edge includes the coverage of the preceding second of spray."""
    coverage = None if on else CoverageUpdate(at_s, [], [SprayedArea(0, at_s - 1, at_s, 0.01, 1.0)], {}, None)
    return StepResult(ValveEdgesFired(at_s, (Edge(at_s, 0, on),), (at_s,)), coverage)


def build_snapshot(at_s, armed):
    status = Status.from_controller(Controller(SimulatedJob(Drive([(0, 2)], 1), build_boom_tables()).rig))
    return Snapshot(at_s, msgspec.structs.replace(status, armed=armed))


def list_frames(directory):
    return sorted(directory.glob("*.frames/*/*.jpg"))


@pytest.fixture
def fake_disk(monkeypatch):
    """Make `os.write` raise ENOSPC once `free_bytes` have been written."""
    write = os.write

    class FakeDisk:
        free_bytes = math.inf

    def write_limited(descriptor, data):
        if not FakeDisk.free_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written_bytes = write(descriptor, data[: min(len(data), FakeDisk.free_bytes)])
        FakeDisk.free_bytes -= written_bytes
        return written_bytes

    monkeypatch.setattr(os, "write", write_limited)
    return FakeDisk


def test_a_full_disk_drops_observations_first_and_no_edge(tmp_path, fake_disk):
    writer = build_recorder_factory(tmp_path / "job.mcap")(RUN)
    fake_disk.free_bytes = 1234
    for step in range(300):
        writer.write(build_observation_step(100 + step))
        writer.write(build_edge_step(100 + step, step % 2 == 0))
        writer.flush()
    assert writer.notices[Fault.NOT_RECORDING] == "No space left on device"
    assert writer.frame_interval_s == math.inf
    fake_disk.free_bytes = math.inf
    writer.flush()
    assert writer.notices == {}
    writer.close()
    time_series = JobTimeSeries(RecordingReader(tmp_path / "job.mcap"))
    observation_count = len(list(time_series.recording.read_messages(Observation)))
    assert len(time_series.sprayed) == 150 and time_series.recording.warnings == []
    assert 50 < observation_count < 150
    assert [(gap.at_s, gap.only_observations) for gap in time_series.recording.read_messages(messages.GapRecord)] == [
        (100 + step, True) for step in range(observation_count, 300)
    ]


def test_items_dropped_past_the_buffer_limit_form_one_gap(tmp_path, fake_disk, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_PENDING_BYTES", 1000)
    writer = build_recorder_factory(tmp_path / "job.mcap")(RUN)
    fake_disk.free_bytes = 0
    for step in range(100):
        fake_disk.free_bytes = math.inf if step == 80 else fake_disk.free_bytes
        writer.write(build_edge_step(100 + step, step % 2 == 0))
        writer.flush()
    writer.close()
    time_series = JobTimeSeries(RecordingReader(tmp_path / "job.mcap"))
    (gap,) = time_series.recording.read_messages(messages.GapRecord)
    recorded_s = [event.at_s for event in time_series.recording.read_messages(ValveEdgesFired)]
    assert recorded_s == [at_s for at_s in range(100, 200) if not gap.from_s <= at_s <= gap.at_s]
    assert (gap.at_s, gap.only_observations) == (180, False)
    assert "did not record" in time_series.warnings[0]


def test_a_replay_stops_when_it_cannot_record(tmp_path):
    (tmp_path / "job.mcap").symlink_to("/dev/full")
    with pytest.raises(SprayerError, match="No space left"):
        SimulatedJob(Drive([(0, 2)], 1), build_boom_tables()).run(tmp_path / "job.mcap")


def test_a_restart_adds_a_part_and_another_job_rotates_the_recording(tmp_path):
    open_recorder = build_recorder_factory(tmp_path / "job.mcap")
    first_writer = open_recorder(RUN)
    for item in (build_edge_step(101, True), build_edge_step(102, False), build_edge_step(103, True)):
        first_writer.write(item)
    first_writer.write_frame(Frame(0, 101, NOISE_IMAGE))
    first_writer.flush()
    second_writer = open_recorder(RUN._replace(restart_count=1))
    for item in (
        EventGap(103.5, 110),
        build_edge_step(111, False),
        build_edge_step(112, True),
        build_edge_step(113, False),
        BoomJob(113, "b1"),
    ):
        second_writer.write(item)
    second_writer.close()
    open_recorder(RunInfo(5, 1.9e9)).close()
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["job.1.frames", "job.1.mcap", "job.1.part2.mcap", "job.mcap"]
    time_series = JobTimeSeries(RecordingReader(tmp_path / "job.1.part2.mcap"))
    assert time_series.sprayed[:, :3].tolist() == [[0, 101, 102], [0, 110, 111], [0, 112, 113]]
    assert time_series.boom_job_id == "b1" and time_series.recording.get_frame_path(0, 101)


def test_long_run_starts_a_new_part(tmp_path):
    writer = build_recorder_factory(tmp_path / "job.mcap")(RUN)
    for hour in range(20):
        writer.write(build_edge_step(3600.0 * hour + 101, hour % 2 == 1))
        writer.flush()
    writer.close()
    time_series = JobTimeSeries(RecordingReader(tmp_path / "job.mcap"))
    assert np.diff(time_series.sprayed[:, 1]).tolist() == [7200] * 9 and time_series.recording.warnings == []
    build_recorder_factory(tmp_path / "other.mcap")(RunInfo(0, 0)).close()
    (tmp_path / "other.mcap").replace(tmp_path / "job.part2.mcap")
    assert "is not in its directory" in JobTimeSeries(RecordingReader(tmp_path / "job.mcap")).warnings[0]


def test_a_deleted_recording_raises_on_flush(tmp_path):
    writer = build_recorder_factory(tmp_path / "job.mcap")(RUN)
    (tmp_path / "job.mcap").unlink()
    with pytest.raises(SprayerError, match="deleted"):
        writer.flush()


def test_jobs_are_recorded_unless_disabled(tmp_path):
    assert build_recorder_factory(enabled=False) is None
    assert build_recorder_factory().args[0].path.parent == get_jobs_directory()
    build_recorder_factory(folder=str(tmp_path / "jobs"))(RUN).close()
    (path,) = (tmp_path / "jobs").iterdir()
    assert RecordingReader(path).job.name == "../É 7"
    for invalid_path in (tmp_path / "no" / "job.mcap", tmp_path / "rig.toml"):
        with pytest.raises(SprayerError, match="cannot record to"):
            build_recorder_factory(invalid_path)


def test_frames_stay_within_the_budget_across_jobs_and_recordings_are_never_deleted(tmp_path):
    for job_index in range(3):
        writer = build_recorder_factory(folder=str(tmp_path), frames_gb=0.0005)(RunInfo(100, 1.8e9 + job_index))
        for step in range(40):
            writer.flush()
            writer.write_frame(Frame(0, 100 + step, NOISE_IMAGE))
            assert step < 3 or sum(path.stat().st_size for path in list_frames(tmp_path)) <= 500_000
        writer.close()
    frame_paths = list_frames(tmp_path)
    assert {path.name for path in frame_paths} >= {f"{1000 * step:09d}-camera1.jpg" for step in range(0, 40, 2)}
    assert (
        len(frame_paths) > 15 and len(list(tmp_path.glob("*.frames"))) == 1 and len(list(tmp_path.glob("*.mcap"))) == 3
    )


def test_frames_can_be_rate_limited_or_disabled(tmp_path):
    assert build_recorder_factory(tmp_path / "a.mcap", frame_every_s=2)(RUN).frame_interval_s == 2
    assert build_recorder_factory(tmp_path / "b.mcap", frames_gb=0)(RUN).frame_interval_s == math.inf


@pytest.mark.parametrize(
    ("free_space_factor", "observation_count", "detail"), [(1.6, 1, "frames are not"), (3, 0, "only what is applied")]
)
def test_low_space_drops_frames_and_then_observations(tmp_path, free_space_factor, observation_count, detail):
    earlier_recorder = build_recorder_factory(folder=str(tmp_path))(RunInfo(0, 0))
    earlier_recorder.write_frame(Frame(0, 1, NOISE_IMAGE))
    assert list_frames(tmp_path)
    open_recorder = build_recorder_factory(
        folder=str(tmp_path), keep_free_gb=free_space_factor * shutil.disk_usage(tmp_path).free / 1e9
    )
    writer = open_recorder(RUN)
    for item in (build_observation_step(101), build_edge_step(102, True), build_edge_step(103, False)):
        writer.write(item)
    writer.close()
    assert (
        detail in writer.notices[Fault.DISK_LOW] and writer.frame_interval_s == math.inf and not list_frames(tmp_path)
    )
    recording = RecordingReader(open_recorder.args[0].path)
    assert (
        len(list(recording.read_messages(Observation))) == observation_count
        and len(JobTimeSeries(recording).sprayed) == 1
    )


@pytest.mark.parametrize(("while_disarmed", "first_s"), [(False, 120), (True, 101)])
def test_disarmed_sprayer_records_only_buffered_observations(tmp_path, while_disarmed, first_s):
    writer = build_recorder_factory(tmp_path / "job.mcap", while_disarmed=while_disarmed)(RUN)
    writer.write(build_snapshot(100.5, False))
    for at_s in range(101, 130):
        writer.write(build_observation_step(at_s))
    assert (writer.frame_interval_s == 0) == while_disarmed
    writer.write(build_snapshot(130, True))
    writer.close()
    assert messages.OBSERVATION_BUFFER_S == 10
    assert [event.at_s for event in RecordingReader(tmp_path / "job.mcap").read_messages(Observation)] == list(
        range(first_s, 130)
    )


def test_recorder_does_not_import_cv2_pydantic_shapely_or_pyproj():
    code = "import sys, sprayerd.recording.recorder; print({'cv2', 'pydantic', 'shapely', 'pyproj'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
