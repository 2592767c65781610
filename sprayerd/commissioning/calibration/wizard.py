"""The calibration wizard: runs every step in dependency order."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sprayerd.commissioning import calibration_sheets, prompts
from sprayerd.commissioning.calibration import steps
from sprayerd.commissioning.calibration.chessboard import Chessboard
from sprayerd.commissioning.calibration.lens import has_one_lens_model
from sprayerd.commissioning.calibration.result import CalibrationResult, prepare_output_path, run_calibration_step
from sprayerd.commissioning.calibration.sheet_row.step import run_row_step, write_row_sheets
from sprayerd.config.editing import check_write_permission
from sprayerd.config.file import load_config_file
from sprayerd.config.root import Config
from sprayerd.config.speed import MeasuredConfig
from sprayerd.errors import SprayerError

PULSE_S, FLOW_TEST_S = 0.2, 30.0
MAX_SINGLY_MEASURED_NOZZLES = 8  # above this count, one measurement is offered for all
CalibrationStep = Callable[[Config], CalibrationResult]


def run_wizard(
    config_path: Path,
    print_report: Callable[[dict[str, Any]], None],
    on_step_change: Callable[[str], None] = lambda step_name: None,
) -> None:
    """`on_step_change` receives the name of a step as it starts, and "" when it ends."""
    config = load_config_file(config_path)
    check_write_permission(config_path)
    prompts.print_message(
        "Each step is saved as it ends, and any may be skipped. Ctrl-C stops, with the valves closed."
    )
    planned_steps = plan_steps(config, *_prepare_sheets(config))
    skipped_titles = []
    for number, (name, title, step) in enumerate(planned_steps, 1):
        question = f"\nStep {number} of {len(planned_steps)}: calibrate {title}?"
        while prompts.prompt_confirmation(question, default=True):
            try:
                on_step_change(name)
                print_report(run_calibration_step(config_path, name, step, dry_run=False))
                break
            except prompts.EndOfInputError:
                raise
            except SprayerError as error:
                prompts.print_message(f"Not saved: {error}")
                question = "Try again?"
            finally:
                on_step_change("")
        else:
            skipped_titles.append(title)
    prompts.print_message(
        f"\nNot calibrated: {'; '.join(skipped_titles)}." if skipped_titles else "\nEvery step is done."
    )
    prompts.print_message("`sprayerd check` gives the top speed.")


def plan_steps(config: Config, board: Chessboard, print_scale: float) -> list[tuple[str, str, CalibrationStep]]:
    """Return each step's name, title and function. Cameras of one model share their steps."""
    has_one_camera, marker_m = len(config.camera) == 1, calibration_sheets.MARKER_MM[0] / 1000 * print_scale
    planned_steps: list[tuple[str, str, CalibrationStep]] = [
        (
            f"lens{index + 1}",
            f"the lens of camera {index + 1}",
            partial(steps.run_lens_step, camera_index=index, board=board),
        )
        for index in range(len(config.camera))
    ]
    if has_one_camera:
        camera_step = partial(steps.run_camera_step, camera_index=0, board=board)
        planned_steps.append(("camera1", "the position of camera 1", camera_step))
    else:
        if has_one_lens_model(config):
            lens_step = partial(steps.run_shared_lens_step, camera_index=0, board=board)
            planned_steps = [("lens1", "the lens of camera 1, to be used for all cameras", lens_step)]
        row_step = partial(run_row_step, print_scale=print_scale)
        planned_steps.append(("cameras", "the cameras' positions, by one drive", row_step))
    planned_steps.append(("nozzles", "the nozzles' order and positions", _run_nozzles_step))
    planned_steps += [
        (f"speed{index + 1}", f'the "{source.source}" speed', partial(_run_speed_step, source_index=index))
        for index, source in enumerate(config.speed)
        if isinstance(source, MeasuredConfig)
    ]
    timing_step = partial(steps.run_timing_step, camera_index=0, marker_m=marker_m, water_confirmed=False, for_all=True)
    planned_steps.append(("timing1", f"the timing for {'camera 1' if has_one_camera else 'all cameras'}", timing_step))
    return [*planned_steps, ("flow", "the flow", _run_flow_step)]


def _prepare_sheets(config: Config) -> tuple[Chessboard, float]:
    """Return the board, corrected for the print scale, and that scale."""
    while True:
        try:
            paper = (
                prompts.prompt_text(
                    f"Paper for the board ({', '.join(calibration_sheets.PAPER_SIZES_MM)}; Enter for a4):"
                ).lower()
                or "a4"
            )
            board, pdf_path = (
                calibration_sheets.select_board(paper, "9x6", None),
                prepare_output_path(config.path, "board.pdf"),
            )
            calibration_sheets.write_sheets(pdf_path, paper, board)
            prompts.print_message(
                f"Print {pdf_path} at 100%, if you have not yet, and glue the chessboard to a flat card."
            )
            if len(config.camera) > 1:
                sheet_count = write_row_sheets(config, row_path := prepare_output_path(config.path, "row.pdf"), paper)
                prompts.print_message(f"Print the {sheet_count} sheets of {row_path} in the same way.")
            ruler_mm = prompts.prompt_optional_number(
                f"How many millimetres long is its ruler (Enter for {calibration_sheets.RULER_MM})?"
            )
            scale = calibration_sheets.compute_print_scale(ruler_mm)
            return Chessboard.parse(str(board), 1000 * board.square_m * scale), scale
        except prompts.EndOfInputError:
            raise
        except SprayerError as error:
            prompts.print_message(str(error))


def _run_nozzles_step(config: Config) -> CalibrationResult:
    if len(config.nozzles.right_m) > MAX_SINGLY_MEASURED_NOZZLES and prompts.prompt_confirmation(
        "Keep the nozzles' spacing as it is in the file, and check only their order?", default=True
    ):
        return steps.run_nozzle_sweep_step(config, PULSE_S)
    use_camera = prompts.prompt_confirmation("Read the wet marks with camera 1, instead of a tape?", default=False)
    return steps.run_nozzles_step(
        config, 0, steps.parse_nozzle_ranges(config, None), duration_s=PULSE_S, use_camera=use_camera
    )


def _run_speed_step(config: Config, source_index: int) -> CalibrationResult:
    question = "Metres between two marks on soil or grass, about 50 apart (Enter measures the lag alone):"
    return steps.run_speed_step(config, source_index, prompts.prompt_optional_number(question))


def _run_flow_step(config: Config) -> CalibrationResult:
    nozzles = steps.parse_nozzle_ranges(config, None)
    for_all = len(nozzles) > MAX_SINGLY_MEASURED_NOZZLES and prompts.prompt_confirmation(
        "Measure one nozzle for all? That cannot find a worn tip.", default=True
    )
    tested_nozzles = [steps.get_middle_nozzle(config)] if for_all else nozzles
    return steps.run_flow_step(config, tested_nozzles, FLOW_TEST_S, water_confirmed=False, for_all=for_all)
