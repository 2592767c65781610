"""`sprayerd init`."""

import math
import os
import shlex
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sprayerd.errors import SprayerError

if TYPE_CHECKING:
    from sprayerd.commissioning.config_template import MachineOptions, VideoTrialOptions

app = typer.Typer()
MACHINE_PANEL, JOB_PANEL, VIDEO_PANEL = "The machine", "The job", "Trying a video"
DRIVERS = ("board", "gpiod", "rpi-gpio", "lcus", "modbus", "virtual")
DEFAULT_TRIAL_SPACING_M = 0.05
MAX_SINGLE_CAMERA_WIDTH_M = 2.0  # a wider boom gets several cameras by default
PLACEHOLDER_PREFIX = "/dev/replace-with-"  # no such device can exist, so nothing else is opened by mistake
CAMERA_LINK_DIRECTORY, SERIAL_LINK_DIRECTORY = Path("/dev/v4l/by-path"), Path("/dev/serial/by-path")
DEFAULT_MODELS = {"fallow": "plants", "crop": "soy", "turf": "turf"}


def _create_machine_option(help_text: str) -> Any:
    return typer.Option(help=help_text, rich_help_panel=MACHINE_PANEL)


def _create_job_option(help_text: str) -> Any:
    return typer.Option(help=help_text, rich_help_panel=JOB_PANEL)


