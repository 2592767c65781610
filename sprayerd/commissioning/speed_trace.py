"""Read one speed source and format its samples as a speed log."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, suppress

from sprayerd.cameras.factory import open_camera
from sprayerd.cameras.source import DamagedFrameError
from sprayerd.config.rig import build_camera
from sprayerd.config.root import Config
from sprayerd.core.events import CameraPose, SpeedSample
from sprayerd.errors import SprayerError
from sprayerd.speed.factory import open_speed_source
from sprayerd.speed.source import Reading
from sprayerd.speed.vision import VisionSpeed
from sprayerd.speed.wheel import BoardWheel
from sprayerd.visual_odometry.tracker import PoseTracker

FIXED_SOURCE_DURATION_S = 1.0


def generate_log_lines(config: Config, source_index: int, duration_s: float | None) -> Iterator[str]:
    if source_index >= len(config.speed):
        raise SprayerError(f"there is no speed source {source_index + 1}; {config.path} has {len(config.speed)}")
    if duration_s is None:
        duration_s = FIXED_SOURCE_DURATION_S if config.speed[source_index].source == "fixed" else math.inf
    row_count = 0
    for row_count, (time_s, sample) in enumerate(_read_samples(config, source_index, duration_s), 1):
        if row_count == 1:
            yield "time_s,speed_mps,turn_dps"
        yaw_rate_dps = "" if sample.yaw_rate_rps is None else f"{math.degrees(sample.yaw_rate_rps):.2f}"
        yield f"{time_s:.3f},{sample.speed_mps:.4f},{yaw_rate_dps}"
    if not row_count:
        raise SprayerError(f"speed source {source_index + 1} produced no samples")


def _read_samples(config: Config, source_index: int, duration_s: float) -> Iterator[tuple[float, SpeedSample]]:
    source = open_speed_source(config.speed[source_index], source_index)
    if isinstance(source, BoardWheel):
        raise SprayerError("the valve board counts these pulses: start `sprayerd run`, and watch `sprayerd status`")
    readings, is_recorded = source.generate_readings(0.0), source.is_recorded
    if isinstance(source, VisionSpeed):
        readings, is_recorded = _read_vision_speed(source, config), config.camera[source.camera_index].kind == "files"
    start_s = 0.0 if is_recorded else time.monotonic()
    for reading in readings:
        if (time.monotonic() if not is_recorded else reading.at_s if reading else 0) - start_s > duration_s:
            return
        if isinstance(reading, SpeedSample):
            yield reading.measured_s - start_s, reading


def _read_vision_speed(source: VisionSpeed, config: Config) -> Iterator[Reading | None]:
    camera_config = config.camera[source.camera_index]
    with closing(open_camera(camera_config)) as camera:
        geometry = build_camera(camera_config, camera.size_px)
        tracker = PoseTracker(source.camera_index, geometry)
        for exposure_s in iter(camera.grab, None):
            tracker.jitter.add_timestamp(exposure_s)
            if not tracker.can_skip_frame(exposure_s, 1 / camera.fps):
                with suppress(DamagedFrameError):
                    pose = tracker.process_frame(exposure_s, camera.decode(), exposure_s)
                    yield source.create_sample(pose, geometry.right_m) if isinstance(pose, CameraPose) else None
