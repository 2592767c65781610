"""`replay_job`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sprayerd.api import StrPath
from sprayerd.api.configuration import load_config
from sprayerd.config.job import RecordConfig
from sprayerd.config.root import Config
from sprayerd.core.status import PlaybackStatus, Status
from sprayerd.errors import SprayerError
from sprayerd.export.output_files import check_run_outputs, list_input_paths, write_video_atomically
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.pulses import Pulse, PulseCsvWriter, PulseObserver
from sprayerd.recording.factory import ReplayRecorder, build_job_record
from sprayerd.recording.reader import RecordingReader
from sprayerd.replay.config_overrides import open_recording_replay, parse_overrides
from sprayerd.replay.recording_replay import RecordingReplay
from sprayerd.replay.verdict import Verdict, VerdictObserver
from sprayerd.replay.video_renderer import VideoRenderer
from sprayerd.replay.video_replay import VideoReplay, open_recorded_sources

if TYPE_CHECKING:
    from collections.abc import Callable

MAX_LATENCY_MS = 10_000


@dataclass(frozen=True)
class ReplayResult:
    status: Status  # after the last event; a PlaybackStatus if the source was a recording
    pulses: list[Pulse]  # in closing order
    warnings: list[str]  # about data missing from the recording
    verdict: Verdict | None = None  # None if the source was a recording


def replay_job(
    source: StrPath | Config,
    *,
    model: StrPath | None = None,
    overrides: Mapping[str, object] | None = None,
    latency_ms: float = 30,
    pulses_path: StrPath | None = None,
    record_path: StrPath | None = None,
    video_path: StrPath | None = None,
    keep_pulses: bool = True,
    observers: Sequence[Observer] = (),
) -> ReplayResult:
    """Run the pipeline on a virtual clock, with no valve device.

    `source` is an .mcap recording, or a configuration whose cameras are files. `latency_ms` is the time from a video
    frame's exposure to its detection. With `keep_pulses=False`, memory does not grow with the number of pulses.
    """
    if not 0 <= latency_ms <= MAX_LATENCY_MS:
        raise SprayerError(f"latency_ms must be 0 to {MAX_LATENCY_MS}, got {latency_ms}")
    overrides = {**parse_overrides([], None if model is None else os.fspath(model)), **(overrides or {})}
    if overrides and isinstance(source, Config):
        raise SprayerError("model and overrides need a path as source; for a Config, pass overrides to load_config")
    csv_output, mcap_output, video_output = (
        None if path is None else Path(path) for path in (pulses_path, record_path, video_path)
    )
    pulses: list[Pulse] = []
    observers = [*observers, PulseObserver(pulses.append)] if keep_pulses else list(observers)
    replay: VideoReplay | RecordingReplay
    open_video: Callable[[Path], VideoRenderer]
    verdict_observer = VerdictObserver()
    with ExitStack() as stack:
        if isinstance(source, Config) or Path(source).suffix.lower() != ".mcap":
            config = source if isinstance(source, Config) else load_config(source, overrides)
            check_run_outputs(csv_output, mcap_output, video_output, list_input_paths(config))
            cameras, speed_sources = open_recorded_sources(config, stack)
            replay = VideoReplay(config, cameras, speed_sources, latency_ms / 1000)
            job = build_job_record(config, replay.rig, is_live=False) if mcap_output else None
            record_config, detector_fields = config.record, replay.frame_processor.status_fields
            open_video = partial(VideoRenderer, rig=replay.rig, cameras=cameras)
            observers.append(verdict_observer)
        else:
            recording = RecordingReader(Path(source))
            check_run_outputs(csv_output, mcap_output, video_output, recording.paths, "the recording itself")
            replay, job = open_recording_replay(recording, dict(overrides))
            record_config, detector_fields, open_video = RecordConfig(), replay.status_fields, replay.open_video
        if csv_output:
            observers.append(stack.enter_context(closing(PulseCsvWriter(csv_output))))
        if mcap_output and job:
            recorder = ReplayRecorder(record_config, job, mcap_output, detector_fields)
            observers.append(stack.enter_context(closing(recorder)))
        video = None
        if video_output:
            video = stack.enter_context(closing(open_video(stack.enter_context(write_video_atomically(video_output)))))
            observers.append(video)
        controller = replay.run(observers, video.add_frame if video else None)
    if isinstance(replay, VideoReplay):
        verdict = verdict_observer.compute_verdict(controller)
        return ReplayResult(Status.from_controller(controller, **detector_fields), pulses, [], verdict)
    status = PlaybackStatus.from_controller(controller, **detector_fields, recorded=replay.recorded_totals)
    return ReplayResult(status, pulses, replay.warnings)
