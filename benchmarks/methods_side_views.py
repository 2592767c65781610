"""Draws side views of a maize row, with COCO labels of the seedlings and their stems.

    python -m benchmarks.methods_side_views OUT

A frame is 50 cm of row. It has a blurred row behind, straw, broad-leaved and grassy weeds in front of and behind the
crop, leaves that droop to hang like stems, and bands of shadow. In a third of the frames the feet are out of view.
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.random import Generator
from numpy.typing import NDArray

WIDTH_PX, HEIGHT_PX = 640, 400
SPLITS = {"train": (0, 600), "val": (1, 500)}  # seed and frames

Points = NDArray[np.float64]


def build_ribbon(spine: Points, widths_px: NDArray[np.float64]) -> Points:
    along = np.gradient(spine, axis=0)
    across = along[:, ::-1] * (1, -1) / np.linalg.norm(along, axis=1, keepdims=True) * widths_px[:, None] / 2
    return np.concatenate([spine + across, (spine - across)[::-1]])


def build_leaf(base: Points, start_rad: float, end_rad: float, length_px: float, width_px: float) -> Points:
    """Angles are from straight up. One that ends near ±π hangs down."""
    along = np.linspace(0, 1, 16)
    angles = start_rad + (end_rad - start_rad) * np.minimum(1, 1.4 * along) ** 1.3
    spine = base + np.cumsum(np.column_stack([np.sin(angles), -np.cos(angles)]), 0) * length_px / len(along)
    return build_ribbon(np.vstack([base, spine[:-1]]), width_px * np.sin(np.pi * (0.12 + 0.87 * along)) ** 0.7)


def fill_polygon(image: MatLike, outline: Points, colour: Points) -> None:
    cv2.fillPoly(image, [np.round(outline * 16).astype(np.int32)], colour.tolist(), cv2.LINE_AA, shift=4)


def sample_green(rng: Generator) -> Points:
    return np.array([rng.uniform(45, 95), rng.uniform(130, 165), rng.uniform(70, 115)]) * rng.uniform(0.7, 1.2)


def draw_seedling(image: MatLike, foot: Points, height_px: float, rng: Generator) -> tuple[Points, Points]:
    """Draw one, and return the outline of its stem and every point of it."""
    colour, along = sample_green(rng), np.linspace(0, 1, 8)
    lean = rng.uniform(-0.12, 0.12) * along + rng.uniform(-0.04, 0.04) * along**2
    spine = foot + np.column_stack([lean, -along]) * height_px * rng.uniform(0.55, 0.68)
    stem = build_ribbon(spine, height_px * rng.uniform(0.03, 0.048) * (1 - 0.25 * along))
    parts, side, leaves = [stem], rng.choice([-1, 1]), int(rng.integers(4, 8))
    for fraction in np.linspace(rng.uniform(0.3, 0.5), 1, leaves):
        side, droops = -side, fraction < 0.9 and rng.random() < 0.5
        base = np.array([np.interp(fraction, along, axis) for axis in spine.T])
        end_rad = rng.uniform(2.8, 3.2) if droops else rng.uniform(0.8, 2.2)
        length_px = height_px * (rng.uniform(0.35, 0.55) if fraction > 0.5 else rng.uniform(0.25, 0.36))
        width_px = height_px * rng.uniform(0.03, 0.06)
        parts.append(build_leaf(base, side * rng.uniform(0.2, 0.7), side * end_rad, length_px, width_px))
    for index in rng.permutation(len(parts)):
        fill_polygon(image, parts[index], colour * rng.uniform(0.8, 1.2) + rng.normal(0, 4, 3))
    return stem, np.concatenate(parts)


def draw_weed(image: MatLike, foot: Points, rng: Generator) -> None:
    colour, grassy = sample_green(rng), rng.random() < 0.5
    height_px = rng.uniform(25, 120 if grassy else 85)
    if not grassy:
        fill_polygon(image, build_leaf(foot, 0, rng.normal(0, 0.1), height_px, 3), colour)
    for _ in range(rng.integers(4, 10)):
        if grassy:
            start_rad = rng.normal(0, 0.35)
            blade = build_leaf(foot, start_rad, start_rad * rng.uniform(1, 4), height_px * rng.uniform(0.5, 1), 3.5)
        else:
            angle_rad, base = rng.uniform(-1.9, 1.9), foot - (0, height_px * rng.uniform(0.2, 1))
            blade = build_leaf(base, angle_rad, 1.3 * angle_rad, rng.uniform(14, 34), rng.uniform(7, 14))
        fill_polygon(image, blade, colour * rng.uniform(0.75, 1.2))


def generate_noise(rng: Generator, size_px: int) -> NDArray[np.float32]:
    coarse = rng.standard_normal((HEIGHT_PX // size_px + 2, WIDTH_PX // size_px + 2), np.float32)
    return np.asarray(cv2.resize(coarse, (WIDTH_PX, HEIGHT_PX), interpolation=cv2.INTER_CUBIC), np.float32)


def draw_background(rng: Generator) -> MatLike:
    soil = np.array([0.72, 0.86, 1], np.float32) * np.float32(rng.uniform(70, 170))
    clods = 1 + 0.1 * generate_noise(rng, 4) + 0.1 * generate_noise(rng, 14) + 0.08 * generate_noise(rng, 60)
    image = (clods[..., None] * soil).clip(0, 255).astype(np.uint8)
    for _ in range(rng.integers(20, 120)):
        start, angle_rad = rng.uniform(0, (WIDTH_PX, HEIGHT_PX)), rng.normal(np.pi / 2, 0.7)
        straw = np.array([150, 185, 205]) * rng.uniform(0.6, 1.15)
        fill_polygon(image, build_leaf(start, angle_rad, angle_rad, rng.uniform(15, 70), rng.uniform(2, 6)), straw)
    far_row_px = rng.uniform(70, 170)
    for x in np.arange(rng.uniform(0, 100), WIDTH_PX, 150):
        draw_seedling(image, np.array([x + rng.normal(0, 15), far_row_px]), rng.uniform(110, 160), rng)
    return cv2.GaussianBlur(image, (0, 0), rng.uniform(1.2, 2.5))


def apply_lighting(image: MatLike, rng: Generator) -> MatLike:
    light = np.exp(0.25 * generate_noise(rng, 250) + rng.normal(0, 0.15))
    shadows = np.ones((HEIGHT_PX, WIDTH_PX), np.float32)
    for _ in range(rng.integers(1, 5)):
        ends = rng.uniform(-0.3, 1.3, (2, 2)) * (WIDTH_PX, HEIGHT_PX)
        cv2.line(shadows, *ends.astype(int).tolist(), (rng.uniform(0.35, 0.7),), int(rng.integers(20, 130)))
    gain = (light * cv2.blur(shadows, (9, 9)))[..., None] * np.exp(rng.normal(0, 0.04, 3)).astype(np.float32)
    noisy = cv2.GaussianBlur(image, (3, 3), 0.6) * gain + 3 * rng.standard_normal(image.shape, np.float32)
    return np.asarray(noisy.clip(0, 255), np.uint8)


def render_side_view(rng: Generator) -> tuple[MatLike, list[tuple[Points, Points]]]:
    image, plants = draw_background(rng), []
    ground_px = rng.uniform(405, 440) if rng.random() < 1 / 3 else rng.uniform(330, 385)
    weeds = int(rng.integers(0, 9))
    for _ in range(weeds):
        draw_weed(image, np.array([rng.uniform(0, WIDTH_PX), ground_px - rng.uniform(0, 90)]), rng)
    for x in np.arange(rng.uniform(-320, 0), WIDTH_PX + 160, 320):
        foot = np.array([x + rng.normal(0, 25), ground_px + rng.normal(0, 5)])
        stem, outline = draw_seedling(image, foot, rng.uniform(230, 340), rng)
        if stem[:, 0].min() >= 0 and stem[:, 0].max() <= WIDTH_PX:
            plants.append((stem, outline))
    for _ in range(weeds // 2):
        draw_weed(image, np.array([rng.uniform(0, WIDTH_PX), ground_px + rng.uniform(5, 50)]), rng)
    return apply_lighting(image, rng), plants


def write_split(directory: Path, seed: int, frames: int) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for index in range(frames):
        image, plants = render_side_view(np.random.default_rng([seed, index]))
        cv2.imwrite(str(directory / f"{index:04}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 88])
        images.append({"id": index, "file_name": f"{index:04}.jpg", "width": WIDTH_PX, "height": HEIGHT_PX})
        for stem, outline in plants:
            box = [*outline.min(0).tolist(), *np.ptp(outline, axis=0).tolist()]
            visible = stem.clip(0, (WIDTH_PX, HEIGHT_PX))
            annotations.append({"image_id": index, "category_id": 1, "bbox": box})
            annotations.append({"image_id": index, "category_id": 2, "segmentation": [visible.ravel().tolist()]})
    categories = [{"id": 1, "name": "maize"}, {"id": 2, "name": "stem"}]
    document = {"images": images, "categories": categories, "annotations": annotations}
    (directory / "_annotations.coco.json").write_text(json.dumps(document))


if __name__ == "__main__":
    for name, (seed, frames) in SPLITS.items():
        write_split(Path(sys.argv[1]) / name, seed, frames)
