"""Option validation and dispatch to a method's training module. Importable without torch."""

import importlib
import importlib.util
import os
from collections.abc import Mapping

from sprayerd.errors import SprayerError
from sprayerd.training.settings import TrainingSettings

METHODS = ("dense", "tiles", "boxes", "hash", "stems")
REQUIRED_PACKAGES = ("torch", "timm", "torchvision")
PUBLISHED_METHODS = METHODS[1:]
OPTION_METHODS = {
    "paper": PUBLISHED_METHODS,
    "backbone": PUBLISHED_METHODS,
    "fallow": ("dense",),
    "unlabelled_path": ("dense",),
    "bits": ("hash",),
    "grid": ("tiles",),
    "cell_by_cell": ("tiles",),
    "fit_anchors": ("boxes",),
    "dual_nms": ("boxes",),
}


def train_model(method: str, settings: TrainingSettings) -> Mapping[str, object]:
    """Write the model to `settings.output_path` and return its validation metrics."""
    if method not in METHODS:
        raise SprayerError(f"there is no method {method!r}: choose from {', '.join(METHODS)}")
    for option, methods in OPTION_METHODS.items():
        if method not in methods and getattr(settings, option) != getattr(TrainingSettings, option):
            flag = option.removesuffix("_path").replace("_", "-")
            raise SprayerError(f"--{flag} is for {', '.join(methods)}, not {method}")
    if missing_packages := [name for name in REQUIRED_PACKAGES if importlib.util.find_spec(name) is None]:
        raise SprayerError(
            f"training needs {', '.join(missing_packages)}. In sprayerd's checkout, run: pip install '.[train]'"
        )
    # Fail before training if the output path is not writable.
    settings.output_path.parent.mkdir(parents=True, exist_ok=True)
    if settings.output_path.is_dir() or not os.access(settings.output_path.parent, os.W_OK):
        raise SprayerError(f"cannot write a model to {settings.output_path}: give --out a file in a writable directory")

    import torch

    from sprayerd.training.loop import remove_checkpoints

    torch.manual_seed(settings.seed)
    metrics: Mapping[str, object] = importlib.import_module(f"sprayerd.training.{method}").train_model(settings)
    remove_checkpoints(settings)
    return metrics
