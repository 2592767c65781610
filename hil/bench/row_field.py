"""Drawn fields of crop rows and weeds, with the true class of every pixel that a camera sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.mapping.camera import Camera, Lens
from sprayerd.detectors.rows.classifier import RowClassifier
from sprayerd.detectors.rows.ground_grid import GroundGrid
from sprayerd.simulation.field import WEED_BGR, generate_soil_image

SOIL, CROP, WEED = range(3)
M_PER_PX = 0.004
WIDTH_M, VIEW_RANGE_M = 5.0, 4.5
SCORE_SHAPE = (120, 160)
LEAF_COUNT = 4


@dataclass(frozen=True)
class RowField:
    """Lengths are along and across the rows, which bend with `curvature_per_m`. The machine follows them."""

    length_m: float = 30.0
    row_spacing_m: float = 0.5
    plant_spacing_m: float = 0.1
    plant_radius_m: float = 0.05
    emergence: float = 0.9
    weak_row_emergence: float | None = None  # of every third row
    gap_m: tuple[float, float] = (0.0, 0.0)  # no row has plants in this interval
    headland_m: float = np.inf  # from here on the rows cross the track
    weeds_per_m2: float = 10.0
    weed_radius_m: float = 0.02  # the median
    curvature_per_m: float = 0.0
    crab_rad: float = 0.0
    wander_m: float = 0.05  # the amplitude of the steering error
    pitch_deg: float = 0.0
    step_m: float = 0.7  # between frames
    seed: int = 0

    @property
    def camera(self) -> Camera:
        return Camera(Lens.from_hfov(65.24), 1.0, 1.2, pitch_deg=self.pitch_deg)

    def draw_labels(self) -> NDArray[np.uint8]:
        rng, length_m = np.random.default_rng(self.seed), self.length_m + VIEW_RANGE_M
        labels = np.zeros((round(length_m / M_PER_PX), round(WIDTH_M / M_PER_PX)), np.uint8)
        weed_count = round(self.weeds_per_m2 * length_m * WIDTH_M)
        weeds_m = rng.uniform(0, (length_m, WIDTH_M), (weed_count, 2))
        half = weed_count // 2  # these grow in patches of about ten
        weeds_m[:half] = (
            rng.choice(weeds_m[half:][: 1 + half // 10], half) + rng.normal(0, 0.15, (half, 2)) if half else 0
        )
        _draw_plants(labels, weeds_m, self.weed_radius_m * rng.lognormal(0, 0.5, weed_count), WEED, rng)
        for index, right_m in enumerate(np.arange(rng.uniform(0, self.row_spacing_m), WIDTH_M, self.row_spacing_m)):
            is_weak = self.weak_row_emergence is not None and index % 3 == 0
            ahead_m = np.arange(
                rng.uniform(0, self.plant_spacing_m), min(length_m, self.headland_m), self.plant_spacing_m
            )
            ahead_m = ahead_m[(ahead_m < self.gap_m[0]) | (ahead_m >= self.gap_m[1])]
            emergence = self.weak_row_emergence if is_weak else self.emergence
            self._draw_row(labels, ahead_m + 1j * right_m, emergence or 0.0, rng)
        for ahead_m in np.arange(min(self.headland_m, length_m), length_m, self.row_spacing_m):
            right_m = np.arange(rng.uniform(0, self.plant_spacing_m), WIDTH_M, self.plant_spacing_m)
            self._draw_row(labels, ahead_m + 1j * right_m, self.emergence, rng)
        return labels

    def generate_frames(self, shape: tuple[int, int] = SCORE_SHAPE) -> Iterator[tuple[float, NDArray[np.uint8]]]:
        """Yield the travel and the class of each pixel."""
        labels = self.draw_labels()
        y, x = (np.indices(shape).reshape(2, -1) + 0.5) / np.array(shape)[:, None]
        camera_points = self.camera.to_ground(x, y).reshape(shape)
        for travel_m in np.arange(0, self.length_m, self.step_m).tolist():
            heading_rad = self.crab_rad + self.wander_m * np.cos(travel_m)
            points = camera_points * np.exp(1j * heading_rad) + 1j * self.wander_m * np.sin(travel_m)
            if self.curvature_per_m:
                from_centre = 1 + 1j * self.curvature_per_m * points
                points = (np.angle(from_centre) + 1j * (1 - np.abs(from_centre))) / self.curvature_per_m
            maps = np.dstack([points.imag + WIDTH_M / 2, points.real + travel_m]) / M_PER_PX
            yield travel_m, cv2.remap(labels, maps.astype(np.float32), None, cv2.INTER_NEAREST)  # type: ignore[call-overload]

    def _draw_row(
        self, labels: NDArray[np.uint8], points: NDArray[np.complex128], emergence: float, rng: np.random.Generator
    ) -> None:
        points = points[rng.random(len(points)) < emergence]
        centres_m = rng.normal(np.column_stack([points.real, points.imag]), (self.plant_spacing_m / 6, 0.008))
        _draw_plants(labels, centres_m, self.plant_radius_m * rng.lognormal(0, 0.2, len(points)), CROP, rng)


def render_image(labels: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Crop and weeds have the same colour, so only their position distinguishes them."""
    image = generate_soil_image(*labels.shape, rng)
    image[labels > SOIL] = WEED_BGR
    return image


class RowScore(NamedTuple):
    """Percentages of the pixels of all frames."""

    classified_pct: float
    weed_targeted_pct: float
    crop_targeted_pct: float


def score_rows(field: RowField, start_m: float = 0.0) -> RowScore:
    """Classify the true plant mask, and score the frames from `start_m` of travel."""
    grid, classifier = GroundGrid.from_camera(field.camera, SCORE_SHAPE), RowClassifier()
    counts = np.zeros((3, 3))
    for travel_m, labels in field.generate_frames():
        result = classifier.classify_plants((labels > SOIL) * np.uint8(255), grid, travel_m)
        if travel_m >= start_m:
            masks = np.s_[:], result.valid_mask, result.target > 0
            counts += [np.bincount(labels[mask].ravel(), minlength=3) for mask in masks]
    targeted_pct = 100 * counts[2] / np.maximum(counts[0], 1)
    return RowScore(100 * counts[1].sum() / counts[0].sum(), targeted_pct[WEED], targeted_pct[CROP])


def _draw_plants(
    labels: NDArray[np.uint8],
    centres_m: NDArray[np.float64],
    radii_m: NDArray[np.float64],
    label: int,
    rng: np.random.Generator,
) -> None:
    for (row, column), radius_px in zip(centres_m / M_PER_PX, radii_m / M_PER_PX, strict=True):
        for angle in rng.uniform(0, 2 * np.pi, LEAF_COUNT):
            centre = column + radius_px / 2 * np.cos(angle), row + radius_px / 2 * np.sin(angle)
            cv2.ellipse(labels, (centre, (radius_px, 0.45 * radius_px), np.degrees(angle)), (label,), cv2.FILLED)
