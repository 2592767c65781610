"""`sprayerd cab`."""

import typer

from sprayerd.cli.options import DEFAULT_CONFIG, ConfigPath

app = typer.Typer()


@app.command("cab", rich_help_panel="Spraying")
def show_cab_links(path: ConfigPath = DEFAULT_CONFIG) -> None:
    """Show the link to the running daemon's cab page, with a QR code for a phone."""
    from sprayerd.cab.links import print_links
    from sprayerd.config.file import load_wiring
    from sprayerd.ipc.control_client import send_command

    print_links(**send_command(load_wiring(path), "cab"))
