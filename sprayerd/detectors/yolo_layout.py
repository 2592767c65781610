"""Identification of a YOLO network's output layout from its shape, metadata and values."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.errors import SprayerError

# v5: a row for each anchor, with an objectness. v8 (and 11): a column for each, without.
# final: a row of corners in pixels, score and class index for each detection.
# rtdetr: as final, but with centre and size in fractions of a stretched input.
Layout = Literal["v5", "v8", "final", "rtdetr"]

DETECTION_COLUMN_COUNT = 6
DEFAULT_DETECTION_COUNT = 300
V5_STRIDES_PX = (4, 8, 16, 32, 64, 128)
V5_ANCHORS_PER_CELL = 3
MAX_NORMALIZED_COORDINATE = 2  # boxes may extend past the image


def identify_layout(session: OnnxSession, tensor: NDArray[Any], class_count: int) -> Layout:
    """Run `session` on `tensor` and return its layout; raise SprayerError if it is unsupported or ambiguous."""
    outputs = session.run(tensor)
    try:
        return _match_layout(session, outputs, tensor.shape[2:], class_count)
    except ValueError as error:
        raise SprayerError(f"{session.name} has an output of shape {outputs[0].shape}, {error}") from None


def _match_layout(
    session: OnnxSession, outputs: list[NDArray[Any]], size_px: Sequence[int], class_count: int
) -> Layout:
    mismatch_error = ValueError(f"which is not that of YOLO v5, v8, v10, 11 or 26 with {class_count} classes")
    if outputs[0].ndim != 3:
        raise mismatch_error
    table, metadata = outputs[0][0], session.metadata
    coefficient_count = outputs[1].shape[1] if len(outputs) > 1 and outputs[1].ndim == 4 else 0
    row_count, column_count = table.shape[0], table.shape[1] - coefficient_count
    has_class_indices = column_count == DETECTION_COLUMN_COUNT and bool((table[:, 5] % 1 == 0).all())
    architecture = f"{metadata.get('head', '')} {metadata.get('description', '').partition(' model')[0]}".lower()
    if re.search("rt-?detr", architecture):
        if not has_class_indices or table[:, :4].max(initial=0) > MAX_NORMALIZED_COORDINATE:
            raise ValueError("an unsupported RT-DETR layout; export it again with the latest Ultralytics")
        _validate_detections(table, class_count)
        return "rtdetr"

    is_final = metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "")
    is_v5_shape = column_count == 5 + class_count
    if not is_final and is_v5_shape and row_count in _get_v5_row_counts(size_px):
        return "v5"
    # With one class, v5 rows also have six columns. Their last is a sigmoid, where a detection has class index 0.
    if has_class_indices and (not is_v5_shape or row_count == DEFAULT_DETECTION_COUNT or (table[:, 5] != 1).all()):
        is_final = True
    if is_final:
        if not has_class_indices:
            raise mismatch_error
        _validate_detections(table, class_count)
        _validate_pixel_boxes(table[:, :4])
        if (table[:, 2:4] < table[:, :2]).any(1)[table[:, 4] > 0.1].any():
            raise ValueError("whose boxes are not left, top, right, bottom")
        return "final"
    if row_count == 4 + class_count + coefficient_count:
        _validate_pixel_boxes(table[:4])
        return "v8"
    if not is_v5_shape or (table[:, 5].any() and not table[:, 4].any()) or table[:, 4:6].max(initial=0) > 1:
        raise mismatch_error
    _validate_pixel_boxes(table[:, :4])
    return "v5"


def _get_v5_row_counts(size_px: Sequence[int]) -> set[int]:
    """Return the anchor count of each head that spans two or more consecutive strides."""
    cell_counts = [-(-size_px[0] // stride) * -(-size_px[1] // stride) for stride in V5_STRIDES_PX]
    ranges = combinations(range(len(cell_counts)), 2)
    return {V5_ANCHORS_PER_CELL * sum(cell_counts[first : last + 1]) for first, last in ranges}


def _validate_detections(table: NDArray[Any], class_count: int) -> None:
    if (class_index := int(table[:, 5].max(initial=0))) >= class_count:
        raise ValueError(f"with class index {class_index} but {class_count} class names; list them all with --classes")
    if table[:, 4].max(initial=0) > 1:
        raise ValueError("whose fifth column is not a score from 0 to 1")


def _validate_pixel_boxes(boxes: NDArray[Any]) -> None:
    if 0 < np.abs(boxes).max(initial=0) <= MAX_NORMALIZED_COORDINATE:
        raise ValueError("whose boxes are not in pixels; export it with `yolo export format=onnx`")
