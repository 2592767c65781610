import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.core.spray_settings import get_score_threshold
from sprayerd.datasets.images import read_image
from sprayerd.datasets.reader import read_split
from sprayerd.detectors.detector import View
from sprayerd.detectors.green import GreenDetector
from sprayerd.simulation.field import WEED_BGR, generate_soil_image


def detect_green_mask(image, m_per_px=0.002, threshold=THRESHOLD_SCORE):
    return cv2.resize(GreenDetector().detect(image, View(m_per_px)).target, image.shape[1::-1]) >= threshold


@given(
    size_px=st.tuples(st.integers(200, 301), st.integers(200, 301)),
    centre_px=st.tuples(st.integers(60, 140), st.integers(60, 140)),
    radius_mm=st.integers(10, 30),
    mm_per_px=st.sampled_from([0.7, 1, 2, 3]),
    gain=st.sampled_from([0.4, 1, 1.5]),
)
def test_mask_matches_weed_position_and_radius(size_px, centre_px, radius_mm, mm_per_px, gain):
    image = generate_soil_image(*size_px, np.random.default_rng(0))
    cv2.circle(image, centre_px, round(radius_mm / mm_per_px), WEED_BGR, cv2.FILLED)
    rows, columns = np.nonzero(detect_green_mask(cv2.convertScaleAbs(image, alpha=gain), mm_per_px / 1000))
    assert np.hypot(columns.mean() - centre_px[0], rows.mean() - centre_px[1]) * mm_per_px < 2
    assert np.sqrt(len(rows) / np.pi) * mm_per_px == pytest.approx(radius_mm, abs=4)


@pytest.mark.parametrize(
    "colour",
    [(0, 0, 0), (128, 128, 128), (255, 255, 255), (110, 190, 215), (125, 160, 172), (230, 180, 120), (40, 60, 150)],
)
def test_grey_straw_sky_and_red_soil_are_not_weeds_at_any_sensitivity(colour):
    assert not detect_green_mask(np.full((64, 64, 3), colour, np.uint8), threshold=get_score_threshold(9)).any()


def test_thin_pale_leaf_is_marked_and_a_single_green_pixel_is_not():
    image = np.full((64, 64, 3), 130, np.uint8)
    image[10:14, 10:40] = (125, 150, 125)
    image[50:52, 50:52] = WEED_BGR
    mask = detect_green_mask(image)
    assert mask[11, 14:36].all() and not mask[30:].any()


def test_single_pixel_frame_is_scored():
    assert detect_green_mask(np.full((1, 1, 3), WEED_BGR, np.uint8), 1e-6).all()


def test_green_detector_does_not_import_onnx_runtime():
    script = (
        "import sys; from sprayerd.detectors.factory import *; "
        "open_detector(DetectorConfig(model='green'), Path()); print('onnxruntime' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_recall_and_precision_on_real_images(shared):
    labelled_images = read_split(shared / "data/soy/val").images[::16]
    predicted_masks = np.array(
        [detect_green_mask(read_image(labelled_image.path)) for labelled_image in labelled_images]
    )
    true_masks = np.array(
        [labelled_image.render_class_map(labelled_image.labels, (640, 640)) > 0 for labelled_image in labelled_images]
    )
    # The median is used because one image has soil annotated as crop.
    assert (
        np.median(
            [
                predicted_mask[true_mask].mean()
                for predicted_mask, true_mask in zip(predicted_masks, true_masks, strict=True)
            ]
        )
        > 0.7
    )
    assert true_masks[predicted_masks].mean() > 0.8


def test_closing_does_not_extend_plant_to_frame_edge():
    image = np.full((480, 640, 3), (75, 100, 135), np.uint8)
    image[6:30, 100:130] = (60, 150, 70)
    rows = np.flatnonzero((GreenDetector().detect(image, View(0.002)).target >= 128).any(axis=1))
    assert (rows[0], rows[-1]) == (3, 14)
