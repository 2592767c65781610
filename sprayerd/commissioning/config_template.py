"""The commented file that `sprayerd init` writes."""

import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from sprayerd.cameras.factory import open_camera
from sprayerd.commissioning.boom_layout import (
    DEFAULT_HFOV_DEG,
    CameraLayout,
    compute_view_width_m,
    list_positions_m,
    split_nozzles,
)
from sprayerd.config.camera import CameraConfig, infer_camera_kind
from sprayerd.config.root import VERSION
from sprayerd.config.valves import BOARD_VALVE_COUNTS
from sprayerd.errors import SprayerError

SAFE_PI_PINS = (17, 27, 22, 23, 24, 25, 16, 26, 12, 13, 19, 20, 21, 18, 9, 10, 11)
MIN_SPACING_M = 0.01
PORTRAIT_HFOV_DEG = 40.0  # the same lens, across the short side of a 16:9 image


@dataclass(frozen=True)
class MachineOptions:
    cameras: list[str]  # from the left
    layout: CameraLayout
    nozzle_count: int
    spacing_m: float
    driver: str
    valve_ports: list[str]  # one for each board, from the left
    active_low: bool
    gnss_port: str


@dataclass(frozen=True)
class JobOptions:
    growing: str
    selective: bool
    model: str
    flow_lpm: float
    target_l_ha: float
    min_l_ha: float
    max_l_ha: float
    tank_l: float


@dataclass(frozen=True, kw_only=True)
class VideoTrialOptions:
    """None is an option that was not given."""

    video: str
    model: str
    height_m: float
    hfov_deg: float
    kmh: float | None
    nozzle_count: int | None
    spacing_m: float
    growing: str | None
    selective: bool
    flow_lpm: float | None
    target_l_ha: float | None
    min_l_ha: float | None
    max_l_ha: float | None
    tank_l: float | None

    def __post_init__(self) -> None:
        if not MIN_SPACING_M <= self.spacing_m <= self.view_width_m:
            raise SprayerError(
                f"--spacing-m must be from {MIN_SPACING_M} to the width of the video's view, "
                f"{self.view_width_m:.2f} m, got {self.spacing_m:g}"
            )
        if self.target_l_ha is None and (self.min_l_ha or self.max_l_ha):
            raise SprayerError("--lowest-l-ha and --highest-l-ha need --target-l-ha")
        if self.target_l_ha is not None and not 0 < self.target_l_ha < math.inf:
            raise SprayerError(f"--target-l-ha must be a positive number, got {self.target_l_ha:g}")

    @property
    def view_width_m(self) -> float:
        return compute_view_width_m(self.height_m, self.hfov_deg)

    @property
    def visible_nozzle_count(self) -> int:
        max_count = int(self.view_width_m / self.spacing_m)
        return min(self.nozzle_count or max_count, max_count)


def _format_toml(value: str | bool) -> str:
    return tomlkit.item(value).as_string()


def _render_camera_table(source: str, right_m: float, layout: CameraLayout) -> str:
    kind = infer_camera_kind(source)
    delay_line = "delay_ms = 200  # how late its frames arrive; calibrate it\n" if kind == "rtsp" else ""
    size_line = f"size_px = {list(layout.size_px)}\n" if layout.size_px and kind in ("v4l2", "picamera2") else ""
    return f"""\
[[camera]]  # repeat this table for each camera
source = {_format_toml(source)}  # /dev/video0, picamera2, rtsp://..., a video file or a directory of images
height_m = {layout.height_m}  # lens above the ground
ahead_m = {layout.ahead_m}  # lens ahead of the nozzles
right_m = {right_m}  # lens right of the boom's centre
pitch_deg = 0.0  # 0 looks straight down, positive looks forward
rotation_deg = 0.0  # 0 has forward at the top of the image; 180 for a camera mounted upside down
hfov_deg = {layout.hfov_deg}  # horizontal field of view
{size_line}{delay_line}# longest_exposure_ms = 1.0  # 1 ms is 3 mm of blur at 10 km/h
"""


def _render_rig_tables(
    sources: list[str], layout: CameraLayout, model: str, nozzle_count: int, spacing_m: float
) -> str:
    camera_tables = "\n".join(
        _render_camera_table(source, right_m, layout) for source, right_m in zip(sources, layout.right_m, strict=True)
    )
    return f"""\
# sprayerd: measure each length on the machine, then give this file to `sprayerd check` and `sprayerd calibrate`.
# Lengths are from the centre of the nozzle line, facing forward. Paths are from this file's directory.
version = {VERSION}

{camera_tables}
[detector]
model = {_format_toml(model)}  # "plants" sprays every plant; "soy" and "turf" are shipped; or the path of your own

[spray]
sensitivity = "medium"  # 1 to 9, "low" (3), "medium" (5) or "high" (7); higher misses fewer weeds and wets more crop
min_weed_mm = 0  # smaller weeds are not sprayed
margin_along_mm = 10  # sprayed before and after each weed

[nozzles]  # a width or a lag is one number, or a list with one for each nozzle
right_m = {list_positions_m(nozzle_count, spacing_m)}  # nozzle 1 is leftmost
width_m = {spacing_m:.4g}  # the band that one nozzle wets; or give fan_deg and height_m
open_ms = 12  # from the command to flow
close_ms = 8  # from the command to no flow
flight_ms = 30  # from the nozzle to the ground
"""