@app.command("init", rich_help_panel="Get started")
def create_config(
    path: Annotated[Path, typer.Argument(metavar="[CONFIG]", help="The file to write.")] = Path("sprayerd.toml"),
    sources: Annotated[
        list[str] | None,
        typer.Option(
            "--camera",
            help="/dev/video0, picamera2 or rtsp://... Repeat it for each camera, from the left.",
            rich_help_panel=MACHINE_PANEL,
        ),
    ] = None,
    camera_count: Annotated[
        int | None,
        typer.Option("--cameras", min=1, max=32, help="How many. Else one to 1.5 m.", rich_help_panel=MACHINE_PANEL),
    ] = None,
    width_m: Annotated[
        float | None, typer.Option(min=0.05, max=60, help="The boom's sprayed width.", rich_help_panel=MACHINE_PANEL)
    ] = None,
    height_m: Annotated[
        float | None, typer.Option(min=0.05, max=5, help="The lens above the ground. Else 1, or what the boom needs.")
    ] = None,
    hfov_deg: Annotated[
        float | None,
        typer.Option(
            min=5, max=160, help="The angle across the image. Else 65, 40 for an upright video, or what the boom needs."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="green, rows, soy, turf, or the path of your own.")] = None,
    nozzles: Annotated[
        int | None, typer.Option(min=1, max=1024, help="How many.", rich_help_panel=MACHINE_PANEL)
    ] = None,
    spacing_m: Annotated[float | None, _create_machine_option("Between nozzles.")] = None,
    driver: Annotated[str | None, _create_machine_option(", ".join(DRIVERS))] = None,
    valve_ports: Annotated[
        list[str] | None,
        typer.Option(
            "--valve-port",
            help="The valves' serial port. Repeat it for each board, from the left.",
            rich_help_panel=MACHINE_PANEL,
        ),
    ] = None,
    active_low: Annotated[
        bool | None,
        typer.Option("--active-low/--active-high", help="Which output opens a valve.", rich_help_panel=MACHINE_PANEL),
    ] = None,
    gnss_port: Annotated[str | None, _create_machine_option("The GNSS receiver's serial port.")] = None,
    growing: Annotated[str | None, _create_job_option(", ".join(DEFAULT_MODELS))] = None,
    selective: Annotated[
        bool | None,
        typer.Option(
            "--selective/--not-selective", help="Whether the product spares the crop.", rich_help_panel=JOB_PANEL
        ),
    ] = None,
    flow_lpm: Annotated[float | None, _create_job_option("Litres a minute from one nozzle.")] = None,
    target_l_ha: Annotated[float | None, _create_job_option("The dose to aim for.")] = None,
    lowest_l_ha: Annotated[float | None, _create_job_option("The minimum dose.")] = None,
    highest_l_ha: Annotated[float | None, _create_job_option("The maximum dose.")] = None,
    tank_l: Annotated[float | None, _create_job_option("Litres in a full tank.")] = None,
    video: Annotated[
        Path | None,
        typer.Option(
            exists=True, help="Try this video: print a verdict, and draw the spray on it.", rich_help_panel=VIDEO_PANEL
        ),
    ] = None,
    kmh: Annotated[
        float | None,
        typer.Option(min=0.1, help="A fixed speed. Default: measured from the video.", rich_help_panel=VIDEO_PANEL),
    ] = None,
    video_out: Annotated[
        Path | None, typer.Option(help="Default: seen.mp4, beside CONFIG.", rich_help_panel=VIDEO_PANEL)
    ] = None,
) -> None:
    """Write a commented configuration, or try a phone video. At a terminal it prompts for missing options."""
    from sprayerd.commissioning import boom_layout
    from sprayerd.commissioning.config_template import (
        JobOptions,
        MachineOptions,
        VideoTrialOptions,
        estimate_phone_hfov_deg,
        render_machine_config,
    )

    if path.exists():
        raise SprayerError(f"{path} already exists; move it away, or give another name")
    if video:
        if any(
            value is not None for value in (sources, camera_count, width_m, driver, valve_ports, active_low, gnss_port)
        ):
            raise SprayerError(
                "--video uses no device: leave out the cameras, --width-m, --driver, the ports and the polarity"
            )
        if growing is not None or selective is not None or (model is None and sys.stdin.isatty()):
            growing = _prompt_choice(
                growing, "What is growing", tuple(DEFAULT_MODELS), "crop" if selective is not None else "fallow"
            )
        trial = VideoTrialOptions(
            video=os.path.relpath(video, path.parent),
            model=_rebase_model_path(model or DEFAULT_MODELS[growing or "fallow"], path),
            height_m=height_m or boom_layout.DEFAULT_HEIGHT_M,
            hfov_deg=hfov_deg or estimate_phone_hfov_deg(video),
            kmh=kmh,
            nozzle_count=nozzles,
            spacing_m=DEFAULT_TRIAL_SPACING_M if spacing_m is None else spacing_m,
            growing=growing,
            selective=bool(selective),
            flow_lpm=flow_lpm,
            target_l_ha=target_l_ha,
            min_l_ha=lowest_l_ha,
            max_l_ha=highest_l_ha,
            tank_l=tank_l,
        )
        _run_video_trial(path, trial, video_out or path.with_name("seen.mp4"))
        return
    if kmh is not None or video_out:
        raise SprayerError(f"{'--video-out' if kmh is None else '--kmh'} goes with --video, not with a machine")
    first_source = _prompt_if_unset(
        sources[0] if sources else None, "Camera (/dev/video0, picamera2 or rtsp://...)", "/dev/video0"
    )
    if spacing_m is not None and not 0 < spacing_m < math.inf:
        raise SprayerError(f"--spacing-m must be a positive number, got {spacing_m:g}")
    if width_m:
        nozzles, spacing_m = boom_layout.divide_boom(width_m, nozzles, spacing_m)
    nozzles = _prompt_if_unset(nozzles, "How many nozzles", boom_layout.DEFAULT_NOZZLE_COUNT)
    spacing_m = _prompt_if_unset(spacing_m, "Metres between nozzles", boom_layout.DEFAULT_SPACING_M)
    boom_width_m = nozzles * spacing_m
    if sources and len(sources) > (camera_count or len(sources)):
        raise SprayerError(f"got {len(sources)} --camera for --cameras {camera_count}; leave out --cameras")
    if not (camera_count or sources) and boom_width_m > MAX_SINGLE_CAMERA_WIDTH_M:
        camera_count = _prompt_if_unset(None, "How many cameras", boom_layout.propose_camera_count(boom_width_m))
    # Each USB camera has two device nodes.
    default_sources = [f"/dev/video{2 * index}" for index in range(camera_count or 0)]
    sources = _complete_devices(sources or [first_source], default_sources, "camera", CAMERA_LINK_DIRECTORY)
    layout = (
        boom_layout.propose_camera_layout(boom_width_m, len(sources), height_m, hfov_deg)
        if width_m or len(sources) > 1
        else boom_layout.CameraLayout(
            height_m=height_m or boom_layout.DEFAULT_HEIGHT_M, hfov_deg=hfov_deg or boom_layout.DEFAULT_HFOV_DEG
        )
    )
    driver = _prompt_choice(driver, "Valve driver", DRIVERS, "virtual")
    default_ports = _list_default_valve_ports(driver, nozzles, len(valve_ports or ()))
    valve_ports = (
        _complete_devices(valve_ports or [], default_ports, "valve port", SERIAL_LINK_DIRECTORY)
        if default_ports
        else []
    )
    if driver in ("board", "gpiod", "rpi-gpio") and active_low is None:
        if not sys.stdin.isatty():
            raise SprayerError("give --active-low or --active-high: the wrong one holds every valve open")
        active_low = typer.confirm("Does a LOW output open a valve (most relay boards)", default=None, err=True)
    gnss_port = _prompt_if_unset(gnss_port, "The GNSS receiver's serial port", "/dev/ttyACM0")
    growing = _prompt_choice(growing, "What is growing", tuple(DEFAULT_MODELS), "fallow")
    selective = growing != "fallow" and _prompt_if_unset(
        selective, f"Does the product spare the {growing} (selective)", False
    )
    model = _prompt_if_unset(
        model, "Model (plants, green, rows, soy, turf, or the path of your own)", DEFAULT_MODELS[growing]
    )
    flow_lpm = _prompt_if_unset(flow_lpm, "Litres a minute from one nozzle", 0.4)
    target_l_ha = _prompt_if_unset(target_l_ha, "Target dose, L/ha", 120.0)
    lowest_l_ha = _prompt_if_unset(lowest_l_ha, "Lowest allowed dose, L/ha", round(target_l_ha * 2 / 3, 0))
    highest_l_ha = _prompt_if_unset(highest_l_ha, "Highest allowed dose, L/ha", round(target_l_ha * 1.5, 0))
    tank_l = _prompt_if_unset(tank_l, "Litres in a full tank", 100.0)
    machine = MachineOptions(sources, layout, nozzles, spacing_m, driver, valve_ports, bool(active_low), gnss_port)
    job = JobOptions(growing, selective, model, flow_lpm, target_l_ha, lowest_l_ha, highest_l_ha, tank_l)
    _write_config(path, render_machine_config(machine, job))
    _print_layout(machine)
    print(f"Wrote {path}. Put your own measurements in it, then run: sprayerd check {path}")


