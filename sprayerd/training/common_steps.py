"""Pre- and post-training steps that the methods share."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx

from sprayerd.datasets.class_names import is_ground
from sprayerd.datasets.reader import Dataset, read_dataset
from sprayerd.detectors.model.metadata import ModelInfo, Role
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.model.roles import assign_roles
from sprayerd.detectors.model.writer import write_model
from sprayerd.training.loop import console
from sprayerd.training.settings import TrainingSettings


def load_training_dataset(settings: TrainingSettings) -> Dataset:
    dataset = read_dataset(settings.data_path)
    for note in dataset.notes:
        console.print(note)
    return dataset


def print_roles(roles: Mapping[str, Role]) -> None:
    console.print("Default roles: " + ", ".join(f"{role} {name}" for name, role in roles.items()))


def assign_plant_roles(classes: Sequence[str], settings: TrainingSettings) -> dict[str, Role]:
    """Omit ground classes such as `soil` or `turf`, which are the detection network's background."""
    roles = assign_roles(classes, settings.spray, settings.protect)
    roles = {name: role for name, role in roles.items() if role != "ignore" or not is_ground(name)}
    print_roles(roles)
    return roles


@contextmanager
def open_temporary_model(
    graph: onnx.ModelProto, info: ModelInfo, extra_metadata: Mapping[str, str] | None = None
) -> Iterator[Model]:
    """Yield the exported graph as a loaded `Model`, for threshold selection before the final write."""
    console.print("Choosing the threshold on the validation images.")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.onnx"
        write_model(graph, info, path, extra_metadata)
        yield Model(path)
