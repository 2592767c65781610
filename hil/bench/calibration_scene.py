"""Renders simulated calibration images. None of the planner's geometry is used."""

import cmath
import math
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from sprayerd.config.camera import CameraConfig
from sprayerd.simulation.camera import FieldCamera, project_pixel_to_ground

SAMPLES_PER_SIDE = 4
PINHOLE_SIZE_FACTOR = 1.5  # the pinhole image from which a barrel lens is rendered


def build_mount(**settings):
    return CameraConfig(**{"source": "simulated", "height_m": 1.0, "ahead_m": 1.2, "hfov_deg": 65.0} | settings)


@dataclass(frozen=True)
class Optics:
    """A camera's true parameters. The mount's hfov_deg gives its focal length."""

    mount: CameraConfig = field(default_factory=build_mount)
    k1: float = 0.0
    k2: float = 0.0
    off_centre_px: tuple = (0.0, 0.0)
    blur_px: float = 0.8
    noise: float = 3.0
    size_px: tuple = (640, 480)

    @property
    def focal_px(self):
        return self.size_px[0] / 2 / math.tan(math.radians(self.mount.hfov_deg) / 2)

    def replace_mount(self, **settings):
        return replace(self, mount=self.mount.model_copy(update=settings))

    def undistort_points(self, x_px, y_px):
        """Return pixel offsets from the centre of a pinhole image."""
        centre = (np.array(self.size_px) - 1) / 2 + self.off_centre_px
        x, y = x_px - centre[0], y_px - centre[1]
        radius = np.linspace(0, 1.3, 2000)
        distorted_radius = radius * (1 + self.k1 * radius**2 + self.k2 * radius**4)
        observed_radius = np.hypot(x, y) / self.focal_px + 1e-9
        scale = np.interp(observed_radius, np.maximum.accumulate(distorted_radius), radius) / observed_radius
        return x * scale, y * scale

    def project_to_ground(self, x_px, y_px):
        """Return metres ahead, plus 1j times metres right."""
        (x, y), (width_px, height_px) = self.undistort_points(x_px, y_px), self.size_px
        ahead_m, right_m = project_pixel_to_ground(
            x + (width_px - 1) / 2, y + (height_px - 1) / 2, self.size_px, self.mount
        )
        return ahead_m + 1j * right_m

    def get_ground_point(self, x=0.5, y=0.5):
        """Return the ground point at normalized image coordinates `x` and `y`."""
        return complex(self.project_to_ground(x * self.size_px[0] - 0.5, y * self.size_px[1] - 0.5))

    def render_image(self, get_reflectance, rng):
        """`get_reflectance` returns the reflectance of ground points, or NaN for bare concrete."""
        y_px, x_px = np.indices(self.size_px[::-1], float)
        luminance = 0.35 + cv2.GaussianBlur(rng.standard_normal(x_px.shape, np.float32), (0, 0), 1.5) * 0.08
        has_target = ~np.isnan(get_reflectance(self.project_to_ground(x_px[::2, ::2], y_px[::2, ::2])))
        target_mask = cv2.resize(cv2.dilate(has_target.view(np.uint8), np.ones((3, 3))), self.size_px) > 0
        samples = []
        for cell in np.ndindex(SAMPLES_PER_SIDE, SAMPLES_PER_SIDE):
            dx, dy = (np.array(cell)[:, None] + rng.random((2, target_mask.sum()))) / SAMPLES_PER_SIDE - 0.5
            reflectance = get_reflectance(self.project_to_ground(x_px[target_mask] + dx, y_px[target_mask] + dy))
            samples.append(np.where(np.isnan(reflectance), luminance[target_mask], reflectance))
        luminance[target_mask] = np.mean(samples, axis=0)
        luminance = cv2.GaussianBlur(luminance, (0, 0), self.blur_px) * (1 - 0.3 * (x_px / self.size_px[0]) ** 2)
        levels = 255 * luminance.clip(0) ** (1 / 2.2) + rng.normal(0, self.noise, luminance.shape)
        return cv2.cvtColor(np.rint(levels.clip(0, 255)).astype(np.uint8), cv2.COLOR_GRAY2BGR)

    def render_board(self, centre, rng, square_m=0.04, turn_deg=0.0, corners=(9, 6)):
        """At `turn_deg=0`, the board's long side is parallel to the boom."""
        column_count, row_count = corners[0] + 1, corners[1] + 1

        def get_reflectance(points):
            board_xy = (points - centre) * cmath.exp(-1j * math.radians(turn_deg)) / square_m
            column, row = board_xy.imag + column_count / 2, board_xy.real + row_count / 2
            distance = np.maximum(abs(board_xy.imag) - column_count / 2, abs(board_xy.real) - row_count / 2)
            is_black = (distance < 0) & ((np.floor(column) + np.floor(row)) % 2 == 0)
            return np.where(distance > 0.6, np.nan, np.where(is_black, 0.04, 0.8))

        return self.render_image(get_reflectance, rng)

    def render_pages(self, pages, rng):
        """`pages` are (image, its centre on the ground, its yaw in degrees, metres a pixel). The top is forward."""

        def get_reflectance(points):
            reflectance = np.full(points.shape, np.nan)
            for page, centre, yaw_deg, m_per_px in pages:
                offsets = (points - centre) * cmath.exp(-1j * math.radians(yaw_deg)) / m_per_px
                rows, columns = page.shape[0] / 2 - offsets.real, page.shape[1] / 2 + offsets.imag
                is_inside = (rows >= 0) & (rows < page.shape[0]) & (columns >= 0) & (columns < page.shape[1])
                levels = page[rows[is_inside].astype(int), columns[is_inside].astype(int), 1]
                reflectance[is_inside] = 0.04 + 0.76 * levels / 255
            return reflectance

        return self.render_image(get_reflectance, rng)

    def render_wet_marks(self, centres, width_m, rng, length_m=0.04):
        def get_reflectance(points):
            distances = [
                np.hypot((points - centre).real / length_m, (points - centre).imag / width_m) for centre in centres
            ]
            return np.where(np.min(distances, axis=0) < 0.5, 0.17, np.nan)

        return self.render_image(get_reflectance, rng)

    def render_lens_views(self, rng):
        """Yield the nine views that the lens step requests."""
        poses = [(0.5, 0.5, 0, 0, 0.45), *((x, y, 0, 0, 0.95) for x in (0.24, 0.76) for y in (0.23, 0.77))]
        poses += [(0.5, 0.5, *tilt_deg, 0.5) for tilt_deg in ((30, 0), (-30, 0), (0, 30), (0, -30))]
        for x, y, pitch_deg, roll_deg, height_m in poses:
            pitch_deg, roll_deg = rng.normal((pitch_deg, roll_deg), 3)
            view_optics = self.replace_mount(
                height_m=height_m * self.focal_px / self.size_px[0] / 0.78, yaw_deg=0, rotation_deg=0
            )
            view_optics = view_optics.replace_mount(pitch_deg=pitch_deg, roll_deg=roll_deg)
            yield view_optics.render_board(view_optics.get_ground_point(x, y), rng, turn_deg=rng.normal(0, 3))


class LensCamera:
    """Renders a field through the optics' lens."""

    is_recorded = True

    def __init__(self, ground, drive, optics):
        pinhole_px = tuple(round(PINHOLE_SIZE_FACTOR * side_px) for side_px in optics.size_px)
        hfov_deg = 2 * math.degrees(math.atan(pinhole_px[0] / 2 / optics.focal_px))
        self._pinhole = FieldCamera(ground, drive, optics.replace_mount(size_px=pinhole_px, hfov_deg=hfov_deg).mount)
        self.size_px, self.fps, self.grab = optics.size_px, self._pinhole.fps, self._pinhole.grab
        undistorted_px = optics.undistort_points(*np.indices(optics.size_px[::-1], float)[::-1])
        self._maps = [np.float32(axis + (side - 1) / 2) for axis, side in zip(undistorted_px, pinhole_px, strict=True)]

    def decode(self):
        return cv2.remap(self._pinhole.decode(), *self._maps, cv2.INTER_LINEAR)
