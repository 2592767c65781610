import importlib.util
import signal

import numpy as np
import pytest

from sprayerd.datasets.annotations import LabelledImage
from sprayerd.detectors.model.model_detector import Model
from sprayerd.errors import SprayerError
from sprayerd.training.settings import TrainingSettings
from sprayerd.training.thresholds import select_f1_threshold
from tests.detectors import harness
from tests.detectors.harness import CROP, RADIUS_M, WEED, replay_sprayed_spans, run_cli, run_cli_json


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(thread_count)


def test_model_trained_on_boxes_sprays_only_the_weed(torch, tmp_path, monkeypatch):
    monkeypatch.setattr("sprayerd.training.dense.distillation.BATCH_SIZE", 3)
    dataset_directory, model = (
        harness.write_yolo_dataset(tmp_path / "data", ["soy", "weed"], harness.render_crop_and_weed),
        tmp_path / "m.onnx",
    )
    options = ("--steps", 120, "--no-pretrained", "--mm-per-px", 5)
    assert run_cli_json("train", "dense", dataset_directory, "--out", model, *options)["weeds_hit"] == 1
    assert Model(model).info.m_per_px == 0.005
    assert Model(model).info.field_summary
    assert [path.name for path in tmp_path.glob("m.*")] == ["m.onnx"]
    pulses = replay_sprayed_spans(
        tmp_path, harness.render_top_frames([(WEED, 1.3, -0.24), (CROP, 1.7, 0.24)]), 'model = "m.onnx"'
    )
    assert pulses == [pytest.approx((1, 1.3 - RADIUS_M, 1.3 + RADIUS_M), abs=0.03)]


def test_class_directories_are_rejected_with_alternative_methods(torch, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(20):
        harness.save_image(tmp_path / ("soy", "weed")[index % 2] / f"{index}.png", harness.render_soil(rng))
    with pytest.raises(SprayerError, match=r"outlined or boxed.*hash or tiles"):
        run_cli("train", "dense", tmp_path, "--out", tmp_path / "m.onnx")


def test_missing_torch_error_includes_install_command(tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else find_spec(name))
    with pytest.raises(SprayerError, match=r"needs torch.*pip install '\.\[train\]'"):
        run_cli("train", "dense", tmp_path, "--out", tmp_path / "m.onnx")


def test_resumed_run_matches_uninterrupted_run_with_other_worker_count(torch, tmp_path, monkeypatch):
    from sprayerd.training.dense.optimizer import Muon
    from sprayerd.training.loop import TrainingSpec, fit_network

    def run_training(name, interrupt_step=None, seed=0):
        torch.manual_seed(0)
        network, batches = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.Dropout()), []

        def compute_loss(batch):
            batches.append(batch)
            if len(batches) == interrupt_step:
                signal.raise_signal(signal.SIGINT)
            return network(batch).float().square().mean()

        optimizer = Muon(network, 0.01, 0.1)
        spec = TrainingSpec(12, lambda rng: [rng.random((2, 16, 4, 4), np.float32)], compute_loss, optimizer)
        fit_network(network, spec, TrainingSettings(tmp_path, tmp_path / name, seed=seed))
        return len(batches), [weight.tolist() for weight in network.parameters()]

    with pytest.raises(SprayerError, match="stopped after step 5 of 12"):
        run_training("interrupted", interrupt_step=5)
    with pytest.raises(SprayerError, match="other settings"):
        run_training("interrupted", seed=1)
    expected_weights = run_training("uninterrupted")[1]
    monkeypatch.setattr("sprayerd.training.batches.count_workers", lambda device: 2)
    assert run_training("interrupted") == (7, expected_weights)


def test_export_that_differs_from_torch_is_rejected(torch):
    from sprayerd.training.export import export_to_onnx

    class BranchingModule(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    with pytest.raises(SprayerError, match="does not match torch's outputs"):
        export_to_onnx(BranchingModule(), [np.ones(2, np.float32), -np.ones(2, np.float32)])


def test_f1_threshold_separates_classes():
    assert 0.1 < select_f1_threshold([0.05, 0.1, 0.3, 0.9], [0, 0, 1, 1]) < 0.3


@pytest.mark.parametrize(
    ("side_px", "m_per_px", "expected_side_px", "expected_m_per_px"),
    [(640, 0.002, 512, 0.0025), (2048, None, 512, None), (2048, 0.002, 1638, 0.0025), (256, 0.001, 256, 0.001)],
)
def test_downsampling_is_limited_by_max_m_per_px(
    torch, tmp_path, side_px, m_per_px, expected_side_px, expected_m_per_px
):
    from sprayerd.training.dense.training import compute_training_sizes

    labelled_image = LabelledImage(tmp_path / "a.png")
    harness.save_image(labelled_image.path, np.zeros((side_px, side_px), np.uint8))
    assert compute_training_sizes([labelled_image], m_per_px) == (
        {labelled_image: (expected_side_px, expected_side_px)},
        expected_m_per_px,
    )
