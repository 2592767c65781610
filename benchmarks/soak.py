"""Memory and placement over a long pass, round and round a drawn field at 4 to 10 km/h.

python -m benchmarks.soak virtual 12     hours on the virtual clock, with `green`
python -m benchmarks.soak live 20        minutes of the daemon, with a network, recorder and cab page
"""

import os
import sys
import tempfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from sprayerd.config.rig import build_rig
from sprayerd.config.root import Config
from sprayerd.daemon.main_loop import Daemon
from sprayerd.pipeline.log_writer import LogWriter
from sprayerd.pipeline.pulses import Pulse, PulseObserver
from sprayerd.recording.factory import create_recorder_factory
from sprayerd.replay.video_replay import VideoReplay
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.demo import build_demo_config
from sprayerd.simulation.drive import IdealSpeedSource
from sprayerd.simulation.endless_demo import MAX_VIEW_DISTANCE_M, LoopingDrive
from sprayerd.simulation.field import BARE_START_M, Field, generate_disc_field
from sprayerd.simulation.synthetic_field import generate_synthetic_field

LAP_M = 6.0
REPORTS = 10


def measure_memory_mb(pid: int) -> tuple[float, float]:
    """Resident and proportional set sizes of a process and its children. The second counts shared pages once."""
    parent = psutil.Process(pid)
    usages = [process.memory_full_info() for process in (parent, *parent.children(recursive=True))]
    return sum(usage.rss for usage in usages) / 1e6, sum(usage.pss for usage in usages) / 1e6


class DriftMonitor:
    """How far the centre of each pulse lands from the nearest weed under its nozzle."""

    def __init__(self, field: Field, drive: LoopingDrive, config: Config, seconds: float) -> None:
        self._drive, self._rig, self._interval_s = drive, build_rig(config), seconds / REPORTS
        self._weeds = [
            ((rows.mean() + 0.5) * field.m_per_px % LAP_M, (columns.mean() + 0.5) * field.m_per_px - field.width_m / 2)
            for rows, columns in field.weeds
        ]
        self._errors_mm: list[float] = []
        self._due_s = self._interval_s * 0.99

    def record_pulse(self, pulse: Pulse) -> None:
        nozzle = self._rig.nozzles[pulse.nozzle - 1]
        start_m, end_m = self._drive.to_field_frame(
            [pulse.on_s + nozzle.on_lag_s, pulse.off_s + nozzle.off_lag_s], 0, 0
        )[0]
        centre_m = start_m + (end_m - start_m) % LAP_M / 2
        lane_weeds_m = [
            ahead_m for ahead_m, right_m in self._weeds if abs(right_m - nozzle.right_m) <= nozzle.width_m / 2
        ]
        error_m = min(
            ((centre_m - ahead_m + LAP_M / 2) % LAP_M - LAP_M / 2 for ahead_m in lane_weeds_m), key=abs, default=1
        )
        if abs(error_m) < 0.1:  # otherwise it is the edge of a weed whose centre is in the next lane
            self._errors_mm.append(1000 * error_m)
        if pulse.on_s > self._due_s:
            self._due_s += self._interval_s
            threading.Thread(target=self._report, args=[pulse.on_s, self._errors_mm]).start()
            self._errors_mm = []

    @staticmethod
    def _report(at_s: float, errors_mm: list[float]) -> None:
        resident, proportional = measure_memory_mb(os.getpid())
        print(
            f"{at_s / 60:6.1f} min  {len(errors_mm):6d} weeds  offset {np.mean(errors_mm):+.2f} mm  "
            f"p95 {np.percentile(np.abs(errors_mm), 95):.1f} mm  PSS {proportional:.0f} MB  RSS {resident:.0f} MB",
            flush=True,
        )


def _loop_field(field: Field) -> Field:
    start = round(BARE_START_M / field.m_per_px)
    rows = np.arange(round((LAP_M + MAX_VIEW_DISTANCE_M) / field.m_per_px))
    weeds = [(weed_rows - start, columns) for weed_rows, columns in field.weeds]
    return replace(field, image=field.image[start:].take(rows, axis=0, mode="wrap"), weeds=weeds)


def run_virtual(hours: float) -> None:
    config, drive = build_demo_config("green"), LoopingDrive(LAP_M)
    drive.duration_s = 3600 * hours
    discs = [(BARE_START_M + 0.3 + 0.6 * i, 0.12 * i - 0.54, 0.015) for i in range(10)]
    field = _loop_field(generate_disc_field(BARE_START_M + LAP_M, 1.28, discs))
    camera = FieldCamera(field, drive, config.camera[0].model_copy(update={"size_px": (320, 240)}))
    tap = PulseObserver(DriftMonitor(field, drive, config, drive.duration_s).record_pulse)
    print(VideoReplay(config, [camera], [IdealSpeedSource(drive)]).run([tap]).coverage.totals)


def run_live(minutes: float) -> None:
    config, drive, field = build_demo_config("drawn"), LoopingDrive(LAP_M), _loop_field(generate_synthetic_field(LAP_M))
    drive.duration_s = 60 * minutes
    tap = PulseObserver(DriftMonitor(field, drive, config, drive.duration_s).record_pulse)
    cameras = [partial(FieldCamera, field, drive, config.camera[0])]
    with tempfile.TemporaryDirectory() as directory:
        recorder = create_recorder_factory(config, build_rig(config), Path(directory) / "soak.mcap")
        daemon = Daemon(config, LogWriter(), [tap], cameras, [IdealSpeedSource(drive)], open_recorder=recorder)
        print(daemon.run(arm=True).totals.to_dict())


if __name__ == "__main__":
    {"virtual": run_virtual, "live": run_live}[sys.argv[1]](float(sys.argv[2]))
