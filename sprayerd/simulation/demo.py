"""The live daemon, driven over a simulated field."""

import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sprayerd.config.cab import CabConfig
from sprayerd.config.file import validate_config
from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, SpeedSample
from sprayerd.core.status import Status
from sprayerd.daemon.main_loop import Daemon
from sprayerd.pipeline.log_writer import LogWriter
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.pulses import Pulse, PulseObserver
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import BoomSwing, Drive, IdealSpeedSource, build_triangle_speed_profile
from sprayerd.simulation.field import Field, add_soil_verges

SLOW_KMH, FAST_KMH = 4.0, 10.0
SPEED_PERIOD_S = 8.0
RUN_OUT_M = 0.2
SWINGING_HEIGHT_M = 1.2  # keeps the outer nozzles in view while the boom bounces


class DemoResult(NamedTuple):
    drive: Drive
    pulses: list[Pulse]
    status: Status


def _find_free_port() -> int:
    """Return the default cab port, or an ephemeral port if that is in use."""
    try:
        listener = socket.create_server((CabConfig.listen, CabConfig.port))
    except OSError:
        listener = socket.create_server((CabConfig.listen, 0))
    with listener:
        return int(listener.getsockname()[1])


def build_demo_config(model: str, height_m: float = 1.0) -> Config:
    """One camera over 32 nozzles, 4 cm apart, with the lags of small solenoid valves."""
    values = {
        "camera": {"source": "simulated", "height_m": height_m, "ahead_m": 1.2, "hfov_deg": 65.24},
        "detector": {"model": model},
        "nozzles": {
            "right_m": [round(0.04 * (i - 15.5), 2) for i in range(32)],
            "width_m": 0.04,
            "open_ms": 12,
            "close_ms": 8,
            "flight_ms": 30,
        },
        "speed": {"source": "log", "path": "simulated"},  # replaced by `IdealSpeedSource`
        "valves": {"driver": "virtual"},
        "cab": {"port": _find_free_port()},
    }
    # The file is never written; its name gives each demo a distinct lock.
    return validate_config(values, Path(f"demo-{os.getpid()}.toml"))


class _ProgressObserver(Observer):
    def __init__(self, on_progress: Callable[[float, float, int], None]) -> None:
        self._on_progress = on_progress

    def on_step(self, event: Event, core: Controller) -> None:
        if isinstance(event, SpeedSample):
            self._on_progress(core.odometry.motion.travel_m, 3.6 * event.speed_mps, core.coverage.totals.pulses)


def run_demo(
    field: Field,
    config: Config,
    log: LogWriter,
    on_progress: Callable[[float, float, int], None],
    swing: BoomSwing | None,
) -> DemoResult:
    """Run in real time. `on_progress` receives distance (m), speed (km/h) and pulse count, and must not block."""
    length_m = field.length_m + RUN_OUT_M
    drive = Drive.from_length(
        length_m,
        build_triangle_speed_profile(SLOW_KMH / 3.6, FAST_KMH / 3.6, SPEED_PERIOD_S, length_m / (SLOW_KMH / 3.6)),
        swing,
    )
    pulses: list[Pulse] = []
    cameras = [partial(FieldCamera, add_soil_verges(field), drive, camera) for camera in config.camera]
    daemon = Daemon(
        config, log, [PulseObserver(pulses.append), _ProgressObserver(on_progress)], cameras, [IdealSpeedSource(drive)]
    )
    return DemoResult(drive, pulses, daemon.run(arm=True))
