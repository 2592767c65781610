"""Each method trains from random weights on synthetic plants, and its exported model then drives the valves."""

import numpy as np
import pytest

from sprayerd.errors import SprayerError
from tests.detectors import harness
from tests.detectors.harness import CROP, RADIUS_M, WEED, replay_sprayed_spans, run_cli, run_cli_json

torch = pytest.importorskip("torch")

TINY_BACKBONE_OPTIONS = ("--backbone", "test_resnet", "--no-pretrained")
FIELD = [(WEED, 1.3, -0.24), (CROP, 1.7, 0.24)]
SIDE_CAMERA = (
    f"height_m = {harness.SIDE_HEIGHT_M}\nhfov_deg = 73.74\nyaw_deg = 90\nrow_right_m = {harness.ROW_M}\npitch_deg = "
)


@pytest.fixture(scope="module", autouse=True)
def limit_torch_threads():
    """Multiple threads are slower on networks this small, especially under CPU contention."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def field_dataset(tmp_path_factory):
    return harness.write_yolo_dataset(tmp_path_factory.mktemp("field"), ["soy", "weed"], harness.render_crop_and_weed)


@pytest.fixture(scope="module")
def stems_model(tmp_path_factory):
    def render_sample(rng):
        return harness.render_side_view(
            rng.uniform(-0.3, 0) + np.array([0, 0.3]), rng, rng.choice([harness.SIDE_PITCH_DEG, 90])
        )

    dataset_directory = harness.write_yolo_dataset(tmp_path_factory.mktemp("row"), ["maize"], render_sample)
    metrics = run_cli_json(
        "train",
        "stems",
        dataset_directory,
        "--out",
        dataset_directory / "m.onnx",
        *TINY_BACKBONE_OPTIONS,
        "--steps",
        150,
        "--batch",
        4,
    )
    assert metrics["recall"] > 0.8
    return dataset_directory / "m.onnx"


@pytest.mark.parametrize(
    ("method", "options", "tolerance_m"),
    [
        ("hash", ("--steps", 40, "--batch", 6, "--bits", 48), 0.03),
        ("tiles", ("--steps", 120, "--batch", 4, "--grid", "8x8"), 0.09),
        ("tiles", ("--steps", 100, "--batch", 16, "--grid", "8x8", "--cell-by-cell"), 0.09),
        ("boxes", ("--steps", 300, "--batch", 3), 0.04),
    ],
)
def test_trained_model_sprays_only_the_configured_class(tmp_path, field_dataset, method, options, tolerance_m):
    model = tmp_path / "m.onnx"
    training_metrics = run_cli_json("train", method, field_dataset, "--out", model, *TINY_BACKBONE_OPTIONS, *options)
    evaluation_metrics = run_cli_json("evaluate", model, field_dataset / "val", "--json")
    assert evaluation_metrics["f1"] == training_metrics["f1"] > 0.85
    for role_override, nozzle, ahead_m in (("", 1, 1.3), ('spray = ["soy"]', 3, 1.7)):
        pulses = replay_sprayed_spans(tmp_path, harness.render_top_frames(FIELD), f'model = "m.onnx"\n{role_override}')
        assert pulses == [pytest.approx((nozzle, ahead_m - RADIUS_M, ahead_m + RADIUS_M), abs=tolerance_m)]


def render_row_frames(pitch_deg):
    rng = np.random.default_rng(1)
    for frame_index in range(22):
        lens_m = harness.AHEAD_M + harness.SPEED_MPS * frame_index / harness.FPS
        yield harness.render_side_view(np.array([1.3, 1.7]) - lens_m, rng, pitch_deg)[0]


@pytest.mark.parametrize("pitch_deg", [harness.SIDE_PITCH_DEG, 90], ids=["base in view", "base out of view"])
def test_stems_with_spray_role_are_sprayed(tmp_path, stems_model, pitch_deg):
    detector = f'model = "{stems_model}"\nspray = ["maize"]'
    pulses = replay_sprayed_spans(
        tmp_path, render_row_frames(pitch_deg), detector, f"{SIDE_CAMERA}{pitch_deg}", (0.15, harness.ROW_M)
    )
    assert pulses == [pytest.approx((2, position_m - 0.05, position_m + 0.05), abs=0.04) for position_m in (1.3, 1.7)]


def test_stems_are_protected_in_a_sprayed_band(tmp_path, stems_model):
    detector = f'model = "{stems_model}"\nstems.between = "everything"'
    pitch_deg = harness.SIDE_PITCH_DEG
    pulses = replay_sprayed_spans(
        tmp_path, render_row_frames(pitch_deg), detector, f"{SIDE_CAMERA}{pitch_deg}", (harness.ROW_M,)
    )
    is_sprayed = [
        any(start_m <= position_m <= end_m for _, start_m, end_m in pulses) for position_m in (1.1, 1.3, 1.5, 1.7, 1.9)
    ]
    assert is_sprayed == [True, False, True, False, True]


@pytest.fixture(scope="module")
def class_directories(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    for index in range(10):
        harness.save_image(root / "soil" / f"{index}.png", harness.render_soil(rng))
        harness.save_image(
            root / "weed" / f"{index}.png", harness.render_top_view([(WEED, *rng.uniform(40, 88, 2), 30)], rng)
        )
        harness.save_image(
            root / "maize" / f"{index}.png", harness.render_top_view([(CROP, *rng.uniform(40, 88, 2), 30)], rng)
        )
    return root


@pytest.mark.parametrize(("method", "step_count"), [("tiles", 25), ("stems", 60)])
def test_training_accepts_class_directories(tmp_path, class_directories, method, step_count):
    options = ("--out", tmp_path / "m.onnx", *TINY_BACKBONE_OPTIONS, "--steps", step_count, "--batch", 3)
    assert run_cli_json("train", method, class_directories, *options)["f1"] == 1


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("boxes", (), "requires bounding boxes"),
        ("hash", ("--backbone", "resnet9000"), "no backbone 'resnet9000'"),
        ("hash", ("--grid", "5x8"), "--grid is for tiles"),
        ("tiles", ("--grid", "0x8"), "rows and columns"),
        ("tiles", ("--spray", "thistle"), "no class 'thistle'"),
    ],
)
def test_invalid_options_are_rejected_before_training(tmp_path, class_directories, method, options, message):
    with pytest.raises(SprayerError, match=message):
        run_cli("train", method, class_directories, "--out", tmp_path / "m.onnx", *options)


@pytest.mark.parametrize("method", ["dense", "tiles", "boxes", "hash", "stems"])
def test_ambiguous_roles_are_rejected_before_training(tmp_path, method):
    dataset_directory = harness.write_yolo_dataset(tmp_path, ["corn poppy", "chickweed"], harness.render_crop_and_weed)
    with pytest.raises(SprayerError, match=r"corn poppy.*--protect"):
        run_cli("train", method, dataset_directory, "--out", tmp_path / "m.onnx", "--no-pretrained", "--steps", 1)


@pytest.mark.parametrize(("method", "options"), [("stems", ()), ("tiles", ()), ("boxes", ("--backbone", "alexnet"))])
def test_paper_settings_train_and_export(tmp_path, field_dataset, method, options):
    subset_directory = tmp_path / "few"
    for path in [*field_dataset.glob("*/0.*"), field_dataset / "classes.txt"]:
        (subset_directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        (subset_directory / path.parent.name / path.name).write_bytes(path.read_bytes())
    grid = ("--grid", "1x2") if method == "tiles" else ()
    training_options = ("--paper", "--no-pretrained", "--steps", 1, "--batch", 2, *grid, *options)
    assert (
        0
        < run_cli_json("train", method, subset_directory, "--out", tmp_path / "m.onnx", *training_options)["threshold"]
        < 1
    )


@pytest.mark.parametrize("name", ["alexnet", "googlenet", "shufflenet", "vgg16", "resnet50"])
def test_published_backbone_outputs_stride_16_map(name):
    from sprayerd.training.backbones import FeatureMapBackbone

    with torch.device("meta"):
        assert FeatureMapBackbone(name, False, 8)(torch.zeros(2, 96, 160, 3, dtype=torch.uint8)).shape == (2, 8, 6, 10)


def test_the_hash_paper_network_has_its_published_layers():
    from sprayerd.training.hash.network import ResponseNorm, build_paper_backbone

    with torch.device("meta"):
        backbone = build_paper_backbone()
        assert backbone(torch.zeros(1, 208, 208, 3, dtype=torch.uint8)).shape == (1, 4096)
    assert [layer.out_channels for layer in backbone if isinstance(layer, torch.nn.Conv2d)] == [32, 64, 128, 256]
    feature_maps = 100 * torch.randn(1, 12, 3, 3)
    assert torch.allclose(
        ResponseNorm(12)(feature_maps), torch.nn.LocalResponseNorm(5, 5e-4, 0.75, 2)(feature_maps), rtol=1e-4
    )


def test_local_laplacian_amplifies_detail_and_preserves_edges():
    from sprayerd.training.stems.pyramid import apply_local_laplacian

    grey = torch.full((1, 1, 32, 128), 0.1)
    grey[..., 64:] = 0.9
    grey[..., ::2, :32] += 0.04
    filtered = apply_local_laplacian(grey)[0, 0]
    assert filtered[16, 16] - filtered[17, 16] > 1.3 * 0.04
    assert filtered[16, 66] - filtered[16, 61] == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(("dual_nms", "expected_order"), [(True, [0, 4, 5, 3, 2]), (False, [0, 3, 4, 5, 6])])
def test_nms_keeps_decays_or_drops_proposals_by_iou(dual_nms, expected_order):
    from sprayerd.training.boxes.proposals import select_proposals

    # IoUs with the first box of 0.9, 0.75, 0.5 and 0.2, then two disjoint boxes.
    spans = [(0, 100), (0, 90), (25, 100), (0, 50), (80, 100), (200, 300), (400, 500)]
    boxes = torch.tensor([[(left, 0.0, right, 10.0) for left, right in spans]])
    scores = torch.tensor([[1, 0.99, 0.98, 0.9, 0.8, 0.5, 0.01]])
    assert select_proposals(boxes, scores, 5, dual_nms)[0].tolist() == expected_order


def test_anchors_fit_the_labelled_shapes():
    from sprayerd.training.boxes.anchors import fit_anchors

    sizes = np.repeat([[10, 12], [40, 160]], 50, 0) * np.random.default_rng(0).uniform(0.95, 1.05, (100, 2))
    anchors = fit_anchors(sizes, use_paper_settings=False)
    assert np.abs(np.log(sizes[:, None] / anchors)).max(2).min(1).max() < 0.1
    assert set(np.round(np.divide(*fit_anchors(sizes, use_paper_settings=True).T[::-1]), 3)) == {1, 2}
