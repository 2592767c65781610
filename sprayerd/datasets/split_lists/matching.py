"""Applies a split list to a user's own download of its data set.

A list names each image with its perceptual hash, which finds it under any file name, size or JPEG quality.
"""

import csv
import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation, list_classes
from sprayerd.datasets.directory import DatasetDirectory
from sprayerd.datasets.duplicates import MAX_HAMMING_DISTANCE, compute_perceptual_hash
from sprayerd.datasets.images import read_oriented_size_px
from sprayerd.datasets.reader import read_labelled_images
from sprayerd.errors import SprayerError

LIST_DIRECTORY = Path(__file__).parent
MIN_FOUND_FRACTION = 0.5


class SplitEntry(NamedTuple):
    split: str
    name: str
    perceptual_hash: str  # hexadecimal


def list_split_names() -> list[str]:
    return sorted(path.stem for path in LIST_DIRECTORY.glob("*.csv"))


def write_split_list(splits: dict[str, Sequence[LabelledImage]], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(SplitEntry._fields)
        for split, labelled_images in splits.items():
            writer.writerows(
                (split, image.path.stem, np.packbits(compute_perceptual_hash(image) > 0).tobytes().hex())
                for image in labelled_images
            )


def apply_split_list(list_path: Path, download_directory: Path, output_directory: Path) -> dict[str, Any]:
    """Copy the listed images and their labels into `train` and `val`. Return the counts, and the names not found."""
    if output_directory.exists() and any(output_directory.iterdir()):
        raise SprayerError(f"{output_directory} is not empty; give --out a new directory")
    with list_path.open(newline="") as file:
        entries = [SplitEntry(**row) for row in csv.DictReader(file)]
    matches = _match_images(entries, read_labelled_images(DatasetDirectory(download_directory))[0])
    if len(matches) < MIN_FOUND_FRACTION * len(entries):
        raise SprayerError(
            f"{download_directory} holds {len(matches)} of the {len(entries)} images of {list_path.stem}; "
            "check that it is that data set, with its labels"
        )
    splits = defaultdict[str, dict[str, LabelledImage]](dict)
    for entry in filter(matches.__contains__, entries):
        splits[entry.split][entry.name + matches[entry].path.suffix] = matches[entry]
    for split, images_by_name in splits.items():
        _write_split(images_by_name, output_directory / split)
    counts = {split: len(images_by_name) for split, images_by_name in splits.items()}
    return {**counts, "missing": [entry.name for entry in entries if entry not in matches]}


def _match_images(entries: Sequence[SplitEntry], images: Sequence[LabelledImage]) -> dict[SplitEntry, LabelledImage]:
    """Pair the closest hashes first, so that a missing video frame is not replaced by a listed neighbour."""
    image_hashes = np.array([compute_perceptual_hash(image) for image in images])
    bit_count = image_hashes.shape[1]
    packed = np.array([list(bytes.fromhex(entry.perceptual_hash)) for entry in entries], np.uint8)
    distances = (bit_count - (np.unpackbits(packed, axis=1, count=bit_count) * np.float32(2) - 1) @ image_hashes.T) / 2
    pairs = np.argwhere(distances <= MAX_HAMMING_DISTANCE)
    matches, used_indices = dict[SplitEntry, LabelledImage](), set[int]()
    for entry_index, image_index in pairs[distances[*pairs.T].argsort(kind="stable")].tolist():
        if entries[entry_index] not in matches and image_index not in used_indices:
            matches[entries[entry_index]] = images[image_index]
            used_indices.add(image_index)
    return matches


def _write_split(images_by_name: dict[str, LabelledImage], directory: Path) -> None:
    """Write class directories, or else COCO."""
    classes, image_entries, annotations = list_classes(list(images_by_name.values())), [], []
    for image_id, (name, image) in enumerate(images_by_name.items()):
        path = directory / (image.label or "") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image.path, path)
        size_px = read_oriented_size_px(path)
        image_entries.append({"id": image_id, "file_name": name, "width": size_px[0], "height": size_px[1]})
        annotations += [
            {"image_id": image_id, "category_id": classes.index(plant.label), **_encode_shape(plant, size_px)}
            for plant in image.plants
        ]
    if annotations:
        document = {
            "images": image_entries,
            "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
            "annotations": [{"id": index, **annotation} for index, annotation in enumerate(annotations, 1)],
        }
        (directory / "_annotations.coco.json").write_text(json.dumps(document))


def _encode_shape(plant: PlantAnnotation, size_px: tuple[int, int]) -> dict[str, Any]:
    left, top, right, bottom = np.multiply(plant.box, 2 * size_px).round(3).tolist()
    outline = [(part.astype(float) * size_px).round(3).ravel().tolist() for part in plant.outline]
    return {"bbox": [left, top, right - left, bottom - top], "segmentation": outline}
