"""Propagates the taps' classes to every plant segment, by Gaussian process regression on the teacher's embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import softmax

from sprayerd.learning.field_images import FieldImage
from sprayerd.learning.taps import CLASSES, CROP, GROUND, Tap
from sprayerd.learning.teacher import Teacher

FloatArray = NDArray[np.float32]

POOLING_SIGMA_CELLS = 3.5
NEIGHBOUR_COUNT, DIFFUSION_STEP_COUNT, DIFFUSION_FRACTION = 12, 3, 0.7
SEARCH_DIMENSION_COUNT, SEARCH_BATCH_SIZE = 64, 1024
KERNEL_SHARPNESS, NOISE_VARIANCE = 2.0, 0.1
LOGIT_SCALE = 6.0
# Most of a large canopy is crop, so a sample of it gets weak crop labels. Any similar tap outweighs them.
CANOPY_SAMPLE_COUNT, CANOPY_CELLS, CANOPY_LABEL, CANOPY_NOISE_VARIANCE = 200, 400, 0.6, 10.0


class EmbeddedImage(NamedTuple):
    image: FieldImage
    embeddings: FloatArray  # one row for each segment
    cell_counts: NDArray[np.intp]
    component_cell_counts: NDArray[np.intp]  # of the component that contains each segment


def embed_segments(image: FieldImage, teacher: Teacher) -> EmbeddedImage:
    """A segment's embedding is the mean over its cells and the nearby cells of the same component."""
    plant_mask, patch_mask = image.segment_map >= 0, image.patch_mask
    cells, segments = np.argwhere(plant_mask), image.segment_map[plant_mask]
    patch_embeddings = teacher.embed_patches(image.teacher_pixels, patch_mask)
    patch_indices = (patch_mask.cumsum().reshape(patch_mask.shape) - 1)[tuple(cells.T // 2)]
    segment_count, ones = image.segment_count, np.ones(len(cells), np.float32)
    sums = (
        sparse.coo_array((ones, (segments, patch_indices)), (segment_count, len(patch_embeddings))).tocsr()
        @ patch_embeddings
    )
    cell_counts = np.bincount(segments)
    centres = np.column_stack([np.bincount(segments, axis + 0.5) / cell_counts for axis in cells.T])
    components = np.zeros(segment_count, np.int32)
    components[segments] = image.component_map[plant_mask]
    tree = KDTree(centres)
    pairs = tree.sparse_distance_matrix(tree, 2.5 * POOLING_SIGMA_CELLS, output_type="ndarray")
    pairs = pairs[components[pairs["i"]] == components[pairs["j"]]]
    weights = np.exp(-0.5 * (pairs["v"] / POOLING_SIGMA_CELLS) ** 2).astype(np.float32)
    pooled = sparse.coo_array((weights, (pairs["i"], pairs["j"])), (segment_count, segment_count)).tocsr() @ sums
    return EmbeddedImage(
        image, _normalize_rows(pooled), cell_counts, np.bincount(image.component_map[plant_mask])[components]
    )


class PlantSegmentClassifier:
    """Segments are numbered consecutively across `images`."""

    def __init__(self, embedded_images: Sequence[EmbeddedImage]) -> None:
        self.images = [embedded.image for embedded in embedded_images]
        self.first_segments = np.cumsum([0, *(image.segment_count for image in self.images)])
        self.positions_by_index = {image.index: position for position, image in enumerate(self.images)}
        self.cell_counts = np.concatenate([embedded.cell_counts for embedded in embedded_images])
        embeddings = np.vstack([embedded.embeddings for embedded in embedded_images])
        self.embeddings = _diffuse_embeddings(_normalize_rows(embeddings - embeddings.mean(0)))
        plant_cell_counts = np.concatenate([embedded.component_cell_counts for embedded in embedded_images])
        weights = self.cell_counts * np.minimum(plant_cell_counts / CANOPY_CELLS, 1) ** 3
        self._canopy_segments = np.random.default_rng(0).choice(
            len(weights), CANOPY_SAMPLE_COUNT, p=weights / weights.sum()
        )

    def find_segment(self, tap: Tap) -> int | None:
        position = self.positions_by_index[tap.image_index]
        cell = self.images[position].find_plant_cell(tap)
        return None if cell is None else int(self.first_segments[position] + self.images[position].segment_map[cell])

    def locate_segment(self, segment: int, class_index: int) -> Tap:
        """Return a tap on the segment's most central cell."""
        position = int(np.searchsorted(self.first_segments, segment, "right")) - 1
        image = self.images[position]
        cells = np.argwhere(image.segment_map == segment - self.first_segments[position])
        cell = cells[np.linalg.norm(cells - cells.mean(0), axis=1).argmin()]
        y_px, x_px = ((cell + 0.5) / image.segment_map.shape * image.source_size_px[::-1]).round().tolist()
        return Tap(image.index, x_px, y_px, class_index)

    def predict_probabilities(self, taps: Sequence[Tap], has_crop_prior: bool = True) -> FloatArray:
        """Return segments × CLASSES. Taps that are not on a plant segment have no effect."""
        pairs = [(segment, tap.class_index) for tap in taps if (segment := self.find_segment(tap)) is not None]
        segments, class_indices = np.array(pairs, int).reshape(-1, 2).T
        labels, variances = np.eye(len(CLASSES))[class_indices], np.full(len(segments), NOISE_VARIANCE)
        if has_crop_prior:
            segments = np.concatenate([segments, self._canopy_segments])
            labels = np.vstack([labels, CANOPY_LABEL * np.eye(len(CLASSES))[[CROP] * CANOPY_SAMPLE_COUNT]])
            variances = np.concatenate([variances, np.full(CANOPY_SAMPLE_COUNT, CANOPY_NOISE_VARIANCE)])
        kernel = np.exp(KERNEL_SHARPNESS * (self.embeddings @ self.embeddings[segments].T - 1))
        logits = kernel @ (LOGIT_SCALE * np.linalg.solve(kernel[segments] + np.diag(variances), labels)).astype(
            np.float32
        )
        # A detected plant is ground only if it resembles a ground tap closely.
        logits[:, GROUND] = 2 * logits[:, GROUND] - LOGIT_SCALE
        return np.asarray(softmax(logits, axis=1), np.float32)

    def to_map(self, position: int, values: FloatArray) -> FloatArray:
        """Return the row of each mask cell of `images[position]`, given a row for each segment; 0 without a plant."""
        image_values = values[self.first_segments[position] : self.first_segments[position + 1]]
        padded = np.concatenate([image_values, np.zeros_like(values[:1])])
        return np.asarray(padded[self.images[position].segment_map], np.float32)


def find_neighbours(embeddings: FloatArray, neighbour_count: int) -> NDArray[np.intp]:
    """Return the indices of each row's most similar rows, itself included."""
    reduced = _normalize_rows(embeddings @ np.linalg.eigh(embeddings.T @ embeddings)[1][:, -SEARCH_DIMENSION_COUNT:])
    return np.vstack(
        [
            np.argpartition(-batch @ reduced.T, neighbour_count)[:, :neighbour_count].copy()
            for batch in np.split(reduced, range(SEARCH_BATCH_SIZE, len(reduced), SEARCH_BATCH_SIZE))
        ]
    )


def _normalize_rows(rows: FloatArray) -> FloatArray:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9), np.float32)


def _diffuse_embeddings(embeddings: FloatArray) -> FloatArray:
    """Average each row with its nearest neighbours, so that a tap reaches a whole cluster of similar plants."""
    count = len(embeddings)
    if count <= NEIGHBOUR_COUNT * len(CLASSES):
        return embeddings
    neighbours = find_neighbours(embeddings, NEIGHBOUR_COUNT)
    edges = np.ones(neighbours.size, np.float32), (np.arange(count).repeat(NEIGHBOUR_COUNT), neighbours.ravel())
    adjacency = sparse.coo_array(edges, (count, count)).tocsr()
    adjacency += adjacency.T
    diffused, degrees = embeddings, adjacency.sum(1)[:, None]
    for _ in range(DIFFUSION_STEP_COUNT):
        diffused = (1 - DIFFUSION_FRACTION) * embeddings + DIFFUSION_FRACTION * (adjacency @ diffused) / degrees
    return _normalize_rows(diffused)
