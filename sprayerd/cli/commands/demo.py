"""`sprayerd demo`."""

import json
import logging
import os
import sys
from contextlib import closing, redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from sprayerd.cli.options import AsJson

app = typer.Typer()


@app.command("demo", rich_help_panel="Get started")
def start_demo(
    field_directory: Annotated[
        Path | None, typer.Option("--field", metavar="DIR", help="Drive over these labelled images instead.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: `drawn`, or `soy` with --field.")] = None,
    weed: Annotated[
        list[str] | None, typer.Option(help='A class of DIR to score as a weed. Default: those named "weed".')
    ] = None,
    length_m: Annotated[float, typer.Option(min=1, max=500, help="How far to drive.")] = 18,
    seed: Annotated[int, typer.Option(min=0, help="Draws another field.")] = 0,
    image_path: Annotated[Path, typer.Option("--picture", help="Where to write the image of the pass.")] = Path(
        "demo.png"
    ),
    endless: Annotated[
        bool, typer.Option("--keep-driving", help="Drive until Ctrl-C, to try the cab page. Nothing is scored.")
    ] = False,
    is_for_phone: Annotated[
        bool, typer.Option("--phone", help="Like --keep-driving, on every network. Prints a QR code with a token.")
    ] = False,
    is_rigid: Annotated[bool, typer.Option("--rigid-boom", help="Drive without the boom's bounce and whip.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run the live daemon over a simulated field. It needs no hardware."""
    from sprayerd.cab.access import load_token
    from sprayerd.cab.links import print_links
    from sprayerd.cli.output import create_image_writer, print_totals
    from sprayerd.cli.progress import show_drive_progress
    from sprayerd.pipeline.log_writer import LogWriter
    from sprayerd.simulation.demo import FAST_KMH, SLOW_KMH, SWINGING_HEIGHT_M, build_demo_config, run_demo
    from sprayerd.simulation.drive import ROUGH_SWING
    from sprayerd.simulation.endless_demo import run_endless_demo
    from sprayerd.simulation.image_field import load_image_field
    from sprayerd.simulation.pass_image import draw_pass
    from sprayerd.simulation.score import compute_score, compute_wet_mask
    from sprayerd.simulation.synthetic_field import generate_synthetic_field

    write_image = create_image_writer(image_path)
    config = build_demo_config(model or ("soy" if field_directory else "drawn"), 1.0 if is_rigid else SWINGING_HEIGHT_M)
    swing = None if is_rigid else ROUGH_SWING._replace(seed=seed)
    if field_directory:
        field = load_image_field(field_directory, weed, length_m)
        description = "Real photographs, simulated sprayer"
    else:
        field, description = generate_synthetic_field(length_m, seed), "Synthetic field, simulated sprayer"

    boom = "rigid" if is_rigid else "swinging"
    typer.echo(
        f"{description}: a {boom} boom of 32 nozzles at {SLOW_KMH:g} to {FAST_KMH:g} km/h, in real time.", err=True
    )
    url = f"http://{config.cab.listen}:{config.cab.port}/"
    if not is_for_phone:
        hint = "Ctrl-C stops; --phone lets a phone open it" if endless else "--keep-driving gives time to try it"
        typer.echo(f"Cab page: {url} ({hint})", err=True)
    if endless or is_for_phone:
        with TemporaryDirectory() as state_directory, closing(LogWriter()) as log:
            os.environ["STATE_DIRECTORY"] = state_directory  # discards the tank state and the token
            if is_for_phone:
                token_path = Path(state_directory, "cab-token")
                config = config.model_copy(update={"cab": replace(config.cab, listen="0.0.0.0", token_file=token_path)})
                with redirect_stdout(sys.stderr):
                    print_links(url, config.cab.listen, load_token(token_path))
            print_totals(run_endless_demo(field, config, log, swing), as_json)
        return
    with closing(LogWriter(logging.WARNING)) as log, show_drive_progress(field.length_m) as update_progress:
        result = run_demo(field, config, log, update_progress, swing)

    wet_mask = compute_wet_mask(field, result.drive, config.nozzles, result.pulses)
    score = compute_score(field, wet_mask)
    summary = f"{score.hit_pct:.0f}% of weeds hit, {score.saved_pct:.0f}% of herbicide saved"
    caption = f"{description}. Blue: sprayed. Red ring: weed missed. {summary}."
    write_image(draw_pass(field, wet_mask, caption))
    if as_json:
        print(
            json.dumps(score._asdict() | {"synthetic": not field_directory, "totals": result.status.totals.to_dict()})
        )
        return
    print(f"{description}; the detector ran on the {result.status.provider.upper()}.")
    print(f"Weeds hit        {score.hit_pct:5.1f}% of {score.weeds}")
    print(f"Crop wetted      {score.crop_wetted_pct:5.1f}%")
    print(f"Herbicide saved  {score.saved_pct:5.1f}% against spraying everything")
    print(f"Picture          {image_path}")
