"""`sprayerd calibrate` and its steps."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from sprayerd.cli.options import DEFAULT_CONFIG, AsJson, ConfigPath
from sprayerd.errors import SprayerError

if TYPE_CHECKING:
    from sprayerd.commissioning.calibration.chessboard import Chessboard
    from sprayerd.commissioning.calibration.result import CalibrationResult
    from sprayerd.config.root import Config

TAPE_PANEL = "With a tape measure instead"


class _DefaultCommandGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_config = bool(args) and args[0] not in self.commands and ("." in args[0] or Path(args[0]).is_file())
        return super().parse_args(ctx, ["guide", *args] if is_config or not args else args)


app = typer.Typer()
calibrate_app = typer.Typer(
    cls=_DefaultCommandGroup,
    help="Measure the rig with a printed sheet. `sprayerd calibrate CONFIG` walks through every step.",
)
app.add_typer(calibrate_app, name="calibrate", rich_help_panel="Calibration")

CameraNumber = Annotated[int, typer.Option("--camera", min=1, help="Which camera, counted from 1.")]
Corners = Annotated[str, typer.Option("--board", help="The board's inner corners.")]
SquareMm = Annotated[float | None, typer.Option(help="The side of one square, as printed.")]
Images = Annotated[
    list[Path] | None,
    typer.Option("--image", help="An image or a directory; may be repeated. Else the camera is used."),
]
Nozzles = Annotated[str | None, typer.Option("--nozzle", help="Only these, such as 3 or 1-4,7.")]
Seconds = Annotated[float, typer.Option(min=0.02, max=60, help="How long each valve is open.")]
WaterConfirmed = Annotated[bool, typer.Option("--water", help="Confirm that the tank and lines hold clean water only.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the result, and leave the file as it is.")]
ForAll = Annotated[bool, typer.Option("--all", help="Apply this one measurement to the whole boom.")]
AllowRepeat = Annotated[bool, typer.Option("--again", help="These are new measurements, though the same as the last.")]


def _print_report(report: dict[str, Any], as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(report))
        return
    print(f"{report['summary']}.")
    if report["error_mm"] is not None:
        print(f"Error     about {report['error_mm']:.1f} mm on the ground")
    for key, value in report["values"].items():
        print(f"{'Set' if report['backup'] else 'Would set':<9} {key} = {json.dumps(value)}")
    print(f"Picture   {report['picture']}")
    if report["backup"]:
        print(f"Backup    {report['backup']}")
    for note in report["notes"]:
        print(f"Note      {note}")


def _run_step(
    path: Path,
    name: str,
    run_step: Callable[[Config], CalibrationResult],
    dry_run: bool,
    as_json: bool,
    measurements: str = "",
    allow_repeat: bool = False,
) -> None:
    from sprayerd.commissioning.calibration.result import run_calibration_step

    _print_report(
        run_calibration_step(
            path, name, run_step, dry_run=dry_run, measurements=measurements, allow_repeat=allow_repeat
        ),
        as_json,
    )


def _parse_board(corners: str, square_mm: float | None) -> Chessboard:
    from sprayerd.commissioning.calibration.chessboard import Chessboard

    if square_mm is None:
        raise SprayerError(
            "give --square-mm, the side of one square; `sprayerd calibrate board` prints it on the sheet"
        )
    return Chessboard.parse(corners, square_mm)


def _check_pdf_suffix(path: Path) -> None:
    if path.suffix.lower() != ".pdf":
        raise SprayerError(f"the sheets are a PDF, so {path} should end in .pdf")


@calibrate_app.command("guide")
def run_guide(path: ConfigPath = DEFAULT_CONFIG) -> None:
    """Walk through every step. This is what runs when no step is named."""
    from sprayerd.commissioning.calibration.wizard import run_wizard

    run_wizard(path, _print_report)


@calibrate_app.command("board")
def write_board(
    out: Annotated[Path, typer.Option(help="The PDF to write.")] = Path("board.pdf"),
    paper: Annotated[str, typer.Option(help="a4, letter, a3, tabloid or a2.")] = "a4",
    corners: Corners = "9x6",
    square_mm: Annotated[int | None, typer.Option(min=5, help="Else the largest that fits.")] = None,
) -> None:
    """Write the chessboard and the timing marker, to print."""
    from sprayerd.commissioning import calibration_sheets

    _check_pdf_suffix(out)
    chessboard = calibration_sheets.select_board(paper.lower(), corners, square_mm)
    calibration_sheets.write_sheets(out, paper.lower(), chessboard)
    side_mm, ruler_mm = round(1000 * chessboard.square_m), calibration_sheets.RULER_MM
    print(f"Wrote {out}. Print it at 100%, and use it with: --board {chessboard} --square-mm {side_mm}")
    print(f"If its ruler is not {ruler_mm} mm long, the squares are {side_mm} × that length / {ruler_mm}.")


@calibrate_app.command("sheets")
def write_row(
    path: ConfigPath = DEFAULT_CONFIG,
    out: Annotated[Path, typer.Option(help="The PDF to write.")] = Path("row.pdf"),
    paper: Annotated[Literal["a4", "letter"], typer.Option(case_sensitive=False)] = "a4",
) -> None:
    """Write the row of sheets for `calibrate cameras`, to print."""
    from sprayerd.commissioning.calibration.sheet_row.step import write_row_sheets
    from sprayerd.config.file import load_config_file

    _check_pdf_suffix(out)
    sheet_count = write_row_sheets(load_config_file(path), out, paper)
    print(f"Wrote {sheet_count} sheets to {out}. Print them at 100%, then run: sprayerd calibrate cameras {path}")


@calibrate_app.command("lens")
def calibrate_lens(
    path: ConfigPath = DEFAULT_CONFIG,
    images: Images = None,
    corners: Corners = "9x6",
    square_mm: Annotated[float, typer.Option(help="Any size gives the same lens.")] = 25,
    camera_number: CameraNumber = 1,
    for_all: ForAll = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Focal length and distortion, from five or more views of the board."""
    from sprayerd.commissioning.calibration import steps

    chessboard = _parse_board(corners, square_mm)
    run_step = steps.run_shared_lens_step if for_all else steps.run_lens_step
    _run_step(
        path,
        f"lens{camera_number}",
        lambda config: run_step(config, camera_number - 1, chessboard, images or ()),
        dry_run,
        as_json,
    )


