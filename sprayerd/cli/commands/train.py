"""`sprayerd train`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.cli.options import ProtectClasses, SprayClasses

app = typer.Typer()


@app.command("train", rich_help_panel="Models")
def run_training(
    method: Annotated[str, typer.Argument(help="dense (the usual choice), tiles, boxes, hash or stems.")],
    data: Annotated[Path, typer.Argument(help="A directory of labelled images.", exists=True, file_okay=False)],
    out: Annotated[Path, typer.Option(help="The ONNX file to write.")],
    steps: Annotated[int | None, typer.Option(min=1, help="Batches to train on. Each method has a default.")] = None,
    mm_per_px: Annotated[
        float | None, typer.Option(min=0.01, max=100, help="The ground that one pixel of the images covers.")
    ] = None,
    spray: SprayClasses = None,
    protect: ProtectClasses = None,
    credit: Annotated[str, typer.Option(help="The data's source and licence, stored in the model.")] = "",
    pretrained: Annotated[bool, typer.Option(help="Start from weights downloaded from huggingface.co.")] = True,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="Another seed trains another model.")] = 0,
    fallow: Annotated[bool, typer.Option("--fallow", help="dense: find every plant, of any class or colour.")] = False,
    unlabelled: Annotated[
        Path | None, typer.Option(help="dense: more images, for the teachers to label.", exists=True, file_okay=False)
    ] = None,
    paper: Annotated[bool, typer.Option("--paper", help="Use the paper's own network and settings.")] = False,
    backbone: Annotated[
        str | None, typer.Option(help="A timm model's name, or alexnet, googlenet or shufflenet.")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=2, max=1024, help="Images per step.")] = None,
    bits: Annotated[int | None, typer.Option(min=0, max=1024, help="hash: the code's length. Default: 128.")] = None,
    grid: Annotated[str | None, typer.Option(metavar="ROWSxCOLUMNS", help="tiles: the grid. Default: 5x8.")] = None,
    cell_by_cell: Annotated[bool, typer.Option("--cell-by-cell", help="tiles: classify each cell separately.")] = False,
    fit_anchors: Annotated[bool, typer.Option(help="boxes: fit the anchors to the data.")] = True,
    dual_nms: Annotated[bool, typer.Option(help="boxes: suppress proposals with two thresholds.")] = True,
) -> None:
    """Train a model on your own images. After an interrupt, the same command resumes."""
    from sprayerd.training import launch
    from sprayerd.training.settings import TrainingSettings, parse_grid

    settings = TrainingSettings(
        data_path=data.resolve(),
        output_path=out.resolve(),
        step_count=steps,
        seed=seed,
        m_per_px=None if mm_per_px is None else mm_per_px / 1000,
        spray=tuple(spray or ()),
        protect=tuple(protect or ()),
        pretrained=pretrained,
        attribution=credit or data.resolve().name,
        fallow=fallow,
        unlabelled_path=unlabelled and unlabelled.resolve(),
        paper=paper,
        backbone=backbone,
        batch=batch,
        bits=bits,
        grid=parse_grid(grid) if grid else None,
        cell_by_cell=cell_by_cell,
        fit_anchors=fit_anchors,
        dual_nms=dual_nms,
    )
    typer.echo(json.dumps({"model": str(out), **launch.train_model(method, settings)}))
