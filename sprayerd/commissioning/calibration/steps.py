"""Interactive calibration steps: a value that the options omit is measured or prompted for."""

import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from sprayerd.commissioning import prompts
from sprayerd.commissioning.calibration import session
from sprayerd.commissioning.calibration.camera import (
    MAX_BOARD_IMAGES,
    BoardImage,
    calibrate_camera_from_boards,
    calibrate_camera_from_tape,
    draw_ground_grid,
)
from sprayerd.commissioning.calibration.chessboard import Chessboard
from sprayerd.commissioning.calibration.flow import add_sensor_calibration, calibrate_flow
from sprayerd.commissioning.calibration.image_capture import (
    capture_image,
    get_camera_config,
    get_image_size,
    list_image_paths,
    read_camera_image,
)
from sprayerd.commissioning.calibration.lens import LensViewCollector, calibrate_lens, has_one_camera_model, share_lens
from sprayerd.commissioning.calibration.nozzles import (
    calibrate_nozzles_from_image,
    calibrate_nozzles_from_order,
    calibrate_nozzles_from_positions,
)
from sprayerd.commissioning.calibration.result import CalibrationResult
from sprayerd.commissioning.calibration.speed import (
    SpeedSampleCollector,
    calibrate_scale_from_distances,
    calibrate_speed_from_run,
    check_run_length,
    get_speed_config,
)
from sprayerd.commissioning.calibration.timing import MAX_PASSES, TimingPass, calibrate_timing
from sprayerd.config.rig import build_camera
from sprayerd.config.root import Config
from sprayerd.config.speed import VisionConfig
from sprayerd.config.valves import VirtualConfig
from sprayerd.errors import SprayerError
from sprayerd.replay.video_replay import VideoReplay, open_recorded_sources

LENS_POSES = (
    "square on, filling most of the image",
    *(f"in the image's {corner} corner" for corner in ("top left", "top right", "bottom right", "bottom left")),
    *(
        f"in the middle, with its {edge} edge tilted 30° toward the camera"
        for edge in ("left", "right", "top", "bottom")
    ),
)
PULSE_GAP_S = 0.5  # lets the operator distinguish consecutive pulses
PASS_TIMEOUT_S = 600.0


def parse_nozzle_ranges(config: Config, text: str | None) -> list[int]:
    """Parse text such as "1-4,7" into zero-based indices. None selects all nozzles."""
    nozzle_count, indices = len(config.nozzles.right_m), set[int]()
    for part in (text or f"1-{nozzle_count}").split(","):
        bounds = [bound.strip() for bound in part.split("-")]
        if len(bounds) > 2 or not all(
            bound.isdecimal() and len(bound) < 9 and 1 <= int(bound) <= nozzle_count for bound in bounds
        ):
            raise SprayerError(f"--nozzle must be numbers or ranges from 1 to {nozzle_count}, got {text!r}")
        indices.update(range(min(map(int, bounds)) - 1, max(map(int, bounds))))
    return sorted(indices)


def parse_nozzle_order(config: Config, text: str) -> list[float]:
    """Parse nozzle numbers and ranges, which may descend, such as "1-6,8,7,24-9"."""
    numbers: list[float] = []
    for part in re.split(r"[\s,;]+", re.sub(r"\s*-\s*", "-", text.strip(" ,;"))):
        if not re.fullmatch(r"\d+-\d+", part):
            numbers += prompts.parse_numbers(part)
        else:
            first, last = map(int, part.split("-"))
            numbers += [index + 1 for index in parse_nozzle_ranges(config, part)][:: 1 if first < last else -1]
    return numbers


def run_view_step(config: Config, camera_index: int, image_path: Path | None = None) -> CalibrationResult:
    camera_config = get_camera_config(config, camera_index)
    image = read_camera_image(image_path, camera_config) if image_path else capture_image(config, camera_config)
    summary = "The lines should be 10 cm apart on the ground, with the thick one on the boom's centre line"
    return CalibrationResult(
        summary, None, {}, draw_ground_grid(image, build_camera(camera_config, get_image_size(image)))
    )


