"""Frame eviction order, and the faults that report it."""

import json
import shutil

import numpy as np
import pytest

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation
from sprayerd.core.faults import Fault
from sprayerd.ipc.service_messages import Frame, RunInfo, StepResult
from sprayerd.recording.factory import create_recorder_factory
from sprayerd.recording.reader import RecordingReader
from sprayerd.simulation.drive import Drive

IMAGE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
FRAME_BYTES = 4096  # one filesystem block
RUN = RunInfo(100, 1.8e9)


def build_recorder_factory(directory, max_frame_count, path=None, keep_free_gb=0):
    table = {"folder": str(directory), "frames_gb": (max_frame_count + 0.5) * FRAME_BYTES / 1e9}
    simulated_job = SimulatedJob(Drive([(0, 2)], 1), build_boom_tables(record=table | {"keep_free_gb": keep_free_gb}))
    return create_recorder_factory(simulated_job.config, simulated_job.rig, path)


def write_frames(writer, steps, camera_count=1):
    for step in steps:
        for camera_index in range(camera_count):
            writer.write(
                StepResult(
                    Observation(100 + step, camera_index, 100 + step, (32, 24), DetectionResult(IMAGE[..., 0] // 4))
                )
            )
            if writer.frame_interval_s == 0:
                writer.write_frame(Frame(camera_index, 100 + step, IMAGE))
        writer.flush()


def list_frame_steps(directory, camera_number=1):
    return sorted(int(path.name[:9]) // 1000 for path in directory.rglob(f"*-camera{camera_number}.jpg"))


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize(("step_count", "camera_count", "restart_step"), [(70, 1, 0), (500, 2, 0), (333, 1, 200)])
def test_a_job_over_the_budget_keeps_frames_from_start_to_end(tmp_path, step_count, camera_count, restart_step):
    open_recorder = build_recorder_factory(tmp_path, 50)
    for steps in (range(restart_step), range(restart_step, step_count)):
        writer = open_recorder(RUN)
        write_frames(writer, steps, camera_count)
        writer.close()
    assert 35 <= len(list(tmp_path.rglob("*.jpg"))) <= 50
    for camera_number in range(1, camera_count + 1):
        spacings = np.diff([0, *list_frame_steps(tmp_path, camera_number), step_count])
        assert spacings.max() <= 2 * step_count * camera_count / 50
    assert "this job keeps 1 frame in" in writer.notices[Fault.FRAMES_THINNED]


def test_orphaned_frames_are_evicted_first_and_other_files_are_preserved(tmp_path):
    batch_directory = tmp_path / "2020-01-01_000000-aaaa.frames" / "000000000"  # the layout of release 0.1.0
    batch_directory.mkdir(parents=True)
    for name in [*(f"{step:09d}-camera1.jpg" for step in range(50)), "labelled.jpg"]:
        (batch_directory / name).write_bytes(b"jpeg")
    writer = build_recorder_factory(tmp_path, 50)(RUN)
    write_frames(writer, range(40))
    writer.close()
    assert [path.name for path in batch_directory.iterdir()] == ["labelled.jpg"]
    assert list_frame_steps(tmp_path) == list(range(40))
    assert "2020-01-01_000000-aaaa" in writer.notices[Fault.FRAMES_THINNED]


def test_the_warning_precedes_any_deletion_and_frames_resume_when_space_is_freed(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    writer = build_recorder_factory(tmp_path, 1000, keep_free_gb=1)(RUN)
    for index, (free_gb, faults, frame_count) in enumerate(
        [
            (3, set(), 10),
            (1.5, {Fault.DISK_LOW}, 20),
            (0.9, {Fault.DISK_LOW, Fault.FRAMES_THINNED}, 0),
            (3, {Fault.FRAMES_THINNED}, 10),
        ]
    ):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free_gb=free_gb: usage._replace(free=free_gb * 1e9))
        writer.flush()
        write_frames(writer, range(10 * index, 10 * index + 10))
        assert (set(writer.notices), len(list_frame_steps(tmp_path))) == (faults, frame_count)
    writer.close()


def test_a_recording_that_is_moved_while_running_is_not_reported_as_closed(tmp_path):
    writer = build_recorder_factory(tmp_path, 0, tmp_path / "job.mcap")(RUN)
    write_frames(writer, range(3))
    moved_path = (tmp_path / "job.mcap").rename(tmp_path / "moved.mcap")
    writer.close()
    recording = RecordingReader(moved_path)
    assert (
        len(list(recording.read_messages(Observation))) == 3
        and not recording.is_closed
        and "continues after" in recording.warnings[0]
    )


def test_coco_export_reports_time_range_of_frames(tmp_path, sprayerd):
    writer = build_recorder_factory(tmp_path, 100, tmp_path / "job.mcap")(RUN)
    write_frames(writer, range(40))
    writer.close()
    for path in tmp_path.rglob("*.jpg"):
        if path.name < "000030000":
            path.unlink()
    stderr = sprayerd("export", tmp_path / "job.mcap", "--coco", tmp_path / "set").stderr
    assert "10 of its 40 frames: from 30.0 s to 39.0 s of a job that was observed from 0.0 s to 39.0 s" in stderr
    assert json.loads((tmp_path / "set/train/_annotations.coco.json").read_text())["info"]["notes"][0] in stderr
