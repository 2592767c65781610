"""Compute the coverage, speed limits and warnings of a configuration."""

import math
from contextlib import closing
from dataclasses import dataclass

from sprayerd.cameras.factory import open_camera
from sprayerd.cameras.source import DEFAULT_FPS
from sprayerd.commissioning.doctor.devices import is_numbered_device
from sprayerd.config.rig import build_rig
from sprayerd.config.root import Config
from sprayerd.core.mapping.footprint import Footprint, find_partly_visible_nozzles
from sprayerd.core.rig import Rig
from sprayerd.errors import SprayerError
from sprayerd.ipc.control_client import is_running
from sprayerd.pipeline.frame_processor import FrameProcessor, build_footprint
from sprayerd.pipeline.speed_limits import DoseWindow, compute_dose_window, compute_max_speeds_mps, measure_inference_s
from sprayerd.speed.factory import open_speed_source

MAX_NOZZLE_GAP_M = 0.005
UNCALIBRATED_TITLES = {
    "lens": "the lens of camera {}",
    "camera": "the height and tilt of camera {}",
    "position": "the position of camera {} on the boom",
    "speed": "speed source {}",
    "nozzles": "the nozzles' order and positions",
    "timing": "the timing",
    "flow": "the flow",
}


@dataclass(frozen=True)
class ConfigReport:
    rig: Rig
    footprints: list[Footprint]
    fps: list[float]
    processing_times_s: list[float]
    provider: str
    top_speed_mps: float
    uncovered_nozzles: list[int]  # nozzle numbers
    dose: DoseWindow | None
    warnings: list[str]
    camera_warnings: list[str]  # the `warnings` about cameras that could not be opened


def check_config(config: Config) -> ConfigReport:
    """Open the cameras and the model, but no valve device."""
    rig, camera_warnings = build_rig(config), list[str]()
    frame_processor = FrameProcessor.open(config, rig)
    for priority, speed in enumerate(config.speed):
        if speed.source == "log":
            open_speed_source(speed, priority)
    footprints, fps = [], []
    for index in range(len(config.camera)):
        size_px, camera_fps = _probe_camera(config, rig, index, camera_warnings)
        footprints.append(build_footprint(rig, index, size_px))
        fps.append(camera_fps)
    processing_times_s = [
        measure_inference_s(frame_processor, index, footprint.camera.size_px)
        for index, footprint in enumerate(footprints)
    ]
    top_speed_mps = min(compute_max_speeds_mps(config, footprints, fps, sum(processing_times_s)))
    covered_lanes = {int(lane) for footprint in footprints for lane in footprint.lanes}
    uncovered_nozzles = [index + 1 for index in range(len(rig.nozzles)) if index not in covered_lanes]
    dose = compute_dose_window(rig.nozzles)

    warnings = list(camera_warnings)
    if uncovered_nozzles:
        warnings.append(
            f"No camera covers nozzle {format_ranges(uncovered_nozzles)}. Raise or move a camera, or add one."
        )
    if partly_visible := [
        index + 1 for index in find_partly_visible_nozzles(footprints, rig.nozzles) if index in covered_lanes
    ]:
        consequence = (
            "crop may stand there, so it stays closed"
            if rig.rules.crop_protection == "strict"
            else "weeds there are missed"
        )
        warnings.append(
            f"Over a quarter of the band of nozzle {format_ranges(partly_visible)} is out of view: {consequence}."
        )
    for number, (left, right) in enumerate(zip(rig.nozzles, rig.nozzles[1:], strict=False), 1):
        if (gap_m := right.right_m - left.right_m - (left.width_m + right.width_m) / 2) > MAX_NOZZLE_GAP_M:
            warnings.append(f"No nozzle wets the {100 * gap_m:.0f} cm between nozzles {number} and {number + 1}.")
            break
    if dose and dose.min_speed_mps > min(top_speed_mps, dose.max_speed_mps):
        warnings.append("There is no speed that both gives an allowed dose and can be served. Fit smaller nozzles.")
    if frame_processor.detector.fell_back:
        warnings.append("The GPU could not be used. Check its driver and the onnxruntime build.")
    if any(speed.source == "fixed" for speed in config.speed):
        warnings.append('The "fixed" speed cannot see a stop. Keep it for the bench.')
    ports = [getattr(driver, "port", "") for driver in config.valves]
    for names in ([camera.source for camera in config.camera], ports):
        if len(names) > 1 and (numbered := [name for name in names if is_numbered_device(str(name))]):
            warnings.append(
                f"The numbers of {', '.join(numbered)} may swap at the next boot, which puts spray in other lanes. "
                "Use the by-path names that `sprayerd doctor` lists."
            )
    if config.valves and config.job is None:
        warnings.append("There is no [job], so nothing limits the dose or keeps `green` off a crop.")
    return ConfigReport(
        rig,
        footprints,
        fps,
        processing_times_s,
        frame_processor.detector.provider,
        top_speed_mps,
        uncovered_nozzles,
        dose,
        warnings,
        camera_warnings,
    )


