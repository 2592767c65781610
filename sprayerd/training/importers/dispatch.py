"""`sprayerd import`: makes a model from another tool's ONNX file."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from sprayerd.detectors.factory import find_model
from sprayerd.detectors.model.metadata import METADATA_KEY, ModelInfo
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.errors import SprayerError
from sprayerd.training.importers.segmentation import InputOptions, import_segmentation, is_segmentation_network
from sprayerd.training.importers.yolo import import_yolo
from sprayerd.training.settings import TrainingSettings


def import_network(
    settings: TrainingSettings, classes: Sequence[str], threshold: float | None, options: InputOptions
) -> ModelInfo:
    """Import `settings.data_path`. `classes` overrides the names in its metadata."""
    if settings.data_path.suffix.lower() in (".pt", ".pth"):
        raise SprayerError(
            f"{settings.data_path.name} is a PyTorch file. Export it first: yolo export model=FILE format=onnx, "
            "or torch.onnx.export"
        )
    path = find_model(str(settings.data_path), Path())
    if settings.output_path.exists() and settings.output_path.samefile(path):
        raise SprayerError(f"--out would overwrite {path.name}; give another path")
    try:
        model = onnx.load(path, format="protobuf")  # with the weights that `torch.onnx.export` stores beside it
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise SprayerError(f"{path.name} is not an ONNX model that can be read: {error}") from error
    session = OnnxSession(model.SerializeToString(), settings.data_path.name, "cpu")
    if METADATA_KEY in session.metadata:
        raise SprayerError(f"{session.name} is already a sprayerd model")
    if len(set(classes)) < len(classes):
        raise SprayerError("--classes has duplicate names; give each class its own")
    if is_segmentation_network(session):
        return import_segmentation(model, session, settings, classes, threshold, options)
    if options.normalization or options.is_bgr or settings.m_per_px:
        raise SprayerError(f"{session.name} is a detector; --normalization, --bgr and --mm-per-px are for segmentation")
    return import_yolo(model, session, settings, classes, threshold, options.side_px)
