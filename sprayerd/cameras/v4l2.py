"""A USB or other Video4Linux camera."""

import time
from pathlib import Path

import cv2

from sprayerd.cameras.capture import MJPEG_FOURCC, Capture
from sprayerd.cameras.exposure import CappedExposure
from sprayerd.cameras.source import Image
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError

MANUAL_EXPOSURE = 1  # V4L2_EXPOSURE_MANUAL
EXPOSURE_UNIT_S = 1e-4  # of V4L2_CID_EXPOSURE_ABSOLUTE
# A timestamp older than this is not on the monotonic clock.
MAX_TIMESTAMP_AGE_S = 5.0
SYSFS = Path("/sys/class/video4linux")
JPEG_FOURCC = cv2.VideoWriter.fourcc(*"JPEG")
YUYV_FOURCC = cv2.VideoWriter.fourcc(*"YUYV")


class V4l2Camera(Capture):
    is_recorded = False

    def __init__(self, config: CameraConfig) -> None:
        device = Path(config.source).resolve()
        remedy = "check that it is plugged in, not in use, and that this user is in the video group"
        super().__init__(config, cv2.VideoCapture(str(device), cv2.CAP_V4L2), remedy)
        self._is_timestamp_at_exposure_start = (SYSFS / device.name / "device/driver").resolve().name == "uvcvideo"
        # Uncompressed, USB 2 carries only a few large frames a second. A camera without MJPEG ignores this.
        self._capture.set(cv2.CAP_PROP_FOURCC, MJPEG_FOURCC)
        if config.size_px:
            self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, config.size_px[0])
            self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, config.size_px[1])
        if config.fps:
            self._capture.set(cv2.CAP_PROP_FPS, config.fps)
        # OpenCV's own conversion completes a short frame with the rows of an earlier one.
        fourcc = self._capture.get(cv2.CAP_PROP_FOURCC)
        self._is_yuyv = fourcc == YUYV_FOURCC
        if fourcc in (MJPEG_FOURCC, JPEG_FOURCC, YUYV_FOURCC):
            self._capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
        self._frame_interval_s = 1 / self.fps
        self._exposure = CappedExposure(config.longest_exposure_ms / 1000) if config.longest_exposure_ms else None
        if self._exposure:
            self._capture.set(cv2.CAP_PROP_AUTO_EXPOSURE, MANUAL_EXPOSURE)
            self._set_required_control(
                "longest_exposure_ms", cv2.CAP_PROP_EXPOSURE, round(self._exposure.time_s / EXPOSURE_UNIT_S)
            )
        if config.gain is not None:
            self._set_required_control("gain", cv2.CAP_PROP_GAIN, config.gain)
        if config.white_balance_k:
            self._capture.set(cv2.CAP_PROP_AUTO_WB, 0)
            self._set_required_control("white_balance_k", cv2.CAP_PROP_WB_TEMPERATURE, config.white_balance_k)

    def grab(self) -> float:
        if not self._capture.grab():
            raise SprayerError(f"{self._config.name} has stopped sending frames")
        timestamp_s, now_s = self._get_timestamp_s(), time.monotonic()
        half_exposure_s = self._exposure.time_s / 2 if self._exposure else 0.0
        is_monotonic = 0 <= now_s - timestamp_s < MAX_TIMESTAMP_AGE_S
        if is_monotonic and self._is_timestamp_at_exposure_start:
            return timestamp_s + half_exposure_s - self._delay_s
        # The timestamp is the end of readout; the middle row was read half a frame earlier.
        return (timestamp_s if is_monotonic else now_s) - self._frame_interval_s / 2 - half_exposure_s - self._delay_s

    def decode(self, reduction: int = 1) -> Image:
        image = super().decode(reduction)
        if self._exposure and self._exposure.adjust_to_image(image):
            self._capture.set(cv2.CAP_PROP_EXPOSURE, round(self._exposure.time_s / EXPOSURE_UNIT_S))
        return image

    def _set_required_control(self, key: str, control: int, value: float) -> None:
        if not self._capture.set(control, value):
            self.close()
            raise SprayerError(f"{self._config.name} has no control for {key}; remove that key")
