import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sprayerd.datasets import directory, images
from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation
from sprayerd.datasets.cells import CLEAN, UNSCORED, WEEDY, compute_cell_labels
from sprayerd.datasets.reader import read_dataset, read_split
from sprayerd.errors import SprayerError
from tests.datasets import exports
from tests.datasets.exports import (
    EXPORTERS,
    HEIGHT_PX,
    NORMALIZED_BOXES,
    WIDTH_PX,
    build_class_map,
    write_file,
    write_image,
)


def assert_labelled(labelled_image):
    assert sorted(labelled_image.labels) == ["soy", "weed"]
    for plant in labelled_image.plants:
        assert plant.box == pytest.approx(NORMALIZED_BOXES[plant.label])
    class_map = labelled_image.render_class_map(["soy", "weed"], (WIDTH_PX, HEIGHT_PX))
    assert (class_map == build_class_map())[build_class_map() > 0].all()
    assert (class_map != build_class_map()).mean() < 0.05


@pytest.mark.parametrize("val", ["val", "valid"])
@pytest.mark.parametrize("write_export", EXPORTERS)
def test_every_export_format_yields_same_labels(tmp_path, write_export, val):
    write_export(tmp_path, "train", "first.a")
    write_export(tmp_path, val, "second")
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ("soy", "weed")
    assert [[labelled_image.path.stem for labelled_image in part] for part in (dataset.train, dataset.val)] == [
        ["first.a"],
        ["second"],
    ]
    assert len(dataset.notes) == 1
    for labelled_image in (*dataset.train, *dataset.val):
        assert_labelled(labelled_image)
    assert [labelled_image.path.stem for labelled_image in read_split(tmp_path).images] == ["second"]


@pytest.mark.parametrize(
    ("write_export", "split"),
    [
        (exports.export_roboflow_yolo, "val"),
        (exports.export_roboflow_yolo, "val/images"),
        (exports.export_ultralytics_yolo, "images/val"),
        (exports.export_cvat_coco, "images/Val"),
        (exports.export_plain_masks, "val"),
    ],
)
def test_split_directory_uses_labels_from_parent(tmp_path, write_export, split):
    write_export(tmp_path, "train", "same")
    write_export(tmp_path, "val", "same")
    (labelled_image,) = read_split(tmp_path / split).images
    assert_labelled(labelled_image)


@pytest.mark.parametrize(
    "write_export", [exports.export_ultralytics_yolo, exports.export_cvat_coco, exports.export_roboflow_coco]
)
def test_equal_stems_in_two_splits_are_distinct(tmp_path, write_export):
    for split in ("train", "val"):
        write_export(tmp_path, split, "0001")
    dataset = read_dataset(tmp_path)
    assert len(dataset.train) == len(dataset.val) == 1
    assert_labelled(dataset.val[0])


@pytest.mark.parametrize("name", ["masks", "labels", "images", "test", "train"])
@pytest.mark.parametrize("write_export", EXPORTERS)
def test_root_directory_name_is_ignored(tmp_path, write_export, name):
    write_export(tmp_path / name, "train", "a")
    write_export(tmp_path / name, "val", "b")
    assert_labelled(read_dataset(tmp_path / name).val[0])


def test_labels_and_class_indices_are_per_directory(tmp_path):
    for name in ("may", "june", "july"):
        write_image(tmp_path / name / "0001.jpg")
    for name, classes in {"may": "soy\nweed", "june": "weed\nsoy"}.items():
        write_file(tmp_path / name / "classes.txt", classes)
        write_file(tmp_path / name / "0001.txt", "0 .5 .5 .2 .2")
    labels = {labelled_image.path.parent.name: labelled_image.labels for labelled_image in read_split(tmp_path).images}
    assert labels == {"may": ["soy"], "june": ["weed"]}


def test_a_mask_legend_may_come_from_a_spreadsheet(tmp_path):
    exports.export_roboflow_masks(tmp_path, "val", "a")
    write_file(
        tmp_path / "val/_classes.csv", '\ufeffPixel Value;Class\r\n0;background\r\n"1";"soy"\r\n2\tweed\r\n;\r\n'
    )
    assert_labelled(read_split(tmp_path).images[0])


