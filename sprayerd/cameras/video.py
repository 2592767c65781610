"""A video file, timed by its own timestamps."""

import math
from collections import deque
from pathlib import Path

import cv2

from sprayerd.cameras.capture import MJPEG_FOURCC, Capture
from sprayerd.cameras.video_clock import VideoClock, read_raw_stream_fps
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError

RAW_PACKETS = -1  # as CAP_PROP_FORMAT


class VideoFile(Capture):
    is_recorded = True

    def __init__(self, config: CameraConfig) -> None:
        if not Path(config.source).is_file():
            raise SprayerError(f"camera.source: there is no file or directory {config.source}")
        super().__init__(config, cv2.VideoCapture(config.source, cv2.CAP_FFMPEG), "FFmpeg cannot decode the file")
        path = Path(config.source)
        # A file with a duration has timestamps. `config.fps` overrides them.
        has_duration = self._capture.get(cv2.CAP_PROP_FRAME_COUNT) > 0
        constant_fps = config.fps or (None if has_duration else read_raw_stream_fps(path))
        self._fps = constant_fps or super().fps
        self._clock = None if constant_fps else VideoClock(path, self._fps)
        self._pending_times_s: deque[float] = deque()
        self._frame_count = 0
        is_mjpeg = self._capture.get(cv2.CAP_PROP_FOURCC) == MJPEG_FOURCC
        # Raw packets would bypass the rotation that the container specifies.
        if is_mjpeg and not self._capture.get(cv2.CAP_PROP_ORIENTATION_META):
            self._capture.set(cv2.CAP_PROP_FORMAT, RAW_PACKETS)
        with path.open("rb") as file:
            self._is_mjpeg_avi = is_mjpeg and file.read(12).endswith(b"AVI ")

    @property
    def fps(self) -> float:
        return self._fps

    def grab(self) -> float | None:
        if self._lost_frame_count:
            self._lost_frame_count -= 1
        elif not self._grab_decodable(math.inf):
            if not self._frame_count:
                raise SprayerError(f"{self._config.source} contains no decodable frame")
            return None
        elif self._is_mjpeg_avi:
            # FFmpeg omits an empty frame, which would shift later timestamps earlier.
            self._lost_frame_count = max(0, round(self._get_timestamp_s() * super().fps) - self._frame_count)
        self._frame_count += 1
        if not self._clock:
            return (self._frame_count - 1) / self._fps - self._delay_s
        if not self._pending_times_s:
            self._pending_times_s += self._clock.convert_timestamp(self._get_timestamp_s(), self._lost_frame_count)
        return self._pending_times_s.popleft() - self._delay_s
