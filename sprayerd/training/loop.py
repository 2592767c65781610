"""The training loop of every method."""

import copy
import glob
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from torch import Tensor, nn

from sprayerd.errors import SprayerError
from sprayerd.files import write_atomically
from sprayerd.training.batches import BatchSampler, SeededBatches, prefetch_batches
from sprayerd.training.settings import TrainingSettings

CHECKPOINT_INTERVAL_S = 60
WARM_UP_FRACTION = 0.03
AVERAGING_WINDOW_FRACTION = 0.1  # time constant of the weight average, as a fraction of the steps
MAX_GRADIENT_NORM = 5.0
LOG_LINE_COUNT = 20  # progress lines when standard error is not a terminal

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def compute_cosine_lr_factor(step: int, step_count: int) -> float:
    return min(1, (step + 1) / (WARM_UP_FRACTION * step_count)) * (1 + math.cos(math.pi * step / step_count)) / 2


@dataclass(frozen=True)
class TrainingSpec:
    step_count: int  # default for `settings.step_count`
    sample_batch: BatchSampler  # runs in worker processes; must use no other random source
    compute_loss: Callable[..., Tensor]  # runs the network on the batch's tensors
    optimizer: torch.optim.Optimizer
    average_weights: bool = True
    compute_lr_factor: Callable[[int, int], float] = compute_cosine_lr_factor  # (step, step_count)
    stage: int = 0  # from 1 for auxiliary networks; 0 for the final one


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_native_bfloat16(device: torch.device) -> bool:
    """Where it is only emulated, bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability()[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_native_bfloat16(device))


def get_checkpoint_path(settings: TrainingSettings, stage: int = 0) -> Path:
    return settings.output_path.with_name(f"{settings.output_path.name}.checkpoint{stage or ''}")


def remove_checkpoints(settings: TrainingSettings) -> None:
    for path in settings.output_path.parent.glob(glob.escape(get_checkpoint_path(settings).name) + "[1-9]"):
        path.unlink()
    get_checkpoint_path(settings).unlink(missing_ok=True)


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Set the yielded event on SIGINT or SIGTERM, so that a checkpoint never contains a partial step."""
    stop_event = threading.Event()
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda *_: stop_event.set())
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


class TrainingCheckpoint:
    """Training state, stored next to the output path until the model is written."""

    def __init__(self, settings: TrainingSettings, stage: int, components: dict[str, Any]) -> None:
        self.path, self.components = get_checkpoint_path(settings, stage), components
        shapes = [tuple(weight.shape) for weight in components["network"].state_dict().values()]
        self.run_key = repr((settings, shapes))

    def restore(self) -> int:
        """Load the checkpoint, if any, and return the number of completed steps."""
        if not self.path.exists():
            return 0
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:  # torch's exception type depends on the corruption
            raise SprayerError(f"{self.path} is corrupt. Delete it to restart training.") from error
        if saved["run"] != self.run_key:
            raise SprayerError(
                f"{self.path} is the checkpoint of a run with other settings. Repeat that command, or delete the file."
            )
        for name, component in self.components.items():
            component.load_state_dict(saved[name])
        console.print(f"Resuming after step {saved['done']}.")
        return int(saved["done"])

    def save(self, completed_steps: int) -> None:
        states = {name: component.state_dict() for name, component in self.components.items()}
        # Given a path, torch.save derives its archive name from the stem, which the temporary file may lack.
        with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"run": self.run_key, "done": completed_steps} | states, file)


@torch.no_grad()
def update_weight_average(average: nn.Module, network: nn.Module, blend_factor: float) -> None:
    means, latest = (
        [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
        for module in (average, network)
    )
    torch._foreach_lerp_(means, latest, blend_factor)


def fit_network(network: nn.Module, spec: TrainingSpec, settings: TrainingSettings) -> None:
    """Train `network` in place, and leave it on the CPU in evaluation mode."""
    device, step_count = select_device(), settings.step_count or spec.step_count
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    average = copy.deepcopy(network) if spec.average_weights else network
    base_learning_rates = [group["lr"] for group in spec.optimizer.param_groups]
    components = {"network": network, "average": average, "optimizer": spec.optimizer}
    checkpoint = TrainingCheckpoint(settings, spec.stage, components)
    completed_steps, saved_at_s, mean_loss = checkpoint.restore(), time.monotonic(), 0.0
    console.print(f"Training for {step_count} steps on the {'GPU' if device.type == 'cuda' else 'CPU'}.")
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    steps = range(completed_steps, step_count)
    with (
        prefetch_batches(SeededBatches(spec.sample_batch, settings.seed, spec.stage), steps, device) as batches,
        defer_stop_signals() as stop_event,
        Progress(*columns, console=console, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task("", total=step_count, completed=completed_steps)
        for step, (torch_seed, batch) in zip(steps, batches, strict=True):
            for group, learning_rate in zip(spec.optimizer.param_groups, base_learning_rates, strict=True):
                group["lr"] = learning_rate * spec.compute_lr_factor(step, step_count)
            torch.manual_seed(torch_seed)
            loss = run_training_step(network, spec, [tensor.to(device, non_blocking=True) for tensor in batch], device)
            if spec.average_weights:
                update_weight_average(average, network, min(1, 1 / (AVERAGING_WINDOW_FRACTION * (step + 1))))
            mean_loss += (loss - mean_loss) / min(step + 1 - completed_steps, 100)
            progress.update(task, advance=1, description=f"loss {mean_loss:.3f}")
            if not console.is_terminal and (step + 1) % math.ceil(step_count / LOG_LINE_COUNT) == 0:
                console.print(f"step {step + 1} of {step_count}, loss {mean_loss:.3f}")
            should_stop = stop_event.is_set()
            if should_stop or step + 1 == step_count or time.monotonic() > saved_at_s + CHECKPOINT_INTERVAL_S:
                checkpoint.save(step + 1)
                saved_at_s = time.monotonic()
            if should_stop:
                raise SprayerError(f"stopped after step {step + 1} of {step_count}. Run the same command to resume.")
    network.load_state_dict(average.state_dict())
    network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]


def run_training_step(network: nn.Module, spec: TrainingSpec, batch: Sequence[Tensor], device: torch.device) -> float:
    with enable_mixed_precision(device):
        loss = spec.compute_loss(*batch)
    spec.optimizer.zero_grad()
    loss.backward()  # type: ignore[no-untyped-call]
    nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
    spec.optimizer.step()
    # Reading the loss waits for the GPU, so it comes last.
    if not math.isfinite(value := loss.item()):
        raise SprayerError("training diverged: the loss is not finite. Try another --seed.")
    return value
