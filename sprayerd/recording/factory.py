"""Builds recorders from a configuration, for `run` and for `replay`."""

import math
import os
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import structlog

from sprayerd.cameras.source import Image
from sprayerd.config.job import RecordConfig
from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event
from sprayerd.core.faults import Fault
from sprayerd.core.rig import Rig
from sprayerd.core.status import Status
from sprayerd.detectors.factory import compute_model_digest
from sprayerd.errors import SprayerError
from sprayerd.ipc.service_messages import Frame, RecorderFactory, RunInfo
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.step_encoder import StepEncoder
from sprayerd.recording.codec import encode_message
from sprayerd.recording.job import JobRecord
from sprayerd.recording.paths import get_jobs_directory
from sprayerd.recording.recorder import Recorder, RecorderSettings

# Recordings are shared, so the tables with network settings and credentials are excluded.
RECORDED_TABLES = {"version", "camera", "detector", "nozzles", "speed", "spray", "job", "valves", "gnss", "zones"}
FLUSH_INTERVAL_S = 0.5
BYTES_PER_GB = 1e9
log = structlog.get_logger()


def build_job_record(config: Config, rig: Rig, *, is_live: bool) -> JobRecord:
    tables = config.model_dump(mode="json", include=RECORDED_TABLES, exclude_unset=True, exclude_none=True)
    for table, camera in zip(tables["camera"], config.camera, strict=True):
        table["source"] = camera.name
    if (model := config.directory / config.detector.model).is_file():
        tables["detector"]["model"] = str(model)
    name, section = config.job.name if config.job else "", config.boom.section if config.boom else ""
    digest = compute_model_digest(config.detector, config.directory)
    job = JobRecord(name, section, version("sprayerd"), is_live, config.detector.model, digest, tables, rig)
    return replace(job, sections=tuple(config.boom.sections)) if config.boom else job


def create_recorder_factory(
    config: Config, rig: Rig, path: Path | None, job_id: str = "", run_index: int = 0
) -> RecorderFactory | None:
    """If `path` is None, record to a new file in the jobs directory, or return None if recording is disabled."""
    recorder = prepare_recorder(config, rig, path, job_id, run_index)
    return recorder[0] if recorder else None


def prepare_recorder(
    config: Config, rig: Rig, path: Path | None, job_id: str, run_index: int
) -> tuple[RecorderFactory, Path] | None:
    """Return the result of `create_recorder_factory`, with the path that it records to."""
    if not (path or config.record.enabled):
        return None
    job = replace(build_job_record(config, rig, is_live=True), job_id=job_id, run_index=run_index)
    if path:
        settings = _build_settings(config.record, job, _validate_record_path(path))
    else:
        name_tokens = re.findall(r"[a-z0-9]+", f"{job.name[:40]} {job.section[:20]}".lower())
        name_tokens += [f"run{run_index + 1}"] * bool(run_index)  # two runs may start within a second
        name = "-".join([time.strftime("%Y-%m-%d_%H%M%S", time.gmtime()), *name_tokens, job_id or secrets.token_hex(2)])
        path = (config.record.folder or get_jobs_directory()).absolute() / f"{name}.mcap"
        settings = _build_settings(config.record, job, path)._replace(shares_budget=True, job_id=job_id)
    log.info("recording", to=str(settings.path))
    return partial(Recorder, settings), settings.path


class ReplayRecorder(Observer):
    """Records synchronously, so no message is dropped. A failed write raises SprayerError and ends the replay."""

    def __init__(
        self, record_config: RecordConfig, job: JobRecord, path: Path, status_fields: Mapping[str, Any]
    ) -> None:
        """`status_fields` are added to each status snapshot."""
        job = replace(job, job_id="", run_index=0)  # a replay is not a run of the job that it replays
        self._settings = _build_settings(record_config, job, _validate_record_path(path))._replace(
            min_free_bytes=0, is_durable=False
        )
        self._encoder = StepEncoder(partial(Status.from_controller, **status_fields))
        self._recorder: Recorder | None = None
        self._last_flush_s = -math.inf
        self._last_frame_s: dict[int, float] = {}

    def on_start(self, start_s: float) -> None:
        self._recorder = Recorder(self._settings, RunInfo(start_s, time.time()))

    def on_step(self, event: Event, controller: Controller) -> None:
        if not (recorder := self._recorder):
            return
        for item in self._encoder.encode_step(event, controller):
            recorder.write(item)
        if event.at_s >= self._last_flush_s + FLUSH_INTERVAL_S:
            self._last_flush_s = event.at_s
            recorder.flush()
            if error_detail := recorder.notices.get(Fault.NOT_RECORDING) or recorder.notices.get(Fault.DISK_LOW):
                self._recorder = None
                raise SprayerError(f"cannot write {self._settings.path}: {error_detail}")

    def on_frame_processed(self, camera_index: int, exposure_s: float, image: Image) -> None:
        recorder = self._recorder
        if (
            recorder
            and exposure_s - self._last_frame_s.get(camera_index, -math.inf) >= recorder.frame_interval_s < math.inf
        ):
            self._last_frame_s[camera_index] = exposure_s
            recorder.write_frame(Frame(camera_index, exposure_s, image))

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()


def _validate_record_path(path: Path) -> Path:
    if path.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK) or not path.parent.is_dir():
        raise SprayerError(f"cannot record to {path}; the path must be a file in an existing, writable directory")
    if path.suffix.lower() != ".mcap":
        raise SprayerError(f"cannot record to {path}; the file name must end in .mcap")
    return path.absolute()


def _build_settings(config: RecordConfig, job: JobRecord, path: Path) -> RecorderSettings:
    frame_budget_bytes, min_free_bytes = config.frames_gb * BYTES_PER_GB, config.keep_free_gb * BYTES_PER_GB
    return RecorderSettings(
        path, encode_message(job), frame_budget_bytes, config.frame_every_s, min_free_bytes, config.while_disarmed
    )
