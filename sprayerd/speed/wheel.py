"""Pulses from a wheel encoder or a radar, counted by the valve board."""

import queue
import time
from collections.abc import Iterator

from sprayerd.config.speed import WheelConfig
from sprayerd.core.events import SpeedSample
from sprayerd.speed.pulse_meter import PulseMeter
from sprayerd.speed.source import POLL_INTERVAL_S


class BoardWheel:
    is_recorded = False

    def __init__(self, config: WheelConfig, priority: int) -> None:
        self._meter = PulseMeter(config, priority)
        self._samples: queue.SimpleQueue[SpeedSample] = queue.SimpleQueue()

    def receive_count(self, count: tuple[float, int]) -> None:
        """`count` is a timestamp and a pulse count from a board report."""
        if sample := self._meter.add_count(count[1], count[0], time.monotonic()):
            self._samples.put(sample)

    def generate_readings(self, start_s: float) -> Iterator[SpeedSample | None]:
        while True:
            try:
                yield self._samples.get(timeout=POLL_INTERVAL_S)
            except queue.Empty:
                yield None
