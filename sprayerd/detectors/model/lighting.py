"""Random photometric augmentations that simulate lighting and camera effects."""

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.random import Generator
from numpy.typing import NDArray

GREY_BGR = np.array([0.114, 0.587, 0.299])
HUE_ROTATION = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)  # about the grey axis
EXCESS_GREEN = np.array([[-0.4, 1.4, -1.0]])
MIN_LEAF_CONTRAST = 25  # in levels of excess green


def jitter_colour(image: MatLike, rng: Generator, strength: float = 1) -> MatLike:
    saturation = np.exp(rng.normal(0, 0.22 * strength))
    colour_matrix = saturation * np.eye(3) + (1 - saturation) * GREY_BGR + rng.normal(0, 0.09 * strength) * HUE_ROTATION
    gains = np.exp(rng.normal(0, 0.05 * strength, 3) + rng.normal(0, 0.15 * strength))
    return cv2.transform(image, gains[:, None] * colour_matrix)


def build_chroma_matrix(saturation: float, hue_rad: float) -> NDArray[np.float64]:
    grey = np.tile(GREY_BGR, (3, 1))
    rotation = np.cos(hue_rad) * np.eye(3) + np.sin(hue_rad) * HUE_ROTATION + (1 - np.cos(hue_rad)) / 3
    return np.asarray(grey + saturation * (np.eye(3) - grey) @ rotation)


def recolour_scene(image: MatLike, rng: Generator) -> MatLike:
    """Recolour leaves and ground separately, to simulate red, pale and blue-green plants on other soils."""
    excess_green = cv2.blur(cv2.transform(image.astype(np.float32), EXCESS_GREEN), (2, 2))
    ground_level, leaf_level = np.quantile(excess_green[::4, ::4], (0.2, 0.99)).clip(0)
    leaf_opacity = np.clip((excess_green - float(ground_level)) / 16, 0, 1)
    # Leaves that are already pale would become invisible, and the network would learn to mark bare soil.
    min_saturation = np.clip(MIN_LEAF_CONTRAST / (leaf_level - ground_level + 1), 0.35, 1)
    leaf_hue_rad = rng.uniform(-np.pi, np.pi) if rng.random() < 0.3 else rng.normal(0, 0.35)
    leaves, ground = (
        cv2.transform(image, np.exp(rng.normal(0, 0.2)) * build_chroma_matrix(saturation, hue_rad))
        for saturation, hue_rad in (
            (rng.uniform(min_saturation, 1.2), leaf_hue_rad),
            (rng.uniform(0, 1.3), rng.normal(0, 0.25)),
        )
    )
    return cv2.blendLinear(leaves, ground, leaf_opacity, 1 - leaf_opacity)


def jitter_exposure(image: MatLike, rng: Generator) -> MatLike:
    gain = 2 ** rng.uniform(-1, 1) if rng.random() < 0.3 else 1
    curve = 255 * gain * np.linspace(0, 1, 256) ** np.exp(rng.normal(0, 0.15)) + rng.normal(0, 5)
    return cv2.LUT(image, curve.clip(0, 255).astype(np.uint8))


def add_shadow(image: MatLike, rng: Generator) -> MatLike:
    """Add a blue-tinted shadow band, such as the boom casts."""
    side_px = len(image)
    illumination = np.full_like(image, 255)
    centre, angle_rad = rng.uniform(0, side_px, 2), rng.uniform(0, np.pi)
    half_length_px = 2 * side_px * np.array([np.cos(angle_rad), np.sin(angle_rad)])
    colour = 255 * rng.uniform(0.3, 0.75) * (1 + rng.uniform(0, 0.12) * np.array([1, 0, -1]))
    endpoints = [endpoint.astype(int).tolist() for endpoint in (centre - half_length_px, centre + half_length_px)]
    cv2.line(illumination, endpoints[0], endpoints[1], colour.tolist(), int(rng.integers(side_px // 10, side_px)))
    edge_px = int(rng.integers(1, 16))
    return cv2.multiply(image, cv2.blur(illumination, (edge_px, edge_px)), scale=1 / 255)


def blur_or_sharpen(image: MatLike, rng: Generator) -> MatLike:
    random_value = rng.random()
    if random_value < 0.25:  # motion blur
        return cv2.blur(image, (1, 3 if rng.random() < 0.75 else 5))
    if random_value < 0.45:
        return cv2.GaussianBlur(image, (5, 5), rng.uniform(0.4, 1.0))
    if random_value < 0.65:
        sharpen_gain = rng.uniform(0.3, 1.0)
        return cv2.addWeighted(image, 1 + sharpen_gain, cv2.blur(image, (3, 3)), -sharpen_gain, 0)
    return image


def add_jpeg_artifacts(image: MatLike, rng: Generator) -> MatLike:
    _, encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 96))])
    decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    assert decoded is not None
    return decoded


def randomize_lighting(image: MatLike, rng: Generator) -> MatLike:
    for augmentation, probability in (
        (jitter_colour, 0.9),
        (add_shadow, 0.2),
        (jitter_exposure, 0.9),
        (blur_or_sharpen, 1),
        (add_jpeg_artifacts, 0.4),
    ):
        if rng.random() < probability:
            image = augmentation(image, rng)
    return image
