"""Detect the format of a dataset directory, read it, and split it into training and validation images."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from sprayerd.datasets import class_directories, coco, labelme, masks, voc, yolo
from sprayerd.datasets.annotations import LabelledImage, list_classes
from sprayerd.datasets.directory import (
    DatasetDirectory,
    FileStemIndex,
    get_path_split,
    parse_label_path,
    parse_split_name,
    read_lines,
)
from sprayerd.datasets.duplicates import find_near_duplicates
from sprayerd.errors import SprayerError

# Most detailed format first, for an export that contains the same labels in several formats.
READERS = {
    "COCO": coco.read_annotations,
    "mask images": masks.read_annotations,
    "Pascal VOC": voc.read_annotations,
    "YOLO": yolo.read_annotations,
    "LabelMe": labelme.read_annotations,
}
MAX_CLASS_COUNT = 250
HOLDOUT_PERIOD = 5
RUN_COUNT = 20  # adjacent video frames are correlated, so runs of consecutive names are held out
MAX_REPORTED_PAIR_COUNT = 5


@dataclass(frozen=True)
class Split:
    images: tuple[LabelledImage, ...]
    notes: tuple[str, ...]  # for the user: what was read and what was excluded


@dataclass(frozen=True)
class Dataset:
    name: str
    train: tuple[LabelledImage, ...]
    val: tuple[LabelledImage, ...]
    classes: tuple[str, ...]  # those in the training images, sorted
    notes: tuple[str, ...]


def read_split(root: Path) -> Split:
    """Read one split. If `root` contains both training and validation splits, return the validation split."""
    directory = DatasetDirectory(root)
    labelled_images, notes = read_labelled_images(directory)
    splits = _group_by_split(directory, labelled_images)
    if splits["train"] and splits["val"]:
        labelled_images = splits["val"]
        notes.append(f"using its {len(labelled_images)} validation images")
    return Split(tuple(labelled_images), tuple(notes))


def read_dataset(root: Path) -> Dataset:
    directory = DatasetDirectory(root)
    labelled_images, notes = read_labelled_images(directory)
    splits = _group_by_split(directory, labelled_images)
    train, val = splits["train"] + splits[None], splits["val"]
    if splits["test"]:
        notes.append(f"{len(splits['test'])} test images are not used")
    needs_holdout = not val
    if needs_holdout:
        train, val = _split_holdout(train)
    if not train or not val or not list_classes(train):
        raise SprayerError(f"{root} needs labelled images in both its training and its validation split; add more")
    duplicates = find_near_duplicates(train, val)
    if needs_holdout:
        if len(duplicates) <= len(val) / 2:
            moved, duplicates = dict(duplicates), []
            train, val = [*train, *moved], [labelled_image for labelled_image in val if labelled_image not in moved]
        notes.append(f"no validation split, so {len(val)} images are held out for one")
    if duplicates:
        examples = "; ".join(
            " and ".join(str(labelled_image.path.relative_to(directory.root)) for labelled_image in pair)
            for pair in duplicates[:MAX_REPORTED_PAIR_COUNT]
        )
        notes.append(f"{len(duplicates)} near-duplicates across the splits will inflate the metrics: {examples}")
    classes = list_classes(train)
    if val_only_classes := sorted(set(list_classes(val)) - set(classes)):
        notes.append(f"only the validation images have {', '.join(val_only_classes)}, so it cannot be learnt")
    return Dataset(directory.root.name, tuple(train), tuple(val), classes, tuple(notes))


def read_labelled_images(directory: DatasetDirectory) -> tuple[list[LabelledImage], list[str]]:
    if not directory.images:
        raise SprayerError(f"{directory.root} contains no images (JPEG, PNG, BMP, TIFF or WebP)")
    format_name, labelled_images = "", []
    for name, read_annotations in READERS.items():
        if parsed_images := read_annotations(directory):
            format_name, labelled_images = name, parsed_images
            if list_classes(labelled_images):
                break
    if not labelled_images:
        format_name, labelled_images = "class directories", class_directories.read_annotations(directory)
    if not labelled_images:
        raise SprayerError(
            f"{directory.root} has no labels: expected {', '.join(READERS)} or a directory for each class"
        )
    labelled_images = _normalize_labels(labelled_images)
    classes = list_classes(labelled_images)
    if len(classes) > MAX_CLASS_COUNT:
        raise SprayerError(f"{directory.root} has {len(classes)} classes; the maximum is {MAX_CLASS_COUNT}")
    notes = [f"{len(labelled_images)} images, labelled as {format_name}: {', '.join(classes)}"]
    if clean_count := sum(not labelled_image.labels for labelled_image in labelled_images):
        notes.append(f"{clean_count} images have no plant marked, and count as clean ground")
    labelled_paths = {labelled_image.path for labelled_image in labelled_images}
    if excluded_paths := [
        path for path in directory.images if path not in labelled_paths and not masks.is_mask(path, directory)
    ]:
        hint = "; give an empty .txt file to each one that shows clean ground" if format_name == "YOLO" else ""
        notes.append(f"{len(excluded_paths)} unlabelled images are excluded, such as {excluded_paths[0].name}{hint}")
    if format_name == "mask images" and classes == (masks.DEFAULT_CLASS,) and not masks.read_legends(directory):
        notes.append("the masks name no class, so white is read as weed; if it is the crop, name it in classes.txt")
    return labelled_images, notes


def _normalize_labels(labelled_images: list[LabelledImage]) -> list[LabelledImage]:
    """Sort by path, drop zero-area boxes (accidental clicks), and merge labels that differ only in case."""
    canonical_names = {name.casefold(): name for name in list_classes(labelled_images)}
    return [
        replace(labelled_image, plants=tuple(plant for plant in labelled_image.plants if plant.has_area)).rename_labels(
            canonical_names
        )
        for labelled_image in sorted(labelled_images, key=lambda labelled_image: labelled_image.path)
    ]


def _group_by_split(
    directory: DatasetDirectory, labelled_images: list[LabelledImage]
) -> dict[str | None, list[LabelledImage]]:
    """Use the directory names, or else a split list such as val.txt or a COCO file named after the split."""
    image_index = FileStemIndex(labelled_image.path for labelled_image in labelled_images)
    listed_splits: dict[Path | None, str] = {}
    for path in directory.filter_by_suffix(".txt", ".json"):
        if split := parse_split_name(path.stem):
            names = coco.read_file_names(path) if path.suffix.lower() == ".json" else filter(None, read_lines(path))
            # VOC's lists omit the suffix.
            listed_splits |= {
                image_index.find(parse_label_path(name)) or image_index.find(parse_label_path(f"{name}.jpg")): split
                for name in names
            }
    splits: dict[str | None, list[LabelledImage]] = defaultdict(list)
    for labelled_image in labelled_images:
        relative_path = labelled_image.path.relative_to(directory.root)
        splits[
            get_path_split(relative_path, max_depth=len(relative_path.parts)) or listed_splits.get(labelled_image.path)
        ].append(labelled_image)
    return splits


def _split_holdout(labelled_images: list[LabelledImage]) -> tuple[list[LabelledImage], list[LabelledImage]]:
    images_by_class = defaultdict(list)
    for labelled_image in labelled_images:
        images_by_class[labelled_image.label].append(labelled_image)
    val = {
        labelled_image
        for group in images_by_class.values()
        for index, labelled_image in enumerate(group)
        if index // max(1, len(group) // RUN_COUNT) % HOLDOUT_PERIOD == 1
    }
    return [labelled_image for labelled_image in labelled_images if labelled_image not in val], [
        labelled_image for labelled_image in labelled_images if labelled_image in val
    ]
