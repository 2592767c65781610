import json

import numpy as np
import onnx
import pytest

from sprayerd.api.replay import replay_job
from sprayerd.detectors.detector import View
from sprayerd.detectors.model.field_summary import FieldSummary, fit_field_summary, summarize_field
from sprayerd.detectors.model.metadata import ModelInfo, parse_model_info
from sprayerd.detectors.model.writer import write_model
from sprayerd.errors import SprayerError
from tests.detectors import harness
from tests.detectors.graphs import ROLES, open_model, parse_graph

VIEW = View(harness.M_PER_PX)


def write_summarized_model(path, images):
    """The model detects only soil, and its field descriptor is the frame's mean colour."""
    graph = parse_graph(
        "(uint8[1, h, w, 4] image) => (float[1, 3, y, x] probabilities, float[1, 4] field_descriptor)",
        """pixels = Cast<to = 1>(image) field_descriptor = ReduceMean<axes = [1, 2], keepdims = 0>(pixels)
        mixed = MatMul(pixels, weights) probabilities = Transpose<perm = [0, 3, 1, 2]>(mixed)""",
        weights=[[0, 0, 0]] * 3 + [[1 / 255, 0, 0]],
    )
    info = ModelInfo(method="dense", classes=ROLES)
    write_model(graph, info, path)
    detector = open_model(path)
    summary = summarize_field(lambda image: detector.describe_field(image, VIEW), images)
    write_model(onnx.load(path), info.model_copy(update={"field_summary": summary}), path)


@pytest.mark.parametrize("seed", range(3))
def test_novelty_is_below_1_for_the_training_distribution_and_above_1_off_its_subspace(seed):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(32, 32)))[0].astype(np.float32)
    descriptors = rng.standard_normal((500, 16), np.float32) @ basis[:16] + 3
    summary = FieldSummary.model_validate_json(fit_field_summary(descriptors[:400]).model_dump_json())
    assert max(map(summary.compute_novelty, descriptors[400:])) < 1
    assert min(map(summary.compute_novelty, descriptors[400:] + 1.5 * basis[-1])) > 1


def test_constant_descriptors_give_a_finite_summary():
    assert fit_field_summary(np.ones((10, 3), np.float32)).compute_novelty(np.ones(3, np.float32)) == 0


def test_malformed_summary_is_rejected():
    fields = {"version": 2, "method": "dense", "classes": ROLES, "field_summary": {"mean": [0, 0], "whitening": [[1]]}}
    with pytest.raises(SprayerError, match="whitening must be 2 by 2"):
        parse_model_info(json.dumps(fields), "m.onnx")
    with pytest.raises(SprayerError, match=r"summary's shape \(1,\), got \(0,\)"):
        FieldSummary(mean=[0], whitening=[[1]]).compute_novelty(np.empty(0, np.float32))


@pytest.mark.parametrize("is_familiar", [True, False])
def test_check_replay_and_recording_give_the_same_verdict(tmp_path, is_familiar):
    rng = np.random.default_rng(0)
    write_summarized_model(tmp_path / "m.onnx", [harness.render_soil(rng) for _ in range(5)])
    channel_order = [0, 1, 2] if is_familiar else [0, 2, 0]
    frames = (frame[..., channel_order].copy() for frame in harness.render_top_frames([], 7 / harness.SPEED_MPS))
    camera_toml = "height_m = 0.32\nhfov_deg = 90\nfollow_height = false"  # each frame has new soil
    harness.replay_sprayed_spans(tmp_path, frames, 'model = "m.onnx"', camera_toml)
    report = harness.run_cli_json("check", tmp_path / "rig.toml", "--json")
    assert report["field_is_familiar"] == is_familiar
    assert any("sprayerd learn" in warning for warning in report["warnings"]) != is_familiar
    status = replay_job(tmp_path / "rig.toml", record_path=tmp_path / "job.mcap").status
    assert any(fault.code == "unfamiliar_field" for fault in status.faults) != is_familiar
    assert (status.totals.faulted_m2 > 0.5) != is_familiar
    assert replay_job(tmp_path / "job.mcap").status.totals == status.totals
