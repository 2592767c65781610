"""`sprayerd flash`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.cli.options import DEFAULT_CONFIG, ConfigPath
from sprayerd.errors import SprayerError

app = typer.Typer()


@app.command("flash", rich_help_panel="Get started")
def flash_boards(
    path: ConfigPath = DEFAULT_CONFIG,
    old_bootloader: Annotated[bool, typer.Option("--old-bootloader", help="For older and many cloned Nanos.")] = False,
) -> None:
    """Build the valve firmware, and write it to each valve board in the configuration."""
    from sprayerd.config.file import load_wiring
    from sprayerd.config.valves import BoardConfig
    from sprayerd.ipc.control_client import is_running
    from sprayerd.valves import firmware

    wiring = load_wiring(path)
    boards = [driver for driver in wiring.valves if isinstance(driver, BoardConfig)]
    if not boards:
        raise SprayerError(f'{path} has no [valves] table with driver = "board"')
    if is_running(wiring):
        raise SprayerError("the daemon holds the board; run `sudo systemctl stop sprayerd` first")
    with tempfile.TemporaryDirectory() as directory:
        for board in boards:
            print(f"flashing the {board.board} on {board.port}", file=sys.stderr)
            firmware.flash_firmware(
                board.board, firmware.build_firmware(board.board, Path(directory)), board.port, old_bootloader
            )
            print(f"{board.port}: flashed and verified")
