"""Benchmark the latency from a decoded frame to a spray plan."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from sprayerd.config.detector import DetectorConfig, StemsConfig
from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.core.events import OperatorCommand, SpeedSample
from sprayerd.core.scheduling.scheduler import Scheduler
from sprayerd.datasets.images import read_image
from sprayerd.errors import SprayerError
from sprayerd.pipeline.frame_processor import FrameContext, FrameProcessor
from sprayerd.simulation.demo import build_demo_config
from sprayerd.simulation.field import Image
from sprayerd.simulation.synthetic_field import WIDTH_M, generate_synthetic_field

DISTINCT_FRAME_COUNT = 8
WARM_UP_FRAME_COUNT = 5
SPEED_MPS = 2.0


def generate_synthetic_frames(size_px: tuple[int, int]) -> list[Image]:
    length_m = WIDTH_M * size_px[1] / size_px[0]
    fields = (generate_synthetic_field(max(length_m, 0.5), seed) for seed in range(DISTINCT_FRAME_COUNT))
    return [_resize_image(field.image[-max(1, round(length_m / field.m_per_px)) :], size_px) for field in fields]


def load_image_frames(directory: Path, size_px: tuple[int, int]) -> list[Image]:
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        raise SprayerError(f"{directory} contains no JPEG or PNG images")
    return [_resize_image(read_image(path), size_px) for path in paths[:: 1 + len(paths) // (4 * DISTINCT_FRAME_COUNT)]]


def _resize_image(image: Image, size_px: tuple[int, int]) -> Image:
    return np.asarray(cv2.resize(image, size_px), np.uint8)


class FrameTimer:
    """One camera with a 1.28 m wide footprint, and 32 nozzles; consecutive frames overlap as in a pass."""

    def __init__(self, detector: DetectorConfig, frames: Sequence[Image]) -> None:
        detector = detector.model_copy(
            update={"stems": StemsConfig(between="everything")}
        )  # otherwise it has no target
        config = build_demo_config(detector.model).model_copy(update={"detector": detector})
        rig = build_rig(config)
        self.frame_processor = FrameProcessor.open(config, rig)
        self._core, self._scheduler, self._frames = Controller(rig), Scheduler(rig.nozzles), frames
        self._core.step(OperatorCommand(0, "arm"))
        height_px, width_px = frames[0].shape[:2]
        self._interval_s = WIDTH_M * height_px / width_px * (1 - config.camera[0].overlap_pct / 100) / SPEED_MPS

    def measure_times_s(self) -> Iterator[tuple[float, float]]:
        """Yield (detector time, planner and scheduler time) for each frame."""
        for index in count():
            now_s = index * self._interval_s
            self._core.step(SpeedSample(now_s, now_s, SPEED_MPS, math.inf))
            start_s = time.perf_counter()
            frame = self._frames[index % len(self._frames)]
            context = FrameContext(self._core.rig.cameras[0].height_m, SPEED_MPS * now_s)
            observation = self.frame_processor.process_frame(0, now_s, frame, now_s, context)
            detected_s = time.perf_counter()
            self._scheduler.renew_lease(now_s, math.inf, self._core.step(observation))
            planned_s = time.perf_counter()
            self._scheduler.pop_due_edges(now_s + self._interval_s)
            if index >= WARM_UP_FRAME_COUNT:
                yield detected_s - start_s, planned_s - detected_s
