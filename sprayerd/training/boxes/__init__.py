"""Training for `boxes`."""

from collections.abc import Mapping

import numpy as np
import torch

from sprayerd.detectors.boxes import BoxesDetector
from sprayerd.detectors.model.metadata import ModelInfo
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.model.writer import write_model
from sprayerd.errors import SprayerError
from sprayerd.evaluation.boxes import detect_plants, evaluate_boxes, tally_detections
from sprayerd.evaluation.image_detection import complete_roles
from sprayerd.evaluation.report import list_classes_with_role
from sprayerd.training.backbones import DEFAULT_BACKBONE, FeatureMapBackbone, create_adamw
from sprayerd.training.boxes.anchors import build_default_anchors, fit_anchors
from sprayerd.training.boxes.fitting import (
    compute_class_weights,
    export_faster_rcnn,
    get_box_sizes_px,
    make_batch_sampler,
)
from sprayerd.training.boxes.network import FasterRcnn
from sprayerd.training.common_steps import assign_plant_roles, load_training_dataset, open_temporary_model
from sprayerd.training.field_summaries import add_field_summary
from sprayerd.training.loop import TrainingSpec, console, fit_network
from sprayerd.training.samples import DetectionSample, DetectionSampleLoader, crop_randomly
from sprayerd.training.settings import TrainingSettings
from sprayerd.training.thresholds import select_threshold

STEP_COUNT = 3000
PAPER_STEP_COUNT = 30_000
PAPER_BACKBONE = "resnet50.a1_in1k"
BATCH_SIZE = 8
SHORT_SIDE_PX = 400
CROP_SIDE_PX = 256


def train_model(settings: TrainingSettings) -> Mapping[str, object]:
    dataset = load_training_dataset(settings)
    if dataset.train[0].label:
        raise SprayerError("boxes requires bounding boxes, which class directories lack. Try hash or tiles.")
    roles = assign_plant_roles(dataset.classes, settings)
    loader = DetectionSampleLoader(dataset.train, list(roles), SHORT_SIDE_PX)
    anchors_px = (
        fit_anchors(get_box_sizes_px(loader), settings.paper) if settings.fit_anchors else build_default_anchors()
    )
    console.print("Anchors, in pixels: " + ", ".join(f"{width:.0f}×{height:.0f}" for width, height in anchors_px))
    backbone_name = settings.backbone or (PAPER_BACKBONE if settings.paper else DEFAULT_BACKBONE)
    channel_count = 256 if settings.paper else 64
    backbone = FeatureMapBackbone(backbone_name, settings.pretrained, channel_count)
    if settings.pretrained and not settings.paper:
        backbone.freeze_first_layers()
    network = FasterRcnn(backbone, channel_count, len(roles), anchors_px, settings.dual_nms, settings.paper)

    crop_side_px = loader.short_side_px if settings.paper else min(CROP_SIDE_PX, loader.short_side_px)
    class_weights = compute_class_weights(loader)
    weights_by_class = dict(zip(roles, class_weights.tolist(), strict=True))
    image_weights = np.array(
        [max((weights_by_class.get(label, 1) for label in image.labels), default=1) for image in loader.images]
    )

    def sample_crop(rng: np.random.Generator) -> DetectionSample:
        index = int(rng.choice(len(image_weights), p=image_weights / image_weights.sum()))
        return crop_randomly(loader.load_sample(index), (crop_side_px, crop_side_px), rng)

    sample_batch = make_batch_sampler(sample_crop, settings.batch or BATCH_SIZE, class_weights)
    if settings.paper:
        sgd = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9, weight_decay=0.001)
        spec = TrainingSpec(PAPER_STEP_COUNT, sample_batch, network.compute_loss, sgd)
    else:
        spec = TrainingSpec(STEP_COUNT, sample_batch, network.compute_loss, create_adamw(network))
    fit_network(network, spec, settings)

    graph = export_faster_rcnn(network, loader)
    info = ModelInfo(
        method="boxes",
        classes=roles,
        input_size=loader.size_px,
        m_per_px=settings.m_per_px and settings.m_per_px / loader.scale_factor,
        training_data=settings.attribution,
    )
    with open_temporary_model(graph, info) as model:
        detections = detect_plants(BoxesDetector(model), dataset.val)
    weed_classes = list_classes_with_role(roles, "spray")
    threshold = select_threshold(
        lambda candidate: tally_detections(detections, candidate).compute_weed_metrics(weed_classes)["f1"]
    )
    write_model(graph, info.model_copy(update={"threshold": threshold}), settings.output_path)
    add_field_summary(settings.output_path, dataset.train)
    detector = BoxesDetector(Model(settings.output_path))
    metrics = evaluate_boxes(detector, dataset.val, complete_roles(dataset.val, roles)).metrics
    return {"threshold": threshold, **metrics}
