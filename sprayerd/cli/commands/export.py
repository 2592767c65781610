"""`sprayerd export` and `sprayerd report`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.errors import SprayerError
from sprayerd.files import write_atomically

app = typer.Typer()
Recordings = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[JOB.mcap]...", help="One recording, or several to merge. Default: the newest job."),
]


class MapChoice(StrEnum):
    APPLIED = "applied"
    DENSITY = "density"
    DOSE = "dose"
    MISSED = "missed"


FEATURE_LABELS = {
    MapChoice.APPLIED: "sprayed spots",
    MapChoice.DENSITY: "squares",
    MapChoice.DOSE: "spots outside the allowed dose",
    MapChoice.MISSED: "strips",
}


@app.command("export", rich_help_panel="Records")
def export_job(
    paths: Recordings = None,
    out: Annotated[
        Path | None, typer.Option(help="The map: .geojson, .csv, .zip for a shapefile, or .isoxml.zip.")
    ] = None,
    kind: Annotated[
        MapChoice,
        typer.Option("--map", help="Sprayed spots, weed density, spots outside the allowed dose, or missed ground."),
    ] = MapChoice.APPLIED,
    cell_m: Annotated[float, typer.Option(min=0.5, max=1000, help="The side of the density map's squares.")] = 2.0,
    coco: Annotated[Path | None, typer.Option(metavar="DIR", help="Write frames and the model's labels here.")] = None,
    max_frames: Annotated[
        int, typer.Option("--most-frames", min=1, help="For --coco: spread evenly over the job.")
    ] = 500,
) -> None:
    """Write a job's maps in WGS84, or its frames as a COCO set."""
    from sprayerd.api.recording import export_map, open_recording
    from sprayerd.export.maps import ISOXML_SUFFIX

    if not (out or coco):
        raise SprayerError("specify an output: --out MAP.geojson (or .csv, or .zip), or --coco DIR")
    job = open_recording(*paths or [])
    if out:
        exported = export_map(job, out, kind=kind.value, cell_m=cell_m)
        _print_warnings(*exported.warnings)
        label = "logged positions" if out.name.lower().endswith(ISOXML_SUFFIX) else FEATURE_LABELS[kind]
        print(f"{out}: {exported.feature_count} {label}")
    else:
        _print_warnings(*job.notes)
    if coco:
        from sprayerd.export.coco import write_coco

        frame_count, label_count, notes = write_coco(job.readers, coco, max_frames)
        _print_warnings(*notes)
        print(f"{coco}: {frame_count} frames with {label_count} model-made labels")


@app.command("report", rich_help_panel="Records")
def report_job(
    paths: Recordings = None,
    out: Annotated[
        Path | None, typer.Option(help="Default: the recording's name with .html, in this directory.")
    ] = None,
) -> None:
    """Write one HTML page for a job: its map, totals, and the ground that was missed and why."""
    from sprayerd.api.recording import open_recording
    from sprayerd.export.output_files import check_output, is_report
    from sprayerd.export.report import write_report

    job = open_recording(*paths or [])
    _print_warnings(*job.notes)
    out = out or Path(job.runs[0].path.with_suffix(".html").name)
    if out.suffix.lower() not in (".html", ".htm"):
        raise SprayerError(f"--out must end in .html, got {out}")
    check_output("--out", out, is_report)
    with write_atomically(out) as temporary_path:
        _print_warnings(*write_report(job.readers, temporary_path))
    print(out)


def _print_warnings(*warnings: str) -> None:
    for warning in warnings:
        print(f"note: {warning}", file=sys.stderr)
