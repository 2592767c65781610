"""Base class of the CSI cameras, whose libraries run in a child process under the system's Python."""

import subprocess
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import numpy as np

from sprayerd.cameras import csi_process
from sprayerd.cameras.source import DEFAULT_FPS, DamagedFrameError, Image
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError

DEFAULT_WIDTH_PX = 640
SYSTEM_PYTHON = "/usr/bin/python3"
OPEN_TIMEOUT_S = 30.0  # picamera2 configures every sensor mode in turn to list them
REPLY_TIMEOUT_S = csi_process.FRAME_TIMEOUT_S + 1
EXIT_TIMEOUT_S = 1.0


def get_camera_index(config: CameraConfig) -> int:
    return int(config.source.partition(":")[2] or 0)


def compute_uncropped_size_px(sensor_size_px: tuple[int, int], width_px: int = DEFAULT_WIDTH_PX) -> tuple[int, int]:
    """The height is even, and rounded down so that no column of the sensor is lost."""
    return width_px, width_px * sensor_size_px[1] // sensor_size_px[0] // 2 * 2


class CsiCamera:
    is_recorded = False
    size_px: tuple[int, int]

    def __init__(self, config: CameraConfig, interpreter: str, server_name: str) -> None:
        self._config, self._server_name = config, server_name
        self.fps = config.fps or DEFAULT_FPS
        self._connection, child_connection = Pipe()
        with child_connection:
            try:
                self._process = subprocess.Popen(
                    [interpreter, csi_process.__file__, str(child_connection.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[child_connection.fileno()],
                    process_group=0,  # Ctrl-C is for the daemon
                )
            except OSError as error:
                raise SprayerError(f"{config.name} cannot start {interpreter}: {error.strerror}") from error

    def read_pixels(self, channel_count: int) -> Image:
        pixels, (width_px, height_px) = bytearray(self.send_request("get_pixels")), self.size_px
        if len(pixels) != (expected_bytes := channel_count * width_px * height_px):
            raise DamagedFrameError(f"the frame has {len(pixels)} bytes, expected {expected_bytes}")
        return np.frombuffer(pixels, np.uint8).reshape(height_px, width_px, channel_count)

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_S)

    def send_request(self, method: str, *arguments: object, timeout_s: float = REPLY_TIMEOUT_S) -> Any:
        """Call a method of the child's server. Any failure kills the child."""
        error_message, result = f"no reply in {timeout_s:g} s; check its ribbon cable", None
        try:
            self._connection.send((self._server_name, method, arguments))
            if self._connection.poll(timeout_s):
                error_message, result = self._connection.recv()
        except EOFError, OSError:
            error_message = "its process exited"
        if error_message:
            self.close()
            raise SprayerError(f"{self._config.name} failed: {error_message}")
        return result