def run_lens_step(
    config: Config, camera_index: int, board: Chessboard, image_paths: Sequence[Path] = ()
) -> CalibrationResult:
    camera_config, views = (
        get_camera_config(config, camera_index).model_copy(update={"lens": None}),
        LensViewCollector(board),
    )
    if image_paths:
        for path in list_image_paths(image_paths):
            views.add_view(path.name, read_camera_image(path, camera_config))
        return calibrate_lens(config, camera_index, views)
    for number, pose in enumerate(LENS_POSES, 1):
        while not prompts.prompt_text(f"Hold the board {pose}. Press Enter, or type s to skip:", "--image"):
            if views.add_view(f"view {number}", capture_image(config, camera_config, is_static=False)):
                break
            views.failed_names.clear()
            prompts.print_message("No board was found. Keep all of it in view, and hold it still.")
    return calibrate_lens(config, camera_index, views)


def run_shared_lens_step(
    config: Config, camera_index: int, board: Chessboard, image_paths: Sequence[Path] = ()
) -> CalibrationResult:
    if not has_one_camera_model(config):
        raise SprayerError("the cameras differ in kind or in size_px; calibrate each lens with --camera")
    return share_lens(config, camera_index, run_lens_step(config, camera_index, board, image_paths))


def run_camera_step(
    config: Config,
    camera_index: int,
    board: Chessboard,
    image_paths: Sequence[Path] = (),
    board_centres: Sequence[complex] = (),
    thickness_m: float = 0.0,
) -> CalibrationResult:
    camera_config = get_camera_config(config, camera_index)
    if image_paths:
        paths = list_image_paths(image_paths, MAX_BOARD_IMAGES)
        if len(board_centres) not in (0, len(paths)):
            raise SprayerError(f"got {len(paths)} images and {len(board_centres)} --at; give one for each, or none")
        optional_centres: Sequence[complex | None] = board_centres or [None] * len(paths)
        board_images = [
            BoardImage(path.name, read_camera_image(path, camera_config), board_centre)
            for path, board_centre in zip(paths, optional_centres, strict=True)
        ]
        return calibrate_camera_from_boards(config, camera_index, board_images, board, thickness_m)
    prompts.print_message(
        "Stand on level ground with the boom at working height. Lay the board flat in the camera's view,"
    )
    prompts.print_message("long side along the boom. Two or three positions far apart are better than one.")
    board_images = []
    for image_index in range(MAX_BOARD_IMAGES if not board_centres else len(board_centres)):
        if board_centres:
            board_centre: complex | None = board_centres[image_index]
            prompts.prompt_text(
                f"Lay its middle {board_centres[image_index].real:g} m ahead, "
                f"{board_centres[image_index].imag:g} m right. Press Enter:"
            )
        else:
            ahead_m = prompts.prompt_optional_number(
                "Metres from the nozzles forward to its middle (Enter to skip):", "--image"
            )
            right_m = (
                0.0 if ahead_m is None else prompts.prompt_number("Metres right of the boom's centre (left is -):")
            )
            board_centre = None if ahead_m is None else complex(ahead_m, right_m)
        board_images.append(BoardImage(f"image {image_index + 1}", capture_image(config, camera_config), board_centre))
        if not (
            board_centres or prompts.prompt_confirmation("Move the board and take another?", default=not image_index)
        ):
            break
    return calibrate_camera_from_boards(config, camera_index, board_images, board, thickness_m)


def run_tape_step(
    config: Config, camera_index: int, lengths_m: dict[str, float], image_paths: Sequence[Path] = ()
) -> CalibrationResult:
    image = read_camera_image(image_paths[0], get_camera_config(config, camera_index)) if image_paths else None
    return calibrate_camera_from_tape(config, camera_index, lengths_m, image)


