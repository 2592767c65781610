"""One directory of images for each class."""

import re
from collections.abc import Sequence
from pathlib import Path

from sprayerd.datasets.annotations import LabelledImage, list_classes
from sprayerd.datasets.directory import MASK_SUFFIX, DatasetDirectory, parse_label_path, parse_split_name, read_bytes
from sprayerd.datasets.images import open_image
from sprayerd.datasets.masks import MAX_VALUE_COUNT
from sprayerd.errors import SprayerError

UNLABELLED = frozenset({"no_label", "unlabeled", "unlabelled"})
IMAGE_DIRECTORY = re.compile(r"(jpeg)?(image|img|photo|picture|frame)s?|rgb|raw|data(set)?|labell?ed", re.IGNORECASE)
ANNOTATION_DIRECTORY = re.compile(
    r"(.*[\W_])?((label|mask|annotation|ground[\W_]?truth)s?([\W_\d].*)?|anno?s?|gt|seg|segmentation.*)", re.IGNORECASE
)
ANNOTATION_SUFFIXES = (".csv", ".json", ".jsonl", ".mat", ".ndjson", ".npy", ".tsv", ".txt", ".xml")
DOCUMENTATION_STEM = re.compile(
    r"(.*[\W_])?(read[\W_]?me|notes?|licen[cs]e|change(log|s)|citation|credits)([\W_\d].*)?", re.IGNORECASE
)
GEOMETRY_PATTERN = re.compile(r"bbox|bounding|x_?min|xtl|points|polygon|region|coordinates|rectangle|\d+,\d+,\d+,\d+")


def read_annotations(directory: DatasetDirectory) -> list[LabelledImage]:
    labelled_images = []
    for image in directory.images:
        names = image.parent.relative_to(directory.root).parts
        # Ignore directories above the split, such as the root of an unpacked archive.
        names_below_split = names[
            max((i + 1 for i, name in enumerate(names[:-1]) if parse_split_name(name)), default=0) :
        ]
        label = next(
            (name for name in names_below_split if not (parse_split_name(name) or IMAGE_DIRECTORY.fullmatch(name))),
            None,
        )
        if label and label.lower() not in UNLABELLED:
            labelled_images.append(LabelledImage(image, label=label.strip()))
    if path := _find_annotation_file(directory, labelled_images) or _find_mask(directory, labelled_images):
        raise SprayerError(
            f"{path} looks like a label file, but its format is unsupported or its name matches no image. Give each "
            "label file its image's name (images/001.jpg, masks/001.png), or export as COCO. If the directories are "
            "the classes, move the label files out."
        )
    return labelled_images


def _find_annotation_file(directory: DatasetDirectory, labelled_images: Sequence[LabelledImage]) -> Path | None:
    """Return an annotation file, whose presence means that the directory names are not the labels."""
    image_names = {image.name.casefold() for image in directory.images}
    image_keys = image_names | {image.stem.casefold() for image in directory.images}
    classes = [name.casefold() for name in list_classes(labelled_images)]
    for path in directory.files:
        is_data_file = path.suffix.lower() in ANNOTATION_SUFFIXES
        if not is_data_file and path.name.casefold() not in image_names:
            continue
        directories = [name for name in path.relative_to(directory.root).parts[:-1] if name.lower() not in UNLABELLED]
        # A directory above the classes, such as an unpacked archive, may have any name.
        candidates = directories[-1:] + [name for name in directories if name.casefold() in classes]
        if any(map(ANNOTATION_DIRECTORY.fullmatch, candidates)) or path.stem.lower().endswith(MASK_SUFFIX):
            return path
        if is_data_file:
            text = read_bytes(path).decode(errors="replace").casefold()
            lists_images = not image_names.isdisjoint(_extract_record_fields(path, text))
            # A split list, or an index that names every class directory, adds no labels.
            is_split_list = path.suffix.lower() == ".txt" and parse_split_name(path.stem)
            is_index = (is_split_list or all(name in text for name in classes)) and not GEOMETRY_PATTERN.search(text)
            if path.stem.casefold() in image_keys or (lists_images and not is_index):
                return path
    return None


def _extract_record_fields(path: Path, text: str) -> list[str]:
    """Return the tokens of `text` that may be the image name of a label record, as opposed to a mention in prose."""
    if path.suffix.lower() != ".txt":
        return re.findall(r"[\w.()-]+", text)
    if DOCUMENTATION_STEM.fullmatch(path.stem):
        return []
    rows = (re.findall(r"[\w.()/\\-]+", line) for line in text.splitlines())
    # A record starts or ends with its image's path, disregarding numeric columns.
    rows = ([field for field in row if re.search(r"[^\d.-]", field)] for row in rows)
    return [parse_label_path(field).name for row in rows for field in row[:1] + row[-1:]]


def _find_mask(directory: DatasetDirectory, labelled_images: Sequence[LabelledImage]) -> Path | None:
    """Return a mask from a directory of any name, by sampling one image of each class and one unlabelled image."""
    labels = {labelled_image.path: labelled_image.label for labelled_image in labelled_images}
    samples = {labels.get(path): path for path in directory.images}.values()
    masks = [path for path in samples if _has_mask_colours(path)]
    return next((path for path in masks if path in labels), None) if len(masks) < len(samples) else None


def _has_mask_colours(path: Path) -> bool:
    with open_image(path) as image:
        colours = image.convert("RGB").getcolors(MAX_VALUE_COUNT) or []
    return len(colours) > 1 and any(colour == (0, 0, 0) for _, colour in colours)
