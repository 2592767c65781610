"""Shared test configurations and simulated passes."""

from pathlib import Path
from typing import NamedTuple

import tomlkit

from sprayerd.config.file import validate_config
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.replay.video_replay import VideoReplay
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import IdealSpeedSource
from sprayerd.simulation.score import compute_score, compute_wet_mask

CAMERA = {"source": "pass.avi", "height_m": 1.0, "ahead_m": 1.2, "hfov_deg": 65.24, "size_px": [320, 240]}


def build_lanes(count, spacing_m):
    return {"right_m": [round(spacing_m * (i - (count - 1) / 2), 4) for i in range(count)], "width_m": spacing_m}


def build_tables(**tables):
    """Each table is merged over a rig of one camera and twelve 10 cm nozzles. A key set to None is omitted."""
    defaults = {
        "camera": CAMERA,
        "detector": {"model": "green"},
        "nozzles": {**build_lanes(12, 0.1), "open_ms": 12, "close_ms": 8, "flight_ms": 30},
        "speed": {"source": "fixed", "kmh": 7.2},
    }

    def merge_table(name, table):
        if isinstance(table, list):
            return [merge_table(name, entry) for entry in table]
        base = {} if name == "speed" and "source" in table else defaults.get(name, {})
        return {key: value for key, value in (base | table).items() if value is not None}

    return defaults | {name: merge_table(name, table) for name, table in tables.items()}


def build_config(**tables):
    return validate_config(build_tables(**tables), Path("rig.toml"))


def write_config(directory, **tables):
    path = directory / "rig.toml"
    path.write_text(tomlkit.dumps(build_tables(**tables)))
    return path


class PassResult(NamedTuple):
    pulses: list
    wet: object
    score: object
    controller: object


def simulate_pass(field, drive, rig, truth=None, cameras=None, latency_s=0.03, observers=(), speeds=None):
    """Replay a simulated pass. `truth` is the ground-truth configuration, and defaults to `rig`."""
    truth, pulses = truth or rig, []
    cameras = cameras or [FieldCamera(field, drive, camera) for camera in truth.camera]
    controller = VideoReplay(rig, cameras, speeds or [IdealSpeedSource(drive)], latency_s).run(
        [PulseObserver(pulses.append), *observers]
    )
    wet = compute_wet_mask(field, drive, truth.nozzles, pulses)
    return PassResult(pulses, wet, compute_score(field, wet), controller)
