import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.detectors.dense import MAX_INPUT_PIXELS, compute_input_size_px, compute_weed_likelihood
from sprayerd.detectors.detector import View, convert_to_scores
from sprayerd.errors import SprayerError
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.image_field import load_image_field
from tests.detectors.graphs import open_model
from tests.rigs import build_config, build_lanes, simulate_pass

VIEW = View(0.002)
STRIPES = np.repeat(np.repeat(np.uint8([[(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]]), 64, 1), 32, 0)


@pytest.mark.parametrize(
    ("roles", "expected_sprayed", "expected_protected"),
    [
        ({}, [2, 3], [1]),
        ({"spray": ["DOCK"]}, [3], [1]),
        ({"protect": ["soy", "dock"]}, [2], [1, 3]),
        ({"spray": ["soy"]}, [1], None),
        ({"protect": []}, [2, 3], None),
        ({"spray": []}, [], [1]),
    ],
)
def test_config_overrides_class_roles(colour_model, roles, expected_sprayed, expected_protected):
    detector = open_model(colour_model(), **roles)
    result = detector.detect(STRIPES, VIEW)
    assert np.flatnonzero(result.target[0, 4::8] >= THRESHOLD_SCORE).tolist() == expected_sprayed
    assert detector.spares_crop == (result.protect is not None) == (expected_protected is not None)
    if expected_protected:
        assert np.flatnonzero(result.protect[0, 4::8] >= THRESHOLD_SCORE).tolist() == expected_protected


@pytest.mark.parametrize(
    ("info", "size_px", "mm_per_px", "expected_shape"),
    [
        ({"m_per_px": 0.0025}, (640, 480), 2, (48, 64)),
        ({"m_per_px": 0.0025}, (3840, 2160), 1 / 3, (36, 64)),
        ({"m_per_px": 0.0025}, (333, 251), 4, (52, 68)),
        ({"input_size": (512, 512)}, (1280, 960), 7, (48, 64)),
    ],
)
def test_resizing_to_model_scale_preserves_weed_position(colour_model, info, size_px, mm_per_px, expected_shape):
    image = np.zeros((*size_px[::-1], 3), np.uint8)
    centre_px = np.rint(np.multiply(size_px, (0.83, 0.21))).astype(int)
    cv2.circle(image, centre_px.tolist(), size_px[0] // 12, (0, 255, 0), cv2.FILLED)
    target = open_model(colour_model(gain=0.03, **info)).detect(image, View(mm_per_px / 1000)).target
    assert target.shape == expected_shape
    centroid_px = np.argwhere(cv2.resize(target, size_px) >= THRESHOLD_SCORE).mean(0)[::-1]
    assert np.abs(centroid_px - centre_px).max() < size_px[0] / 640


def test_likelihood_keeps_weak_peaks_and_suppresses_neighbours_of_strong_peaks():
    weed = np.zeros((9, 21), np.float32)
    weed[3:6, 3:6] = weed[3:6, 15:18] = 0.2
    weed[4, 4] = 1
    likelihood = compute_weed_likelihood(1 - weed, weed, 1)
    assert likelihood[4, [3, 4, 16]] == pytest.approx([0, 1, 0.2], abs=0.01)
    assert compute_weed_likelihood(1 - weed, weed, 4)[4, 16] == pytest.approx(0.2 / 3.4, abs=0.01)


def test_input_size_is_bounded():
    assert np.prod(compute_input_size_px(64000, 48000)) < 1.02 * MAX_INPUT_PIXELS
    assert compute_input_size_px(0.1, 0.1) == (32, 32)


def test_model_threshold_is_applied(colour_model):
    low_score_image = np.full((32, 32, 3), (0, 120, 0), np.uint8)  # a probability of 0.32
    for threshold, expected_sprayed in ((0.3, True), (0.35, False)):
        assert (
            open_model(colour_model(threshold=threshold)).detect(low_score_image, VIEW).target >= THRESHOLD_SCORE
        ).all() == expected_sprayed


@given(st.floats(0.01, 0.99))
def test_scores_are_monotonic_and_map_threshold_to_128(threshold):
    assert convert_to_scores([0, threshold - 1e-4, threshold + 1e-6, 1], threshold).tolist() == [0, 127, 128, 255]
    assert (np.diff(convert_to_scores(np.linspace(0, 1, 99), threshold).astype(int)) >= 0).all()


def test_cpu_provider_uses_cpu_graph(colour_model):
    assert open_model(colour_model(cpu_gain=-0.1), provider="cpu").detect(STRIPES, VIEW).target[0, 0] >= THRESHOLD_SCORE


@pytest.mark.parametrize(
    ("model_options", "message"),
    [({"gain": np.nan}, "non-finite"), ({"classes": {"weed": "spray"}}, "one map for soil")],
)
def test_invalid_network_output_raises(colour_model, model_options, message):
    with pytest.raises(SprayerError, match=message):
        open_model(colour_model(**model_options)).detect(STRIPES, VIEW)


def test_soy_model_meets_accuracy_limits_on_real_images(shared):
    field = load_image_field(shared / "data/soy/val", None, np.inf)
    config = build_config(camera={"size_px": [640, 480]}, detector={"model": "soy"}, nozzles=build_lanes(32, 0.04))
    score = simulate_pass(field, Drive.from_length(field.length_m, [(0, 2)]), config).score
    # Regression limits. The metrics vary by about one percentage point with frame alignment.
    assert score.hit_pct >= 91
    assert score.crop_wetted_pct <= 7.5
    assert score.bare_wetted_pct <= 2
