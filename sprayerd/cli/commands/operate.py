"""Commands to a running daemon, and `valves off`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sprayerd.cli.options import DEFAULT_CONFIG, AsJson, ConfigPath
from sprayerd.cli.output import print_status
from sprayerd.core.scheduling.plan import Mode
from sprayerd.core.spray_settings import parse_sensitivity

if TYPE_CHECKING:
    from sprayerd.ipc.control_client import DaemonClient

PANEL = "Spraying"
app = typer.Typer()
valves_app = typer.Typer(help="Act on the valves directly.", no_args_is_help=True)
app.add_typer(valves_app, name="valves", rich_help_panel=PANEL)


def _create_client(path: Path) -> DaemonClient:
    from sprayerd.ipc.control_client import DaemonClient

    return DaemonClient(path)


@app.command("arm", rich_help_panel=PANEL)
def arm_sprayer(path: ConfigPath = DEFAULT_CONFIG) -> None:
    """Let the valves open."""
    print_status(_create_client(path).arm())


@app.command("disarm", rich_help_panel=PANEL)
def disarm_sprayer(path: ConfigPath = DEFAULT_CONFIG) -> None:
    """Close the valves and keep them closed."""
    print_status(_create_client(path).disarm())


@app.command("status", rich_help_panel=PANEL)
def show_status(path: ConfigPath = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show the daemon's state, faults and totals."""
    print_status(_create_client(path).get_status(), as_json)


@app.command("set", rich_help_panel=PANEL)
def change_settings(
    path: ConfigPath = DEFAULT_CONFIG,
    mode: Annotated[
        Mode | None,
        typer.Option(case_sensitive=False, help="Spray the weeds, or all the ground."),
    ] = None,
    sensitivity: Annotated[
        str | None,
        typer.Option(help="1 to 9, low (3), medium (5) or high (7). Higher misses fewer weeds, and wets more crop."),
    ] = None,
    min_weed_mm: Annotated[float | None, typer.Option(help="Smaller weeds are not sprayed. 0 sprays all.")] = None,
) -> None:
    """Change the mode, the sensitivity or the minimum weed size for the rest of the job."""
    level = None if sensitivity is None else parse_sensitivity(sensitivity)
    print_status(_create_client(path).change_settings(mode=mode, sensitivity=level, min_weed_mm=min_weed_mm))


@app.command("prime", rich_help_panel=PANEL)
def prime_nozzles(
    path: ConfigPath = DEFAULT_CONFIG,
    seconds: Annotated[float, typer.Option(help="At most 60.")] = 10,
    nozzle: Annotated[list[int] | None, typer.Option(help="Only this one; may be repeated.")] = None,
) -> None:
    """Hold the valves open at a standstill, to fill or flush the lines. The sprayer must be armed."""
    print_status(_create_client(path).prime_nozzles(seconds, nozzle or None))


@app.command("refill", rich_help_panel=PANEL)
def refill_tank(
    path: ConfigPath = DEFAULT_CONFIG,
    litres: Annotated[float | None, typer.Option(help="What the tank now holds, if it is not full.")] = None,
) -> None:
    """Restart the tank's countdown."""
    print_status(_create_client(path).refill_tank(litres))


@valves_app.command("off")
def close_valves(path: ConfigPath = DEFAULT_CONFIG) -> None:
    """Close every valve: by disarming the daemon, or by taking the devices over if it is hung or gone."""
    from sprayerd.daemon.valves_off import shut_off_valves

    print(shut_off_valves(path))
