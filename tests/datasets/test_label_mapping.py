"""Labels map to the right classes, or the data set is rejected."""

import base64
import json

import cv2
import numpy as np
import pytest

from sprayerd.datasets.reader import read_split
from sprayerd.errors import SprayerError
from tests.datasets import exports
from tests.datasets.exports import (
    HEIGHT_PX,
    NORMALIZED_BOXES,
    WIDTH_PX,
    build_class_map,
    build_labelme,
    write_file,
    write_image,
    write_mask,
)

WHITE_MASK = np.uint8(build_class_map() > 0) * 255


def read_labels(root):
    return {image.path.stem: sorted(image.labels) for image in read_split(root).images}


def write_mask_pair(root, name, pixels):
    write_image(root / "images" / f"{name}.jpg")
    write_mask(root / "masks" / f"{name}.png", pixels)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("labels.txt", "__ignore__\r\n_background_\r\nsoy\r\nweed\r\n"),
        ("classes.txt", "__ignore__\nbackground\nsoy\nweed"),
        ("classes.txt", "BG\nsoy\nweed"),
        ("data.yaml", "names: {1: soy, 2: weed}"),
    ],
)
def test_mask_values_are_not_shifted(tmp_path, file_name, content):
    write_mask_pair(tmp_path, "a", build_class_map())
    write_file(tmp_path / file_name, content)
    assert {plant.label: plant.box for plant in read_split(tmp_path).images[0].plants} == NORMALIZED_BOXES


@pytest.mark.parametrize(
    ("pixels", "classes", "message"),
    [
        (build_class_map(), "Boden\nsoy\nweed", "value 0 or 1"),
        (build_class_map(), "soy\nweed\nbackground", "before the background"),
        (WHITE_MASK, "soy\nweed", "black and white"),
    ],
)
def test_ambiguous_class_list_is_rejected(tmp_path, pixels, classes, message):
    write_mask_pair(tmp_path, "a", pixels)
    write_file(tmp_path / "classes.txt", classes)
    with pytest.raises(SprayerError, match=message):
        read_split(tmp_path)


def test_a_void_region_is_not_a_weed(tmp_path):
    write_mask_pair(tmp_path, "a", np.uint8(build_class_map() == 1))
    write_mask_pair(tmp_path, "void", WHITE_MASK)
    write_file(tmp_path / "classes.txt", "weed")
    assert read_labels(tmp_path) == {"a": ["weed"]}


@pytest.mark.parametrize(("void_value", "void_row"), [(255, ""), (255, "255,void"), (3, "3,__ignore__")])
def test_mask_is_omitted_for_void_region_but_not_for_void_border(tmp_path, void_value, void_row):
    border, region = np.zeros((2, HEIGHT_PX, WIDTH_PX), np.uint8)
    border[5:25, 5:25] = region[5:25, 50:70] = void_value
    border[10:20, 10:20] = region[10:20, 10:20] = 1
    write_file(tmp_path / "_classes.csv", f"0,background\n1,weed\n{void_row}")
    write_mask_pair(tmp_path, "region", region)
    with pytest.raises(SprayerError, match="has a void region"):
        read_split(tmp_path)
    write_mask_pair(tmp_path, "rim", border)
    assert read_labels(tmp_path) == {"rim": ["weed"]}
    assert "1 unlabelled images are excluded, such as region.jpg" in read_split(tmp_path).notes


def test_an_image_with_an_ignored_labelme_shape_is_omitted(tmp_path):
    shapes = [{"label": label, "points": [[0, 0], [9, 0], [9, 9]]} for label in ("weed", "__ignore__")]
    write_image(tmp_path / "b.jpg")
    write_file(tmp_path / "b.json", build_labelme("b.jpg", shapes))
    with pytest.raises(SprayerError, match="every image has an __ignore__ shape"):
        read_split(tmp_path)
    exports.export_labelme_json(tmp_path, ".", "a")
    assert read_labels(tmp_path) == {"a": ["soy", "weed"]}
    assert "1 unlabelled images are excluded, such as b.jpg" in read_split(tmp_path).notes


