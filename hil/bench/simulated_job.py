"""A simulated drive in WGS84, through the core and the recorder, whose ground truth shares no code with the maps."""

import heapq
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyproj

from sprayerd.config.file import validate_config
from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Event, Observation, OperatorCommand, Position, SpeedSample
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.pulses import Pulse, PulseObserver
from sprayerd.recording.factory import ReplayRecorder, build_job_record
from sprayerd.replay.virtual_run import VirtualRun
from sprayerd.simulation.drive import Drive

GEOD = pyproj.Geod(ellps="WGS84")
SIZE_PX = (640, 480)
OBSERVATION_INTERVAL_S = 0.5


def build_boom_tables(
    nozzle_count: int = 12, spacing_m: float = 0.5, centre_m: float = 0.0, **tables: dict[str, Any]
) -> dict[str, Any]:
    """Return a configuration whose one camera covers the boom's width, merged with `tables`."""
    right_m = [centre_m + spacing_m * (i - (nozzle_count - 1) / 2) for i in range(nozzle_count)]
    width_m = nozzle_count * spacing_m
    values: dict[str, dict[str, Any]] = {
        "camera": {"source": "none", "height_m": min(5, 0.6 * width_m), "hfov_deg": 100 if width_m > 9 else 90},
        "detector": {"model": "green"},
        "nozzles": {"right_m": right_m, "width_m": spacing_m, "open_ms": 30, "close_ms": 20, "flight_ms": 40},
        "speed": {"source": "fixed", "kmh": 0},
        "spray": {"cell_mm": 25},
    }
    values["camera"] |= {"ahead_m": 1 + 0.45 * width_m, "right_m": centre_m}
    return {name: values.get(name, {}) | tables.get(name, {}) for name in values | tables}


