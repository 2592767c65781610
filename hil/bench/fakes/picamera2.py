"""A Pi camera over hil.bench.field. The file that BENCH_CAMERA names selects its scene or failure mode."""

import os
import time
from pathlib import Path

import cv2
import numpy as np

from hil.bench import field

WIDTH_PX, HEIGHT_PX = field.CAMERA["size_px"]
REPEAT_PX = round(field.REPEAT_M / field.M_PER_PX)
GREEN_BGR, SOIL_BGR = (30, 150, 30), (60, 85, 110)
EXPOSURE_US = 1000


def _render_ground(has_weeds):
    """Forward is up, and the bottom row is at 0 m."""
    tile = np.full((REPEAT_PX, WIDTH_PX, 3), SOIL_BGR if has_weeds else GREEN_BGR, np.uint8)
    for nozzle, along_m in field.WEEDS:
        centre = (WIDTH_PX / 2 + field.NOZZLES_RIGHT_M[nozzle] / field.M_PER_PX, REPEAT_PX - along_m / field.M_PER_PX)
        cv2.circle(tile, tuple(map(round, centre)), round(field.WEED_RADIUS_M / field.M_PER_PX), GREEN_BGR, -1)
    tile += np.random.default_rng(0).integers(0, 24, (*tile.shape[:2], 1), np.uint8)
    return np.vstack([tile] * 3)


class Request:
    def __init__(self, image, exposure_s, on_use):
        self._image, self._exposure_s, self._on_use = image, exposure_s, on_use

    def get_metadata(self):
        readout_s = self._exposure_s + EXPOSURE_US / 2e6 + time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
        return {"SensorTimestamp": round(readout_s * 1e9), "ExposureTime": EXPOSURE_US}

    def make_array(self, stream):
        self._on_use()
        return self._image

    def release(self):
        pass


class Picamera2:
    sensor_modes = ({"crop_limits": (0, 0, WIDTH_PX, HEIGHT_PX), "fps": 30, "size": (640, 480), "bit_depth": 10},)
    camera_properties = {"Model": "imx296", "PixelArraySize": (WIDTH_PX, HEIGHT_PX)}  # noqa: RUF012

    def __init__(self, number):
        self._control_path = Path(os.environ["BENCH_CAMERA"])
        self._ground_images = {has_weeds: _render_ground(has_weeds) for has_weeds in (False, True)}
        self._image = None
        if self._control_path.read_text() == "dead":
            raise IndexError("no such camera")

    def create_video_configuration(self, **settings):
        return settings

    def configure(self, settings):
        self._settings = settings

    def camera_configuration(self):
        return self._settings

    def start(self):
        pass

    def close(self):
        pass

    def capture_request(self, wait):
        time.sleep(-time.monotonic() % (1 / field.FPS))
        while (state := self._control_path.read_text()) == "hung":
            time.sleep(0.01)
        if state == "dead":
            raise RuntimeError("the camera is disconnected")
        exposure_s = time.monotonic()
        if state != "frozen":
            top_m = field.SPEED_MPS * exposure_s + field.CAMERA["ahead_m"] + HEIGHT_PX / 2 * field.M_PER_PX
            # Whole pixels would move the ground in steps of 8 mm, which visual odometry measures as a shaking boom.
            centre_px = (WIDTH_PX - 1) / 2, -top_m / field.M_PER_PX % REPEAT_PX + (HEIGHT_PX - 1) / 2
            self._image = cv2.getRectSubPix(self._ground_images[state == "weeds"], (WIDTH_PX, HEIGHT_PX), centre_px)
        if state in field.FAULT_RED_LEVELS:
            self._image[..., 2] = field.FAULT_RED_LEVELS[state]
        return Request(
            self._image, exposure_s, self._log_fault_time if state in field.FAULT_RED_LEVELS else lambda: None
        )

    def _log_fault_time(self):
        with self._control_path.with_name("fault-times").open("a") as time_file:
            print(time.monotonic(), file=time_file)
