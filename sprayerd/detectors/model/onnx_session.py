"""An ONNX Runtime session on the fastest available execution provider."""

import base64
import hashlib
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from sprayerd.detectors.model.gpu import find_cuda_error, is_gpu_present
from sprayerd.errors import SprayerError

if TYPE_CHECKING:
    from sprayerd.detectors.model.gpu_sessions import FrameBatcher

PROVIDERS = {"tensorrt": "TensorrtExecutionProvider", "cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
HARDWARE_INFO_PATTERNS = ("proc/driver/nvidia/version", "proc/driver/nvidia/gpus/*/information", "etc/nv_tegra_release")
MAX_DEFAULT_THREAD_COUNT = 4
LOG_SEVERITY_FATAL = 4  # errors are reported through exceptions


def get_default_thread_count() -> int:
    """Reserve one core for the cameras, the planner and the valves."""
    return max(1, min(MAX_DEFAULT_THREAD_COUNT, (os.process_cpu_count() or 1) - 1))


def get_engine_cache_directory(model_bytes: bytes) -> Path:
    """A TensorRT engine is specific to a model, runtime and GPU, so each combination has its own directory."""
    key = hashlib.sha256(model_bytes)
    key.update(f"{onnxruntime.__version__} {platform.machine()}".encode())
    for pattern in HARDWARE_INFO_PATTERNS:
        for path in sorted(Path("/").glob(pattern)):
            key.update(path.read_bytes())
    # systemd sets CACHE_DIRECTORY for a service, which may have no home directory.
    root = os.environ.get("CACHE_DIRECTORY") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "sprayerd" / "tensorrt" / key.hexdigest()[:16]


def list_candidate_providers(requested: str) -> list[str]:
    """Return providers in priority order. Without a GPU, `auto` skips the slow failure to load CUDA."""
    provider_names = list(PROVIDERS)
    preferred = ("tensorrt" if is_gpu_present() else "cpu") if requested == "auto" else requested
    if preferred == "cpu" or find_cuda_error():
        return ["cpu"]
    available = onnxruntime.get_available_providers()
    return [name for name in provider_names[provider_names.index(preferred) :] if PROVIDERS[name] in available]


def build_provider_options(name: str, model_bytes: bytes) -> dict[str, Any]:
    if name != "tensorrt":
        return {}
    cache_directory = get_engine_cache_directory(model_bytes)
    cache_directory.mkdir(parents=True, exist_ok=True)
    return {"trt_fp16_enable": True, "trt_engine_cache_enable": True, "trt_engine_cache_path": str(cache_directory)}


class OnnxSession:
    def __init__(self, model_bytes: bytes, name: str, provider: str = "auto", thread_count: int | None = None) -> None:
        self.name = name
        self._model_bytes = model_bytes
        self._is_warming_up = False
        self._sessions_by_shape: dict[tuple[int, ...], Any] = {}
        self._batcher: FrameBatcher | None = None
        onnxruntime.set_default_logger_severity(LOG_SEVERITY_FATAL)
        self._options = options = onnxruntime.SessionOptions()
        options.log_severity_level = LOG_SEVERITY_FATAL
        options.intra_op_num_threads = thread_count or get_default_thread_count()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.inference_session = self._create_session(model_bytes, options, list_candidate_providers(provider))
        # ONNX Runtime silently drops a provider that fails to load, so query the active ones.
        active_providers = self.inference_session.get_providers()
        self.provider = next(short_name for short_name, full_name in PROVIDERS.items() if full_name in active_providers)
        self.fell_back = (
            (self.provider == "cpu" and is_gpu_present()) if provider == "auto" else self.provider != provider
        )
        self.input_names: list[str] = [node.name for node in self.inference_session.get_inputs()]
        self.metadata: Mapping[str, str] = self.inference_session.get_modelmeta().custom_metadata_map

    @property
    def output_names(self) -> list[str]:
        return [node.name for node in self.inference_session.get_outputs()]

    def replace_graph(self, graph_base64: str) -> None:
        """Replace the session with a CPU session for `graph_base64`."""
        try:
            graph = base64.b64decode(graph_base64)
        except ValueError as error:
            raise SprayerError(f"{self.name} has a corrupt 8-bit graph: {error}") from error
        self.inference_session = self._create_session(graph, self._options, ["cpu"])

    @contextmanager
    def pin_input_shapes(self) -> Iterator[None]:
        """For a GPU: each input shape that is run in this context gets a session of its own."""
        from sprayerd.detectors.model.gpu_sessions import FrameBatcher  # the CPU starts without importing onnx

        self._batcher, self._is_warming_up = FrameBatcher(self.run), True
        try:
            yield
        finally:
            self._is_warming_up = False
        if self.provider == "tensorrt":  # any other shape must not make TensorRT build an engine during a pass
            self.inference_session = self._create_session(self._model_bytes, self._options, ["cuda", "cpu"])

    def _select_session(self, shape: tuple[int, ...]) -> Any:
        if self._is_warming_up and shape not in self._sessions_by_shape:
            from sprayerd.detectors.model.gpu_sessions import set_input_shape

            graph, providers = set_input_shape(self._model_bytes, shape), list_candidate_providers(self.provider)
            self._sessions_by_shape[shape] = self._create_session(graph, self._options, providers)
        return self._sessions_by_shape.get(shape, self.inference_session)

    def _create_session(self, model_bytes: bytes, options: Any, provider_names: list[str]) -> Any:
        try:
            providers = [(PROVIDERS[name], build_provider_options(name, model_bytes)) for name in provider_names]
            # The built-in fallback prints to standard output and can change provider at run time unreported.
            return onnxruntime.InferenceSession(model_bytes, options, providers=providers, enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions have no common subclass
            if len(provider_names) > 1:
                return self._create_session(model_bytes, options, provider_names[1:])
            raise SprayerError(f"{self.name} is not an ONNX model that can be run here: {error}") from error

    def run(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        """Return all outputs; `inputs` are in the graph's input order."""
        try:
            session = self._select_session(inputs[0].shape)
            outputs: list[NDArray[Any]] = session.run(None, dict(zip(self.input_names, inputs, strict=True)))
        except Exception as error:
            raise SprayerError(f"{self.name} failed on a frame: {error}") from error
        if not all(np.isfinite(output).all() for output in outputs):
            raise SprayerError(f"{self.name} returned a non-finite output. Train or export it again.")
        return outputs

    def run_frames(self, inputs: Sequence[NDArray[Any]]) -> list[list[NDArray[Any]]]:
        """Return `run(tensor)` for each of `inputs`. After `pin_input_shapes`, equal shapes run as one batch."""
        if self._batcher:
            return self._batcher.run_frames(inputs, is_warming_up=self._is_warming_up)
        return [self.run(tensor) for tensor in inputs]
