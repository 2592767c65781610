"""`tiles`: classifies the cells of a grid, and sprays each cell that contains a weed (Jin et al.)."""

from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from sprayerd.config.detector import MAX_CELLS_PER_SIDE
from sprayerd.core.detection_result import DetectionResult, ScoreMap
from sprayerd.datasets.annotations import PlantAnnotation
from sprayerd.detectors.detector import Image, View, convert_to_scores
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.plant_detections import (
    InstanceDetector,
    PlantDetection,
    compute_working_size_px,
    read_extras,
    resize_to,
)

DEFAULT_GRID = (5, 8)
MAX_LOGIT = 30
SCORE_MAP_PX = 128  # cells are upsampled to about this size, so that interpolation keeps their corners
BATCH_SIZE = 40


class TilesExtras(BaseModel):
    rows: int = Field(ge=1, le=MAX_CELLS_PER_SIDE)
    columns: int = Field(ge=1, le=MAX_CELLS_PER_SIDE)
    cell_px: int = Field(ge=16, le=1024)  # network input side for one cell
    cell_by_cell: bool


class TilesDetector(InstanceDetector):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.extras = read_extras(model, TilesExtras)

    @property
    def spares_crop(self) -> bool:
        return True  # the turf is its background

    def get_grid_shape(self, image: Image, view: View) -> tuple[int, int]:
        config = self.model.config.tiles
        if config.cell_m is None:
            return config.rows or self.extras.rows, config.columns or self.extras.columns
        shape = np.round(np.multiply(image.shape[:2], view.m_per_px) / config.cell_m).clip(1, MAX_CELLS_PER_SIDE)
        return int(shape[0]), int(shape[1])

    def predict_cell_probabilities(self, image: Image, view: View) -> NDArray[np.float32]:
        """Return class probabilities with shape classes × rows × columns."""
        row_count, column_count = self.get_grid_shape(image, view)
        if self.extras.cell_by_cell:
            cells = [cell for band in _split_image(image, row_count, 0) for cell in _split_image(band, column_count, 1)]
            return self.classify_cells(cells).T.reshape(-1, row_count, column_count)
        frame = resize_to(image, compute_working_size_px(image, view, self.model.info))
        return _pool_logits(self.model.session.run(frame[None])[0][0], row_count, column_count)

    def classify_cells(self, cells: list[Image]) -> NDArray[np.float32]:
        """Return probabilities with shape cells × classes, for images of one cell each."""
        size_px = (self.extras.cell_px, self.extras.cell_px)
        batches = (cells[start : start + BATCH_SIZE] for start in range(0, len(cells), BATCH_SIZE))
        logits = [
            self.model.session.run(np.stack([resize_to(cell, size_px) for cell in batch]))[0] for batch in batches
        ]
        return np.array([_pool_logits(cell, 1, 1).ravel() for cell in np.concatenate(logits)])

    def detect(self, image: Image, view: View) -> DetectionResult:
        probabilities = self.predict_cell_probabilities(image, view)
        protect_mask = self.model.get_role_mask("protect")
        return DetectionResult(
            self._build_score_map(probabilities[self.model.get_role_mask("spray")]),
            self._build_score_map(probabilities[protect_mask]) if protect_mask.any() else None,
        )

    def detect_plants(self, image: Image, view: View, min_probability: float) -> list[PlantDetection]:
        probabilities = self.predict_cell_probabilities(image, view)
        class_names, (_, row_count, column_count) = list(self.model.roles), probabilities.shape
        return [
            PlantDetection(
                PlantAnnotation(
                    class_names[index],
                    (column / column_count, row / row_count, (column + 1) / column_count, (row + 1) / row_count),
                ),
                float(probabilities[index, row, column]),
            )
            for index, row, column in np.argwhere(probabilities >= min_probability).tolist()
        ]

    def _build_score_map(self, probabilities: NDArray[np.float32]) -> ScoreMap:
        scores = convert_to_scores(probabilities.max(0, initial=0), self.model.info.threshold)
        return scores.repeat(-(-SCORE_MAP_PX // scores.shape[0]), 0).repeat(-(-SCORE_MAP_PX // scores.shape[1]), 1)


def _split_image(image: Image, part_count: int, axis: int) -> list[Image]:
    length_px = image.shape[axis]
    starts = [length_px * index // part_count for index in range(part_count + 1)]
    slices = [slice(start, max(end, start + 1)) for start, end in pairwise(starts)]
    return [image[:, part_slice] if axis else image[part_slice] for part_slice in slices]


def _pool_logits(logits: NDArray[np.float32], row_count: int, column_count: int) -> NDArray[np.float32]:
    """Average the odds within each cell, so that one confident location marks the whole cell."""
    pixel_odds = np.exp(logits.clip(-MAX_LOGIT, MAX_LOGIT))
    odds = np.array(
        [cv2.resize(plane, (column_count, row_count), interpolation=cv2.INTER_AREA) for plane in pixel_odds]
    )
    return np.asarray(odds / (1 + odds), np.float32)


create_detector = TilesDetector