def test_holdout_of_class_directories_is_stratified(tmp_path):
    for name, image_count in {"Maize": 40, "thistle/june": 10, "unlabeled": 3}.items():
        for index in range(image_count):
            write_image(tmp_path / name / f"{name[0]}{index:02}.jpg")
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ("Maize", "thistle")
    assert [labelled_image.label for labelled_image in dataset.val] == ["Maize"] * 8 + ["thistle"] * 2
    assert len(dataset.train) == 40
    assert "3 unlabelled images are excluded" in " ".join(dataset.notes)


def test_held_out_image_has_no_duplicate_in_training(tmp_path):
    for index in range(20):
        write_image(tmp_path / "weed" / f"{index:02}.jpg", seed=0 if index < 2 else index)
    assert [labelled_image.path.stem for labelled_image in read_dataset(tmp_path).val] == ["06", "11", "16"]


def test_near_duplicates_across_given_splits_are_reported(tmp_path):
    write_image(tmp_path / "train/weed/a.png")
    write_image(tmp_path / "val/weed/other.png")
    brighter_image = Image.open(tmp_path / "train/weed/a.png").resize((120, 60)).point(lambda value: 0.9 * value + 20)
    brighter_image.save(tmp_path / "val/weed/copy.jpg")
    note = read_dataset(tmp_path).notes[-1]
    assert note.startswith("1 near-duplicates")
    assert "val/weed/copy.jpg and train/weed/a.png" in note


@pytest.mark.parametrize("unlabelled_count", [1, 3])
def test_only_an_empty_yolo_file_marks_clean_ground(tmp_path, unlabelled_count):
    exports.export_roboflow_yolo(tmp_path, "val", "a")
    write_image(tmp_path / "val/images/clean.jpg")
    write_file(tmp_path / "val/labels/clean.txt", "")
    for index in range(unlabelled_count):
        write_image(tmp_path / f"val/images/{index}.jpg")
    split = read_split(tmp_path)
    assert {labelled_image.path.stem: len(labelled_image.plants) for labelled_image in split.images} == {
        "a": 2,
        "clean": 0,
    }
    assert split.notes[-1].startswith(f"{unlabelled_count} unlabelled images are excluded")


@pytest.mark.parametrize("tool_applied_exif", [True, False])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_annotations_align_with_exif_oriented_image(tmp_path, orientation, tool_applied_exif):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored_image = Image.fromarray(build_class_map() * 100)
    if tool_applied_exif:
        transposes = Image.Transpose
        stored_image = stored_image.transpose(
            {5: transposes.TRANSPOSE, 6: transposes.ROTATE_90, 7: transposes.TRANSVERSE, 8: transposes.ROTATE_270}[
                orientation
            ]
        )
    stored_image.save(tmp_path / "a.jpg", exif=exif, quality=100)
    write_file(tmp_path / "a.xml", exports.build_voc())
    (labelled_image,) = read_split(tmp_path).images
    image = images.read_image(labelled_image.path)
    assert image.shape[:2] == ((HEIGHT_PX, WIDTH_PX) if tool_applied_exif else (WIDTH_PX, HEIGHT_PX))
    assert (np.round(image[..., 0] / 100) == labelled_image.render_class_map(["soy", "weed"], image.shape[1::-1])).all()


def test_binary_mask_maps_to_weed_class_and_preserves_holes(tmp_path):
    ring = np.zeros((HEIGHT_PX, WIDTH_PX), np.uint8)
    ring[5:30, 5:30], ring[10:20, 10:20] = 255, 0
    write_image(tmp_path / "images/a.jpg")
    exports.write_mask(tmp_path / "masks/a.png", ring)
    assert (read_split(tmp_path).images[0].render_class_map(["weed"], (WIDTH_PX, HEIGHT_PX)) * 255 == ring).all()


def build_coco_without(key):
    document = json.loads(exports.build_coco("a.jpg"))
    del document["annotations"][0][key]
    return json.dumps(document)


