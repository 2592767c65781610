import json
import subprocess
import sys

import cv2
import numpy as np
import pillow_heif
import pytest

from sprayerd.errors import SprayerError
from tests.cameras.videos import encode_video
from tests.detectors import graphs, harness
from tests.detectors.harness import CROP, WEED, run_cli, run_cli_json

EXTRA_CLASS_OPTIONS = ("--protect", "[red]odd")


def write_labelled_image(root, image, names, *rows):
    """Each row is a class index and a box's corners, as fractions of the image size."""
    harness.save_image(root / "val" / "a.png", image)
    lines = [
        f"{class_index} {(x0 + x1) / 2} {(y0 + y1) / 2} {x1 - x0} {y1 - y0}" for class_index, x0, y0, x1, y1 in rows
    ]
    (root / "val" / "a.txt").write_text("\n".join(lines))
    (root / "classes.txt").write_text("\n".join(names))
    return root / "val"


def create_soil_image(height_px=320, width_px=512):
    return np.full((height_px, width_px, 3), harness.SOIL, np.uint8)


def test_boxes_are_scored_per_instance(tmp_path):
    detected, missed, crop, false_positive = ((x, 0.1, x + 0.2, 0.5) for x in (0, 0.25, 0.5, 0.75))
    model = graphs.write_box_model(
        tmp_path / "m.onnx", "boxes", [[*false_positive, 0, 0.9], [*detected, 0, 0.8], [*crop, 0, 0.7]]
    )
    split_path = write_labelled_image(
        tmp_path, create_soil_image(), ["Soy", "Weed"], (1, *detected), (1, *missed), (0, *crop)
    )
    metrics = run_cli_json("evaluate", model, split_path, "--json", "--mistakes", tmp_path / "sheet.png")
    assert [metrics[key] for key in ("precision", "recall", "f1")] == [0.3333, 0.5, 0.4]
    assert metrics["classes"]["weed"]["ap50"] == pytest.approx(0.25, abs=0.01)
    assert metrics["confusion"] == {"classes": ["(ground)", "soy", "weed"], "rows": [[0, 0, 1], [0, 0, 1], [1, 0, 1]]}
    sheet = cv2.imread(str(tmp_path / "sheet.png"))
    assert [bool(part.any()) for part in np.hsplit(sheet, 6)] == [True] * 3 + [False] * 3


def test_tiles_are_scored_only_on_positive_and_negative_cells(tmp_path):
    image = create_soil_image()
    image[20:40, 20:40] = image[20:40, 70:80] = image[280:300, 460:480] = WEED
    split_path = write_labelled_image(tmp_path, image, ["weed"], (0, 0, 0, 0.13, 0.2), (0, 0.51, 0.45, 0.55, 0.5))
    metrics = run_cli_json("evaluate", graphs.write_tiles_model(tmp_path / "m.onnx"), split_path, "--json")
    expected = {"cells": 39, "f1": 0.5, "weeds_hit": 0.5, "clean_wetted": 0.027, "accuracy": 0.9487}
    assert {key: metrics[key] for key in expected} == expected


def test_green_is_scored_by_pixels(tmp_path):
    image = create_soil_image()
    image[64:192, :128], image[64:192, 256:384] = WEED, CROP
    split_path = write_labelled_image(
        tmp_path, image, ["soy", "weed"], (1, 0, 0.2, 0.25, 0.6), (0, 0.5, 0.2, 0.75, 0.6)
    )
    metrics = run_cli_json("evaluate", "green", split_path, "--json")
    expected = {"precision": 0.5, "recall": 1, "weeds_hit": 1, "crop_marked": 1, "ground_marked": 0}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=0.03)


def test_stems_are_scored_against_the_class_named_stem(tmp_path):
    image = create_soil_image()
    image[100:300, 123:133] = WEED
    model = graphs.write_box_model(tmp_path / "m.onnx", "stems", [[0.1, 0.2, 0.4, 0.94, 0.9]], {"maize": "protect"})
    stems = [(1, x - 0.01, 0.3, x + 0.01, 0.94) for x in (0.25, 0.3)]
    metrics = run_cli_json(
        "evaluate",
        model,
        write_labelled_image(tmp_path, image, ["maize", "stem"], (0, 0.1, 0.2, 0.4, 0.94), *stems),
        "--json",
    )
    assert [metrics[key] for key in ("f1", "stem_accuracy", "false_stems")] == [1, 0.5, 0]