@dataclass
class SimulatedJob:
    drive: Drive
    values: dict[str, Any]
    origin_deg: tuple[float, float] = (-33.87, 147.2)  # latitude, longitude
    bearing_deg: float = 37.0
    fix_interval_s: float = 0.1
    fix_noise_m: float = 0.0
    no_fix_s: tuple[float, float] = (0.0, 0.0)
    no_speed_s: tuple[float, float] = (0.0, 0.0)
    no_observation_s: tuple[float, float] = (0.0, 0.0)
    frozen_from_s: float = np.inf  # the receiver repeats its last fix
    measures_turn: bool = False
    weeds_per_observation: int = 2
    events: Sequence[Event] = (OperatorCommand(0.0, "start"),)
    seed: int = 0
    pulses: list[Pulse] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.config = validate_config(self.values, Path("simulated.toml"))
        self.rig = build_rig(self.config)

    def run(self, record: Path | None = None, classes: dict[str, str] | None = None) -> Controller:
        observers = [PulseObserver(self.pulses.append)]
        if not record:
            return self.run_with_observers(observers)
        status_fields = {"provider": "cpu", "classes": classes or {"weed": "spray"}}
        job = build_job_record(self.config, self.rig, is_live=False)
        with closing(ReplayRecorder(self.config.record, job, record, status_fields)) as recorder:
            return self.run_with_observers([recorder, *observers])

    def to_degrees(self, ahead_m: Any, right_m: Any) -> tuple[Any, Any]:
        return to_lon_lat(ahead_m, right_m, self.origin_deg, self.bearing_deg)

    def to_field(self, longitude: Any, latitude: Any) -> np.ndarray:
        """Return metres ahead plus 1j times metres right."""
        origin = (np.full(np.shape(longitude), item) for item in self.origin_deg[::-1])
        azimuth_deg, _, distance_m = GEOD.inv(*origin, np.asarray(longitude), np.asarray(latitude))
        return distance_m * np.exp(1j * np.radians(azimuth_deg - self.bearing_deg))

    def compute_wetted_band(self, pulse: Pulse, step_count: int = 2) -> np.ndarray:
        """Return the band's two ends in the field frame, at `step_count` times from first landing to last."""
        nozzle = self.rig.nozzles[pulse.nozzle - 1]
        times_s = np.linspace(pulse.on_s + nozzle.on_lag_s, pulse.off_s + nozzle.off_lag_s, step_count)
        sides_m = nozzle.right_m + nozzle.width_m * np.array([-0.5, 0.5])
        ahead_m, right_m = self.drive.to_field_frame(times_s[:, None], nozzle.ahead_m, sides_m)
        return ahead_m + 1j * right_m

    def run_with_observers(self, observers: Sequence[Observer]) -> Controller:
        run = VirtualRun(self.rig, observers)
        for event in heapq.merge(
            self._generate_speeds(),
            self._generate_fixes(),
            self.events,
            self._generate_observations(),
            key=lambda item: item.at_s,
        ):
            run.feed_event(event)
        run.finish(self.drive.duration_s)
        return run.core

    def _list_times_s(self, interval_s: float, excluded_s: tuple[float, float] = (0, 0)) -> list[float]:
        times_s = np.arange(0, self.drive.duration_s - 0.05, interval_s).round(6).tolist()
        return [at_s for at_s in times_s if not excluded_s[0] <= at_s < excluded_s[1]]

    def _generate_speeds(self) -> Iterator[SpeedSample]:
        for at_s in self._list_times_s(0.1, self.no_speed_s):
            yaw_rate_rps = self.drive.get_yaw_rate_rps(at_s) if self.measures_turn else None
            yield SpeedSample(at_s, at_s, self.drive.get_speed_mps(at_s), 0.5, yaw_rate_rps=yaw_rate_rps)

    def _generate_fixes(self) -> Iterator[Position]:
        times_s, antenna = self._list_times_s(self.fix_interval_s, self.no_fix_s), self.config.gnss
        noise_m = np.random.default_rng(self.seed).normal(0, self.fix_noise_m, (2, len(times_s)))
        fixed_s = np.minimum(times_s, self.frozen_from_s)
        coordinates = self.to_degrees(*(self.drive.to_field_frame(fixed_s, antenna.ahead_m, antenna.right_m) + noise_m))
        for at_s, longitude, latitude in zip(times_s, *coordinates, strict=True):
            yield Position(at_s, at_s, float(latitude), float(longitude))

    def _generate_observations(self) -> Iterator[Observation]:
        """Each has independent random weeds, which suffices for the recording."""
        rng = np.random.default_rng(self.seed)
        for at_s in self._list_times_s(OBSERVATION_INTERVAL_S, self.no_observation_s):
            target = np.zeros((60, 80), np.uint8)
            for row, column in zip(
                *(rng.integers(0, limit, self.weeds_per_observation) for limit in (58, 78)), strict=True
            ):
                target[row : row + 2, column : column + 2] = 255
            yield Observation(at_s + 0.03, 0, at_s, SIZE_PX, DetectionResult(target))


def to_lon_lat(
    ahead_m: Any, right_m: Any, origin_deg: tuple[float, float] = SimulatedJob.origin_deg, bearing_deg: float = 37.0
) -> tuple[Any, Any]:
    origin = (np.full(np.shape(ahead_m), item) for item in origin_deg[::-1])
    return GEOD.fwd(*origin, bearing_deg + np.degrees(np.arctan2(right_m, ahead_m)), np.hypot(ahead_m, right_m))[:2]


def build_ring(corners_m: Sequence[tuple[float, float]]) -> list[list[float]]:
    """Convert metres ahead and right to a closed GeoJSON ring."""
    return np.column_stack(to_lon_lat(*np.transpose([*corners_m, corners_m[0]]))).tolist()


def write_area(path: Path, *rings_m: Sequence[tuple[float, float]]) -> str:
    geometry = {"type": "Polygon", "coordinates": [build_ring(ring) for ring in rings_m]}
    path.write_text(json.dumps({"type": "Feature", "properties": {}, "geometry": geometry}))
    return str(path)
