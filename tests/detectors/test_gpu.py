"""The GPU paths, on sessions that report a GPU provider and compute on the CPU."""

import threading
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from hil.bench.device import wait_until
from sprayerd.config.rig import build_rig
from sprayerd.daemon.detector_thread import DetectorWorker
from sprayerd.detectors.model import gpu, onnx_session
from sprayerd.pipeline.frame_processor import CameraFrame, FrameContext, FrameProcessor
from tests.detectors.graphs import parse_graph, write_hash_model
from tests.rigs import build_config

SIZE_PX = (160, 120)
CAMERAS = [{"height_m": height_m, "size_px": SIZE_PX, "hfov_deg": 20} for height_m in (1.0, 1.05, 0.96)]


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """Each run's session, provider and input shape."""
    recorded_runs = []

    class FakeGpuSession(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers, **_):
            super().__init__(graph, options, providers=["CPUExecutionProvider"])
            self.provider_names = [name for name, _ in providers]

        def get_providers(self):
            return self.provider_names

        def run(self, names, feed):
            recorded_runs.append((id(self), self.provider_names[0], next(iter(feed.values())).shape))
            return super().run(names, feed)

    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeGpuSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: list(onnx_session.PROVIDERS.values()))
    monkeypatch.setattr(onnx_session, "find_cuda_error", lambda: None)
    return recorded_runs


def open_processor(model, provider="tensorrt"):
    config = build_config(camera=CAMERAS, detector={"model": str(model), "provider": provider})
    processor = FrameProcessor.open(config, build_rig(config))
    processor.warm_up([SIZE_PX] * len(CAMERAS))
    return processor


def create_frame(camera, height_m=1.0, size_px=SIZE_PX):
    image = np.random.default_rng(camera).integers(60, 110, (*size_px[::-1], 3), np.uint8)
    for index in range(camera + 1):
        image[30:50, 10 + 50 * index : 30 + 50 * index] = (40, 170, 50)
    return CameraFrame(camera, 0.0, image, FrameContext(height_m))


@pytest.mark.parametrize("model", ["plants", "soy", "rows"])
def test_a_batch_is_one_run_and_matches_single_frames(runs, model):
    processor, frames = open_processor(model), [create_frame(2), create_frame(0)]
    expected = [processor.process_frames([frame], 0)[0] for frame in frames]
    runs.clear()
    observations = processor.process_frames(frames, 0)
    assert [shape[0] for _, provider, shape in runs if provider.startswith("Tensorrt")] == [len(CAMERAS)]
    for observation, single in zip(observations, expected, strict=True):
        assert observation.camera == single.camera
        assert np.abs(observation.detection.target.astype(int) - single.detection.target).max() <= 1


@pytest.mark.parametrize("model", ["plants", "turf", "hash"])
def test_tensorrt_receives_no_new_shape_after_the_warm_up(runs, model, tmp_path):
    processor = open_processor(write_hash_model(tmp_path / "hash.onnx") if model == "hash" else model)
    warm_runs = set(runs)
    assert len({session for session, *_ in warm_runs}) == len(warm_runs)
    for height_m in (0.6, 1.5):
        processor.process_frames([create_frame(camera, height_m) for camera in range(3)], 0)
    assert set(runs) == warm_runs
    processor.process_frames([create_frame(0, size_px=(160, 240))], 0)  # a camera that connected late
    assert not any(provider.startswith("Tensorrt") for _, provider, _ in set(runs) - warm_runs)


@pytest.mark.parametrize(
    "body", ["mean = ReduceMean(pixels) output = Sub(pixels, mean)", "output = Reshape(pixels, shape)"]
)
def test_a_graph_that_mixes_or_rejects_a_batch_runs_frame_by_frame(runs, body):
    constant = "shape = Constant<value = int64[2] {1, 4}>() pixels = Cast<to = 1>(image) "
    graph = parse_graph("(uint8[1, 4] image) => (float[1, 4] output)", constant + body)
    session = onnx_session.OnnxSession(graph.SerializeToString(), "model", "cuda")
    inputs = [np.full((1, 4), value, np.uint8) for value in (0, 100)]
    with session.pin_input_shapes():
        session.run_frames(inputs)
    assert np.array_equal(session.run_frames(inputs), [session.run(tensor) for tensor in inputs])


@pytest.mark.parametrize(("provider", "expected_batch_sizes"), [("cuda", [3]), ("cpu", [1, 1, 1])])
def test_the_detector_thread_batches_only_on_a_gpu(runs, provider, expected_batch_sizes):
    events = []
    worker = DetectorWorker(open_processor("plants", provider), events.append, ())
    runs.clear()
    for camera in (1, 2, 0):
        consumers = SimpleNamespace(context=FrameContext(1.0), add_observation=lambda observation: None)
        worker.submit_frame(camera, 0.0, create_frame(camera).image, consumers)
    (thread := threading.Thread(target=worker.run, daemon=True)).start()
    wait_until(lambda: len(events) == 3, "three observations")
    worker.stop()
    thread.join()
    assert [event.camera for event in events] == [1, 2, 0]
    assert [shape[0] for *_, shape in runs] == expected_batch_sizes


@pytest.mark.skipif(gpu.is_gpu_present() or not onnxruntime.cuda_version, reason="needs the GPU build and no GPU")
def test_the_cuda_probe_names_the_first_missing_part_and_prints_nothing(monkeypatch, capfd):
    assert "libcuda.so.1: cannot open shared object file" in gpu.find_cuda_error.__wrapped__()
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load"))
    monkeypatch.setattr(gpu, "find_load_error", lambda library: library if "cudnn" in library else None)
    assert gpu.find_cuda_error.__wrapped__() == "libcudnn.so.9"
    monkeypatch.setattr(gpu, "find_load_error", lambda library: None)
    assert gpu.find_cuda_error.__wrapped__() == "the CUDA provider did not load"
    assert not capfd.readouterr().out