def test_a_labelme_list_does_not_number_yolo_classes(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", exports.YOLO_BOXES)
    write_file(tmp_path / "labels.txt", "__ignore__\n_background_\nsoy\nweed")
    with pytest.raises(SprayerError, match="ambiguous"):
        read_split(tmp_path)


def test_each_labelme_export_directory_has_its_own_numbering(tmp_path):
    for name in ("soy", "weed"):
        for file_name in ("img.png", "label_viz.png"):
            write_image(tmp_path / f"{name}_json" / file_name)
        write_mask(tmp_path / f"{name}_json/label.png", np.uint8(build_class_map() == 1))
        write_file(tmp_path / f"{name}_json/label_names.txt", f"_background_\n{name}\n")
    assert [image.labels for image in read_split(tmp_path).images] == [["soy"], ["weed"]]


ENCODED_MASK = base64.b64encode(cv2.imencode(".png", np.ones((10, 20), np.uint8))[1]).decode()


@pytest.mark.parametrize(
    ("shapes", "expected_px"),
    [
        ([{"shape_type": "circle", "points": [[30, 20], [36, 28]]}], (20, 10, 40, 30)),
        ([{"shape_type": "point", "points": [[30, 20]]}], (25, 15, 35, 25)),
        ([{"shape_type": "linestrip", "points": [[30, 20], [50, 20]]}], (25, 15, 55, 25)),
        ([{"shape_type": "mask", "points": [[30, 20], [49, 29]], "mask": ENCODED_MASK}], (30, 20, 50, 30)),
        ([{"group_id": 0, "points": [[x, 5], [x + 9, 5], [x, 15]]} for x in (10, 40)], (10, 5, 49, 15)),
    ],
)
def test_labelme_shapes_have_the_expected_bounds(tmp_path, shapes, expected_px):
    write_image(tmp_path / "monday/a.jpg")
    write_image(tmp_path / "monday/unlabelled.jpg")
    write_file(tmp_path / "monday/a.json", build_labelme("a.jpg", [{"label": "weed"} | shape for shape in shapes]))
    ((plant,),) = (image.plants for image in read_split(tmp_path).images)
    assert np.multiply(plant.box, (WIDTH_PX, HEIGHT_PX) * 2) == pytest.approx(expected_px)


def test_labelme_flags_classify_whole_images(tmp_path):
    for name, flags in {"a": {"soy": True, "weed": False}, "b": {"weed": True}, "c": {"weed": False}}.items():
        write_image(tmp_path / f"monday/{name}.jpg")
        write_file(tmp_path / f"monday/{name}.json", build_labelme(f"{name}.jpg", [], flags))
    assert read_labels(tmp_path) == {"a": ["soy"], "b": ["weed"]}


def test_a_coco_image_list_marks_no_clean_ground(tmp_path):
    exports.export_roboflow_coco(tmp_path, "val", "a")
    write_image(tmp_path / "val/b.jpg")
    images = [{"id": index, "file_name": f"{name}.jpg"} for index, name in enumerate("ab")]
    write_file(tmp_path / "val/image_info.json", json.dumps({"images": images, "categories": []}))
    assert read_labels(tmp_path) == {"a": ["soy", "weed"]}


@pytest.mark.parametrize(
    "mask_path", ["labels/0_L.png", "masks/0_image_mask2.png", "Ground Truth/0.png", "train_labels/0.png", "cut/0.png"]
)
def test_a_mask_directory_is_not_a_class(tmp_path, mask_path):
    write_image(tmp_path / "images/0.jpg")
    write_mask(tmp_path / mask_path, WHITE_MASK)
    with pytest.raises(SprayerError, match=f"{mask_path} looks like a label file"):
        read_split(tmp_path)


@pytest.mark.parametrize(
    ("label_path", "content"),
    [
        ("monday/a.jpg.json", '{"objects": []}'),
        ("labels/other.txt", exports.YOLO_BOXES),
        ("annotations.xml", '<image name="monday/a.jpg"><box label="weed" xtl="1"/></image>'),
        ("species.txt", "1 data/a.jpg common ragweed"),
        ("species.txt", "weed\tdata\\a.jpg"),
        ("species.csv", "file;species\na.jpg;weed"),
    ],
)
def test_unsupported_labels_do_not_fall_back_to_directory_names(tmp_path, label_path, content):
    write_image(tmp_path / "monday/a.jpg")
    write_file(tmp_path / label_path, content)
    with pytest.raises(SprayerError, match=f"{label_path} looks like a label file"):
        read_split(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("README.txt", "Examples: b.jpg is blurred"),
        ("README.dataset.txt", "Collected in one region.\nb.jpg is blurred"),
        ("weed/field_notes.txt", "Blurred: b.jpg"),
        ("about.txt", "Note that weed/b.jpg is blurred"),
    ],
)
def test_documentation_may_mention_an_image(tmp_path, file_name, content):
    for path in ("soy/a.jpg", "weed/b.jpg"):
        write_image(tmp_path / path)
    write_file(tmp_path / file_name, content)
    assert read_labels(tmp_path) == {"a": ["soy"], "b": ["weed"]}


def test_class_directories_may_have_an_index_and_a_parent(tmp_path):
    for path in ("photos/soy/a.jpg", "photos/weed/b.jpg"):
        write_image(tmp_path / path)
    write_file(tmp_path / "labels.csv", "a.jpg,soy\nb.jpg,weed")
    write_file(tmp_path / "val.txt", "a.jpg\nb.jpg")
    write_file(tmp_path / "README.txt", "Taken in June")
    assert read_labels(tmp_path) == {"a": ["soy"], "b": ["weed"]}
