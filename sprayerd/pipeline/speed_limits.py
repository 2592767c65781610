"""The speed limits set by inference time and by the dose range."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from sprayerd.config.root import Config
from sprayerd.core.mapping.footprint import Footprint
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.pipeline.frame_processor import FrameProcessor

BENCHMARK_FRAME_COUNT = 7
# The time to plan from an observation and send the plan to the valve process.
PLANNING_LATENCY_S = 0.003


class DoseWindow(NamedTuple):
    min_speed_mps: float  # below this a nozzle closes
    max_speed_mps: float  # above this the dose is too low
    metered_below_mps: float | None


def measure_inference_s(processor: FrameProcessor, camera: int, size_px: tuple[int, int]) -> float:
    """Return the median time to process a frame of soil-coloured noise."""
    noise = np.random.default_rng(0).integers(0, 40, (size_px[1] // 4, size_px[0] // 4, 1), np.uint8)
    frame = np.asarray(cv2.resize(noise + np.array([70, 90, 115], np.uint8), size_px), np.uint8)
    times_s = []
    for _ in range(BENCHMARK_FRAME_COUNT):
        start_s = time.perf_counter()
        processor.process_frame(camera, 0, frame, 0)
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s)


def compute_max_speeds_mps(
    config: Config, footprints: Sequence[Footprint], fps: Sequence[float], total_inference_s: float
) -> list[float]:
    """Return each camera's max speed. `total_inference_s` is the shared detector's time for one frame of each."""
    link_s = max((driver.get_max_edge_error_s(len(driver.nozzles or ())) for driver in config.drivers), default=0.0)
    speeds_mps = []
    for camera, footprint, frame_rate in zip(config.camera, footprints, fps, strict=True):
        stride_frames = max(
            camera.every_nth_frame if camera.fixed_stride else 1, math.ceil(total_inference_s * frame_rate)
        )
        # Sensor readout takes about one frame period.
        delay_s = (
            1 / frame_rate + max(0.0, camera.delay_ms or 0) / 1000 + total_inference_s + PLANNING_LATENCY_S + link_s
        )
        speeds_mps.append(footprint.compute_max_speed_mps(stride_frames / frame_rate, delay_s))
    return speeds_mps


def compute_dose_window(nozzles: Sequence[Nozzle]) -> DoseWindow | None:
    """Return the speeds at which every nozzle gives an allowed dose; None if the job sets no dose."""
    if not any(nozzle.overdose_mps for nozzle in nozzles):
        return None
    return DoseWindow(
        max(nozzle.min_speed_mps for nozzle in nozzles),
        min(nozzle.underdose_mps for nozzle in nozzles),
        min((nozzle.metering.target_mps for nozzle in nozzles if nozzle.metering), default=None),
    )
