"""The two ONNX graphs of a `dense` model: floating point for GPUs, and 8-bit for CPUs.

Both map 1 × height × width × 4 BGRA bytes to 1 × labels × rows × columns probabilities, and a field descriptor.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from sprayerd.detectors.model.field_summary import DESCRIPTOR_OUTPUT_NAME
from sprayerd.detectors.model.quantization import quantize_byte_graph
from sprayerd.training.dense.network import DenseNetwork
from sprayerd.training.export import export_to_onnx

DYNAMIC_AXES = {1: "height", 2: "width"}
OUTPUT_NAMES = ["probabilities", DESCRIPTOR_OUTPUT_NAME]


class ByteInputWrapper(nn.Module):
    def __init__(self, network: DenseNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        feature_maps = self.network.extract_feature_maps(image.float().permute(0, 3, 1, 2))
        logits = self.network.compute_logits(*feature_maps)
        # ONNX Runtime's Softmax is five times slower than this across so few channels.
        exponentials = (logits - logits.amax(1, keepdim=True)).exp()
        return exponentials / exponentials.sum(1, keepdim=True), functional.adaptive_avg_pool2d(feature_maps[0], 1)


def export_float_graph(network: DenseNetwork, samples: Sequence[NDArray[np.uint8]]) -> onnx.ModelProto:
    return export_to_onnx(ByteInputWrapper(network), samples, DYNAMIC_AXES, output_names=OUTPUT_NAMES)


def quantize_graph(graph: onnx.ModelProto, samples: Sequence[NDArray[np.uint8]]) -> onnx.ModelProto:
    last_layer = [node.name for node in graph.graph.node if node.op_type == "Conv"][-1]
    return quantize_byte_graph(graph, samples, excluded_nodes=[last_layer])