def _complete_devices(given: list[str], defaults: list[str], name: str, link_directory: Path) -> list[str]:
    """Prompt for each device after `given`. A default device is used only if none was named: it may be another's.

    Several devices get their names in `link_directory`, as the kernel may swap their numbers at each boot.
    """
    from sprayerd.commissioning.doctor.devices import find_persistent_path, is_numbered_device
    from sprayerd.config.camera import infer_camera_kind

    devices = list(given)
    for number, default in enumerate(defaults[len(given) :], len(given) + 1):
        is_default_safe = devices == defaults[: len(devices)]
        placeholder = f"{PLACEHOLDER_PREFIX}{name.replace(' ', '-')}-{number}"
        prompt = (
            f"{name.capitalize()} {number} of {len(defaults)}, from the left" if len(defaults) > 1 else f"The {name}"
        )
        devices.append(_prompt_if_unset(None, prompt, default if is_default_safe else placeholder))
    if len(devices) > 1:
        devices = [
            str(find_persistent_path(Path(device), link_directory)) if is_numbered_device(device) else device
            for device in devices
        ]
    duplicates = (device for device in devices if devices.count(device) > 1 and infer_camera_kind(device) != "files")
    if duplicate := next(duplicates, None):
        raise SprayerError(f"{name} {duplicate} is given twice; give each its own")
    return devices


