"""Runs the whole pipeline over recorded camera and speed sources, on a virtual clock."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from sprayerd.cameras.factory import open_camera
from sprayerd.cameras.source import CameraSource, Image
from sprayerd.config.rig import build_rig
from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, FaultChange, FrameDamaged, OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.errors import SprayerError
from sprayerd.pipeline.frame_consumers import FrameConsumers
from sprayerd.pipeline.frame_processor import FrameProcessor
from sprayerd.pipeline.observer import Observer
from sprayerd.replay.virtual_run import VirtualRun
from sprayerd.speed.factory import open_speed_source
from sprayerd.speed.source import Reading, SpeedSource
from sprayerd.speed.vision import get_vision_sources

FrameCallback = Callable[[int, float, Image, Controller], None]
# At equal times, speed readings precede frames, and frames precede other events.
_SPEED_PRIORITY, _FRAME_PRIORITY, _EVENT_PRIORITY = range(3)


def open_recorded_sources(config: Config, stack: ExitStack) -> tuple[list[CameraSource], list[SpeedSource]]:
    if live_cameras := [camera.name for camera in config.camera if camera.kind != "files"]:
        raise SprayerError(f"camera.source: replay needs a video file or a directory of images, not {live_cameras[0]}")
    speed_sources = [open_speed_source(speed, priority) for priority, speed in enumerate(config.speed)]
    if not any(speed.is_recorded for speed in speed_sources):
        raise SprayerError(
            'speed.source: replay needs "log", "fixed", "vision", or the path of an NMEA or CAN recording'
        )
    cameras = [stack.enter_context(closing(open_camera(camera))) for camera in config.camera]
    return cameras, [speed for speed in speed_sources if speed.is_recorded]


class VideoReplay:
    """Starts armed, opens no valve device, and ends with the longest video."""

    def __init__(
        self,
        config: Config,
        cameras: Sequence[CameraSource],
        speed_sources: Sequence[SpeedSource],
        latency_s: float = 0.03,
        frame_processor: FrameProcessor | None = None,
    ) -> None:
        self.rig = replace(build_rig(config), has_master_switch=False)
        self.frame_processor = frame_processor or FrameProcessor.open(config, self.rig)
        self._cameras, self._speed_sources, self._latency_s = cameras, speed_sources, latency_s
        self._config = config
        self._action_queue: list[tuple[float, int, int, Callable[[], None]]] = []
        self._sequence = itertools.count()
        self._active_camera_count = len(cameras)

    def run(self, observers: Sequence[Observer] = (), on_frame: FrameCallback | None = None) -> Controller:
        self._virtual_run = VirtualRun(self.rig, observers)
        self._observers, self._on_frame = observers, on_frame
        self._consumers = [
            FrameConsumers(
                camera_index,
                self._config,
                source,
                self._virtual_run.core,
                get_vision_sources(self._speed_sources, camera_index),
            )
            for camera_index, source in enumerate(self._cameras)
        ]
        for speed in self._speed_sources:
            self._schedule_next_reading(speed.generate_readings(0.0))
        if self.rig.tank_l:
            self._schedule_event(OperatorCommand(0.0, "refill"))
        self._schedule_event(OperatorCommand(0.0, "start"))
        for camera_index in range(len(self._cameras)):
            self._schedule_next_frame(camera_index, 0.0)
        now_s = 0.0
        try:
            while self._active_camera_count:
                now_s, _, _, action = heapq.heappop(self._action_queue)
                action()
        finally:
            self._virtual_run.finish(now_s)
        return self._virtual_run.core

    def _schedule_action(self, at_s: float, priority: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._action_queue, (at_s, priority, next(self._sequence), action))

    def _schedule_event(self, event: Event) -> None:
        self._schedule_action(event.at_s, _EVENT_PRIORITY, partial(self._virtual_run.feed_event, event))

    def _schedule_next_reading(self, readings: Iterator[Reading | None], reading: Reading | None = None) -> None:
        if reading:
            self._virtual_run.feed_event(reading)
        if next_reading := next(filter(None, readings), None):
            self._schedule_action(
                next_reading.at_s, _SPEED_PRIORITY, partial(self._schedule_next_reading, readings, next_reading)
            )

    def _schedule_next_frame(self, camera_index: int, end_s: float) -> None:
        exposure_s = self._cameras[camera_index].grab()
        if exposure_s is None:
            self._schedule_action(end_s, _FRAME_PRIORITY, partial(self._on_camera_ended, camera_index, end_s))
        else:
            self._schedule_action(exposure_s, _FRAME_PRIORITY, partial(self._handle_frame, camera_index, exposure_s))

    def _on_camera_ended(self, camera_index: int, now_s: float) -> None:
        self._active_camera_count -= 1
        if self._active_camera_count:
            self._virtual_run.feed_event(
                FaultChange(now_s, Fault.CAMERA_LOST, True, camera_index, "its recording has ended")
            )

    def _handle_frame(self, camera_index: int, exposure_s: float) -> None:
        self._virtual_run.advance_clock(exposure_s)
        source, consumers = self._cameras[camera_index], self._consumers[camera_index]
        if consumers.should_decode_frame(exposure_s, self._latency_s) or self._on_frame:
            if (image := consumers.decode_frame(needs_full_size=bool(self._on_frame))) is None:
                self._virtual_run.feed_event(FrameDamaged(exposure_s, camera_index))
            else:
                self._process_frame(camera_index, exposure_s, image)
        self._schedule_next_frame(camera_index, exposure_s + 1 / source.fps)

    def _process_frame(self, camera_index: int, exposure_s: float, image: Image) -> None:
        consumers, at_s = self._consumers[camera_index], exposure_s + self._latency_s
        for event in consumers.measure_motion(exposure_s, image, at_s):
            self._schedule_event(event)
        if consumers.is_for_detector:
            observation = self.frame_processor.process_frame(camera_index, exposure_s, image, at_s, consumers.context)
            self._schedule_event(observation)
            consumers.add_observation(observation)
            for observer in self._observers:
                observer.on_frame_processed(camera_index, exposure_s, image)
        if self._on_frame:
            self._on_frame(camera_index, exposure_s, image, self._virtual_run.core)
