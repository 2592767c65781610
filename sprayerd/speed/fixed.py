"""A constant speed, for bench tests and videos. It cannot detect a stop."""

from collections.abc import Iterator
from itertools import count

from sprayerd.config.speed import FixedConfig
from sprayerd.core.events import SpeedSample
from sprayerd.speed.source import compute_timeout_s

INTERVAL_S = 0.1


class FixedSpeed:
    is_recorded = True

    def __init__(self, config: FixedConfig, priority: int) -> None:
        self._speed_mps, self._priority = config.kmh / 3.6, priority

    def generate_readings(self, start_s: float) -> Iterator[SpeedSample]:
        for sample_index in count():
            at_s = start_s + sample_index * INTERVAL_S
            yield SpeedSample(at_s, at_s, self._speed_mps, compute_timeout_s(INTERVAL_S), source=self._priority)
