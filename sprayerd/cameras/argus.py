"""A Jetson's CSI camera, through Argus and GStreamer in a child process. Its V4L2 node gives only raw Bayer frames."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from sprayerd.cameras.csi_camera import (
    OPEN_TIMEOUT_S,
    SYSTEM_PYTHON,
    CsiCamera,
    compute_uncropped_size_px,
    get_camera_index,
)
from sprayerd.cameras.source import DEFAULT_FPS, Image
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError

NODE_NAME_PREFIX = "vi-output"
MIN_EXPOSURE_NS = 34_000  # nvarguscamerasrc's default lower limit
# An estimate: a buffer is stamped on arrival, after the second half of the readout and one frame time in the ISP.
PIPELINE_DELAY_FRAMES = 1.5
ASPECT_TOLERANCE = 0.01
_MODE = re.compile(r"Size: Discrete (\d+)x(\d+)\s+Interval: Discrete \S+ \(([\d.]+) fps\)")


class SensorMode(NamedTuple):
    number: int
    size_px: tuple[int, int]
    fps: float


def list_csi_nodes(root: Path = Path("/")) -> list[str]:
    """Return the names of the V4L2 nodes of CSI sensors, in the order of their indices."""
    names = (
        path.parent.name
        for path in root.glob("sys/class/video4linux/video*/name")
        if path.read_text(errors="replace").startswith(NODE_NAME_PREFIX)
    )
    return sorted(names, key=lambda name: int(name.removeprefix("video")))


def read_mode_listing(index: int) -> str:
    if index >= len(nodes := list_csi_nodes()):
        raise SprayerError(
            f"there is no CSI camera {index}; check its ribbon cable, and enable it with "
            "`sudo /opt/nvidia/jetson-io/jetson-io.py`"
        )
    command = ["v4l2-ctl", "--device", f"/dev/{nodes[index]}", "--list-formats-ext"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=OPEN_TIMEOUT_S, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise SprayerError(
            f"cannot list the sensor's modes: {error}; it needs v4l-utils and the video group"
        ) from error


def select_sensor_mode(listing: str, fps: float) -> SensorMode:
    """Only the largest mode, and its 2×2 binning, see the whole sensor. Prefer the largest if it reaches `fps`."""
    modes = [
        SensorMode(index, (int(width), int(height)), float(max_fps))
        for index, (width, height, max_fps) in enumerate(_MODE.findall(listing))
    ]
    if not modes:
        raise SprayerError("the sensor lists no mode; check its ribbon cable")
    width_px, height_px = max((mode.size_px for mode in modes), key=lambda size_px: size_px[0] * size_px[1])
    full_modes = [mode for mode in modes if mode.size_px in ((width_px, height_px), (width_px // 2, height_px // 2))]
    return max(full_modes, key=lambda mode: (min(round(mode.fps), fps), mode.size_px))


def build_source_pipeline(config: CameraConfig, mode: SensorMode, fps: int) -> str:
    # Temporal noise reduction would blend frames of moving ground.
    properties = f"sensor-id={get_camera_index(config)} sensor-mode={mode.number} tnr-mode=0"
    if config.longest_exposure_ms:
        properties += f' exposuretimerange="{MIN_EXPOSURE_NS} {round(config.longest_exposure_ms * 1e6)}"'
    if config.gain is not None:
        properties += f' gainrange="{config.gain:g} {config.gain:g}" ispdigitalgainrange="1 1"'
    caps = f"video/x-raw(memory:NVMM),width={mode.size_px[0]},height={mode.size_px[1]},framerate={fps}/1"
    return f"nvarguscamerasrc {properties} ! {caps} ! nvvidconv"


class ArgusCamera(CsiCamera):
    def __init__(self, config: CameraConfig) -> None:
        if config.white_balance_k:
            raise SprayerError(f"{config.name} has no control for white_balance_k; remove that key")
        requested_fps = config.fps or DEFAULT_FPS
        mode = select_sensor_mode(read_mode_listing(get_camera_index(config)), requested_fps)
        width_px, height_px = self.size_px = config.size_px or compute_uncropped_size_px(mode.size_px)
        if abs(width_px * mode.size_px[1] / (height_px * mode.size_px[0]) - 1) > ASPECT_TOLERANCE:
            size_px = compute_uncropped_size_px(mode.size_px, width_px)
            raise SprayerError(f"{config.name} would be stretched to {width_px}×{height_px}; use {list(size_px)}")
        super().__init__(config, SYSTEM_PYTHON, "gstreamer")
        self.fps = fps = max(1, round(min(requested_fps, mode.fps)))
        pipeline = (
            f"{build_source_pipeline(config, mode, fps)} ! video/x-raw,format=BGRx,width={width_px},height={height_px}"
        )
        self.send_request("open_pipeline", pipeline, timeout_s=OPEN_TIMEOUT_S)

    def grab(self) -> float:
        delay_s = PIPELINE_DELAY_FRAMES / self.fps + (self._config.delay_ms or 0) / 1000
        return float(self.send_request("grab_frame") / 1e9 - delay_s)

    def decode(self) -> Image:
        return np.asarray(cv2.cvtColor(self.read_pixels(4), cv2.COLOR_BGRA2BGR), np.uint8)
