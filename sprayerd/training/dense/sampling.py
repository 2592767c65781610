"""Sampling weights of images and plants. Different policies decorrelate the teachers' errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from sprayerd.training.dense.near_duplicates import count_near_duplicates
from sprayerd.training.dense.samples import PlantInstance, SegmentationSample

DUPLICATE_EXPONENT = 0.5
CROP_AREA_EXPONENT = 0.3  # a large plant contains more training signal
WEED_AREA_EXPONENT = -0.2  # oversampling very large weeds would bias closed canopy towards the weed class
MODEL_LABELLED_FRACTION = 0.3  # of the sampled scenes and plants, if there are model-labelled images


@dataclass(frozen=True)
class SamplingPolicy:
    is_balanced: bool  # downweight near-duplicates and large weeds, and weight weed species equally
    pasted_scales: tuple[float, float]  # scale range of large pasted plants
    cluster_probability: float  # that a small weed is pasted several times around one point
    label_noise_rate: float  # assumed fraction of plants with a random class label


UNIFORM_POLICY = SamplingPolicy(is_balanced=False, pasted_scales=(0.55, 1.4), cluster_probability=0, label_noise_rate=0)
BALANCED_POLICY = SamplingPolicy(
    is_balanced=True, pasted_scales=(0.33, 2), cluster_probability=0, label_noise_rate=0.075
)
CLUSTERED_POLICY = SamplingPolicy(
    is_balanced=True, pasted_scales=(0.33, 2), cluster_probability=0.5, label_noise_rate=0.075
)


class WeightedSampler[Item]:
    def __init__(self, items: Sequence[Item], weights: ArrayLike) -> None:
        self._items, self._cumulative_weights = items, np.cumsum(weights)

    def __bool__(self) -> bool:
        return bool(self._items)

    def sample_item(self, rng: Generator) -> Item:
        return self._items[int(np.searchsorted(self._cumulative_weights, rng.random() * self._cumulative_weights[-1]))]


def rescale_model_labelled(weights: NDArray[np.float64], is_model_labelled: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Give the model-labelled items MODEL_LABELLED_FRACTION of the total weight, however many they are."""
    groups = is_model_labelled.astype(int)
    fractions = np.array([1 - MODEL_LABELLED_FRACTION, MODEL_LABELLED_FRACTION])
    return np.asarray(weights * fractions[groups] / np.bincount(groups, weights)[groups])


class SceneSampler:
    """Weighted samplers of scene indices, and of (scene index, plant) pairs for weeds and crop."""

    def __init__(self, samples: Sequence[SegmentationSample], is_weed: NDArray[np.bool_], is_balanced: bool) -> None:
        scene_weights = count_near_duplicates(samples) ** -DUPLICATE_EXPONENT if is_balanced else np.ones(len(samples))
        is_model_labelled = np.array([sample.is_model_labelled for sample in samples])

        def build_plant_sampler(for_weeds: bool) -> WeightedSampler[tuple[int, PlantInstance]]:
            instances = [
                (index, plant)
                for index, sample in enumerate(samples)
                for plant in sample.plants
                if is_weed[plant.label] == for_weeds
            ]
            exponent = (WEED_AREA_EXPONENT if for_weeds else CROP_AREA_EXPONENT) if is_balanced else 0
            weights = np.array([scene_weights[index] * plant.area_px**exponent for index, plant in instances])
            flags = is_model_labelled[[index for index, _ in instances]]
            if is_balanced and for_weeds:
                groups = 2 * np.array([plant.label for _, plant in instances], int) + flags
                weights /= np.bincount(groups, weights)[groups]
            return WeightedSampler(instances, rescale_model_labelled(weights, flags))

        self.scenes = WeightedSampler(range(len(samples)), rescale_model_labelled(scene_weights, is_model_labelled))
        self.weeds, self.crops = build_plant_sampler(for_weeds=True), build_plant_sampler(for_weeds=False)
