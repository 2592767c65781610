"""The interactive step: prompts for the tape's distance and for the drive."""

import time
from pathlib import Path

from sprayerd.commissioning import calibration_sheets, prompts
from sprayerd.commissioning.calibration.result import CalibrationResult
from sprayerd.commissioning.calibration.sheet_row import sheets
from sprayerd.commissioning.calibration.sheet_row.capture import capture_sheet_views
from sprayerd.commissioning.calibration.sheet_row.result import (
    calibrate_cameras_from_row,
    check_tape_distance,
    describe_missing_static_view,
)
from sprayerd.config.root import Config

REST_TIMEOUT_S, POLL_INTERVAL_S = 15.0, 0.1


def write_row_sheets(config: Config, path: Path, paper: str) -> int:
    """Write the PDF, and return its page count."""
    pages = [sheets.render_sheet(paper, index) for index in sheets.plan_sheet_indices(config)]
    calibration_sheets.write_pdf(path, pages)
    return len(pages)


def run_row_step(config: Config, tape_ahead_m: float | None = None, print_scale: float = 1.0) -> CalibrationResult:
    """With videos as the cameras and `tape_ahead_m` given, it prompts for nothing."""
    if tape_ahead_m is None:
        prompts.print_message(
            f"Stand on level ground with the boom at working height. Run a tape across, about "
            f"{sheets.propose_tape_ahead_m(config):g} m ahead of the nozzles, and equally far from both end nozzles."
        )
        prompts.print_message("Lay each sheet flat against the tape's far side, where its title says.")
        tape_ahead_m = prompts.prompt_number("Metres from the nozzle line to the tape's far side:", "--tape-ahead-m")
    check_tape_distance(tape_ahead_m)
    with capture_sheet_views(config) as collectors:
        if any(camera.kind != "files" for camera in config.camera):
            prompts.print_message("Stand still.")
            deadline_s = time.monotonic() + REST_TIMEOUT_S
            while time.monotonic() < deadline_s and not all(
                collector.has_rested or collector.error_message for collector in collectors
            ):
                time.sleep(POLL_INTERVAL_S)
            for number, collector in enumerate(collectors, 1):
                if reason := describe_missing_static_view(collector):
                    prompts.print_message(f"Camera {number} is not ready: {reason}.")
            if any(collector.has_rested for collector in collectors):
                prompts.prompt_text("Drive 1 m straight ahead, as slowly as you can. Stop, then press Enter:")
    return calibrate_cameras_from_row(config, collectors, tape_ahead_m, print_scale)
