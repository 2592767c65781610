"""Writing a model file. Importable without torch."""

from collections.abc import Mapping
from pathlib import Path

import onnx

from sprayerd.detectors.model.metadata import METADATA_KEY, ModelInfo
from sprayerd.files import write_atomically


def write_model(
    graph: onnx.ModelProto, info: ModelInfo, path: Path, extra_metadata: Mapping[str, str] | None = None
) -> None:
    """Write `graph` with `info` and `extra_metadata`, replacing `path` atomically."""
    existing_metadata = {entry.key: entry.value for entry in graph.metadata_props}
    onnx.helper.set_model_props(
        graph, {**existing_metadata, **(extra_metadata or {}), METADATA_KEY: info.model_dump_json()}
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())
