"""Measures the height of each detected plant from its parallax in an earlier and a later frame."""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.core.events import Observation, PlantHeight, PlantHeights
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.mapping.plant_heights import find_plants
from sprayerd.core.odometry.track import Points
from sprayerd.visual_odometry.birds_eye_view import BirdsEyeView, FloatValues
from sprayerd.visual_odometry.pose_filter import HEIGHT, compute_rays, project_rays
from sprayerd.visual_odometry.tracker import TrackedFrame

MAX_FRAME_COUNT = 40
MIN_BASELINE_CELLS = 12
MAX_PLANT_COUNT = 48  # the largest are measured; each other plant takes the height of the nearest one
# Heights are fractions of the camera's. A plant is below the tracked surface where that is stubble or a canopy.
HEIGHT_RANGE = np.array([-0.35, 0.45])
MIN_HEIGHT = 0.02  # a smaller height is noise
LEVEL_COUNT, SAMPLES_PER_SIDE, PADDING_CELLS = 32, 6, 1.5
MIN_VISIBLE_FRACTION = 0.6  # of a plant's greenness, in the other frames
MIN_MEAN_GREENNESS = 2.0
# A mismatch is 0 for equal samples and 1 for disjoint ones. The best is also compared with the mean over all heights.
MAX_MISMATCH, MAX_MISMATCH_RATIO = 0.45, 0.6
HEIGHT_QUANTILE = 0.8
PRIOR_PLANT_COUNT = 25  # a plant that cannot be measured takes the median height of this many earlier ones

_LEVELS = np.linspace(0, 1, LEVEL_COUNT, dtype=np.float32)[:, None]
_RAMP = np.linspace(0, 1, SAMPLES_PER_SIDE, dtype=np.float32)
_CORNER_WEIGHTS = np.kron([1 - _RAMP, _RAMP], [1 - _RAMP, _RAMP])  # corners by samples


