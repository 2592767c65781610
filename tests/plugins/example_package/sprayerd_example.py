import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import Field

from sprayerd.config.detector import DetectorConfig
from sprayerd.config.valves import ValvesConfig
from sprayerd.core.detection_result import DetectionResult
from sprayerd.valves.direct import DirectDriver


class ExcessGreenConfig(DetectorConfig):
    backend = "sprayerd_example:ExcessGreenDetector"
    threshold: int = Field(40, ge=1, le=510)


class ExcessGreenDetector:
    provider, fell_back, spares_crop, can_spray = "cpu", False, False, True

    def __init__(self, config, config_directory):
        self._threshold = config.threshold

    def detect(self, image, view):
        excess_green = image.astype(np.int16) @ np.array([-1, 2, -1], np.int16)
        return DetectionResult(np.where(excess_green >= self._threshold, 255, 0).astype(np.uint8))


@dataclass(frozen=True, kw_only=True)
class TextFileConfig(ValvesConfig):
    backend = "sprayerd_example:TextFileDriver"
    path: Path

    def resolve_paths(self, config_directory):
        return replace(self, path=config_directory / self.path)

    def get_lock_names(self):
        return [str(self.path)]


class TextFileDriver(DirectDriver):
    def __init__(self, config, valve_count):
        super().__init__(valve_count)
        self._file = config.path.open("a", buffering=1)
        self.close_all_valves()

    def write_outputs(self, edges):
        self._file.write("".join(f"{time.monotonic()},{edge.valve},{edge.on:d}\n" for edge in edges))

    def release_device(self):
        self._file.close()
