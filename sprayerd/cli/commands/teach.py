"""`sprayerd teach`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

app = typer.Typer()


@app.command("teach", rich_help_panel="Models")
def teach_species(
    model: Annotated[Path, typer.Argument(help="A hash model.", exists=True, dir_okay=False)],
    input_paths: Annotated[
        list[Path], typer.Argument(metavar="photos", help="Close-ups of one plant each, or directories of them.")
    ],
    label: Annotated[str, typer.Option(help="The species: a new one, or one that the model has.")],
    spray: Annotated[
        bool | None, typer.Option("--spray/--protect", help="Its role. Required unless the name implies it.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write here. Default: replace MODEL and keep a backup beside it.")
    ] = None,
) -> None:
    """Add a weed or a crop to a hash model from a few images, with no training."""
    from sprayerd.training import gallery_enrollment

    role: Literal["spray", "protect"] | None = None if spray is None else "spray" if spray else "protect"
    result = gallery_enrollment.enroll_species(model, label, input_paths, role, out or model)
    typer.echo(json.dumps(result))
    if result["role"] == "ignore":
        typer.echo(f"{label} is not sprayed or spared until detector.spray or detector.protect lists it.", err=True)
