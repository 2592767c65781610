"""Writes a recording. In a live run it is part of the service process, so it has few imports and may block.

As the disk fills, it drops frames first, then observations, and as-applied data last.
"""

import math
import os
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from sprayerd.core.events import Observation, Tick
from sprayerd.core.faults import Fault
from sprayerd.errors import SprayerError
from sprayerd.ipc import service_messages as service
from sprayerd.recording import messages, paths
from sprayerd.recording.codec import encode_message
from sprayerd.recording.frame_retention import FrameStore
from sprayerd.recording.mcap_scanner import read_run_start
from sprayerd.recording.mcap_writer import McapWriter
from sprayerd.recording.summaries import CoverageMerger, compute_weed_cover, encode_pose

# While writes fail, observations are buffered up to the first size, and all other messages up to the second.
MAX_PENDING_OBSERVATION_BYTES = 2_000_000
MAX_PENDING_BYTES = 16_000_000
# Observations are dropped when free space is below this fraction of `min_free_bytes`.
OBSERVATION_CUTOFF_FRACTION = 0.5
# The operator is warned below this multiple of `min_free_bytes`, before anything is evicted or dropped.
DISK_WARNING_FACTOR = 2.0
# A file's index stays in memory until it is closed, so a long-running daemon must start a new part.
MAX_PART_DURATION_S = 14 * 3600.0


class RecorderSettings(NamedTuple):
    path: Path
    encoded_job: bytes
    frame_budget_bytes: float = 0.0
    frame_interval_s: float = 0.0
    min_free_bytes: float = 0.0
    while_disarmed: bool = False
    shares_budget: bool = False  # with the earlier jobs in its directory
    is_durable: bool = True
    job_id: str = ""


