"""COCO JSON: boxes, polygons and run-length masks."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation
from sprayerd.datasets.directory import (
    MASK_SUFFIX,
    DatasetDirectory,
    FileStemIndex,
    parse_label_path,
    parse_split_name,
    read_bytes,
    wrap_parse_errors,
)
from sprayerd.datasets.images import MAX_PIXELS, orient_annotations, read_oriented_size_px
from sprayerd.errors import SprayerError


def read_annotations(directory: DatasetDirectory) -> list[LabelledImage]:
    local_paths = directory.filter_by_suffix(".json")
    # Directories above the root determine the split only if the label files are there too.
    base_directory = directory.root if local_paths else Path(directory.root.anchor)
    image_index = FileStemIndex(
        path.relative_to(base_directory) for path in directory.images if not path.stem.lower().endswith(MASK_SUFFIX)
    )
    labelled_images: dict[Path, LabelledImage] = {}
    for path in local_paths or [
        path for path in directory.list_sibling_files("annotations") if path.suffix.lower() == ".json"
    ]:
        with wrap_parse_errors(path):
            # A file with no "annotations" key only lists images, which are then unlabelled.
            if "annotations" in (document := _read_document(path)):
                for labelled_image in _parse_images(
                    path, document, image_index, base_directory, required=bool(local_paths)
                ):
                    # Another file may list the same image without its labels.
                    if labelled_image.plants or labelled_image.path not in labelled_images:
                        labelled_images[labelled_image.path] = labelled_image
    return list(labelled_images.values())


def read_file_names(path: Path) -> list[str]:
    with wrap_parse_errors(path):
        return [entry["file_name"] for entry in _read_document(path).get("images", ())]


def _read_document(path: Path) -> dict[str, Any]:
    """Return an empty dict if the JSON is not COCO."""
    document = json.loads(read_bytes(path))
    return document if isinstance(document, dict) and {"images", "categories"} <= document.keys() else {}


def _parse_images(
    path: Path, document: dict[str, Any], image_index: FileStemIndex, base_directory: Path, required: bool
) -> list[LabelledImage]:
    names = {str(category["id"]): str(category["name"]).strip() for category in document["categories"]}
    annotations = defaultdict(list)
    for annotation in document.get("annotations") or ():
        annotations[str(annotation["image_id"])].append(annotation)
    labelled_images = []
    for entry in document["images"]:
        image_path = image_index.find(
            path.parent.relative_to(base_directory)
            / (parse_split_name(path.stem) or "")
            / parse_label_path(entry["file_name"])
        )
        if image_path is None:
            if required:
                raise SprayerError(f"{path} lists {entry['file_name']}, which is missing; export the images too")
            continue
        image_path = base_directory / image_path
        size_px = (int(entry.get("width") or 0), int(entry.get("height") or 0))
        size_px = size_px if min(size_px) > 0 else read_oriented_size_px(image_path)
        plants = []
        for annotation in annotations[str(entry["id"])]:
            if (category := str(annotation["category_id"])) not in names:
                raise ValueError(f"a label of {entry['file_name']} has category {category}, which is not listed")
            plants.append(_parse_annotation(names[category], annotation, size_px))
        labelled_images.append(LabelledImage(image_path, tuple(orient_annotations(plants, image_path, size_px))))
    return labelled_images


def _parse_annotation(label: str, annotation: dict[str, Any], size_px: tuple[int, int]) -> PlantAnnotation:
    shape = annotation.get("segmentation") or []
    if isinstance(shape, dict):
        mask = _decode_rle(shape)
        if mask.any():
            return PlantAnnotation.from_mask(label, mask, (0, 0), (mask.shape[1], mask.shape[0]))
    elif parts := [np.array(part, float).reshape(-1, 2) / size_px for part in shape if len(part) >= 6]:
        return PlantAnnotation.from_outline(label, parts)
    left, top, width, height = map(float, annotation["bbox"])
    return PlantAnnotation.from_box(label, (np.array([left, top, left + width, top + height]) / (size_px * 2)).tolist())


def _decode_rle(rle: dict[str, Any]) -> NDArray[np.uint8]:
    from pycocotools import mask

    height, width = rle["size"]
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"mask size must be 1 to {MAX_PIXELS:,} pixels, got {width} × {height}")
    compressed_rle = mask.frPyObjects(rle, height, width) if isinstance(rle["counts"], list) else rle
    return np.ascontiguousarray(mask.decode(compressed_rle))
