"""Training for `tiles`, in one pass or cell by cell."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from sprayerd.datasets.annotations import LabelledImage
from sprayerd.datasets.cells import CLEAN, UNSCORED, WEEDY, compute_cell_labels
from sprayerd.detectors.model.metadata import ModelInfo
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.model.writer import write_model
from sprayerd.detectors.plant_detections import STRIDE_PX, resize_to
from sprayerd.detectors.tiles import DEFAULT_GRID, MAX_LOGIT, TilesDetector, TilesExtras
from sprayerd.evaluation.image_detection import complete_roles
from sprayerd.evaluation.tiles import evaluate_tiles, score_grids
from sprayerd.training.augment import augment_lighting
from sprayerd.training.backbones import DEFAULT_BACKBONE, FeatureMapBackbone, build_pooled_backbone, create_adamw
from sprayerd.training.common_steps import assign_plant_roles, load_training_dataset, open_temporary_model
from sprayerd.training.export import export_to_onnx
from sprayerd.training.field_summaries import add_field_summary
from sprayerd.training.loop import TrainingSpec, fit_network
from sprayerd.training.samples import DetectionSample, DetectionSampleLoader, crop_randomly
from sprayerd.training.settings import TrainingSettings
from sprayerd.training.thresholds import select_f1_threshold

STEP_COUNT = 1000
SHORT_SIDE_PX = 416
CROP_SIDE_PX = 256
CELL_SIZES = ((2, 2), (4, 4), (4, 2))  # in feature map cells; training on several sizes supports any grid
CELL_PX = 96
PAPER_CELL_PX = 224
PAPER_BACKBONE = "googlenet"
CHANNEL_COUNT = 64
MOSAIC_CELLS_PER_SIDE = 3

Example = list[NDArray[Any]]  # an image, then a classes × rows × columns label array for each grid


def train_model(settings: TrainingSettings) -> Mapping[str, object]:
    dataset = load_training_dataset(settings)
    roles = assign_plant_roles(dataset.classes, settings)
    classes, (row_count, column_count) = list(roles), settings.grid or DEFAULT_GRID
    cell_by_cell = settings.cell_by_cell or settings.paper
    cell_px = PAPER_CELL_PX if settings.paper else CELL_PX
    backbone_name = settings.backbone or (PAPER_BACKBONE if settings.paper else DEFAULT_BACKBONE)

    sample_example: Callable[[np.random.Generator], Example]
    if dataset.train[0].label:
        loader = DetectionSampleLoader(dataset.train, classes, cell_px)
        sample_example = partial(build_mosaic_example, loader, cell_px, 1 if cell_by_cell else MOSAIC_CELLS_PER_SIDE)
        size_px = (column_count * cell_px, row_count * cell_px)
        scale_factor = cell_px / loader.short_side_px * loader.scale_factor
    elif cell_by_cell:
        loader = DetectionSampleLoader(dataset.train, classes, row_count * cell_px)
        sample_example = partial(build_single_cell_example, loader, row_count, column_count, cell_px)
        size_px, scale_factor = loader.size_px, loader.scale_factor
    else:
        loader = DetectionSampleLoader(dataset.train, classes, SHORT_SIDE_PX)
        sample_example = partial(build_multi_cell_example, loader)
        size_px, scale_factor = loader.size_px, loader.scale_factor

    if cell_by_cell:
        backbone, feature_count = build_pooled_backbone(backbone_name, settings.pretrained, cell_px)
        network = nn.Sequential(backbone, nn.Linear(feature_count, len(classes)), nn.Unflatten(1, (len(classes), 1, 1)))
    else:
        network = nn.Sequential(
            FeatureMapBackbone(backbone_name, settings.pretrained, CHANNEL_COUNT),
            nn.Conv2d(CHANNEL_COUNT, len(classes), 1),
        )
    batch_size = settings.batch or (64 if cell_by_cell else 12)

    def sample_batch(rng: np.random.Generator) -> list[NDArray[Any]]:
        return [np.stack(arrays) for arrays in zip(*(sample_example(rng) for _ in range(batch_size)), strict=True)]

    def compute_loss(images: Tensor, *grids: Tensor) -> Tensor:
        odds = network(images).float().clamp(-MAX_LOGIT, MAX_LOGIT).exp()
        return torch.stack([compute_grid_loss(odds, labels) for labels in grids]).mean()

    sgd = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    optimizer = sgd if settings.paper else create_adamw(network)
    fit_network(network, TrainingSpec(STEP_COUNT, sample_batch, compute_loss, optimizer), settings)

    frames = [resize_to(loader.load_sample(0).image, size)[None] for size in (size_px, (cell_px, cell_px))]
    cells = [frames[1], np.concatenate([frames[1], frames[1][:, ::-1]])]
    dynamic_axes = {0: "pictures"} if cell_by_cell else {0: "pictures", 1: "height", 2: "width"}
    graph = export_to_onnx(network, cells if cell_by_cell else [frames[0], cells[1]], dynamic_axes)
    info = ModelInfo(
        method="tiles",
        classes=roles,
        input_size=size_px,
        m_per_px=settings.m_per_px and settings.m_per_px / scale_factor,
        training_data=settings.attribution,
        extras=TilesExtras(
            rows=row_count, columns=column_count, cell_px=cell_px, cell_by_cell=cell_by_cell
        ).model_dump(),
    )
    with open_temporary_model(graph, info) as model:
        threshold = choose_threshold(model, dataset.val)
    write_model(graph, info.model_copy(update={"threshold": threshold}), settings.output_path)
    add_field_summary(settings.output_path, dataset.train)
    detector = TilesDetector(Model(settings.output_path))
    metrics = evaluate_tiles(detector, dataset.val, complete_roles(dataset.val, roles)).metrics
    return {"threshold": threshold, **metrics}


def compute_grid_loss(odds: Tensor, labels: Tensor) -> Tensor:
    logits = functional.adaptive_avg_pool2d(odds, (labels.shape[2], labels.shape[3])).log()
    is_scored = labels != UNSCORED
    losses = functional.binary_cross_entropy_with_logits(logits, (labels == WEEDY).float(), reduction="none")
    return (losses * is_scored).sum() / is_scored.sum().clamp(min=1)


def compute_grid_labels(
    sample: DetectionSample, class_count: int, row_count: int, column_count: int
) -> NDArray[np.int8]:
    boxes = sample.boxes_px / (sample.image.shape[1::-1] * 2)
    return np.stack(
        [compute_cell_labels(boxes[sample.labels == index], row_count, column_count) for index in range(class_count)]
    )


def build_multi_cell_example(loader: DetectionSampleLoader, rng: np.random.Generator) -> Example:
    side_px = min(CROP_SIDE_PX, loader.short_side_px // (4 * STRIDE_PX) * 4 * STRIDE_PX)
    sample, map_side = crop_randomly(loader.load_random_sample(rng), (side_px, side_px), rng), side_px // STRIDE_PX
    grids = [
        compute_grid_labels(sample, len(loader.classes), map_side // cell_height, map_side // cell_width)
        for cell_height, cell_width in CELL_SIZES
    ]
    return [sample.image, *grids]


def build_single_cell_example(
    loader: DetectionSampleLoader, row_count: int, column_count: int, cell_px: int, rng: np.random.Generator
) -> Example:
    sample = loader.load_random_sample(rng)
    size_px = (max(2, sample.image.shape[1] // column_count), max(2, sample.image.shape[0] // row_count))
    sample = crop_randomly(sample, size_px, rng)
    return [resize_to(sample.image, (cell_px, cell_px)), compute_grid_labels(sample, len(loader.classes), 1, 1)]


def build_mosaic_example(
    loader: DetectionSampleLoader, cell_px: int, cells_per_side: int, rng: np.random.Generator
) -> Example:
    """Tile single-cell images into a mosaic. They are not cropped, since the weed's position is unknown."""
    indices = rng.integers(len(loader.images), size=(cells_per_side, cells_per_side)).tolist()

    def load_augmented_cell(index: int) -> NDArray[np.uint8]:
        rotated = np.rot90(resize_to(loader.load_sample(index).image, (cell_px, cell_px)), int(rng.integers(4)))
        return augment_lighting(np.ascontiguousarray(rotated[:: rng.choice([-1, 1])]), rng)

    class_names = np.array([[loader.images[index].label for index in row] for row in indices])
    labels = np.where(class_names == np.reshape(loader.classes, (-1, 1, 1)), WEEDY, CLEAN).astype(np.int8)
    return [np.vstack([np.hstack([load_augmented_cell(index) for index in row]) for row in indices]), labels]


def choose_threshold(model: Model, images: Sequence[LabelledImage]) -> float:
    grids = score_grids(TilesDetector(model), images, complete_roles(images, model.roles))
    labels = np.concatenate([grid.labels.ravel() for grid in grids])
    max_probabilities = np.concatenate([grid.probabilities.max(0).ravel() for grid in grids])
    return select_f1_threshold(max_probabilities[labels != UNSCORED], labels[labels != UNSCORED] == WEEDY)
