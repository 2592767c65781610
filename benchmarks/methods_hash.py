"""`hash` with each code length and tie rule, and with one species left out of training and then enrolled.

    python -m benchmarks.methods_hash DATA OUT [--paper] [--steps N] [--leave-out SPECIES]

The backbone is trained once, as `sprayerd train hash` does it, and kept in OUT. Each code length then gets a new hash
layer, fitted on that backbone's features, and its own exported file.
"""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from sprayerd.config.detector import DetectorConfig, HashConfig
from sprayerd.datasets.annotations import LabelledImage
from sprayerd.datasets.reader import Dataset, read_dataset
from sprayerd.detectors.factory import open_detector
from sprayerd.evaluation.scoring import evaluate_detector
from sprayerd.training.gallery_enrollment import enroll_species
from sprayerd.training.hash import export_hash_model, load_training_crops, train_hash_network
from sprayerd.training.hash.network import HashNetwork
from sprayerd.training.loop import get_checkpoint_path
from sprayerd.training.settings import TrainingSettings

CODE_LENGTHS = (0, 48, 64, 128, 256)
ENROLLMENT_IMAGE_COUNT = 10
ENROLLMENT_COUNT = 5


def train_network(dataset: Dataset, settings: TrainingSettings) -> HashNetwork:
    weights = settings.output_path.with_suffix(".pt")
    if not weights.exists():
        torch.manual_seed(settings.seed)
        torch.save(train_hash_network(*load_training_crops(dataset), settings), weights)
        get_checkpoint_path(settings).unlink()
    network: HashNetwork = torch.load(weights, weights_only=False)
    if not settings.output_path.exists():
        export_hash_model(network, *load_training_crops(dataset), dataset, settings)
    return network


def score_model(model: Path, images: Sequence[LabelledImage], config: HashConfig | None = None) -> dict[str, float]:
    detector = open_detector(DetectorConfig(model=str(model), hash=config or HashConfig()), Path())
    metrics = evaluate_detector(detector, images).metrics
    return {key: metrics[key] for key in ("accuracy", "right_and_known", "unknown")}


def compare_code_lengths(dataset: Dataset, settings: TrainingSettings) -> None:
    network, (plant_images, labels) = train_network(dataset, settings), load_training_crops(dataset)
    for tie_rule in ("best_rank", "rank_sum"):
        print(tie_rule, score_model(settings.output_path, dataset.val, HashConfig(tie_rule=tie_rule)), flush=True)
    if settings.paper:
        return
    with torch.no_grad():
        features = torch.cat(
            [network.extract_features(batch) for batch in torch.from_numpy(np.stack(plant_images)).split(32)]
        )
    for bits in CODE_LENGTHS:
        torch.manual_seed(bits)
        network.set_hash_layer(bits, len(dataset.classes))
        optimizer = torch.optim.AdamW([*network.hash.parameters(), *network.classifier.parameters()])
        for _ in range(300):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(
                network.compute_logits(features), torch.tensor(labels), label_smoothing=0.05
            )
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        out = settings.output_path.with_stem(f"{settings.output_path.stem}-{bits}")
        metrics = export_hash_model(network, plant_images, labels, dataset, replace(settings, output_path=out))
        print(bits, "bits: accuracy", metrics["accuracy"], flush=True)


def evaluate_held_out(dataset: Dataset, species: str, settings: TrainingSettings) -> None:
    def split(images: Sequence[LabelledImage]) -> tuple[tuple[LabelledImage, ...], list[LabelledImage]]:
        return tuple(image for image in images if image.label != species), [
            image for image in images if image.label == species
        ]

    (train, enrollment_images), (val, test_images) = split(dataset.train), split(dataset.val)
    classes = tuple(name for name in dataset.classes if name != species)
    train_network(replace(dataset, train=train, val=val, classes=classes), settings)
    print(
        "untaught",
        json.dumps(
            {species: score_model(settings.output_path, test_images), "others": score_model(settings.output_path, val)}
        ),
    )
    enrolled_path = settings.output_path.with_stem("taught")
    for seed in range(ENROLLMENT_COUNT):
        indices = np.random.default_rng(seed).choice(len(enrollment_images), ENROLLMENT_IMAGE_COUNT, replace=False)
        start_s = time.process_time()
        enroll_species(
            settings.output_path, species, [enrollment_images[index].path for index in indices], "spray", enrolled_path
        )
        seconds = round(time.process_time() - start_s, 2)
        print(
            "taught",
            json.dumps(
                {
                    "seconds": seconds,
                    species: score_model(enrolled_path, test_images),
                    "others": score_model(enrolled_path, val),
                }
            ),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--paper", action="store_true")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--leave-out")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    name = f"without-{options.leave_out}" if options.leave_out else "paper" if options.paper else "hash"
    requested = TrainingSettings(options.data, options.out / f"{name}.onnx", options.steps, paper=options.paper)
    if options.leave_out:
        evaluate_held_out(read_dataset(options.data), options.leave_out, requested)
    else:
        compare_code_lengths(read_dataset(options.data), requested)
