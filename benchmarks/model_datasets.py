"""Assemble the training sets of `plants` and `soy`, and the cross-validation folds, at 2.5 mm a pixel.

    python -m benchmarks.model_datasets DATA OUT

DATA holds the data sets that the model cards list. No image of `beans/val` is used.
"""

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

LABELLED_WIDTH_PX = 512
COCO_FILE = "_annotations.coco.json"
JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 85, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
# Name: (pattern, stride through the sorted files, width in pixels). Close views are reduced the most.
UNLABELLED_SOURCES = {
    "cauliflower": ("cauliflower/images/*.jpg", 1, 320),
    "seedlings": ("seedlings/images/*.jpg", 1, 448),
    "rows": ("rows/*/*.jpg", 1, 768),
    "lawn": ("lawn/train/images/*.jpg", 6, 320),
}
# Each fold holds out a video with many weeds and one with few.
SOY_FOLDS = (("GX010233", "GX010015"), ("GX010238", "GX010104"), ("GX010195", "GX010163"), ("GX010025", "GX010189"))
BEANS_VALIDATION_COUNT = 12  # the last frames of beans/train


@dataclass
class Photograph:
    path: Path
    width_px: int
    plants: list[tuple[str, list[list[float]]]] = field(default_factory=list)  # class name and polygons


def read_coco(directory: Path) -> list[Photograph]:
    coco = json.loads((directory / COCO_FILE).read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    photographs = {image["id"]: Photograph(directory / image["file_name"], image["width"]) for image in coco["images"]}
    for annotation in coco["annotations"]:
        photographs[annotation["image_id"]].plants.append(
            (names[annotation["category_id"]], annotation["segmentation"])
        )
    return sorted(photographs.values(), key=lambda photograph: photograph.path)


def write_resized_image(source: Path, destination: Path, width_px: int) -> int:
    """Return the height in pixels."""
    image = cv2.imread(str(source))
    assert image is not None, source
    size_px = width_px, round(len(image) * width_px / image.shape[1])
    destination.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(destination), cv2.resize(image, size_px, interpolation=cv2.INTER_AREA), JPEG_OPTIONS)
    return int(size_px[1])


def write_split(directory: Path, photographs: Iterable[Photograph], width_px: int = LABELLED_WIDTH_PX) -> None:
    images: list[dict[str, Any]] = []
    annotations, category_ids = [], dict[str, int]()
    for index, photograph in enumerate(photographs):
        path, scale = directory / photograph.path.name, width_px / photograph.width_px
        height_px = write_resized_image(photograph.path, path, width_px)
        images.append({"id": index, "file_name": path.name, "width": width_px, "height": height_px})
        for name, polygons in photograph.plants:
            annotations.append(
                {
                    "image_id": index,
                    "category_id": category_ids.setdefault(name, len(category_ids)),
                    "segmentation": [np.multiply(polygon, scale).round(2).tolist() for polygon in polygons],
                }
            )
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    (directory / COCO_FILE).write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def main(data_directory: Path, output_directory: Path) -> None:
    soy, soy_val, beans = (read_coco(data_directory / name) for name in ("soy/train", "soy/val", "beans/train"))
    beans, beans_val = beans[:-BEANS_VALIDATION_COUNT], beans[-BEANS_VALIDATION_COUNT:]
    datasets = {
        "soy": (soy, soy_val),
        "plants": (soy[::3] + beans, beans_val),
        "plants-no-beans": (soy[::3], soy_val[::8]),
        "plants-no-soy": (beans, beans_val),
    }
    for number, videos in enumerate(SOY_FOLDS, 1):
        held_out = [photograph for photograph in soy if any(video in photograph.path.name for video in videos)]
        datasets[f"soy-fold{number}"] = ([photograph for photograph in soy if photograph not in held_out], soy_val)
    for name, splits in datasets.items():
        for split_name, photographs in zip(("train", "val"), splits, strict=True):
            write_split(output_directory / name / split_name, photographs)
    for name, (pattern, stride, width_px) in UNLABELLED_SOURCES.items():
        for index, path in enumerate(sorted(data_directory.glob(pattern))[::stride]):
            write_resized_image(path, output_directory / "unlabelled" / name / f"{index:03}.jpg", width_px)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
