"""Feeds a recording's events to a new controller, on a virtual clock."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.core.controller import Controller
from sprayerd.core.events import LiquidReading, Observation, OperatorCommand
from sprayerd.core.rig import Rig
from sprayerd.errors import SprayerError
from sprayerd.pipeline.frame_processor import FrameContext, FrameProcessor
from sprayerd.pipeline.observer import Observer
from sprayerd.recording.messages import DetectorRecord, GapRecord, TotalsRecord, WeedCoverRecord
from sprayerd.recording.reader import INPUT_EVENT_TYPES, RecordingReader, read_ordered_events
from sprayerd.replay.video_renderer import VideoRenderer
from sprayerd.replay.video_replay import FrameCallback
from sprayerd.replay.virtual_run import VirtualRun

VIDEO_FPS = 15.0


class _RecordedVideoFormat(NamedTuple):
    size_px: tuple[int, int]
    fps: float = VIDEO_FPS


class RecordingReplay:
    def __init__(
        self,
        recording: RecordingReader,
        rig: Rig,
        frame_processor: FrameProcessor | None = None,
        fixed_settings: Sequence[str] = (),
    ) -> None:
        """A `frame_processor` reruns detection on the frames. Recorded commands cannot change `fixed_settings`."""
        if frame_processor and not recording.frame_paths:
            raise SprayerError(f"another detector needs the frames of {recording.path}, and none were found")
        self.rig, self.frame_processor = rig, frame_processor
        self.recorded_totals: dict[str, float] = {}
        self._recording = recording
        self._cleared_fields: dict[str, Any] = dict.fromkeys(fixed_settings)
        self._gap_count = self._missing_frame_count = 0

    @property
    def warnings(self) -> list[str]:
        warnings = self._recording.warnings
        if self._gap_count:
            warnings.append(f"the recording has {self._gap_count} gaps, around which the pulses may differ")
        if self._missing_frame_count:
            warnings.append(f"{self._missing_frame_count} frames are missing, so their ground counts as unseen")
        return warnings

    @property
    def status_fields(self) -> dict[str, Any]:
        if self.frame_processor:
            return self.frame_processor.status_fields
        return asdict(next(self._recording.read_messages(DetectorRecord), DetectorRecord("cpu", {})))

    def open_video(self, path: Path) -> VideoRenderer:
        if not self._recording.frame_paths:
            raise SprayerError(f"--video-out needs the frames of {self._recording.path}, and none were found")
        sizes_px: dict[int, tuple[int, int]] = {}
        for cover in self._recording.read_messages(WeedCoverRecord):
            sizes_px[cover.camera_index] = cover.size_px
            if len(sizes_px) == len(self.rig.cameras):
                break
        cameras = [
            _RecordedVideoFormat(sizes_px.get(index, camera.size_px)) for index, camera in enumerate(self.rig.cameras)
        ]
        return VideoRenderer(path, self.rig, cameras)

    def run(self, observers: Sequence[Observer] = (), on_frame: FrameCallback | None = None) -> Controller:
        for message in self._recording.read_messages(GapRecord, TotalsRecord):
            if isinstance(message, GapRecord):
                self._gap_count += 1
            else:
                self.recorded_totals = message.totals
        now_s = self._recording.run_start.start_s
        virtual_run = VirtualRun(self.rig, observers, now_s)
        # The flow that was measured does not match the pulses of other settings.
        is_overridden = self.frame_processor or self._cleared_fields or self.rig != self._recording.job.rig
        event_types = [
            event_type for event_type in INPUT_EVENT_TYPES if not (is_overridden and event_type is LiquidReading)
        ]
        try:
            for event in read_ordered_events(self._recording, event_types):
                now_s = event.at_s
                if isinstance(event, OperatorCommand):
                    with suppress(SprayerError):  # the overridden settings may reject it
                        virtual_run.feed_event(replace(event, **self._cleared_fields))
                elif isinstance(event, Observation) and (self.frame_processor or on_frame):
                    self._replay_observation(event, virtual_run, observers, on_frame)
                else:
                    virtual_run.feed_event(event)
        finally:
            virtual_run.finish(now_s)
        return virtual_run.core

    def _replay_observation(
        self,
        observation: Observation,
        virtual_run: VirtualRun,
        observers: Sequence[Observer],
        on_frame: FrameCallback | None,
    ) -> None:
        image = self._read_frame(observation)
        if self.frame_processor:
            if image is None:
                self._missing_frame_count += 1
                return
            height_m = virtual_run.core.planner.get_height_m(observation.camera)
            travel_m = virtual_run.core.odometry.motion.predict_travel_m(observation.exposure_s)
            new_observation = self.frame_processor.process_frame(
                observation.camera, observation.exposure_s, image, observation.at_s, FrameContext(height_m, travel_m)
            )
            observation = replace(observation, detection=new_observation.detection)
        virtual_run.feed_event(observation)
        if image is not None:
            for observer in observers:
                observer.on_frame_processed(observation.camera, observation.exposure_s, image)
            if on_frame:
                on_frame(observation.camera, observation.exposure_s, image, virtual_run.core)

    def _read_frame(self, observation: Observation) -> Image | None:
        path = self._recording.get_frame_path(observation.camera, observation.exposure_s)
        image = cv2.imread(str(path)) if path else None
        return None if image is None else np.asarray(image, np.uint8)
