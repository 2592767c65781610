"""A simulated camera that renders a field along a drive."""

import math
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.cameras.source import DEFAULT_FPS
from sprayerd.config.camera import CameraConfig
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import SOIL_BGR, Field, Image

DEFAULT_SIZE_PX = (640, 480)
NOISE_ROW_COUNT = 64
BAND_COUNT = 6


class FieldCamera:
    """A pinhole camera mounted as in `true_config`. Its whole view must be below the horizon."""

    is_recorded = True

    def __init__(self, field: Field, drive: Drive, true_config: CameraConfig) -> None:
        self.size_px, self.fps = true_config.size_px or DEFAULT_SIZE_PX, true_config.fps or DEFAULT_FPS
        self._field, self._drive, self._frame_index = field, drive, -1
        width_px, height_px = self._frame_size_px = self.size_px
        self._true_config = true_config
        # A rolling shutter's frame is not one perspective image, so it is rendered in bands of rows.
        self._band_edges_px = np.linspace(0, height_px, 1 + (BAND_COUNT if true_config.readout_ms else 1), dtype=int)
        # Sensor noise, so that no two consecutive frames are identical.
        self._noise = np.random.default_rng(0).integers(0, 4, (height_px + NOISE_ROW_COUNT, width_px, 3), np.uint8)

    def grab(self) -> float | None:
        self._frame_index += 1
        return self._frame_index / self.fps if self._frame_index < self._drive.duration_s * self.fps else None

    def decode(self) -> Image:
        frame = np.vstack([self._render_band(*rows_px) for rows_px in pairwise(self._band_edges_px.tolist())])
        return np.asarray(cv2.add(frame, self._noise[self._frame_index % NOISE_ROW_COUNT :][: len(frame)]), np.uint8)

    def _render_band(self, top_px: int, bottom_px: int) -> Image:
        (width_px, height_px), drive, config = self._frame_size_px, self._drive, self._true_config
        corners_px = np.array([[0, top_px], [width_px, top_px], [width_px, bottom_px], [0, bottom_px]]) - 0.5
        delays_s = ((corners_px[:, 1] + 0.5) / height_px - 0.5) * (config.readout_ms or 0) / 1000
        times_s = self._frame_index / self.fps + delays_s
        ahead_m, right_m = np.transpose(
            [
                project_pixel_to_ground(x_px, y_px, self._frame_size_px, config, *swing[:3])
                for (x_px, y_px), swing in zip(corners_px, drive.compute_swing(times_s).T, strict=True)
            ]
        )
        field_corners_px = self._field.to_px(
            *drive.to_field_frame(times_s, *drive.apply_swing(times_s, ahead_m, right_m, config.right_m))
        )
        # OpenCV warps from at most 32,767 rows, so pass only the visible rows.
        first_row, last_row = np.clip(
            [field_corners_px[:, 1].min() - 2, field_corners_px[:, 1].max() + 3], 0, None
        ).astype(int)
        first_row = min(first_row, len(self._field.image) - 1)
        homography = cv2.getPerspectiveTransform(
            *np.array([corners_px - (0, top_px), field_corners_px - (0, first_row)], np.float32)
        )
        band = cv2.warpPerspective(
            self._field.image[first_row : max(last_row, first_row + 1)],
            homography,
            (width_px, bottom_px - top_px),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderValue=SOIL_BGR,
        )
        return np.asarray(band, np.uint8)

    def close(self) -> None:
        pass


def project_pixel_to_ground(
    x_px: float,
    y_px: float,
    size_px: tuple[int, int],
    true_config: CameraConfig,
    heave_m: float = 0,
    boom_pitch_deg: float = 0,
    boom_roll_deg: float = 0,
) -> NDArray[np.float64]:
    """Return metres ahead and right of the boom's centre, by rotating the pixel's ray one angle at a time."""
    down = size_px[0] / 2 / math.tan(math.radians(true_config.hfov_deg or 0) / 2)
    ahead, right = (size_px[1] - 1) / 2 - y_px, (x_px - (size_px[0] - 1) / 2) * (-1 if true_config.mirrored else 1)
    ahead, right = _rotate_2d(ahead, right, true_config.rotation_deg)
    down, right = _rotate_2d(down, right, true_config.roll_deg)
    down, ahead = _rotate_2d(down, ahead, true_config.pitch_deg)
    ahead, right = _rotate_2d(ahead, right, true_config.yaw_deg)
    down, right = _rotate_2d(down, right, boom_roll_deg)
    down, ahead = _rotate_2d(down, ahead, boom_pitch_deg)
    height_m = true_config.height_m + heave_m + true_config.right_m * math.radians(boom_roll_deg)
    return np.array([true_config.ahead_m + height_m * ahead / down, true_config.right_m + height_m * right / down])


def _rotate_2d(x: float, y: float, angle_deg: float) -> tuple[float, float]:
    """Rotate from the x axis toward the y axis."""
    cos, sin = math.cos(math.radians(angle_deg)), math.sin(math.radians(angle_deg))
    return x * cos - y * sin, x * sin + y * cos