@pytest.fixture
def class_directories(tmp_path):
    for name, colour in {"soy/a": CROP, "weed/a": WEED, "weed/b": WEED, "[red]odd/a": CROP}.items():
        harness.save_image(tmp_path / "val" / f"{name}.png", np.full((64, 64, 3), colour, np.uint8))
    return tmp_path / "val"


def test_hash_is_scored_on_class_directories_and_names_are_not_markup(tmp_path, class_directories):
    lines = [
        line.split()
        for line in run_cli(
            "evaluate", graphs.write_hash_model(tmp_path / "m.onnx"), class_directories, *EXTRA_CLASS_OPTIONS
        ).splitlines()
    ]
    assert ["accuracy", "0.75"] in lines
    assert ["[red]odd", "0", "1", "0"] in lines


def test_a_labelled_class_of_unknown_role_is_not_scored_as_crop(tmp_path):
    image = create_soil_image()
    image[64:192, :128], image[64:192, 256:384] = WEED, WEED
    split_path = write_labelled_image(
        tmp_path, image, ["Ragweed", "Eclipta"], (1, 0, 0.2, 0.25, 0.6), (0, 0.5, 0.2, 0.75, 0.6)
    )
    with pytest.raises(SprayerError, match=r"Eclipta.*--spray"):
        run_cli("evaluate", "green", split_path)
    assert run_cli_json("evaluate", "green", split_path, "--json", "--spray", "all")["precision"] > 0.95


def test_evaluate_options_cannot_contradict_the_model(tmp_path, class_directories):
    with pytest.raises(SprayerError, match="gives 'soy' the role protect"):
        run_cli("evaluate", graphs.write_hash_model(tmp_path / "m.onnx"), class_directories, "--spray", "Soy")


def test_config_selects_scored_species(tmp_path, class_directories):
    graphs.write_hash_model(tmp_path / "m.onnx")
    harness.replay_sprayed_spans(tmp_path, [create_soil_image(64, 64)], 'model = "m.onnx"\nspray = ["soy"]')
    assert (
        run_cli_json("evaluate", tmp_path / "rig.toml", class_directories, "--json", *EXTRA_CLASS_OPTIONS)["precision"]
        == 0.5
    )


@pytest.mark.parametrize("create_model", [graphs.write_hash_model, graphs.write_tiles_model, lambda _: "green"])
def test_detect_tints_the_weed_and_overwrites_no_input(tmp_path, create_model):
    image = create_soil_image()
    image[140:180, 265:310] = WEED
    for name in ("a/1.png", "b/1.png"):
        harness.save_image(tmp_path / "in" / name, image)
    for _ in range(2):
        output = run_cli("detect", create_model(tmp_path / "m.onnx"), tmp_path / "in", "--out", tmp_path / "in")
    output_paths = {json.loads(line)["picture"] for line in output.splitlines()}
    assert len(output_paths) == len(output.splitlines()) == 2
    output_image = cv2.imread(output_paths.pop()).astype(int)
    assert output_image[172, 290, 2] > WEED[2] + 30
    assert output_image[300, 400] == pytest.approx(harness.SOIL, abs=4)


def test_detect_reads_videos_and_heic_photographs(tmp_path):
    soil, weedy = create_soil_image(), create_soil_image()
    weedy[140:180, 265:310] = WEED
    video_path = encode_video(tmp_path / "a.mov", [soil] * 3 + [weedy] * 3, np.arange(6) / 30, rotation_deg=-90)
    pillow_heif.from_bytes("BGR", weedy.shape[1::-1], weedy.tobytes()).save(tmp_path / "a.HEIC")
    output = run_cli("detect", "green", video_path, tmp_path / "a.HEIC", "--frames", 2, "--out", tmp_path)
    predictions = [json.loads(line) for line in output.splitlines()]
    assert [(item.get("frame"), item["cover"]["(sprayed)"] > 0) for item in predictions] == [
        (1, False),
        (4, True),
        (None, True),
    ]
    assert [cv2.imread(item["picture"]).shape[:2] for item in predictions] == [soil.shape[1::-1]] * 2 + [soil.shape[:2]]


def test_the_error_sheet_requires_an_image_suffix(tmp_path, class_directories):
    with pytest.raises(SprayerError, match=r"\.jpg or \.png"):
        run_cli("evaluate", "green", class_directories, *EXTRA_CLASS_OPTIONS, "--mistakes", tmp_path / "sheet.pdf")


def test_only_training_requires_torch():
    modules = (
        "training.gallery_enrollment",
        "training.importers.dispatch",
        "evaluation.scoring",
        "evaluation.drawing",
        "datasets.reader",
    )
    code = f"import sys; sys.modules['torch'] = None; import {', '.join(f'sprayerd.{name}' for name in modules)}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
