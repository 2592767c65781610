"""`sprayerd doctor`."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.cli.options import DEFAULT_CONFIG, AsJson

app = typer.Typer()


@app.command("doctor", rich_help_panel="Calibration")
def diagnose_system(
    path: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="Else the service's, if there is one.")
    ] = None,
    kmh: Annotated[float | None, typer.Option(min=0.1, max=70, help="The working speed; 10 if not given.")] = None,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Also write a zip file for a bug report, without tokens or passwords.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Find the devices, check permissions, priority, focus and blur, and say what to fix. No valve moves."""
    from sprayerd.commissioning.doctor.bundle import write_bundle
    from sprayerd.commissioning.doctor.diagnostics import run_diagnostics
    from sprayerd.commissioning.doctor.host import Host

    path = path or (DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else None)
    results = list(run_diagnostics(path, kmh, Host()))
    problem_count, warning_count = (
        sum(result.level == level for result in results) for level in ("problem", "warning")
    )
    if as_json:
        print(
            json.dumps(
                {
                    "problems": problem_count,
                    "warnings": warning_count,
                    "findings": [result._asdict() for result in results],
                }
            )
        )
    else:
        for level, subject, text, fix in results:
            print(f"{level if level == 'ok' else level.upper():<8} {subject:<10} {text}")
            if fix:
                print(f"{'':<8} {'Fix':<10} {fix}")
        print(f"Problems: {problem_count}. Warnings: {warning_count}.")
    if bundle:
        bundle_path = Path(time.strftime("sprayerd-report-%Y%m%d-%H%M%S.zip")).absolute()
        write_bundle(bundle_path, path, results, Host())
        print(f"Wrote {bundle_path}", file=sys.stderr)
    raise typer.Exit(1 if problem_count else 0)