@calibrate_app.command("camera")
def calibrate_camera(
    path: ConfigPath = DEFAULT_CONFIG,
    images: Images = None,
    corners: Corners = "9x6",
    square_mm: SquareMm = None,
    at: Annotated[
        list[str] | None,
        typer.Option(metavar="AHEAD,RIGHT", help="Metres from the nozzle line's centre to each board's middle."),
    ] = None,
    thickness_mm: Annotated[float, typer.Option(min=0, max=500, help="From the ground to the board's face.")] = 0,
    height_m: Annotated[float | None, typer.Option(help="Lens above the ground.", rich_help_panel=TAPE_PANEL)] = None,
    ahead_m: Annotated[
        float | None, typer.Option(help="Lens ahead of the nozzles.", rich_help_panel=TAPE_PANEL)
    ] = None,
    right_m: Annotated[float | None, typer.Option(help="Lens right of the centre.", rich_help_panel=TAPE_PANEL)] = None,
    aim_m: Annotated[
        float | None,
        typer.Option(help="From below the lens forward to the cross in `calibrate view`.", rich_help_panel=TAPE_PANEL),
    ] = None,
    camera_number: CameraNumber = 1,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Height, pitch and roll, from the board on the ground. With --at, also yaw and the position on the boom."""
    from sprayerd.commissioning import prompts
    from sprayerd.commissioning.calibration import steps

    tape_options = {"height_m": height_m, "ahead_m": ahead_m, "right_m": right_m, "aim_m": aim_m}
    lengths_m = {key: length_m for key, length_m in tape_options.items() if length_m is not None}
    if lengths_m and (square_mm or at):
        raise SprayerError("give either the board or the tape's lengths; run the step twice to use both")
    positions_m = [complex(*prompts.parse_numbers(text, 2)) for text in at or ()]

    def run_step(config: Config) -> CalibrationResult:
        if lengths_m:
            return steps.run_tape_step(config, camera_number - 1, lengths_m, images or ())
        return steps.run_camera_step(
            config, camera_number - 1, _parse_board(corners, square_mm), images or (), positions_m, thickness_mm / 1000
        )

    _run_step(path, f"camera{camera_number}", run_step, dry_run, as_json)


@calibrate_app.command("cameras")
def calibrate_cameras(
    path: ConfigPath = DEFAULT_CONFIG,
    tape_ahead_m: Annotated[float | None, typer.Option(help="From the nozzle line to the sheets' near edge.")] = None,
    ruler_mm: Annotated[float | None, typer.Option(help="The printed ruler's length, if it is not 200.")] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Every camera's height, angles and position, from one short drive over a row of sheets."""
    from sprayerd.commissioning.calibration.sheet_row.step import run_row_step
    from sprayerd.commissioning.calibration_sheets import compute_print_scale

    print_scale = compute_print_scale(ruler_mm)
    _run_step(path, "cameras", lambda config: run_row_step(config, tape_ahead_m, print_scale), dry_run, as_json)


@calibrate_app.command("nozzles")
def calibrate_nozzles(
    path: ConfigPath = DEFAULT_CONFIG,
    spots_m: Annotated[
        str | None, typer.Option(help="Where each pulse landed, right of the centre, such as -0.25,0.24,0.")
    ] = None,
    order: Annotated[str | None, typer.Option(help="Which nozzle sprayed at each pulse, such as 1,3,2,8-4.")] = None,
    image: Annotated[Path | None, typer.Option(help="The spray camera's image of the wet marks.")] = None,
    use_camera: Annotated[bool, typer.Option("--photograph", help="Pulse, then read the marks by camera.")] = False,
    nozzle_ranges: Nozzles = None,
    seconds: Seconds = 0.2,
    water_confirmed: WaterConfirmed = False,
    camera_number: CameraNumber = 1,
    allow_repeat: AllowRepeat = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Pulse each valve in turn, to find crossed hoses and where each nozzle's spray lands."""
    from sprayerd.commissioning import prompts
    from sprayerd.commissioning.calibration import steps
    from sprayerd.config.file import load_config_file

    positions_m = None if spots_m is None else prompts.parse_numbers(spots_m)
    nozzle_order = None if order is None else steps.parse_nozzle_order(load_config_file(path), order)
    image_crc = zlib.crc32(image.read_bytes()) if image and image.is_file() else None

    def run_step(config: Config) -> CalibrationResult:
        return steps.run_nozzles_step(
            config,
            camera_number - 1,
            steps.parse_nozzle_ranges(config, nozzle_ranges),
            duration_s=seconds,
            positions_m=positions_m,
            order=nozzle_order,
            image_path=image,
            use_camera=use_camera,
            water_confirmed=water_confirmed,
        )

    measurements = (
        json.dumps([positions_m, nozzle_order, image_crc, nozzle_ranges])
        if positions_m or nozzle_order or image
        else ""
    )
    _run_step(path, "nozzles", run_step, dry_run, as_json, measurements, allow_repeat)


@calibrate_app.command("speed")
def calibrate_speed(
    path: ConfigPath = DEFAULT_CONFIG,
    measured_m: Annotated[float | None, typer.Option(help="The run's length by tape. Else only the lag.")] = None,
    shown_m: Annotated[float | None, typer.Option(help="What the source counted, for a run already made.")] = None,
    source: Annotated[int, typer.Option(min=1, help="Which speed source, counted from 1.")] = 1,
    allow_repeat: AllowRepeat = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """A speed source's scale from a measured run, and its lag against the camera."""
    from sprayerd.commissioning.calibration import steps

    def run_step(config: Config) -> CalibrationResult:
        return steps.run_speed_step(config, source - 1, measured_m, shown_m)

    measurements = json.dumps([measured_m, shown_m]) if shown_m else ""
    _run_step(path, f"speed{source}", run_step, dry_run, as_json, measurements, allow_repeat)


@calibrate_app.command("timing")
def calibrate_timing(
    path: ConfigPath = DEFAULT_CONFIG,
    passes: Annotated[
        list[str] | None,
        typer.Option(
            "--pass", metavar="KMH,START,END", help="A pass already made, in mm from the marker's middle; repeat it."
        ),
    ] = None,
    marker_mm: Annotated[float, typer.Option(min=20, max=2000, help="The marker's length along the track.")] = 200,
    nozzle_ranges: Nozzles = None,
    for_all: ForAll = False,
    water_confirmed: WaterConfirmed = False,
    camera_number: CameraNumber = 1,
    allow_repeat: AllowRepeat = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """The distance to the nozzles and the valves' lags, from water passes over the marker at two speeds."""
    from sprayerd.commissioning import prompts
    from sprayerd.commissioning.calibration import steps
    from sprayerd.commissioning.calibration.timing import TimingPass

    parsed_passes = (prompts.parse_numbers(text, 3) for text in passes or ())
    timing_passes = [TimingPass(kmh / 3.6, start_mm / 1000, end_mm / 1000) for kmh, start_mm, end_mm in parsed_passes]

    def run_step(config: Config) -> CalibrationResult:
        selected_nozzles = steps.parse_nozzle_ranges(config, nozzle_ranges) if nozzle_ranges else []
        return steps.run_timing_step(
            config,
            camera_number - 1,
            marker_mm / 1000,
            timing_passes,
            selected_nozzles,
            water_confirmed=water_confirmed,
            for_all=for_all,
        )

    measurements = json.dumps([sorted(timing_passes), nozzle_ranges]) if timing_passes else ""
    _run_step(path, f"timing{camera_number}", run_step, dry_run, as_json, measurements, allow_repeat)


@calibrate_app.command("flow")
def calibrate_flow(
    path: ConfigPath = DEFAULT_CONFIG,
    ml: Annotated[str | None, typer.Option(help="What each jug caught, such as 205,198,201.")] = None,
    seconds: Annotated[float, typer.Option(min=1, max=60, help="How long each valve is open.")] = 30,
    nozzle_ranges: Nozzles = None,
    for_all: ForAll = False,
    water_confirmed: WaterConfirmed = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Each nozzle's litres a minute, from a jug test."""
    from sprayerd.commissioning import prompts
    from sprayerd.commissioning.calibration import steps

    def run_step(config: Config) -> CalibrationResult:
        volumes_ml = [] if ml is None else prompts.parse_numbers(ml)
        nozzles = steps.parse_nozzle_ranges(config, nozzle_ranges)
        if for_all and not nozzle_ranges:
            nozzles = [steps.get_middle_nozzle(config)]
        return steps.run_flow_step(
            config, nozzles, seconds, volumes_ml, water_confirmed=water_confirmed, for_all=for_all
        )

    _run_step(path, "flow", run_step, dry_run, as_json)


@calibrate_app.command("view", rich_help_panel="Aids")
def save_camera_view(
    path: ConfigPath = DEFAULT_CONFIG,
    image: Annotated[Path | None, typer.Option(help="Else the camera is used.")] = None,
    camera_number: CameraNumber = 1,
) -> None:
    """Save the camera's image, with a 10 cm grid where the file says the ground is."""
    from sprayerd.commissioning.calibration import steps

    _run_step(
        path, f"view{camera_number}", lambda config: steps.run_view_step(config, camera_number - 1, image), True, False
    )


@calibrate_app.command("pulse", rich_help_panel="Aids")
def pulse_valves(
    path: ConfigPath = DEFAULT_CONFIG,
    nozzle_ranges: Nozzles = None,
    seconds: Seconds = 0.2,
    water_confirmed: WaterConfirmed = False,
) -> None:
    """Open each valve in turn, and ask nothing. Give what you saw to `nozzles` or `flow`."""
    from sprayerd.commissioning.calibration import steps
    from sprayerd.config.file import load_config_file

    config = load_config_file(path)
    steps.pulse_nozzles(
        config, steps.parse_nozzle_ranges(config, nozzle_ranges), seconds, water_confirmed=water_confirmed
    )