class Recorder:
    def __init__(self, settings: RecorderSettings, run: service.RunInfo) -> None:
        self.notices: service.Notices = {}
        self._settings, self._start_s, self._now_s = settings, run.start_s, run.start_s
        self._run_start = messages.RunStartRecord(run.start_s, run.start_unix_s)
        self._part_start_s: float | None = None
        self._open_part()
        frames_directory = paths.get_frames_directory(settings.path)
        self._frame_store = FrameStore(
            frames_directory,
            settings.frame_budget_bytes,
            include_earlier_jobs=settings.shares_budget,
            job_id=settings.job_id,
        )
        self._free_bytes, self._frame_error = math.inf, ""
        self._sequence = count()
        self._buffered_observations: deque[tuple[float, int, bytes]] = deque()
        self._coverage_merger = CoverageMerger()
        self._pending_gap: messages.GapRecord | None = None
        self._last_snapshot: service.Snapshot | None = None
        self._last_written: dict[type, object] = {}
        self._totals: dict[str, float] = {}
        self.flush()

    @property
    def frame_interval_s(self) -> float:
        settings = self._settings
        has_space = (
            self._is_regular_file and self._free_bytes >= settings.min_free_bytes and not self._writer.pending_bytes
        )
        return (
            settings.frame_interval_s
            if settings.frame_budget_bytes and has_space and self._should_record_observations
            else math.inf
        )

    def write(self, item: service.StreamItem) -> None:
        self._now_s = max(self._now_s, item.at_s)
        if self._part_start_s is None:
            self._part_start_s = item.at_s
        if isinstance(item, service.EventGap):
            self._extend_gap(item.start_s, item.at_s, only_observations=item.only_observations)
        elif self._writer.pending_bytes > MAX_PENDING_BYTES:
            self._extend_gap(item.at_s, item.at_s, only_observations=False)
        else:
            if self._pending_gap and not self._pending_gap.only_observations:
                self._write_gap()
            if isinstance(item, service.StepResult):
                self._write_step(item)
            elif isinstance(item, service.Snapshot):
                self._write_snapshot(item)
            elif isinstance(item, service.BoomJob):
                self._writer.write_message(messages.BoomJobRecord(item.at_s, item.job_id), item.at_s)
            else:
                self._writer.write_message(item, item.at_s)

    def write_frame(self, frame: service.Frame) -> None:
        try:
            self._frame_store.store_frame(frame.camera, frame.exposure_s - self._start_s, frame.image)
            self._frame_error = ""
        except OSError as error:
            self._frame_error = f"frames are not being kept: {error.strerror}"

    def flush(self) -> None:
        notices = {}
        if self._writer.pending_bytes <= MAX_PENDING_BYTES:
            self._write_pending()
        try:
            if self._is_regular_file:
                self._free_bytes = self._frame_store.evict_frames(self._settings.min_free_bytes)
            self._writer.flush()
            if self._is_regular_file and not self._settings.path.exists():
                raise SprayerError(
                    f"{self._settings.path.name} was moved or deleted"
                )  # the next recorder creates a new file
            if (
                self._is_regular_file
                and self._part_start_s is not None
                and self._now_s > self._part_start_s + MAX_PART_DURATION_S
            ):
                previous_writer = self._writer
                self._open_part()
                previous_writer.close(is_continued=True)
        except OSError as error:
            notices[Fault.NOT_RECORDING] = error.strerror or str(error)
        if not self._has_space_for_observations:
            notices[Fault.DISK_LOW] = "only what is applied is being recorded"
        elif (
            self._free_bytes < (1 + OBSERVATION_CUTOFF_FRACTION) / 2 * self._settings.min_free_bytes
            or self._frame_error
        ):
            notices[Fault.DISK_LOW] = self._frame_error or "frames are not being kept"
        elif self._free_bytes < DISK_WARNING_FACTOR * self._settings.min_free_bytes:
            notices[Fault.DISK_LOW] = f"{self._free_bytes / 1e9:.1f} GB free"
        if self._frame_store.eviction_detail:
            notices[Fault.FRAMES_THINNED] = self._frame_store.eviction_detail
        self.notices = notices

    def close(self) -> None:
        self._write_pending()
        self._writer.close(is_continued=self._is_regular_file and not self._settings.path.exists())

    def _open_part(self) -> None:
        settings = self._settings
        descriptor, self._is_regular_file = _create_part_file(settings.path, self._run_start)
        self._writer = McapWriter(
            descriptor, self._run_start, settings.encoded_job, is_durable=settings.is_durable and self._is_regular_file
        )
        self._part_start_s = None

    @property
    def _should_record_observations(self) -> bool:
        is_starting = self._last_snapshot is None or self._now_s == self._start_s
        return (
            self._settings.while_disarmed
            or is_starting
            or bool(self._last_snapshot and self._last_snapshot.status.armed)
        )

    @property
    def _has_space_for_observations(self) -> bool:
        cutoff_bytes = OBSERVATION_CUTOFF_FRACTION * self._settings.min_free_bytes
        return self._free_bytes >= cutoff_bytes and self._writer.pending_bytes < MAX_PENDING_OBSERVATION_BYTES

    def _write_step(self, item: service.StepResult) -> None:
        event, writer = item.event, self._writer
        if isinstance(event, Observation):
            self._write_observation(event)
        elif not isinstance(event, Tick):
            writer.write_message(event, event.at_s, next(self._sequence))
        for at_s, pose in item.poses:
            writer.write_message(encode_pose(at_s, pose), at_s)
        if item.coverage:
            self._coverage_merger.add_update(item.coverage)
            self._totals = item.coverage.totals

    def _write_observation(self, observation: Observation) -> None:
        if observation.image_quality in ("clear", "featureless") and self._should_record_observations:
            self._writer.write_message(compute_weed_cover(observation), observation.at_s)
        if self._has_space_for_observations:
            self._buffered_observations.append((observation.at_s, next(self._sequence), encode_message(observation)))
            while self._buffered_observations[0][0] < observation.at_s - messages.OBSERVATION_BUFFER_S:
                self._buffered_observations.popleft()
            self._flush_observations()
        elif self._should_record_observations:
            self._extend_gap(observation.at_s, observation.at_s, only_observations=True)

    def _flush_observations(self) -> None:
        while self._buffered_observations and self._should_record_observations:
            at_s, sequence, data = self._buffered_observations.popleft()
            if at_s >= self._now_s - messages.OBSERVATION_BUFFER_S:
                self._writer.write_encoded(Observation, data, at_s, sequence)

    def _write_snapshot(self, snapshot: service.Snapshot) -> None:
        self._last_snapshot, status = snapshot, snapshot.status
        faults = tuple(messages.FaultRecord(fault.code.value, fault.number, fault.detail) for fault in status.faults)
        state = status.armed, status.mode, status.sensitivity, faults, status.min_weed_mm
        self._write_if_changed(messages.StateRecord(snapshot.at_s, *state), state)
        detector = messages.DetectorRecord(status.provider, status.classes)
        self._write_if_changed(detector, detector)
        self._flush_observations()

    def _write_if_changed(self, message: object, content: object) -> None:
        """Write `message` unless `content` equals that of the last message of its type."""
        if self._last_written.get(type(message)) != content:
            self._last_written[type(message)] = content
            self._writer.write_message(message, self._now_s)

    def _write_pending(self) -> None:
        self._write_gap()
        for coverage in self._coverage_merger.pop_messages(self._now_s):
            self._writer.write_message(coverage, coverage.at_s)
        if totals := {name: round(float(value), 6) for name, value in self._totals.items()}:
            self._write_if_changed(messages.TotalsRecord(self._now_s, totals), totals)

    def _extend_gap(self, from_s: float, to_s: float, *, only_observations: bool) -> None:
        if self._pending_gap and self._pending_gap.only_observations != only_observations:
            self._write_gap()
        self._pending_gap = messages.GapRecord(
            min(from_s, self._pending_gap.from_s) if self._pending_gap else from_s, to_s, only_observations
        )

    def _write_gap(self) -> None:
        if self._pending_gap:
            self._writer.write_message(self._pending_gap, self._pending_gap.at_s)
            self._pending_gap = None


def _create_part_file(path: Path, run_start: messages.RunStartRecord) -> tuple[int, bool]:
    """Return a descriptor, and whether it refers to a regular file. Never overwrite an existing recording."""
    if path.exists() and not path.is_file():
        return os.open(path, os.O_WRONLY), False
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.stat().st_size:
        path.unlink()
    part_paths = paths.list_parts(path).values()
    if (part_paths or paths.get_frames_directory(path).exists()) and run_start not in map(read_run_start, part_paths):
        paths.rotate_recording(path)
    part_path = next(candidate for candidate in paths.iter_part_paths(path) if not candidate.exists())
    descriptor = os.open(part_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(directory_descriptor)  # makes the directory entry durable across a power failure
    os.close(directory_descriptor)
    return descriptor, True
