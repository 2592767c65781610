"""A Raspberry Pi camera, through picamera2 in a child process."""

import math
import sys
import time
from importlib.util import find_spec
from typing import Any, NamedTuple

from sprayerd.cameras.csi_camera import (
    OPEN_TIMEOUT_S,
    SYSTEM_PYTHON,
    CsiCamera,
    compute_uncropped_size_px,
    get_camera_index,
)
from sprayerd.cameras.exposure import CappedExposure
from sprayerd.cameras.source import Image
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError

CROPPED_SIZE_PX = (640, 480)
# Of Raspberry Pi's own modules, across the whole sensor. Other makers sell the same sensors behind other lenses.
MODULE_HFOV_DEG = {"ov5647": 53.5, "imx219": 62.2, "imx708": 66.0, "imx708_wide": 102.0}
SCALE_TOLERANCE = 0.05


def scale_hfov_deg(hfov_deg: float, width_fraction: float) -> float:
    return 2 * math.degrees(math.atan(width_fraction * math.tan(math.radians(hfov_deg) / 2)))


def is_same_hfov(first_deg: float, second_deg: float) -> bool:
    return abs(math.tan(math.radians(first_deg) / 2) / math.tan(math.radians(second_deg) / 2) - 1) < SCALE_TOLERANCE


class Sensor(NamedTuple):
    model: str
    width_px: int
    mode_size_px: tuple[int, int]  # the area of the sensor that the selected mode reads

    def get_width_fraction(self, size_px: tuple[int, int]) -> float:
        """libcamera crops the mode's area to the image's aspect ratio."""
        return min(self.mode_size_px[0], self.mode_size_px[1] * size_px[0] / size_px[1]) / self.width_px

    def get_hfov_deg(self, size_px: tuple[int, int]) -> float | None:
        """Return an image's field of view behind the module's own lens, or None if the lens is interchangeable."""
        module_hfov_deg = MODULE_HFOV_DEG.get(self.model.removesuffix("_noir"))
        return module_hfov_deg and scale_hfov_deg(module_hfov_deg, self.get_width_fraction(size_px))


def select_size_px(config: CameraConfig, sensor: Sensor) -> tuple[int, int]:
    """Return the image size for which the lens calibration or `hfov_deg` holds."""
    if config.lens:
        return config.size_px or compute_uncropped_size_px(config.lens.size_px)
    assert config.hfov_deg
    full_size_px = compute_uncropped_size_px(sensor.mode_size_px)
    size_px = config.size_px or CROPPED_SIZE_PX
    hfov_deg, full_hfov_deg = sensor.get_hfov_deg(size_px), sensor.get_hfov_deg(full_size_px)
    if not (hfov_deg and full_hfov_deg):
        return config.size_px or full_size_px
    if is_same_hfov(config.hfov_deg, hfov_deg):
        return size_px
    is_full_hfov = is_same_hfov(config.hfov_deg, full_hfov_deg)
    if config.size_px and is_full_hfov:
        raise SprayerError(
            f"{config.name} ({sensor.model}) sees {hfov_deg:.1f}° when cropped to size_px = {list(size_px)}; "
            f"remove size_px, or set hfov_deg = {hfov_deg:.1f}"
        )
    if "_wide" in sensor.model and config.hfov_deg < hfov_deg and not is_full_hfov:  # the name identifies the lens
        expected_deg = hfov_deg if config.size_px else full_hfov_deg
        raise SprayerError(f"{config.name} has a wide lens ({sensor.model}); set hfov_deg = {expected_deg:.1f}")
    return config.size_px or full_size_px


class PiCamera(CsiCamera):
    def __init__(self, config: CameraConfig) -> None:
        super().__init__(config, sys.executable if find_spec("picamera2") else SYSTEM_PYTHON, "picamera2")
        self._exposure = CappedExposure(config.longest_exposure_ms / 1000) if config.longest_exposure_ms else None
        controls: dict[str, Any] = {"FrameRate": self.fps, **self._build_exposure_controls()}
        if config.gain is not None:
            controls["AnalogueGain"] = config.gain
        if config.white_balance_k:
            controls |= {"AwbEnable": False, "ColourTemperature": config.white_balance_k}
        self.sensor = Sensor(*self.send_request("open_camera", get_camera_index(config), timeout_s=OPEN_TIMEOUT_S))
        try:
            size_px = select_size_px(config, self.sensor)
        except SprayerError:
            self.close()
            raise
        self.size_px = self.send_request("start_camera", size_px, controls, timeout_s=OPEN_TIMEOUT_S)

    def grab(self) -> float:
        timestamp_ns, exposure_us = self.send_request("grab_frame")
        # The timestamp is the start of the first row's readout, on a clock that also runs during suspend.
        readout_s = timestamp_ns / 1e9 - (time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic())
        middle_row_s = readout_s + abs(self._config.readout_ms or 0) / 2000
        return float(middle_row_s - exposure_us / 2e6 - (self._config.delay_ms or 0) / 1000)

    def decode(self) -> Image:
        image = self.read_pixels(3)
        if self._exposure and self._exposure.adjust_to_image(image):
            self.send_request("set_controls", self._build_exposure_controls())
        return image

    def _build_exposure_controls(self) -> dict[str, int]:
        return {"ExposureTime": round(self._exposure.time_s * 1e6)} if self._exposure else {}
