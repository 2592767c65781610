"""`sprayerd split`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.errors import SprayerError

app = typer.Typer()


@app.command("split", rich_help_panel="Models")
def split_download(
    name: Annotated[str, typer.Argument(help="The data set: beans, lawn, maize-weeds or soy.")],
    download_directory: Annotated[Path, typer.Argument(metavar="download", help="Your own copy, with its labels.")],
    out: Annotated[Path, typer.Option(help="A new directory for `train` and `val`.")],
) -> None:
    """Cut a public data set into the splits on which the manual's figures were measured."""
    from sprayerd.datasets.split_lists.matching import LIST_DIRECTORY, apply_split_list, list_split_names

    if name not in list_split_names():
        raise SprayerError(f"there is no split list {name!r}; the lists are {', '.join(list_split_names())}")
    result = apply_split_list(LIST_DIRECTORY / f"{name}.csv", download_directory, out)
    typer.echo(json.dumps(result))
    if result["missing"]:
        typer.echo(f"warning: {len(result['missing'])} images are missing, so the figures will differ", err=True)
