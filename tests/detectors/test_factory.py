import hashlib
import json
from pathlib import Path

import onnx
import onnxruntime
import pytest

from sprayerd.config.detector import DetectorConfig
from sprayerd.detectors.factory import compute_model_digest, list_bundled_models, open_detector
from sprayerd.detectors.model import onnx_session
from sprayerd.detectors.model.metadata import CPU_GRAPH_KEY, METADATA_KEY
from sprayerd.errors import SprayerError
from tests.detectors.graphs import open_model

# Literal metadata from the first release, which must remain loadable.
FORMAT_1 = {
    "version": 1,
    "method": "dense",
    "classes": {"soy": "protect", "thistle": "spray", "dock": "spray"},
    "input_size": [512, 512],
    "m_per_px": 0.0025,
    "threshold": 0.3,
    "training_data": "",
    "extras": {},
}
requires_no_gpu = pytest.mark.skipif(onnx_session.is_gpu_present(), reason="this computer has a GPU")


def replace_metadata(path, metadata):
    graph = onnx.load(path)
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, path)
    return path


def build_metadata(**fields):
    return {METADATA_KEY: json.dumps(FORMAT_1 | fields)}


def test_format_1_loads_from_path_relative_to_config(colour_model):
    path = replace_metadata(colour_model(), build_metadata())
    config = DetectorConfig(model=path.name)
    assert open_detector(config, path.parent).model.info.model_dump(mode="json").items() >= FORMAT_1.items()
    assert compute_model_digest(config, path.parent) == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("name", list_bundled_models())
def test_bundled_model_loads_and_has_model_card(name):
    model = open_detector(DetectorConfig(model=name), Path()).model
    assert "spray" in model.roles.values()
    assert model.path.with_suffix(".md").is_file()


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "sprayerd import"),
        (build_metadata(version=3, method="later"), "format 3.*Upgrade"),
        (build_metadata(method="loading"), "invalid metadata: method"),
        (build_metadata(threshold=1), "invalid metadata: threshold"),
        (build_metadata(input_size=[0, 0]), "invalid metadata: input_size"),
        ({METADATA_KEY: "[1"}, "invalid metadata"),
        ({METADATA_KEY: "[]"}, "invalid metadata"),
        (build_metadata() | {CPU_GRAPH_KEY: "A"}, "corrupt 8-bit graph"),
    ],
)
def test_invalid_metadata_is_reported(colour_model, metadata, message):
    with pytest.raises(SprayerError, match=message):
        open_model(replace_metadata(colour_model(), metadata), provider="cpu")


@pytest.mark.parametrize("size_bytes", [0, 100])
def test_truncated_file_is_reported(colour_model, size_bytes):
    path = colour_model()
    path.write_bytes(path.read_bytes()[:size_bytes])
    with pytest.raises(SprayerError, match=r"colours\.onnx is not an ONNX model"):
        open_model(path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": "soya"}, "no model 'soya'.*green.*soy"),
        ({"model": "green", "protect": ["soy"]}, "does not classify plants"),
        ({"spray": ["nettle"]}, "no class 'nettle'.*Soy, thistle, dock"),
        ({"spray": ["dock"], "protect": ["Dock"]}, "both name 'dock'"),
    ],
)
def test_invalid_name_error_lists_choices(colour_model, overrides, message):
    path = colour_model()
    with pytest.raises(SprayerError, match=message):
        open_detector(DetectorConfig(**{"model": path.name, **overrides}), path.parent)


def test_thread_count_is_passed_to_onnx_runtime(colour_model):
    session = open_model(colour_model(cpu_gain=0.1), threads=3).model.session.inference_session
    assert session.get_session_options().intra_op_num_threads == 3


@requires_no_gpu
@pytest.mark.parametrize(
    ("provider", "has_gpu", "fell_back"),
    [("auto", False, False), ("cpu", True, False), ("auto", True, True), ("cuda", False, True), ("tensorrt", 0, True)],
)
def test_cpu_fallback_is_reported(colour_model, monkeypatch, tmp_path, capfd, provider, has_gpu, fell_back):
    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(onnx_session, "is_gpu_present", lambda: has_gpu)
    detector = open_model(colour_model(), provider=provider)
    assert (detector.provider, detector.fell_back) == ("cpu", fell_back)
    assert not capfd.readouterr().out


def test_engine_cache_is_keyed_by_model_and_runtime(monkeypatch, tmp_path):
    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path))
    options = onnx_session.build_provider_options("tensorrt", b"one")
    assert options["trt_fp16_enable"]
    assert (
        Path(options["trt_engine_cache_path"])
        == onnx_session.get_engine_cache_directory(b"one")
        != onnx_session.get_engine_cache_directory(b"two")
    )
    monkeypatch.setattr(onnxruntime, "__version__", "0")
    assert Path(options["trt_engine_cache_path"]) != onnx_session.get_engine_cache_directory(b"one")
