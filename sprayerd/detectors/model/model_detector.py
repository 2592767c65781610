"""A loaded model file, and the base class of model-backed detectors."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sprayerd.config.detector import DetectorConfig
from sprayerd.detectors.model.field_encoder import ENCODER_KEY, FieldEncoder
from sprayerd.detectors.model.field_summary import DESCRIPTOR_OUTPUT_NAME, Descriptor
from sprayerd.detectors.model.metadata import CPU_GRAPH_KEY, METADATA_KEY, Role, parse_model_info, resolve_roles
from sprayerd.detectors.model.onnx_session import OnnxSession


class Model:
    def __init__(self, path: Path, config: DetectorConfig | None = None) -> None:
        config = config or DetectorConfig(model=str(path))
        self.path, self.config = path, config
        self.session = OnnxSession(path.read_bytes(), path.name, config.provider, config.threads)
        self.info = parse_model_info(self.session.metadata.get(METADATA_KEY), path.name)
        self.roles = resolve_roles(self.info, config.spray, config.protect)
        if self.session.provider == "cpu" and CPU_GRAPH_KEY in self.session.metadata:
            self.session.replace_graph(self.session.metadata[CPU_GRAPH_KEY])
        encoder_graph = self.session.metadata.get(ENCODER_KEY)
        self.field_encoder = FieldEncoder(encoder_graph, path.name) if encoder_graph else None

    def split_outputs(self, tensors: list[NDArray[Any]]) -> tuple[list[NDArray[Any]], Descriptor]:
        """Return the method's outputs, and the field descriptor, which is empty if the graph has none."""
        outputs = dict(zip(self.session.output_names, tensors, strict=True))
        descriptor = outputs.pop(DESCRIPTOR_OUTPUT_NAME, np.empty(0, np.float32))
        return list(outputs.values()), descriptor.ravel()

    def compute_novelty(self, descriptor: Descriptor) -> float | None:
        return None if self.info.field_summary is None else self.info.field_summary.compute_novelty(descriptor)

    def get_role_mask(self, role: Role) -> NDArray[np.bool_]:
        """Return a boolean mask of the classes with `role`, in network output order."""
        return np.array([class_role == role for class_role in self.roles.values()])


class ModelDetector:
    """Each method's module implements `detect` and exports `create_detector(model: Model) -> Detector`."""

    def __init__(self, model: Model) -> None:
        self.model, self.session = model, model.session

    @property
    def provider(self) -> str:
        return self.model.session.provider

    @property
    def fell_back(self) -> bool:
        return self.model.session.fell_back

    @property
    def spares_crop(self) -> bool:
        return "protect" in self.model.roles.values()

    @property
    def can_spray(self) -> bool:
        """False if no image can produce a target."""
        return "spray" in self.model.roles.values()
