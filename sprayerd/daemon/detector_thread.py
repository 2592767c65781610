"""The thread that runs the detector."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sprayerd.cameras.source import Image
from sprayerd.core.events import Event, FaultChange, FramesDropped
from sprayerd.core.faults import Fault
from sprayerd.pipeline.frame_consumers import FrameConsumers
from sprayerd.pipeline.frame_processor import CameraFrame, FrameProcessor
from sprayerd.pipeline.observer import Observer

INITIAL_LATENCY_S = 0.03
SMOOTHING_FACTOR = 0.05


class _QueuedFrame(NamedTuple):
    frame: CameraFrame
    consumers: FrameConsumers


class DetectorWorker:
    def __init__(
        self, processor: FrameProcessor, post_event: Callable[[Event], None], observers: Sequence[Observer]
    ) -> None:
        self.busy_since_s = math.inf
        self.latency_s = INITIAL_LATENCY_S  # exposure-to-observation latency: rises instantly, decays slowly
        self.mean_processing_s = 0.0  # exponential moving average per frame
        self._processor, self._post_event, self._observers = processor, post_event, observers
        self._pending_frames: dict[int, _QueuedFrame] = {}  # the latest of each camera, in FIFO order
        self._condition = threading.Condition()
        self._is_stopping = False

    def submit_frame(self, camera_index: int, exposure_s: float, image: Image, consumers: FrameConsumers) -> None:
        with self._condition:
            if camera_index in self._pending_frames:
                self._post_event(FramesDropped(time.monotonic()))
            frame = CameraFrame(camera_index, exposure_s, image, consumers.context)
            self._pending_frames[camera_index] = _QueuedFrame(frame, consumers)
            self._condition.notify()

    def stop(self) -> None:
        with self._condition:
            self._is_stopping = True
            self._condition.notify()

    def run(self) -> None:
        has_failed = False
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending_frames or self._is_stopping)
                if self._is_stopping:
                    return
                camera_indices = list(self._pending_frames)[: self._processor.max_batch_size]
                batch = [self._pending_frames.pop(index) for index in camera_indices]
            self.busy_since_s = start_s = time.monotonic()
            try:
                observations = self._processor.process_frames([queued.frame for queued in batch], start_s)
            except Exception as error:  # any model failure must raise the fault that closes the valves
                has_failed = True
                self._post_event(FaultChange(time.monotonic(), Fault.MODEL_FAILED, True, detail=str(error)[:200]))
                continue
            finally:
                self.busy_since_s = math.inf
            if has_failed:
                has_failed = False
                self._post_event(FaultChange(time.monotonic(), Fault.MODEL_FAILED, False))
            for queued, observation in zip(batch, observations, strict=True):
                self._post_event(observation)
                queued.consumers.add_observation(observation)
            processing_s = (time.monotonic() - start_s) / len(batch)
            self.mean_processing_s += (SMOOTHING_FACTOR if self.mean_processing_s else 1) * (
                processing_s - self.mean_processing_s
            )
            latency_s = time.monotonic() - min(queued.frame.exposure_s for queued in batch)
            self.latency_s = max(latency_s, self.latency_s + SMOOTHING_FACTOR * (latency_s - self.latency_s))
            for frame, _ in batch:
                for observer in self._observers:
                    observer.on_frame_processed(frame.camera, frame.exposure_s, frame.image)
