"""The protocol that every speed source implements."""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

from sprayerd.config.speed import MeasuredConfig
from sprayerd.core.events import TIMEOUT_INTERVAL_COUNT, Position, Sections, SpeedBasis, SpeedSample
from sprayerd.errors import SprayerError

Reading = SpeedSample | Position | Sections

MIN_TIMEOUT_S = 0.5
MAX_TIMEOUT_S = 5.0
RATE_SAMPLE_COUNT = 6
POLL_INTERVAL_S = 0.1  # maximum duration of a blocking read
MAX_RECORDING_BYTES = 1024**3


class YawRate(NamedTuple):
    rps: float  # positive to the right
    noise_rps: float


class SpeedSource(Protocol):
    @property
    def is_recorded(self) -> bool:
        """True if readings are yielded without blocking, with future timestamps, as `replay` requires."""

    def generate_readings(self, start_s: float) -> Iterator[Reading | None]:
        """Timestamps start at `start_s` for a recording, and are on the monotonic clock for a live source.

        A live source opens its device here, yields None at least every 0.5 s while it has no reading, and raises
        SprayerError when the device fails. The daemon then calls this method again.
        """


def compute_timeout_s(interval_s: float) -> float:
    return min(max(TIMEOUT_INTERVAL_COUNT * interval_s, MIN_TIMEOUT_S), MAX_TIMEOUT_S)


class Sampler:
    """Creates one source's samples, with the configured scale, lag, noise and timeout applied."""

    def __init__(
        self, config: MeasuredConfig, priority: int, basis: SpeedBasis, default_interval_s: float = 0.1
    ) -> None:
        self._config, self._priority, self.basis = config, priority, basis
        self._default_interval_s = default_interval_s
        self._times_s: deque[float] = deque(maxlen=RATE_SAMPLE_COUNT)

    def subtract_lag(self, timestamp_s: float, at_s: float) -> float:
        return min(timestamp_s - self._config.lag_ms / 1000, at_s)

    def create_sample(
        self,
        at_s: float,
        timestamp_s: float,
        speed_mps: float,
        *,
        signed: bool = True,
        noise_mps: float = 0.0,
        yaw_rate: YawRate | None = None,
        extra_timeout_s: float = 0.0,
    ) -> SpeedSample:
        """`timestamp_s` is the measurement time before the configured lag is subtracted.

        `extra_timeout_s` extends the timeout where the next sample may be delayed.
        """
        config = self._config
        self._times_s.append(timestamp_s)
        intervals_s = [later - earlier for earlier, later in pairwise(self._times_s)] or [self._default_interval_s]
        return SpeedSample(
            at_s,
            self.subtract_lag(timestamp_s, at_s),
            speed_mps * config.scale + 0.0,  # normalizes -0.0
            (config.timeout_s or compute_timeout_s(statistics.median_low(intervals_s)))
            + min(extra_timeout_s, MAX_TIMEOUT_S),
            math.hypot(config.noise_mps, noise_mps),
            yaw_rate.rps if yaw_rate else None,
            self._priority,
            self.basis,
            signed,
            yaw_rate.noise_rps if yaw_rate else 0.0,
        )


def check_recording(path: Path) -> None:
    if not path.is_file():
        raise SprayerError(f"speed.path: there is no file {path}")
    if path.stat().st_size > MAX_RECORDING_BYTES:
        raise SprayerError(f"{path} is over 1 GiB; split it")
