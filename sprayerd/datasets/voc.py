"""Pascal VOC: one XML file of boxes for each image."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation
from sprayerd.datasets.directory import DatasetDirectory, pair_label_files, read_bytes, wrap_parse_errors
from sprayerd.datasets.images import orient_annotations, read_oriented_size_px


def read_annotations(directory: DatasetDirectory) -> list[LabelledImage]:
    files = (
        path for path in directory.files + directory.list_sibling_files("annotations") if path.suffix.lower() == ".xml"
    )
    return [_read_labelled_image(image, path) for image, path in pair_label_files(directory.images, files).items()]


def _read_labelled_image(image: Path, path: Path) -> LabelledImage:
    with wrap_parse_errors(path):
        root = ElementTree.fromstring(read_bytes(path))
        width, height = (float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
        size_px = (width, height) if min(width, height) > 0 else read_oriented_size_px(image)
        plants = []
        for element in root.iterfind("object"):
            corners = np.array(
                [float(_require_text(element, f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")]
            )
            plants.append(PlantAnnotation.from_box(_require_text(element, "name"), (corners / (size_px * 2)).tolist()))
    return LabelledImage(image, tuple(orient_annotations(plants, image, size_px)))


def _require_text(element: ElementTree.Element, key: str) -> str:
    if text := element.findtext(key, "").strip():
        return text
    raise KeyError(key)