class ParallaxMeter:
    def __init__(self, camera: Camera, view: BirdsEyeView) -> None:
        self._camera, self._view = camera, view
        self._frames: deque[TrackedFrame] = deque(maxlen=MAX_FRAME_COUNT)
        self._pending: deque[Observation] = deque(maxlen=MAX_FRAME_COUNT)
        self._recent_heights: deque[float] = deque([0.0], maxlen=PRIOR_PLANT_COUNT)
        self._is_tracked, self._upper_quantile_height = False, 0.0
        self._invalid_cells = np.where(view.valid_mask, 0, np.nan).astype(np.float32)

    def get_clearance_m(self, mean_height_m: float) -> float:
        """Return the camera's current height above the taller of the recent plants."""
        height_m = self._frames[-1].pose[HEIGHT] if self._is_tracked else mean_height_m
        return float(height_m * (1 - self._upper_quantile_height))

    def add_observation(self, observation: Observation) -> None:
        """Thread-safe."""
        self._pending.append(observation)

    def process_frame(self, frame: TrackedFrame | None, at_s: float) -> Iterator[PlantHeights]:
        """Measure the observations that `frame` is far enough from. `frame` is None if it was not tracked."""
        self._is_tracked = frame is not None
        if frame:
            self._frames.append(frame)
        while self._pending:
            observation = self._pending[0]
            source = next(
                (buffered for buffered in self._frames if buffered.exposure_s == observation.exposure_s), None
            )
            others = self._select_frames(source) if source else []
            has_later_frame = any(other.exposure_s > observation.exposure_s for other in others)
            if (
                source
                and frame
                and frame.segment_id == source.segment_id
                and not (has_later_frame or self._is_oldest(source))
            ):
                return
            self._pending.popleft()
            plants = self._measure_plants(observation, source, others)
            if any(plant.height_fraction for plant in plants):
                yield PlantHeights(at_s, observation.camera, observation.exposure_s, plants)

    def _is_oldest(self, frame: TrackedFrame) -> bool:
        return len(self._frames) == MAX_FRAME_COUNT and frame is self._frames[0]

    def _select_frames(self, source: TrackedFrame) -> list[TrackedFrame]:
        """Return the nearest earlier frame and the nearest later one that give a baseline."""
        min_baseline_m = MIN_BASELINE_CELLS * self._view.ray_per_cell * source.pose[HEIGHT]
        distant = [
            frame
            for frame in self._frames
            if frame.segment_id == source.segment_id and abs(frame.position - source.position) >= min_baseline_m
        ]
        earlier_count = sum(frame.exposure_s < source.exposure_s for frame in distant)
        return distant[max(0, earlier_count - 1) : earlier_count + 1]

    def _measure_plants(
        self, observation: Observation, source: TrackedFrame | None, others: Sequence[TrackedFrame]
    ) -> tuple[PlantHeight, ...]:
        boxes = find_plants(observation.detection, THRESHOLD_SCORE).boxes
        boxes = boxes[np.argsort(-boxes[:, 2:].prod(axis=1))[:MAX_PLANT_COUNT]]
        if not len(boxes):
            return ()
        boxes = boxes / np.tile(observation.detection.target.shape[::-1], 2)
        heights = np.full(len(boxes), np.nan)
        if source and others:
            heights = self._sweep_heights(self._find_corners(boxes), source, others)
            heights[abs(heights) < MIN_HEIGHT] = 0
            self._recent_heights.extend(heights[~np.isnan(heights)].tolist())
            self._upper_quantile_height = sorted(self._recent_heights)[
                int(HEIGHT_QUANTILE * (len(self._recent_heights) - 1))
            ]
        heights = np.where(np.isnan(heights), statistics.median_low(self._recent_heights), heights)
        rows = np.column_stack([boxes[:, :2] + boxes[:, 2:] / 2, heights]).round(3).tolist()
        return tuple(PlantHeight(*row) for row in rows)

    def _find_corners(self, boxes: FloatValues) -> Points:
        """Return the corners in the view of each box of the frame, padded so that its outline is sampled."""
        left, top, width, height = boxes.T[..., None]
        x, y = left + width * [0, 1, 0, 1], top + height * [0, 0, 1, 1]
        cells = self._view.to_cells(self._camera.compute_ground_rays(x.ravel(), y.ravel())).reshape(-1, 4)
        offsets = cells - cells.mean(axis=1, keepdims=True)
        return np.asarray(cells + PADDING_CELLS * (np.sign(offsets.real) + 1j * np.sign(offsets.imag)))

    def _sweep_heights(self, corners: Points, source: TrackedFrame, others: Sequence[TrackedFrame]) -> FloatValues:
        """Return the height at which each plant's greenness best matches `others`, or NaN."""
        expected = self._sample_greenness(source, corners.astype(np.complex64) @ _CORNER_WEIGHTS)[:, None]
        total = np.nansum(expected, axis=2)
        differences, sums, visible = np.zeros((3, len(corners), LEVEL_COUNT))
        for other in others:
            lowest, highest = self._transfer_cells(corners, source, other).astype(np.complex64)[:, :, None] @ (
                _CORNER_WEIGHTS
            )
            samples = self._sample_greenness(other, lowest + _LEVELS * (highest - lowest))
            # fmax replaces the NaN of a sample that is out of either view with 0.
            differences += np.fmax(abs(samples - expected), 0).sum(axis=2)
            sums += np.fmax(samples + expected, 0).sum(axis=2)
            visible += (~np.isnan(samples) @ np.fmax(expected, 0).swapaxes(1, 2))[..., 0]
        mismatches = np.where(visible > MIN_VISIBLE_FRACTION * total, differences / (sums + 1e-6), 1.0)
        best = mismatches.argmin(axis=1)
        neighbours = np.clip(best[:, None] + [-1, 0, 1], 0, LEVEL_COUNT - 1)
        previous_mismatch, min_mismatch, next_mismatch = np.take_along_axis(mismatches, neighbours, axis=1).T
        is_measured = (
            (min_mismatch < np.minimum(MAX_MISMATCH, MAX_MISMATCH_RATIO * mismatches.mean(axis=1)))
            & (total[:, 0] > MIN_MEAN_GREENNESS * SAMPLES_PER_SIDE**2)
            & (best % (LEVEL_COUNT - 1) > 0)
        )
        # A sum of absolute differences has a V-shaped minimum, and parallax is linear in the inverse of the depth.
        levels = best + (previous_mismatch - next_mismatch) / (
            2 * (np.maximum(previous_mismatch, next_mismatch) - min_mismatch) + 1e-9
        )
        inverse_depths = np.interp(levels, [0, LEVEL_COUNT - 1], 1 / (1 - HEIGHT_RANGE))
        return np.asarray(np.where(is_measured, 1 - 1 / inverse_depths, np.nan))

    def _transfer_cells(self, cells: Points, source: TrackedFrame, other: TrackedFrame) -> Points:
        """Return where `other` sees the points at `cells` of `source`, for each end of HEIGHT_RANGE."""
        plant_heights_m = (HEIGHT_RANGE * source.pose[HEIGHT])[:, None, None]

        def get_poses(frame: TrackedFrame, frame_cells: Points) -> list[FloatValues]:
            poses = list(
                frame.pose[:, None, None, None] + np.multiply.outer(frame.scan, self._view.get_scan_phases(frame_cells))
            )
            poses[HEIGHT] = np.maximum(poses[HEIGHT] - plant_heights_m, 1e-2)
            return poses

        other_cells = cells[None]
        points = project_rays(get_poses(source, other_cells), self._view.correct_rays(cells, other.radial_correction))
        for _ in range(3 if other.scan.any() else 1):  # a row's exposure time depends on the result
            other_cells = self._view.find_cells(
                compute_rays(get_poses(other, other_cells), points), other.radial_correction
            )
        return other_cells

    def _sample_greenness(self, frame: TrackedFrame, cells: NDArray[np.complex64]) -> NDArray[np.float32]:
        greenness = cv2.GaussianBlur(frame.view.greenness + self._invalid_cells, (3, 3), 0)
        positions = cells.view(np.float32).reshape(len(cells), -1, 2)
        samples = cv2.remap(greenness, positions, None, cv2.INTER_LINEAR, borderValue=np.nan)
        return np.asarray(samples, np.float32).reshape(cells.shape)
