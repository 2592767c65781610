"""Adds a field encoder and a field summary to a trained model of any method. Importable without torch."""

import base64
from collections.abc import Sequence
from pathlib import Path

import onnx

from sprayerd.datasets.annotations import LabelledImage
from sprayerd.datasets.images import read_image
from sprayerd.detectors.factory import BUNDLED_MODEL_DIRECTORY
from sprayerd.detectors.model.field_encoder import ENCODER_KEY, LONGER_SIDE_PX, FieldEncoder, resize_for_encoder
from sprayerd.detectors.model.field_summary import DESCRIPTOR_OUTPUT_NAME, VIEW_COUNT, summarize_field
from sprayerd.detectors.model.metadata import CPU_GRAPH_KEY, FORMAT_VERSION, METADATA_KEY, parse_model_info
from sprayerd.detectors.model.writer import write_model


def extract_encoder_graph() -> str:
    """Return, in base64, the 8-bit layers of `plants` that its field descriptor depends on."""
    graph = onnx.load_from_string(
        base64.b64decode(_get_metadata(onnx.load(BUNDLED_MODEL_DIRECTORY / "plants.onnx"))[CPU_GRAPH_KEY])
    )
    encoder = onnx.utils.Extractor(graph).extract_model([graph.graph.input[0].name], [DESCRIPTOR_OUTPUT_NAME])
    return base64.b64encode(encoder.SerializeToString()).decode()


def add_field_summary(model_path: Path, labelled_images: Sequence[LabelledImage]) -> None:
    """Images from class directories show one plant or cell, not a frame, so a model of only those gets no summary."""
    if not (paths := [labelled_image.path for labelled_image in labelled_images if labelled_image.label is None]):
        return
    images = [resize_for_encoder(read_image(path, LONGER_SIDE_PX)) for path in paths[:: 1 + len(paths) // VIEW_COUNT]]
    graph, encoder_graph = onnx.load_from_string(model_path.read_bytes()), extract_encoder_graph()
    summary = summarize_field(FieldEncoder(encoder_graph, model_path.name).describe_field, images)
    info = parse_model_info(_get_metadata(graph)[METADATA_KEY], model_path.name)
    info = info.model_copy(update={"version": FORMAT_VERSION, "field_summary": summary})
    write_model(graph, info, model_path, {ENCODER_KEY: encoder_graph})


def _get_metadata(graph: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in graph.metadata_props}
