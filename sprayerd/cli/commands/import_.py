"""`sprayerd import`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from sprayerd.cli.options import ProtectClasses, SprayClasses

app = typer.Typer()


@app.command("import", rich_help_panel="Models")
def import_model(
    file: Annotated[
        Path,
        typer.Argument(help="An ONNX file of YOLO, RT-DETR or semantic segmentation.", exists=True, dir_okay=False),
    ],
    out: Annotated[Path, typer.Option(help="The model to write.")],
    spray: SprayClasses = None,
    protect: ProtectClasses = None,
    classes: Annotated[str, typer.Option(help="The classes in order, with commas, if the file has no names.")] = "",
    threshold: Annotated[
        float | None,
        typer.Option(min=0.001, max=0.999, help="The minimum confidence. Default: 0.25, or 0.5 for segmentation."),
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=32, max=4096, help="The input's longer side, for a file that takes any.")
    ] = None,
    mm_per_px: Annotated[
        float | None,
        typer.Option(min=0.01, max=100, help="Segmentation: the training images' scale."),
    ] = None,
    normalization: Annotated[
        Literal["imagenet", "unit", "signed", "none"] | None,
        typer.Option(help="Segmentation: how its training scaled the pixels."),
    ] = None,
    is_bgr: Annotated[bool, typer.Option("--bgr", help="Segmentation: it takes blue first, not red.")] = False,
    credit: Annotated[str, typer.Option(help="The training data's source and licence, stored in the model.")] = "",
) -> None:
    """Make a model from a detection or segmentation network that you already have."""
    from sprayerd.training.importers.dispatch import import_network
    from sprayerd.training.importers.segmentation import InputOptions
    from sprayerd.training.settings import TrainingSettings

    settings = TrainingSettings(
        file,
        out,
        m_per_px=mm_per_px and mm_per_px / 1000,
        spray=tuple(spray or ()),
        protect=tuple(protect or ()),
        attribution=credit,
    )
    class_names = [name.strip() for name in classes.split(",") if name.strip()]
    info = import_network(settings, class_names, threshold, InputOptions(normalization, is_bgr, size))
    typer.echo(json.dumps({"model": str(out), "classes": info.classes, "input_size": info.input_size}))
