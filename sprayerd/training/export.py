"""Export of a torch network to ONNX."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import nn

from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.errors import SprayerError

OPSET = 17  # supported by both TensorRT 8.6 and ONNX Runtime 1.18
RELATIVE_TOLERANCE = 2e-3  # relative to the maximum absolute output
INPUT_NAME = "image"


def are_outputs_close(expected: NDArray[Any], actual: NDArray[Any]) -> bool:
    return np.allclose(expected, actual, rtol=0, atol=RELATIVE_TOLERANCE * np.abs(actual).max(initial=1))


def export_to_onnx(
    network: nn.Module,
    samples: Sequence[NDArray[Any]],
    dynamic_axes: Mapping[int, str] | None = None,
    compare_outputs: Callable[[NDArray[Any], NDArray[Any]], bool] = are_outputs_close,
    output_names: list[str] | None = None,
) -> onnx.ModelProto:
    """Export a single-input network and verify it against torch on every sample.

    `samples` should differ in size along each of `dynamic_axes`.
    """
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            (torch.from_numpy(samples[0]),),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=output_names,
            dynamic_axes={INPUT_NAME: dict(dynamic_axes or {})},
            opset_version=OPSET,
            dynamo=False,
        )
    session = OnnxSession(buffer.getvalue(), "the exported network", "cpu")
    for sample in samples:
        with torch.no_grad():
            output = network(torch.from_numpy(sample))
        for expected, actual in zip([output] if torch.is_tensor(output) else output, session.run(sample), strict=True):
            if expected.shape != actual.shape or not compare_outputs(expected.numpy(), actual):
                raise SprayerError("the ONNX export does not match torch's outputs. Upgrade torch and onnxruntime.")
    return onnx.load_from_string(buffer.getvalue())
