"""Static 8-bit quantization of a convolutional graph whose input is BGRA bytes. Importable without torch."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import quantization


class CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, input_name: str, images: Sequence[NDArray[np.uint8]]) -> None:
        self.feeds = iter([{input_name: image} for image in images])

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


def quantize_byte_graph(
    graph: onnx.ModelProto, samples: Sequence[NDArray[np.uint8]], excluded_nodes: Sequence[str] = ()
) -> onnx.ModelProto:
    logging.disable(logging.WARNING)  # the quantizer recommends preprocessing that the export has already done
    try:
        with tempfile.TemporaryDirectory() as directory:
            float_path, quantized_path = Path(directory, "float.onnx"), Path(directory, "integer.onnx")
            onnx.save(graph, float_path)
            quantization.quantize_static(
                float_path,
                quantized_path,
                CalibrationReader(graph.graph.input[0].name, samples),
                op_types_to_quantize=["Conv", "Relu", "Add", "Resize", "GlobalAveragePool"],
                nodes_to_exclude=list(excluded_nodes),
                per_channel=True,
                reduce_range=True,  # x86 without VNNI overflows on full 8-bit weights
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
                extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.1},
            )
            quantized = onnx.load(quantized_path)
    finally:
        logging.disable(logging.NOTSET)
    remove_input_quantization(quantized.graph)
    return quantized


def remove_input_quantization(graph: onnx.GraphProto) -> None:
    """Casting and requantizing the input is the identity, as it spans 0 (padding) to 255 (alpha)."""
    for op_type in ("Cast", "QuantizeLinear"):
        node = next(node for node in graph.node if node.op_type == op_type)
        node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))
    del graph.value_info[:]  # the recorded types are stale