@pytest.mark.parametrize(
    ("write_export", "file_name", "content", "message"),
    [
        (exports.export_roboflow_yolo, "labels/a.txt", "\n0 0,5 0,5 0,1 0,1", "line 2"),
        (exports.export_roboflow_yolo, "labels/a.txt", "0 40 20 10 10", "fractions"),
        (exports.export_roboflow_yolo, "labels/a.txt", "2 .5 .5 .1 .1", "class 2"),
        (exports.export_roboflow_yolo, "labels/a.txt", "0 .5 nan .1 .1", "finite"),
        (exports.export_roboflow_yolo, "labels/a.txt", "0 .5 .5", "expected"),
        (exports.export_roboflow_yolo, "labels/a.txt", "0 .5 .5 .1 .1".encode("utf-16"), "UTF-8"),
        (exports.export_roboflow_yolo, "images/a.jpg", b"", "not a readable image"),
        (exports.export_roboflow_coco, "_annotations.coco.json", exports.build_coco("a.jpg")[:-9], "malformed"),
        (exports.export_roboflow_coco, "_annotations.coco.json", "[" * 100_000, "malformed"),
        (exports.export_roboflow_coco, "_annotations.coco.json", exports.build_coco("gone.jpg"), "gone.jpg"),
        (exports.export_roboflow_coco, "_annotations.coco.json", build_coco_without("bbox"), "bbox"),
        (
            exports.export_roboflow_coco,
            "_annotations.coco.json",
            exports.build_coco("a.jpg", "runs").replace("[40, 80]", "[4, 8]"),
            "mask",
        ),
        (exports.export_labelme_json, "a.json", exports.build_labelme("a.jpg").replace("polygon", "cuboid"), "cuboid"),
        (exports.export_labelme_json, "b.json", exports.build_labelme("b.jpg"), "b.jpg, which is missing"),
        (exports.export_labelimg_voc, "a.xml", exports.build_voc()[:-4], "malformed"),
        (exports.export_labelimg_voc, "a.xml", exports.build_voc().replace("xmin", "left"), "xmin"),
        (exports.export_roboflow_masks, "_classes.csv", "Class,Pixel Value\nsoy,1", "pixel value and then"),
        (exports.export_roboflow_masks, "a_mask.png", b"\x89PNG", "not a readable image"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_error_names_malformed_file(tmp_path, write_export, file_name, content, message):
    write_export(tmp_path, "train", "a")
    write_export(tmp_path, "val", "b")
    write_file(tmp_path / "train" / file_name, content)
    with pytest.raises(SprayerError, match=message) as error:
        read_dataset(tmp_path)
    assert f"train/{file_name}" in str(error.value)


def test_truncated_jpeg_is_rejected(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.jpg", (tmp_path / "a.jpg").read_bytes()[:-900])
    with pytest.raises(SprayerError, match=r"a\.jpg is not a readable image"):
        images.read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    ("module", "limit"),
    [(directory, "MAX_FILE_COUNT"), (directory, "MAX_DEPTH"), (directory, "MAX_LABEL_BYTES"), (images, "MAX_PIXELS")],
)
def test_limits_are_enforced(tmp_path, monkeypatch, module, limit):
    exports.export_roboflow_yolo(tmp_path, "train", "a")
    exports.export_roboflow_yolo(tmp_path, "val", "b")
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(SprayerError, match=r"larger than|more than"):
        read_dataset(tmp_path)


def test_unlabelled_directory_error_lists_formats(tmp_path):
    write_image(tmp_path / "train/images/a.jpg")
    with pytest.raises(SprayerError, match="has no labels: expected COCO"):
        read_dataset(tmp_path)


def test_cells_are_weedy_by_box_centre_or_coverage():
    boxes = [(0.1, 0.1, 0.11, 0.11), (0.44, 0.5, 0.79, 1.0)]
    assert compute_cell_labels(boxes, 2, 4).tolist() == [[WEEDY, CLEAN, CLEAN, CLEAN], [CLEAN, WEEDY, WEEDY, UNSCORED]]


@given(st.lists(st.integers(0, 39), min_size=4, max_size=4))
def test_mask_round_trips_through_annotation(coordinates):
    (left, right), (top, bottom) = sorted(coordinates[:2]), sorted(coordinates[2:])
    mask = np.zeros((HEIGHT_PX, WIDTH_PX), np.uint8)
    mask[top : bottom + 1, left : right + 1] = 1
    labelled_image = LabelledImage(None, (PlantAnnotation.from_mask("weed", mask, (0, 0), (WIDTH_PX, HEIGHT_PX)),))
    assert (labelled_image.render_class_map(["weed"], (WIDTH_PX, HEIGHT_PX)) == mask).all()


@pytest.mark.parametrize(
    ("name", "expected_counts"), [("soy", (518, 176)), ("lawn", (317, 68)), ("maize-weeds", (1012, 272))]
)
def test_public_datasets_are_read_completely(shared, name, expected_counts):
    image_counts = [len(read_split(shared / "data" / name / split).images) for split in ("train", "val")]
    assert tuple(image_counts) == expected_counts
