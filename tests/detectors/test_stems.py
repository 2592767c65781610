import cv2
import numpy as np
import pytest

from benchmarks.methods_side_views import HEIGHT_PX, WIDTH_PX, render_side_view
from sprayerd.datasets.annotations import PlantAnnotation
from sprayerd.detectors.detector import View
from sprayerd.detectors.stems.quadtree import binarise_by_blocks, binarise_by_otsu, fit_two_gaussians
from sprayerd.detectors.stems.stem_lines import find_stem
from tests.detectors import graphs, harness
from tests.detectors.graphs import open_model

VIEW = View(0.002)


def render_seedling():
    """The stem is at x = 80 px, and a narrow leaf tip is at x = 130 px."""
    image = np.full((240, 200, 3), harness.SOIL, np.uint8)
    image[60:200, 75:85] = image[20:80, 129:132] = harness.WEED
    cv2.line(image, (80, 64), (125, 22), harness.WEED, 5)
    return image


def detect_contacts(tmp_path, image=None, bottom=200 / 240, **config):
    model = graphs.write_box_model(tmp_path / "m.onnx", "stems", [[0.2, 0.05, 0.7, bottom, 0.9]], {"maize": "protect"})
    return open_model(model, **config).detect(render_seedling() if image is None else image, VIEW).contacts


def test_protected_contact_is_at_stem_base(tmp_path):
    assert detect_contacts(tmp_path) == (pytest.approx((0.4, 200 / 240, False, 0.04, True), abs=0.01),)


def test_sprayed_contact_uses_configured_radius(tmp_path):
    assert detect_contacts(tmp_path, spray=["maize"], stems={"radius_m": 0.1})[0][2:4] == (True, 0.1)


def test_stem_base_at_frame_edge_is_not_on_ground(tmp_path):
    assert not detect_contacts(tmp_path, render_seedling()[:190], bottom=1)[0].on_ground


def test_paper_rule_selects_narrowest_contour(tmp_path):
    assert detect_contacts(tmp_path, stems={"rule": "paper"})[0].x == pytest.approx(0.65, abs=0.01)


def test_seedling_without_stem_is_protected_but_not_sprayed(tmp_path):
    soil_image = np.full((240, 200, 3), harness.SOIL, np.uint8)
    assert detect_contacts(tmp_path, soil_image)[0].x == pytest.approx(0.45)
    assert detect_contacts(tmp_path, soil_image, spray=["maize"]) == ()


@pytest.mark.parametrize(
    ("between", "is_plant_sprayed", "is_soil_sprayed"), [("nothing", 0, 0), ("green", 1, 0), ("everything", 1, 1)]
)
def test_between_option_selects_target_pixels(tmp_path, between, is_plant_sprayed, is_soil_sprayed):
    model = graphs.write_box_model(tmp_path / "m.onnx", "stems", [[0, 0, 1, 1, 0]], {"maize": "protect"})
    target = cv2.resize(
        open_model(model, stems={"between": between}).detect(render_seedling(), VIEW).target, (200, 240)
    )
    assert [target[150, 80] >= 128, target[150, 20] >= 128] == [is_plant_sprayed, is_soil_sprayed]


def test_threshold_is_at_intersection_of_gaussians():
    rng = np.random.default_rng(0)
    block = np.r_[rng.normal(60, 3, 5000), rng.normal(160, 20, 5000)].clip(0, 255).astype(np.uint8).reshape(100, -1)
    assert fit_two_gaussians(block).threshold == pytest.approx(74, abs=3)


def test_block_thresholds_segment_shaded_stem_better_than_otsu():
    stem = np.zeros((200, 200), np.uint8)
    stem[:, 60:72] = 1
    grey = ((100 + 90 * stem) * np.where(np.arange(200) < 100, 1, 0.35)[:, None]).astype(np.uint8)
    assert (binarise_by_blocks(grey, stem) == stem).mean() > 0.99
    assert (binarise_by_otsu(grey, stem) == stem).mean() < 0.8


def test_stems_are_found_among_clutter():
    errors_px = []
    for seed in range(25):
        image, plants = render_side_view(np.random.default_rng([7, seed]))
        for stem_outline, plant_outline in plants:
            stem = find_stem(
                image,
                PlantAnnotation.from_outline("", [plant_outline / (WIDTH_PX, HEIGHT_PX)]).box,
                use_paper_rule=False,
            )
            errors_px.append(abs(stem.base[0] * WIDTH_PX - stem_outline[[0, -1], 0].mean()))
    assert np.mean(np.array(errors_px) < 13) > 0.95


@pytest.mark.parametrize(
    ("box", "expected"), [((0.2, 0.1, 0.6, 0.8), True), ((0.2, 0.1, 0.6, 0.96), False), ((0, 0.1, 0.6, 0.8), False)]
)
def test_base_of_truncated_seedling_is_not_projected_onto_ground(tmp_path, box, expected):
    model = graphs.write_box_model(tmp_path / "m.onnx", "stems", [[*box, 0.9]], {"maize": "protect"})
    assert [contact.on_ground for contact in open_model(model).detect(render_seedling(), VIEW).contacts] == [expected]
