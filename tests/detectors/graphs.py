"""Minimal hand-written ONNX models, for testing each detector without torch."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sprayerd.config.detector import DetectorConfig
from sprayerd.detectors.factory import open_detector
from sprayerd.detectors.gallery import GALLERY_KEY, Gallery
from sprayerd.detectors.model.metadata import ModelInfo
from sprayerd.detectors.model.writer import write_model
from tests.detectors.harness import CROP, SOIL, WEED

ROLES = {"soy": "protect", "weed": "spray"}


def parse_graph(signature, body, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> tiny {signature} {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(v), name) for name, v in constants.items())
    return model


def open_model(path, **config):
    return open_detector(DetectorConfig(model=str(path), **config), path.parent)


def compute_colour_feature(colour):
    difference = np.float32(colour) - np.float32(SOIL)
    return difference / np.linalg.norm(difference)


def write_hash_model(path):
    """The feature is the normalised difference between the image's mean colour and SOIL."""
    graph = parse_graph(
        "(uint8[n, 16, 16, 3] image) => (float[n, 3] feature, float[n, 3] hash)",
        """pixels = Cast<to = 1>(image) mean = ReduceMean<axes = [1, 2], keepdims = 0>(pixels)
        difference = Sub(mean, soil) feature = LpNormalization<axis = 1>(difference) hash = Sigmoid(feature)""",
        soil=SOIL,
    )
    features = np.array([compute_colour_feature(CROP), compute_colour_feature(WEED)]).repeat(3, 0)
    gallery = Gallery.from_features(features, np.packbits(features > 0, axis=1), [0, 0, 0, 1, 1, 1])
    info = ModelInfo(method="hash", classes=ROLES, extras={"side_px": 16, "unknown_distance": 0.3})
    write_model(graph, info, path, {GALLERY_KEY: gallery.to_base64()})
    return path


def write_tiles_model(path, cell_by_cell=False):
    """Blue marks the crop, and green the weed."""
    graph = parse_graph(
        "(uint8[n, h, w, 3] image) => (float[n, 2, y, x] logits)",
        """pixels = Cast<to = 1>(image) mixed = MatMul(pixels, weights) shifted = Add(mixed, offsets)
        planes = Transpose<perm = [0, 3, 1, 2]>(shifted)
        logits = MaxPool<kernel_shape = [16, 16], strides = [16, 16]>(planes)""",
        weights=[[1, -1], [0, 1], [-1, 0]],
        offsets=[-40, -130],
    )
    extras = {"rows": 5, "columns": 8, "cell_px": 32, "cell_by_cell": cell_by_cell}
    write_model(graph, ModelInfo(method="tiles", classes=ROLES, extras=extras), path)
    return path


def build_constant_graph(input_type, *outputs):
    """Build a graph that returns `outputs` for any input."""
    names = [f"output{index}" for index in range(len(outputs))]
    returns = ", ".join(f"float{list(np.shape(output))} {name}" for name, output in zip(names, outputs, strict=True))
    body = " ".join(f"{name} = Identity({name}_value)" for name in names)
    return parse_graph(
        f"({input_type} images) => ({returns})", body, **{f"{n}_value": v for n, v in zip(names, outputs, strict=True)}
    )


def write_box_model(path, method, rows, roles=ROLES):
    """Each of `rows` is a normalised box followed by the class probabilities."""
    write_model(build_constant_graph("uint8[1, h, w, 3]", rows), ModelInfo(method=method, classes=roles), path)
    return path


def write_yolo_file(path, *outputs, input_type="float[1, 3, 64, 64]", **metadata):
    graph = build_constant_graph(input_type, *outputs)
    helper.set_model_props(graph, metadata)
    onnx.save(graph, path)
    return path
