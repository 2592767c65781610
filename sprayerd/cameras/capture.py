"""Base class of the sources that read through OpenCV."""

import time

import cv2
import numpy as np

from sprayerd.cameras.decoding import decode_jpeg, decode_yuyv
from sprayerd.cameras.source import DEFAULT_FPS, DamagedFrameError, Image
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError

MJPEG_FOURCC = cv2.VideoWriter.fourcc(*"MJPG")
MAX_CONSECUTIVE_FAILURES = 1000


class Capture:
    def __init__(self, config: CameraConfig, capture: cv2.VideoCapture, remedy: str) -> None:
        self._config, self._capture = config, capture
        self._delay_s = (config.delay_ms or 0) / 1000
        self._is_yuyv = False
        self._lost_frame_count = 0  # frames still to be reported as damaged before OpenCV's grabbed frame
        if not capture.isOpened():
            raise SprayerError(f"cannot open {config.name}; {remedy}")

    @property
    def size_px(self) -> tuple[int, int]:
        return int(self._capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(self._capture.get(cv2.CAP_PROP_FRAME_HEIGHT))

    @property
    def fps(self) -> float:
        reported_fps = self._capture.get(cv2.CAP_PROP_FPS)
        return reported_fps if reported_fps > 0 else self._config.fps or DEFAULT_FPS

    def decode(self, reduction: int = 1) -> Image:
        """A JPEG frame is decoded smaller by a factor of up to `reduction`, a power of two."""
        if self._lost_frame_count:
            raise DamagedFrameError("FFmpeg cannot decode the frame")
        try:
            is_retrieved, frame = self._capture.retrieve()
        except cv2.error as error:
            raise DamagedFrameError("OpenCV cannot decode the frame") from error
        if not is_retrieved or frame is None:
            raise DamagedFrameError("the frame is empty")
        if frame.shape[2:] == (3,):
            return np.asarray(frame, np.uint8)
        data = frame.tobytes()  # only a raw frame can be checked for truncation
        return decode_yuyv(data, self.size_px) if self._is_yuyv else decode_jpeg(data, self.size_px, reduction)

    def close(self) -> None:
        self._capture.release()

    def _grab_decodable(self, timeout_s: float) -> bool:
        """Grab the next frame that FFmpeg can decode, and set `_lost_frame_count`. Return False at the stream's end.

        OpenCV reports an undecodable packet and the end alike, so only a later success distinguishes them.
        """
        deadline_s = time.monotonic() + timeout_s
        for failure_count in range(MAX_CONSECUTIVE_FAILURES):
            if self._capture.grab():
                self._lost_frame_count = failure_count
                return True
            if time.monotonic() > deadline_s:
                break
        return False

    def _get_timestamp_s(self) -> float:
        """Return the back end's timestamp for the grabbed frame."""
        return self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
