"""Training for `stems`. Only seedling detection is learned; stem localisation is rule-based."""

from collections.abc import Mapping, Sequence

import numpy as np

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation
from sprayerd.datasets.images import read_image
from sprayerd.detectors.boxes import BoxesDetector
from sprayerd.detectors.detector import View
from sprayerd.detectors.model.metadata import ModelInfo, Role
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.model.roles import ALL_CLASSES, apply_role_options, infer_roles, prompt_for_roles
from sprayerd.detectors.model.writer import write_model
from sprayerd.detectors.plant_detections import resize_to
from sprayerd.detectors.regions import find_plant_regions
from sprayerd.detectors.stems import STEM_CLASS, StemsDetector
from sprayerd.errors import SprayerError
from sprayerd.evaluation.boxes import compute_plant_metrics, detect_plants
from sprayerd.evaluation.report import FULL_IMAGE_BOX
from sprayerd.evaluation.stems import evaluate_stems, tally_seedlings
from sprayerd.training.backbones import DEFAULT_BACKBONE, FeatureMapBackbone, create_adamw
from sprayerd.training.boxes.anchors import fit_anchors
from sprayerd.training.boxes.fitting import (
    compute_class_weights,
    export_faster_rcnn,
    get_box_sizes_px,
    make_batch_sampler,
)
from sprayerd.training.boxes.network import FasterRcnn
from sprayerd.training.common_steps import load_training_dataset, open_temporary_model, print_roles
from sprayerd.training.field_summaries import add_field_summary
from sprayerd.training.loop import TrainingSpec, fit_network
from sprayerd.training.samples import DetectionSample, DetectionSampleLoader, crop_randomly
from sprayerd.training.settings import TrainingSettings
from sprayerd.training.stems.pyramid import PyramidBackbone
from sprayerd.training.thresholds import select_threshold

STEP_COUNT = 800
PAPER_EPOCH_COUNT = 51
BATCH_SIZE = 8
SHORT_SIDE_PX = 192
CHANNEL_COUNT = 64
SEEDLING_HEIGHT_M = 0.3  # assumed image height; sets the scale for merging leaves into one region


def train_model(settings: TrainingSettings) -> Mapping[str, object]:
    dataset = load_training_dataset(settings)
    roles = assign_seedling_roles(dataset.classes, settings)
    print_roles(roles)
    has_image_labels = dataset.train[0].label is not None
    images = [add_seedling_box(image, roles) for image in dataset.train] if has_image_labels else dataset.train
    loader = DetectionSampleLoader(images, list(roles), SHORT_SIDE_PX)
    use_paper_network = settings.paper and not settings.backbone
    backbone_name = settings.backbone or DEFAULT_BACKBONE
    backbone = (
        PyramidBackbone(CHANNEL_COUNT)
        if use_paper_network
        else FeatureMapBackbone(backbone_name, settings.pretrained, CHANNEL_COUNT)
    )
    anchors_px = fit_anchors(get_box_sizes_px(loader), use_paper_settings=False)
    network = FasterRcnn(backbone, CHANNEL_COUNT, len(roles), anchors_px, dual_nms=True, use_paper_settings=False)

    def sample_crop(rng: np.random.Generator) -> DetectionSample:
        if not has_image_labels:
            return crop_randomly(loader.load_random_sample(rng), loader.size_px, rng, keep_upright=True)
        width_px, height_px = loader.size_px
        return crop_randomly(concatenate_samples(loader, rng), (2 * width_px, height_px), rng, keep_upright=True)

    batch_size = settings.batch or BATCH_SIZE
    step_count = PAPER_EPOCH_COUNT * -(-len(images) // batch_size) if settings.paper else STEP_COUNT
    sample_batch = make_batch_sampler(sample_crop, batch_size, compute_class_weights(loader))
    fit_network(network, TrainingSpec(step_count, sample_batch, network.compute_loss, create_adamw(network)), settings)

    graph = export_faster_rcnn(network, loader)
    # m_per_px is unset: upright plants are not at the ground plane's distance.
    info = ModelInfo(
        method="stems",
        classes=roles,
        input_size=loader.size_px,
        training_data=settings.attribution,
    )
    with open_temporary_model(graph, info) as model:
        detections = detect_plants(BoxesDetector(model), dataset.val)
    threshold = select_threshold(
        lambda candidate: compute_f2_score(**compute_plant_metrics(tally_seedlings(detections, list(roles), candidate)))
    )
    write_model(graph, info.model_copy(update={"threshold": threshold}), settings.output_path)
    add_field_summary(settings.output_path, dataset.train)
    return {"threshold": threshold, **evaluate_stems(StemsDetector(Model(settings.output_path)), dataset.val).metrics}


def compute_f2_score(precision: float, recall: float, **_: float) -> float:
    """Weight recall above precision: a false negative is sprayed, and a false positive only skips a small area."""
    return 5 * precision * recall / max(4 * precision + recall, 1e-9)


def assign_seedling_roles(classes: Sequence[str], settings: TrainingSettings) -> dict[str, Role]:
    """The crop is protected unless --spray names it. Other classes are background, unless there is no crop."""
    classes = [name for name in classes if name.casefold() != STEM_CLASS]
    if option_names := {name.casefold() for name in settings.spray + settings.protect}:
        roles = apply_role_options(classes, settings.spray, settings.protect)
        roles = {
            name: role for name, role in roles.items() if not option_names.isdisjoint((name.casefold(), ALL_CLASSES))
        }
    else:
        roles = infer_roles(classes)
        roles |= prompt_for_roles([name for name in classes if name not in roles])
        if "protect" in roles.values():
            roles = {name: role for name, role in roles.items() if role == "protect"}
    if not (roles := {name: roles[name] for name in classes if roles.get(name, "ignore") != "ignore"}):
        raise SprayerError(f"name the seedlings' class with --protect. The classes are: {', '.join(classes)}.")
    return roles


def add_seedling_box(labelled_image: LabelledImage, roles: Mapping[str, Role]) -> LabelledImage:
    """Annotate an image from a class directory with the box of its largest green region, if its class has a role."""
    if labelled_image.label is None or labelled_image.label not in roles:
        return LabelledImage(labelled_image.path)
    image = read_image(labelled_image.path, SHORT_SIDE_PX)
    regions = find_plant_regions(image, View(SEEDLING_HEIGHT_M / len(image)))
    return LabelledImage(
        labelled_image.path, (PlantAnnotation(labelled_image.label, regions[0].box if regions else FULL_IMAGE_BOX),)
    )


def concatenate_samples(loader: DetectionSampleLoader, rng: np.random.Generator) -> DetectionSample:
    """Join three single-plant images horizontally, since a frame contains several plants."""
    samples, (width_px, _) = [loader.load_random_sample(rng) for _ in range(3)], loader.size_px
    boxes = [
        sample.boxes_px * (np.divide(loader.size_px, sample.image.shape[1::-1]).tolist() * 2)
        + (index * width_px, 0) * 2
        for index, sample in enumerate(samples)
    ]
    image = np.hstack([resize_to(sample.image, loader.size_px) for sample in samples])
    return DetectionSample(image, np.concatenate(boxes), np.concatenate([sample.labels for sample in samples]))
