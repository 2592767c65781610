"""Mask images: each pixel's value or colour is its class. Each connected component is a plant."""

import re
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation, list_classes
from sprayerd.datasets.class_names import is_crop, is_ground, is_weed
from sprayerd.datasets.directory import (
    MASK_SUFFIX,
    DatasetDirectory,
    find_nearest_path,
    pair_label_files,
    read_lines,
    wrap_parse_errors,
)
from sprayerd.datasets.images import open_image, orient_annotations
from sprayerd.datasets.labelme import IGNORE_LABEL
from sprayerd.datasets.yolo import read_class_lists
from sprayerd.errors import SprayerError

MASK_DIRECTORIES = ("masks", "mask", "segmentationclass", "segmentationclasspng", "labels", "annotations")
# Instance masks and previews that VOC exports contain: neither input images nor class masks.
AUXILIARY_DIRECTORY = re.compile(r"segmentationobject.*|(segmentationclass|annotations)visualization", re.IGNORECASE)
LABELME_FILES = ("label.png", "label_viz.png")  # beside img.png, in one directory for each image
DEFAULT_CLASS = "weed"
UNNAMED_WHITE = ""  # placeholder label until every mask has been read
NUMBERED_CLASS = re.compile(r'["\s]*(\d+)["\s]*[,;\t]["\s]*([^\s",;][^",;\t]*)')
WHITE = 255  # the one class of a black-and-white mask; among numbered classes, the void border that VOC draws
VOID_CLASS_PATTERN = re.compile(r"_*(ignored?|void|unlabell?ed)_*", re.IGNORECASE)
MAX_BORDER_WIDTH_PX = 8  # VOC's void border is about 5 pixels wide
MAX_VALUE_COUNT = 64  # more than this means a JPEG or a blurred mask
MAX_COMPONENT_COUNT = 20_000

Legend = tuple[dict[int, str], dict[int, str]]  # class names by colour, as CVAT lists them, and by number


def is_mask(path: Path, directory: DatasetDirectory) -> bool:
    directories = {name.lower() for name in path.relative_to(directory.root).parts[-3:-1]}
    is_named_mask = path.stem.lower().endswith(MASK_SUFFIX) or path.name in LABELME_FILES
    return is_named_mask or not directories.isdisjoint(MASK_DIRECTORIES) or _is_auxiliary(path, directory)


def _is_auxiliary(path: Path, directory: DatasetDirectory) -> bool:
    return any(map(AUXILIARY_DIRECTORY.fullmatch, path.relative_to(directory.root).parts[:-1]))


def read_annotations(directory: DatasetDirectory) -> list[LabelledImage]:
    masks = [path for path in directory.images if is_mask(path, directory) and not _is_auxiliary(path, directory)]
    masks += [path for path in directory.list_sibling_files(*MASK_DIRECTORIES) if path.suffix.lower() == ".png"]
    images = [image for image in directory.images if not is_mask(image, directory)]
    pairs = pair_label_files(images, masks)
    pairs |= {
        image: path for image in images if image.name == "img.png" and (path := image.with_name("label.png")).exists()
    }
    legends = read_legends(directory) if pairs else {}
    legend_paths = {path.parent: path for path in reversed(legends) if path}
    images_by_legend: dict[Path | None, list[LabelledImage]] = {}
    for image, path in pairs.items():
        legend_path = legend_paths.get(path.parent) or find_nearest_path(filter(None, legends), path)
        with wrap_parse_errors(path):
            values, names = _read_mask(path, *legends.get(legend_path, ({}, {})))
            plants = [plant for value, name in names.items() for plant in _extract_components(name, values == value)]
        labelled_image = LabelledImage(
            image, tuple(orient_annotations(plants, image, (values.shape[1], values.shape[0])))
        )
        images_by_legend.setdefault(legend_path, []).append(labelled_image)
    return [
        labelled_image
        for path, labelled_images in images_by_legend.items()
        for labelled_image in _resolve_labels(labelled_images, path, legends.get(path, ({}, {}))[1])
    ]


def _resolve_labels(
    labelled_images: list[LabelledImage], legend_path: Path | None, names_by_value: dict[int, str]
) -> list[LabelledImage]:
    """Resolve the label of WHITE and validate the numbering, using all the masks of one legend."""
    labels = set(list_classes(labelled_images))
    names = [name for value, name in sorted(names_by_value.items()) if value]
    if labels == {UNNAMED_WHITE}:
        if len(names) > 1:
            raise SprayerError(f"the masks are black and white, but {legend_path} lists {len(names)} classes; list one")
        return [
            labelled_image.rename_labels({UNNAMED_WHITE: names[0] if names else DEFAULT_CLASS})
            for labelled_image in labelled_images
        ]
    if legend_path and legend_path.suffix.lower() != ".csv" and 0 not in names_by_value and len(names) > 1 and labels:
        is_first_a_plant = is_crop(names[0]) or is_weed(names[0], include_species=True)
        if not is_first_a_plant and names[-1] not in labels:
            raise SprayerError(
                f"{legend_path}: no mask has the value {max(names_by_value)}, so {names[0]!r} may be value 0 or 1; "
                "make the first class `background`, for value 0"
            )
    # Among numbered masks, a white region is void or from another export. It may contain plants, so omit its image.
    if usable_images := [
        labelled_image
        for labelled_image in labelled_images
        if not {UNNAMED_WHITE, IGNORE_LABEL} & set(labelled_image.labels)
    ]:
        return usable_images
    raise SprayerError(
        f"every mask, such as that of {labelled_images[0].path}, has a void region ({WHITE} or {IGNORE_LABEL}); "
        f"label those regions, or if {WHITE} is a class, name it in _classes.csv ({WHITE},weed)"
    )


