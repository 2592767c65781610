import numpy as np
import pytest
from scipy.special import erf, softmax

from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.errors import SprayerError
from sprayerd.learning.mobilenet import build_mobilenet_graph
from sprayerd.learning.pretrained_weights import BACKBONE_REPOSITORY, load_weights
from sprayerd.learning.teacher import Teacher
from tests.learning.scenes import TEACHER_CHANNELS, generate_backbone_weights, generate_teacher_weights


def compute_reference_embeddings(weights, image, patch_mask):
    """DINOv2's forward pass in floating point, for a grid of patches as large as the position embeddings'."""

    def apply_linear(values, name):
        return values @ weights[f"encoder.layer.0.{name}.weight"].T + weights[f"encoder.layer.0.{name}.bias"]

    def normalize_tokens(values, name):
        standardized = (values - values.mean(1, keepdims=True)) / values.std(1, keepdims=True)
        return standardized * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    rgb = (image[..., ::-1] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    projection = "embeddings.patch_embeddings.projection"
    tokens = np.einsum("aybxc,dcyx->abd", rgb.reshape(4, 14, 4, 14, 3), weights[f"{projection}.weight"])
    tokens = np.vstack([weights["embeddings.cls_token"][0], tokens.reshape(16, -1) + weights[f"{projection}.bias"]])
    tokens = (tokens + weights["embeddings.position_embeddings"][0])[[True, *patch_mask.ravel()]]
    query, key, value = (
        apply_linear(normalize_tokens(tokens, "encoder.layer.0.norm1"), f"attention.attention.{name}").reshape(
            len(tokens), -1, 64
        )
        for name in ("query", "key", "value")
    )
    attended = np.einsum("hqk,khc->qhc", softmax(np.einsum("qhc,khc->hqk", query, key) / 8, axis=2), value)
    residual = apply_linear(attended.reshape(tokens.shape), "attention.output.dense")
    tokens += residual * weights["encoder.layer.0.layer_scale1.lambda1"]
    hidden = apply_linear(normalize_tokens(tokens, "encoder.layer.0.norm2"), "mlp.fc1")
    residual = apply_linear(hidden * (1 + erf(hidden / 2**0.5)) / 2, "mlp.fc2")
    return normalize_tokens(tokens + residual * weights["encoder.layer.0.layer_scale2.lambda1"], "layernorm")[1:]


def test_the_8_bit_graph_matches_a_floating_point_reference():
    weights, rng = generate_teacher_weights(), np.random.default_rng(0)
    image = rng.integers(0, 256, (8, 8, 3), np.uint8).repeat(7, 0).repeat(7, 1)
    patch_mask = rng.random((4, 4)) < 0.6
    embeddings = Teacher(weights).embed_patches(image, patch_mask)
    assert embeddings.shape == (patch_mask.sum(), TEACHER_CHANNELS)
    assert np.abs(embeddings - compute_reference_embeddings(weights, image, patch_mask)).max() < 0.04


def test_the_backbone_graph_matches_timm(monkeypatch):
    monkeypatch.setattr("sprayerd.learning.mobilenet.MAX_WEIGHT_LEVEL", 2**22)  # timm does not round the stem
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    torch.manual_seed(0)
    network = timm.create_model(BACKBONE_REPOSITORY.partition("/")[2], pretrained=False)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 96, 128, 4), np.uint8)
    pixels[..., 3] = 255
    rgb = (pixels[..., 2::-1] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    inputs = torch.tensor(rgb, dtype=torch.float32).permute(0, 3, 1, 2)
    with torch.no_grad():
        for _ in range(3):  # gives each batch norm statistics other than its defaults
            network.forward_features(inputs)
        expected_maps = [network.eval().blocks[:2](network.bn1(network.conv_stem(inputs)))]
        for stage in network.blocks[2:4]:
            expected_maps.append(stage[:4](expected_maps[-1]))
    graph = build_mobilenet_graph({name: values.numpy() for name, values in network.state_dict().items()})
    feature_maps = OnnxSession(graph.SerializeToString(), "backbone", "cpu", 1).run(pixels)
    for actual, expected in zip(feature_maps, expected_maps, strict=True):
        assert np.linalg.norm(actual - expected.numpy()) < 1e-3 * np.linalg.norm(expected.numpy())


def test_missing_corrupt_or_incompatible_weights_are_reported(tmp_path):
    with pytest.raises(SprayerError, match=r"there is no file .*owner/name/model\.safetensors"):
        load_weights("owner/name", tmp_path)
    (tmp_path / "owner/name").mkdir(parents=True)
    (tmp_path / "owner/name/model.safetensors").write_bytes(b"truncated")
    with pytest.raises(SprayerError, match="not a readable safetensors file"):
        load_weights("owner/name", tmp_path)
    with pytest.raises(SprayerError, match="tensors of facebook/dinov2-small"):
        Teacher(generate_backbone_weights())
    with pytest.raises(SprayerError, match="tensors of timm/mobilenetv4"):
        build_mobilenet_graph(generate_teacher_weights())