def format_ranges(numbers: list[int]) -> str:
    """Format sorted numbers as, for example, "1-4, 9"."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return (
        ", ".join(f"{start}-{end}" if start < end else str(start) for start, end in zip(starts, ends, strict=True))
        or "none"
    )


def format_report(config: Config, report: ConfigReport) -> list[str]:
    lines = []
    for number, (footprint, fps, processing_time_s) in enumerate(
        zip(report.footprints, report.fps, report.processing_times_s, strict=True), 1
    ):
        camera, outline = footprint.camera, footprint.camera.outline
        lines.append(
            f"Camera {number}: {camera.size_px[0]}×{camera.size_px[1]} at {fps:.0f} fps, "
            f"{1000 * camera.m_per_px:.1f} mm a pixel, {outline.real.min():.2f} to {outline.real.max():.2f} m ahead, "
            f"nozzles {format_ranges((footprint.lanes + 1).tolist())}; "
            f"processing a frame takes {1000 * processing_time_s:.1f} ms"
        )
    lines.append(f"Detector: {config.detector.model}, on the {report.provider.upper()}")
    lines.append(f"Uncovered nozzles: {format_ranges(report.uncovered_nozzles)}")
    if report.top_speed_mps < math.inf:
        lines.append(f"Top speed: {3.6 * report.top_speed_mps:.1f} km/h, with no ground unseen or sprayed late")
    if dose := report.dose:
        metering_text = f"; pulsed below {3.6 * dose.metered_below_mps:.1f} km/h" if dose.metered_below_mps else ""
        lines.append(
            f"Dose: allowed from {3.6 * dose.min_speed_mps:.1f} to {3.6 * dose.max_speed_mps:.1f} km/h{metering_text}"
        )
    for number, driver in enumerate(config.drivers, 1):
        edge_error_s = driver.get_max_edge_error_s(len(driver.nozzles or ()))
        lines.append(
            f"Valves {number}: {driver.driver}, nozzles {format_ranges(sorted(driver.nozzles or ()))}; "
            f"edges within {1000 * edge_error_s:.2g} ms, which is {1000 * edge_error_s * 10 / 3.6:.0f} mm at 10 km/h"
        )
    return lines + [f"Warning: {warning}" for warning in report.warnings]


def format_uncalibrated(uncalibrated: dict[str, list[int]]) -> str:
    if not uncalibrated:
        return "Calibration: every step is done"
    titles = (UNCALIBRATED_TITLES[step].format(format_ranges(numbers)) for step, numbers in uncalibrated.items())
    return f"Not calibrated: {'; '.join(titles)}. Run `sprayerd calibrate`."


def _probe_camera(config: Config, rig: Rig, index: int, warnings: list[str]) -> tuple[tuple[int, int], float]:
    """Return the camera's actual size and frame rate, or the configured ones with a warning if it is unavailable."""
    camera_config, reason = config.camera[index], "the daemon has it"
    if camera_config.kind == "files" or not is_running(config):
        try:
            with closing(open_camera(camera_config)) as source:
                return source.size_px, source.fps
        except SprayerError as error:
            if camera_config.kind == "files":
                raise
            reason = str(error)
    warnings.append(f"Camera {index + 1}'s size and rate are assumed: {reason}.")
    return rig.cameras[index].size_px, camera_config.fps or DEFAULT_FPS
