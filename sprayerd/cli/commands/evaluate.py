"""`sprayerd evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sprayerd.cli.options import MmPerPx, ModelName, ProtectClasses, SprayClasses, load_detector_backend

if TYPE_CHECKING:
    from sprayerd.evaluation.report import EvaluationReport
    from sprayerd.simulation.rig_trial import RigTrial

app = typer.Typer()


@app.command("evaluate", rich_help_panel="Models")
def evaluate_model(
    model: ModelName,
    data: Annotated[Path, typer.Argument(help="Labelled images that the model was not trained on.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    error_sheet_path: Annotated[
        Path | None, typer.Option("--mistakes", help="Write an image of the worst mispredictions here.")
    ] = None,
    mm_per_px: MmPerPx = None,
    spray: SprayClasses = None,
    protect: ProtectClasses = None,
    rig_path: Annotated[
        Path | None,
        typer.Option(
            "--rig", metavar="CONFIG", help="Also simulate this sprayer over the images, and score its spray."
        ),
    ] = None,
    camera_number: Annotated[int, typer.Option("--camera", help="With --rig: the camera to simulate.")] = 1,
    speed_kmh: Annotated[float, typer.Option("--kmh", min=1, max=60, help="With --rig: the speed.")] = 8,
) -> None:
    """Score a model on labelled images: its method's metrics and a confusion matrix.

    --spray and --protect give roles to labelled classes that the model does not have.
    """
    from sprayerd.datasets.reader import read_split
    from sprayerd.evaluation import drawing, scoring

    trial = rig_path and open_rig_trial(rig_path, model, camera_number, speed_kmh)
    m_per_px = mm_per_px and mm_per_px / 1000
    detector, split = load_detector_backend(model), read_split(data)
    for note in split.notes:
        typer.echo(note, err=True)
    report = scoring.evaluate_detector(detector, split.images, m_per_px, spray or (), protect or ())
    if trial:
        report.metrics["rig"] = trial.score_images(split.images, report.roles, m_per_px)
    if as_json:
        names, rows = report.build_confusion_matrix()
        typer.echo(json.dumps({**report.metrics, "confusion": {"classes": names, "rows": rows}}))
    else:
        print_tables(report)
    if error_sheet_path:
        drawing.save_image(drawing.draw_error_sheet(report.mispredictions), error_sheet_path)


def open_rig_trial(rig_path: Path, model: str, camera_number: int, speed_kmh: float) -> RigTrial:
    """`model` replaces the rig's detector."""
    from sprayerd.api.configuration import load_config
    from sprayerd.config.detector import DetectorConfig
    from sprayerd.simulation.rig_trial import RigTrial

    config, directory, detector = load_config(rig_path), Path(), DetectorConfig(model=model)
    if model.lower().endswith(".toml"):
        model_config = load_config(Path(model))
        directory, detector = model_config.directory, model_config.detector
    # Only the detector's paths are still relative to the file.
    update = {"detector": detector, "path": directory / rig_path.name}
    return RigTrial(config.model_copy(update=update), camera_number, speed_kmh)


def print_tables(report: EvaluationReport) -> None:
    from rich.console import Console
    from rich.table import Table

    def print_table(headings: list[str], rows: list[list[object]]) -> None:
        table = Table(*headings, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(str, row))
        # Wide, so that no count is truncated; markup is off, so that class names are printed literally.
        Console(markup=False, emoji=False, highlight=False, width=10_000).print(table, "")

    print_table(
        ["metric", "value"], [[key, value] for key, value in report.metrics.items() if not isinstance(value, dict)]
    )
    if rig_metrics := report.metrics.get("rig"):
        print_table(["simulated rig", "value"], [list(item) for item in rig_metrics.items()])
    if classes := report.metrics.get("classes"):
        print_table(
            ["class", *next(iter(classes.values()))], [[name, *metrics.values()] for name, metrics in classes.items()]
        )
    names, counts = report.build_confusion_matrix()
    print_table(
        ["label \\ prediction", *names], [[name, *row] for name, row in zip(names, counts, strict=True) if any(row)]
    )