def read_legends(directory: DatasetDirectory) -> dict[Path | None, Legend]:
    if paths := directory.find_metadata_files("labelmap.txt", "_classes.csv"):
        return {path: _read_legend(path) for path in paths}
    return {path: ({}, _number_classes(path, names)) for path, names in read_class_lists(directory).items()}


def _number_classes(path: Path | None, names: dict[int, str]) -> dict[int, str]:
    """Map pixel values to the names of a plain list. Value 0 is the ground, whether or not the list names it."""
    if names.get(0) == IGNORE_LABEL:  # LabelMe numbers this entry -1
        names = {index - 1: name for index, name in names.items() if index}
    if 0 not in names or is_ground(names[0]):
        return names
    if any("background" in name.casefold() for name in names.values()):
        raise SprayerError(f"{path} lists {names[0]!r} before the background; mask value 0 must be the background")
    return {index + 1: name for index, name in names.items()}


def _read_legend(path: Path) -> Legend:
    lines = [line for line in read_lines(path) if line and not line.startswith("#")]
    with wrap_parse_errors(path):
        if path.suffix.lower() == ".csv":
            names_by_value = {int(row[1]): row[2].strip() for row in map(NUMBERED_CLASS.match, lines) if row}
            if not names_by_value:
                raise ValueError("expected rows of a pixel value and then a class, as in 1,weed")
            return {}, names_by_value
        rows = [line.split(":") for line in lines]
        names_by_colour = {int.from_bytes(bytes(map(int, row[1].split(","))), "big"): row[0] for row in rows}
        return names_by_colour, dict(enumerate(names_by_colour.values()))


def _read_mask(
    path: Path, names_by_colour: dict[int, str], names_by_value: dict[int, str]
) -> tuple[NDArray[np.int32], dict[int, str]]:
    with open_image(path) as image:
        is_indexed = image.mode in ("L", "I", "I;16") or (image.mode == "P" and not names_by_colour)
        pixels = np.asarray(image if is_indexed else image.convert("RGB")).astype(np.int32)
    if not is_indexed and not names_by_colour and (pixels == pixels[..., :1]).all():
        is_indexed, pixels = True, pixels[..., 0]
    values = pixels if is_indexed else pixels @ np.array([1 << 16, 1 << 8, 1], np.int32)
    present_values = [int(value) for value in np.unique(values) if value]
    if len(present_values) > MAX_VALUE_COUNT:
        raise ValueError(f"mask has {len(present_values)} distinct values; save masks as PNG with one value per class")
    legend = names_by_value if is_indexed else names_by_colour
    has_unnamed_white = is_indexed and WHITE in present_values and WHITE not in legend
    if has_unnamed_white:
        present_values.remove(WHITE)
    if is_indexed and not legend:
        legend = {value: f"class{value}" for value in present_values}
    if unnamed_values := [value for value in present_values if value not in legend]:
        description = (
            unnamed_values[0] if is_indexed else "colour {},{},{}".format(*unnamed_values[0].to_bytes(3, "big"))
        )
        raise ValueError(f"no class is named for {description}; list it in labelmap.txt (weed:255,0,0) or classes.txt")
    if has_unnamed_white and not present_values:
        return values, {WHITE: UNNAMED_WHITE}
    void_values = [value for value in present_values if VOID_CLASS_PATTERN.fullmatch(legend[value])] + [
        WHITE
    ] * has_unnamed_white
    class_values = [value for value in present_values if value not in void_values]
    if void_values and _has_void_region(values, void_values, class_values):
        return values, dict.fromkeys(void_values, IGNORE_LABEL)
    return values, {value: legend[value] for value in class_values if not is_ground(legend[value])}


def _has_void_region(values: NDArray[np.int32], void_values: list[int], class_values: list[int]) -> bool:
    """Whether any void pixel is more than MAX_BORDER_WIDTH_PX from a labelled region."""
    kernel = np.ones((2 * MAX_BORDER_WIDTH_PX + 1,) * 2, np.uint8)
    border_mask = cv2.dilate(np.isin(values, class_values).astype(np.uint8), kernel)
    return bool(np.isin(values[border_mask == 0], void_values).any())


def _extract_components(label: str, mask: NDArray[np.bool_]) -> list[PlantAnnotation]:
    component_count, component_labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    if component_count > MAX_COMPONENT_COUNT:
        raise ValueError(f"mask has more than {MAX_COMPONENT_COUNT:,} connected components")
    size_px = (mask.shape[1], mask.shape[0])
    return [
        PlantAnnotation.from_mask(
            label, (component_labels[y : y + height, x : x + width] == index).astype(np.uint8), (x, y), size_px
        )
        for index, (x, y, width, height, _) in enumerate(stats.tolist()[1:], 1)
    ]
