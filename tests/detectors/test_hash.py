import os

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.config.detector import HashConfig
from sprayerd.detectors import hash
from sprayerd.detectors.detector import View
from sprayerd.detectors.gallery import GALLERY_KEY, Gallery, select_majority_label
from sprayerd.detectors.model.model_detector import Model
from sprayerd.detectors.model.writer import write_model
from sprayerd.errors import SprayerError
from tests.detectors import graphs, harness
from tests.detectors.graphs import open_model
from tests.detectors.harness import CROP, M_PER_PX, WEED, render_top_view, run_cli, run_cli_json

UNKNOWN_PLANT = (60, 110, 60)
FRAME = render_top_view(
    [(WEED, 20, 30, 12), (CROP, 64, 64, 12), (UNKNOWN_PLANT, 108, 100, 12)], np.random.default_rng(0)
)
FRAME[90:110, 98:118] = UNKNOWN_PLANT
VIEW = View(M_PER_PX)


@pytest.fixture
def model_path(tmp_path):
    return graphs.write_hash_model(tmp_path / "m.onnx")


def get_spray_flags(detector, view=VIEW):
    target = detector.detect(FRAME, view).target
    return [bool(target[y, x] >= 128) for x, y in ((20, 30), (64, 64), (108, 100), (100, 20))]


@pytest.mark.parametrize(
    ("ranked_labels", "best_rank_label", "rank_sum_label"),
    [([7, 3, 3, 5, 7], 7, 3), ([7, 3, 3, 3, 7], 3, 3), ([1, 2, 2, 1], 1, 1)],
)
def test_majority_vote_applies_tie_rule(ranked_labels, best_rank_label, rank_sum_label):
    assert select_majority_label(ranked_labels, "best_rank") == best_rank_label
    assert select_majority_label(ranked_labels, "rank_sum") == rank_sum_label


@pytest.mark.parametrize(
    ("config", "label"),
    [
        ({"voters": 1}, 0),
        ({"voters": 3}, 1),
        ({}, 0),
        ({"tie_rule": "rank_sum"}, 1),
        ({"shortlist": 1, "voters": 1}, 2),
    ],
)
def test_search_settings_change_best_match(config, label):
    gallery = Gallery.from_features(np.arange(5.0)[:, None], np.uint8([[3], [3], [3], [0], [3]]), [0, 1, 1, 2, 0])
    assert gallery.find_best_match(np.zeros(1), np.uint8([0]), HashConfig(**config))[0] == label


@given(st.integers(0, 999), st.sampled_from([0, 48, 64, 128, 256]))
def test_entry_matches_itself_after_serialization(seed, bit_count):
    rng = np.random.default_rng(seed)
    features, codes = rng.normal(size=(200, 8)), np.packbits(rng.random((200, bit_count)) > 0.5, axis=1)
    gallery = Gallery.from_base64(Gallery.from_features(features, codes, range(200)).to_base64())
    assert gallery.find_best_match(features[seed % 200], codes[seed % 200], HashConfig()) == (
        seed % 200,
        pytest.approx(0, abs=0.01),
    )


def test_unknown_plant_is_reported_and_not_sprayed(model_path):
    detector = open_model(model_path)
    labels = [detection.plant.label for detection in detector.detect_plants(FRAME, VIEW, 0.5)]
    assert sorted(labels) == ["soy", "unknown", "weed"]
    assert get_spray_flags(detector) == [True, False, False, False]


def test_spray_unknown_requires_no_protected_class(model_path):
    detector = open_model(model_path, protect=[], hash={"spray_unknown": True})
    assert get_spray_flags(detector) == [True, False, True, False]
    with pytest.raises(SprayerError, match="for fallow"):
        open_model(model_path, hash={"spray_unknown": True})


