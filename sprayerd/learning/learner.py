"""From images and taps to a model file: the teacher labels the plants, and the student learns those labels."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from scipy.special import expit, logit, softmax
from threadpoolctl import threadpool_limits

from sprayerd.config.detector import DetectorConfig
from sprayerd.datasets.image_sequence import ImageSequence
from sprayerd.detectors.dense import prepare_input
from sprayerd.detectors.factory import open_detector
from sprayerd.detectors.model.field_summary import FieldSummary, summarize_field
from sprayerd.detectors.model.metadata import ModelInfo
from sprayerd.detectors.rows.detector import PLANT_MODEL
from sprayerd.errors import SprayerError
from sprayerd.learning.backbone import Backbone, StudentHeads
from sprayerd.learning.field_images import M_PER_PX, THRESHOLD, ImageScale, load_field_images
from sprayerd.learning.perceptron import Perceptron, train_perceptron
from sprayerd.learning.pretrained_weights import BACKBONE_REPOSITORY, TEACHER_REPOSITORY, load_weights
from sprayerd.learning.segment_classifier import PlantSegmentClassifier, embed_segments
from sprayerd.learning.spray_estimate import SprayCounts, choose_operating_point, count_spray, sum_counts
from sprayerd.learning.taps import CLASSES, CROP, GROUND, WEED, Tap
from sprayerd.learning.teacher import Teacher
from sprayerd.learning.training_set import TrainingSet, concatenate_training_sets, sample_training_set
from sprayerd.learning.verdict import (
    MAX_CROP_WETTED_PCT,
    MIN_HIT_PCT,
    MIN_TAPPED_IMAGES,
    MIN_TAPS_PER_CLASS,
    LearningResult,
)

FOLD_COUNT, RUN_COUNT = 5, 15
CALIBRATION_IMAGE_COUNT = 12
MASK_HIDDEN_COUNT, CLASS_HIDDEN_COUNT = 24, 48
GROUND_QUANTILE, MAX_MASK_OFFSET = 0.92, 1.5
LABEL_EXPONENT = 2  # sharpens the teacher's probabilities
MAX_THREAD_COUNT = 8
MIN_CLASS_FRACTION = 0.02  # limits the weight of a rare class

ProgressCallback = Callable[[str], None]


@dataclass(frozen=True)
class LearningOptions:
    photos_path: Path
    output_path: Path
    scale: ImageScale
    weights_directory: Path | None = None
    plant_model: str = PLANT_MODEL


class Learner:
    """The constructor does the slow work, which does not depend on the taps' classes."""

    def __init__(
        self, options: LearningOptions, sequence: ImageSequence, taps: Sequence[Tap], on_progress: ProgressCallback
    ) -> None:
        self._options, self._on_progress = options, on_progress
        detector = open_detector(DetectorConfig(model=options.plant_model, provider="cpu", threads=1), Path())
        if detector.spares_crop:
            raise SprayerError(f"--plants must be a model that detects every plant, got {options.plant_model}")
        on_progress("Reading the images")
        images = list(load_field_images(sequence, taps, options.scale, detector))
        if not any(image.segment_count for image in images):
            raise SprayerError(f"no plant is detected in {sequence.path}; check --mm-per-px or --height-m")
        on_progress("Loading the pretrained weights")
        calibration_images = [image.pixels for image in images[:: -(-len(images) // CALIBRATION_IMAGE_COUNT)]]
        self.backbone = Backbone(load_weights(BACKBONE_REPOSITORY, options.weights_directory), calibration_images)
        teacher = Teacher(load_weights(TEACHER_REPOSITORY, options.weights_directory))
        embedded_images = self._map_parallel("Analysing image", partial(embed_segments, teacher=teacher), images)
        self.classifier = PlantSegmentClassifier(embedded_images)

    def learn_model(self, taps: Sequence[Tap]) -> LearningResult:
        """Write the model, even if it is unfit."""
        plant_taps = [tap for tap in taps if tap.class_index != GROUND]
        detected_taps = [tap for tap in plant_taps if self.classifier.find_segment(tap) is not None]
        for class_index, name in ((CROP, "crop"), (WEED, "weed")):
            if not any(tap.class_index == class_index for tap in detected_taps):
                raise SprayerError(f"no {name} tap is on a detected plant; tap both crop and weeds, on their leaves")
        class_taps = [[tap for tap in plant_taps if tap.class_index == index] for index in (CROP, WEED)]
        has_enough_taps = all(
            len(group) >= MIN_TAPS_PER_CLASS and len({tap.image_index for tap in group}) >= MIN_TAPPED_IMAGES
            for group in class_taps
        )
        interleaved_folds = self.split_images(plant_taps, RUN_COUNT) if has_enough_taps else []
        contiguous_folds = self.split_images(class_taps[1], FOLD_COUNT) if has_enough_taps else []
        folds, mask_head = interleaved_folds + contiguous_folds, self.mask_head
        head, *fold_heads = self._map_parallel("Training model", partial(self.train_class_head, taps), [[], *folds])
        offset, hit_pct, crop_wetted_pct = 0.0, None, None
        if folds:
            fold_counts = self.count_held_out_spray(taps, folds, fold_heads)
            offset, hit_pct, crop_wetted_pct = choose_operating_point(
                sum_counts(fold_counts[: len(interleaved_folds)]), sum_counts(fold_counts[len(interleaved_folds) :])
            )
        is_fit = (
            hit_pct is not None
            and crop_wetted_pct is not None
            and hit_pct >= MIN_HIT_PCT
            and crop_wetted_pct <= MAX_CROP_WETTED_PCT
        )
        result = LearningResult(
            model=str(self._options.output_path),
            verdict="fit" if is_fit else "unfit" if folds else "too_few_taps",
            crop_taps=len(class_taps[0]),
            weed_taps=len(class_taps[1]),
            undetected_taps=len(plant_taps) - len(detected_taps),
            hit_pct=hit_pct,
            crop_wetted_pct=crop_wetted_pct,
        )
        self._on_progress("Writing the model")
        info = ModelInfo(
            method="dense",
            classes={CLASSES[CROP]: "protect", CLASSES[WEED]: "spray"},
            input_size=self.classifier.images[0].pixels.shape[1::-1],
            m_per_px=M_PER_PX,
            threshold=THRESHOLD,
            training_data=f"{len(taps)} taps in {self._options.photos_path.name}, on {BACKBONE_REPOSITORY}",
            field_summary=self._field_summary,
            extras={"estimate" if result.verdict == "fit" else "warning": result.text},
        )
        heads = StudentHeads(mask_head, head.shift_logit(WEED, offset))
        self.backbone.write_model(heads, info, self._options.output_path)
        return result

    @cached_property
    def training_set(self) -> TrainingSet:
        images, first_segments = self.classifier.images, self.classifier.first_segments

        def sample_image(position: int) -> TrainingSet:
            return sample_training_set(images[position], first_segments[position], self.backbone, len(images))

        return concatenate_training_sets(self._map_parallel("Augmenting image", sample_image, range(len(images))))

    @cached_property
    def mask_head(self) -> Perceptron:
        _, _, features, targets = self.training_set
        head = train_perceptron(features, targets, np.ones(len(features)), MASK_HIDDEN_COUNT, expit)
        # The plant model misses pale and small plants, which the head scores as the most plant-like of the ground.
        ground_logits = head.compute_logits(features[::4])[targets[::4].max(1) < THRESHOLD]
        offset = logit(THRESHOLD) - np.quantile(ground_logits, GROUND_QUANTILE) if ground_logits.size else 0
        return head.shift_logit(slice(None), float(np.clip(offset, 0, MAX_MASK_OFFSET)))

    def count_held_out_spray(
        self, taps: Sequence[Tap], folds: Sequence[Sequence[int]], heads: Sequence[Perceptron]
    ) -> list[SprayCounts]:
        labels = self.classifier.predict_probabilities(taps)

        def count_fold(fold_index: int) -> SprayCounts:
            session, counts = self.backbone.open_session(StudentHeads(self.mask_head, heads[fold_index])), []
            for position in folds[fold_index]:
                image = self.classifier.images[position]
                probabilities = session.run(prepare_input(image.pixels, 1))[0][0]
                counts.append(count_spray(image, probabilities, self.classifier.to_map(position, labels), taps))
            return sum_counts(counts)

        return self._map_parallel("Validating model", count_fold, range(len(folds)))

    @cached_property
    def _field_summary(self) -> FieldSummary:
        return summarize_field(self.backbone.describe_field, [image.pixels for image in self.classifier.images])

    def split_images(self, taps: Sequence[Tap], run_count: int) -> list[list[int]]:
        """Return each fold's image positions: `run_count` runs of consecutive images, with equal shares of `taps`."""
        positions = sorted(self.classifier.positions_by_index[tap.image_index] for tap in taps)
        starts = {positions[len(positions) * run // run_count] for run in range(1, run_count)} - {positions[0]}
        runs = np.split(np.arange(len(self.classifier.images)), sorted(starts or {positions[-1]}))
        return [np.concatenate(runs[fold::FOLD_COUNT]).tolist() for fold in range(min(FOLD_COUNT, len(runs)))]

    def train_class_head(self, taps: Sequence[Tap], held_out: Sequence[int]) -> Perceptron:
        """Neither the taps nor the images at the positions in `held_out` are used."""
        classifier, (features, segments, *_) = self.classifier, self.training_set
        labels = classifier.predict_probabilities(
            [tap for tap in taps if classifier.positions_by_index[tap.image_index] not in held_out]
        )
        is_used = ~np.isin(np.searchsorted(classifier.first_segments, segments, "right") - 1, held_out)
        targets = (labels**LABEL_EXPONENT / (labels**LABEL_EXPONENT).sum(1, keepdims=True))[segments]
        balance_weights = targets @ (1 / (targets.mean(0) + MIN_CLASS_FRACTION))
        return train_perceptron(
            features, targets, balance_weights * is_used + 1e-12, CLASS_HIDDEN_COUNT, partial(softmax, axis=1)
        )

    def _map_parallel[Item, Output](
        self, activity: str, function: Callable[[Item], Output], items: Sequence[Item]
    ) -> list[Output]:
        outputs = []
        self._on_progress(f"{activity} 1 of {len(items)}")
        thread_count = min(MAX_THREAD_COUNT, os.process_cpu_count() or 1)
        with threadpool_limits(1), ThreadPoolExecutor(thread_count) as executor:
            for output in executor.map(function, items):
                outputs.append(output)
                self._on_progress(f"{activity} {min(len(outputs) + 1, len(items))} of {len(items)}")
        return outputs
