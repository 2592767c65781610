"""Moves each tall plant in a detection to where it stands, as parallax shows it further from the nadir."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE, DetectionResult, ScoreMap
from sprayerd.core.events import PlantHeight
from sprayerd.core.mapping.camera import Camera

BACKGROUND_SCORE = 80  # of the ground that a plant hid; below the threshold of every sensitivity
MAX_PADDING = 0.3


class Plants(NamedTuple):
    labels: NDArray[np.int32]  # from 1, in the order of `boxes`
    boxes: NDArray[np.int32]  # left, top, width and height


class PaddedDetection(NamedTuple):
    """A plant below the tracked surface may stand outside the frame."""

    detection: DetectionResult
    padding_px: int = 0  # on each side of the maps


def find_plants(detection: DetectionResult, threshold: int) -> Plants:
    scores = detection.target if detection.protect is None else cv2.max(detection.target, detection.protect)
    mask = cv2.threshold(scores, threshold - 1, 1, cv2.THRESH_BINARY)[1]
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    return Plants(np.asarray(labels, np.int32), np.asarray(stats[1:, :4], np.int32))


def relocate_plants(
    detection: DetectionResult, camera: Camera, heights: Sequence[PlantHeight], threshold: int
) -> PaddedDetection:
    """Each plant takes the nearest of `heights`. Its ground contacts need no correction."""
    if not heights:
        return PaddedDetection(detection)
    labels, boxes = find_plants(detection, min(threshold, THRESHOLD_SCORE))
    if not len(boxes):
        return PaddedDetection(detection)
    size_px, measured = np.array(detection.target.shape[::-1]), np.array(heights)
    centres = (boxes[:, :2] + boxes[:, 2:] / 2) / size_px
    fractions = measured[((centres[:, None] - measured[:, :2]) ** 2).sum(axis=2).argmin(axis=1), 2]
    shifts_m = fractions * camera.height_m * camera.compute_ground_rays(*centres.T)
    new_centres = np.column_stack(camera.to_image(camera.to_ground(*centres.T) - shifts_m))
    new_sizes_px = np.maximum(1, np.ceil(boxes[:, 2:] * (1 - fractions[:, None]))).astype(int)
    new_corners_px = np.rint(new_centres.clip(-MAX_PADDING, 1 + MAX_PADDING) * size_px - new_sizes_px / 2).astype(int)
    padding_px = math.ceil(max(0, -new_corners_px.min(), (new_corners_px + new_sizes_px - size_px).max()))

    def pad_map(values: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return np.asarray(cv2.copyMakeBorder(values, *(padding_px,) * 4, cv2.BORDER_CONSTANT), np.uint8)

    originals = [scores for scores in (detection.target, detection.protect) if scores is not None]
    is_moved = np.concatenate([[False], fractions != 0]).take(labels)
    maps: list[ScoreMap] = [pad_map(np.where(is_moved, np.minimum(old, BACKGROUND_SCORE), old)) for old in originals]
    valid_mask = detection.valid_mask
    if padding_px or valid_mask is not None:
        valid_mask = pad_map(np.ones(labels.shape, np.uint8) if valid_mask is None else valid_mask.view(np.uint8)) > 0
    for index in np.flatnonzero(fractions).tolist():
        (left, top, width, height), (new_width, new_height) = boxes[index].tolist(), new_sizes_px[index].tolist()
        new_left, new_top = (new_corners_px[index] + padding_px).tolist()
        old_box = np.s_[top : top + height, left : left + width]
        new_box = np.s_[new_top : new_top + new_height, new_left : new_left + new_width]
        is_plant = labels[old_box] == index + 1
        for old, new in zip(originals, maps, strict=True):
            plant = cv2.resize(old[old_box] * is_plant, (new_width, new_height), interpolation=cv2.INTER_NEAREST_EXACT)
            np.maximum(new[new_box], plant, out=new[new_box])
            if valid_mask is not None:
                valid_mask[new_box] |= plant > 0
    protect = None if detection.protect is None else maps[1]
    return PaddedDetection(DetectionResult(maps[0], protect, valid_mask), padding_px)
