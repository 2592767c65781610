"""Generation of training batches in worker processes, ahead of the steps that use them."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

BatchSampler = Callable[[np.random.Generator], Sequence[NDArray[Any]]]

CORES_PER_WORKER = 4  # without a GPU, the network needs most of the cores


class SeededBatches(Dataset[tuple[int, list[Tensor]]]):
    """Each step has its own seed, so neither resuming nor the worker count changes the batches."""

    def __init__(self, sample_batch: BatchSampler, seed: int, stage: int) -> None:
        self._sample_batch, self._seed, self._stage = sample_batch, seed, stage

    def __getitem__(self, step: int) -> tuple[int, list[Tensor]]:
        """Return the step's seed for torch, and its batch."""
        rng = np.random.default_rng([self._seed, step, self._stage])
        return int(rng.integers(2**31)), [torch.from_numpy(array) for array in self._sample_batch(rng)]


def count_workers(device: torch.device) -> int:
    core_count = os.process_cpu_count() or 1
    return max(1, core_count - 1) if device.type == "cuda" else math.ceil(core_count / CORES_PER_WORKER)


@contextmanager
def prefetch_batches(
    batches: SeededBatches, steps: range, device: torch.device
) -> Iterator[Iterator[tuple[int, list[Tensor]]]]:
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        num_workers=count_workers(device),
        multiprocessing_context="fork",  # the workers share the images instead of copying them
        worker_init_fn=lambda _: os.setpgrp(),  # a stop signal must reach only the process that saves the checkpoint
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
    )
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)  # OpenCV's thread pool does not survive a fork
    try:
        yield iter(loader)
    finally:
        cv2.setNumThreads(thread_count)
