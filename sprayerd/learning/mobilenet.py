"""Builds the ONNX graph of MobileNetV4's first layers from timm's weights."""

import numpy as np
import onnx
from numpy.typing import NDArray

from sprayerd.errors import SprayerError
from sprayerd.learning.graph_builder import GraphBuilder
from sprayerd.learning.pretrained_weights import BACKBONE_REPOSITORY, Weights
from sprayerd.learning.teacher import MAX_WEIGHT_LEVEL, MEAN_RGB, STD_RGB

STAGE_OUTPUTS = ("stride_8", "stride_16", "stride_32")
BLOCKS_PER_STAGE = 4  # of six at strides 16 and 32
NORM_EPSILON = 1e-5

Layer = tuple[NDArray[np.float32], NDArray[np.float32]]  # kernel and bias


def build_mobilenet_graph(weights: Weights) -> onnx.ModelProto:
    """Return a graph from 1 × height × width × BGRA bytes to the feature maps named in STAGE_OUTPUTS."""
    try:
        return _build_graph(weights)
    except (KeyError, ValueError) as error:
        raise SprayerError(f"the weights do not have the tensors of {BACKBONE_REPOSITORY}: {error}") from error


def _build_graph(weights: Weights) -> onnx.ModelProto:
    builder = GraphBuilder.from_input("image", onnx.TensorProto.UINT8, [1, "height", "width", 4])

    def fuse_layer(convolution: str, norm: str) -> Layer:
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + np.float32(NORM_EPSILON))
        bias = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        return weights[f"{convolution}.weight"] * gain[:, None, None, None], bias

    def add_layer(tensor: str, layer: Layer, stride: int = 1, has_relu: bool = True) -> str:
        output_count, input_count, side, _ = layer[0].shape
        group_count = output_count if input_count == 1 else 1
        attributes = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
        tensor = builder.add_node("Conv", tensor, *layer, group=group_count, **attributes)
        return builder.add_node("Relu", tensor) if has_relu else tensor

    pixels = builder.add_node(
        "Transpose", builder.add_node("Cast", "image", to=onnx.TensorProto.FLOAT), perm=[0, 3, 1, 2]
    )
    tensor = add_layer(pixels, _convert_stem(fuse_layer("conv_stem", "bn1")), stride=2)
    for block, stride in (("0.0", 2), ("0.1", 1), ("1.0", 2), ("1.1", 1)):
        tensor = add_layer(tensor, fuse_layer(f"blocks.{block}.conv", f"blocks.{block}.bn1"), stride)
    stage_tensors = [tensor]
    for stage in (2, 3):
        for index in range(BLOCKS_PER_STAGE):
            shortcut = tensor
            for part, has_relu in (("dw_start", False), ("pw_exp", True), ("dw_mid", True), ("pw_proj", False)):
                name = f"blocks.{stage}.{index}.{part}"
                if part != "dw_start" or f"{name}.conv.weight" in weights:
                    stride = 2 if (index, part) == (0, "dw_mid") else 1
                    tensor = add_layer(tensor, fuse_layer(f"{name}.conv", f"{name}.bn"), stride, has_relu)
            tensor = builder.add_node("Add", tensor, shortcut) if index else tensor
        stage_tensors.append(tensor)
    builder.add_outputs(dict(zip(STAGE_OUTPUTS, stage_tensors, strict=True)), rank=4)
    return builder.model


def _convert_stem(layer: Layer) -> Layer:
    """Accept BGRA bytes, whose constant alpha subtracts the mean. The kernel is rounded as in the 8-bit graph."""
    rgb = layer[0] / STD_RGB[:, None, None]
    kernel = np.concatenate([rgb[:, ::-1], -(rgb * MEAN_RGB[:, None, None]).sum(1, keepdims=True) / 255], 1)
    steps = np.abs(kernel).max((1, 2, 3), keepdims=True) / (MAX_WEIGHT_LEVEL + 1) + np.float32(1e-12)
    return np.rint(kernel / steps) * steps, layer[1]
