"""Fixed input shapes on a GPU, and batches of several cameras' frames.

When an input's shape changes, TensorRT may rebuild its engine, and cuDNN plans each convolution again. Every shape that
the warm-up produces therefore has a session of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from sprayerd.errors import SprayerError

Shape = tuple[int, ...]
Tensors = list[NDArray[Any]]
FP16_TOLERANCE = 0.05


def set_input_shape(model_bytes: bytes, shape: Shape) -> bytes:
    """The result also keys the engine cache, so each shape has its own engine."""
    model = onnx.load_from_string(model_bytes)
    for dimension, length in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=False):
        dimension.dim_value = length
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]  # the recorded shapes are stale
    return bytes(model.SerializeToString())


class FrameBatcher:
    """Runs inputs of one shape as one batch, padded to the size that the shape had in the warm-up."""

    def __init__(self, run: Callable[[NDArray[Any]], Tensors]) -> None:
        self._run = run
        self._batch_sizes: dict[Shape, int] = {}

    def run_frames(self, inputs: Sequence[NDArray[Any]], *, is_warming_up: bool) -> list[Tensors]:
        """Each input has a batch axis of length 1. Return the outputs of each."""
        indices_by_shape, outputs = defaultdict[Shape, list[int]](list), dict[int, Tensors]()
        for index, tensor in enumerate(inputs):
            indices_by_shape[tensor.shape].append(index)
        for shape, indices in indices_by_shape.items():
            if is_warming_up and len(indices) > 1 and self._supports_batch(inputs[indices[0]], len(indices)):
                self._batch_sizes[shape] = len(indices)
            batch_size = self._batch_sizes.get(shape, 1)
            for chunk in batched(indices, batch_size, strict=False):
                tensors = [inputs[index] for index in chunk]
                results = self._run_padded(tensors, batch_size) if len(chunk) > 1 else [self._run(tensors[0])]
                outputs.update(zip(chunk, results, strict=True))
        return [outputs[index] for index in range(len(inputs))]

    def _run_padded(self, tensors: Tensors, batch_size: int) -> list[Tensors]:
        outputs = self._run(np.concatenate(tensors + tensors[:1] * (batch_size - len(tensors))))
        return [[output[index : index + 1] for output in outputs] for index in range(len(tensors))]

    def _supports_batch(self, sample: NDArray[Any], batch_size: int) -> bool:
        """A graph exported for one image may fail on a batch, or mix its images."""
        rng = np.random.default_rng(0)
        tensors = [
            rng.integers(0, 256 // (1 + index), sample.shape).astype(sample.dtype) for index in range(batch_size)
        ]
        try:
            batch_outputs = self._run_padded(tensors, batch_size)
        except SprayerError:
            return False
        return all(
            actual.shape == expected.shape and np.allclose(actual, expected, FP16_TOLERANCE, FP16_TOLERANCE)
            for tensor, outputs in zip(tensors, batch_outputs, strict=True)
            for actual, expected in zip(outputs, self._run(tensor), strict=True)
        )