def run_nozzles_step(
    config: Config,
    camera_index: int,
    pulsed_nozzles: Sequence[int],
    *,
    duration_s: float,
    positions_m: Sequence[float] | None = None,
    order: Sequence[float] | None = None,
    image_path: Path | None = None,
    use_camera: bool = False,
    water_confirmed: bool = False,
) -> CalibrationResult:
    camera_config = get_camera_config(config, camera_index)
    if positions_m and (order or image_path):
        raise SprayerError("--spots-m sets both positions and order, so it excludes --order and --image")
    if positions_m:
        return calibrate_nozzles_from_positions(config, pulsed_nozzles, positions_m)
    if image_path:
        return calibrate_nozzles_from_image(
            config, camera_index, pulsed_nozzles, read_camera_image(image_path, camera_config), order
        )
    if order:
        return calibrate_nozzles_from_order(config, pulsed_nozzles, order)
    if use_camera:
        session.require_daemon_stopped(config, "the camera", "or leave out --photograph and enter the positions")
    _confirm_clean_water(water_confirmed)
    prompts.print_message("Stand on dry concrete or paper, with the pump at working pressure.")
    entered_m = []
    with session.open_valve_session(config, is_driving=False) as valves:
        for nozzle in pulsed_nozzles:
            roll_instruction = "Roll forward 10 cm. " if use_camera and nozzle != pulsed_nozzles[0] else ""
            prompts.prompt_text(f"{roll_instruction}Press Enter to pulse nozzle {nozzle + 1}:", "--spots-m")
            valves.hold_open(nozzle, duration_s)
            if not use_camera:
                expected_m = config.nozzles.right_m[nozzle]
                question = f"Metres from the boom's centre right to the middle of the spot (Enter for {expected_m:g}):"
                position_m = prompts.prompt_optional_number(question, "--spots-m")
                entered_m.append(expected_m if position_m is None else position_m)
    if not use_camera:
        return calibrate_nozzles_from_positions(config, pulsed_nozzles, entered_m)
    prompts.prompt_text("Back up straight until the camera sees every mark, then press Enter:", "--image")
    return calibrate_nozzles_from_image(
        config, camera_index, pulsed_nozzles, capture_image(config, camera_config), None
    )


def run_nozzle_sweep_step(config: Config, duration_s: float) -> CalibrationResult:
    """Check the order of all nozzles with one answer. Their positions stay as configured."""
    nozzles = parse_nozzle_ranges(config, None)
    _confirm_clean_water(False)
    prompts.prompt_text("Each nozzle will pulse once, from the left. Stand where you see them all, and press Enter:")
    pulse_nozzles(config, nozzles, duration_s, water_confirmed=True)
    order_text = f"1-{len(nozzles)}"
    if not prompts.prompt_confirmation("Did every nozzle spray once, in order from the left?", default=True):
        order_text = prompts.prompt_text("The nozzles in the order that they sprayed, such as 1-6,8,7,24-9:", "--order")
    return calibrate_nozzles_from_order(config, nozzles, parse_nozzle_order(config, order_text))


def pulse_nozzles(config: Config, pulsed_nozzles: Sequence[int], duration_s: float, *, water_confirmed: bool) -> None:
    """Pulse without prompts, for a script that passes its measurements to the nozzles or flow step."""
    _confirm_clean_water(water_confirmed)
    with session.open_valve_session(config, is_driving=False) as valves:
        for nozzle in pulsed_nozzles:
            time.sleep(0 if nozzle == pulsed_nozzles[0] else PULSE_GAP_S)
            prompts.print_message(f"Nozzle {nozzle + 1}")
            valves.hold_open(nozzle, duration_s)


def run_timing_step(
    config: Config,
    camera_index: int,
    marker_m: float,
    passes: Sequence[TimingPass] = (),
    selected_nozzles: Sequence[int] = (),
    *,
    water_confirmed: bool,
    for_all: bool = False,
) -> CalibrationResult:
    if for_all and selected_nozzles:
        raise SprayerError("give either --all or --nozzle")
    if passes:
        return calibrate_timing(config, camera_index, passes, marker_m, selected_nozzles, for_all=for_all)
    get_camera_config(config, camera_index)
    _confirm_clean_water(water_confirmed)
    prompts.print_message(
        "Tape the green marker to dry concrete, in one nozzle's lane, with nothing else green in view."
    )
    prompts.print_message("Drive over it at a steady speed: twice at a walk, and twice at working speed or more.")
    measured_passes: list[TimingPass] = []
    while len(measured_passes) < MAX_PASSES and (
        len(measured_passes) < 2 or prompts.prompt_confirmation("Another pass?", default=len(measured_passes) < 4)
    ):
        prompts.prompt_text("Line up 5 m before the marker, on dry ground. Press Enter, then drive:", "--pass")
        with session.open_valve_session(config, is_driving=True) as valves:
            prompts.print_message("Armed.")
            speed_mps, margin_m, is_late = valves.wait_for_spray(PASS_TIMEOUT_S)
        if is_late:
            prompts.print_message(
                "That was too fast for the camera's distance ahead, so the spray was late. Drive slower."
            )
            continue
        prompts.print_message(
            f"Sprayed at {3.6 * speed_mps:.1f} km/h. Measure from the marker's middle line; behind it is -."
        )
        if (
            start_mm := prompts.prompt_optional_number("Millimetres to the stripe's start (Enter drops the pass):")
        ) is not None:
            measured_passes.append(
                TimingPass(
                    speed_mps, start_mm / 1000, prompts.prompt_number("Millimetres to its end:") / 1000, margin_m
                )
            )
    return calibrate_timing(config, camera_index, measured_passes, marker_m, selected_nozzles, for_all=for_all)