def render_machine_config(machine: MachineOptions, job: JobOptions) -> str:
    return f"""\
{_render_rig_tables(machine.cameras, machine.layout, job.model, machine.nozzle_count, machine.spacing_m)}\
flow_lpm = {job.flow_lpm}  # litres a minute from one open nozzle
behind_axle_m = 0.0  # from the fixed axle back to the nozzles; it matters in turns

[job]
{_render_growing_keys(job.growing, job.selective)}
target_l_ha = {job.target_l_ha}  # on the sprayed spots
allowed_l_ha = [{job.min_l_ha}, {job.max_l_ha}]  # a nozzle too slow for the highest closes, or pulses
tank_l = {job.tank_l}

[speed]
source = "nmea"  # a GNSS receiver; a wheel encoder, ISOBUS and others are in docs/speed.md
port = {_format_toml(machine.gnss_port)}
baud = 9600

{_render_valve_tables(machine)}"""


def estimate_phone_hfov_deg(video: Path) -> float:
    camera_config = CameraConfig(source=str(video.absolute()), height_m=1, ahead_m=1, hfov_deg=DEFAULT_HFOV_DEG)
    with closing(open_camera(camera_config)) as source:
        width_px, height_px = source.size_px
    return PORTRAIT_HFOV_DEG if height_px > width_px else DEFAULT_HFOV_DEG


def render_video_config(trial: VideoTrialOptions) -> str:
    """[valves] is omitted, so that this file can never drive real valves."""
    layout = CameraLayout(height_m=trial.height_m, hfov_deg=trial.hfov_deg)
    rig_tables = _render_rig_tables([trial.video], layout, trial.model, trial.visible_nozzle_count, trial.spacing_m)
    flow_line = (
        "" if trial.flow_lpm is None else f"flow_lpm = {trial.flow_lpm}  # litres a minute from one open nozzle\n"
    )
    speed_keys = (
        'source = "vision"  # measured from the video; its scale depends on height_m and hfov_deg\n'
        if trial.kmh is None
        else f'source = "fixed"  # for trying a video only: it cannot see a stop\nkmh = {trial.kmh}\n'
    )
    return f"{rig_tables}{flow_line}{_render_trial_job_table(trial)}\n[speed]\n{speed_keys}"


def _render_trial_job_table(trial: VideoTrialOptions) -> str:
    lines = []
    if trial.growing:
        lines += ["[job]", *_render_growing_keys(trial.growing, trial.selective).splitlines()]
    if trial.target_l_ha or trial.tank_l:
        lines += ["# Enable these in the machine's [job]. At a walk, the dose limit would close the nozzles."]
    if target_l_ha := trial.target_l_ha:
        allowed_l_ha = [trial.min_l_ha or round(target_l_ha * 2 / 3), trial.max_l_ha or round(target_l_ha * 1.5)]
        lines += [f"# target_l_ha = {target_l_ha}", f"# allowed_l_ha = {allowed_l_ha}"]
    if trial.tank_l:
        lines += [f"# tank_l = {trial.tank_l}"]
    return "\n".join(["", *lines, ""]) if lines else ""


def _render_growing_keys(growing: str, selective: bool) -> str:
    return f"""\
growing = {_format_toml(growing)}  # "fallow", "crop" or "turf"
selective = {_format_toml(selective)}  # true only if the label says that the product spares what is growing"""


def _render_valve_tables(machine: MachineOptions) -> str:
    driver_line = (
        f'driver = {_format_toml(machine.driver)}  # "board", "gpiod", "rpi-gpio", "lcus", "modbus" or "virtual"\n'
    )
    ports = machine.valve_ports or [""]
    if len(ports) == 1:
        return f"[valves]\n{driver_line}{_render_valve_keys(machine, ports[0], range(1, machine.nozzle_count + 1))}"
    return "\n".join(
        f"[[valves]]\n{driver_line}nozzles = {list(nozzles)}  # in channel order\n"
        f"{_render_valve_keys(machine, port, nozzles)}"
        for port, nozzles in zip(ports, split_nozzles(machine.nozzle_count, len(ports)), strict=True)
    )


def _render_valve_keys(machine: MachineOptions, port: str, nozzles: range) -> str:
    port_line = f"port = {_format_toml(port)}  # a name under /dev/serial/by-path survives replugging\n"
    polarity_line = f"active_low = {_format_toml(machine.active_low)}  # true if a low output opens a valve\n"
    if machine.driver in ("gpiod", "rpi-gpio"):
        if machine.nozzle_count > len(SAFE_PI_PINS):
            raise SprayerError(f'GPIO pins serve up to {len(SAFE_PI_PINS)} nozzles here; choose the "board" driver')
        return (
            f"pins = {list(SAFE_PI_PINS[: machine.nozzle_count])}  # GPIO numbers, for nozzle 1 onward\n{polarity_line}"
        )
    if machine.driver == "board":
        board = "uno" if len(nozzles) <= BOARD_VALVE_COUNTS["uno"] else "mega"
        switch_line = "master_switch = false  # true once wired\n" if 1 in nozzles else ""
        return f'{port_line}board = "{board}"  # "uno", "nano" or "mega"\n{polarity_line}{switch_line}'
    return "" if machine.driver == "virtual" else port_line
