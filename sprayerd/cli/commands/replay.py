"""`sprayerd replay`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.cli.options import AsJson, RecordPath

app = typer.Typer()


@app.command("replay", rich_help_panel="Get started")
def run_replay(
    path: Annotated[
        Path, typer.Argument(metavar="CONFIG|JOB.mcap", help="A configuration whose cameras are files, or a recording.")
    ],
    pulses: Annotated[Path | None, typer.Option(help="Write the valve commands here as CSV.")] = None,
    video_out: Annotated[Path | None, typer.Option(help="Draw what was seen and sprayed (.mp4 or .avi).")] = None,
    record: RecordPath = None,
    model: Annotated[str | None, typer.Option(help="See what this model would have done.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="TABLE.KEY=VALUE", help="See what this setting would have done."),
    ] = None,
    latency_ms: Annotated[float, typer.Option(min=0, max=10000, help="From a video's exposure to detection.")] = 30,
    as_json: AsJson = False,
) -> None:
    """Run the pipeline over a video or a recording, as fast as it can go, with no hardware."""
    import structlog

    from sprayerd.api.replay import replay_job
    from sprayerd.cli.output import print_replay_result
    from sprayerd.core.status import PlaybackStatus
    from sprayerd.pipeline.change_log import ChangeLogger
    from sprayerd.pipeline.log_writer import LogWriter
    from sprayerd.replay.config_overrides import parse_overrides

    with closing(LogWriter()):
        result = replay_job(
            path,
            overrides=parse_overrides(settings or [], model),
            latency_ms=latency_ms,
            pulses_path=pulses,
            record_path=record,
            video_path=video_out,
            keep_pulses=False,
            observers=[ChangeLogger()],
        )
        for warning in result.warnings:
            structlog.get_logger().warning(warning)
    print_replay_result(result, as_json)
    if isinstance(result.status, PlaybackStatus) and (recorded := result.status.recorded) and not as_json:
        volume_text = f", {recorded['litres']:.2f} L" if recorded["litres"] else ""
        print(f"Recorded  {recorded['pulses']:.0f} pulses{volume_text}, {recorded['sprayed_m2']:.1f} m² sprayed")
