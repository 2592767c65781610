"""A synthetic field: rows of a broad-leaved crop, with grasses and rosettes as weeds.

`python -m sprayerd.simulation.synthetic_field DIRECTORY` writes a training set for the `drawn` model.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.simulation.field import BARE_START_M, M_PER_PX, Field, Image, generate_soil_image

WIDTH_M = 1.28
ROW_SPACING_M = 0.42
PLANT_SPACING_M = 0.2
WEEDS_PER_M2 = 3.5
PLANT_PATCH_PX = 64  # the side of the square that a plant is drawn in


def generate_synthetic_field(length_m: float, seed: int = 0) -> Field:
    """Generate `length_m` of crop, after `BARE_START_M` of bare soil."""
    rng = np.random.default_rng(seed)
    image = generate_soil_image(round((BARE_START_M + length_m) / M_PER_PX), round(WIDTH_M / M_PER_PX), rng)
    field = Field(image, [], np.zeros(image.shape[:2], bool))
    first_m, last_m = BARE_START_M + 0.07, BARE_START_M + length_m - 0.07
    for row_m in (-ROW_SPACING_M, 0, ROW_SPACING_M):
        for ahead_m in np.arange(first_m + rng.uniform(0.03, 0.1), last_m - 0.03, PLANT_SPACING_M):
            if rng.random() < 0.93:
                jitter_m = rng.uniform(-0.025, 0.025, 2)
                field.crop[_draw_plant(field, ahead_m + jitter_m[0], row_m + jitter_m[1] / 2, "crop", rng)] = True
    weed_count = round(WEEDS_PER_M2 * length_m * WIDTH_M)
    while len(field.weeds) < weed_count:
        ahead_m, right_m = rng.uniform(first_m, last_m), rng.uniform(-1, 1) * (WIDTH_M / 2 - 0.07)
        column, row = field.to_px(np.array(ahead_m), np.array(right_m)).astype(int)
        if not field.crop[row - 15 : row + 15, column - 15 : column + 15].any():
            field.weeds.append(_draw_plant(field, ahead_m, right_m, str(rng.choice(["grass", "rosette"])), rng))
            field.crop[field.weeds[-1]] = False
    return field


def _draw_plant(
    field: Field, ahead_m: float, right_m: float, kind: str, rng: np.random.Generator
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Draw one plant and return the indices of its pixels."""
    leaf_count, length_px, half_width_ratio, colour = {
        "crop": (rng.integers(3, 6), rng.uniform(20, 29), 0.36, (70, 150, 62)),
        "grass": (rng.integers(5, 9), rng.uniform(12, 24), 0.08, (72, 165, 105)),
        "rosette": (rng.integers(6, 10), rng.uniform(8, 17), 0.2, (52, 135, 78)),
    }[kind]
    left, top = field.to_px(np.array(ahead_m), np.array(right_m)).astype(int) - PLANT_PATCH_PX // 2
    patch = field.image[top : top + PLANT_PATCH_PX, left : left + PLANT_PATCH_PX]
    mask = np.zeros(patch.shape[:2], np.uint8)
    centre, tint = np.full(2, PLANT_PATCH_PX / 2), np.array(colour) * rng.uniform(0.88, 1.12, 3)
    for angle in (
        np.linspace(0, 2 * math.pi, leaf_count, endpoint=False) + rng.uniform(0, 6) + rng.normal(0, 0.18, leaf_count)
    ):
        leaf_px = length_px * rng.uniform(0.75, 1)
        leaf_vector = leaf_px * np.array([math.cos(angle), math.sin(angle)])
        box = tuple(centre + leaf_vector / 2), (leaf_px, max(2.0, 2 * half_width_ratio * leaf_px)), math.degrees(angle)
        leaf_colour = tint * rng.uniform(0.85, 1.15)
        cv2.ellipse(patch, box, tuple(leaf_colour), cv2.FILLED, cv2.LINE_AA)
        cv2.ellipse(mask, box, (1,), cv2.FILLED)
        if kind == "crop":
            base, tip = (tuple(point.astype(int).tolist()) for point in (centre, centre + 0.85 * leaf_vector))
            cv2.line(patch, base, tip, tuple(leaf_colour * 1.25), 1, cv2.LINE_AA)
    rows, columns = np.nonzero(mask)
    return rows + top, columns + left


def write_dataset(directory: Path, train_count: int = 80, val_count: int = 16) -> None:
    """Write square images with COCO polygons, using seeds disjoint from the demo's."""
    for split, seeds in (("train", range(1000, 1000 + train_count)), ("val", range(2000, 2000 + val_count))):
        (directory / split).mkdir(parents=True, exist_ok=True)
        coco: dict[str, Any] = {"categories": [{"id": 1, "name": "crop"}, {"id": 2, "name": "weed"}]}
        coco |= {"images": [], "annotations": []}
        for seed in seeds:
            field = generate_synthetic_field(WIDTH_M, seed)
            side_px = field.image.shape[1]
            weed_mask: Image = np.zeros(field.crop.shape, np.uint8)
            for pixels in field.weeds:
                weed_mask[pixels] = 1
            cv2.imwrite(str(directory / split / f"{seed}.png"), field.image[-side_px:])
            coco["images"].append({"id": seed, "file_name": f"{seed}.png", "width": side_px, "height": side_px})
            for category_id, mask in ((1, field.crop.view(np.uint8)), (2, weed_mask)):
                for outline in cv2.findContours(mask[-side_px:], cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]:
                    if len(outline) > 2:
                        identifiers = {"id": len(coco["annotations"]), "image_id": seed, "category_id": category_id}
                        shape = {"bbox": cv2.boundingRect(outline), "segmentation": [(outline.ravel() + 0.5).tolist()]}
                        coco["annotations"].append(identifiers | shape)
        (directory / split / "_annotations.coco.json").write_text(json.dumps(coco))


if __name__ == "__main__":
    write_dataset(Path(sys.argv[1]))
