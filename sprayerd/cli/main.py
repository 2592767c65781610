"""The `sprayerd` command."""

import importlib
import os
import pkgutil
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sprayerd.cli import commands
from sprayerd.errors import SprayerError

PANELS = ("Get started", "Spraying", "Calibration", "Models", "Records")


class _PanelOrderGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.commands, key=lambda name: PANELS.index(vars(self.commands[name])["rich_help_panel"]))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"sprayerd {version('sprayerd')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


app = typer.Typer(
    cls=_PanelOrderGroup,
    callback=_declare_global_options,
    help="A real-time spot-sprayer controller. Start with `sprayerd demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in pkgutil.iter_modules(commands.__path__):
    app.add_typer(importlib.import_module(f"{commands.__name__}.{module.name}").app)


def main() -> None:
    # OpenCV and FFmpeg would write to stderr directly, from threads that must not block on the log.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    try:
        app(prog_name="sprayerd")
    except (SprayerError, OSError) as error:
        file_message = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        sys.exit(f"error: {file_message or error}")