def run_speed_step(
    config: Config, source_index: int, measured_m: float | None = None, reported_m: float | None = None
) -> CalibrationResult:
    speed_config = get_speed_config(config, source_index)
    if measured_m is not None:
        check_run_length(measured_m)
    if reported_m is not None:
        if measured_m is None or not 0 < reported_m < 10 * measured_m:
            raise SprayerError(f"--shown-m requires --measured-m and must be 0 to 10 times it, got {reported_m:g}")
        return calibrate_scale_from_distances(config, source_index, measured_m, reported_m)
    vision_sources = [] if isinstance(speed_config, VisionConfig) else [VisionConfig(source="vision")]
    if not vision_sources and measured_m is None:
        raise SprayerError('"vision" has no lag against the camera; give --measured-m to set its scale')
    # As the first source, the camera is neither scaled by the uncalibrated one nor checked against it.
    run_config = session.build_water_test_config(config).model_copy(update={"speed": [*vision_sources, speed_config]})
    collector, start_s = SpeedSampleCollector(), -float("inf")
    if getattr(speed_config, "path", None):  # a recorded source, replayed with a video
        with ExitStack() as stack:
            VideoReplay(run_config, *open_recorded_sources(run_config, stack)).run([collector])
    else:
        session.require_daemon_stopped(config, "the speed source and the camera", "or give --measured-m with --shown-m")
        run_config = run_config.model_copy(update={"valves": run_config.valves or [VirtualConfig()]})
        with session.run_embedded_daemon(run_config, arm=False, observers=[collector]):
            prompts.prompt_text(
                f"Stand {'on the first mark' if measured_m else 'still'}, then press Enter:", "--shown-m"
            )
            start_s = time.monotonic() - 1
            prompts.print_message("Drive off. Speed up and slow down briskly, three times or more.")
            prompts.prompt_text(
                f"Stop{' on the second mark' if measured_m else ''}, wait two seconds, then press Enter:"
            )
    return calibrate_speed_from_run(
        config,
        source_index,
        collector.get_trace(len(vision_sources), start_s),
        collector.get_trace(0) if vision_sources else None,
        measured_m,
    )


def run_flow_step(
    config: Config,
    pulsed_nozzles: Sequence[int],
    duration_s: float,
    volumes_ml: Sequence[float] = (),
    *,
    water_confirmed: bool,
    for_all: bool = False,
) -> CalibrationResult:
    if volumes_ml:
        return calibrate_flow(config, pulsed_nozzles, volumes_ml, duration_s, for_all=for_all)
    _confirm_clean_water(water_confirmed)
    prompts.print_message(f"Stand still, with the pump at working pressure. Each nozzle runs for {duration_s:g} s.")
    measured_ml: dict[int, float] = {}
    metered_l = 0.0
    with session.open_valve_session(config, is_driving=False) as valves:
        for nozzle in pulsed_nozzles:
            question = f"Hold an empty jug under nozzle {nozzle + 1}. Press Enter, or type s to skip it:"
            while nozzle not in measured_ml and not prompts.prompt_text(question, "--ml"):
                start_l = valves.read_metered_l()
                if valves.hold_open(nozzle, duration_s):
                    metered_l += valves.read_metered_l() - start_l
                    measured_ml[nozzle] = prompts.prompt_number("Millilitres in the jug:", "--ml")
                else:
                    prompts.print_message("The computer stalled and the valve closed briefly; repeat this nozzle.")
    if not measured_ml:
        raise SprayerError("no nozzle was tested")
    result = calibrate_flow(config, list(measured_ml), list(measured_ml.values()), duration_s, for_all=for_all)
    return add_sensor_calibration(config, result, sum(measured_ml.values()) / 1000, metered_l, valves.pressures_bar)


def get_middle_nozzle(config: Config) -> int:
    """Return the index of the nozzle that `--all` measures."""
    return len(config.nozzles.right_m) // 2


def _confirm_clean_water(confirmed: bool) -> None:
    question = "This opens valves while you stand close. Do the tank and the lines hold clean water only?"
    if not (confirmed or prompts.prompt_confirmation(question, default=False, alternative_option="--water")):
        raise SprayerError("no valve was opened. Rinse the tank and the lines, and fill with water first")
