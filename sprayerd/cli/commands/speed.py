"""`sprayerd speed`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command("speed", rich_help_panel="Calibration")
def print_speed_log(
    path: Annotated[Path, typer.Argument(metavar="CONFIG", help="The configuration file.")],
    source: Annotated[int, typer.Option(min=1, help="Which speed table, from 1.")] = 1,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long.")] = None,
) -> None:
    """Print what a speed source reads, as a speed log. Opens no valve device."""
    from sprayerd.commissioning.speed_trace import generate_log_lines
    from sprayerd.config.file import load_config_file

    for line in generate_log_lines(load_config_file(path), source - 1, seconds):
        print(line, flush=True)
