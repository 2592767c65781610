"""A strip of ground with ground-truth weed and crop masks."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]
PixelIndices = tuple[NDArray[np.intp], NDArray[np.intp]]  # rows and columns

M_PER_PX = 0.002
BARE_START_M = 2.0  # the ground under and just ahead of the boom at the start is never in view
VERGE_WIDTH_M = 0.3
SOIL_BGR = (78, 104, 132)
WEED_BGR = (55, 160, 80)


@dataclass(frozen=True)
class Field:
    """Row 0 is where the nozzles start and rows run forward; the centre column is `right_m` of the boom's centre."""

    image: Image
    weeds: list[PixelIndices]
    crop: NDArray[np.bool_]
    m_per_px: float = M_PER_PX
    right_m: float = 0.0

    @property
    def length_m(self) -> float:
        return len(self.image) * self.m_per_px

    @property
    def width_m(self) -> float:
        return float(self.image.shape[1] * self.m_per_px)

    def to_px(self, ahead_m: NDArray[np.float64], right_m: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return (column, row) along a new last axis."""
        positions_m: NDArray[np.float64] = np.stack([right_m - self.right_m + self.width_m / 2, ahead_m], axis=-1)
        return positions_m / self.m_per_px - 0.5


def generate_soil_image(row_count: int, column_count: int, rng: np.random.Generator) -> Image:
    """Sum three octaves of noise."""
    brightness = np.zeros((row_count, column_count), np.float32)
    for size_px, amplitude in ((2, 11), (9, 9), (90, 7)):
        noise = rng.standard_normal((row_count // size_px + 2, column_count // size_px + 2), np.float32) * amplitude
        brightness += cv2.resize(noise, (column_count, row_count), interpolation=cv2.INTER_CUBIC)
    return np.asarray(cv2.merge([cv2.convertScaleAbs(brightness, alpha=level / 104, beta=level) for level in SOIL_BGR]))


def add_soil_verges(field: Field) -> Field:
    """Widen the image for a camera. A featureless border would be taken for a part of the machine in view."""
    verge = generate_soil_image(len(field.image), round(VERGE_WIDTH_M / field.m_per_px), np.random.default_rng(0))
    return replace(field, image=np.hstack([verge, field.image, verge[::-1]]))


def generate_disc_field(
    length_m: float, width_m: float, discs: list[tuple[float, float, float]], seed: int = 0
) -> Field:
    """Generate fallow ground with circular weeds; each of `discs` is (ahead_m, right_m, radius_m)."""
    image = generate_soil_image(round(length_m / M_PER_PX), round(width_m / M_PER_PX), np.random.default_rng(seed))
    field = Field(image, [], np.zeros(image.shape[:2], bool))
    for ahead_m, right_m, radius_m in discs:
        column, row = field.to_px(np.array(ahead_m), np.array(right_m))
        radius_px = radius_m / M_PER_PX
        top, left = max(0, int(row - radius_px)), max(0, int(column - radius_px))
        rows, columns = np.mgrid[
            top : min(len(image), int(row + radius_px) + 2), left : min(image.shape[1], int(column + radius_px) + 2)
        ]
        is_inside = np.hypot(rows - row, columns - column) <= radius_px
        field.weeds.append((rows[is_inside], columns[is_inside]))
        image[field.weeds[-1]] = WEED_BGR
    return field
