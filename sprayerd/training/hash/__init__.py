"""Training for `hash`: a classifier with a hash layer, then a gallery of the training plants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sprayerd.datasets.plant_images import extract_plant_images
from sprayerd.datasets.reader import Dataset
from sprayerd.detectors.detector import Image
from sprayerd.detectors.gallery import GALLERY_KEY, Gallery
from sprayerd.detectors.hash import HashDetector, HashExtras, extract_features
from sprayerd.detectors.model.metadata import ModelInfo, Role
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.detectors.model.roles import assign_roles
from sprayerd.detectors.model.writer import write_model
from sprayerd.detectors.plant_detections import resize_to
from sprayerd.errors import SprayerError
from sprayerd.evaluation.hash import evaluate_hash
from sprayerd.evaluation.image_detection import complete_roles
from sprayerd.training.augment import augment_lighting, build_crop_matrix, warp_image
from sprayerd.training.backbones import DEFAULT_BACKBONE, build_pooled_backbone
from sprayerd.training.common_steps import load_training_dataset, open_temporary_model, print_roles
from sprayerd.training.export import export_to_onnx
from sprayerd.training.field_summaries import add_field_summary
from sprayerd.training.hash.network import PAPER_FEATURE_COUNT, SIDE_PX, HashNetwork, build_paper_backbone
from sprayerd.training.loop import TrainingSpec, console, fit_network
from sprayerd.training.settings import TrainingSettings

STEP_COUNT = 1000
PAPER_STEP_COUNT = 10_000
BATCH_SIZE = 32
DEFAULT_BIT_COUNT = 128
CROP_PX = 160  # the default network trains on random crops, which is faster and equally accurate
MAX_IMAGES_PER_CLASS = 5000
KNOWN_QUANTILE = 0.98  # of the distances of correctly classified validation plants; sets unknown_distance
MIN_UNKNOWN_DISTANCE = 0.05


def train_model(settings: TrainingSettings) -> Mapping[str, object]:
    dataset = load_training_dataset(settings)
    if len(dataset.classes) < 2:
        raise SprayerError(f"hash needs two classes or more, and the data has only {dataset.classes[0]}. Try tiles.")
    roles = assign_roles(dataset.classes, settings.spray, settings.protect)
    print_roles(roles)
    images, labels = load_training_crops(dataset)
    return export_hash_model(train_hash_network(images, labels, settings), images, labels, dataset, settings, roles)


def load_training_crops(dataset: Dataset) -> tuple[list[Image], list[int]]:
    images: list[Image] = []
    labels: list[int] = []
    class_counts = [0] * len(dataset.classes)
    shuffled = [dataset.train[index] for index in np.random.default_rng(0).permutation(len(dataset.train))]
    for plant_image in extract_plant_images(shuffled, SIDE_PX):
        label = dataset.classes.index(plant_image.label)
        class_counts[label] += 1
        if class_counts[label] <= MAX_IMAGES_PER_CLASS:
            images.append(resize_to(plant_image.image, (SIDE_PX, SIDE_PX)))
            labels.append(label)
    return images, labels


def train_hash_network(images: Sequence[Image], labels: Sequence[int], settings: TrainingSettings) -> HashNetwork:
    use_paper_network = settings.paper and not settings.backbone
    backbone_name = settings.backbone or DEFAULT_BACKBONE
    backbone, feature_count = (
        (build_paper_backbone(), PAPER_FEATURE_COUNT)
        if use_paper_network
        else build_pooled_backbone(backbone_name, settings.pretrained, SIDE_PX)
    )
    bit_count = DEFAULT_BIT_COUNT if settings.bits is None else settings.bits
    network = HashNetwork(backbone, feature_count, bit_count, max(labels) + 1, use_paper_network)
    crop_px = CROP_PX if backbone_name == DEFAULT_BACKBONE and not use_paper_network else SIDE_PX
    # Square-root sampling: rare classes are oversampled, but remain less frequent than common ones.
    weights = 1 / np.sqrt(np.bincount(labels))[labels]

    def sample_batch(rng: np.random.Generator) -> list[NDArray[Any]]:
        indices = rng.choice(len(images), settings.batch or BATCH_SIZE, p=weights / weights.sum())
        return [
            np.stack([crop_randomly(images[int(index)], crop_px, rng) for index in indices]),
            np.take(labels, indices),
        ]

    def compute_loss(batch: Tensor, targets: Tensor) -> Tensor:
        logits = network.compute_logits(network.extract_features(batch))
        return functional.cross_entropy(logits, targets, label_smoothing=0.05)

    learning_rate = (
        1e-4 if use_paper_network else 1e-3 if backbone_name == DEFAULT_BACKBONE or not settings.pretrained else 3e-5
    )
    head = [weight for key, weight in network.named_parameters() if not key.startswith("backbone")]
    groups = [
        {"params": backbone.parameters(), "lr": learning_rate / 2},
        {"params": head, "lr": max(learning_rate, 3e-4)},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    step_count = PAPER_STEP_COUNT if settings.paper else STEP_COUNT
    spec = TrainingSpec(step_count, sample_batch, compute_loss, optimizer, average_weights=not use_paper_network)
    fit_network(network, spec, settings)
    return network


def crop_randomly(image: Image, side_px: int, rng: np.random.Generator) -> Image:
    scale_factors = np.exp(rng.uniform(-0.35, 0.2) + rng.normal(0, 0.06, 2)) * (int(rng.choice([-1, 1])), 1)
    centre_px = SIDE_PX * rng.uniform(0.4, 0.6, 2)
    matrix = build_crop_matrix(centre_px, (side_px, side_px), tuple(scale_factors), rng.uniform(0, 2 * np.pi))
    cropped = warp_image(image, matrix, (side_px, side_px), reflect_border=True)
    return augment_lighting(cropped, rng) if rng.random() < 0.7 else cropped


def export_hash_model(
    network: HashNetwork,
    images: Sequence[Image],
    labels: Sequence[int],
    dataset: Dataset,
    settings: TrainingSettings,
    roles: dict[str, Role] | None = None,
) -> Mapping[str, object]:
    graph = export_to_onnx(network, [np.stack(images[:2]), np.stack(images[:1])], {0: "plants"})
    console.print(f"Building a gallery of {len(images)} plants.")
    features, codes = extract_features(OnnxSession(graph.SerializeToString(), "the exported network"), images, SIDE_PX)
    gallery = {GALLERY_KEY: Gallery.from_features(features, codes, labels).to_base64()}
    roles = roles or assign_roles(dataset.classes, settings.spray, settings.protect)

    def build_model_info(unknown_distance: float) -> ModelInfo:
        extras = HashExtras(side_px=SIDE_PX, unknown_distance=unknown_distance).model_dump()
        size_px = (SIDE_PX, SIDE_PX)
        return ModelInfo(
            method="hash", classes=roles, input_size=size_px, training_data=settings.attribution, extras=extras
        )

    targets = [label for labelled_image in dataset.val for label in labelled_image.labels]
    with open_temporary_model(graph, build_model_info(2), gallery) as model:
        matches = HashDetector(model).match_images(
            plant_image.image for plant_image in extract_plant_images(dataset.val, SIDE_PX)
        )
    distances = [match.distance for match, target in zip(matches, targets, strict=True) if match.label == target]
    unknown_distance = max(MIN_UNKNOWN_DISTANCE, float(np.quantile(distances or [0], KNOWN_QUANTILE, method="higher")))
    write_model(graph, build_model_info(unknown_distance), settings.output_path, gallery)
    add_field_summary(settings.output_path, dataset.train)
    detector = HashDetector(Model(settings.output_path))
    return evaluate_hash(detector, dataset.val, complete_roles(dataset.val, roles)).metrics