def _list_default_valve_ports(driver: str, nozzle_count: int, given_count: int) -> list[str]:
    from sprayerd.config.valves import BOARD_VALVE_COUNTS, MAX_RELAYS

    if driver not in ("board", "lcus", "modbus"):
        return []
    if given_count > nozzle_count:
        raise SprayerError(f"got {given_count} --valve-port for {nozzle_count} nozzles; give one for each board")
    board_count = math.ceil(nozzle_count / (BOARD_VALVE_COUNTS["mega"] if driver == "board" else MAX_RELAYS))
    return [f"/dev/ttyUSB{index}" for index in range(max(board_count, given_count))]


def _print_layout(machine: MachineOptions) -> None:
    layout, camera_count, width_m = machine.layout, len(machine.cameras), machine.nozzle_count * machine.spacing_m
    board_text = f", on {len(machine.valve_ports)} boards" if len(machine.valve_ports) > 1 else ""
    print(
        f"Boom      {width_m:g} m: {machine.nozzle_count} nozzles, {100 * machine.spacing_m:.3g} cm apart{board_text}"
    )
    print(
        f"Cameras   {camera_count}, with a {layout.hfov_deg:g}° lens {layout.height_m:g} m up and {layout.ahead_m:g} m "
        f"ahead: each sees {layout.view_width_m:.2f} m, and serves {width_m / camera_count:.2f} m"
    )
    if layout.view_width_m < width_m / camera_count:
        print("Warning   That leaves ground unseen. Raise the cameras, fit wider lenses, or add cameras.")
    if placeholders := [name for name in machine.cameras + machine.valve_ports if name.startswith(PLACEHOLDER_PREFIX)]:
        print(f"To do     Name the real devices, which `sprayerd doctor` lists, in place of {', '.join(placeholders)}")


def _write_config(path: Path, text: str) -> None:
    import tomlkit

    from sprayerd.config.file import validate_config

    validate_config(tomlkit.parse(text).unwrap(), path)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)


def _rebase_model_path(model: str, config_path: Path) -> str:
    """A path in the file is relative to the file's directory."""
    return os.path.relpath(model, config_path.parent) if Path(model).is_file() else model


def _run_video_trial(path: Path, trial: VideoTrialOptions, video_out: Path) -> None:
    from sprayerd.api.replay import replay_job
    from sprayerd.cli.output import print_replay_result
    from sprayerd.commissioning.config_template import render_video_config
    from sprayerd.pipeline.change_log import ChangeLogger
    from sprayerd.pipeline.log_writer import LogWriter

    _write_config(path, render_video_config(trial))
    try:
        with closing(LogWriter()):
            result = replay_job(path, video_path=video_out, keep_pulses=False, observers=[ChangeLogger()])
    except BaseException:
        path.unlink()  # so that the corrected command can be run
        raise
    command = shlex.join(["sprayerd", "replay", str(path), "--video-out", str(video_out)])
    print(f"Wrote {path} and {video_out}. For another model, add --model NAME to: {command}")
    print(f"Boom      {trial.visible_nozzle_count} nozzles in view, {100 * trial.spacing_m:g} cm apart")
    totals = result.status.totals
    if trial.target_l_ha and result.verdict and result.verdict.result == "passed":
        applied_l_ha = (
            trial.target_l_ha * totals.sprayed_m2 / (totals.sprayed_m2 + totals.clean_m2 + totals.withheld_m2)
        )
        print(f"Product   {applied_l_ha:.1f} L/ha over the field, against {trial.target_l_ha:g} L/ha broadcast")
    print_replay_result(result)


def _prompt_if_unset[Value: (str, int, float, bool)](value: Value | None, prompt: str, default: Value) -> Value:
    if value is not None:
        return value
    if not sys.stdin.isatty():
        return default
    if isinstance(default, bool):
        return typer.confirm(prompt, default, err=True)
    response: Value = typer.prompt(prompt, default, err=True)
    return response


def _prompt_choice(value: str | None, prompt: str, choices: tuple[str, ...], default: str) -> str:
    while (
        choice := _prompt_if_unset(value, f"{prompt} ({', '.join(choices)})", default).strip().lower()
    ) not in choices:
        if value is not None:
            raise SprayerError(f"{value!r} is not one of {', '.join(choices)}")
    return choice
