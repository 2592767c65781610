"""The teacher: a DINOv2 vision transformer in ONNX Runtime, run only on the patches that contain plants."""

import math
from functools import cache
from itertools import pairwise, product

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from sprayerd.detectors.detector import Image
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.errors import SprayerError
from sprayerd.learning.graph_builder import GraphBuilder
from sprayerd.learning.pretrained_weights import TEACHER_REPOSITORY, Weights

PATCH_PX = 14
HEAD_CHANNELS = 64
TILE_PATCHES = 24  # a tile's nominal side; the cost of attention is quadratic in its patch count
MEAN_RGB, STD_RGB = np.float32(255) * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
MAX_WEIGHT_LEVEL = 63  # x86 without VNNI overflows on full 8-bit weights
RUNTIME_DOMAIN = "com.microsoft"
PROJECTION = "embeddings.patch_embeddings.projection"


class Teacher:
    def __init__(self, weights: Weights) -> None:
        try:
            graph = _build_graph(weights)
            positions = weights["embeddings.position_embeddings"][0]
            self._class_token = weights["embeddings.cls_token"][0] + positions[0]
            self._projection_bias = weights[f"{PROJECTION}.bias"]
            self._projection = weights[f"{PROJECTION}.weight"].reshape(len(self._projection_bias), 3 * PATCH_PX**2).T
        except (KeyError, ValueError) as error:
            raise SprayerError(f"the weights do not have the tensors of {TEACHER_REPOSITORY}: {error}") from error
        side = math.isqrt(len(positions) - 1)
        self._position_planes = np.ascontiguousarray(positions[1:].T).reshape(-1, side, side)
        self._get_positions = cache(self._interpolate_positions)
        self._session = OnnxSession(graph.SerializeToString(), "the teacher", "cpu", thread_count=1)

    def embed_patches(self, image: Image, patch_mask: NDArray[np.bool_]) -> NDArray[np.float32]:
        """Return one row for each set element of `patch_mask`, which spans `image`, in row-major order."""
        row_count, column_count = patch_mask.shape
        resized = cv2.resize(image, (column_count * PATCH_PX, row_count * PATCH_PX), interpolation=cv2.INTER_CUBIC)
        patches = resized[..., ::-1].reshape(row_count, PATCH_PX, column_count, PATCH_PX, 3).swapaxes(1, 2)
        embeddings = np.zeros((row_count, column_count, len(self._projection_bias)), np.float32)
        for tile in product(_split_axis(row_count), _split_axis(column_count)):
            if (tile_mask := patch_mask[tile]).any():
                pixels = ((patches[tile][tile_mask] - MEAN_RGB) / STD_RGB).transpose(0, 3, 1, 2)
                tokens = np.asarray(pixels.reshape(len(pixels), -1) @ self._projection, np.float32)
                tokens += self._get_positions(*tile_mask.shape)[tile_mask] + self._projection_bias
                embeddings[tile][tile_mask] = self._session.run(np.vstack([self._class_token, tokens])[None])[0][0, 1:]
        return embeddings[patch_mask]

    def _interpolate_positions(self, row_count: int, column_count: int) -> NDArray[np.float32]:
        size = column_count, row_count
        return np.dstack([cv2.resize(plane, size, interpolation=cv2.INTER_CUBIC) for plane in self._position_planes])


def _split_axis(patch_count: int) -> list[slice]:
    edges = np.linspace(0, patch_count, max(1, round(patch_count / TILE_PATCHES)) + 1).astype(int)
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _build_graph(weights: Weights) -> onnx.ModelProto:
    """Return the encoder, from embedded tokens to normalized tokens, with 8-bit matrix products."""
    builder = GraphBuilder.from_input("tokens", onnx.TensorProto.FLOAT, None, RUNTIME_DOMAIN)

    def add_linear(tensor: str, name: str, gain_name: str | None = None) -> str:
        gain = weights[gain_name] if gain_name else np.float32(1)
        matrix, bias = weights[f"{name}.weight"].T * gain, weights[f"{name}.bias"] * gain
        scales = np.abs(matrix).max(0) / MAX_WEIGHT_LEVEL + np.float32(1e-12)
        levels = np.rint(matrix / scales).astype(np.int8)
        return builder.add_node("DynamicQuantizeMatMul", tensor, levels, scales, "", bias, domain=RUNTIME_DOMAIN)

    def add_norm(tensor: str, name: str) -> str:
        scale, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return builder.add_node("LayerNormalization", tensor, scale, bias, epsilon=1e-6)

    tokens, head_count = "tokens", len(weights["layernorm.bias"]) // HEAD_CHANNELS
    for index in range(sum(name.endswith("norm1.bias") for name in weights)):
        layer = f"encoder.layer.{index}"
        normalized = add_norm(tokens, f"{layer}.norm1")
        projections = [
            add_linear(normalized, f"{layer}.attention.attention.{name}") for name in ("query", "key", "value")
        ]
        attended = builder.add_node("MultiHeadAttention", *projections, domain=RUNTIME_DOMAIN, num_heads=head_count)
        residual = add_linear(attended, f"{layer}.attention.output.dense", f"{layer}.layer_scale1.lambda1")
        tokens = builder.add_node("Add", tokens, residual)
        hidden = builder.add_node(
            "Gelu", add_linear(add_norm(tokens, f"{layer}.norm2"), f"{layer}.mlp.fc1"), domain=RUNTIME_DOMAIN
        )
        residual = add_linear(hidden, f"{layer}.mlp.fc2", f"{layer}.layer_scale2.lambda1")
        tokens = builder.add_node("Add", tokens, residual)
    builder.add_outputs({"embeddings": add_norm(tokens, "layernorm")}, rank=3)
    return builder.model
