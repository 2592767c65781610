"""A second plug-in: a camera, a speed source, and a driver and a detector with injected failures."""

import ctypes
import os
import time
from dataclasses import dataclass
from itertools import count

import numpy as np
from sprayerd_example import ExcessGreenDetector, TextFileConfig, TextFileDriver

from sprayerd.config.camera import CameraConfig
from sprayerd.config.detector import DetectorConfig
from sprayerd.config.speed import MeasuredConfig
from sprayerd.core.detection_result import DetectionResult
from sprayerd.speed.source import Sampler
from sprayerd.valves.driver import DriverReport


class NoiseCameraConfig(CameraConfig):
    backend = "fake_backends:NoiseCamera"
    seed: int


class NoiseCamera:
    is_recorded, size_px, fps = False, (320, 240), 30.0

    def __init__(self, config):
        self._rng = np.random.default_rng(config.seed)

    def grab(self):
        time.sleep(1 / self.fps)
        return time.monotonic()

    def decode(self):
        return self._rng.integers(0, 256, (240, 320, 3), np.uint8)

    def close(self):
        pass


class ConstantSpeedConfig(MeasuredConfig):
    backend = "fake_backends:ConstantSpeedSource"
    speed_mps: float


class ConstantSpeedSource:
    is_recorded = False

    def __init__(self, config, priority):
        self._speed_mps, self._sampler = config.speed_mps, Sampler(config, priority, "stated")

    def generate_readings(self, start_s):
        for _ in count():
            time.sleep(0.05)
            yield self._sampler.create_sample(time.monotonic(), time.monotonic(), self._speed_mps)


class FloatDetectorConfig(DetectorConfig):
    backend = "fake_backends:FloatDetector"
    threshold: int = 1


class FloatDetector(ExcessGreenDetector):
    def detect(self, image, view):
        return DetectionResult(np.ones((4, 4)))


@dataclass(frozen=True, kw_only=True)
class FailingConfig(TextFileConfig):
    backend = "fake_backends:FailingDriver"
    failure: str


class FailingDriver(TextFileDriver):
    """Fails once it has opened a valve."""

    def __init__(self, config, valve_count):
        self._failure, self._has_failed = config.failure, False
        super().__init__(config, valve_count)

    def poll(self, now_s):
        report = super().poll(now_s)
        self._has_failed |= any(fired_edge.edge.on for fired_edge in report.fired_edges)
        if not self._has_failed:
            return report
        match self._failure:
            case "block":
                ctypes.PyDLL(None).sleep(60)  # holds the GIL
            case "raise":
                raise RuntimeError("bus error")
            case "exit":
                os._exit(3)
        return DriverReport()
