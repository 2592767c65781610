"""Knowledge distillation: teachers train on the labels, and a student trains on their mean predictions.

With few distinct weeds, each network makes different errors. The student makes fewer, at one network's inference cost.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from sprayerd.detectors.detector import Image
from sprayerd.errors import SprayerError
from sprayerd.training.dense.model_labelling import label_image
from sprayerd.training.dense.network import DenseNetwork, predict_probabilities
from sprayerd.training.dense.optimizer import Muon
from sprayerd.training.dense.patches import PatchSampler
from sprayerd.training.dense.sampling import BALANCED_POLICY, CLUSTERED_POLICY, UNIFORM_POLICY, SamplingPolicy
from sprayerd.training.loop import TrainingSpec, console, fit_network, select_device
from sprayerd.training.settings import TrainingSettings

TOTAL_STEP_COUNT = 12000  # summed over the teachers and the student
BATCH_SIZE = 10
LEARNING_RATE = 2e-3
WARM_UP_STEP_COUNT = 40
DECAY_FRACTION = 0.5
WEIGHT_DECAY = 0.05
TEACHER_POLICIES = (BALANCED_POLICY, UNIFORM_POLICY, CLUSTERED_POLICY) * 2
TEACHER_STEP_FRACTION = 0.75
MIN_TEACHER_STEPS = 1500
TEACHERS_PER_BATCH = 2
HARD_LABEL_WEIGHT = 0.1  # in the student's targets
FALLOW_HARD_LABEL_WEIGHT = 0.6  # hard model labels remove the teachers' weak responses to unfamiliar soil
FALLOW_TEACHER_STEP_FRACTION = 0.6


def count_teachers(step_count: int) -> int:
    """Return 0 if `step_count` is too small for TEACHERS_PER_BATCH teachers."""
    teacher_count = min(len(TEACHER_POLICIES), int(step_count * TEACHER_STEP_FRACTION / MIN_TEACHER_STEPS))
    return teacher_count if teacher_count >= TEACHERS_PER_BATCH else 0


def train_distilled_network(
    patch_sampler: PatchSampler, unlabelled_images: Sequence[Image], settings: TrainingSettings
) -> DenseNetwork:
    step_count = settings.step_count or TOTAL_STEP_COUNT
    # A fallow model's teacher serves mainly to label the unlabelled images.
    teacher_count = 1 if settings.fallow else count_teachers(step_count)
    if unlabelled_images and not teacher_count:
        raise SprayerError(f"--unlabelled needs teachers, and {step_count} --steps are too few to train any")
    # Created before any training, so that a resumed run has the same initial weights.
    networks = [
        DenseNetwork(len(patch_sampler.is_weed) - 1, settings.pretrained, patch_sampler.cell_px)
        for _ in range(max(1, teacher_count))
    ]
    if not teacher_count:
        _fit_to_labels(networks[0], patch_sampler, BALANCED_POLICY, step_count, settings)
        return networks[0]
    teacher_fraction = FALLOW_TEACHER_STEP_FRACTION if settings.fallow else TEACHER_STEP_FRACTION
    steps_per_teacher = max(1, int(step_count * teacher_fraction / teacher_count))
    for stage, (teacher, policy) in enumerate(zip(networks, TEACHER_POLICIES, strict=False), 1):
        console.print(f"Teacher {stage} of {teacher_count}.")
        _fit_to_labels(teacher, patch_sampler, policy, steps_per_teacher, settings, stage)
    student = copy.deepcopy(networks[0])
    for teacher in networks:
        teacher.to(select_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
    if unlabelled_images:
        console.print(f"Labelling {len(unlabelled_images)} images.")
        samples = [*patch_sampler.samples, *(label_image(networks, image) for image in unlabelled_images)]
        patch_sampler = PatchSampler(samples, patch_sampler.is_weed, settings.output_path.parent, settings.fallow)
    console.print("Student.")
    hard_label_weight = FALLOW_HARD_LABEL_WEIGHT if settings.fallow else HARD_LABEL_WEIGHT
    compute_loss = partial(compute_distillation_loss, student, networks, hard_label_weight)
    student_step_count = max(1, step_count - teacher_count * steps_per_teacher)
    _fit_stage(student, patch_sampler, BALANCED_POLICY, compute_loss, student_step_count, settings)
    return student


def _fit_to_labels(
    network: nn.Module,
    patch_sampler: PatchSampler,
    policy: SamplingPolicy,
    step_count: int,
    settings: TrainingSettings,
    stage: int = 0,
) -> None:
    compute_loss = partial(compute_label_loss, network, policy.label_noise_rate)
    _fit_stage(network, patch_sampler, policy, compute_loss, step_count, settings, stage)


def _fit_stage(
    network: nn.Module,
    patch_sampler: PatchSampler,
    policy: SamplingPolicy,
    compute_loss: Callable[[Tensor, Tensor], Tensor],
    step_count: int,
    settings: TrainingSettings,
    stage: int = 0,
) -> None:
    optimizer = Muon(network, LEARNING_RATE, WEIGHT_DECAY)
    sample_batch = partial(patch_sampler.sample_batch, batch_size=settings.batch or BATCH_SIZE, policy=policy)
    spec = TrainingSpec(
        step_count, sample_batch, compute_loss, optimizer, compute_lr_factor=compute_lr_factor, stage=stage
    )
    fit_network(network, spec, replace(settings, step_count=step_count))


def compute_lr_factor(step: int, step_count: int) -> float:
    return min(1, (step + 1) / WARM_UP_STEP_COUNT, (1 - step / step_count) / DECAY_FRACTION)


def compute_cross_entropy(probabilities: Tensor, weights: Tensor) -> Tensor:
    return -(weights * (probabilities + 1e-8).log()).sum(1).mean()


def compute_label_loss(network: nn.Module, label_noise_rate: float, images: Tensor, weights: Tensor) -> Tensor:
    soil, plants = predict_probabilities(network, images).tensor_split([1], 1)
    return compute_cross_entropy(
        torch.cat([soil, plants.lerp(plants.mean(1, keepdim=True), label_noise_rate)], 1), weights
    )


def compute_distillation_loss(
    student: DenseNetwork, teachers: Sequence[nn.Module], hard_label_weight: float, images: Tensor, weights: Tensor
) -> Tensor:
    teacher_indices = torch.randperm(len(teachers))[:TEACHERS_PER_BATCH].tolist()
    soft_targets = torch.stack([predict_with_random_flip(teachers[index], images) for index in teacher_indices]).mean(0)
    targets = (soft_targets * weights.sum(1, keepdim=True)).lerp(weights, hard_label_weight)
    return compute_cross_entropy(predict_probabilities(student, images), targets)


@torch.no_grad()
def predict_with_random_flip(teacher: nn.Module, images: Tensor) -> Tensor:
    """A teacher's errors vary with the flip, so random flips give four ensemble members per teacher."""
    axes = [axis for axis in (-2, -1) if torch.rand(1) < 0.5]
    return predict_probabilities(teacher, images.flip([axis - 1 for axis in axes])).flip(axes)
