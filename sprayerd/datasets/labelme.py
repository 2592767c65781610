"""LabelMe: one JSON file of shapes, or of image-level flags, for each image."""

import base64
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from shapely import LineString, Point, get_coordinates, get_exterior_ring

from sprayerd.datasets.annotations import LabelledImage, PlantAnnotation
from sprayerd.datasets.directory import DatasetDirectory, FileStemIndex, parse_label_path, read_bytes, wrap_parse_errors
from sprayerd.datasets.images import orient_annotations, read_oriented_size_px
from sprayerd.errors import SprayerError

IGNORE_LABEL = "__ignore__"
RESERVED_LABELS = (IGNORE_LABEL, "_background_")
STROKE_RADIUS_PX = 5  # as LabelMe rasterizes points and lines


def read_annotations(directory: DatasetDirectory) -> list[LabelledImage]:
    image_index, image_directories = FileStemIndex(directory.images), {image.parent for image in directory.images}
    external_paths = [
        path for path in directory.list_sibling_files("labels", "annotations") if path.suffix.lower() == ".json"
    ]
    labelled_images, flagged_images, ignored_images = {}, {}, set()
    for path in dict.fromkeys(directory.filter_by_suffix(".json") + external_paths):
        with wrap_parse_errors(path):
            document = json.loads(read_bytes(path))
            if not isinstance(document, dict) or not {"shapes", "imagePath"} <= document.keys():
                continue
            # imagePath is stale after an image and its label file are renamed together.
            image = image_index.find(path) or image_index.find(path.parent / parse_label_path(document["imagePath"]))
            if image is None or (path.parent in image_directories and image.parent != path.parent):
                if not path.is_relative_to(directory.root):
                    continue
                raise SprayerError(f"{path} labels {document['imagePath']}, which is missing; copy the images too")
            if image in labelled_images:
                raise SprayerError(f"{path} is a second LabelMe file for {image}; remove one, or restore its image")
            labelled_images[image] = LabelledImage(image, tuple(_read_plants(document, image)))
            if any(shape["label"].strip() == IGNORE_LABEL for shape in document["shapes"]):
                ignored_images.add(image)
            flags = [name for name, is_set in (document.get("flags") or {}).items() if is_set]
            if len(flags) == 1 and flags[0] not in RESERVED_LABELS:
                flagged_images[image] = LabelledImage(image, label=flags[0].strip())
    has_shapes = any(labelled_image.plants for labelled_image in labelled_images.values())
    selected_images = labelled_images if has_shapes or not flagged_images else flagged_images
    if selected_images and selected_images.keys() <= ignored_images:
        raise SprayerError(f"{directory.root}: every image has an {IGNORE_LABEL} shape; label or delete those shapes")
    # An ignored region may contain plants, so its image counts as unlabelled.
    return [labelled_image for image, labelled_image in selected_images.items() if image not in ignored_images]


def _read_plants(document: dict[str, Any], image: Path) -> list[PlantAnnotation]:
    size_px = (int(document.get("imageWidth") or 0), int(document.get("imageHeight") or 0))
    size_px = size_px if min(size_px) > 0 else read_oriented_size_px(image)
    groups = defaultdict(list)
    for index, shape in enumerate(document["shapes"]):
        if (label := shape["label"].strip()) not in RESERVED_LABELS:
            parts, group_id = _convert_shape(label, shape, size_px), shape.get("group_id")
            # The outlines of one group are the visible parts of one plant.
            is_grouped = group_id is not None and all(part.outline for part in parts)
            groups[label, is_grouped, group_id if is_grouped else index].extend(parts)
    plants = [_merge_parts(parts) for parts in groups.values() if parts]
    return orient_annotations(plants, image, size_px)


def _merge_parts(parts: list[PlantAnnotation]) -> PlantAnnotation:
    if len(parts) == 1:
        return parts[0]
    return PlantAnnotation.from_outline(parts[0].label, [ring for part in parts for ring in part.outline])


def _convert_shape(label: str, shape: dict[str, Any], size_px: tuple[int, int]) -> list[PlantAnnotation]:
    points: NDArray[np.float64] = np.array(shape["points"], float).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ValueError(f"a coordinate of {label} is not a finite number")
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle" | "rotation":
            return [PlantAnnotation.from_outline(label, [points / size_px])]
        case "rectangle":
            return [PlantAnnotation.from_box(label, [*points.min(0) / size_px, *points.max(0) / size_px])]
        case "mask":
            png_bytes = np.frombuffer(base64.b64decode(shape["mask"]), np.uint8)
            pixels = cv2.imdecode(png_bytes, cv2.IMREAD_GRAYSCALE) if png_bytes.size else None
            if pixels is None:
                raise ValueError(f"the mask of {label} is not a PNG image")
            mask = (pixels > 0).astype(np.uint8)
            left, top = points.min(0).astype(int).tolist()
            return [PlantAnnotation.from_mask(label, mask, (left, top), size_px)] if mask.any() else []
        case "circle":
            regions = [Point(points[0]).buffer(float(np.linalg.norm(points[1] - points[0])))]
        case "point" | "points":
            regions = [Point(point).buffer(STROKE_RADIUS_PX) for point in points]
        case "line" | "linestrip":
            regions = [LineString(points).buffer(STROKE_RADIUS_PX)]
        case shape_type:
            raise ValueError(f"shape_type {shape_type!r} of {label} is not supported")
    return [
        PlantAnnotation.from_outline(label, [get_coordinates(get_exterior_ring(region)) / size_px])
        for region in regions
        if region.area
    ]
