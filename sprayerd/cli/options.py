"""Arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from sprayerd.detectors.detector import Detector

ModelName = Annotated[
    str,
    typer.Argument(help='A model\'s file, a shipped model, "green", or a .toml configuration whose detector to use.'),
]
MmPerPx = Annotated[
    float | None, typer.Option(min=0.01, max=100, help="The ground that one pixel covers. Default: as in training.")
]
SprayClasses = Annotated[
    list[str] | None,
    typer.Option(help='A class to spray, or "all"; repeatable. Required unless the class names imply it.'),
]
ProtectClasses = Annotated[list[str] | None, typer.Option(help="A class to spare; repeatable. Default: the rest.")]


def load_detector_backend(model: str) -> Detector:
    from sprayerd.api.detection import load_detector

    return load_detector(model).backend


DEFAULT_CONFIG = Path("/etc/sprayerd/sprayerd.toml")
ConfigPath = Annotated[Path, typer.Argument(metavar="[CONFIG]", help="The configuration file.")]
RecordPath = Annotated[Path | None, typer.Option("--record", metavar="JOB.mcap", help="Record the job in this file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one line of JSON.")]
