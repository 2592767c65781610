"""Collects each camera's views of the sheets: one at rest, then several as the machine drives over them."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import numpy as np

from sprayerd.cameras.factory import open_camera
from sprayerd.cameras.source import DamagedFrameError, Image
from sprayerd.commissioning.calibration.session import require_daemon_stopped
from sprayerd.commissioning.calibration.sheet_row.sheets import SheetView, find_sheets
from sprayerd.config.camera import CameraConfig
from sprayerd.config.root import Config
from sprayerd.errors import SprayerError

MIN_SHEET_COUNT = 2
MIN_REST_S = 0.3
# As fractions of the image's shorter side.
MAX_REST_SHIFT_FRACTION, VIEW_STEP_FRACTION = 0.003, 0.035
MAX_VIEW_COUNT = 20
MIN_FRAME_INTERVAL_S = 0.06  # limits the CPU load of many cameras


class SheetViewCollector:
    def __init__(self, *, is_mirrored: bool = False) -> None:
        self.views: list[SheetView] = []  # the first is at rest once `has_rested` is set
        self.image: Image | None = None  # of the first view, or else the newest
        self.has_rested = False
        self.error_message = ""  # why the camera could not be read
        self._is_mirrored, self._first_s = is_mirrored, 0.0

    def add_frame(self, exposure_s: float, image: Image) -> None:
        if len(self.views) >= MAX_VIEW_COUNT:
            return
        view = find_sheets(image, is_mirrored=self._is_mirrored)
        shift_fraction = _measure_shift_px(self.views[-1] if self.views else {}, view) / min(image.shape[:2])
        if self.has_rested:
            if shift_fraction >= VIEW_STEP_FRACTION and len(view) >= MIN_SHEET_COUNT:
                self.views.append(view)
        elif shift_fraction <= MAX_REST_SHIFT_FRACTION:
            self.has_rested = exposure_s - self._first_s >= MIN_REST_S
        else:
            self.views, self.image, self._first_s = [view] if len(view) >= MIN_SHEET_COUNT else [], image, exposure_s


def _measure_shift_px(first: SheetView, second: SheetView) -> float:
    """Return NaN if they share no sheet."""
    shifts_px = [np.linalg.norm((second[index] - first[index]).mean(axis=0)) for index in first.keys() & second.keys()]
    return float(max(shifts_px, default=np.nan))


@contextmanager
def capture_sheet_views(config: Config) -> Iterator[list[SheetViewCollector]]:
    """Read every camera until the block ends. A video is read to its end."""
    if any(camera.kind != "files" for camera in config.camera):
        require_daemon_stopped(config, "the cameras", "and try again")
    collectors, stop_event = (
        [SheetViewCollector(is_mirrored=camera.mirrored) for camera in config.camera],
        threading.Event(),
    )
    with ThreadPoolExecutor(len(collectors), "sheets") as executor:
        futures = [
            executor.submit(_read_camera, *pair, stop_event) for pair in zip(config.camera, collectors, strict=True)
        ]
        try:
            yield collectors
        finally:
            stop_event.set()
    for future in futures:
        future.result()


def _read_camera(camera: CameraConfig, collector: SheetViewCollector, stop_event: threading.Event) -> None:
    next_s = -np.inf
    try:
        with closing(open_camera(camera)) as source:
            for exposure_s in iter(source.grab, None):
                if stop_event.is_set() and not source.is_recorded:
                    return
                if exposure_s >= next_s:
                    next_s = exposure_s + MIN_FRAME_INTERVAL_S
                    with suppress(DamagedFrameError):
                        collector.add_frame(exposure_s, source.decode())
    except SprayerError as error:
        collector.error_message = str(error)
