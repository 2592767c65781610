"""Construction of a detector from the [detector] table."""

import hashlib
import importlib
import logging
from pathlib import Path

from pydantic import ValidationError

from sprayerd.config.detector import DETECTORS, DetectorConfig, OnnxConfig
from sprayerd.datasets.class_names import is_weed
from sprayerd.detectors.detector import CheckedDetector, Detector
from sprayerd.detectors.green import GreenDetector
from sprayerd.errors import SprayerError
from sprayerd.plugins import create_backend, is_builtin

GREEN = "green"
BUNDLED_MODEL_DIRECTORY = Path(__file__).parents[1] / "models"
MAX_MODEL_BYTES = 2**31  # maximum size of an ONNX file

# Outside the daemon, structlog writes to standard output, which is reserved for results.
log = logging.getLogger(__name__)


def list_bundled_models() -> list[str]:
    return sorted(path.stem for path in BUNDLED_MODEL_DIRECTORY.glob("*.onnx"))


def find_model(name: str, base_directory: Path) -> Path:
    """Resolve `name` as a bundled model, or else as a path relative to `base_directory`."""
    bundled_names = list_bundled_models()
    path = (
        BUNDLED_MODEL_DIRECTORY / f"{name}.onnx" if name in bundled_names else base_directory / Path(name).expanduser()
    )
    if not path.is_file():
        names = ", ".join([*(backend for backend in DETECTORS.list_names() if backend != "onnx"), *bundled_names])
        raise SprayerError(f"there is no model {name!r}: it is not one of {names}, and {path} is not a file")
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise SprayerError(f"{path} is over 2 GiB, so it is not an ONNX model")
    return path


def open_detector(config: DetectorConfig, config_directory: Path) -> Detector:
    try:
        config = DETECTORS.specialize_config(config)
    except ValidationError as error:
        raise SprayerError(f'the "{config.model}" detector has required keys; use a configuration file') from error
    label = f'the "{config.model}" detector'
    detector: Detector = create_backend(config, label, config_directory)
    has_roles = isinstance(config, OnnxConfig) or hasattr(detector, "roles")
    if not has_roles and (config.spray is not None or config.protect is not None):
        raise SprayerError(
            f"{label} does not classify plants: remove detector.spray and detector.protect, or choose a model"
        )
    return detector if is_builtin(config) else CheckedDetector(detector, label)


def open_green(config: DetectorConfig, config_directory: Path) -> Detector:
    return GreenDetector()


def open_onnx(config: DetectorConfig, config_directory: Path) -> Detector:
    from sprayerd.detectors.model.model_detector import Model  # `green` starts without ONNX Runtime

    model = Model(find_model(config.model, config_directory), config)
    # The metadata's method is one of a fixed list, so a file cannot choose what is imported.
    detector: Detector = importlib.import_module(f"sprayerd.detectors.{model.info.method}").create_detector(model)
    if warning := model.info.extras.get("warning"):
        log.warning("warning: %s: %s", config.model, warning)
    if not detector.can_spray:
        log.warning("warning: %s", describe_missing_target(config))
    elif config.spray is None and config.protect is None:
        # Earlier releases protected every class without "weed" in its name. A file does not record who chose its roles.
        protected = [name for name, role in model.roles.items() if role == "protect"]
        if weeds := [name for name in protected if is_weed(name, include_species=True)]:
            log.warning(
                "warning: %s protects what may be weeds: %s. Set detector.spray and detector.protect.",
                config.model,
                ", ".join(weeds),
            )
    return detector


def describe_missing_target(config: DetectorConfig) -> str:
    return (
        f"{config.model} has no class to spray, so spot spraying opens no valve. "
        "Name one in detector.spray, or for a stems model set detector.stems.between."
    )


def compute_model_digest(config: DetectorConfig, config_directory: Path) -> str:
    """Return the SHA-256 of the model file, or `config.model` if the detector has no file."""
    if not isinstance(DETECTORS.specialize_config(config), OnnxConfig):
        return config.model
    return hashlib.sha256(find_model(config.model, config_directory).read_bytes()).hexdigest()
