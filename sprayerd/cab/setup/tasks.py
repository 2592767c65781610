"""The set-up tasks, and the entry point of their process. It takes the configuration's path and a task's name."""

import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tomlkit

from sprayerd.cab.setup.console import PageConsole
from sprayerd.cab.setup.messages import FailureMessage, PromptMessage
from sprayerd.cameras.source import DEFAULT_FPS, Image
from sprayerd.commissioning import prompts
from sprayerd.commissioning.calibration import steps
from sprayerd.commissioning.calibration.camera import draw_ground_grid
from sprayerd.commissioning.calibration.image_capture import capture_image, get_image_size
from sprayerd.commissioning.calibration.wizard import run_wizard
from sprayerd.commissioning.doctor.image_checks import check_exposure, check_focus, check_motion_blur
from sprayerd.config.camera import CameraConfig
from sprayerd.config.detector import SHIPPED_MODEL_JOBS
from sprayerd.config.editing import Changes, render_changes, update_config_file
from sprayerd.config.file import load_config_file, validate_config
from sprayerd.config.rig import build_camera, build_rig
from sprayerd.config.root import Config
from sprayerd.errors import SprayerError
from sprayerd.files import get_state_directory
from sprayerd.pipeline.frame_processor import FrameProcessor

WORKING_KMH = 10.0
ZOOM_FACTOR = 4
TEST_PULSE_S = 0.5
CAMERA_CHOICES = {"Whole": "whole", "Zoom": "zoom", "Grid": "grid", "Exposure": "exposure", "Done": ""}


def _show_camera_image(console: PageConsole, camera_config: CameraConfig, style: str, image: Image) -> None:
    camera = build_camera(camera_config, get_image_size(image))
    results = [check_focus("Lens", image, camera.m_per_px), check_exposure("Exposure", image)]
    if camera_config.kind != "files":
        fps = camera_config.fps or DEFAULT_FPS
        results.append(check_motion_blur("Motion", camera_config, fps, camera.m_per_px, WORKING_KMH))
    if style == "grid":
        image = draw_ground_grid(image, camera)
    elif style == "zoom":
        top_px, left_px = (side_px * (ZOOM_FACTOR - 1) // (2 * ZOOM_FACTOR) for side_px in image.shape[:2])
        image = image[top_px:-top_px, left_px:-left_px]
    console.show_image(image, [(result.level, f"{result.subject}: {result.text}. {result.fix}") for result in results])


def _build_changed_config(config_path: Path, changes: Changes) -> Config:
    return validate_config(tomlkit.parse(render_changes(config_path, changes)).unwrap(), config_path)


def _change_exposure_limit(config_path: Path, camera_index: int) -> None:
    if exposure_ms := prompts.prompt_optional_number("Longest exposure in milliseconds (Enter keeps it):"):
        changes = {("camera", camera_index, "longest_exposure_ms"): exposure_ms}
        config = _build_changed_config(config_path, changes)
        capture_image(config, config.camera[camera_index], is_static=False)  # a camera may lack the control
        update_config_file(config_path, changes)
        prompts.print_message(f"Saved longest_exposure_ms = {exposure_ms:g}.")


def view_camera(console: PageConsole, config_path: Path, camera_index: int) -> None:
    style = "whole"
    while style:
        if style == "exposure":
            try:
                _change_exposure_limit(config_path, camera_index)
            except SprayerError as error:
                prompts.print_message(f"Not saved: {error}")
        camera_config = load_config_file(config_path).camera[camera_index]
        question = "The grid's lines should be 10 cm apart on the ground." if style == "grid" else ""
        console.send_message(PromptMessage(question, CAMERA_CHOICES))
        console.preview_until_answered(camera_config, partial(_show_camera_image, console, camera_config, style))
        style = console.wait_for_answer()


def pulse_chosen_nozzles(console: PageConsole, config_path: Path) -> None:
    config, is_water_confirmed = load_config_file(config_path), False
    numbers = [str(index + 1) for index in steps.parse_nozzle_ranges(config, None)]
    choices = {number: number for number in numbers} | {"Each in turn": f"1-{len(numbers)}", "Done": ""}
    while ranges := console.read_answer(f"Open which nozzle for {TEST_PULSE_S:g} s? 1 is on the left.", choices):
        nozzles = steps.parse_nozzle_ranges(config, ranges)
        steps.pulse_nozzles(config, nozzles, TEST_PULSE_S, water_confirmed=is_water_confirmed)
        is_water_confirmed = True


def _change_model(config_path: Path, model: str) -> None:
    changes = {("detector", 0, "model"): model}
    config = _build_changed_config(config_path, changes)
    # The daemon's own start-up checks: a model that failed them would leave no page to undo it from.
    rig = build_rig(config)
    blank_image = np.zeros((*rig.cameras[0].size_px[::-1], 3), np.uint8)
    FrameProcessor.open(config, rig).process_frame(0, 0, blank_image, 0)
    update_config_file(config_path, changes)


def choose_model(console: PageConsole, config_path: Path) -> None:
    config = load_config_file(config_path)
    learned_paths = sorted((get_state_directory().absolute() / "learning").glob("*/model.onnx"), reverse=True)
    choices = (
        {f"Learned {path.parent.name}": str(path) for path in learned_paths}
        | {path.name: path.name for path in sorted(config.directory.glob("*.onnx"))}
        | {f"{name} ({growing})": name for name, growing in SHIPPED_MODEL_JOBS.items() if growing}
    )
    question = f"The model is {config.detector.model}. Change it to:"
    while model := console.read_answer(question, choices | {"Keep it": ""}):
        try:
            _change_model(config_path, model)
        except SprayerError as error:
            prompts.print_message(f"Not saved: {error}")
        else:
            prompts.print_message(f"The model is now {model}.")
            return


def calibrate_rig(console: PageConsole, config_path: Path) -> None:
    def show_report(report: dict[str, Any]) -> None:
        error_text = "" if report["error_mm"] is None else f" The error is about {report['error_mm']:.1f} mm."
        console.print_message(" ".join([f"Saved: {report['summary']}.{error_text}", *report["notes"]]))
        console.show_image(np.asarray(cv2.imread(report["picture"]), np.uint8))

    def set_preview_camera(step_name: str) -> None:
        match = re.fullmatch(r"(?:lens|camera)(\d+)", step_name)  # the other steps hold the camera themselves
        console.preview_camera = load_config_file(config_path).camera[int(match[1]) - 1] if match else None

    run_wizard(config_path, show_report, set_preview_camera)


def main(config_path: Path, task_name: str) -> None:
    console = prompts.console = PageConsole()
    tasks = {"nozzles": pulse_chosen_nozzles, "model": choose_model, "calibration": calibrate_rig}
    try:
        if task_name in tasks:
            tasks[task_name](console, config_path)
        else:
            view_camera(console, config_path, int(task_name.removeprefix("camera")) - 1)
    except (SprayerError, OSError) as error:
        console.send_message(FailureMessage(str(error)))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(Path(sys.argv[1]), sys.argv[2])
