"""YOLO text files: one box or polygon per line."""

from pathlib import Path

import numpy as np
import yaml

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation
from sprayerd.datasets.directory import (
    DatasetDirectory,
    find_nearest_path,
    pair_label_files,
    read_bytes,
    read_lines,
    wrap_parse_errors,
)
from sprayerd.datasets.labelme import IGNORE_LABEL
from sprayerd.errors import SprayerError

CLASS_LIST_PATTERNS = ("classes.txt", "class_names.txt", "label_names.txt", "*.names", "*.labels", "labels.txt")
MAX_OVERSHOOT_FRACTION = 0.5  # labels may extend past the image edge, but a larger excess indicates pixel coordinates


def read_annotations(directory: DatasetDirectory) -> list[LabelledImage]:
    label_paths = (
        path for path in directory.files + directory.list_sibling_files("labels") if path.suffix.lower() == ".txt"
    )
    pairs = pair_label_files(directory.images, label_paths)
    if not pairs:
        return []
    class_lists = read_class_lists(directory)
    labelled_images = []
    for image, label_path in pairs.items():
        # LabelImg numbers the classes independently in each directory.
        list_path = find_nearest_path(filter(None, class_lists), label_path)
        names = class_lists.get(list_path, {})
        if names.get(0) == IGNORE_LABEL:
            raise SprayerError(
                f"{list_path} starts with {IGNORE_LABEL}, so the YOLO class indices are ambiguous; "
                "list the names from index 0 in classes.txt"
            )
        plants = []
        for line_number, line in enumerate(read_lines(label_path), 1):
            if line and not line.startswith("#"):
                with wrap_parse_errors(f"{label_path}, line {line_number},"):
                    plants.append(_parse_line(line, names))
        labelled_images.append(LabelledImage(image, tuple(plants)))
    return labelled_images


def read_class_lists(directory: DatasetDirectory) -> dict[Path | None, dict[int, str]]:
    """Return the class names by index for each class list file."""
    return {
        path: names
        for path in directory.find_metadata_files("*.yaml", "*.yml", *CLASS_LIST_PATTERNS)
        if (names := _read_class_names(path))
    }


def _read_class_names(path: Path) -> dict[int, str]:
    with wrap_parse_errors(path):
        if path.suffix.lower() not in (".yaml", ".yml"):
            return dict(enumerate(filter(None, read_lines(path))))
        document = yaml.safe_load(read_bytes(path))
        names = (document.get("names") if isinstance(document, dict) else None) or {}
        pairs = dict(names if isinstance(names, dict) else enumerate(names))
        if isinstance(names, str) or not all(isinstance(name, str | int) and name != "" for name in pairs.values()):
            raise ValueError("`names` must list a name for each class")
        return {int(index): str(name).strip() for index, name in pairs.items()}


def _parse_line(line: str, names: dict[int, str]) -> PlantAnnotation:
    index, *coordinates = map(float, line.split())
    if not index.is_integer() or index < 0 or (names and index not in names):
        raise ValueError(f"class {index:g} is not among the {len(names)} named classes")
    label = names.get(int(index), f"class{index:.0f}")
    if len(coordinates) < 4:
        raise ValueError("expected a class and then a box's centre, width and height, or a polygon's corners")
    # A trailing unpaired value is a confidence score.
    points = np.reshape(coordinates[: len(coordinates) // 2 * 2], (-1, 2))
    if np.abs(points - 0.5).max() > 0.5 + MAX_OVERSHOOT_FRACTION:
        raise ValueError("YOLO coordinates are fractions of the image, from 0 to 1")
    if len(points) > 2:
        return PlantAnnotation.from_outline(label, [points])
    centre, size = points
    return PlantAnnotation.from_box(label, [*(centre - size / 2), *(centre + size / 2)])
