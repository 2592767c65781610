"""`sprayerd learn`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sprayerd.cli.options import AsJson
from sprayerd.errors import SprayerError

if TYPE_CHECKING:
    from collections.abc import Callable

    from sprayerd.learning.learner import LearningOptions
    from sprayerd.learning.verdict import LearningResult

app = typer.Typer()


@app.command("learn", rich_help_panel="Models")
def learn_crop(
    photos: Annotated[Path, typer.Argument(help="A video, or a directory of photographs, taken looking down.")],
    taps: Annotated[
        Path | None, typer.Option(help="A CSV file with the columns image,x,y,class. Default: tap on a page.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The model to write.")] = Path("learned.onnx"),
    mm_per_px: Annotated[
        float | None, typer.Option(min=0.01, max=100, help="The ground that one pixel covers.")
    ] = None,
    height_m: Annotated[
        float | None, typer.Option(min=0.1, max=5, help="The phone's height, in place of --mm-per-px. Default: 1.")
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(help="A directory of pretrained weights. Default: the model hub's.")
    ] = None,
    plants: Annotated[str | None, typer.Option(help="Another model to find the plants with.")] = None,
    listen: Annotated[str, typer.Option(help="The page's address. A token is always required.")] = "0.0.0.0",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The page's port.")] = 8421,
    as_json: AsJson = False,
) -> None:
    """Make a model for a new crop from about 30 taps on crop and weeds."""
    from sprayerd.learning.field_images import ImageScale
    from sprayerd.learning.learner import LearningOptions

    if mm_per_px and height_m:
        raise SprayerError("give either --mm-per-px or --height-m")
    if out.suffix.lower() != ".onnx" or out.is_dir() or not out.parent.is_dir():
        raise SprayerError(f"--out must be an .onnx file in an existing directory, got {out}")
    if not (mm_per_px or height_m):
        print("Assuming a phone 1 m above the ground; otherwise give --height-m or --mm-per-px.", file=sys.stderr)
    options = LearningOptions(
        photos,
        out,
        ImageScale(mm_per_px and mm_per_px / 1000, height_m or 1),
        weights,
        plants or LearningOptions.plant_model,
    )

    def print_result(result: LearningResult) -> None:
        print(json.dumps(asdict(result)) if as_json else f"Wrote {result.model}. {result.text}", flush=True)

    if taps:
        print_result(_learn_from_file(options, taps))
    else:
        _learn_from_page(options, listen, port, print_result)


def _learn_from_file(options: LearningOptions, taps_path: Path) -> LearningResult:
    from rich.console import Console

    from sprayerd.datasets.image_sequence import ImageSequence
    from sprayerd.learning.learner import Learner
    from sprayerd.learning.taps import check_classes, read_taps

    sequence = ImageSequence(options.photos_path)
    taps = read_taps(taps_path, sequence)
    check_classes(taps, taps_path)
    with Console(stderr=True).status("Starting") as status:
        return Learner(options, sequence, taps, status.update).learn_model(taps)


def _learn_from_page(
    options: LearningOptions, listen: str, port: int, on_result: Callable[[LearningResult], None]
) -> None:
    import asyncio
    import os
    import signal

    from sprayerd.cab.access import load_token
    from sprayerd.cab.links import print_links
    from sprayerd.cab.tap_page import serve_tap_page
    from sprayerd.config.cab import CabConfig
    from sprayerd.files import get_state_directory
    from sprayerd.learning.session import TapSession

    try:
        config = CabConfig(listen=listen, port=port)
    except ValueError as error:
        raise SprayerError(str(error)) from error
    session, token = TapSession(options, on_result), load_token(get_state_directory() / "learn-token")

    def announce_page(url: str) -> None:
        print_links(url, listen, token, loopback_hint="omit --listen")
        sys.stdout.flush()
        print(
            f"Open the link, tap, and save the model. Taps are stored in {session.taps_path}. Ctrl-C stops.",
            file=sys.stderr,
        )

    # Every file is written atomically, so there is no need to wait for a worker thread.
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))
    asyncio.run(serve_tap_page(session, config, token, announce_page))
