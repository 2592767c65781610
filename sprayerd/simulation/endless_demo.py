"""An endless drive over a periodic field, to demonstrate the cab page."""

import math
import signal
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from sprayerd.config.job import JobConfig
from sprayerd.config.root import Config
from sprayerd.core.events import OperatorCommand
from sprayerd.core.status import Status
from sprayerd.daemon.main_loop import Daemon
from sprayerd.pipeline.change_log import ChangeLogger
from sprayerd.pipeline.log_writer import LogWriter
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.demo import FAST_KMH, SLOW_KMH, SPEED_PERIOD_S
from sprayerd.simulation.drive import BoomSwing, Drive, Float64Array, IdealSpeedSource, build_triangle_speed_profile
from sprayerd.simulation.field import BARE_START_M, Field, add_soil_verges

MAX_VIEW_DISTANCE_M = 3.0
JOB = JobConfig(name="Demo: simulated field", growing="crop", selective=True, tank_l=20)
FLOW_LPM = 0.1


class LoopingDrive(Drive):
    """Repeats one period of the speed profile. The position wraps to the start every `lap_m`."""

    def __init__(self, lap_m: float, swing: BoomSwing | None = None) -> None:
        super().__init__(
            build_triangle_speed_profile(SLOW_KMH / 3.6, FAST_KMH / 3.6, SPEED_PERIOD_S, SPEED_PERIOD_S),
            SPEED_PERIOD_S,
            swing=swing,
        )
        self.duration_s, self._lap_m = math.inf, lap_m

    def get_speed_mps(self, at_s: float) -> float:
        return super().get_speed_mps(at_s % SPEED_PERIOD_S)

    def to_field_frame(
        self, at_s: ArrayLike, ahead_m: ArrayLike, right_m: ArrayLike
    ) -> tuple[Float64Array, Float64Array]:
        period_count, phase_s = np.divmod(np.asarray(at_s, float), SPEED_PERIOD_S)
        distance_m = (
            period_count * super().to_field_frame(SPEED_PERIOD_S, 0, 0)[0] + super().to_field_frame(phase_s, 0, 0)[0]
        )
        return distance_m % self._lap_m + np.asarray(ahead_m, float), np.asarray(right_m, float)


def run_endless_demo(field: Field, config: Config, log: LogWriter, swing: BoomSwing | None) -> Status:
    """Run until SIGINT or SIGTERM; return the final status."""
    lap_image = add_soil_verges(field).image[round(BARE_START_M / field.m_per_px) :]
    drive = LoopingDrive(len(lap_image) * field.m_per_px, swing)
    rows = np.arange(len(lap_image) + round(MAX_VIEW_DISTANCE_M / field.m_per_px))
    looped_field = replace(field, image=lap_image.take(rows, axis=0, mode="wrap"))
    overrides = {
        "job": JOB,
        "nozzles": config.nozzles.model_copy(update={"flow_lpm": [FLOW_LPM]}),
        "spray": config.spray.model_copy(update={"crop_protection": "balanced"}),
    }
    cameras = [partial(FieldCamera, looped_field, drive, camera) for camera in config.camera]
    daemon = Daemon(config.model_copy(update=overrides), log, [ChangeLogger()], cameras, [IdealSpeedSource(drive)])
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: setattr(daemon, "is_stopping", True))
    daemon.post_event(OperatorCommand(0.0, "refill"))
    return daemon.run(arm=True)
