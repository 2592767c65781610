import numpy as np
import pytest
from pydantic import ValidationError

from sprayerd.detectors.detector import View
from tests.detectors import graphs, harness
from tests.detectors.graphs import open_model
from tests.detectors.harness import run_cli_json

VIEW = View(0.001)


def render_frame():
    image = np.full((320, 512, 3), harness.SOIL, np.uint8)
    image[70:76, 200:206], image[270:280, 10:20] = harness.WEED, harness.CROP
    return image


def compute_bounding_box_px(scores):
    rows, columns = np.nonzero(scores >= 128)
    edges = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    return (edges / (scores.shape[::-1] * 2) * (512, 320, 512, 320)).round().tolist()


@pytest.mark.parametrize("cell_by_cell", [False, True])
@pytest.mark.parametrize(
    ("grid", "expected_box_px"),
    [
        ({}, [192, 64, 256, 128]),
        ({"rows": 2}, [192, 0, 256, 160]),
        ({"columns": 4}, [128, 64, 256, 128]),
        ({"cell_m": 0.032}, [192, 64, 224, 96]),
    ],
)
def test_small_weed_marks_whole_cell(tmp_path, cell_by_cell, grid, expected_box_px):
    model = graphs.write_tiles_model(tmp_path / "m.onnx", cell_by_cell)
    assert compute_bounding_box_px(open_model(model, tiles=grid).detect(render_frame(), VIEW).target) == expected_box_px


def test_config_overrides_class_roles(tmp_path):
    result = open_model(graphs.write_tiles_model(tmp_path / "m.onnx"), spray=["soy"], protect=["weed"]).detect(
        render_frame(), VIEW
    )
    assert (compute_bounding_box_px(result.target), compute_bounding_box_px(result.protect)) == (
        [0, 256, 64, 320],
        [192, 64, 256, 128],
    )


def test_rows_and_cell_m_are_mutually_exclusive(tmp_path):
    with pytest.raises(ValidationError, match="either cell_m"):
        open_model(tmp_path / "m.onnx", tiles={"rows": 3, "cell_m": 0.1})


def test_turf_model_meets_minimum_f1(shared):
    assert run_cli_json("evaluate", "turf", shared / "data/lawn/val", "--json")["f1"] >= 0.9
