"""Training patches, with copy-paste augmentation from other images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.random import Generator
from numpy.typing import NDArray

from sprayerd.detectors.model.lighting import EXCESS_GREEN, jitter_colour, randomize_lighting, recolour_scene
from sprayerd.training.dense.network import STRIDE_PX
from sprayerd.training.dense.samples import PlantInstance, SegmentationSample, allocate_memmap_arrays
from sprayerd.training.dense.sampling import SamplingPolicy, SceneSampler

PATCH_PX = 192
WEED_PATCH_FRACTION = 0.35
CROP_PATCH_FRACTION = 0.25
MEAN_PASTED_WEEDS = 0.9  # per patch
MEAN_PASTED_CROPS = 0.7
SMALL_PLANT_SCALES = (0.78, 1.42)  # for pasted plants up to TYPICAL_WEED_AREA_PX
ALIASING_SCALE = 0.7
MAX_CLUSTERED_AREA_PX = 3000
FREE_ROTATION_PROBABILITY = 0.4  # other patches keep the crop rows near vertical
# Pixel weights decrease with plant area, so that small plants contribute as much as large ones.
TYPICAL_WEED_AREA_PX = 1900
WEIGHT_EXPONENT = 0.5
WEED_WEIGHT_RANGE = (0.15, 6.0)
CROP_WEIGHT_RANGE = (1.5, 4.0)
CROP_WEIGHT_FACTOR = 1.5  # relative to a weed of equal area
WEIGHT_UNIT = 32  # fixed-point scale of the 8-bit weights
FALLOW_CELL_PX = 4  # with no crop to identify, the accuracy of the outlines decides how much bare ground is wetted
FALLOW_WEIGHT_RANGE = (0.7, 3.0)
FALLOW_RECOLOUR_PROBABILITY = 0.5


def sample_linear_transform(
    rng: Generator, scale: float, free_rotation_probability: float = FREE_ROTATION_PROBABILITY
) -> NDArray[np.float64]:
    angle_rad = rng.uniform(-np.pi, np.pi) if rng.random() < free_rotation_probability else rng.normal(0, 0.15)
    aspect_factor = np.exp(rng.normal(0, 0.12))
    rotation = np.array([[np.cos(angle_rad), -np.sin(angle_rad)], [np.sin(angle_rad), np.cos(angle_rad)]])
    return np.asarray(rotation * scale * rng.choice([-1, 1], 2) * [aspect_factor, 1 / aspect_factor])


def build_affine_matrix(linear_transform: NDArray[np.float64], source: Any, target: Any) -> NDArray[np.float64]:
    """Return the affine matrix that maps the point `source` to `target`."""
    return np.column_stack([linear_transform, target - linear_transform @ source])


def warp_affine(image: MatLike, matrix: NDArray[np.float64], size: Any, interpolate: bool, border: int) -> MatLike:
    flags = cv2.INTER_LINEAR if interpolate else cv2.INTER_NEAREST
    return cv2.warpAffine(image, matrix, size, flags=flags, borderMode=border)


def sample_plant_pixel(plant: PlantInstance, rng: Generator) -> NDArray[np.int64]:
    """Return a random mask pixel as (x, y) relative to the bounding box."""
    cumulative_row_areas = plant.mask.sum(1, np.int32).cumsum()
    y = np.searchsorted(cumulative_row_areas, rng.integers(plant.area_px), "right")
    return np.array([rng.choice(np.flatnonzero(plant.mask[y])), y])


class PatchSampler:
    def __init__(
        self,
        samples: Sequence[SegmentationSample],
        is_weed: NDArray[np.bool_],
        directory: Path,
        is_fallow: bool = False,
    ) -> None:
        """`is_weed` has a flag for each label, soil first."""
        self.samples, self.is_weed, self.is_fallow = samples, is_weed, is_fallow
        self.cell_px = FALLOW_CELL_PX if is_fallow else STRIDE_PX
        self.scene_samplers = {
            is_balanced: SceneSampler(samples, is_weed, is_balanced) for is_balanced in (False, True)
        }
        self.label_maps = allocate_memmap_arrays([sample.image.shape[:2] for sample in samples], np.uint16, directory)
        for sample, label_map in zip(samples, self.label_maps, strict=True):
            label_map[:] = WEIGHT_UNIT
            for plant in sorted(sample.plants, key=lambda plant: (is_weed[plant.label], -plant.area_px)):
                label_map[plant.box][plant.mask > 0] = self._encode_label(plant)

    def _encode_label(self, plant: PlantInstance, scale: float = 1) -> int:
        """Pack the label into the high byte and the pixel weight into the low byte."""
        weed_range = FALLOW_WEIGHT_RANGE if self.is_fallow else WEED_WEIGHT_RANGE
        weight_factor, limits = (
            (1, weed_range) if self.is_weed[plant.label] else (CROP_WEIGHT_FACTOR, CROP_WEIGHT_RANGE)
        )
        weight = weight_factor * (TYPICAL_WEED_AREA_PX / (plant.area_px * scale**2)) ** WEIGHT_EXPONENT
        return plant.label << 8 | round(WEIGHT_UNIT * float(np.clip(weight, *limits)))

    def sample_batch(
        self, rng: Generator, batch_size: int, policy: SamplingPolicy
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Return BGRA patches and the weight of each label in each output cell."""
        images, label_maps = zip(*(self._sample_patch(rng, policy) for _ in range(batch_size)), strict=True)
        return np.stack(images), np.stack([self._compute_cell_weights(label_map) for label_map in label_maps])

    def _compute_cell_weights(self, label_map: Any) -> NDArray[np.float32]:
        labels, weights = label_map >> 8, (label_map & 255).astype(np.float32) / WEIGHT_UNIT
        grid_size = (PATCH_PX // self.cell_px,) * 2
        layers = (weights * (labels == label) for label in range(len(self.is_weed)))
        return np.array([cv2.resize(layer, grid_size, interpolation=cv2.INTER_AREA) for layer in layers], np.float32)

    def _sample_patch(self, rng: Generator, policy: SamplingPolicy) -> tuple[MatLike, MatLike]:
        scene_sampler, choice = self.scene_samplers[policy.is_balanced], rng.random()
        crop_sampler = scene_sampler.crops if choice > 1 - CROP_PATCH_FRACTION else None
        plant_sampler = scene_sampler.weeds if choice < WEED_PATCH_FRACTION else crop_sampler
        if plant_sampler:
            index, plant = plant_sampler.sample_item(rng)
            plant_pixel = sample_plant_pixel(plant, rng) + np.array([plant.left, plant.top])
            centre_px = plant_pixel + rng.uniform(-0.4, 0.4, 2) * PATCH_PX
        else:
            index = scene_sampler.scenes.sample_item(rng)
            centre_px = rng.random(2) * self.samples[index].image.shape[1::-1]
        size_px = np.array(self.samples[index].image.shape[1::-1])
        margin_px = np.minimum(0.4 * PATCH_PX, size_px / 2)
        linear_transform = sample_linear_transform(rng, np.exp(rng.uniform(-0.4, 0.35)))
        matrix = build_affine_matrix(linear_transform, centre_px.clip(margin_px, size_px - margin_px), PATCH_PX / 2)
        image = warp_affine(self.samples[index].image, matrix, (PATCH_PX, PATCH_PX), True, cv2.BORDER_REFLECT)
        label_map = warp_affine(self.label_maps[index], matrix, (PATCH_PX, PATCH_PX), False, cv2.BORDER_REFLECT)
        # Crop plants are pasted too, so that paste artifacts do not predict the weed class.
        for plants, mean_count in ((scene_sampler.weeds, MEAN_PASTED_WEEDS), (scene_sampler.crops, MEAN_PASTED_CROPS)):
            for _ in range(rng.poisson(mean_count) if plants else 0):
                self._paste_augmented_plant(image, label_map, *plants.sample_item(rng), rng, policy)
        if self.is_fallow and rng.random() < FALLOW_RECOLOUR_PROBABILITY:
            image = recolour_scene(image, rng)
        return cv2.cvtColor(randomize_lighting(image, rng), cv2.COLOR_BGR2BGRA), label_map

    def _paste_augmented_plant(
        self,
        image: MatLike,
        label_map: MatLike,
        index: int,
        plant: PlantInstance,
        rng: Generator,
        policy: SamplingPolicy,
    ) -> None:
        scale_range = policy.pasted_scales if plant.area_px > TYPICAL_WEED_AREA_PX else SMALL_PLANT_SCALES
        scale = np.exp(rng.uniform(*np.log(scale_range)))
        source = self.samples[index].image[plant.box]
        if scale < ALIASING_SCALE:
            source = np.asarray(cv2.GaussianBlur(source, (3, 3), 0.35 / scale))
        can_cluster = self.is_weed[plant.label] and plant.area_px * scale**2 < MAX_CLUSTERED_AREA_PX
        is_clustered = bool(can_cluster and rng.random() < policy.cluster_probability)
        position_px = rng.uniform(0, PATCH_PX, 2)
        for _ in range(rng.integers(2, 4) if is_clustered else 1):
            linear_transform = sample_linear_transform(rng, scale, 1 if is_clustered else FREE_ROTATION_PROBABILITY)
            matrix = build_affine_matrix(linear_transform, sample_plant_pixel(plant, rng), position_px)
            paste_plant(image, label_map, source, plant, matrix, self._encode_label(plant, scale), rng, is_clustered)


def paste_plant(
    image: MatLike,
    label_map: MatLike,
    source: MatLike,
    plant: PlantInstance,
    matrix: NDArray[np.float64],
    encoded_label: int,
    rng: Generator,
    is_clustered: bool,
) -> None:
    height, width = plant.mask.shape
    corners = matrix @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
    left, top, right, bottom = np.r_[corners.min(1) - 2, corners.max(1) + 2].clip(0, PATCH_PX).astype(int)
    image, label_map = image[top:bottom, left:right], label_map[top:bottom, left:right]
    size_px = (right - left, bottom - top)
    matrix[:, 2] -= left, top
    cutout = warp_affine(source, matrix, size_px, True, cv2.BORDER_REPLICATE)
    outline = warp_affine(plant.mask, matrix, size_px, False, cv2.BORDER_CONSTANT)
    if not is_clustered and rng.random() < 0.5:  # occluded by the existing plants
        outline[label_map > 255] = 0
    opacity = cv2.blur(outline.astype(np.float32), (3, 3))
    if is_clustered or rng.random() < 0.6:  # exclude soil pixels inside the outline
        excess_green = cv2.transform(cutout.astype(np.float32), EXCESS_GREEN)
        leaf_opacity = opacity * np.clip((excess_green + 6) / 14, 0, 1)
        if leaf_opacity.sum() > 0.25 * opacity.sum():
            opacity = leaf_opacity
    label_map[outline > 0] = encoded_label
    image[:] = cv2.blendLinear(jitter_colour(cutout, rng, 0.7), image, opacity, 1 - opacity)
