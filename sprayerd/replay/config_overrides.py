"""Applies `--set` and `--model` overrides to a configuration or a recording."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from sprayerd.config.file import validate_config
from sprayerd.config.rig import build_rig
from sprayerd.config.table import as_list
from sprayerd.core.spray_settings import SETTING_NAMES
from sprayerd.detectors.factory import compute_model_digest
from sprayerd.errors import SprayerError
from sprayerd.pipeline.frame_processor import FrameProcessor
from sprayerd.recording.job import JobRecord
from sprayerd.recording.reader import RecordingReader
from sprayerd.replay.recording_replay import RecordingReplay

Overrides = dict[str, Any]  # by dotted key
# These settings took effect before the events were recorded.
_UPSTREAM_KEYS = "speed", "every_nth_frame", "fixed_stride", "overlap_pct", "delay_ms", "source", "fps"


def parse_overrides(settings: Sequence[str], model: str | None) -> Overrides:
    overrides: Overrides = {}
    if model:
        overrides["detector.model"] = str(Path(model).absolute()) if Path(model).is_file() else model
    for setting in settings:
        key, separator, text = (part.strip() for part in setting.partition("="))
        if not (separator and "." in key):
            raise SprayerError(f"--set {setting}: write TABLE.KEY=VALUE, such as spray.sensitivity=high")
        try:
            overrides[key] = tomlkit.value(text).unwrap()
        except TOMLKitError:
            overrides[key] = text  # an unquoted string
    return overrides


def apply_overrides(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """`camera.pitch_deg` changes every camera, and `camera.2.pitch_deg` the second."""
    values = copy.deepcopy(values)
    if "detector.model" in overrides and isinstance(values.get("detector"), dict):
        for role in ("spray", "protect"):  # these name the replaced model's classes
            values["detector"].pop(role, None)
    for key, value in overrides.items():
        *table_names, key_name = key.split(".")
        tables = [values]
        for table_name in table_names:
            if table_name.isdecimal():
                tables = tables[int(table_name) - 1 : int(table_name)]
            else:
                tables = [child for table in tables for child in as_list(table.setdefault(table_name, {}))]
            if not tables or not all(isinstance(table, dict) for table in tables):
                raise SprayerError(f"--set {key}: there is no such table")
        for table in tables:
            table[key_name] = value
    return values


def open_recording_replay(recording: RecordingReader, overrides: Overrides) -> tuple[RecordingReplay, JobRecord]:
    """Return the replay and its job description. Paths in `overrides` are relative to the working directory."""
    job, recorded_rig = replace(recording.job, is_live=False), recording.job.rig
    if not overrides:
        return RecordingReplay(recording, recorded_rig), job
    for key in overrides:
        if {key.partition(".")[0], key.rpartition(".")[2]} & set(_UPSTREAM_KEYS):
            raise SprayerError(f"--set {key}: that took effect before the events were recorded, and cannot be undone")
    values, tables = apply_overrides(job.config, overrides), {key.partition(".")[0] for key in overrides}
    config = validate_config(values, Path(recording.path.name))
    if "zones" in tables:
        rig = build_rig(config)
    else:  # the recording contains the shapes, so their files are not needed
        rig = replace(build_rig(config.model_copy(update={"zones": None})), zones=recorded_rig.zones)
    if len(rig.cameras) != len(recorded_rig.cameras) or len(rig.driver_nozzles) != len(recorded_rig.driver_nozzles):
        raise SprayerError("--set cannot change the number of cameras or valve drivers")
    rig = replace(rig, has_master_switch=recorded_rig.has_master_switch)
    fixed_settings = [name for name in SETTING_NAMES if f"spray.{name}" in overrides]
    frame_processor = FrameProcessor.open(config, rig) if "detector" in tables else None
    if frame_processor:
        job = replace(
            job, model=config.detector.model, model_sha256=compute_model_digest(config.detector, config.directory)
        )
    return RecordingReplay(recording, rig, frame_processor, fixed_settings), replace(job, config=values, rig=rig)
