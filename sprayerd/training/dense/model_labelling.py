"""Labelling of unlabelled images by trained teachers."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from sprayerd.detectors.detector import Image
from sprayerd.training.dense.network import predict_probabilities
from sprayerd.training.dense.patches import PATCH_PX
from sprayerd.training.dense.samples import PlantInstance, SegmentationSample
from sprayerd.training.loop import enable_mixed_precision, select_device

TILE_STRIDE_PX = PATCH_PX // 2
MIN_PLANT_AREA_PX = 12


def label_image(teachers: Sequence[nn.Module], image: Image) -> SegmentationSample:
    """Each connected region of one predicted class becomes a plant."""
    class_map, plants = predict_class_map(teachers, image), []
    for label in range(1, class_map.max() + 1):
        _, components, statistics, _ = cv2.connectedComponentsWithStats((class_map == label).view(np.uint8))
        for index, (left, top, width, height, area_px) in enumerate(statistics.tolist()[1:], 1):
            if area_px >= MIN_PLANT_AREA_PX:
                mask = (components[top : top + height, left : left + width] == index).view(np.uint8)
                plants.append(PlantInstance(label, left, top, mask, area_px))
    return SegmentationSample(image, plants, is_model_labelled=True)


@torch.no_grad()
def predict_class_map(teachers: Sequence[nn.Module], image: Image) -> NDArray[np.int64]:
    """Sum the teachers' probabilities over overlapping tiles of the size that they were trained on."""
    height, width = image.shape[:2]
    bottom_px, right_px = (max(-side % TILE_STRIDE_PX, PATCH_PX - side) for side in (height, width))
    padded = cv2.copyMakeBorder(cv2.cvtColor(image, cv2.COLOR_BGR2BGRA), 0, bottom_px, 0, right_px, cv2.BORDER_REFLECT)
    device = select_device()
    tiles = torch.from_numpy(padded).to(device).unfold(0, PATCH_PX, TILE_STRIDE_PX).unfold(1, PATCH_PX, TILE_STRIDE_PX)
    tiles = tiles.flatten(0, 1).permute(0, 2, 3, 1)
    with enable_mixed_precision(device):
        probabilities = torch.stack([predict_probabilities(teacher, tiles) for teacher in teachers]).sum(0)
    columns = functional.interpolate(probabilities, PATCH_PX, mode="bilinear").flatten(1).T
    summed = functional.fold(columns, padded.shape[:2], PATCH_PX, stride=TILE_STRIDE_PX)
    return summed.argmax(0)[:height, :width].cpu().numpy()