def test_lane_regions_are_squares_within_lanes(model_path):
    lanes = tuple(np.float32([[x, 0], [x + 42, 0], [x + 42, 127], [x, 127]]) for x in (0, 43))
    detector, view = open_model(model_path, hash={"regions": "lanes"}), View(M_PER_PX, lanes)
    boxes_px = {
        detection.plant.label: np.multiply(detection.plant.box, 128).tolist()
        for detection in detector.detect_plants(FRAME, view, 0.5)
    }
    assert boxes_px == {"weed": [0, 0, 43, 42], "soy": [43, 42, 86, 85]}
    assert get_spray_flags(detector, view) == [True, False, False, False]


def test_regions_over_limit_are_excluded_from_valid_mask(model_path, monkeypatch):
    monkeypatch.setattr(hash, "MAX_REGIONS", 1)
    valid_mask = open_model(model_path).detect(FRAME, VIEW).valid_mask
    assert [valid_mask[100, 108], valid_mask[30, 20], valid_mask[20, 100]] == [True, False, True]


@pytest.mark.parametrize(
    ("label", "options", "role"),
    [
        ("thistle", ["--spray"], "spray"),
        ("pigweed", [], "spray"),
        ("maize", ["--protect"], "protect"),
        ("WEED", [], "spray"),
    ],
)
def test_enrollment_classifies_previously_unknown_plant(tmp_path, model_path, label, options, role):
    harness.save_image(tmp_path / "new" / "a.png", FRAME[84:116, 92:124])
    result = run_cli_json("teach", model_path, "--label", label, tmp_path / "new", *options)
    assert (result["role"], result["taken_for"], result["gallery"]) == (role, {"unknown": 1}, 14)
    detector = open_model(model_path)
    labels = {detection.plant.label for detection in detector.detect_plants(FRAME, VIEW, 0.5)}
    assert labels == {"soy", "weed", label.lower()}
    assert get_spray_flags(detector) == [True, False, role == "spray", False]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("pigweed", r"b\.png is not a readable"),
        ("Unknown", "--label"),
        (" ", "--label"),
        ("quinoa", "--spray or --protect"),
        ("corn poppy", "--spray or --protect"),
        ("maize", "--spray or --protect"),
    ],
)
def test_failed_enrollment_leaves_model_unchanged(tmp_path, model_path, label, message):
    harness.save_image(tmp_path / "new" / "a.png", FRAME)
    (tmp_path / "new" / "b.png").write_text("not an image")
    original_bytes = model_path.read_bytes()
    with pytest.raises(SprayerError, match=message):
        run_cli("teach", model_path, "--label", label, tmp_path / "new")
    assert model_path.read_bytes() == original_bytes


def test_enrollment_backs_up_each_previous_version(tmp_path, model_path):
    harness.save_image(tmp_path / "new" / "a.png", FRAME[84:116, 92:124])
    (tmp_path / "link.onnx").symlink_to(model_path)
    versions, results = [], []
    for options in ([], [], ["--out", tmp_path / "link.onnx"]):
        versions.append(model_path.read_bytes())
        results.append(run_cli_json("teach", model_path, "--label", "pigweed", tmp_path / "new", *options))
    assert len({*versions, model_path.read_bytes()}) == 4
    assert [(tmp_path / result["backup"]).read_bytes() for result in results] == versions


def test_a_failed_sync_leaves_the_model_intact(model_path, monkeypatch):
    def fail_sync(descriptor):
        raise OSError("No space left on device")

    content = model_path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match="No space"):
        write_model(onnx.load(model_path), Model(model_path).info, model_path, {"comment": "changed"})
    assert {path: path.read_bytes() for path in model_path.parent.iterdir()} == {model_path: content}


def test_enrollment_requires_hash_model(tmp_path):
    with pytest.raises(SprayerError, match="only a hash model"):
        run_cli("teach", graphs.write_tiles_model(tmp_path / "t.onnx"), "--label", "x", tmp_path)


@pytest.mark.parametrize("text", ["", "AAAA", Gallery.from_features(np.ones((1, 3)), np.uint8([[0]]), [9]).to_base64()])
def test_corrupt_gallery_is_rejected(model_path, text):
    write_model(onnx.load(model_path), Model(model_path).info, model_path, {GALLERY_KEY: text})
    with pytest.raises(SprayerError, match="corrupt gallery"):
        open_model(model_path)
