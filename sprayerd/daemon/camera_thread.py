"""The thread that reads one camera."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from sprayerd.cameras.source import CameraSource
from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, FrameDamaged
from sprayerd.daemon.detector_thread import DetectorWorker
from sprayerd.errors import SprayerError
from sprayerd.pipeline.frame_consumers import FrameConsumers
from sprayerd.speed.vision import VisionSpeed

RECONNECT_INTERVAL_S = 0.5
MIN_TIMEOUT_FRAME_COUNT = 3  # extends `timeout_s` for cameras with a low frame rate


class CameraReader:
    def __init__(self, index: int, config: Config, source_factory: Callable[[], CameraSource]) -> None:
        """A file source must open now. A live camera may be connected later."""
        self.index = index
        self.has_ended = False
        self.error_message = ""
        self.fatal_error: SprayerError | None = None
        self.source: CameraSource | None = None
        self._config, self._camera_config, self._source_factory = config, config.camera[index], source_factory
        self._last_received_s: float | None = None
        self._vision_sources: Sequence[VisionSpeed] = ()
        self._timeout_s = self._camera_config.timeout_s
        try:
            self.source = source_factory()
        except SprayerError as error:
            if self._camera_config.kind == "files":
                raise
            self.error_message = str(error)

    def attach_consumers(self, vision_sources: Sequence[VisionSpeed], post_event: Callable[[Event], None]) -> None:
        """Set the speed sources that consume its frames, and the callback that receives their events."""
        self._vision_sources, self._post_event = vision_sources, post_event

    def is_lost(self, now_s: float, start_s: float) -> bool:
        return (
            bool(self.error_message) or self.has_ended or now_s - (self._last_received_s or start_s) > self._timeout_s
        )

    def run(
        self,
        start_s: float,
        get_controller: Callable[[], Controller],
        worker: DetectorWorker,
        stop_event: threading.Event,
    ) -> None:
        while not (self.has_ended or stop_event.is_set()):
            try:
                self.source = self.source or self._source_factory()
                with closing(self.source):
                    self._read_frames(self.source, start_s, get_controller, worker, stop_event)
            except SprayerError as error:
                if self._camera_config.kind == "files":
                    self.fatal_error = error
                    return
                self.error_message, self.source = str(error), None
                stop_event.wait(RECONNECT_INTERVAL_S)

    def _read_frames(
        self,
        source: CameraSource,
        start_s: float,
        get_controller: Callable[[], Controller],
        worker: DetectorWorker,
        stop_event: threading.Event,
    ) -> None:
        controller = get_controller()
        consumers = FrameConsumers(self.index, self._config, source, controller, self._vision_sources)
        self._timeout_s = max(self._camera_config.timeout_s, MIN_TIMEOUT_FRAME_COUNT / source.fps)
        exposure_s = start_s
        while not stop_event.is_set():
            timestamp_s = source.grab()
            if timestamp_s is None:
                stop_event.wait(exposure_s + 1 / source.fps - time.monotonic())
                self.has_ended = True
                return
            exposure_s = timestamp_s + (start_s if source.is_recorded else 0)
            if source.is_recorded:
                stop_event.wait(exposure_s - time.monotonic())
            if controller is not get_controller():  # each job has its own
                controller = get_controller()
                consumers = FrameConsumers(self.index, self._config, source, controller, self._vision_sources)
            if not consumers.is_retrying:  # a camera that sends only damaged frames times out
                self._last_received_s, self.error_message = time.monotonic(), ""
            if not consumers.should_decode_frame(exposure_s, worker.latency_s, time.monotonic() - exposure_s):
                continue
            if (image := consumers.decode_frame()) is None:
                self._post_event(FrameDamaged(time.monotonic(), self.index))
                continue
            self._last_received_s = time.monotonic()
            if consumers.is_for_detector:
                worker.submit_frame(self.index, exposure_s, image, consumers)
            for event in consumers.measure_motion(exposure_s, image, time.monotonic()):
                self._post_event(event)
