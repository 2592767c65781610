"""Whether there is an NVIDIA GPU, and whether ONNX Runtime can run a convolution on it."""

import ctypes
import io
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime

CUDA_PROVIDER = "CUDAExecutionProvider"
GPU_PATHS = ("dev/nvidia0", "dev/nvhost-gpu", "dev/nvgpu", "etc/nv_tegra_release")
NVIDIA_VENDOR_ID, DISPLAY_CLASS_PREFIX = "0x10de", "0x03"
DRIVER_LIBRARY = "libcuda.so.1"
# The provider loads without cuDNN, and then fails on the first convolution.
RUNTIME_LIBRARIES = ("libcudart.so.{major}", "libcublas.so.{major}", "libcurand.so.10", "libcudnn.so.9")
PROBE_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
probe (float[1, 1, 4, 4] image) => (float[1, 1, 4, 4] output) <float[1, 1, 1, 1] weight = {2}> {
    features = Conv(image, weight)
    output = Exp(features)
}
"""


def list_discrete_gpus(root: Path = Path("/")) -> list[Path]:
    """Return their sysfs directories, which exist with or without a driver."""
    return [
        device
        for device in sorted(root.glob("sys/bus/pci/devices/*"))
        if (device / "vendor").read_text().strip() == NVIDIA_VENDOR_ID
        and (device / "class").read_text().startswith(DISPLAY_CLASS_PREFIX)
    ]


def is_gpu_present(root: Path = Path("/")) -> bool:
    return any((root / path).exists() for path in GPU_PATHS) or bool(list_discrete_gpus(root))


def find_load_error(library: str) -> str | None:
    try:
        ctypes.CDLL(library)
    except OSError as error:
        return str(error)
    return None


@cache
def find_cuda_error() -> str | None:
    """Load CUDA into this process and run a convolution. Return the reason if that fails."""
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return "this build of onnxruntime has no CUDA"
    if error_message := find_load_error(DRIVER_LIBRARY):
        return error_message
    with redirect_stdout(io.StringIO()):  # it prints its failures, and standard output is for results
        onnxruntime.preload_dlls()  # pip's CUDA libraries are not on the loader's path
    for library in RUNTIME_LIBRARIES:
        if error_message := find_load_error(library.format(major=onnxruntime.cuda_version.partition(".")[0])):
            return error_message
    import onnx.parser

    try:
        graph = onnx.parser.parse_model(PROBE_GRAPH).SerializeToString()
        session = onnxruntime.InferenceSession(graph, providers=[CUDA_PROVIDER], enable_fallback=0)
        session.run(None, {"image": np.zeros((1, 1, 4, 4), np.float32)})
    except Exception as error:  # ONNX Runtime's exceptions have no common subclass
        return " ".join(str(error).split())
    return None if CUDA_PROVIDER in session.get_providers() else "the CUDA provider did not load"
