"""`sprayerd detect`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.cli.options import MmPerPx, ModelName, load_detector_backend

app = typer.Typer()


@app.command("detect", rich_help_panel="Models")
def detect_in_images(
    model: ModelName,
    input_paths: Annotated[
        list[Path], typer.Argument(metavar="photos", help="Images, directories of them, or videos.")
    ],
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("detections"),
    mm_per_px: MmPerPx = None,
    frames: Annotated[int, typer.Option(min=1, help="How many frames of each video, evenly spaced.")] = 20,
) -> None:
    """Draw a model's predictions on images or videos, and print a line of JSON for each."""
    from sprayerd.evaluation.drawing import draw_predictions

    detector, m_per_px = load_detector_backend(model), mm_per_px and mm_per_px / 1000
    for prediction in draw_predictions(detector, input_paths, out, m_per_px, frames):
        typer.echo(json.dumps(prediction))
