"""A network camera."""

import math
import time

import cv2

from sprayerd.cameras.capture import Capture
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError

TIMEOUT_MS = 3000
RESYNC_TIMEOUT_S = 1.0  # undecodable packets for longer than this cause a reconnection
# The camera's clock may be slower than the monotonic clock by this fraction.
MAX_CLOCK_DRIFT = 5e-4
# A higher apparent latency means that the stream clock has jumped.
MAX_LATENCY_S = 2.0


class StreamClock:
    """Maps stream timestamps to the monotonic clock by the minimum latency, which removes network jitter."""

    def __init__(self) -> None:
        self._offset_s = math.inf
        self._last_arrival_s = 0.0

    def to_monotonic_s(self, stream_s: float, arrival_s: float) -> float:
        self._offset_s += MAX_CLOCK_DRIFT * (arrival_s - self._last_arrival_s)
        self._last_arrival_s = arrival_s
        if not 0 <= arrival_s - stream_s - self._offset_s < MAX_LATENCY_S:
            self._offset_s = arrival_s - stream_s
        return stream_s + self._offset_s


class RtspCamera(Capture):
    is_recorded = False

    def __init__(self, config: CameraConfig) -> None:
        # Each additional decoding thread adds one frame of latency.
        options = [cv2.CAP_PROP_N_THREADS, 1]
        options += [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, TIMEOUT_MS]
        capture = cv2.VideoCapture(config.source, cv2.CAP_FFMPEG, options)
        super().__init__(config, capture, "check its address, password and cable")
        self._clock = StreamClock()
        self._exposure_s = 0.0

    def grab(self) -> float:
        if self._lost_frame_count:
            self._lost_frame_count -= 1
        elif self._grab_decodable(RESYNC_TIMEOUT_S):
            self._exposure_s = self._clock.to_monotonic_s(self._get_timestamp_s(), time.monotonic()) - self._delay_s
        else:
            raise SprayerError(f"{self._config.name} has stopped sending frames")
        return self._exposure_s - self._lost_frame_count / self.fps
