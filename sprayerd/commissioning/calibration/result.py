"""Calibration results, and saving them to the configuration."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2

from sprayerd.cameras.source import Image
from sprayerd.commissioning.measured_values import (
    OUTPUT_DIRECTORY_NAME,
    get_config_value,
    get_record_path,
    render_record,
)
from sprayerd.config import editing
from sprayerd.config.editing import Changes
from sprayerd.config.file import load_config_file, read_document
from sprayerd.config.root import Config
from sprayerd.errors import SprayerError
from sprayerd.ipc.control_client import is_running

Correction = dict[str, Any]


def build_correction(config_path: Path, measurements: str, changes: Changes) -> Correction:
    """Return the measurements, and the `changes` that differ from the current configuration."""
    values = read_document(config_path).unwrap()
    return {
        "figures": measurements,
        "set": [[key, value] for key, value in changes.items() if get_config_value(values, key) != value],
    }


def is_repeat(config_path: Path, requested: Correction, previous_path: Path) -> bool:
    """False if the backup has been restored, or if `requested` changes nothing."""
    try:
        previous = json.loads(previous_path.read_bytes())
    except FileNotFoundError, ValueError:
        return False
    if not requested["set"] or previous["figures"] != requested["figures"]:
        return False
    values = read_document(config_path).unwrap()
    return any(get_config_value(values, key) == value for key, value in previous["set"])


@dataclass(frozen=True)
class CalibrationResult:
    summary: str
    error_mm: float | None  # about two standard deviations on the ground; None if the result is not a length
    changes: editing.Changes
    image: Image
    notes: Sequence[str] = field(default_factory=list)


class PoorFitError(SprayerError):
    """A rejected calibration result, with a diagnostic image."""

    def __init__(self, reason: str, image: Image) -> None:
        super().__init__(reason)
        self.image = image


def prepare_output_path(config_path: Path, name: str) -> Path:
    """Return a path in the output directory, deleting any file there. The directory gets its parent's mode."""
    directory = config_path.parent / OUTPUT_DIRECTORY_NAME
    if not directory.is_dir():
        directory.mkdir()
        shutil.copymode(config_path.parent, directory)
    (directory / name).unlink(missing_ok=True)
    return directory / name


def _save_image(config_path: Path, name: str, image: Image) -> Path:
    path = prepare_output_path(config_path, f"{name}.png")
    path.write_bytes(cv2.imencode(".png", image)[1].tobytes())
    return path


def run_calibration_step(
    config_path: Path,
    step_name: str,
    run_step: Callable[[Config], CalibrationResult],
    *,
    dry_run: bool,
    measurements: str = "",
    allow_repeat: bool = False,
) -> dict[str, Any]:
    """Run a step, save its result, and return a JSON-serializable report.

    `measurements` identifies earlier measurements; applying them twice requires `allow_repeat`.
    """
    config = load_config_file(config_path)
    if not dry_run:
        editing.check_write_permission(config_path)  # fail before the operator takes measurements
    try:
        result = run_step(config)
    except PoorFitError as error:
        image_path = _save_image(config_path, f"{step_name}-refused", error.image)
        raise SprayerError(f"{error}. The file is unchanged; see {image_path}") from error
    editing.render_changes(config_path, result.changes)
    correction = build_correction(config_path, measurements, result.changes)
    previous_path = config_path.parent / OUTPUT_DIRECTORY_NAME / f"{config_path.name}.{step_name}.json"
    if measurements and not allow_repeat and is_repeat(config_path, correction, previous_path):
        raise SprayerError(
            "the file is already corrected for these measurements, and is unchanged. "
            "If you have measured again and got the same values, add --again"
        )
    image_path = _save_image(config_path, step_name, result.image)
    backup_path = editing.update_config_file(config_path, result.changes) if result.changes and not dry_run else None
    if backup_path and measurements and correction["set"]:
        prepare_output_path(config_path, previous_path.name).write_text(json.dumps(correction))
    if backup_path:
        record_text = render_record(config_path, result.changes)
        prepare_output_path(config_path, get_record_path(config_path).name).write_text(record_text)
    notes = list(result.notes)
    if backup_path and is_running(config):
        notes.append("The daemon still has the old values: `sudo systemctl restart sprayerd`.")
    return {
        "summary": result.summary,
        "error_mm": None if result.error_mm is None else round(result.error_mm, 1),
        "values": {
            f"{table}[{index + 1}].{key}" if index else f"{table}.{key}": value
            for (table, index, key), value in result.changes.items()
        },
        "notes": notes,
        "picture": str(image_path),
        "backup": backup_path and str(backup_path),
    }


def collapse_uniform_values(values: Sequence[float], digits: int) -> float | list[float]:
    """Round `values`; return a scalar if they are all equal, as the [nozzles] table allows."""
    rounded = [round(float(value), digits) + 0.0 for value in values]
    return rounded[0] if len(set(rounded)) == 1 else rounded
