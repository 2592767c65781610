"""The student's frozen backbone: its feature maps, and its graphs with the trained heads attached."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from sprayerd.detectors.dense import prepare_input
from sprayerd.detectors.detector import Image
from sprayerd.detectors.model.field_summary import DESCRIPTOR_OUTPUT_NAME, Descriptor
from sprayerd.detectors.model.metadata import CPU_GRAPH_KEY, ModelInfo
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.detectors.model.quantization import quantize_byte_graph
from sprayerd.detectors.model.writer import write_model
from sprayerd.learning.graph_builder import GraphBuilder
from sprayerd.learning.mobilenet import STAGE_OUTPUTS, build_mobilenet_graph
from sprayerd.learning.perceptron import Perceptron
from sprayerd.learning.pretrained_weights import Weights
from sprayerd.learning.taps import CLASSES, GROUND

FloatMap = NDArray[np.float32]

POOLING_WINDOW, POOLING_SIGMA = 5, 1.0  # in feature cells
LOGIT_GAIN = 2.0


class StudentHeads(NamedTuple):
    mask: Perceptron  # from the first two stages to the plant logits of a feature cell's 2 × 2 mask cells
    classes: Perceptron  # from all three stages to the logits of CLASSES, given that there is a plant


class Backbone:
    def __init__(self, weights: Weights, calibration_images: Sequence[Image]) -> None:
        self._float_graph = build_mobilenet_graph(weights)
        samples = [prepare_input(image, 1) for image in calibration_images]
        self._cpu_graph = quantize_byte_graph(self._float_graph, samples)
        builder, (fine, medium, coarse) = GraphBuilder.from_graph(self._cpu_graph), STAGE_OUTPUTS
        upsampled = _add_upsampling(builder, medium), _add_upsampling(builder, _add_upsampling(builder, coarse))
        builder.add_outputs({"fine": fine, "medium": upsampled[0], "coarse": upsampled[1]}, rank=4)
        self._feature_session = _open_session(builder.model)
        self._channel_counts = [len(maps) for maps in self.extract_features(calibration_images[0])]

    def extract_features(self, image: Image) -> list[FloatMap]:
        """Return each stage's channels × rows × columns, at the first stage's stride."""
        return [output[0] for output in self._feature_session.run(prepare_input(image, 1))]

    def describe_field(self, image: Image) -> Descriptor:
        return np.asarray(self.extract_features(image)[0].mean((1, 2)), np.float32)

    def write_model(self, heads: StudentHeads, info: ModelInfo, path: Path) -> None:
        cpu_graph = base64.b64encode(self._attach_heads(self._cpu_graph, heads).SerializeToString()).decode()
        write_model(self._attach_heads(self._float_graph, heads), info, path, {CPU_GRAPH_KEY: cpu_graph})

    def open_session(self, heads: StudentHeads) -> OnnxSession:
        """Return a session of the 8-bit graph with `heads`."""
        return _open_session(self._attach_heads(self._cpu_graph, heads))

    def _attach_heads(self, graph: onnx.ModelProto, heads: StudentHeads) -> onnx.ModelProto:
        """The result has the outputs of a `dense` model."""
        builder = GraphBuilder.from_graph(graph)
        add_node = builder.add_node
        cell_plants = add_node("Sigmoid", self._add_perceptron(builder, heads.mask, 1))
        plant = add_node("DepthToSpace", cell_plants, blocksize=2)
        # Neighbouring plant cells usually belong to one plant, so their logits are averaged.
        cell_weights = _add_pointwise(builder, cell_plants, np.ones((4, 1)), np.array([1e-3]))
        weighted_logits = add_node("Mul", self._add_perceptron(builder, heads.classes, LOGIT_GAIN), cell_weights)
        weighted_sums = _add_gaussian_filter(builder, weighted_logits, len(CLASSES))
        logits = add_node("Div", weighted_sums, _add_gaussian_filter(builder, cell_weights, 1))
        # ONNX Runtime's Softmax is slow across so few channels.
        exponentials = add_node("Exp", add_node("Sub", logits, add_node("ReduceMax", logits, axes=[1])))
        fractions = add_node("Div", exponentials, add_node("ReduceSum", exponentials, np.array([1])))
        # plant × fractions + (1 - plant) × soil, where soil is one-hot
        soil = np.eye(len(CLASSES))[GROUND].reshape(1, -1, 1, 1)
        offsets = add_node("Mul", _add_upsampling(builder, add_node("Sub", fractions, soil)), plant)
        descriptor = add_node("GlobalAveragePool", STAGE_OUTPUTS[0])
        builder.add_outputs(
            {"probabilities": add_node("Add", offsets, soil), DESCRIPTOR_OUTPUT_NAME: descriptor}, rank=4
        )
        return builder.model

    def _add_perceptron(self, builder: GraphBuilder, perceptron: Perceptron, gain: float) -> str:
        """The hidden layer is linear before its ReLU, so each stage's part of it runs at that stage's resolution."""
        stage_weights = np.split(perceptron.hidden_weights, np.cumsum(self._channel_counts[:-1]))
        *finer_stages, (tensor, weights) = (
            pair for pair in zip(STAGE_OUTPUTS, stage_weights, strict=True) if pair[1].size
        )
        hidden = _add_pointwise(builder, tensor, weights, perceptron.hidden_bias)
        for tensor, weights in reversed(finer_stages):
            hidden = builder.add_node("Add", _add_pointwise(builder, tensor, weights), _add_upsampling(builder, hidden))
        activations = builder.add_node("Relu", hidden)
        return _add_pointwise(builder, activations, gain * perceptron.output_weights, gain * perceptron.output_bias)


def _open_session(graph: onnx.ModelProto) -> OnnxSession:
    return OnnxSession(graph.SerializeToString(), "the student", "cpu", thread_count=1)


def _add_pointwise(
    builder: GraphBuilder, tensor: str, weights: NDArray[np.floating], bias: NDArray[np.floating] | None = None
) -> str:
    """`weights` is input channels × output channels."""
    return builder.add_node("Conv", tensor, weights.T[..., None, None], *([] if bias is None else [bias]))


def _add_upsampling(builder: GraphBuilder, tensor: str) -> str:
    return builder.add_node("Resize", tensor, "", np.array([1.0, 1, 2, 2]), mode="linear")


def _add_gaussian_filter(builder: GraphBuilder, tensor: str, channel_count: int) -> str:
    profile = np.asarray(cv2.getGaussianKernel(POOLING_WINDOW, POOLING_SIGMA), np.float32)
    kernel = np.tile(profile * profile.T, (channel_count, 1, 1, 1))
    return builder.add_node("Conv", tensor, kernel, group=channel_count, pads=[POOLING_WINDOW // 2] * 4)
