"""Training, quantization and export of a `dense` model."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import onnx

from sprayerd.datasets.annotations import LabelledImage, list_classes
from sprayerd.datasets.class_names import is_ground
from sprayerd.datasets.directory import DatasetDirectory
from sprayerd.datasets.images import read_oriented_size_px
from sprayerd.datasets.reader import Dataset
from sprayerd.detectors.dense import MAX_STRIDE_PX, DenseDetector, DenseExtras
from sprayerd.detectors.detector import View
from sprayerd.detectors.model.field_summary import summarize_field
from sprayerd.detectors.model.metadata import CPU_GRAPH_KEY, ModelInfo
from sprayerd.detectors.model.writer import write_model
from sprayerd.errors import SprayerError
from sprayerd.training.common_steps import assign_plant_roles, load_training_dataset, open_temporary_model
from sprayerd.training.dense.distillation import BATCH_SIZE, train_distilled_network
from sprayerd.training.dense.graphs import export_float_graph, quantize_graph
from sprayerd.training.dense.lanes import LaneAreas
from sprayerd.training.dense.network import DenseNetwork
from sprayerd.training.dense.patches import PATCH_PX, PatchSampler
from sprayerd.training.dense.samples import load_samples
from sprayerd.training.dense.sampling import BALANCED_POLICY
from sprayerd.training.dense.tuning import MIN_FALLOW_WEED_AREA_M2, tune_operating_point
from sprayerd.training.settings import TrainingSettings

# Images are downsampled to LONGER_SIDE_PX, unless their ground sample distance would exceed MAX_M_PER_PX.
LONGER_SIDE_PX = 512
MAX_M_PER_PX = 0.0025
CALIBRATION_BATCH_COUNT = 24
FALLOW_CLASS = "plant"


def compute_training_sizes(
    images: Sequence[LabelledImage], m_per_px: float | None
) -> tuple[dict[LabelledImage, tuple[int, int]], float | None]:
    """Return the training size of each image and the resulting ground sample distance."""
    sizes = np.array([read_oriented_size_px(labelled_image.path) for labelled_image in images])
    median_side_px = float(np.median(sizes.max(1)))
    scale_factor = min(1, max(LONGER_SIDE_PX / median_side_px, (m_per_px or 0) / MAX_M_PER_PX))
    # Without m_per_px, assume that all images cover the same ground area.
    scale_factors = scale_factor if m_per_px else scale_factor * median_side_px / sizes.max(1, keepdims=True)
    scaled_sizes = np.rint(sizes * scale_factors).clip(1).astype(int).tolist()
    sizes_px = {
        labelled_image: (width, height) for labelled_image, (width, height) in zip(images, scaled_sizes, strict=True)
    }
    return sizes_px, m_per_px and round(m_per_px / scale_factor, 7)


def merge_plant_classes(dataset: Dataset, settings: TrainingSettings) -> Dataset:
    if settings.spray or settings.protect:
        raise SprayerError("--fallow sprays every plant, so it cannot be combined with --spray or --protect")
    names = {name.casefold(): FALLOW_CLASS for name in list_classes(dataset.train + dataset.val) if not is_ground(name)}
    train, val = (tuple(image.rename_labels(names) for image in split) for split in (dataset.train, dataset.val))
    return replace(dataset, train=train, val=val, classes=(FALLOW_CLASS,))


def list_unlabelled_images(settings: TrainingSettings) -> list[LabelledImage]:
    if settings.unlabelled_path is None:
        return []
    if not (paths := DatasetDirectory(settings.unlabelled_path).images):
        raise SprayerError(f"--unlabelled: {settings.unlabelled_path} contains no images")
    return [LabelledImage(path) for path in sorted(paths)]


def train_model(settings: TrainingSettings) -> dict[str, float]:
    dataset = load_training_dataset(settings)
    if settings.fallow:
        dataset = merge_plant_classes(dataset, settings)
    roles = assign_plant_roles(
        dataset.classes, replace(settings, spray=(FALLOW_CLASS,)) if settings.fallow else settings
    )
    is_weed = np.array([False, *(role == "spray" for role in roles.values())])
    for name, images in (("training", dataset.train), ("validation", dataset.val)):
        if not any(roles.get(plant.label) == "spray" for labelled_image in images for plant in labelled_image.plants):
            raise SprayerError(
                f"dense needs weeds outlined or boxed, and the {name} images have none. "
                "For one directory of images per class, train hash or tiles."
            )
    groups = (dataset.train, dataset.val, list_unlabelled_images(settings))
    sizes_px, m_per_px = compute_training_sizes(list(chain(*groups)), settings.m_per_px)
    samples = iter(load_samples(sizes_px, list(roles), settings.output_path.parent))
    training_samples, validation_samples, unlabelled_samples = (list(islice(samples, len(group))) for group in groups)
    patch_sampler = PatchSampler(training_samples, is_weed, settings.output_path.parent, settings.fallow)
    network = train_distilled_network(patch_sampler, [sample.image for sample in unlabelled_samples], settings)

    graph, extra_metadata = export_graphs(network, patch_sampler, settings.seed)
    median_size_px = sorted(sizes_px.values(), key=max)[len(sizes_px) // 2]
    info = ModelInfo(
        method="dense", classes=roles, input_size=median_size_px, m_per_px=m_per_px, training_data=settings.attribution
    )
    # A teacher finds plants in any field, but it can tell crop from weed only in fields like its labelled ones.
    familiar_samples = training_samples + unlabelled_samples if settings.fallow else training_samples
    with open_temporary_model(graph, info, extra_metadata) as model:
        detector, view = DenseDetector(model), View(m_per_px or MAX_M_PER_PX)
        probabilities = [detector.predict_class_probabilities(sample.image, view) for sample in validation_samples]
        field_summary = summarize_field(
            partial(detector.describe_field, view=view), [sample.image for sample in familiar_samples]
        )
    min_weed_area_px = MIN_FALLOW_WEED_AREA_M2 / view.m_per_px**2 if settings.fallow else 0
    soil_weight, threshold, metrics = tune_operating_point(
        [LaneAreas(sample, is_weed, min_weed_area_px) for sample in validation_samples],
        probabilities,
        is_weed,
        settings.fallow,
    )
    extras = DenseExtras(soil_weight=soil_weight).model_dump()
    info = info.model_copy(update={"threshold": threshold, "extras": extras, "field_summary": field_summary})
    write_model(graph, info, settings.output_path, extra_metadata)
    return {"threshold": threshold, **extras} | {
        name: round(fraction, 4) for name, fraction in metrics._asdict().items()
    }


def export_graphs(
    network: DenseNetwork, patch_sampler: PatchSampler, seed: int
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Return the floating-point graph, and the metadata entry that holds the 8-bit one."""
    rng = np.random.default_rng(seed)
    batches = [
        patch_sampler.sample_batch(rng, BATCH_SIZE, BALANCED_POLICY)[0].reshape(1, -1, PATCH_PX, 4)
        for _ in range(CALIBRATION_BATCH_COUNT)
    ]
    graph = export_float_graph(network, [batches[0], batches[1][:, :PATCH_PX, :MAX_STRIDE_PX].copy()])
    return graph, {CPU_GRAPH_KEY: base64.b64encode(quantize_graph(graph, batches).SerializeToString()).decode()}
